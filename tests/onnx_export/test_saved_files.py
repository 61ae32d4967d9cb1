"""Files are written whole or not at all."""

import errno
import os

import numpy as np
import onnx
import pytest
from export_harness import assert_same, noise, session, traced

import rillet
from rillet.formats.onnx.writer import model as model_writer
from rillet.formats.onnx.writer import save, to_model
from rillet.graph import Graph
from rillet.ops import constant
from rillet.ops.functions import matmul

WEIGHTS = noise(40, 30)
GRAPH = traced(lambda x: matmul(x, constant(WEIGHTS.T)) + noise(300, 1)[:, :, None], x="B,30,f32")


def test_one_file_is_written_and_always_the_same(tmp_path):
    save(GRAPH, tmp_path / "é.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["é.onnx"]
    assert (tmp_path / "é.onnx").read_bytes() == to_model(GRAPH).SerializeToString()


def test_weights_too_large_for_one_file_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(model_writer, "LARGEST_FILE", 4000)
    path, x = tmp_path / "large.onnx", noise(2, 30)
    save(GRAPH, str(path))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["large.onnx", "large.onnx.data"]
    assert path.stat().st_size < 4000
    onnx.checker.check_model(path, full_check=True)
    assert_same(session(path).run(None, {"x": x}), GRAPH.evaluate([x]))
    assert_same(rillet.load(path).compile().run({"x": x}).values(), GRAPH.evaluate([x]))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing/m.onnx", "No such file"), (".", "it is a folder"), ("a\0b", "null"), ("n" * 300, "long")],
)
def test_a_path_that_cannot_be_written(tmp_path, name, cause):
    with pytest.raises(rillet.Error, match=f"cannot write .*{cause}"):
        save(GRAPH, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("largest", [4000, model_writer.LARGEST_FILE])
def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch, largest):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(model_writer, "LARGEST_FILE", largest)
    monkeypatch.setattr(os, "fsync", fail)
    (tmp_path / "m.onnx").write_bytes(b"old")
    with pytest.raises(rillet.Error, match="No space left"):
        save(GRAPH, tmp_path / "m.onnx")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"m.onnx": b"old"}


def test_an_output_may_have_the_name_of_the_input_that_it_is():
    x, y = GRAPH.inputs[0], GRAPH.outputs[0]
    (result,) = session(to_model(Graph((x,), (x,), ("x",)))).run(None, {"x": noise(1, 30)})
    np.testing.assert_array_equal(result, noise(1, 30))
    with pytest.raises(rillet.Error, match='"x"'):
        to_model(Graph((x,), (y,), ("x",)))
