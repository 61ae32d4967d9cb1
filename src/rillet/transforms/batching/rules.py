"""Batching rules for the operators that hold no graph. Most only count their axes from one further on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rillet import ops
from rillet.graph import Node, Op
from rillet.ops import Wire, emit, emit_all
from rillet.ops.blocks import BlockProduct
from rillet.ops.quantization import Dequantize, Quantize
from rillet.transforms.batching.batcher import ROW_COUNT, Batcher, batches, has_rows, with_rows


def _on_next_axis(op: Any) -> Op:
    shifted: Op = replace(op, axis=op.axis + 1)
    return shifted


def _broadcasting(node: Node[Any], operands: Sequence[Wire]) -> list[Wire]:
    """Shared operands get a row axis of size 1."""
    return [x.with_rank(original.rank + 1) for x, original in zip(operands, node.inputs, strict=True)]


@batches(ops.Elementwise, Quantize, Dequantize)
def pointwise(batcher: Batcher, node: Node[Any], operands: list[Wire]) -> Wire:
    return emit(node.op, *_broadcasting(node, operands))


@batches(ops.Concat, ops.Delay, ops.Pad, ops.Softmax, ops.Window)
def along_one_axis(batcher: Batcher, node: Node[Any], operands: list[Wire]) -> Sequence[Wire] | None:
    if not node.symbols.isdisjoint(batcher.sizes):
        return None
    return emit_all(_on_next_axis(node.op), *map(with_rows, operands, node.inputs))


@batches(ops.Argsort, ops.Fourier, BlockProduct)
def along_last_axes(batcher: Batcher, node: Node[Any], operands: list[Wire]) -> Wire | None:
    """These take any leading axes on their first operand. The others are weights."""
    return None if any(map(has_rows, operands[1:], node.inputs[1:])) else emit(node.op, *operands)


@batches(ops.Reshape)
def reshape(batcher: Batcher, node: Node[ops.Reshape], operands: list[Wire]) -> Wire:
    return operands[0].reshape((ROW_COUNT, *node.op.shape))


@batches(ops.Broadcast)
def broadcast(batcher: Batcher, node: Node[ops.Broadcast], operands: list[Wire]) -> Wire:
    return operands[0].broadcast_to((ROW_COUNT, *node.op.shape))


@batches(ops.Transpose)
def transpose(batcher: Batcher, node: Node[ops.Transpose], operands: list[Wire]) -> Wire:
    return operands[0].transpose((0, *(axis + 1 for axis in node.op.order)))


@batches(ops.Slice)
def slice_or_gather(batcher: Batcher, node: Node[ops.Slice], operands: list[Wire]) -> Wire:
    op, (x,) = node.op, _broadcasting(node, operands)
    if not batcher.differs(op.start):
        return emit(_on_next_axis(op), x)
    positions = batcher.vector(op.start).unsqueeze(1) + ops.arange(op.count) * op.step
    return x.take_along_axis(positions.unsqueeze(i for i in range(1, x.rank) if i != op.axis + 1), op.axis + 1)


@batches(ops.Reduce)
def reduction(batcher: Batcher, node: Node[ops.Reduce], operands: list[Wire]) -> Wire:
    return emit(replace(node.op, over=tuple(axis + 1 for axis in node.op.over)), *operands)


@batches(ops.Einsum, ops.MixedEinsum)
def contraction(batcher: Batcher, node: Node[ops.Contraction], operands: list[Wire]) -> Wire:
    """With shared weights the rows become the rows of a matrix product, which is where a batch gains."""
    op, row = node.op, -1
    left, right = ((row,) * has_rows(*x) + own for own, *x in zip(op.operands, operands, node.inputs, strict=True))
    number = {label: i for i, label in enumerate(dict.fromkeys(left + right))}
    left, right, result = (tuple(number[label] for label in labels) for labels in (left, right, (row, *op.result)))
    return emit(replace(op, left=left, right=right, result=result), *operands)


@batches(ops.Gather)
def gather(batcher: Batcher, node: Node[ops.Gather], operands: list[Wire]) -> Wire:
    return emit(_on_next_axis(node.op), *_broadcasting(node, operands))


@batches(ops.Scatter)
def scatter(batcher: Batcher, node: Node[ops.Scatter], operands: list[Wire]) -> Wire:
    data, _, updates = map(with_rows, operands, node.inputs)
    return emit(_on_next_axis(node.op), data, _broadcasting(node, operands)[1], updates)


@batches(ops.Sizes)
def sizes(batcher: Batcher, node: Node[ops.Sizes], operands: list[Wire]) -> Wire:
    columns = [batcher.vector(dim).broadcast_to((ROW_COUNT,)) for dim in node.op.values]
    return ops.stack(columns, 1).reshape((ROW_COUNT, *node.op.shape)).astype(node.op.dtype)
