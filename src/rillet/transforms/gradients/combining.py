"""Operators that combine many elements into each result, other than contractions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from rillet.graph import I64, Node
from rillet.ops import Fourier, Reduce, Scatter, Softmax, Wire, emit, full, pad, put_along_axis, where, with_dim
from rillet.ops.layers.indexing import holds_extreme, positions_along
from rillet.ops.layers.pointwise import widened
from rillet.ops.reductions import Combiner
from rillet.transforms.gradients.table import Flow, Gradients, gradient

_Pooling: TypeAlias = Callable[[Combiner, Sequence[Wire]], Sequence[Wire]]
"""Combines values as the node combines its members, and tells each member the result that it went into."""


@gradient(Reduce)
def reduce(node: Node[Reduce], flow: Flow) -> Gradients:
    def pooled(combiner: Combiner, values: Sequence[Wire]) -> list[Wire]:
        return [values[0].reduce(combiner, node.op.over, keepdims=True)]

    return _shares(node.op.combiner, node.inputs, [node.output], [flow.grad], pooled)


@gradient(Scatter)
def scatter(node: Node[Scatter], flow: Flow) -> Gradients:
    (data, indices, updates), axis = node.inputs, node.op.axis

    def at_members(x: Wire) -> list[Wire]:
        return [x, x.take_along_axis(indices, axis)]

    def pooled(combiner: Combiner | None, values: Sequence[Wire]) -> list[Wire]:
        return at_members(put_along_axis(values[0], indices, values[1], axis, combiner))

    grads = at_members(flow.grad)
    if node.op.combine:
        of_data, of_updates = _shares(node.op.combine, [data, updates], at_members(node.output), grads, pooled)
        return [of_data, None, of_updates]
    # Of the updates to one place, only the last is seen.
    turns = [full(with_dim(indices.shape, axis, data.shape[axis]), -1, I64), positions_along(axis, indices.shape)]
    last = pooled(None, turns)
    return [where(last[0] < 0, grads[0], 0), None, where(last[1].equal(turns[1]), grads[1], 0)]


def _shares(
    combiner: Combiner, members: Sequence[Wire], results: Sequence[Wire], grads: Sequence[Wire], pooled: _Pooling
) -> Sequence[Wire]:
    if combiner == "add":
        return grads
    if combiner == "mul":
        return [grad * others for grad, others in zip(grads, _products_of_others(members, pooled), strict=True)]
    holders = [holds_extreme(x, result) for x, result in zip(members, results, strict=True)]
    ties = pooled("add", [holds.astype(widened(grads[0]).dtype) for holds in holders])
    return [where(holds, widened(grad) / count, 0) for holds, grad, count in zip(holders, grads, ties, strict=True)]


def _products_of_others(members: Sequence[Wire], pooled: _Pooling) -> list[Wire]:
    """Zeros are counted, not divided by. A lone other zero stays a factor, for the sake of second derivatives."""
    factors = [where(x.equal(0), 1, x) for x in members]
    zeros = [where(x.equal(0), x, 0) for x in members]
    flags = [x.equal(0).astype(I64) for x in members]
    products, sums, counts = pooled("mul", factors), pooled("add", zeros), pooled("add", flags)
    return [
        where(count.equal(flag), 1, where(count.equal(flag + 1), total - zero, 0)) * (product / factor)
        for factor, zero, flag, product, total, count in zip(factors, zeros, flags, products, sums, counts, strict=True)
    ]


@gradient(Softmax)
def softmax(node: Node[Softmax], flow: Flow) -> Gradients:
    y, grad = widened(node.output), widened(flow.grad)
    return [y * (grad - (grad * y).sum(node.op.axis, keepdims=True))]


@gradient(Fourier)
def fourier(node: Node[Fourier], flow: Flow) -> Gradients:
    """The transform the other way, of a spectrum whose missing bins are zero."""
    length, parts = node.inputs[0].shape[-2:]
    assert isinstance(length, int)
    spectrum = pad(flow.grad, -2, 0, length - node.op.bins)
    return [emit(Fourier(length, not node.op.inverse), spectrum).narrow(-1, 0, parts)]
