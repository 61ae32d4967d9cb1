"""Operators that only move elements: each gradient goes back to where its element came from."""

from __future__ import annotations

from rillet.graph import Dim, Node, dims, scope
from rillet.ops import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose, Window, Wire, with_dim
from rillet.ops.functions import full, pad, put_along_axis
from rillet.transforms.gradients.table import Flow, Gradients, gradient


@gradient(Reshape)
def reshape(node: Node[Reshape], flow: Flow) -> Gradients:
    return [flow.grad.reshape(node.inputs[0].shape)]


@gradient(Transpose)
def transpose(node: Node[Transpose], flow: Flow) -> Gradients:
    return [flow.grad.transpose(node.op.inverse)]


@gradient(Broadcast)
def broadcast(node: Node[Broadcast], flow: Flow) -> Gradients:
    return [flow.grad]


@gradient(Slice)
def slice_(node: Node[Slice], flow: Flow) -> Gradients:
    op = node.op
    return [spread(flow.grad, op.axis, op.start, op.step, node.inputs[0].shape[op.axis])]


def spread(x: Wire, axis: int, start: Dim, step: int, length: Dim) -> Wire:
    """An axis of `length` zeros, but for the positions of `x`, which lie `step` apart from `start` on."""
    count = x.shape[axis]
    if step < 0:
        x, start, step = _flipped(x, axis), start + (count - 1) * step, -step
    if not scope.proves(count, at_least=1):  # an empty slice may start anywhere
        start = scope.larger(start, 0)
    if step > 1:
        x = pad(x.unsqueeze(axis + 1), axis + 1, 0, step - 1).reshape(with_dim(x.shape, axis, count * step))
    return pad(x, axis, start, scope.larger(length - start - count * step, 0)).narrow(axis, 0, length)


def _flipped(x: Wire, axis: int) -> Wire:
    return x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)


@gradient(Concat)
def concat(node: Node[Concat], flow: Flow) -> Gradients:
    axis, starts = node.op.axis, node.op.starts(node.input_facts)
    return [flow.grad.narrow(axis, start, x.shape[axis]) for x, start in zip(node.inputs, starts, strict=True)]


@gradient(Pad)
def padding(node: Node[Pad], flow: Flow) -> Gradients:
    op, axis, length = node.op, node.op.axis, node.inputs[0].shape[node.op.axis]
    grad = flow.grad.narrow(axis, op.before, length)
    head, tail = flow.grad.narrow(axis, 0, op.before), flow.grad.narrow(axis, op.before + length, op.after)
    margins: list[tuple[Wire, Dim, int]] = []
    match op.mode:
        case "edge":
            margins = [(head.sum(axis, keepdims=True), 0, 1), (tail.sum(axis, keepdims=True), length - 1, 1)]
        case "reflect":
            margins = [(head, op.before, -1), (tail, length - 2, -1)]
        case "wrap":
            margins = [(head, length - op.before, 1), (tail, 0, 1)]
    for (margin, start, step), amount in zip(margins, (op.before, op.after), strict=False):
        if amount != 0:
            grad = grad + spread(margin, axis, start, step, length)
    return [grad]


@gradient(Gather)
def gather(node: Node[Gather], flow: Flow) -> Gradients:
    """The axes along which only the indices vary are walked as one, so that all add into one table."""
    (data, indices), axis, grad = node.inputs, node.op.axis, flow.grad
    walked = [a for a in range(data.rank) if a == axis or data.shape[a] == 1]
    kept = [a for a in range(data.rank) if a not in walked]
    before, after = [a for a in kept if a < axis], [a for a in kept if a > axis]

    def merged(x: Wire) -> Wire:
        shape = [*(x.shape[a] for a in before), dims.product(x.shape[a] for a in walked), *(x.shape[a] for a in after)]
        return x.transpose([*before, *walked, *after]).reshape(shape)

    table = full([data.shape[a] for a in (*before, axis, *after)], 0, data.dtype)
    return [put_along_axis(table, merged(indices), merged(grad), len(before), "add").reshape(data.shape), None]


@gradient(Window)
def window(node: Node[Window], flow: Flow) -> Gradients:
    """Overlap and add. A contraction over windows does not come here: it is a transposed convolution."""
    op, grad, shape = node.op, flow.grad, node.inputs[0].shape
    if isinstance(grad.producer.op, Broadcast):  # as from a sum, which makes a pool's axes separable
        even = grad.producer.inputs[0]
        grad = even.broadcast_to((*with_dim(even.shape, op.axis, grad.shape[op.axis])[:-1], op.size))
    axis, count = op.axis, grad.shape[op.axis]
    outer, inner = grad.shape[:axis], grad.shape[axis + 1 : -1]
    if op.dilation == 1:  # the taps within one stride never meet, so they interleave
        rows, shift = dims.ceil_divide(op.size, op.stride), op.stride
        taps = pad(grad.moveaxis(-1, axis + 1), axis + 1, 0, scope.larger(rows * op.stride - op.size, 0))
        taps = taps.reshape((*outer, count, rows, op.stride, *inner)).moveaxis(axis + 1, axis)
        layers = taps.reshape((*outer, rows, count * op.stride, *inner))
    else:
        layers, shift = spread(grad.moveaxis(-1, axis), axis + 1, 0, op.stride, count * op.stride), op.dilation
    return [spread(_staggered_sum(layers, axis, shift), axis, 0, 1, shape[axis])]


def _staggered_sum(x: Wire, axis: int, shift: int) -> Wire:
    """The sum over `axis` of rows that each start `shift` further along the next axis.

    Rows that are padded, and then read back as if they were `shift` shorter, slide by just that much.
    """
    outer, (rows, length), inner = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    if rows == 1:
        return x.squeeze(axis)
    width = length + (rows - 1) * shift
    flat = pad(x, axis + 1, 0, rows * shift).reshape((*outer, rows * (width + shift), *inner))
    return flat.narrow(axis, 0, rows * width).reshape((*outer, rows, width, *inner)).sum(axis)
