"""Views, and the operators that put elements in new places."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np

from rillet import ops
from rillet.formats.onnx.writer.table import Standard, dtypes, kernel_dtype, standard, vector, with_kernels, writer
from rillet.graph import BOOL, F32, Dim, Fact, Node, Shape, dims, scope
from rillet.ops import Wire, arange, concatenate, stack, with_dim

_PADDED = dtypes("bool", "int8", "uint8")
_EXPANDED = dtypes("bool", "float16", "int8", "int16", "uint8", "uint16", "uint32", "uint64")


def arranged(x: Wire, labels: Sequence[Hashable], groups: Sequence[Sequence[Hashable]]) -> Wire:
    """One axis for each group of labels. Labels that `x` lacks, and those left out, have size 1."""
    sizes = {label: dim for label, dim in zip(labels, x.shape, strict=True) if dim != 1}
    order = [labels.index(label) for group in groups for label in group if label in sizes]
    if order != sorted(order):
        moved = iter(order)
        wanted = [labels.index(label) for group in groups for label in group if label in labels]
        x = x.transpose(
            wanted if len(wanted) == x.rank else [a if d == 1 else next(moved) for a, d in enumerate(x.shape)]
        )
    return x.reshape(dims.product(sizes.get(label, 1) for label in group) for group in groups)


@writer(ops.Reshape)
def reshape(node: Node[ops.Reshape]) -> Wire:
    (x,), shape = node.inputs, node.op.shape
    if upsampled := _upsampled(x, shape):
        return upsampled
    fixed = [dim if isinstance(dim, int) else -1 for dim in shape]
    is_implied = fixed.count(-1) == 1 and 0 not in fixed and x.size == node.output.size
    return standard(
        "Reshape", node.output.fact, x, vector(fixed if is_implied else shape), allowzero=int(not is_implied)
    )


def _upsampled(x: Wire, shape: Shape) -> Wire | None:
    """Repeats that merge into the axis before them are a Resize, which runs many times faster than an Expand."""
    if not isinstance(x.producer.op, ops.Broadcast) or x.dtype != F32:
        return None
    (source,) = x.producer.inputs
    lengths: list[Dim] = []
    scales: list[int] = []
    for old, new in zip(source.shape, x.shape, strict=True):
        if old == new:
            lengths.append(old)
            scales.append(1)
        elif old == 1 and isinstance(new, int) and scales and new.bit_count() == 1:  # exact in float32
            scales[-1] *= new
        else:
            return None
    if tuple(length * scale for length, scale in zip(lengths, scales, strict=True)) != shape:
        return None
    attributes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    resize = Standard("Resize", (Fact(F32, shape),), attributes, blanks=(1,))
    return resize.on(source.reshape(lengths), ops.constant(scales, F32))[0]


@writer(ops.Transpose)
def transpose(node: Node[ops.Transpose]) -> Wire:
    return standard("Transpose", node.output.fact, *node.inputs, perm=list(node.op.order))


@writer(ops.Broadcast)
def broadcast(node: Node[ops.Broadcast]) -> Wire:
    x, shape = with_kernels(node.inputs[0], _EXPANDED), node.op.shape
    stretched = vector(new if old == 1 else 1 for old, new in zip(x.shape, shape, strict=True))
    return standard("Expand", Fact(x.dtype, shape), x, stretched).astype(node.output.dtype)


@writer(ops.Slice)
def narrow(node: Node[ops.Slice]) -> Wire:
    (x,), op = node.inputs, node.op
    start, length = op.start, x.shape[op.axis]
    if op.step > 0:
        end = start + op.count * op.step
    else:  # an end of -1 would be the last position, so it counts from the back
        start *= scope.smaller(op.count, 1)
        end = start + op.count * op.step - length
    is_unclamped = op.step > 0 and bool(dims.symbols_of(start, end, length))
    bounds = (vector([value]) for value in (start, end, op.axis, op.step))
    (y,) = Standard("Slice", (node.output.fact,), is_unclamped=is_unclamped).on(x, *bounds)
    return y if op.step > 0 else with_stated_shape(y)


def with_stated_shape(x: Wire) -> Wire:
    """For a size that a reader of the file would work out in a longer form."""
    return standard("Reshape", x.fact, x, vector(x.shape), allowzero=1) if dims.symbols_of(*x.shape) else x


@writer(ops.Window)
def windows(node: Node[ops.Window]) -> Wire:
    """Along a symbolic axis these are slices, which can still be streamed, as a Gather cannot."""
    (x,), op = node.inputs, node.op
    axis, count = op.axis, node.output.shape[op.axis]
    if count == 1:
        return x.narrow(axis, 0, op.size, op.dilation).unsqueeze(axis).moveaxis(axis + 1, -1)
    if isinstance(count, int) or not isinstance(op.size, int):
        positions = (arange(count) * op.stride)[:, None] + arange(op.size) * op.dilation
        return x.take(positions, axis).moveaxis(axis + 1, -1)
    run = math.gcd(op.size, op.stride) if op.dilation == 1 else 1
    if run == 1:
        return stack([x.narrow(axis, tap * op.dilation, count, op.stride) for tap in range(op.size)], x.rank)
    # Windows that start at multiples of `run` are whole rows of that many positions.
    step, taps, rows = op.stride // run, op.size // run, x.shape[axis] // run
    table = x.narrow(axis, 0, rows * run).reshape((*x.shape[:axis], rows, run, *x.shape[axis + 1 :]))
    return concatenate([table.narrow(axis, tap, count, step) for tap in range(taps)], axis + 1).moveaxis(axis + 1, -1)


@writer(ops.Concat)
def concat(node: Node[ops.Concat]) -> Wire:
    return standard("Concat", node.output.fact, *node.inputs, axis=node.op.axis)


@writer(ops.Delay)
def delay(node: Node[ops.Delay]) -> list[Wire]:
    (history, chunk), axis = node.inputs, node.op.axis
    joined = concatenate([history, chunk], axis)
    return [joined, joined.narrow(axis, chunk.shape[axis], history.shape[axis])]


@writer(ops.Pad)
def pad(node: Node[ops.Pad]) -> Wire:
    x, op = with_kernels(node.inputs[0], _PADDED), node.op
    if op.mode == "wrap":
        ends = x.narrow(op.axis, x.shape[op.axis] - op.before, op.before), x.narrow(op.axis, 0, op.after)
        return concatenate([ends[0], x, ends[1]], op.axis).astype(node.output.dtype)
    amounts = vector(dim for amount in (op.before, op.after) for dim in with_dim((0,) * x.rank, op.axis, amount))
    fill = [ops.constant(np.array(op.value, node.output.dtype)).astype(x.dtype)] if op.mode == "constant" else []
    y = standard("Pad", Fact(x.dtype, node.output.shape), x, amounts, *fill, mode=op.mode)
    return y.astype(node.output.dtype)


@writer(ops.Gather)
def gather(node: Node[ops.Gather]) -> Wire:
    (data, indices), axis, shape = node.inputs, node.op.axis, node.output.shape
    every = range(data.rank)
    moving = [a for a in every if a == axis or indices.shape[a] != 1]
    if any(a != axis and data.shape[a] != 1 for a in moving):
        data = data.broadcast_to(with_dim(shape, axis, data.shape[axis]))
        return standard("GatherElements", node.output.fact, data, indices.broadcast_to(shape), axis=axis)
    kept = [a for a in every if a == axis or a not in moving]
    made = [a for a in kept if a < axis] + moving + [a for a in kept if a > axis]
    operands = data.reshape(data.shape[a] for a in kept), indices.reshape(indices.shape[a] for a in moving)
    y = standard("Gather", Fact(data.dtype, tuple(shape[a] for a in made)), *operands, axis=kept.index(axis))
    return arranged(y, made, [[a] for a in every])


@writer(ops.Scatter)
def scatter(node: Node[ops.Scatter]) -> Wire:
    (data, indices, updates), op = node.inputs, node.op
    dtype = kernel_dtype(data.dtype, dtypes("uint64")) if op.combine else data.dtype
    combine = {"add": "max", "mul": "min"}.get(op.combine or "", op.combine) if data.dtype == BOOL else op.combine
    operands = data.astype(dtype), indices.broadcast_to(updates.shape), updates.astype(dtype)
    y = standard("ScatterElements", Fact(dtype, data.shape), *operands, axis=op.axis, reduction=combine or "none")
    return y.astype(data.dtype)
