"""Operators that choose elements by index or by position."""

from __future__ import annotations

from collections.abc import Callable

from rillet.formats.common.operands import scalar, size
from rillet.formats.common.operators.indexing import (
    fixed_coordinates,
    int64_indices,
    nonzero,
    reverse_sequence,
    top_k,
    unique,
)
from rillet.formats.common.refusals import choose, malformed, require_rank
from rillet.formats.onnx.registry import importer
from rillet.graph import F64, I64, U64, is_float, scope
from rillet.ops import Combiner, Wire, arange, full, put_along_axis, stack, where
from rillet.ops.layers import indexing
from rillet.ops.layers.indexing import positions_along

_REDUCTIONS: dict[str, Combiner | None] = {
    "none": None,
    "add": "add",
    "mul": "mul",
    "max": "max",
    "min": "min",
    "mean": "add",
}


@importer("Gather")
def gather(data: Wire, indices: Wire, *, axis: int = 0) -> Wire:
    return data.take(int64_indices(indices), axis)


@importer("GatherElements")
def gather_elements(data: Wire, indices: Wire, *, axis: int = 0) -> Wire:
    require_rank(indices, data.rank, "the indices")
    for other, length in enumerate(indices.shape):
        if other != data.axis(axis):
            scope.require(data.shape[other], at_least=length, reason="the indices are larger than the data")
            data = data.narrow(other, 0, length)
    return data.take_along_axis(int64_indices(indices), axis)


@importer("GatherND")
def gather_nd(data: Wire, indices: Wire, *, batch_dims: int = 0) -> Wire:
    if batch_dims < 0:
        raise malformed("its batch_dims is negative")
    return indexing.gather_nd(data, fixed_coordinates(indices), batch_dims)


def _scattered(put: Callable[[Wire, Wire, Combiner | None], Wire], data: Wire, updates: Wire, reduction: str) -> Wire:
    combine = choose("reduction", reduction, _REDUCTIONS)
    if reduction != "mean":
        return put(data, updates, combine)
    wide = F64 if is_float(data.dtype) else U64 if data.dtype == U64 else I64
    total = put(data.astype(wide), updates.astype(wide), combine)
    count = put(full(data.shape, 1, wide), full(updates.shape, 1, wide), combine)
    return ((total if wide == F64 else total - total % count) / count).astype(data.dtype)


@importer("ScatterND")
def scatter_nd(data: Wire, indices: Wire, updates: Wire, *, reduction: str = "none") -> Wire:
    coordinates = fixed_coordinates(indices)
    return _scattered(lambda x, new, how: indexing.scatter_nd(x, coordinates, new, how), data, updates, reduction)


@importer("ScatterElements", "Scatter")
def scatter_elements(data: Wire, indices: Wire, updates: Wire, *, axis: int = 0, reduction: str = "none") -> Wire:
    require_rank(indices, data.rank, "the indices")
    axis, indices = data.axis(axis), int64_indices(indices)
    if all(i == axis or data.shape[i] == indices.shape[i] for i in range(data.rank)):
        return _scattered(lambda x, new, how: put_along_axis(x, indices, new, axis, how), data, updates, reduction)
    grid = [indices if i == axis else positions_along(i, indices.shape) for i in range(data.rank)]
    return scatter_nd(
        data, stack([part.broadcast_to(indices.shape) for part in grid], -1), updates, reduction=reduction
    )


@importer("Compress")
def compress(x: Wire, condition: Wire, *, axis: int | None = None) -> Wire:
    require_rank(condition, 1, "the condition")
    return (x.reshape([x.size]) if axis is None else x).take(nonzero(condition)[0], axis or 0)


@importer("OneHot")
def one_hot(indices: Wire, depth: Wire, values: Wire, *, axis: int = -1) -> Wire:
    classes = size(depth.astype(I64), "its depth")
    indices = indices.astype(I64).unsqueeze(axis)
    positions = arange(classes).unsqueeze(range(1, indices.rank - indices.axis(axis)))
    return where(where(indices < 0, indices + classes, indices).equal(positions), values[1], values[0])


@importer("Trilu")
def triangle(x: Wire, diagonal: Wire | None, *, upper: int = 1) -> Wire:
    offsets = arange(x.shape[x.axis(-1)]) - arange(x.shape[x.axis(-2)])[:, None]
    edge = scalar(diagonal) if diagonal else 0
    return where(offsets >= edge if upper else offsets <= edge, x, 0)


@importer("TensorScatter")
def update_cache(cache: Wire, update: Wire, starts: Wire | None, *, axis: int = -2, mode: str = "linear") -> Wire:
    require_rank(update, cache.rank, "the update")
    if (axis := cache.axis(axis)) == 0:
        raise malformed("its axis is that of the batch")
    scope.require(cache.shape[axis], at_least=update.shape[axis], reason="the update is longer than the cache")
    positions = positions_along(axis, update.shape)
    if starts:
        positions = positions + int64_indices(starts).unsqueeze(range(1, cache.rank))
    wraps = choose("mode", mode, {"linear": False, "circular": True})
    return put_along_axis(cache, positions % cache.shape[axis] if wraps else positions, update, axis)


importer("NonZero")(nonzero)
importer("ReverseSequence")(reverse_sequence)
importer("TopK")(top_k)
importer("Unique")(unique)
