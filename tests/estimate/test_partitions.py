"""Running the parts of an operator and assembling them gives the whole."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest
from estimate_files import row_of, single, unit_rates
from onnx import helper
from onnx.reference import ReferenceEvaluator

import rillet
from rillet import extend, ops
from rillet.estimate.boxes import Box
from rillet.estimate.simulator.operators import Add, Gemm, MaxPool
from rillet.graph import Fact
from rillet.ops.elementwise import MUL
from rillet.ops.reductions import COMBINERS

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
    for count in (2, 3, 7, 1000):
        operation, parts = check_assembly(op, inputs, count)
        assert len(parts) > 1
        if not parts[0].combiner:
            assert sum(part.flops for part in parts) == operation.part().flops


def check_assembly(op, inputs, count):
    operation = extend.Operation(op, [Fact(x.dtype, x.shape) for x in inputs])
    parts, wholes = operation.partition(count), op.eval(inputs)
    assert 1 <= len(parts) <= count
    results, written = [np.zeros_like(y, order="C") for y in wholes], [np.zeros(y.shape, int) for y in wholes]
    for part in parts:
        for piece, view, result, times in zip(part.eval(inputs), part.outputs, results, written, strict=True):
            assert piece.shape == view.shape
            is_first = not times[view.slices].any()
            assert is_first or part.combiner
            result[view.slices] = piece if is_first else COMBINERS[part.combiner](result[view.slices], piece)
            times[view.slices] += 1
    for result, whole, times in zip(results, wholes, written, strict=True):
        assert times.all()
        np.testing.assert_allclose(result, whole, atol=1e-4)
    return operation, parts


@dataclass(frozen=True)
class Filter(extend.Op):
    """Any window along the last axis, with zeros beyond the ends. It gives the sums and their squares."""

    reads: extend.Reads

    def facts(self, inputs):
        (x,) = inputs
        return [Fact(x.dtype, (x.shape[0], math.ceil(x.shape[1] / self.reads.stride)))] * 2

    def eval(self, inputs):
        (x,), read, columns = inputs, self.reads, []
        for i in range(math.ceil(x.shape[1] / read.stride)):
            taps = [math.floor(i * read.stride) + read.offset + j * read.dilation for j in range(read.size)]
            taps = range(taps[-1] + 1) if read.prefix else taps
            columns.append(sum((x[:, at] / (j + 1) for j, at in enumerate(taps) if 0 <= at < x.shape[1]), 0 * x[:, 0]))
        return [y := np.stack(columns, -1), y * y]

    def axes(self, inputs):
        return [[[extend.Reads(0, 0)], [self.reads]]] * 2

    def cost(self, inputs):
        return extend.Cost(adds=self.reads.size, muls=1) * self.facts(inputs)[0].size


def test_outside_operators_assemble_from_their_axes_alone():
    draw, cut = np.random.default_rng(1), 0
    for _ in range(150):
        size, dilation, offset, up, down, rows, count = map(
            int, draw.integers([1, 1, -6, 1, 1, 1, 1], [5, 4, 3, 4, 4, 3, 13])
        )
        op = Filter(extend.Reads(0, 1, size, dilation, offset, Fraction(down, up), prefix=draw.random() < 0.2))
        _, parts = check_assembly(op, [floats(rows, int(draw.integers(20, 40)))], count)
        cut += parts[0].outputs[0].shape[1] < 40 / op.reads.stride / 2 and len(parts) > rows
    assert cut > 100


def test_a_part_has_its_halo_its_arithmetic_and_its_ticks():
    op, x = Filter(extend.Reads(0, 1, size=3, offset=-1)), Fact(np.dtype("f4"), (2, 100))
    part = extend.Operation(op, [x], [x, x]).part(((0, 10), (1, 20)))
    assert part.inputs == (((0, 9), (1, 22)),)
    assert (part.machine_ops, part.flops) == ({"adds": 60, "muls": 20, "compares": 0}, 80)
    assert part.ticks(rillet.Platform.load(unit_rates(8)).elements["pe0"]) == 8 + 3
    with pytest.raises(rillet.ShapeError, match="gives"):
        extend.Operation(op, [x], [x])
    with pytest.raises(rillet.ShapeError, match="outside"):
        extend.Operation(op, [x]).part(((0, 90), (1, 20)))
    with pytest.raises(rillet.ShapeError, match="cannot be cut along axis 1"):
        extend.Operation(ops.Softmax(1), [x]).part(((0, 0), (1, 20)))


def test_a_sum_with_few_results_is_cut_along_its_terms():
    for op, inputs in (ops.Reduce("max", (1,)), [floats(2, 50)]), (ops.Einsum((0,), (0,), ()), [floats(50)] * 2):
        assert len(check_assembly(op, inputs, 8)[1]) == 8


def test_the_planner_cuts_an_outside_operator():
    op = Filter(extend.Reads(0, 1, size=33, offset=-16))
    model = rillet.trace(lambda x: extend.apply(op, x), {"x": "1,4096"})
    result = model.estimate(row_of(4, sram_bytes="8KiB", adds_per_tick=1))
    assert result.machine_ops == {"adds": 33 * 4096, "muls": 4096, "compares": 0}
    assert min(result.utilisation.values()) > 0.8
    assert {task.inputs[0].shape[1] - task.outputs[0].shape[1] for task in result.tasks} == {16, 32}


def test_the_planner_cuts_a_long_sum():
    model = rillet.trace(lambda x: np.sqrt((x * x).sum()), {"x": "65536"})
    alone, shared = (model.estimate(row_of(n, sram_bytes="16KiB", muls_per_tick=0.5)) for n in (1, 4))
    assert alone.machine_ops == shared.machine_ops == model.estimate(single()).machine_ops
    assert alone.ticks > 3.5 * shared.ticks
