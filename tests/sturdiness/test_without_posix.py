"""Loading, running and streaming need nothing of `os` that Windows lacks, but for the cache's owners."""

import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
import soundfile

SCRIPT = """
import os, sys
for name in "O_NONBLOCK O_NOFOLLOW pread preadv fork register_at_fork sched_getaffinity".split():
    vars(os).pop(name, None)
sys.modules.update(fcntl=None, resource=None)
from rillet.cli import main
from rillet.formats import sources
sources._LARGEST_KEPT = int(sys.argv[1])
main("stream m.onnx a.wav --along T --threads 2 --save b.wav".split())
"""


@pytest.mark.parametrize("largest_kept", ["0", "100000"])
def test_a_model_with_external_data_streams_a_file(tmp_path, largest_kept):
    text = '<ir_version: 8, opset_import: ["": 18]> g (float[T] x) => (float[T] y) { y = Mul(x, w) }'
    model, x = onnx.parser.parse_model(text), np.arange(-50, 50) / 128
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2]), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    soundfile.write(tmp_path / "a.wav", x, 8000)
    subprocess.run([sys.executable, "-c", SCRIPT, largest_kept], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(soundfile.read(tmp_path / "b.wav")[0], 2 * x)
