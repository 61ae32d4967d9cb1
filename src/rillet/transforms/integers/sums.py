"""Products and pools of quantized tensors, summed as integers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from rillet.graph import F32, I32, Fact, Node, dims
from rillet.ops import Einsum, MixedEinsum, Pad, Reduce, ViewOp, Wire, constant, emit, full, scan
from rillet.ops.layers.quantization import restored
from rillet.ops.quantization import I8
from rillet.transforms.declutter.axes import arrange
from rillet.transforms.declutter.patterns import scalar
from rillet.transforms.integers.forms import Quantized
from rillet.transforms.integers.table import rewrite

_WIDEST_STEP = 255
_EXACT_IN_FLOATS = 1 << 24
_EXACT_IN_INTEGERS = 1 << 30  # the other half of int32 is left for a bias
_FEW_ROWS = 8


@dataclass(frozen=True)
class _Product:
    """An Einsum whose weights, if it has any, are on the right."""

    op: Einsum

    def axes(self, side: int) -> tuple[int, ...]:
        """The summed ones."""
        return tuple(map(self.op.operands[side].index, self.op.summed))

    def placed(self, x: Wire, side: int) -> Wire:
        """From the axes of an operand, of size 1 where it is summed, to those of the result."""
        labels = self.op.operands[side]
        return arrange(x, [labels.index(label) if label in labels else None for label in self.op.result])

    def with_weights(self, x: Wire, weights: Quantized) -> Wire:
        """The sums of `x * (steps - zero)`. Kernels take int8, so what does not fit that is added afterwards."""
        op, dtype = self.op, F32 if x.dtype == F32 else I32
        steps, zero = weights.steps.astype(I32), weights.zero.astype(I32)
        centred = (steps - zero).value
        if centred is not None and np.array_equal(centred, centred.astype(I8)):
            return emit(MixedEinsum(*op.operands, op.result, dtype), x, constant(centred, I8))
        middle = 0 if weights.steps.dtype == I8 else 128
        sums = emit(MixedEinsum(*op.operands, op.result, dtype), x, (steps - middle).astype(I8))
        kept = tuple(label for label in op.left if label not in op.summed)
        ones = constant(np.ones([steps.shape[axis] for axis in self.axes(1)], I8))
        totals = emit(MixedEinsum(op.left, op.summed, kept, dtype), x, ones).unsqueeze(self.axes(0))
        return sums - self.placed(totals, 0) * self.placed((zero - middle).astype(dtype), 1)

    def of_floats(self, x: Wire, weights: Quantized) -> Wire:
        return self.with_weights(x, weights) * self.placed(weights.scale, 1)

    def in_blocks(self, x: Wire, weights: Quantized) -> Wire | None:
        """Each block of weights is summed on its own scale: all at once for a few rows, and otherwise in turn."""
        op = self.op
        block, *others = (label for label in op.summed if not weights.is_even_along((op.right.index(label),)))
        centred = (weights.steps.astype(I32) - weights.zero.astype(I32)).value
        if others or len(op.summed) == 1 or centred is None or not np.array_equal(centred, centred.astype(I8)):
            return None
        apart, steps = _Product(replace(op, result=(block, *op.result))), constant(centred, I8)
        scales = apart.placed(weights.scale, 1)
        rows = dims.product(dim for label, dim in zip(op.left, x.shape, strict=True) if label not in op.right)
        if isinstance(rows, int) and rows <= _FEW_ROWS:
            return (emit(MixedEinsum(*op.operands, apart.op.result, F32), x, steps) * scales).sum(0)
        left = tuple(label for label in op.left if label != block)
        right = (*(label for label in op.summed if label != block), *(x for x in op.result if x in op.right))
        packed = constant(np.ascontiguousarray(centred.transpose([*map(op.right.index, (block, *right))]), I8))

        def add_block(totals: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            return [totals[0] + emit(MixedEinsum(left, right, op.result, F32), *items[:2]) * items[2]], []

        (like,) = op.facts([x.fact, Fact(F32, steps.shape)])
        blocks = x.moveaxis(op.left.index(block), 0), packed, scales.broadcast_to((packed.shape[0], *scales.shape[1:]))
        return scan(add_block, [full(like.shape, 0, F32)], blocks)[0][0]

    def of_bytes(self, x: Quantized, weights: Quantized) -> Wire | None:
        centred = weights.steps.astype(I32) - weights.zero.astype(I32)
        largest = abs(centred).sum(self.axes(1)).value
        if x.scale.dtype == F32 and (largest is None or _WIDEST_STEP * int(largest.max()) >= _EXACT_IN_INTEGERS):
            return None
        zero = self.placed(x.zero.astype(I32), 0)
        if scalar(zero) != 0:
            zero = zero * self.placed(centred.sum(self.axes(1), keepdims=True), 1)
        return Quantized(self.with_weights(x.steps, weights), self._gain(x, weights), zero).wire()

    def of_variables(self, a: Quantized, b: Quantized) -> Wire | None:
        """In floats, which are faster, for as long as those are exact."""
        depth = dims.product(a.steps.shape[axis] for axis in self.axes(0))
        if not isinstance(depth, int) or depth * _WIDEST_STEP**2 >= _EXACT_IN_INTEGERS:
            return None
        one = constant(1, F32 if depth * _WIDEST_STEP**2 < _EXACT_IN_FLOATS else I32)
        sums = emit(self.op, restored(a.steps, one, a.zero), restored(b.steps, one, b.zero)).astype(I32)
        return Quantized(sums, self._gain(a, b), constant(0, I32).with_rank(sums.rank)).wire()

    def _gain(self, a: Quantized, b: Quantized) -> Wire:
        return self.placed(a.scale, 0) * self.placed(b.scale, 1)


@rewrite(Einsum)
def multiply_integers(node: Node[Einsum]) -> Wire | None:
    op, (x, other) = node.op, node.inputs
    a, b = (found if (found := Quantized.of(wire)) and found.is_bytes else None for wire in node.inputs)
    if a and a.steps.value is not None:
        op, x, a, b = Einsum(op.right, op.left, op.result), other, b, a
    if not b or not op.summed or 0 in x.shape or 0 in b.steps.shape:
        return None
    product, has_weights = _Product(op), b.steps.value is not None
    if not b.is_even_along(product.axes(1)):
        return product.in_blocks(x, b) if has_weights and x.dtype == F32 else None
    if a and a.is_even_along(product.axes(0)):
        return product.of_bytes(a, b) if has_weights else product.of_variables(a, b)
    return product.of_floats(x, b) if has_weights and x.dtype == F32 else None


@rewrite(Reduce)
def pool_integers(node: Node[Reduce]) -> Wire | None:
    op, (x,) = node.op, node.inputs
    found = _with_lowest_padding(x) if op.combiner == "max" else Quantized.of(x)
    if not found or not found.is_bytes or not found.is_even_along(op.over):
        return None
    count = dims.product(x.shape[axis] for axis in op.over)
    if op.combiner in ("max", "min"):
        is_sound = found.rises and dims.lower_bound(count) > 0  # no step stands for the infinity of an empty axis
        return replace(found, steps=emit(op, found.steps)).wire() if is_sound else None
    if op.combiner != "add" or not isinstance(count, int) or count * _WIDEST_STEP >= _EXACT_IN_INTEGERS:
        return None
    return Quantized(emit(op, found.steps.astype(I32)), found.scale, found.zero.astype(I32) * count).wire()


def _with_lowest_padding(x: Wire) -> Quantized | None:
    """The windows of a max pool, for which the lowest step pads as well as minus infinity does."""
    node, op = x.producer, x.producer.op
    if not isinstance(op, ViewOp | Pad):
        return Quantized.of(x)
    source = _with_lowest_padding(node.inputs[0])
    if source and source.is_bytes and isinstance(op, Pad) and op.value == -math.inf:
        padded = emit(replace(op, value=np.iinfo(source.steps.dtype).min), source.steps)
        return replace(source, steps=padded) if source.is_even_along((op.axis,)) else None
    return source and source.moved(node)
