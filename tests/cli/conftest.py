from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from rillet.cli import main, terminal


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]

    def refused(self, *phrases):
        assert (self.status, self.out) == (1, "")
        assert self.err.splitlines()[-1].startswith("error: ")
        for phrase in phrases:
            assert phrase in self.err


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder. Any exception that would be a traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(terminal, "PATIENCE", 3600)  # or a busy machine would add a line to stderr

    def invoke(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return Outcome(stop.value.code, *capsys.readouterr())

    return invoke


@pytest.fixture
def save_model(tmp_path):
    """Writes m.onnx. A node is (operator, inputs, output[, attributes]); an input is a shape, or (type, shape)."""

    def save(nodes, inputs, outputs, constants=None):
        facts = {name: fact if isinstance(fact, tuple) else (TensorProto.FLOAT, fact) for name, fact in inputs.items()}
        graph = helper.make_graph(
            [helper.make_node(op, reads, [name], name, **dict(*more)) for op, reads, name, *more in nodes],
            "test",
            [helper.make_tensor_value_info(name, *fact) for name, fact in facts.items()],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()],
        )
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "m.onnx")

    return save


@pytest.fixture
def negation(save_model):
    save_model([("Neg", ["x"], "y")], {"x": ["T", 3]}, ["y"])


@pytest.fixture
def sum_and_difference(save_model):
    nodes = [("Add", ["a", "b"], "sum"), ("Sub", ["a", "b"], "difference")]
    save_model(nodes, {"a": ["T", 3], "b": ["T", 3]}, ["sum", "difference"])
