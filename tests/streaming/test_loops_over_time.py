"""Loops over time are one native graph for all lengths, and they stream. Near misses stay right, and are refused."""

import itertools

import numpy as np
import onnx
import pytest
import random_networks
from random_loops import COLLECTINGS, COUNTINGS, MISSES, READINGS, Spelling, loop
from stream_harness import assert_close, joined, noise, oracle, parse

import rillet
from rillet.export.signature import Outcome
from rillet.ops import Loop, Scan
from tests.export.toolchains import TOOLCHAINS, clip_calls

LENGTHS = (2, 3, 7, 24)


class OneLoop(random_networks.Network):
    def __init__(self, spelling, seed=0):
        self.spelling = spelling
        super().__init__(seed)

    def grow(self, x, blocks):
        """Only the first block is made."""
        return x if self.signals else loop(self, x, self.spelling)


def cases_of(spelling, seed=0):
    """The file, rillet's model, and a function that cuts a clip out of a long one."""
    net = OneLoop(spelling, seed)
    file, clip = net.model(), net.clip(max(LENGTHS), 2)
    return file, rillet.load(file, inputs=net.facts), lambda start, stop: net.cut(clip, start, stop)


def check_whole_clips(file, model, cut, lengths=LENGTHS):
    program, whole = model.compile(), oracle(file)
    for length in lengths:
        assert_close(program.run(cut(0, length)), whole(cut(0, length)))
    return program


def check_streams(file, model, cut, lengths=LENGTHS):
    assert not check_whole_clips(file, model, cut, lengths).host_ops
    kinds = {type(node.op) for node in model.recipe.core_graph.walk()}  # there is one only if it suits all lengths
    assert Scan in kinds and Loop not in kinds
    pulsed = model.pulse("T")
    program, whole = pulsed.compile(), oracle(file)
    assert not program.host_ops
    for length in lengths:
        stream = program.stream()
        pieces = [stream.push(cut(start, min(start + 5, length))) for start in range(0, length, 5)]
        assert_close(joined([*pieces, stream.flush()]), whole(cut(0, length)))
    return pulsed


def spellings():
    """Each way to collect, from either start and in chunks. The other choices take turns."""
    countings, readings, axes = map(itertools.cycle, (COUNTINGS, (*READINGS, "slice"), (0, 1, 2, 2, 1)))
    for start, collecting in itertools.product((0, 1), COLLECTINGS):
        yield Spelling(next(countings), next(readings), collecting, next(axes), start)
    for collecting, reading in zip(COLLECTINGS[2:], itertools.cycle(READINGS[1:])):
        yield Spelling(next(countings), reading, collecting, next(axes), chunk=4)


def name_of(spelling):
    return "-".join(map(str, vars(spelling).values())).rstrip("-")


@pytest.mark.parametrize(
    ("seed", "spelling"), list(enumerate(spellings())), ids=lambda x: str(x) if isinstance(x, int) else name_of(x)
)
def test_each_spelling_streams_with_no_delay(seed, spelling):
    pulsed = check_streams(*cases_of(spelling, seed))
    assert set(pulsed.delays.values()) == {0}


@pytest.mark.parametrize(("seed", "miss"), list(enumerate(MISSES)))
def test_a_near_miss_is_right_on_whole_clips_and_does_not_stream(seed, miss):
    collecting = "scatter_nd" if miss == "unwritten_row" else COLLECTINGS[(seed + 4) % len(COLLECTINGS)]
    counting = "while" if miss == "exit_on_data" else COUNTINGS[seed % 3]
    file, model, cut = cases_of(Spelling(counting, READINGS[seed % 2], collecting, seed % 3, miss=miss), seed)
    check_whole_clips(file, model, cut)
    with pytest.raises(rillet.StreamError):
        model.pulse("T")


PORTABLE = [Spelling("while", "gather", "scatter_nd", 1, start=1), Spelling("trip", "slice", "cat", 2, chunk=4)]


@pytest.mark.parametrize("spelling", PORTABLE, ids=name_of)
def test_onnxruntime_steps_the_saved_stream(spelling, tmp_path):
    file, model, cut = cases_of(spelling)
    pulsed = model.pulse("T")
    pulsed.save(tmp_path / "stream.onnx")
    saved = onnx.load(tmp_path / "stream.onnx")
    step, size, pieces = oracle(saved), pulsed.pulse_size, []
    sizes = {info.name: info.type.tensor_type for info in saved.graph.input if info.name.startswith("state.")}
    state = {
        name: np.zeros(
            [dim.dim_value or 2 for dim in kind.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )
        for name, kind in sizes.items()
    }
    for start in range(0, 24, size):
        results = step(cut(start, start + size) | state)
        state = {name: results.pop(f"next.{name}") for name in state}
        pieces.append(results)
    assert_close(joined(pieces), oracle(file)(cut(0, 24)))


@pytest.mark.parametrize("spelling", PORTABLE, ids=name_of)
def test_the_stream_exports_to_c(spelling, tmp_path):
    _, model, cut = cases_of(spelling)
    pulsed = model.pulse("T")
    pulsed.export(tmp_path, bounds={"B": 2} if "B" in str(model.inputs) else {})
    calls, wanted = clip_calls(pulsed, cut(0, 11), 11)
    for (status, arrays), expected in zip(TOOLCHAINS["host"].play(tmp_path, "model", calls), wanted, strict=True):
        assert status == Outcome.OK
        for got, want in zip(arrays, expected, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5)


def counted(body, trips="n = Identity(length)", result="y = Identity(last)", initial="ConstantOfShape(shape)"):
    """A loop of `n` trips over `x`, of shape [3, T], whose `body` makes `next` from `out`."""
    file = parse(f"""(float[3, T] x) => (y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64[1] rows = {{0}}, int64[1] time = {{1}},
         float half = {{0.5}}> {{
        shape = Shape(x)  length = Gather(shape, one)  {trips}  first = {initial}
        last = Loop<body = step (int64 t, bool going, float[3, U] out) => (bool on, float[3, V] next) {{
            on = Identity(going)  at = Unsqueeze(t, rows)  {body}
        }}>(n, "", first)
        {result} }}""")
    clip = noise(3, max(LENGTHS))
    return file, rillet.load(file), lambda start, stop: {"x": clip[:, start:stop]}


WRITE = "size = Shape(new)  places = Expand(at, size)  next = ScatterElements<axis = 1>(out, places, new)"
NOW = "now = Gather<axis = 1>(x, at)"
BEFORE = "before = Sub(at, one)"


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(f"{NOW} k = Cast<to = 1>(t)  new = Mul(now, k) {WRITE}", id="the trip's number as a value"),
        pytest.param(
            f"{NOW} {BEFORE} old = Gather<axis = 1>(out, before)  kept = Mul(old, half)  new = Add(now, kept) {WRITE}",
            id="the first trip reads the last row, still zero",
        ),
        pytest.param(
            f"{NOW} {BEFORE} safe = Max(before, zero)  old = Gather<axis = 1>(x, safe)  new = Sub(now, old) {WRITE}",
            id="a clamped index",
        ),
        pytest.param(
            f"""{BEFORE} later = Greater(t, zero)
            new = If<then_branch = a () => (float[3, 1] p) {{ p = Gather<axis = 1>(x, at) }},
                     else_branch = b () => (float[3, 1] q) {{ q = Gather<axis = 1>(out, at) }}>(later) {WRITE}""",
            id="a branch on the trip's number",
        ),
    ],
)
def test_bodies_that_use_the_trips_number(body):
    check_streams(*counted(body), lengths=(1, *LENGTHS))


def test_rows_that_no_trip_writes_keep_their_values():
    body = f"twice = Mul(at, two)  old = Gather<axis = 1>(out, twice)  new = Neg(old) {WRITE.replace('(at', '(twice')}"
    check_streams(*counted(body, "n = Div(length, two)", initial="Tanh(x)"))


def test_a_row_ahead_of_those_written_is_read_as_it_was():
    body = f"{NOW} ahead = Add(at, one)  old = Gather<axis = 1>(out, ahead)  new = Add(now, old) {WRITE}"
    check_streams(*counted(body, "n = Sub(length, one)", initial="Tanh(x)"))


def test_overlap_add():
    """Each trip changes four rows, two further on than the last. The clip's last row may be left as it was."""
    body = """start = Mul(t, two)  middle = Add(start, two)  stop = Add(middle, two)  span = Range(start, stop, one)
        old = Gather<axis = 1>(out, span)  now = Gather<axis = 1>(x, span)  kept = Mul(old, half)
        new = Add(kept, now)"""
    trips = "pairs = Div(length, two)  n = Sub(pairs, one)"
    cases = counted(body + " " + WRITE.replace("(at", "(span"), trips, initial="Tanh(x)")
    assert check_streams(*cases, lengths=(4, 5, max(LENGTHS))).delays == {"y": 2}


def test_a_tensor_that_grows_and_is_read_whole_is_native():
    body = f"{NOW} total = ReduceSum(out, time)  less = Mul(total, half)  new = Sub(now, less)"
    file, model, cut = counted(f"{body} next = Concat<axis = 1>(out, new)", initial="Slice(x, rows, rows, time)")
    assert not check_whole_clips(file, model, cut).host_ops
    with pytest.raises(rillet.StreamError):
        model.pulse("T")


def test_a_loop_of_no_trips_gives_what_it_was_given():
    file, model, cut = counted(f"{NOW} new = Neg(now) {WRITE}", "n = Sub(length, two)", initial="Tanh(x)")
    check_whole_clips(file, model, cut, lengths=(1, 2, 3, 9))


def test_a_loop_that_runs_past_its_input_is_an_error():
    _, model, cut = counted(f"{NOW} new = Neg(now) {WRITE}", "n = Mul(length, two)")
    with pytest.raises(rillet.Error, match="out of range"):
        model.compile().run(cut(0, 5))


GROWING_TENSOR = "float[N]", "Concat<axis = 0>(x, x)", "Concat<axis = 0>(out, x)", "Size(next)", "Concat"
GROWING_LIST = (
    "seq(float)", "SequenceConstruct(x, x)", "SequenceInsert(out, x)", "SequenceLength(next)", "ConcatFromSequence",
)  # fmt: skip


@pytest.mark.parametrize("condition", ["Less(size, five)", "Less(next_t, left)", "Less(next_t, size)"])
@pytest.mark.parametrize("is_list", [False, True])
def test_a_condition_on_a_size_that_grows_is_not_taken_as_fixed(condition, is_list):
    kind, first, grown, size, result = GROWING_LIST if is_list else GROWING_TENSOR
    file = parse(f"""(float[1] x) => (y)
        <int64 one = {{1}}, int64 five = {{5}}, int64 nine = {{9}}, bool yes = {{1}}> {{
        first = {first}
        last = Loop<body = step (int64 t, bool going, {kind} out) => (bool on, {kind.replace("N", "M")} next) {{
            next = {grown}  size = {size}  next_t = Add(t, one)  left = Sub(nine, size)  on = {condition}
        }}>(nine, yes, first)
        y = {result}<axis = 0>(last) }}""")
    feeds = {"x": noise(1)}
    assert_close(rillet.load(file).compile().run(feeds), oracle(file)(feeds))


def test_unbind_drops_the_axis_as_in_onnxruntime():
    file = parse("""(float[3, T] x) => (y) <int64 one = {1}> {
        frames = SplitToSequence<axis = 1, keepdims = 0>(x, one)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(frames) }""")
    feeds = {"x": noise(3, 5)}
    assert_close(rillet.load(file).compile().run(feeds), oracle(file)(feeds))


def test_weights_that_a_loop_only_passes_on_are_no_state():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[T, 8] x) => (float[T, 8] y, float[8, 8] last) <float[8] zeros = {0, 0, 0, 0, 0, 0, 0, 0}> {
            length = Shape<end = 1>(x)
            trips = Squeeze(length)
            last, h, clip, y = Loop(trips, "", weights, zeros, x) <body = step (
                int64 i, bool on, float[8, 8] w, float[8] state, float[T, 8] rows
            ) => (bool still, float[8, 8] w2, float[8] following, float[T, 8] rows2, float[8] item) {
                still = Identity(on)
                w1 = Identity(w)
                w2 = Identity(w1)
                rows2 = Identity(rows)
                row = Gather(rows, i)
                mixed = MatMul(state, w)
                total = Add(mixed, row)
                following = Tanh(total)
                item = Identity(following)
            }>
        }""")
    weights, x = noise(8, 8) / 4, noise(9, 8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    states = list(itertools.accumulate(x, lambda h, row: np.tanh(h @ weights + row), initial=np.zeros(8, "f4")))
    assert_close(rillet.load(model).compile().run({"x": x}), {"y": np.stack(states[1:]), "last": weights})
    stream = rillet.load(model, outputs=["y"]).pulse("T").compile().stream()
    assert_close(stream.push({"x": x}), {"y": np.stack(states[1:])})
    assert max(array.size for name, array in stream.snapshot().items() if name.startswith("state.")) == 8
