"""Graphs that TensorFlow wrote, against its own answers. `tools/record_tensorflow` makes them."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import rillet

RECORDED = Path(__file__).parent / "recorded"
IN_NUMPY = ("selection", "lists")
"""Their loops carry a tensor that grows unevenly."""


def cases_in(file):
    """For each name, the graph's bytes and the tensors of each run."""
    graphs, runs = {}, defaultdict(lambda: defaultdict(dict))
    with np.load(RECORDED / file) as arrays:
        for key, array in arrays.items():
            match key.split("/"):
                case [name, "graph"]:
                    graphs[name] = array.tobytes()
                case [name, run, tensor]:
                    runs[name][run][tensor] = array
    return {name: (graph, list(runs[name].values())) for name, graph in graphs.items()}


OPERATORS, CONTROL = cases_in("operators.npz"), cases_in("control.npz")


def loaded(graph, runs):
    return rillet.load(graph, outputs=[name for name in runs[0] if name.startswith("y")])


def assert_replays(run, model, runs):
    for tensors in runs:
        for name, got in run({name: tensors[name] for name in model.inputs}).items():
            want = tensors[name]
            assert (name, got.dtype, got.shape) == (name, want.dtype, want.shape)
            if want.dtype.kind == "f":
                scale = np.abs(want[np.isfinite(want)]).max(initial=1e-2)
                np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * float(scale), err_msg=name)
            else:
                np.testing.assert_array_equal(got, want, name)


@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name):
    graph, runs = OPERATORS[name]
    model = loaded(graph, runs)
    assert_replays(model.recipe.evaluate, model, runs)


@pytest.mark.parametrize("name", CONTROL)
def test_control(name):
    graph, runs = CONTROL[name]
    model = loaded(graph, runs)
    program = model.compile()
    assert_replays(program.stream().step if name.startswith("variables") else program.run, model, runs)
    assert not program.host_ops or name.startswith(IN_NUMPY)


def test_an_assertion_on_shapes_is_checked():
    program = loaded(*CONTROL["assertions_v1"]).compile()
    with pytest.raises(rillet.InputError, match="assertion fails"):
        program.run({"x0": np.ones(4, np.float32)})


@pytest.mark.parametrize("name", ["autograph", "session", "keras"])
def test_saved_models(name):
    model = rillet.load(RECORDED / name)
    program = model.compile()
    with np.load(RECORDED / name / "answers.npz") as answers:
        assert set(model.outputs) == set(answers) - {"x"}
        runs = [{key: answers[key][call] for key in answers} for call in range(3)]
    assert_replays(program.stream().step, model, runs)
    assert not program.host_ops
