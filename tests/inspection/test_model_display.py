import numpy as np
import pytest
from onnx import TensorProto, helper

import rillet
from rillet.driver.recipes import Pulsed


def negation(name, shape):
    x, y = helper.make_tensor_value_info(name, TensorProto.FLOAT, shape), helper.make_empty_tensor_value_info("y")
    graph = helper.make_graph([helper.make_node("Neg", [name], ["y"])], "test", [x], [y])
    return rillet.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]))


def test_a_small_model_is_one_line():
    assert repr(negation("x", ["T", 3])) == "<rillet.Model (x: [T,3,f32]) -> (y: [T,3,f32])>"
    assert repr(negation("x", None)) == "<rillet.Model (x: [...,f32]) -> (y: [...,?]), typed at its first call>"


def test_a_stream_tells_its_delay_without_its_graph(monkeypatch):
    model = rillet.trace(lambda x: {"y": np.pad(x, (0, 2))[2:]}, {"x": "T"}).pulse("T", 4)
    monkeypatch.setattr(Pulsed, "graph", property(lambda self: pytest.fail("the graph was asked for")))
    assert repr(model) == "<rillet.Model (x: [4,f32]) -> (y: [4,f32]), pulsed along T by 4 with delay 2>"
    assert "pulsed along T by 4 with delay 2" in model._repr_html_()


def test_many_tensors_are_cut_short():
    model = rillet.trace(lambda x: {f"y{i}": x + i for i in range(30)}, {"x": "3"})
    lines = repr(model).splitlines()
    assert lines[:3] == ["<rillet.Model", "  in  x: [3,f32]", "  out y0: [3,f32]"]
    assert lines[-1] == "  out and 22 more>"
    assert model._repr_html_().count("<tr>") == 31


def test_names_stay_text():
    model = negation("<b>\x1b[2J", [1])
    assert r"<b>\x1b[2J" in repr(model)
    assert r"&lt;b&gt;\x1b[2J" in model._repr_html_()
