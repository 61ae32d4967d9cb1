"""examples/plugin, played by lilv's own host."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from toolchains import require, shell

import rillet

BUILD = Path(__file__).parents[2] / "examples/plugin/build.py"
URI = "urn:rillet:examples:amp"


def amp(x):
    """It looks back 9 samples, and ahead by 2."""
    padded = np.pad(x, [(0, 0), (0, 0), (9, 2)])
    return {"y": np.tanh(x + 0.5 * padded[..., :-11] - 0.25 * padded[..., 11:])}


def test_a_host_plays_a_file_through_the_plugin(tmp_path, monkeypatch):
    require("cmake", "make", "c++", "lv2apply")
    if not Path("/usr/include/lv2/core/lv2.h").exists():
        pytest.skip("LV2's headers are not installed")
    monkeypatch.chdir(tmp_path)
    rillet.trace(amp, {"x": "1,1,T"}).save("amp.onnx")
    monkeypatch.setattr(sys, "argv", ["build.py", "amp.onnx", "--folder", "out"])
    runpy.run_path(str(BUILD), run_name="__main__")

    def play(rate):
        soundfile.write("in.wav", x, rate, "FLOAT")
        shell("lv2apply", "-i", "in.wav", "-o", "out.wav", "-c", "drive", "6", URI, LV2_PATH=str(tmp_path / "out/lv2"))
        return soundfile.read("out.wav")[0]

    x = np.random.default_rng(0).uniform(-1, 1, 3000).astype(np.float32)
    wanted = amp(10 ** (6 / 20) * x[None, None])["y"].ravel()
    np.testing.assert_allclose(play(48000)[2:], wanted[:-2], atol=1e-5)
    with pytest.raises(AssertionError, match="runs at 48000 Hz"):
        play(44100)
