"""Sorting, order statistics and searching in sorted tables. Every sort is stable, and puts NaN last."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from rillet.graph import F64, I64, dims, is_float, scope
from rillet.ops import Wire, constant, full, maximum, minimum, scan, where
from rillet.ops.functions import stack
from rillet.ops.layers import sorting
from rillet.ops.layers.pointwise import is_nan
from rillet.tracing.conversions import cast, common_dtype, holds_tracer, lift
from rillet.tracing.locations import untraceable
from rillet.tracing.numpy_api.table import axes_of, implements, integers
from rillet.tracing.tracer import Operand, Tracer, is_weak, size_of

_METHODS = "linear", "lower", "higher", "nearest", "midpoint"
_LONGEST_TABLE = (1 << 31) - 1


def _along(a: Tracer, axis: int | None) -> tuple[Wire, int]:
    return (a.wire.reshape([a.wire.size]), 0) if axis is None else (a.wire, a.wire.axis(int(axis)))


@implements(np.sort)
def sort(a: Tracer, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tracer:
    return Tracer(sorting.sort(*_along(a, axis)))


@implements(np.argsort)
def argsort(a: Tracer, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tracer:
    return Tracer(sorting.argsort(*_along(a, axis)))


def _check_places(a: Tracer, kth: Any, axis: int | None) -> None:
    x, axis = _along(a, axis)
    for k in integers(kth):
        scope.require(x.shape[axis], at_least=max(k + 1, -k), reason=f"kth={k} is out of bounds")


@implements(np.partition)
def partition(a: Tracer, kth: Any, axis: int | None = -1, kind: str | None = None) -> Tracer:
    """NumPy leaves the order on each side of `kth` open, so a sorted row will do."""
    _check_places(a, kth, axis)
    return sort(a, axis)


@implements(np.argpartition)
def argpartition(a: Tracer, kth: Any, axis: int | None = -1, kind: str | None = None) -> Tracer:
    _check_places(a, kth, axis)
    return argsort(a, axis)


def _rows(a: Tracer, axis: Any, keepdims: bool) -> Wire:
    """With the chosen axes as one last axis."""
    x, chosen = a.wire, a.wire.axes(axes_of(axis))
    others = [i for i in range(x.rank) if i not in chosen]
    count = dims.product(x.shape[i] for i in chosen)
    scope.require(count, at_least=1, reason="an empty axis has no median or quantile")
    kept = [1 if i in chosen else dim for i, dim in enumerate(x.shape) if keepdims or i not in chosen]
    return x.transpose([*others, *chosen]).reshape([*kept, count])


@implements(np.median)
def median(a: Tracer, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    rows = _rows(a, axis, keepdims)
    count = rows.shape[-1]
    low, high = map(Tracer, sorting.order_statistics(rows, [(count - 1) // 2, count // 2]))
    if isinstance(count, int) and count % 2:
        return low if is_float(a.dtype) else cast(low, F64)
    between = np.mean(np.stack([low, high]), 0)
    return between if isinstance(count, int) else np.where(size_of(count % 2) == 1, low, between)


@implements(np.quantile)
def quantile(
    a: Operand,
    q: Operand,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    if method not in _METHODS:
        raise untraceable(f"a quantile by the method {method!r}", f"Use one of {', '.join(_METHODS)}.")
    if holds_tracer(q):
        raise untraceable("a quantile whose q is known only when the model runs", "Index np.sort(x) instead.")
    dtype = np.quantile(np.zeros(1, a.dtype), q, method=method).dtype  # type: ignore[call-overload]
    rows, shares = _rows(a, axis, keepdims), np.asarray(q)
    if not shares.size:
        return Tracer(full((*shares.shape, *rows.shape[:-1]), 0, dtype))
    last: Any = size_of(rows.shape[-1] - 1)
    places = last * shares.astype(shares.dtype if is_float(shares.dtype) else F64).ravel()
    rounding = {"higher": np.ceil, "nearest": np.rint}.get(method, np.floor)
    below = rounding(places).astype(I64)
    low = cast(_ranked(rows, below), dtype)
    if method in ("linear", "midpoint"):
        high, weight = cast(_ranked(rows, np.minimum(below + 1, last)), dtype), places - below
        weight = (weight if method == "linear" else (weight > 0) * 0.5).astype(dtype)
        low = _between(low, high, weight)
    return Tracer(low.wire.moveaxis(-1, 0).reshape((*shares.shape, *rows.shape[:-1])))


def _ranked(rows: Wire, ranks: Any) -> Tracer:
    if isinstance(ranks, Tracer):
        return Tracer(sorting.with_nan_of(rows, sorting.sort(rows, -1).take(ranks.wire, -1)))
    return Tracer(stack(sorting.order_statistics(rows, ranks.tolist()), -1))


def _between(low: Any, high: Any, weight: Any) -> Any:
    """From the nearer end, so that the result stays between the two."""
    gap = high - low
    return np.where(weight >= 0.5, high - gap * (1 - weight), low + gap * weight)


@implements(np.percentile)
def percentile(
    a: Operand,
    q: Operand,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    share = q if holds_tracer(q) else q / 100 if is_weak(q) else np.true_divide(q, 100)
    return quantile(a, share, axis, method=method, keepdims=keepdims)


@implements(np.searchsorted)
def searchsorted(a: Operand, v: Operand, side: str = "left") -> Tracer:
    if side not in ("left", "right"):
        raise scope.refuse(f'side must be "left" or "right", not {side!r}')
    dtype = common_dtype(lift(a), lift(v))
    return Tracer(_bisected(cast(a, dtype).wire, cast(v, dtype).wire, is_right=side == "right"))


def _bisected(table: Wire, x: Wire, *, is_right: bool) -> Wire:
    """How many entries come before each `x`. Each step settles one bit of that, for all `x` at once."""
    if table.rank != 1:
        raise scope.refuse(f"a sorted table must have one axis, not the shape {list(table.shape)}")
    (count,), found = table.shape, full(x.shape, 0, I64)

    def advanced(found: Wire, step: Wire | int) -> Wire:
        further = found + step
        entry = table.take(minimum(further, count) - 1, 0)
        is_before = ~_precedes(x, entry) if is_right else _precedes(entry, x)
        return where(is_before & (further <= count), further, found)

    if isinstance(count, int):  # unrolled, so that the steps fuse
        return reduce(advanced, [1 << bit for bit in reversed(range(count.bit_length()))], found)
    scope.require(count, at_least=1, reason="the table is empty")
    scope.require(_LONGEST_TABLE, at_least=count, reason="the table is too long to search")
    steps = constant(1 << np.arange(_LONGEST_TABLE.bit_length())[::-1].copy(), I64)
    (found,), _ = scan(lambda carried, items: ([advanced(*carried, *items)], []), [found], [steps])
    return found


def _precedes(a: Wire, b: Wire) -> Wire:
    return (a < b) | (is_nan(b) & ~is_nan(a)) if is_float(a.dtype) else a < b


@implements(np.interp)
def interp(
    x: Operand, xp: Operand, fp: Operand, left: Operand = None, right: Operand = None, period: float | None = None
) -> Tracer:
    if lift(fp).dtype.kind == "c":
        raise untraceable("np.interp of complex numbers", "Interpolate .real and .imag apart.")
    x, xp, fp = (cast(operand, F64) for operand in (x, xp, fp))
    if (xp.ndim, fp.ndim) != (1, 1):
        raise scope.refuse(f"xp and fp must have one axis, not the shapes {list(xp.dims)} and {list(fp.dims)}")
    count = scope.require_equal(xp.dims[0], fp.dims[0], "xp and fp must have one length")
    scope.require(count, at_least=1, reason="there is nothing to interpolate between")
    if period is not None:
        if period == 0:
            raise scope.refuse("the period cannot be 0")
        x, xp, left, right = x % abs(period), xp % abs(period), None, None
        xp, fp = sort(xp), fp[argsort(xp)]
        xp = np.concatenate([xp[-1:] - abs(period), xp, xp[:1] + abs(period)])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    ends = (fp[end] if given is None else cast(given, F64) for given, end in ((left, 0), (right, -1)))
    return Tracer(_interpolated(x.wire, xp.wire, fp.wire, *(end.wire for end in ends)))


def _interpolated(x: Wire, knots: Wire, values: Wire, left: Wire, right: Wire) -> Wire:
    """Where a value is infinite and the line from one knot is undefined, that from the other is tried."""
    after, last = _bisected(knots, x, is_right=True), knots.shape[0] - 1
    x0, y0, x1, y1 = (
        table.take(i, 0) for i in (maximum(after - 1, 0), minimum(after, last)) for table in (knots, values)
    )
    slope = (y1 - y0) / where(x1 > x0, x1 - x0, 1)
    y = slope * (x - x0) + y0
    y = where(is_nan(y), where(y0.equal(y1) | x.equal(x0), y0, slope * (x - x1) + y1), y)
    y = where(x < knots[0], left, where(x > knots[-1], right, y))
    return where(is_nan(x), x, y) if last != 0 else where(is_nan(x), y0, y)
