"""Operators that check, find, reverse or sort positions, and running totals."""

from __future__ import annotations

from rillet.formats.common.operands import fixed, integer, remembered, size
from rillet.formats.common.refusals import malformed
from rillet.graph import BOOL, I64, dims, scope
from rillet.ops import Combiner, Wire, arange, full, put_along_axis, where
from rillet.ops.bodies import cumulative_sum, scan
from rillet.ops.layers import indexing
from rillet.ops.layers.indexing import flat_nonzero, positions_along
from rillet.ops.layers.pointwise import is_nan
from rillet.ops.layers.running import running_total
from rillet.ops.layers.sorting import argsort, top_positions


def int64_indices(indices: Wire) -> Wire:
    if indices.dtype.kind not in "iu":
        raise malformed(f"its indices must be integers, not {indices.dtype}")
    return indices.astype(I64)


def fixed_coordinates(coordinates: Wire) -> Wire:
    depth = fixed(coordinates.shape[-1:], "how many axes it indexes")
    return int64_indices(coordinates).reshape((*coordinates.shape[:-1], *depth))


def nonzero(x: Wire) -> Wire:
    return remembered((nonzero, x), lambda: indexing.nonzero(x))


def reverse_sequence(x: Wire, lengths: Wire, *, batch_axis: int = 1, time_axis: int = 0) -> Wire:
    steps = positions_along(x.axis(time_axis), x.shape)
    lengths = lengths.unsqueeze(range(1, x.rank - x.axis(batch_axis)))
    return x.take_along_axis(where(steps < lengths, lengths - 1 - steps, steps), time_axis)


def cumulative(combiner: Combiner, x: Wire, axis: Wire, *, exclusive: int = 0, reverse: int = 0) -> Wire:
    return running_total(x, combiner, integer(axis, "its axis"), exclusive=bool(exclusive), reverse=bool(reverse))


def top_k(
    x: Wire, wanted: Wire | None, *, axis: int = -1, k: int | None = None, largest: int = 1, sorted: int = 1
) -> list[Wire]:
    """The result is in order even where it need not be."""
    if (count := size(wanted, "its k") if wanted else k) is None:
        raise malformed("it has no k")
    scope.require(count, at_least=0, reason="k cannot be negative")
    positions = top_positions(x, count, axis, largest=bool(largest))
    return [x.take_along_axis(positions, axis), positions]


def _row_order(rows: Wire) -> Wire:
    """Sorting by each column in turn, from the last, orders the rows as a dictionary would."""
    if rows.shape[1] == 1:
        return argsort(rows[:, 0], 0)

    def refine(order: list[Wire], column: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        return [order[0].take(argsort(column[0].take(order[0], 0), 0), 0)], []

    return scan(refine, [arange(rows.shape[0])], [rows.moveaxis(1, 0)], reverse=True)[0][0]


def _inverse(order: Wire, values: Wire) -> Wire:
    return put_along_axis(full(order.shape, 0, I64), order, values, 0)


def unique(x: Wire, *, axis: int | None = None, sorted: int = 1) -> list[Wire]:
    """All NaNs count as one value, as in NumPy."""
    if axis is None:
        x, axis = x.reshape([x.size]), 0
    items = x.moveaxis(axis, 0)
    length = items.shape[0]
    rows = items.reshape((length, dims.product(items.shape[1:])))
    order = _row_order(rows)
    rows, earlier = rows.take(order, 0), rows.take(order.take(arange(length) - 1, 0), 0)
    repeats = (rows.equal(earlier) | (is_nan(rows) & is_nan(earlier))).astype(I64).min(1).astype(BOOL)
    begins = ~repeats | arange(length).equal(0)
    starts = flat_nonzero(begins)
    firsts, groups = order.take(starts, 0), _inverse(order, cumulative_sum(begins.astype(I64), 0) - 1)
    counts = put_along_axis(full(starts.shape, 0, I64), groups, full([length], 1, I64), 0, "add")
    if not sorted:
        seen = argsort(firsts, 0)
        firsts, counts, groups = (
            firsts.take(seen, 0),
            counts.take(seen, 0),
            _inverse(seen, arange(seen.size)).take(groups, 0),
        )
    return [x.take(firsts, axis), firsts, groups, counts]
