"""Sorting and selecting along any axis, in any dtype. Equal elements keep their order, and NaN is the largest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from rillet.graph import I32, I64, U64, Dim, is_float
from rillet.ops import Argsort, Wire, emit, known, maximum, minimum, where
from rillet.ops.layers.pointwise import is_nan, widened

_LONGEST_NETWORK = 32


def top_positions(x: Wire, count: Dim, axis: int, *, largest: bool = True) -> Wire:
    """Where along `axis` the `count` largest or smallest elements are, the most extreme first."""
    return emit(Argsort(count, largest), _keys(x.moveaxis(axis, -1))).moveaxis(-1, axis)


def argsort(x: Wire, axis: int) -> Wire:
    return top_positions(x, x.shape[axis], axis, largest=False)


def sort(x: Wire, axis: int) -> Wire:
    return x.take_along_axis(argsort(x, axis), axis)


def order_statistics(x: Wire, ranks: Sequence[Dim]) -> list[Wire]:
    """For each rank, that element of the sorted last axis. A row with a NaN gives NaN, as for a median.

    Short rows go through a network of minima and maxima, which fuses and fills the lanes with many rows at once.
    """
    count = x.shape[-1]
    if not isinstance(count, int) or count > _LONGEST_NETWORK:
        ordered = sort(x, -1)
        return [with_nan_of(x, ordered.narrow(-1, rank, 1)).squeeze(-1) for rank in ranks]
    items = [widened(x.pick(-1, i)) for i in range(count)]
    for i, j in _merge_exchange(count):
        items[i], items[j] = minimum(items[i], items[j]), maximum(items[i], items[j])
    return [items[rank].astype(x.dtype) for rank in known(ranks)]


def with_nan_of(rows: Wire, y: Wire) -> Wire:
    """`y`, but NaN where the row holds one."""
    return where(is_nan(rows).max(-1, keepdims=True), np.nan, y) if is_float(rows.dtype) else y


def _merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """The pairs that Batcher's odd-even merge sort compares, in order."""
    run = 1
    while run < count:
        gap = run
        while gap:
            for start in range(gap % run, count - gap, 2 * gap):
                pairs = ((i, i + gap) for i in range(start, min(start + gap, count - gap)))
                yield from ((i, j) for i, j in pairs if i // (2 * run) == j // (2 * run))
            gap //= 2
        run *= 2


def _keys(x: Wire) -> Wire:
    """In the same order as `x`, and of a dtype that `Argsort` takes."""
    if is_float(x.dtype):
        return widened(x)
    if x.dtype == U64:
        return x.astype(I64) ^ np.iinfo(I64).min
    return x.astype(I32 if x.dtype == I32 or x.dtype.itemsize < I32.itemsize else I64)
