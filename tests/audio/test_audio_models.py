"""`rillet.audio` inside models: compiled, streamed, saved and exported, against the same functions on arrays."""

import numpy as np
import onnxruntime
import pytest
from scipy import signal

import rillet
from rillet import audio

SOS = signal.butter(3, 10, "highpass", fs=48000, output="sos")
FUNCTIONS = {
    "down": (lambda x: audio.resample(x, 44100, 16000), 5e-6),
    "up": (lambda x: audio.resample(x, 16000, 48000), 5e-6),
    "many phases": (lambda x: audio.resample(x, 2003, 1009), 5e-6),
    "sosfilt": (lambda x: audio.sosfilt(SOS, x), 1e-6),
    "librosa": (lambda x: audio.log_mel(x, 8000, n_fft=128, hop_length=50, n_mels=16, top_db=None), 1e-3),
    "whisper": (lambda x: audio.log_mel(x, convention="whisper", peak_db=65), 5e-5),
    "fbank": (lambda x: audio.fbank(x, use_energy=True).mT, 1e-3),
    "fbank, mirrored": (lambda x: audio.fbank(x, snip_edges=False).mT, 1e-3),
}
SHORTEST = {"whisper": 201, "fbank, mirrored": 200}


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_stream_gives_what_arrays_do(name):
    function, error = FUNCTIONS[name]
    program = rillet.trace(lambda x: {"y": function(x)}, {"x": "B,2,T,f32"}).pulse("T").compile()
    assert not program.host_ops
    for length in (SHORTEST.get(name, 0), SHORTEST.get(name, 0) + 1, 882, 4567):
        x, stream = noise(3, 2, length), program.stream()
        pieces = [stream.push({"x": chunk}) for chunk in np.array_split(x, 7, -1)] + [stream.flush()]
        y = np.concatenate([piece["y"] for piece in pieces], -1)
        np.testing.assert_allclose(y, function(x), atol=error, rtol=0, strict=True)


def test_whispers_clamp_runs_on_whole_clips_and_tells_how_to_stream(tmp_path):
    def features(x):
        return {"y": audio.log_mel(audio.resample(x, 44100, 16000), convention="whisper")}

    model, x = rillet.trace(features, {"x": "B,T,f32"}), noise(2, 9000) * np.float32([[1], [0.1]])
    x[:, 3000:6000] = 0
    program = model.compile()
    assert not program.host_ops
    model.save(tmp_path / "m.onnx")
    (saved,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x})
    np.testing.assert_allclose(saved, features(x)["y"], atol=1e-3, strict=True)
    exact = 100 ** features(x.astype(float))["y"]  # as amplitudes, since float32 errs by a share of the loudest bin
    assert (abs(100 ** program.run({"x": x})["y"] - exact) < 5e-6 * exact.max((1, 2), keepdims=True)).all()
    with pytest.raises(rillet.StreamError, match="peak_db= or top_db=None"):
        model.pulse("T")


def test_a_filter_may_be_an_input():
    model = rillet.trace(lambda sos, x: {"y": audio.sosfilt(sos, x, axis=0)}, {"sos": "2,6,f64", "x": "T,2,f32"})
    x, stream = noise(500, 2), model.pulse("T", 4).compile().stream()
    y = np.concatenate([stream.push({"sos": SOS, "x": x})["y"], stream.flush()["y"]])
    np.testing.assert_allclose(y, signal.sosfilt(SOS, x, axis=0), atol=1e-6)


def test_quantizing_leaves_the_front_end_in_float():
    time = np.arange(8000) / 16000
    clip = (np.sin(2000 * time) * np.exp(-12 * time) + noise(8000) / 1000).astype(np.float32)
    model = rillet.trace(lambda x: audio.fbank(audio.resample(x, 3, 2) * 32768, 8000) @ noise(23, 8), {"x": "T"})
    report = model.quantize([{"x": clip}]).quantization
    assert [layer.weights for layer in report.layers] == ["float", "float", "int8"]
    assert report.errors["output"] < 0.02
