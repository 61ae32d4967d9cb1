"""Running the parts of an operator and assembling them gives the whole."""

import itertools

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from operator_parts import partition

from rillet import ops
from rillet.estimate.boxes import Box
from rillet.estimate.simulator.operators import Add, Gemm, MaxPool
from rillet.graph import Fact
from rillet.ops.elementwise import MUL

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def test_partitions_are_gwrs():
    def shapes(op, inputs, count):
        return [piece.output.shape for piece in op.partition(inputs, count)]

    assert shapes(Add(), [(2, 3, 4)] * 2, 5) == [(1, 1, 4)] * 6
    assert shapes(Gemm(), [(10, 5), (5, 12)], 4) == [(3, 12), (3, 12), (2, 12), (2, 12)]
    assert shapes(Gemm(), [(3, 20, 10, 5), (5, 12)], 4) == [(1, 10, 10, 12)] * 6
    assert shapes(Gemm(), [(1, 100), (100, 2)], 8) == [(1, 1)] * 2


@pytest.mark.parametrize("count", [1, 5, 50, 1000])
@pytest.mark.parametrize(
    ("op", "run", "shapes"),
    [
        (Add(), np.add, [(2, 1, 5), (3, 1)]),
        (Gemm(), lambda a, b, c: a @ b + c, [(2, 1, 4, 5), (3, 5, 6), (4, 1)]),
        (Gemm(), np.matmul, [(4, 1), (1, 3)]),
    ],
)
def test_timetable_operators_assemble(op, run, shapes, count):
    inputs, pieces = [floats(*shape) for shape in shapes], op.partition(shapes, count)
    result = np.zeros(op.result(shapes), np.float32)
    for piece in pieces:
        result[piece.output.slices] += run(*(x[box.slices] for x, box in zip(inputs, piece.inputs, strict=True)))
    np.testing.assert_allclose(result, run(*inputs), atol=1e-5)
    assert sum(piece.ops.flops for piece in pieces) == op.machine_ops(shapes, Box.whole(result.shape)).flops


@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [1, 0, 2, 1], "strides": [2, 1]},
        {"strides": [2, 3], "ceil_mode": 1},
        {"dilations": [2, 2], "pads": [2, 1, 1, 1]},
        {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
    ],
)
def test_a_pools_halo_holds_all_that_it_reads(attributes):
    attributes = {"kernel_shape": [3, 2], **attributes}
    evaluator = ReferenceEvaluator(helper.make_node("MaxPool", ["x"], ["y"], **attributes))
    op, x = MaxPool(**attributes), floats(1, 2, 8, 7)
    (whole,) = evaluator.run(None, {"x": x})
    assert op.result([x.shape]) == whole.shape
    pieces = op.partition([x.shape], 24)
    for piece in pieces:
        seen = np.full_like(x, 100)
        seen[piece.inputs[0].slices] = x[piece.inputs[0].slices]
        assert piece.inputs[0].size < x.size / 2
        assert np.array_equal(evaluator.run(None, {"x": seen})[0][piece.output.slices], whole[piece.output.slices])
    impulses = np.eye(56, dtype=np.float32).reshape(56, 1, 8, 7)
    held = evaluator.run(None, {"x": impulses})[0].sum(0)
    assert sum(piece.ops.compares for piece in pieces) == 2 * (held - 1).sum()


INDICES = rng.integers(0, 7, (4, 3))


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        (ops.Elementwise(MUL), [floats(3, 1, 4), floats(1, 5, 4)]),
        (ops.Einsum((0, 1, 2), (0, 2, 3), (0, 1, 3)), [floats(2, 3, 4), floats(2, 4, 5)]),
        (ops.Reduce("max", (1,)), [floats(3, 4, 5)]),
        (ops.Softmax(0), [floats(3, 7)]),
        (ops.Fourier(5), [floats(3, 8, 1)]),
        (ops.Window(1, 3, 2, 2), [floats(2, 15)]),
        (ops.Slice(1, 2, 4, 2), [floats(2, 11)]),
        (ops.Slice(0, 9, 4, -3), [floats(11, 2)]),
        (ops.Transpose((2, 0, 1)), [floats(2, 3, 4)]),
        (ops.Reshape((3, 4, 10)), [floats(12, 2, 5)]),
        (ops.Broadcast((4, 5)), [floats(1, 5)]),
        (ops.Concat(0), [floats(2, 3), floats(0, 3), floats(5, 3)]),
        *((ops.Pad(0, 3, 2, mode, 7), [floats(4, 3)]) for mode in ("constant", "edge", "reflect", "wrap")),
        (ops.Gather(1), [floats(4, 7), INDICES]),
        (ops.Scatter(1, "add"), [floats(4, 7), INDICES, floats(4, 3)]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_core_operators_assemble(op, inputs):
    facts, (whole,) = [Fact(x.dtype, x.shape) for x in inputs], op.eval(inputs)
    for count in (2, 3, 7, 1000):
        parts, result = partition(op, facts, count), np.zeros_like(whole, order="C")
        assert len(parts) > 1
        for part in parts:
            (piece,) = part.op.eval([x[box.slices] for x, box in zip(inputs, part.inputs, strict=True)])
            assert piece.shape == part.outputs[0].shape
            result[part.outputs[0].slices] = piece
        np.testing.assert_allclose(result, whole, atol=1e-5)
        assert not any(a.outputs[0].overlap(b.outputs[0]) for a, b in itertools.combinations(parts, 2))
        assert sum(part.cost.operations for part in parts) == op.cost(facts).operations
