"""Steps of any size, `process`, and inputs without time, against onnxruntime on the whole clip."""

import numpy as np
import pytest

import rillet
from rillet.codegen.ir import steps as ir
from rillet.driver import pipeline
from rillet.driver.programs import host_options
from tests.streaming.stream_harness import assert_close, assert_same, joined, noise, oracle, parse

WEIGHTS = {"w": noise(5, 2, 3), "far": noise(5, 5, 3) / 3, "back": noise(2, 5, 4), "mix": noise(3, 5), "two": [2]}
LAYERS = "a = Conv<pads = [2, 0]>(x, w) b = Tanh(a) c = Conv<pads = [140, 0], dilations = [70]>(b, far) "
NETWORKS = {
    "causal": (LAYERS + "y = Tanh(c)", 0),
    "looking ahead": (LAYERS + "y = Conv<pads = [1, 1]>(c, far)", 1),
    "in hops": (LAYERS + "d = Conv<strides = [4], pads = [3, 0]>(c, back) e = ConvTranspose<strides = [4]>(d, back) "
                "n = Shape<start = 2>(x) zero = Sub(n, n) y = Slice(e, zero, n, two)", 3),
}  # fmt: skip
KNOBS = (
    "front = Constant<value_ints = [0, 0, 142, 0, 0, 0]>() p = Pad(x, front) g = MatMul(knobs, mix) s = Sigmoid(g) "
    "bias = Unsqueeze(s, two) a = Conv(p, w) b = Add(a, bias) h = Tanh(b) y = Conv<dilations = [70]>(h, far)"
)


def network(body, more=""):
    return parse(f"(float[1, 2, T] x{more}) => (float[1, 5, T] y) {{ {body} }}", **WEIGHTS)


def blocks(clip, sizes):
    return np.split(clip, np.cumsum(sizes)[:-1], -1)


SIZES = [1, 70, 0, 200, 64, 3, 199, 17, 17, 700, 2]
CLIP = noise(1, 2, sum(SIZES))


@pytest.fixture(scope="module")
def causal():
    file = network(NETWORKS["causal"][0])
    return rillet.load(file).pulse("T", up_to=200).compile(), oracle(file)({"x": CLIP})


@pytest.mark.parametrize("up_to", [200, None])
@pytest.mark.parametrize("name", NETWORKS)
def test_process_gives_the_whole_clip_at_a_constant_latency(name, up_to):
    file, latency = network(NETWORKS[name][0]), NETWORKS[name][1]
    pulsed = rillet.load(file).pulse("T", up_to=up_to)
    assert pulsed.latency == latency
    program, pieces = pulsed.compile(), []
    stream = program.stream()
    for i, block in enumerate(blocks(CLIP, SIZES)):
        out = {"y": np.empty((1, 5, block.shape[-1]), np.float32)} if i % 2 else None
        pieces.append(stream.process({"x": block.copy()}, out))
        assert pieces[-1]["y"].shape[-1] == block.shape[-1]
        if i == 5:
            snapshot, stream = stream.snapshot(), program.stream()
            stream.restore(snapshot)
    whole = oracle(file)({"x": CLIP})["y"]
    assert_close(joined([*pieces, stream.flush()]), {"y": np.pad(whole, [(0, 0), (0, 0), (latency, 0)])})


def test_steps_of_any_size_run_in_bursts_and_mix_with_pushes(causal):
    program, whole = causal
    stream = program.stream()
    calls = [stream.step if size <= 200 and size != 64 else stream.push for size in SIZES]
    assert_close(joined([call({"x": x.copy()}) for call, x in zip(calls, blocks(CLIP, SIZES), strict=True)]), whole)
    with pytest.raises(rillet.InputError, match="a multiple of 1 up to 200"):
        stream.step({"x": noise(1, 2, 201)})
    assert list(rillet.load(network(NETWORKS["causal"][0])).pulse("T", up_to=48).recipe.core_graph.bursts) == [
        4,
        16,
        48,
    ]


def test_a_failed_call_of_many_bursts_changes_nothing(causal):
    program, whole = causal
    stream, pieces = program.stream(), []
    for block in blocks(CLIP, SIZES):
        for size in (199, 700):
            with pytest.raises(rillet.InputError, match="but the output has"):  # known only after it has run
                stream.process({"x": noise(1, 2, size)}, {"y": np.empty((1, 5, 1), np.float32)})
        pieces.append(stream.process({"x": block}))
    assert_close(joined(pieces), whole)


def test_snapshots_suit_the_same_model_with_a_fixed_pulse(causal):
    program, whole = causal
    first, second = program.stream(), rillet.load(network(NETWORKS["causal"][0])).pulse("T").compile().stream()
    start = first.push({"x": CLIP[..., :333]})
    second.restore(first.snapshot())
    assert_close(joined([start, second.push({"x": CLIP[..., 333:]})]), whole)


def test_what_process_cannot_do_is_refused():
    pulsed = rillet.load(network(LAYERS + "y = Conv<strides = [4]>(c, back)")).pulse("T", up_to=8)
    assert pulsed.latency is None
    with pytest.raises(rillet.StreamError, match='"y" has 1 frames for every 4 of "x"'):
        pulsed.compile().stream().process({"x": CLIP})
    model = rillet.load(network(NETWORKS["in hops"][0]))
    with pytest.raises(rillet.StreamError, match="one pulse is 4"):
        model.pulse("T", up_to=3)
    (stream := model.pulse("T").compile().stream()).process({"x": CLIP[..., :4]})
    with pytest.raises(rillet.StreamError, match="has frames queued"):
        stream.push({"x": CLIP})


@pytest.mark.parametrize("up_to", [None, 40])
def test_knobs_start_the_histories_and_take_effect_when_they_change(up_to):
    file = network(KNOBS, ", float[1, 3] knobs")
    pulsed, run, clip = rillet.load(file).pulse("T", 8, up_to=up_to), oracle(file), CLIP[..., :400]
    program, knobs = pulsed.compile(), noise(1, 3)
    stream = program.stream()
    feeds = [{"x": x.copy()} | ({"knobs": knobs} if i % 3 < 2 else {}) for i, x in enumerate(np.split(clip, 50, -1))]
    assert_close(joined(list(map(stream.step, feeds))), run({"x": clip, "knobs": knobs}))
    assert_same(program.run(feeds[0]), program.stream().step(feeds[0]))

    knobs[...] = 2  # the same array, as a knob that is being turned
    with pytest.raises(rillet.InputError):
        stream.step(feeds[0] | {"knobs": -knobs}, {"y": np.empty((1, 5, 1), np.float32)})
    turned = joined([stream.step(each) for each in feeds])["y"]
    assert_close({"y": turned[..., 142:]}, {"y": run({"x": clip, "knobs": knobs})["y"][..., 142:]})


def test_a_step_does_none_of_the_work_on_settings_or_on_the_start():
    pulsed = rillet.load(network(KNOBS, ", float[1, 3] knobs")).pulse("T", 8)
    *_, pulses, _ = pipeline.generate(pulsed.recipe.core_graph, host_options()).program.steps
    calls = [step for step in ir.walk([pulses]) if isinstance(step, ir.Call)]
    assert not {"g", "s"} & {origin for call in calls for origin in call.origins}
    assert max(call.work for call in calls) == 8 * 5 * 5 * 3


def test_weights_as_inputs_are_packed_when_they_are_fed():
    file = network(NETWORKS["causal"][0])
    model = rillet.load(file)
    pulsed = model.weights_as_inputs(["w", "far"]).pulse("T", up_to=64)
    stream, other = pulsed.compile().stream(), {"w": noise(5, 2, 3, seed=1), "far": noise(5, 5, 3, seed=1) / 3}
    for weights in ({name: WEIGHTS[name] for name in other}, other):
        stream.reset()
        first, *rest = blocks(CLIP, SIZES)
        pieces = [stream.process({"x": first} | weights), *(stream.process({"x": x}) for x in rest)]
        assert_close(joined(pieces), model.with_weights(weights).recipe.evaluate({"x": CLIP}))
    steps = ir.walk(pipeline.generate(pulsed.recipe.core_graph, host_options()).program.steps)
    products = [step.kernel for step in steps if isinstance(step, ir.Call) and step.kernel.factors]
    assert products and all(any(access.role == "constant" for access in kernel.accesses) for kernel in products)


def test_an_estimate_is_of_one_pulse_without_the_work_on_knobs():
    model = rillet.load(network(KNOBS, ", float[1, 3] knobs"))
    fixed, free = (model.pulse("T", 8, up_to=up_to).estimate("raspberry-pi-5").ticks for up_to in (None, 64))
    baked = model.with_weights({"knobs": noise(1, 3)}).pulse("T", 8).estimate("raspberry-pi-5").ticks
    assert fixed == free == pytest.approx(baked, rel=0.2)


@pytest.mark.parametrize("name", ["causal", "in hops"])
def test_a_saved_model_takes_the_same_steps(name, tmp_path):
    file = network(NETWORKS[name][0])
    rillet.load(file).pulse("T", up_to=200).save(tmp_path / "m.onnx")
    stream = rillet.load(tmp_path / "m.onnx").compile().stream()
    steps = [stream.step({"x": x})["y"] for x in blocks(CLIP[..., :400], [4, 200, 68, 128])]
    assert_close({"y": np.concatenate(steps, -1)}, oracle(file)({"x": CLIP[..., :400]}))
    with pytest.raises(rillet.InputError, match="up to 200"):
        stream.step({"x": CLIP[..., :204]})
