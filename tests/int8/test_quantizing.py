"""`model.quantize` and `rillet quantize`."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from int8_harness import assert_weights_are_bytes, by_onnxruntime, noise, parse, relative_error, speech, vision

import rillet
from rillet.cli import main

CLIPS = [{"x": noise(1, 20, 30, seed=seed)} for seed in range(4)]


@pytest.fixture(scope="module")
def model():
    return rillet.load(speech())


@pytest.mark.parametrize(
    ("activations", "kinds"),
    [
        ("auto", ["static", "static", "dynamic", "static"]),
        ("static", ["static"] * 4),
        ("dynamic", ["static", "dynamic", "dynamic", "dynamic"]),
        ("float", ["float"] * 4),
    ],
)
def test_the_result_runs_streams_and_saves(model, activations, kinds, tmp_path):
    quantized, path = model.quantize(iter(CLIPS), activations=activations), tmp_path / "m.onnx"
    assert [layer.activations for layer in quantized.quantization.layers] == kinds
    assert all(0 < layer.error < 0.02 for layer in quantized.quantization.layers)
    assert_weights_are_bytes(quantized)

    stream = quantized.pulse("T").compile().stream()
    y, exact = stream.push(CLIPS[0])["y"], by_onnxruntime(speech(), CLIPS[0])["y"]
    assert relative_error(y, exact) == pytest.approx(quantized.quantization.errors["y"], rel=0.3)
    assert relative_error(y, exact) < 0.03

    # A last bit may tip a rounding, so the ways of running agree only to well within the error of int8.
    quantized.save(path)
    loaded = rillet.load(path)
    assert_weights_are_bytes(loaded)
    assert path.stat().st_size < 0.45 * speech().ByteSize()
    for other in quantized.recipe.evaluate(CLIPS[0]), by_onnxruntime(path, CLIPS[0]), loaded.recipe.evaluate(CLIPS[0]):
        assert relative_error(other["y"], y) < 0.005
    (fused,) = onnxruntime.InferenceSession(path).run(None, CLIPS[0])
    assert relative_error(fused, exact) < 0.05


def test_a_pulsed_result_saves(model, tmp_path):
    pulsed = model.quantize(CLIPS).pulse("T")
    pulsed.save(tmp_path / "m.onnx")
    loaded = rillet.load(tmp_path / "m.onnx")
    assert_weights_are_bytes(loaded)
    first, second = (each.compile().stream().push(CLIPS[0])["y"] for each in (pulsed, loaded))
    assert relative_error(first, second) < 0.005


def test_a_vision_network_at_another_size(tmp_path):
    quantized = rillet.load(vision()).quantize([{"x": noise(4, 3, 12, 12)}])
    quantized.save(tmp_path / "m.onnx")
    feeds = {"x": noise(1, 3, 7, 10)}
    saved, got = by_onnxruntime(tmp_path / "m.onnx", feeds), quantized.recipe.evaluate(feeds)
    for name, wanted in by_onnxruntime(vision(), feeds).items():
        assert relative_error(got[name], wanted) < 0.04
        assert relative_error(got[name], saved[name]) < 0.005


def test_a_tolerance_keeps_just_the_sensitive_layer_in_float():
    """One channel between the first two layers is a thousand times the others, and leaves them no steps."""
    loud = np.float32([1000] + [1] * 31)
    text = "g (float[N,32] x) => (float[N,32] y) { [a] p = MatMul(x, u) r = Relu(p) [b] q = MatMul(r, v) "
    text += "s = Relu(q) [c] y = MatMul(s, w) }"
    source = parse(text, u=noise(32, 32) * loud, v=noise(32, 32, seed=1) / loud[:, None], w=noise(32, 32, seed=2))
    model, feeds = rillet.load(source), {"x": noise(50, 32)}
    assert model.quantize([feeds]).quantization.errors["y"] > 0.3
    quantized = model.quantize([feeds], tolerance=0.03)
    assert [layer.name for layer in quantized.quantization.layers if layer.weights == "float"] == ["b"]
    assert relative_error(quantized(feeds)["y"], by_onnxruntime(source, feeds)["y"]) <= 0.03
    assert {layer.weights for layer in model.quantize([feeds], tolerance=0).quantization.layers} == {"float"}


def test_a_large_table_is_kept_in_bytes():
    table = noise(1024, 64) * np.logspace(-3, 3, 1024, dtype=np.float32)[:, None]
    model = rillet.load(parse("g (int64[N] ids) => (float[N,64] y) { y = Gather(table, ids) }", table=table))
    quantized, ids = model.quantize([{"ids": [1, 2]}]), np.array([0, 500, 1023])
    assert all(
        wire.value.nbytes <= table.size
        for n in quantized.recipe.core_graph.nodes
        for wire in n.inputs
        if wire.value is not None
    )
    assert max(map(relative_error, quantized(ids)["y"], table[ids])) < 0.01


@pytest.mark.parametrize("level", [0, 1e-38, 3])
def test_constant_samples_give_sound_scales(model, level):
    quantized = model.quantize([{"x": np.full((1, 20, 5), level, np.float32)}])
    assert np.isfinite(quantized.recipe.evaluate(CLIPS[0])["y"]).all()
    assert quantized.quantization.layers[0].activations == ("static" if level == 3 else "float")


@pytest.mark.parametrize(
    ("samples", "options", "phrase"),
    [
        ([], {}, "without data"),
        ([{"x": noise(1, 20, 0)}], {}, "without data"),
        (CLIPS[0], {}, "a list of feeds"),
        ([CLIPS[0], {"y": 1}], {}, 'sample 1: the model has no input "y"'),
        ([{"x": noise(1, 21, 5)}], {}, "sample 0"),
        ([CLIPS[0], {"x": noise(1, 20, 5) * np.nan}], {}, 'sample 1: NaN or infinity reaches "conv"'),
        ([{"x": noise(1, 20, 5) * np.inf}], {}, "NaN or infinity"),
        (CLIPS, {"activations": "int4"}, "activations must be"),
        (CLIPS, {"weights": "int2"}, "weights must be"),
        (CLIPS, {"weights": "int4", "block_size": 48}, "block_size must be"),
        (CLIPS, {"weights": "int4", "activations": "static"}, "no static activations"),
        (CLIPS, {"tolerance": np.nan}, "tolerance must be"),
    ],
)
def test_refusals(model, samples, options, phrase):
    with pytest.raises(rillet.Error, match=phrase):
        model.quantize(samples, **options)


def test_the_order_of_transforms(model):
    with pytest.raises(rillet.Error, match="Quantize the whole-clip model"):
        model.pulse("T").quantize(CLIPS)
    with pytest.raises(rillet.Error, match="quantized already"):
        model.quantize(CLIPS).quantize(CLIPS)
    with pytest.raises(rillet.Error, match='cannot differentiate "conv"'):
        model.quantize(CLIPS).vjp(["x"])


def test_a_result_is_told_apart_by_its_samples_and_pickles(model):
    first, second = (model.quantize([clip]) for clip in CLIPS[:2])
    assert first.recipe.key != second.recipe.key
    np.testing.assert_equal(
        pickle.loads(pickle.dumps(first)).recipe.evaluate(CLIPS[0]), first.recipe.evaluate(CLIPS[0])
    )


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(speech(), "m.onnx")
    np.savez("a.npz", **CLIPS[0])
    np.save("b.npy", CLIPS[1]["x"])
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", "m.onnx", "q.onnx", "a.npz", "b.npy", "--activations", "static"])
    assert ["conv", "int8", "static"] in [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert_weights_are_bytes(rillet.load("q.onnx"))
