"""Caches that grow or are updated in place, against onnxruntime with the caches passed by hand."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from stream_harness import END, assert_close, noise, oracle, parse

import rillet
from rillet.codegen.ir import steps as ir
from rillet.codegen.ir.buffers import Persistent
from rillet.driver import pipeline
from rillet.driver.programs import host_options

WIDTH = 20
CONSTANTS = {"table": noise(9, WIDTH), "one": [1], "two": [2], "end": [END], "window": [-5]}
ATTEND = "t = Transpose<perm = [0, 2, 1]>(present_k) s = MatMul(x, t) p = Softmax(s) a = MatMul(p, present_v) "
LOOK_UP = "e = Gather(table, late) y = Add(a, e) "  # a bad index then fails after the caches have been written
PAIRS = {"present_*": "past_*"}


def decoder(update, past="B, P, 20"):
    ends = f"(float[B, S, 20] x, int64 late, float[{past}] past_k, float[{past}] past_v)"
    results = "(float[B, S, 20] y, float[B, ?, 20] present_k, float[B, ?, 20] present_v)"
    body = "k = Sin(x) v = Cos(x) " + "".join(update.replace("@", name) for name in "kv") + ATTEND + LOOK_UP
    return parse(f"{ends} => {results} {{ {body} }}", **CONSTANTS)


APPEND = "present_@ = Concat<axis = 1>(past_@, @) "
UPDATES = {
    "appended": APPEND,
    "transposed": "a@ = Transpose<perm = [0, 2, 1]>(past_@) b@ = Transpose<perm = [0, 2, 1]>(@) "
    "c@ = Concat<axis = 2>(a@, b@) present_@ = Transpose<perm = [0, 2, 1]>(c@) ",
    "prepended": "present_@ = Concat<axis = 1>(@, past_@) ",
    "sliding": "all@ = Concat<axis = 1>(past_@, @) present_@ = Slice(all@, window, end, one) ",
}


class ByHand:
    """onnxruntime, with each `present` output fed to the next call."""

    def __init__(self, file, caches):
        self.run, self.caches = oracle(file), caches

    def step(self, feeds):
        results = self.run(feeds | self.caches)
        self.caches = {name: results.pop(name.replace("past", "present")) for name in self.caches}
        return results


def tokens(count, seed=0, batch=2, late=1):
    return {"x": noise(batch, count, WIDTH, seed=seed), "late": np.array(late)}


def caches(length=0):
    return {name: noise(2, length, WIDTH, seed=i) for i, name in enumerate(("past_k", "past_v"))}


@pytest.fixture(scope="module")
def appending():
    return decoder(APPEND), rillet.load(decoder(APPEND)).feedback(PAIRS).compile()


@pytest.mark.parametrize("name", UPDATES)
def test_a_cache_grows_past_its_room_several_times(name):
    file = decoder(UPDATES[name])
    program = rillet.load(file).feedback(PAIRS).compile()
    stream, expected = program.stream(), ByHand(file, caches())
    assert_close(program.run(tokens(3)), ByHand(file, caches()).step(tokens(3)))
    for seed, count in enumerate([3, 1, 1, 70, 1, 0, 200, 1]):
        assert_close(stream.step(tokens(count, seed)), expected.step(tokens(count, seed)))


def test_labels_of_their_own_do_not_keep_caches_from_growing():
    file = decoder(APPEND, past="?, ?, 20")
    stream, expected = rillet.load(file).feedback(PAIRS).compile().stream(), ByHand(file, caches())
    for seed, count in enumerate([3, 1, 80]):
        assert_close(stream.step(tokens(count, seed)), expected.step(tokens(count, seed)))


def lowered(model):
    options = host_options()
    return pipeline.lowered(pipeline.run(pipeline.preparing(options), model.recipe.core_graph), options)


def state_writes(model):
    """The loop spaces of the kernels that write to the state."""
    nests = (step for step in ir.walk(lowered(model).steps) if isinstance(step, ir.LoopNest))
    return {nest.shape for nest in nests for view in nest.written if isinstance(view.buffer, Persistent)}


@pytest.mark.parametrize("name", ["appended", "transposed"])
def test_appending_writes_only_the_new_rows(name):
    written = state_writes(rillet.load(decoder(UPDATES[name])).feedback(PAIRS))
    assert {frozenset(map(str, shape)) for shape in written} == {frozenset({"B", "S", "20"})}


def test_initial_values_rewinding_and_reset(appending):
    file, program = appending
    stream, expected = program.stream(initial=caches(7)), ByHand(file, caches(7))
    stream.rewind(2)
    expected.caches = {name: x[:, :5] for name, x in expected.caches.items()}
    assert_close(stream.step(tokens(4)), expected.step(tokens(4)))
    stream.step(tokens(90, 1))
    stream.rewind(90)
    assert_close(stream.step(tokens(1, 2)), expected.step(tokens(1, 2)))
    with pytest.raises(rillet.StreamError, match="only 10 positions"):
        stream.rewind(11)
    stream.reset()
    assert_close(stream.step(tokens(1)), ByHand(file, caches(7)).step(tokens(1)))


def test_a_snapshot_holds_just_the_rows_so_far(appending):
    file, program = appending
    stream, other, expected = program.stream(), program.stream(), ByHand(file, caches())
    assert_close(stream.step(tokens(5)), expected.step(tokens(5)))
    snapshot = stream.snapshot()
    assert_close({name: snapshot[f"state.{name}"] for name in expected.caches}, expected.caches)
    stream.step(tokens(3, 1))
    other.restore(snapshot)
    assert_close(other.step(tokens(2, 2)), expected.step(tokens(2, 2)))


def test_a_failed_step_leaves_a_growing_cache_as_it_was(appending):
    file, program = appending
    stream, expected = program.stream(), ByHand(file, caches())
    assert_close(stream.step(tokens(5)), expected.step(tokens(5)))
    for bad in (tokens(1, late=9), tokens(100, late=9), tokens(1, batch=3)):
        with pytest.raises(rillet.InputError):
            stream.step(bad)
    assert_close(stream.step(tokens(2, 2)), expected.step(tokens(2, 2)))


@pytest.mark.parametrize(
    ("initial", "cause"),
    [
        ({"x": noise(2, 1, WIDTH)}, "no input that is fed back"),
        ({"past_k": noise(2, 3, WIDTH)}, '"past_v" has no value'),
        (caches(3) | {"past_v": noise(2, 4, WIDTH)}, "with P=3"),
        ({"past_k": noise(2, 3, 5)}, "has shape"),
    ],
)
def test_bad_initial_values_are_refused(appending, initial, cause):
    with pytest.raises(rillet.InputError, match=cause):
        appending[1].stream(initial=initial)


def test_what_cannot_go_back_says_so():
    with pytest.raises(rillet.StreamError, match='replaces the state "past_k"'):
        rillet.load(decoder(UPDATES["sliding"])).feedback(PAIRS).compile().stream().rewind(0)
    for pairs in ({"present_*": "past_k"}, {"nothing_*": "past_*"}, {"present_*": "other_*"}):
        with pytest.raises(rillet.StreamError, match="cannot feed"):
            rillet.load(decoder(APPEND)).feedback(pairs)


def test_a_saved_model_keeps_its_growing_caches(tmp_path):
    file = decoder(APPEND)
    rillet.load(file).feedback(PAIRS).save(tmp_path / "saved.onnx")
    stream, expected = rillet.load(tmp_path / "saved.onnx").compile().stream(), ByHand(file, caches())
    for seed, count in enumerate([3, 1, 2]):
        stream.step(tokens(2, 9))
        stream.rewind(2)
        assert_close(stream.step(tokens(count, seed)), expected.step(tokens(count, seed)))


# Buffers of fixed size

ROWS = "(float[S, 20] x, int64[S, 1] at, int64 late, float[300, 20] past) => (float[?, 20] y, float[300, 20] present)"
READ = " a = Gather(present, two) " + LOOK_UP
ADD = 'ScatterND<reduction = "add">'
WRITES = {
    "once": ("present = ScatterND(past, at, x)" + READ, True),
    "added twice": (f"b = {ADD}(past, at, x) c = GatherND(b, at) present = {ADD}(b, at, c)" + READ, True),
    "read first": ("a = GatherND(past, at) y = Neg(a) present = ScatterND(past, at, x)", True),
    "read later": (
        "present = ScatterND(past, at, x) b = GatherND(past, at) c = GatherND(present, at) a = Sub(b, c) " + LOOK_UP,
        False,
    ),
    "from itself": (
        "n = Shape<end = 1>(x) m = Add(n, one) b = Slice(past, one, m) present = ScatterND(past, at, b)" + READ,
        False,
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_rows_are_written_in_place_and_put_back_if_the_step_fails(name):
    body, is_in_place = WRITES[name]
    file, start = parse(f"{ROWS} {{ {body} }}", **CONSTANTS), {"past": noise(300, WIDTH)}
    model = rillet.load(file).feedback({"present": "past"})
    assert is_in_place == all(300 not in shape for shape in state_writes(model))
    stream, expected = model.compile().stream(initial=start), ByHand(file, start)
    for seed, rows in enumerate([[2], [0, -1, 2], [5], [2], list(range(200))]):
        feeds = {"x": noise(len(rows), WIDTH, seed=seed), "at": np.array(rows)[:, None], "late": np.array(0)}
        for bad in ({"at": feeds["at"] + 301}, {"late": np.array(9)})[: 1 + ("late" in body)]:
            with pytest.raises(rillet.InputError):
                stream.step(feeds | bad)
        assert_close({"past": stream.snapshot()["state.past"]}, expected.caches)
        assert_close(stream.step(feeds), expected.step(feeds))
        with pytest.raises(rillet.InputError):
            stream.step({})


# Caches that pulse derives


def causal(mask):
    body = (
        "t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) n = Shape<start = 1>(s) all = Expand(yes, n) "
        "seen = Trilu<upper = 0>(all) b = Where(seen, zero, hidden) m = Add(s, b) p = Softmax(m) "
        "v = Sin(x) y = MatMul(p, v)"
    )
    constants = {"yes": True, "zero": np.float32(0), "hidden": np.float32(mask)}
    return parse(f"(float[B, T, 20] x) => (float[B, T, 20] y) {{ {body} }}", **constants)


@pytest.mark.parametrize(("mask", "size"), [(-np.inf, 1), (-np.inf, 4), (-1e9, 3)])
def test_pulse_keeps_the_whole_past_up_to_max_length(mask, size):
    file, clip = causal(mask), noise(2, 70, WIDTH) / 3
    pulsed, whole = rillet.load(file).pulse("T", size, max_length=70), oracle(file)({"x": clip})["y"]
    assert pulsed.delays == {"y": 0}
    stream = pulsed.compile().stream()
    pieces = [stream.push({"x": clip[:, :12]}), stream.push({"x": clip[:, 12:24]})]
    stream.push({"x": -clip[:, :12]})
    stream.rewind(12)
    with pytest.raises(rillet.InputError, match="only up to T=70"):
        stream.push({"x": clip})
    pieces += [stream.push({"x": clip[:, 24:]}), stream.flush()]
    assert_close({"y": np.concatenate([piece["y"] for piece in pieces], 1)}, {"y": whole})


def test_without_max_length_the_refusal_names_it():
    with pytest.raises(rillet.StreamError, match=r'pulse\("T", max_length=\.\.\.\)'):
        rillet.load(causal(-np.inf)).pulse("T")


def test_a_finite_mask_is_still_checked():
    stream = rillet.load(causal(-1e4)).pulse("T", max_length=9).compile().stream()
    stream.push({"x": noise(1, 3, WIDTH)})
    with pytest.raises(rillet.InputError, match="finite mask"):
        stream.push({"x": noise(1, 1, WIDTH) * 1e4})


def test_a_loop_updates_rows_of_what_it_carries_in_place():
    step = (
        "step (float[300, 20] old, int64[1, 1] at) => (float[300, 20] new, float[1, 20] row) "
        "{ row = GatherND(old, at) twice = Add(row, row) new = ScatterND(old, at, twice) }"
    )
    ends = "(float[300, 20] x, int64[N, 1, 1] places) => (float[300, 20] y, float[N, 1, 20] rows)"
    file = parse(f"{ends} {{ y, rows = Scan<num_scan_inputs = 1, body = {step}>(x, places) }}")
    model, feeds = rillet.load(file), {"x": noise(300, WIDTH), "places": np.array([4, 7, 4, 4, 299])[:, None, None]}
    assert_close(model(feeds), oracle(file)(feeds))
    (loop,) = (step for step in lowered(model).steps if isinstance(step, ir.Repeat))
    assert all(300 not in step.shape for step in loop.body if isinstance(step, ir.LoopNest))


def test_the_example_generates_what_a_loop_over_onnxruntime_does():
    ends = '(int64[1, S] input_ids, int64[1, N] attention_mask, float[1, P, 20] "past_key_values.0")'
    body = (
        'x = Gather(table, input_ids) "present.0" = Concat<axis = 1>("past_key_values.0", x) '
        'total = ReduceSum("present.0", one) wave = Sin(total) t = Transpose(table) logits = MatMul(wave, t)'
    )
    file = parse(f'{ends} => (float[1, 1, 9] logits, float[1, N, 20] "present.0") {{ {body} }}', **CONSTANTS)
    stream = rillet.load(file).feedback({"present.*": "past_key_values.*"}).compile().stream()
    generate = runpy.run_path(Path(__file__).parents[2] / "examples/generate.py")["generate"]
    tokens, run, empty = [3, 4], oracle(file), {"past_key_values.0": noise(1, 0, WIDTH)}
    for token in itertools.islice(generate(stream, [3, 4]), 12):
        whole = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
        assert token == run(whole | empty)["logits"].argmax()
        tokens.append(token)


def test_a_finite_padding_mask_streams_while_each_frame_sees_some_key():
    body = (
        "t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) n = Shape<start = 1>(s) all = Expand(yes, n) "
        "earlier = Trilu<upper = 0>(all) seen = And(earlier, real) b = Where(seen, zero, hidden) m = Add(s, b) "
        "p = Softmax(m) y = MatMul(p, x)"
    )
    constants = {"yes": True, "zero": np.float32(0), "hidden": np.finfo(np.float32).min}
    file = parse(f"(float[1, T, 20] x, bool[1, 1, T] real) => (float[1, T, 20] y) {{ {body} }}", **constants)
    program = rillet.load(file).pulse("T", max_length=9).compile()
    feeds = {"x": noise(1, 6, WIDTH), "real": np.array([[[1, 0, 1, 1, 0, 0]]], bool)}
    assert_close(program.stream().push(feeds), oracle(file)(feeds))
    with pytest.raises(rillet.InputError, match="all masked"):
        program.stream().push(feeds | {"real": ~feeds["real"]})


def test_a_single_query_takes_its_own_version_of_attention():
    ends = "(float[2, S, 20] x, float[2, P, 20] k) => (float[2, S, 20] y, float[S, 2, P] seen)"
    body = "t = Transpose<perm = [0, 2, 1]>(k) s = MatMul(x, t) p = Softmax(s) seen = Transpose<perm = [1, 0, 2]>(p) "
    file = parse(f"{ends} {{ {body} y = MatMul(p, k) }}")
    model = rillet.load(file)
    assert sum(isinstance(step, ir.Branch) for step in lowered(model).steps) == 1
    for queries, keys in [(1, 70), (2, 70), (0, 3), (40, 1), (1, 1)]:
        feeds = {"x": noise(2, queries, WIDTH), "k": noise(2, keys, WIDTH)}
        assert_close(model(feeds), oracle(file)(feeds))
