"""The inverse of matrices."""

from __future__ import annotations

from rillet.graph import dims, scope
from rillet.ops import arange, concatenate, scan, where
from rillet.ops.layers.indexing import arg_extreme
from rillet.ops.wire import Wire


def inverse(x: Wire) -> Wire:
    """Along the last two axes, by Gauss-Jordan elimination with partial pivoting. A singular one is not finite."""
    size = scope.require_equal(x.shape[x.axis(-2)], x.shape[-1], f"cannot invert matrices of shape {list(x.shape)}")
    count, rows = dims.product(x.shape[:-2]), arange(size)[:, None]
    identity = rows.equal(arange(size)).astype(x.dtype).broadcast_to((count, size, size))

    def eliminate(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        (table,), (step,) = carried, items
        column = table.take(step[None], 2)
        best = arg_extreme(where(rows >= step, abs(column), -1), "max", 1)
        pivot = table.take_along_axis(best, 1) / column.take_along_axis(best, 1)
        swapped = where(rows.equal(best), table.take(step[None], 1), table)
        return [where(rows.equal(step), pivot, swapped - swapped.take(step[None], 2) * pivot)], []

    (table,), _ = scan(eliminate, [concatenate([x.reshape((count, size, size)), identity], 2)], [arange(size)])
    return table.narrow(2, size, size).reshape(x.shape)
