"""Indexing by coordinates, and finding positions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from rillet.graph import BOOL, I64, Shape, dims, is_float, scope
from rillet.ops import Combiner, arange, full, measure, put_along_axis, stack, where
from rillet.ops.assembly import Concat
from rillet.ops.bodies import cumulative_sum
from rillet.ops.layers.pointwise import is_nan
from rillet.ops.sources import Sizes
from rillet.ops.views import Broadcast, Reshape
from rillet.ops.wire import Wire, constant, from_sizes


def positions_along(axis: int, shape: Shape) -> Wire:
    """Each element's position on one axis, in a shape that broadcasts to `shape`."""
    return arange(shape[axis]).reshape(dim if i == axis else 1 for i, dim in enumerate(shape))


def _flat_indices(coordinates: Wire, shape: Shape) -> Wire:
    """The last axis indexes `shape`. A coordinate that is out of range gives an index that is, too."""
    coordinates = coordinates.astype(I64)
    if len(shape) == 1:
        return coordinates.squeeze(-1)
    lengths, strides = from_sizes(shape), from_sizes([dims.product(shape[i + 1 :]) for i in range(len(shape))])
    coordinates = where(coordinates < 0, coordinates + lengths, coordinates)
    return where((coordinates >= 0) & (coordinates < lengths), coordinates * strides, dims.product(shape)).sum(-1)


def _indexed_axes(data: Wire, coordinates: Wire, first: int) -> Shape:
    depth = coordinates.shape[-1] if coordinates.rank > first else None
    if not isinstance(depth, int) or first + depth > data.rank:
        raise scope.refuse(f"coordinates of shape {list(coordinates.shape)} cannot index {list(data.shape)}")
    return data.shape[first : first + depth]


def gather_nd(data: Wire, coordinates: Wire, batch_rank: int = 0) -> Wire:
    indexed = _indexed_axes(data, coordinates, batch_rank)
    pairs = zip(data.shape[:batch_rank], coordinates.shape, strict=False)
    batch = [scope.require_equal(a, b, "the data and the coordinates differ in batch size") for a, b in pairs]
    rest, count = data.shape[batch_rank + len(indexed) :], dims.product(coordinates.shape[batch_rank:-1])
    indices = _flat_indices(coordinates, indexed).reshape((*batch, count, *[1] * len(rest)))
    rows = data.reshape((*batch, dims.product(indexed), *rest)).take_along_axis(indices, batch_rank)
    return rows.reshape((*coordinates.shape[:-1], *rest))


def scatter_nd(data: Wire, coordinates: Wire, updates: Wire, combine: Combiner | None = None) -> Wire:
    indexed = _indexed_axes(data, coordinates, 0)
    rest, count = data.shape[len(indexed) :], dims.product(coordinates.shape[:-1])
    expected = (*coordinates.shape[:-1], *rest)
    reason = f"the updates have shape {list(updates.shape)}, not {list(expected)}"
    scope.require_equal(updates.rank, len(expected), reason)
    for given, wanted in zip(updates.shape, expected, strict=True):
        scope.require_equal(given, wanted, reason)
    if combine is None and (lines := _outer_factors(coordinates, indexed)):
        return _assigned(data, lines, updates.reshape((*(line.size for line in lines), *rest)))
    indices = _flat_indices(coordinates, indexed).reshape((count, *[1] * len(rest)))
    rows = data.reshape((dims.product(indexed), *rest))
    return put_along_axis(rows, indices, updates.reshape((count, *rest)), 0, combine).reshape(data.shape)


def _outer_factors(coordinates: Wire, indexed: Shape) -> list[Wire] | None:
    """A vector for each indexed axis, if the coordinates are all their combinations, as in assigning to a slice."""
    node, last = coordinates.producer, coordinates.rank - 1
    parts: Sequence[Wire] = node.inputs
    if isinstance(node.op, Sizes) or (coordinates.value is not None and dims.symbols_of(*indexed[1:])):
        parts = [coordinates.narrow(last, i, 1) for i in range(len(indexed))]
    elif node.op != Concat(last) or any(column.shape[last] != 1 for column in parts):
        return None
    columns = [_unbroadcast(column) for column in parts]
    moving = [[axis for axis, size in enumerate(column.shape) if size != 1] for column in columns]
    spanned = [axis for axis, size in enumerate(coordinates.shape[:last]) if size != 1]
    if max(map(len, moving)) > 1 or [*itertools.chain(*moving)] != spanned:
        return None
    return [column.reshape([column.size]).astype(I64) for column in columns]


def _unbroadcast(x: Wire) -> Wire:
    """With size 1 on the axes along which it is plainly repeated."""
    match x.producer.op, x.producer.inputs:
        case Broadcast(), [inner]:
            return _unbroadcast(inner)
        case Reshape(), [inner] if x.shape == (*inner.shape, 1):
            return _unbroadcast(inner).unsqueeze(-1)
    if (values := x.symbolic_value if x.value is None else x.value) is not None and values.size:
        for axis in range(x.rank):
            if (values == values.take([0], axis)).all():
                x = x.narrow(axis, 0, 1)
    return x


def _assigned(data: Wire, lines: Sequence[Wire], updates: Wire, axis: int = 0) -> Wire:
    """One axis at a time. Where a line is a range, declutter makes slices and joins of this, and those stream."""
    if axis == len(lines):
        return updates
    positions = lines[axis].reshape(lines[axis].size if i == axis else 1 for i in range(data.rank))
    rows = _assigned(data.take_along_axis(positions, axis), lines, updates, axis + 1)
    return put_along_axis(data, positions, rows, axis)


def flat_nonzero(x: Wire) -> Wire:
    """Where the flattened `x` is not zero. Their number is a size bound while running."""
    if x.value is not None:
        return constant(np.flatnonzero(x.value), I64)
    chosen = x.astype(BOOL).reshape([x.size])
    ones = chosen.astype(I64)
    count = measure(ones.sum(), signed=False)
    slots = where(chosen, cumulative_sum(ones, 0) - 1, count)  # the zeros all land in one spare slot
    return put_along_axis(full([count + 1], 0, I64), slots, arange(x.size), 0).narrow(0, 0, count)


def nonzero(x: Wire) -> Wire:
    """`[rank, count]` coordinates, in row-major order."""
    flat, coordinates = flat_nonzero(x), []
    if not x.rank:
        return full((0, *flat.shape), 0, I64)
    for length in x.shape[:0:-1]:
        coordinates.append(flat % length)
        flat = flat / length
    return stack([flat, *reversed(coordinates)], 0)


def holds_extreme(x: Wire, extreme: Wire) -> Wire:
    """Where `x` has the value that reducing it gave, which is NaN if any element is."""
    return x.equal(extreme) | is_nan(x) if is_float(x.dtype) else x.equal(extreme)


def arg_extreme(x: Wire, combiner: Combiner, axis: int, *, last: bool = False) -> Wire:
    """The first or last position of the largest or smallest element. The axis stays, with size 1."""
    axis = x.axis(axis)
    scope.require(x.shape[axis], at_least=1, reason="an empty axis has no largest or smallest element")
    found, positions = holds_extreme(x, x.reduce(combiner, axis, keepdims=True)), positions_along(axis, x.shape)
    return where(found, positions, 0 if last else x.shape[axis]).reduce("max" if last else "min", axis, keepdims=True)
