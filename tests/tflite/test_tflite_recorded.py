"""TFLite files against the answers of LiteRT's reference kernels. `tools/record_tflite` makes them."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import rillet

RECORDED = Path(__file__).parent / "recorded"


def recorded():
    """For each name, the file's bytes and the tensors of each call."""
    files, runs = {}, defaultdict(lambda: defaultdict(dict))
    for path in sorted(RECORDED.glob("*.npz")):
        with np.load(path) as arrays:
            for key, array in arrays.items():
                match key.split("|"):
                    case [name]:
                        files[name] = array.tobytes()
                    case [name, run, tensor]:
                        runs[name][run][tensor] = array
    return {name: (content, list(runs[name].values())) for name, content in files.items()}


CASES = recorded()
STEPS = {"legacy_uint8": 1, "svdf_int8": 1, "mobilenet_uint8": 1, "unet_int8": 1, "attention_int8": 2}
"""LiteRT rescales in fixed point, rounding twice. That costs an operator one step, which later ones can amplify."""
TOLERANCES = {"unet_int16": 1e-3, "lstm_int8_inside": 2e-2}
"""Their float outputs are dequantized steps."""


def assert_same(got, want, name, case):
    assert (name, got.dtype, got.shape) == (name, want.dtype, want.shape)
    limit = STEPS.get(case, 0) if want.dtype in (np.int8, np.uint8) else 0
    if want.dtype.kind == "f":
        limit = TOLERANCES.get(case, 2e-5) * float(np.abs(want[np.abs(want) < 1e38]).max(initial=1e-2))
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=0, atol=limit, err_msg=name)


def assert_replays(call, model, case):
    for tensors in CASES[case][1]:
        results = call({name: tensors[name] for name in model.inputs})
        assert {*results, *model.inputs} == set(tensors)
        for name, got in results.items():
            assert_same(got, tensors[name], name, case)


@pytest.mark.parametrize("case", CASES)
def test_successive_calls_in_numpy(case):
    model = rillet.load(CASES[case][0])
    graph = model.recipe.graph
    carried = [state.initial for state in graph.states]

    def step(feeds):
        results = graph.evaluate([*feeds.values(), *carried])
        carried[:] = results[len(graph.results) :]
        return dict(zip(graph.results, results, strict=False))

    assert_replays(step, model, case)


@pytest.mark.parametrize("case", ["exact_ties", "legacy_uint8", "loops", "gru_float32", "mobilenet_uint8", "detection"])
def test_compiled(case):
    model = rillet.load(CASES[case][0])
    program = model.compile()
    assert_replays(program.run, model, case)
    assert not program.host_ops


@pytest.mark.parametrize("case", ["variables", "svdf_int8"])
def test_a_stream_carries_the_state_until_it_is_reset(case):
    model = rillet.load(CASES[case][0])
    stream = model.compile().stream()
    for _ in range(2):
        assert_replays(stream.step, model, case)
        stream.reset()


def test_a_list_that_a_loop_fills_is_stacked():
    graph = rillet.load(CASES["gru_float32"][0]).recipe.graph
    (scan,) = (node.op for node in graph.nodes if node.op.nested_graphs)
    assert [wire.shape for wire in scan.body.outputs] == [(1, 32)] * len(scan.body.outputs)
