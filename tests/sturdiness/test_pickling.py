"""Models and programs of every recipe, unpickled in a process that has no files, no cache and another processor."""

import copy
import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from sturdy_harness import LAYER, WEIGHTS, in_new_process, layer, parsed, rows

import rillet
from rillet.driver.recipes import pickling
from rillet.target.host import runnable_targets

X = {"x": rows(6)}


def operators():
    """Local, so that the far side cannot import them."""

    @rillet.op("local::Square")
    def square(x):
        return x * x

    @square.backward
    def square_backward(grad, x):
        return grad * square(x)  # not the true one, so that it shows whether it was used

    @rillet.op("local::Sorted", facts=lambda x: x)
    def in_order(x):
        return np.array([sorted(row) for row in x.tolist()], x.dtype)

    return square, in_order


def with_operator(operator):
    return rillet.load(
        parsed(f"g (float[T,64] x) => (y) {{ y = {operator.name.replace('::', '.')}(x) }}"), ops=[operator]
    )


def cases(folder):
    """Each model, with its feeds."""
    onnx.save(parsed(LAYER, w=WEIGHTS), folder / "one.onnx")
    onnx.save(parsed(LAYER, w=WEIGHTS), folder / "two.onnx", save_as_external_data=True)
    saved = shutil.copytree(Path(__file__).parents[1] / "tensorflow/recorded/session", folder / "saved")
    model, external = rillet.load(folder / "one.onnx"), rillet.load(folder / "two.onnx")
    counter = parsed("g (float[6,64] x, float[6,64] h) => (y, g) { g = Add(x, h)  y = Neg(g) }")
    square, in_order = operators()
    seeded = X | {"grad.y": rows(6, 1)}

    def traced(x):
        _, sums = rillet.scan(lambda total, row: (total + row, total + row), np.zeros(64, np.float32), model(x)["y"])
        return {"y": square(sums) + in_order(x), "large": x[x > 1]}

    with np.load(saved / "answers.npz") as answers:
        return {
            "file": (model, X),
            "external data": (external, X),
            "SavedModel": (rillet.load(saved), {"x": answers["x"][0]}),
            "bytes": (rillet.load(parsed(LAYER, w=WEIGHTS).SerializeToString(), outputs=["h"]), X),
            "specialised": (rillet.load(parsed("g (float[] x) => (y) { y = Transpose(x) }")), X),
            "pulsed": (external.pulse("T", 6), X),
            "fed back": (rillet.load(counter).feedback({"g": "h"}), X),
            "traced": (rillet.trace(traced, {"x": "T,64,f32"}), X),
            "traced operator": (with_operator(square), X),
            "its backward": (with_operator(square).vjp(["x"]), seeded),
            "opaque operator": (with_operator(in_order), X),
            "vjp": (external.vjp(["w"]), seeded),
            "weights as inputs": (external.weights_as_inputs(["w"]), X | {"w": -WEIGHTS}),
            "with weights": (model.with_weights({"w": WEIGHTS.T}), X),
            "quantized": (model.quantize([X]), X),
        }


def test_every_recipe_travels(tmp_path):
    (folder := tmp_path / "near").mkdir()
    made = {name: (model, model.compile(), feeds) for name, (model, feeds) in cases(folder).items()}
    expected = {name: program.run(feeds) for name, (_, program, feeds) in made.items()}
    (tmp_path / "sent").write_bytes(pickle.dumps(made))
    shutil.rmtree(folder)
    script = """
        import pathlib, pickle
        from rillet.driver import compiler
        targets, link = set(), compiler.Library
        compiler.Library = lambda code, target: targets.add(target.name) or link(code, target)
        found = {}
        for name, (model, program, feeds) in pickle.loads(pathlib.Path("sent").read_bytes()).items():
            found[name] = program.run(feeds), repr(model), model.weights.copy(), pickle.dumps(model)
        pathlib.Path("back").write_bytes(pickle.dumps((found, targets)))
    """
    oldest = list(runnable_targets())[-1]
    in_new_process(script, cwd=tmp_path, env=os.environ | {"RILLET_CACHE": "off", "RILLET_CPU": oldest})
    found, targets = pickle.loads((tmp_path / "back").read_bytes())
    assert targets == {oldest}
    for name, (model, _, feeds) in made.items():
        outputs, described, _, again = found[name]
        assert described == repr(model)
        for results in (outputs, pickle.loads(again)(feeds)):
            assert list(results) == list(expected[name])
            for key, value in results.items():
                np.testing.assert_allclose(value, expected[name][key], 1e-5, 1e-5, err_msg=name)
    np.testing.assert_array_equal(found["external data"][0]["y"], layer(X["x"]))
    np.testing.assert_array_equal(found["external data"][2]["w"], WEIGHTS)


def test_an_unpickled_graph_can_be_transformed():
    model = rillet.trace(lambda x: {"y": np.cumsum(x @ WEIGHTS * 2 * 3, 0)}, {"x": "T,64,f32"})
    twin = pickle.loads(pickle.dumps(model))
    assert [node.op.name for node in twin.recipe.core_graph.nodes] == [
        node.op.name for node in model.recipe.core_graph.nodes
    ]
    near, far = (each.pulse("T", 2).compile().stream() for each in (model, twin))
    first = near.push({"x": X["x"][:4]})["y"]
    far.restore(pickle.loads(pickle.dumps(near.snapshot())))
    whole = np.concatenate([first, far.push({"x": X["x"][4:]})["y"]])
    np.testing.assert_array_equal(whole, np.cumsum(X["x"] @ WEIGHTS * 6, 0))
    with pytest.raises(rillet.StreamError, match="snapshot"):
        copy.deepcopy(near)


def test_a_program_keeps_its_options():
    thirds = rillet.load(parsed(LAYER, w=WEIGHTS / 3))
    program = thirds.compile(weights="bf16")
    y = pickle.loads(pickle.dumps(program)).run(X)["y"]
    np.testing.assert_array_equal(y, program.run(X)["y"])
    assert not np.array_equal(y, thirds(X)["y"])


def test_a_quantized_model_leaves_its_samples_behind():
    model = rillet.load(parsed(LAYER, w=WEIGHTS)).quantize([{"x": (sample := rows(500))}])
    content = pickle.dumps(model)
    assert sample[:2].tobytes() not in content
    assert pickle.loads(content).quantization == model.quantization


def test_what_cannot_travel_is_refused(tmp_path, monkeypatch):
    lock = threading.Lock()
    locked = rillet.op("local::Locked", facts=lambda x: x)(lambda x: lock and x)
    with pytest.raises(rillet.Error, match=r"cannot pickle this model.*lock"):
        pickle.dumps(with_operator(locked))

    onnx.save(parsed(LAYER, w=WEIGHTS), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    monkeypatch.setattr("rillet.formats.sources._LARGEST_KEPT", 0)
    content = pickle.dumps(model := rillet.load(tmp_path / "m.onnx"))
    (tmp_path / "w.bin").write_bytes((-WEIGHTS).tobytes())
    with pytest.raises(rillet.LoadError, match="has changed"):
        pickle.dumps(model)

    monkeypatch.setattr(pickling, "FORMAT", pickling.FORMAT + 1)
    with pytest.raises(rillet.LoadError, match="another version"):
        pickle.loads(content)
