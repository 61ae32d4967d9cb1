"""Exported models with state, call for call against a `Stream`."""

import numpy as np
import pytest
from toolchains import TOOLCHAINS, Output, clip_calls, run_call

import rillet
from rillet.export import export
from rillet.export.signature import Outcome
from rillet.graph import Fact, Graph, Scope, dims
from rillet.graph.facts import F32
from rillet.graph.streaming import State
from rillet.ops import placeholder
from tests.streaming.stream_harness import joined, parse
from tests.streaming.test_any_block_size import CLIP, KNOBS, NETWORKS, SIZES, blocks, network

HOST = TOOLCHAINS["host"]
RNG = np.random.default_rng(0)
WINDOW = np.hanning(17)[:-1].astype(np.float32)
WEIGHTS = RNG.standard_normal((9, 9), np.float32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def filtered(x, gain):
    """Outputs of two rates, with a delay, padding at both ends and a recurrence."""
    spectrum = rillet.stft(np.pad(x, [(0, 0), (8, 16)]), WINDOW, 8)
    mask = np.tanh(np.cumsum(spectrum.real @ WEIGHTS, axis=1) * gain)
    return {"y": rillet.istft(spectrum * mask, WINDOW, 8)[:, 8 : 8 + x.shape[1]], "mask": mask}


def assert_played(results, wanted):
    assert [status for status, _ in results] == [Outcome.OK] * len(wanted)
    for (_, arrays), expected in zip(results, wanted, strict=True):
        for got, want in zip(arrays, expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * np.abs(want).max(initial=1))


def play_clips(toolchain, folder, pulsed, clips, **options):
    pulsed.export(folder, target=toolchain.target, **options)
    scripts = [clip_calls(pulsed, feeds, steps) for feeds, steps in clips]
    calls, wanted = ([item for script in scripts for item in script[side]] for side in (0, 1))
    assert_played(toolchain.play(folder, "model", calls), wanted)


@pytest.fixture(scope="module")
def pulsed():
    return rillet.trace(filtered, {"x": "C,T,f32", "gain": "9,f32"}).pulse("T", 16)


@pytest.mark.parametrize("name", [name for name in TOOLCHAINS if name not in ("dispatch", "nehalem", "haswell")])
def test_pulses_and_flush_are_those_of_a_stream(name, pulsed, tmp_path):
    shapes = [(2, 0), (1, 5), (3, 16), (2, 75), (0, 20)]
    clips = [({"x": normal(channels, steps), "gain": normal(9)}, steps) for channels, steps in shapes]
    play_clips(TOOLCHAINS[name].require(), tmp_path, pulsed, clips, bounds={"C": 3})


def test_inputs_of_unequal_lengths(tmp_path):
    def joined(a, b, c):
        return {"y": a[2:] + b[::2][2:] + c}

    pulsed = rillet.trace(joined, {"a": "T,3,f32", "b": "2*T,3,f32", "c": "T-2,3,f32"}).pulse("T", 2)
    clips = [({"a": normal(n, 3), "b": normal(2 * n, 3), "c": normal(n - 2, 3)}, n) for n in (2, 3, 8, 9)]
    play_clips(HOST, tmp_path, pulsed, clips)


def test_a_refused_call_leaves_the_stream_as_it_was(pulsed, tmp_path):
    pulsed.export(tmp_path, bounds={"C": 3})
    (init, first, second, flush), wanted = clip_calls(pulsed, {"x": normal(2, 35), "gain": normal(9)}, 35)
    refused = {
        Outcome.TOO_LARGE: [("run", 4, *first[2:]), ("run", 2**64 - 1, *first[2:]), ("flush", 2, 17, *flush[3:])],
        Outcome.BAD_SIZES: [("run", 1, *first[2:]), ("flush", 3, *flush[2:])],
    }
    bad = [call for calls in refused.values() for call in calls]
    results = HOST.play(tmp_path, "model", [init, first, *bad, second, flush, first, flush, init, first])
    statuses = [status for status, calls in refused.items() for _ in calls]
    assert [status for status, _ in results] == [0, 0, *statuses, 0, 0, Outcome.ENDED, Outcome.ENDED, 0, 0]
    assert_played([result for result in results if not result[0]], wanted + wanted[:2])


def test_scores_that_outweigh_a_finite_mask_are_refused(tmp_path):
    def attend(x):
        age = np.arange(x.shape[0], like=x)[:, None] - np.arange(x.shape[0], like=x)
        scores = x @ x.T + np.where((age >= 0) & (age < 3), np.float32(0), np.float32(-1e4))
        shares = np.exp(scores - scores.max(1, keepdims=True))
        return {"y": shares / shares.sum(1, keepdims=True) @ x}

    pulsed = rillet.trace(attend, {"x": "T,4"}).pulse("T", 2)
    pulsed.export(tmp_path)
    (init, first, *rest), wanted = clip_calls(pulsed, {"x": normal(7, 4)}, 7)
    loud = tuple(x * 1000 if isinstance(x, np.ndarray) else x for x in first)
    results = HOST.play(tmp_path, "model", [init, first, loud, *rest])
    assert results.pop(2)[0] == Outcome.BAD_SIZES
    assert_played(results, wanted)


def test_a_pulse_past_the_end_of_a_table_is_refused(tmp_path):
    def coded(x):
        return {"y": x + np.asarray(WEIGHTS, like=x)[: x.shape[0]]}

    pulsed = rillet.trace(coded, {"x": "T,9,f32"}).pulse("T", 4)
    pulsed.export(tmp_path)
    assert "#define MODEL_MAX_STEPS 9" in (tmp_path / "model.h").read_text()
    (init, first, second, flush), wanted = clip_calls(pulsed, {"x": normal(9, 9)}, 9)
    results = HOST.play(tmp_path, "model", [init, first, second, second, flush])
    assert results.pop(3)[0] == Outcome.BAD_SIZES
    assert_played(results, wanted)


def test_a_clip_cannot_end_where_the_model_forbids(tmp_path):
    pulsed = rillet.trace(lambda x: {"y": x.reshape(-1, 2).sum(axis=1)}, {"x": "T,f32"}).pulse("T", 4)
    pulsed.export(tmp_path)
    ends = [("flush", n, np.ones(n, np.float32), Output((1,), F32), Output((1,))) for n in (3, 2)]
    _, odd, even = HOST.play(tmp_path, "model", [("init",), *ends])
    assert odd[0] == Outcome.BAD_SIZES
    assert_played([even], [[[2], [1]]])


def test_fed_back_caches_are_state(tmp_path):
    step = rillet.trace(lambda x, h: {"y": h @ WEIGHTS, "g": np.tanh(x + h)}, {"x": "9,f32", "h": "9,f32"})
    model, feeds = step.feedback({"g": "h"}), [{"x": x} for x in normal(4, 9)]
    model.export(tmp_path)
    stream = model.compile().stream()
    wanted = [[stream.step(fed)["y"].copy()] for fed in feeds]
    calls = [run_call(model, fed, outputs) for fed, outputs in zip(feeds, wanted, strict=True)]
    assert_played(HOST.play(tmp_path, "model", [("init",), *calls] * 2), [[], *wanted] * 2)


@pytest.mark.parametrize("initial", [np.float32(7), np.arange(3, dtype=np.float32)])
def test_state_starts_at_its_initial_value(initial, tmp_path):
    with Scope():
        x = placeholder("x", Fact(F32, (dims.symbol("B"), 3)))
        total = placeholder("state.total", x.fact)
        closed = Graph.close([x, total], {"y": total * 2, "next.state.total": total + x})
    graph = Graph(closed.inputs, closed.outputs, closed.output_names, states=(State("total", np.asarray(initial)),))
    export(graph, tmp_path, "model", "host", {"B": 4}, "f32")
    x = normal(2, 3)
    calls = [("init",), *[("run", 2, x, Output((2, 3), F32))] * 2]
    assert_played(HOST.play(tmp_path, "model", calls), [[], [2 * initial + 0 * x], [2 * (initial + x)]])


def assert_outcomes(results, wanted):
    """Each of `wanted` is an outcome, or the outputs of a call that succeeds."""
    for result, want in zip(results, wanted, strict=True):
        if isinstance(want, Outcome):
            assert result[0] == want
        else:
            assert_played([result], [want.values()])


@pytest.mark.parametrize("name", ["host", "valgrind", "wasm"])
def test_a_cache_grows_up_to_its_bound_and_rewinds(name, tmp_path):
    def attend(x, past):
        present = np.concatenate([past, x])
        return {"y": np.tanh(x @ present.T) @ present, "present": present}

    toolchain = TOOLCHAINS[name].require()
    model = rillet.trace(attend, {"x": "S,9,f32", "past": "P,9,f32"}).feedback({"present": "past"})
    model.export(tmp_path, target=toolchain.target, bounds={"S": 30, "P": 40})
    stream, calls, wanted = model.compile().stream(), [("init",)], [{}]
    for rows in (30, 1, 10, -32, -4, 13, 1):
        fits = 0 <= len(stream.snapshot().get("state.past", ())) + rows <= 40
        if rows < 0:
            calls.append(("rewind", -rows))
            wanted.append(stream.rewind(-rows) or {} if fits else Outcome.BAD_SIZES)
        else:
            calls.append(("run", rows, normal(rows, 9), Output((rows, 9), np.float32)))
            wanted.append(stream.step({"x": normal(rows, 9)}) if fits else Outcome.TOO_LARGE)
    assert_outcomes(toolchain.play(tmp_path, "model", calls), wanted)


def test_a_failed_call_puts_back_the_rows_that_it_overwrote(tmp_path):
    ends = "(float[2, 9] x, int64[2, 1] at, int64 row, float[50, 9] past) => (float[9] y, float[50, 9] present)"
    file = parse(ends + ' { present = ScatterND<reduction = "add">(past, at, x) y = Gather(present, row) }')
    model = rillet.load(file).feedback({"present": "past"})
    model.export(tmp_path)
    stream, calls, wanted = model.compile().stream(), [("init",)], [{}]
    for row in (3, 50, 3, 50, 4):
        feeds = {"x": normal(2, 9), "at": np.array([[3], [4]]), "row": np.array(row)}
        calls.append(("run", *feeds.values(), Output((9,), np.float32)))
        wanted.append(stream.step(feeds) if row < 50 else Outcome.BAD_INDEX)
    assert_outcomes(HOST.play(tmp_path, "model", calls), wanted)


def test_a_derived_cache_and_a_branch_need_no_bounds_of_their_own(tmp_path):
    def attend(x):
        positions = np.cumsum(np.ones_like(x[:, 0], np.int64))
        return {"y": np.where(positions[:, None] >= positions, np.tanh(x @ x.T), 0) @ x}

    pulsed = rillet.trace(attend, {"x": "T,9,f32"}).pulse("T", 2, max_length=25)
    play_clips(HOST, tmp_path, pulsed, [({"x": normal(n, 9)}, n) for n in (25, 4)])

    arms = "then_branch = a () => (p) { p = Concat<axis = 0>(x, x) }, else_branch = b () => (q) { q = Neg(x) }"
    model = rillet.load(parse(f"(bool flag, float[N] x) => (float[?] y) {{ y = If<{arms}>(flag) }}"))
    model.export(tmp_path, bounds={"N": 5})
    call = run_call(model, {"flag": np.array(True), "x": normal(5)}, [normal(10)])
    assert_played(HOST.play(tmp_path, "model", [("init",), call]), [[], [np.tile(normal(5), 2), [10]]])


def test_an_audio_front_end(tmp_path):
    def features(x):
        speech = rillet.audio.sosfilt([1, -2, 1, 1, -1.99, 0.99003], rillet.audio.resample(x, 44100, 16000))
        mel = rillet.audio.log_mel(speech, convention="whisper", top_db=None)
        return {"speech": speech, "mel": mel, "fbank": rillet.audio.fbank(speech)}

    pulsed = rillet.trace(features, {"x": "T,f32"}).pulse("T")
    play_clips(HOST, tmp_path, pulsed, [({"x": normal(3000)}, 3000)])


def blocks_of(name, **options):
    """A model of the streaming tests, its clip in blocks that one call takes, and a stream for the answers."""
    pulsed = rillet.load(network(NETWORKS[name][0])).pulse("T", **options)
    return pulsed, [x.copy() for x in blocks(CLIP, SIZES)], pulsed.compile().stream()


@pytest.mark.parametrize(("name", "kind"), [("host", "causal"), ("valgrind", "in hops"), ("wasm", "in hops")])
def test_process_takes_any_number_of_frames(name, kind, tmp_path):
    toolchain, (pulsed, clip, stream) = TOOLCHAINS[name].require(), blocks_of(kind, up_to=20)
    pulsed.export(tmp_path, target=toolchain.target)
    clip = [x for x in clip if x.shape[-1] <= 20 or name != "wasm"] * 3
    calls = [("process", x.shape[-1], x, Output((1, 5, x.shape[-1]), np.float32)) for x in clip]
    wanted = [stream.process({"x": x}) for x in clip]
    assert_outcomes(toolchain.play(tmp_path, "model", [("init",), *calls]), [{}, *wanted])
    assert f"#define MODEL_LATENCY {pulsed.latency}\n" in (tmp_path / "model.h").read_text()


def test_a_run_takes_whole_pulses_up_to_the_most(tmp_path):
    pulsed, _, stream = blocks_of("in hops", up_to=20)
    pulsed.export(tmp_path)
    calls, wanted = [("init",)], [{}]
    for steps in (20, 24, 4, 6, 0, 12):
        calls.append(("run", steps, normal(1, 2, steps), Output((1, 5, steps), np.float32)))
        refusal = Outcome.TOO_LARGE if steps > 20 else Outcome.BAD_SIZES if steps % 4 else None
        wanted.append(refusal or stream.step({"x": normal(1, 2, steps)}))
    tail = joined([stream.push({"x": normal(1, 2, 3)}), stream.flush()])
    calls.append(("flush", 3, normal(1, 2, 3), Output((1, 5, 3), np.float32), Output((1,))))
    assert_outcomes(HOST.play(tmp_path, "model", calls), [*wanted, tail | {"frames": [3]}])


@pytest.mark.parametrize("name", ["host", "wasm"])
def test_one_object_plays_the_weights_that_are_set(name, tmp_path):
    toolchain, model = TOOLCHAINS[name].require(), rillet.load(network(KNOBS, ", float[1, 3] knobs"))
    exposed = model.weights_as_inputs(["far", "w"]).pulse("T", up_to=64)
    exposed.export(tmp_path, target=toolchain.target, settings=["w", "far"])
    assert "#define MODEL_SETTING_W 75\n" in (tmp_path / "model.h").read_text()
    x, room = CLIP[..., :60].copy(), Output((1, 5, 60), np.float32)
    calls, wanted = [("init",), ("process", 60, x, normal(1, 3), room)], [{}, Outcome.UNSET]
    for scale in (1, -0.5):
        weights = {"far": normal(5, 5, 3) * scale, "w": normal(5, 2, 3) + scale}
        stream = model.with_weights(weights).pulse("T").compile().stream()
        calls += [("init",), ("set", np.concatenate([w.ravel() for w in weights.values()]))]
        wanted += [{}, {}]
        for knobs in (normal(1, 3), normal(1, 3), normal(1, 3) + 1):
            calls.append(("process", 60, x, knobs, room))
            wanted.append(stream.push({"x": x, "knobs": knobs}))
    assert_outcomes(toolchain.play(tmp_path, "model", calls), wanted)


def test_a_model_with_no_time_takes_settings_too(tmp_path):
    model = rillet.trace(lambda x, w: {"y": x @ np.tanh(w)}, {"x": "N,9,f32", "w": "9,9,f32"})
    model.export(tmp_path, bounds={"N": 5}, settings=["w"])
    calls = [("init",), ("set", WEIGHTS), *(("run", n, normal(n, 9), Output((n, 9), np.float32)) for n in (5, 2))]
    wanted = [{}, {}, *({"y": normal(n, 9) @ np.tanh(WEIGHTS)} for n in (5, 2))]
    assert_outcomes(HOST.play(tmp_path, "model", calls), wanted)
    for settings, cause in [("w", "a list"), (["v"], "no input"), (["x"], "fixed shape")]:
        with pytest.raises(rillet.CompileError, match=cause):
            model.export(tmp_path, bounds={"N": 5}, settings=settings)
