"""`trace` itself, models inside it, the helpers that NumPy lacks, and the examples and documents."""

import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
from custom_models import assert_close, normal, onnx_model, snake, streamed, vocoded, vocoder
from numpy_oracle import check

import rillet
from rillet import extend

ROOT = Path(__file__).parents[2]


def test_inputs_go_by_name_or_in_order_and_outputs_get_names():
    facts = {"b": "2,i64", "a": "2"}
    assert rillet.trace(lambda a, b: {"y": a}, facts).outputs["y"].dtype == np.float32
    assert rillet.trace(lambda p, q: p, facts).outputs["output"].dtype == np.int64
    assert list(rillet.trace(lambda a, b: (a, 1), facts).outputs) == ["output0", "output1"]


def test_trace_refuses_what_it_cannot_keep():
    kept = []
    rillet.trace(lambda x: kept.append(x) or x, {"x": "2"})
    for function, message in [
        (lambda x: x + kept[0], "another trace"),
        (lambda x: None, "NoneType"),
        (lambda x: x * 1j, "complex output"),
        (lambda x: rillet.scan(lambda h, item: (x.__iadd__(1), h), x, x), "from outside"),
        (lambda x: rillet.scan(lambda h, item: (np.append(h, item), item), x, x), "cannot broadcast"),
        (lambda x: rillet.scan(lambda h, item: (item > h, h), 0.5, x), "starts as float64, but a step gives bool"),
    ]:
        with pytest.raises(rillet.Error, match=message):
            rillet.trace(function, {"x": "2"})
    with pytest.raises(rillet.LoadError, match="trace has ended"):
        kept[0] + 1
    with pytest.raises(rillet.InputError, match=r"test_traced_models.py:\d+.*broadcast"):
        rillet.trace(lambda a, b: a + b, {"a": "T", "b": "U"})(normal(2), normal(3))


def test_a_model_inside_trace_takes_the_callers_sizes_and_streams():
    model, x = rillet.load(vocoder(), ops=[snake]), normal(4, 21)

    def function(x):
        once = model(x[None, :, ::2] * np.float64(2))["y"]
        return {"y": model({"x": once[:, :4]})["y"][0]}

    whole, expected = rillet.trace(function, {"x": "4,T"}), vocoded(vocoded(x[None, :, ::2] * 2)[:, :4])[0]
    np.testing.assert_allclose(whole(x=x)["y"], expected, 1e-3, 1e-3)
    assert_close(np.hstack([piece["y"] for piece in streamed(whole, "x", x, 1)]), whole(x)["y"])
    with pytest.raises(rillet.ShapeError, match=r'input "x" is \[1,4,T,f32\], but it is given \[1,5,T,f32\]'):
        rillet.trace(model, {"x": "1,5,T"})
    with pytest.raises(rillet.LoadError, match="has state"):
        rillet.trace(model.pulse("T"), {"x": "1,4,1"})
    with pytest.raises(rillet.InputError, match="takes the inputs"):
        model(x, x)


def test_a_model_that_sizes_from_data_can_be_called_twice():
    positives = rillet.trace(lambda x: {"y": np.cumsum(x[x > 0])}, {"x": "N"})
    check(lambda x: (positives(x)["y"], positives(-x[1:])["y"], x[x > 1]), {"x": normal(9)}, {9: "N"}, compiled=True)


def test_a_model_that_only_its_feeds_type():
    text = "g (float[] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    summed = rillet.load(onnx_model(text))
    assert_close(rillet.trace(lambda x: summed(x, np.array([1])), {"x": "T,3"})(normal(4, 3))["y"], normal(4, 3).sum(1))


def test_conv_is_onnxruntimes():
    text = """g (float[2,4,9,7] x) => (float[] y) {
        y = Conv<strides = [2, 1], dilations = [1, 2], pads = [2, 1, 0, 1], group = 2>(x, w, b) }"""
    x, w, b = normal(2, 4, 9, 7), normal(6, 2, 3, 2, seed=1), normal(6)
    (expected,) = onnxruntime.InferenceSession(onnx_model(text, w=w, b=b).SerializeToString()).run(None, {"x": x})

    def convolved(x):
        return rillet.conv(x, w, b, stride=(2, 1), dilation=(1, 2), padding=[(2, 0), 1], groups=2)

    assert_close(convolved(x), expected)
    assert_close(rillet.trace(convolved, {"x": "B,4,T,7"})(x)["output"], expected)


@pytest.mark.parametrize(("size", "hop"), [(16, 8), (16, 4), (15, 4)])
def test_the_stft_is_inverted_and_streams(size, hop):
    window, x = np.hanning(size + 1)[:-1], normal(2, 60)
    frames = np.stack([x[:, start : start + size] for start in range(0, 61 - size, hop)], 1)
    assert_close(rillet.stft(x, window, hop), np.fft.rfft(frames * window))

    def there_and_back(x):
        spectrum = rillet.stft(np.pad(x, [(0, 0), (size - hop, size)]), window, hop)
        return {"y": rillet.istft(spectrum, window, hop)[:, size - hop : size - hop + x.shape[1]]}

    assert_close(there_and_back(x)["y"], x)
    pieces = streamed(rillet.trace(there_and_back, {"x": "2,T"}), "x", x, 1, chunk=7)
    assert_close(np.hstack([piece["y"] for piece in pieces]), x)


def test_the_inverse_stft_refuses_gaps():
    with pytest.raises(rillet.ShapeError, match="shorter hop"):
        rillet.istft(np.zeros((3, 5), complex), np.hanning(8), 8)


def test_scan():
    def smooth(x, decay=0.5, reverse=False):
        return rillet.scan(lambda h, item: (decay * h + item,) * 2, 0, x, axis=1, reverse=reverse)

    def step(state, items):
        count, peak = state
        return (count + (items[0] > 0), np.maximum(peak, items[1])), (peak * count, items[0] * 1j)

    x = normal(2, 6)
    assert_close(smooth(x)[1], x @ np.triu(0.5 ** (np.arange(6.0) - np.arange(6)[:, None])))
    check(lambda x: (smooth(x), smooth(x, x[:, 0], True)), {"x": x}, {6: "T"}, compiled=True)
    check(lambda x: rillet.scan(step, (np.zeros(6, int), x[0]), (x, -x)), {"x": x})
    check(lambda x: rillet.scan(lambda h, row: (row + np.sum(h), h), 1, x), {"x": x})
    check(lambda x: rillet.scan(lambda h, k: (h + x * k, h), 0, np.arange(3)), {"x": x}, {6: "T"})
    assert smooth(x[:, :0])[1].shape == (2, 0)
    model = rillet.trace(lambda x: {"y": smooth(x)[1]}, {"x": "2,T"})
    assert_close(np.hstack([piece["y"] for piece in streamed(model, "x", x, 1)]), smooth(x)[1])


@pytest.mark.parametrize("rate", [16000, 44100])
def test_the_denoising_example(tmp_path, rate):
    """With a stand-in for NSNet2, against a frame-by-frame loop."""
    text = "g (float[B,N,161] f) => (float[B,N,161] gains) { h = MatMul(f, w) gains = Sigmoid(h) }"
    weights = normal(161, 161) / 20
    paths = [tmp_path / name for name in ("model.onnx", "noisy.wav", "clean.wav")]
    paths[0].write_bytes(onnx_model(text, w=weights).SerializeToString())
    soundfile.write(paths[1], normal(1000, 2) / 8, rate)
    runpy.run_path(ROOT / "examples/denoise.py")["main"](*paths)

    speech = rillet.audio.resample(soundfile.read(paths[1])[0][:, 1], rate, 16000)
    padded, window = np.pad(speech, (160, 320)), np.sin(np.pi * np.arange(320) / 320)
    expected = np.zeros_like(padded)
    for start in range(0, len(padded) - 319, 160):
        spectrum = np.fft.rfft(padded[start : start + 320] * window)
        gains = 1 / (1 + np.exp(-np.log10(np.maximum(abs(spectrum) ** 2, 1e-12)) @ weights))
        expected[start : start + 320] += np.fft.irfft(spectrum * gains) * window
    expected = rillet.audio.resample(expected[160:-320], 16000, rate)[:1000]
    np.testing.assert_allclose(soundfile.read(paths[2])[0][:, 1], expected, atol=1e-4)


def test_the_extending_example(tmp_path):
    example, x = runpy.run_path(ROOT / "examples/extending.py"), normal(6, 16)
    example["main"]()
    journal, unit = extend.Journal(), x / np.sqrt((x * x).mean(-1, keepdims=True)) * 3
    expected = unit + unit / (1 + abs(unit))
    model = extend.rewrite(rillet.trace(example["network"], {"x": "T,16"}), example["rules"], journal)
    assert [entry.split()[2] for entry in journal.entries] == ["fold_factor_into_gain", "recognise_residual"]
    assert model.compile().host_ops == []
    assert_close(model(x)["y"], expected)
    model.save(tmp_path / "saved.onnx")
    assert_close(onnxruntime.InferenceSession(tmp_path / "saved.onnx").run(None, {"x": x})[0], expected)
    rillet.check_op(rillet.op("acme::Network")(lambda x: example["network"](x)["y"]), x)
    direction = normal(6, 16, seed=1).astype(float)
    ahead, behind = (example["network"](x + direction * step)["y"] for step in (1e-6, -1e-6))
    slope = np.sum(model.vjp(["x"])(x, x)["grad.x"] * direction)
    assert slope == pytest.approx(np.sum((ahead - behind) * x) / 2e-6, rel=1e-3)

    class OnHost(example["RmsNorm"]):
        expand = extend.Op.expand

    on_host = rillet.trace(lambda x: {"y": extend.apply(OnHost(3), x)}, {"x": "T,16"})
    assert len(on_host.compile().host_ops) == 1
    assert_close(np.vstack([piece["y"] for piece in streamed(on_host, "x", x, 0)]), unit)


def test_an_outside_operator_is_never_taken_from_the_cache():
    for factor in (2, 3):
        scale = extend.MiniOp(
            "scale", lambda x, k=factor: x * k, extend.Cost(muls=1), formula=lambda x, k=factor: x * k
        )
        model = rillet.trace(lambda x, scale=scale: extend.apply(scale, x), {"x": "3"})
        assert_close(model(normal(3))["output"], normal(3) * factor)
