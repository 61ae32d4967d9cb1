"""What hits and what misses."""

import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from cache_harness import WEIGHTS, X, assert_right, printed, save_model, start
from onnx import TensorProto, helper

import rillet
from rillet.driver import cache, provenance
from rillet.formats import sources
from rillet.formats.common import held
from rillet.target.host import host_target

VISIT = """
x = np.arange(24, dtype=np.float32).reshape(3, 8)
model = rillet.load("m.onnx")
pulsed = model.pulse("T", 3)
print(model, pulsed, pulsed.delays)
print(model.compile().run({"x": x})["y"].tolist())
print(pulsed.compile().stream().push({"x": x})["y"].tolist())
print(rillet.load("unranked.onnx").compile().run({"x": x})["y"].tolist())
slow = {"onnx", "rillet.formats.onnx", "rillet.transforms.declutter", "rillet.transforms.pulse"}
print(sorted(slow & sys.modules.keys()))
"""
NO_PASSES = "rillet.driver.compiler.compile_graph = None"
NO_PICKLES = "sys.addaudithook(lambda event, _: event == 'pickle.find_class' and sys.exit('unpickled'))"


def overwrite_unseen(path, old, new):
    """The size and the time of the file stay as they were."""
    status, content = path.stat(), path.read_bytes()
    assert old.tobytes() in content
    path.write_bytes(content.replace(old.tobytes(), new.tobytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_new_process_runs_no_pass_imports_no_onnx_and_unpickles_nothing():
    save_model("unranked.onnx", shape=None)
    cold = printed(start(VISIT, PYTHONHASHSEED="1"))
    warm = printed(start(f"{NO_PASSES}\n{NO_PICKLES}\n{VISIT}", PYTHONHASHSEED="2"))
    assert cold[1:4] == [str(np.maximum(X @ WEIGHTS, 0).tolist())] * 3
    assert warm[:4] == cold[:4]
    assert ("'rillet.formats.onnx'" in cold[4], warm[4]) == (True, "[]")


def test_the_content_is_the_key_not_the_path(compiled):
    shutil.copy("m.onnx", "copy.onnx")
    for source in ("m.onnx", "copy.onnx", Path("m.onnx").read_bytes(), onnx.load("m.onnx")):
        assert_right(rillet.load(source).compile())
    assert len(compiled) == 1


@pytest.mark.parametrize("largest_kept", [0, 1 << 20])
def test_a_changed_file_misses(monkeypatch, largest_kept):
    monkeypatch.setattr(sources, "_LARGEST_KEPT", largest_kept)
    assert_right(rillet.load("m.onnx").compile())
    overwrite_unseen(Path("m.onnx"), WEIGHTS, -WEIGHTS)
    assert_right(rillet.load("m.onnx").compile(), -WEIGHTS)


def test_changed_external_data_misses(compiled, monkeypatch):
    monkeypatch.setattr(sources, "_LARGEST_KEPT", 0)
    save_model("m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    for _ in range(2):
        assert_right(rillet.load("m.onnx").compile())
    remembered = rillet.load("m.onnx")
    assert len(compiled) == 1
    overwrite_unseen(Path("w.bin"), WEIGHTS, -WEIGHTS)
    assert_right(rillet.load("m.onnx").compile(), -WEIGHTS)
    with pytest.raises(rillet.LoadError, match="has changed since"):
        remembered.pulse("T")
    Path("w.bin").unlink()
    with pytest.raises(rillet.LoadError, match="missing"):
        rillet.load("m.onnx")


def test_each_cut_transform_and_option_has_its_own_entry(compiled, monkeypatch):
    monkeypatch.setattr("rillet.driver.programs.usable_cores", lambda: 2)
    both = {"outputs": ["product", "y"]}
    for _ in range(2):
        model = rillet.load("m.onnx")
        for options in ({}, {"threads": 2}, {"weights": "f16"}, {"weights": "bf16"}):
            assert_right(model.compile(**options))
        cuts = ({"inputs": {"x": "3,8"}}, {"outputs": ["product"]}, both, {"outputs": ["y", "product"]})
        others = [rillet.load("m.onnx", **cut) for cut in cuts]
        others += [model.pulse("T", 1), model.pulse("T", 2)]
        others += [rillet.load("m.onnx", inputs={"x": "3,8"}, **both).feedback({name: "x"}) for name in both["outputs"]]
        for other in others:
            other.compile()
        assert len(compiled) == 12


def test_another_target_misses(compiled, monkeypatch):
    rillet.load("m.onnx").compile()
    same_name = replace(host_target(), features=f"{host_target().features},-adx")
    monkeypatch.setattr("rillet.driver.programs.host_target", lambda: same_name)
    rillet.load("m.onnx").compile()
    assert len(compiled) == 2


def test_other_source_code_misses(compiled, monkeypatch, tmp_path):
    def install(text):
        (tmp_path / "part.py").write_text(text)
        monkeypatch.setattr(provenance, "_STAMPS_AT_IMPORT", provenance._stamps())
        monkeypatch.setattr(cache, "provenance", provenance.provenance.__wrapped__)

    monkeypatch.setattr(provenance, "_SOURCES", [tmp_path / "part.py"])
    for text, misses in (("a = 1", 1), ("a = 1", 1), ("a = 2", 2)):
        install(text)
        rillet.load("m.onnx").compile()
        assert len(compiled) == misses
    (tmp_path / "part.py").write_text("edited under a running process")
    cache.store(["key"], 1)
    install("a = 2")
    assert cache.fetch(["key"]) is None


def test_specialisations_are_kept_by_shape_and_by_value(compiled):
    x, axes = (helper.make_tensor_value_info(*i) for i in (("x", 1, None), ("axes", TensorProto.INT64, [1])))
    node = helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    graph = helper.make_graph([node], "test", [x, axes], [helper.make_empty_tensor_value_info("y")])
    for _ in range(2):
        program = rillet.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])).compile()
        for fed, axis in ((X, 0), (X, 1), (X[:2], 1)):
            np.testing.assert_array_equal(program.run({"x": fed, "axes": [axis]})["y"], fed.sum(axis))
        assert len(compiled) == 3


def test_a_remembered_model_outlives_its_file():
    rillet.load("m.onnx").compile()
    model = rillet.load("m.onnx")
    save_model("m.onnx", -WEIGHTS)
    model.save("again.onnx")
    assert_right(rillet.load("again.onnx").compile())


@pytest.mark.parametrize(("largest_kept", "most_open"), [(1 << 20, 100), (0, 100), (0, 0)])
@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_a_model_outlives_its_external_data_cold_or_warm(monkeypatch, largest_kept, most_open, fate):
    monkeypatch.setattr(sources, "_LARGEST_KEPT", largest_kept)
    monkeypatch.setattr(held, "_MOST_OPEN", most_open)
    for size in (1, 3):
        save_model("m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
        model = rillet.load("m.onnx")
        Path("m.onnx").unlink()
        Path("w.bin").unlink()
        if fate == "replaced":
            Path("w.bin").write_bytes((-WEIGHTS).tobytes())
        pushed = model.pulse("T", size).compile().stream().push({"x": X})
        np.testing.assert_array_equal(pushed["y"], np.maximum(X @ WEIGHTS, 0))
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).weights["w"], WEIGHTS)
        Path("w.bin").unlink(missing_ok=True)
