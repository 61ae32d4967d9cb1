"""Joining, splitting, padding and repeating."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillet.graph import BOOL, Dim, dims, scope
from rillet.ops import Wire, constant, with_dim
from rillet.ops import functions as f
from rillet.tracing.conversions import across, cast, lift
from rillet.tracing.locations import untraceable
from rillet.tracing.numpy_api.table import implements, integers
from rillet.tracing.tracer import Operand, Tracer, dim_of, dims_of

_PAD_MODES = "constant", "edge", "reflect", "symmetric", "wrap"


def _flat(x: Wire) -> Wire:
    return x.reshape([x.size])


@implements(np.concatenate)
def concatenate(arrays: Sequence[Operand], axis: int | None = 0, *, dtype: Any = None) -> Tracer:
    parts = [lift(x) if dtype is None else cast(x, np.dtype(dtype)) for x in arrays]
    if axis is None:
        return concatenate([part.map(_flat) for part in parts])
    return across(lambda *wires: f.concatenate(wires, wires[0].axis(int(axis))), *(Tracer(*x.parts) for x in parts))


@implements(np.stack)
def stack(arrays: Sequence[Operand], axis: int = 0, *, dtype: Any = None) -> Tracer:
    return concatenate([lift(x).map(lambda part: part.unsqueeze(int(axis))) for x in arrays], axis, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Sequence[Operand]) -> Tracer:
    parts = [lift(x).map(lambda part: part.with_rank(1)) for x in tup]
    return concatenate(parts, int(parts[0].ndim > 1))


@implements(np.vstack)
def vstack(tup: Sequence[Operand]) -> Tracer:
    return concatenate([lift(x).map(lambda part: part.with_rank(2)) for x in tup])


@implements(np.append)
def append(arr: Operand, values: Operand, axis: int | None = None) -> Tracer:
    return concatenate([arr, values], axis)


def _along(x: Tracer, axis: int, start: Dim | None, stop: Dim | None) -> Any:
    return x[(*[slice(None)] * x.parts[0].axis(axis), slice(start, stop))]


@implements(np.array_split)
def array_split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    cuts = dims_of(indices_or_sections)
    if not isinstance(indices_or_sections, list | tuple) and not np.ndim(indices_or_sections):
        length, (count,) = ary.dims[axis], integers(indices_or_sections)
        if count < 1:
            raise scope.refuse(f"cannot split into {count} parts")
        cuts = tuple(length // count * i + scope.smaller(length % count, i) for i in range(1, count))
    return [_along(ary, axis, start, stop) for start, stop in itertools.pairwise([None, *cuts, None])]


@implements(np.split)
def split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    if not isinstance(indices_or_sections, int | np.integer) or indices_or_sections < 1:
        return array_split(ary, indices_or_sections, axis)
    length, count = ary.dims[axis], int(indices_or_sections)
    scope.require_equal(length // count * count, length, f"an axis of {length} does not split into {count} equal parts")
    return [_along(ary, axis, length // count * i, length // count * (i + 1)) for i in range(count)]


@implements(np.pad)
def pad(array: Tracer, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None) -> Tracer:
    if mode not in _PAD_MODES or (mode != "constant" and constant_values is not None):
        raise untraceable(f"this padding in the mode {mode!r}", f"Use one of {', '.join(_PAD_MODES)}.")
    x = Tracer(*array.parts)
    values = _pairs(0 if constant_values is None else constant_values, x.ndim)
    for axis, (widths, fills) in enumerate(zip(_pairs(pad_width, x.ndim), values, strict=True)):
        before, after = map(dim_of, widths)
        for width in (before, after):
            scope.require(width, at_least=0, reason="padding cannot be negative")
        ends = zip(x.parts, *(cast(fill, x.dtype).parts for fill in fills), strict=True)
        x = Tracer(*(_padded(part, axis, before, after, mode, first, last) for part, first, last in ends))
    return x


def _pairs(value: Any, rank: int) -> list[Any]:
    """What each end of each axis gets. The items are boxed, since NumPy would take a tracer apart."""
    items: list[Any] = []

    def numbered(item: Any) -> Any:
        if isinstance(item, list | tuple) or np.ndim(item):
            return list(map(numbered, item))
        items.append(item)
        return len(items) - 1

    return [(items[i], items[j]) for i, j in np.broadcast_to(numbered(value), (rank, 2))]


def _padded(x: Wire, axis: int, before: Dim, after: Dim, mode: Any, first: Wire, last: Wire) -> Wire:
    length = x.shape[axis]
    if mode == "symmetric":
        if isinstance(length, int) and isinstance(before, int) and isinstance(after, int):
            return x.take(constant(np.pad(np.arange(length), (before, after), mode)), axis)
        scope.require(length, at_least=scope.larger(before, after), reason="the axis is too short to mirror")
        return f.concatenate([x.narrow(axis, before - 1, before, -1), x, x.narrow(axis, length - 1, after, -1)], axis)
    if first.value is None or last.value is None:
        ends = [end.broadcast_to(with_dim(x.shape, axis, n)) for end, n in ((first, before), (last, after))]
        return f.concatenate([ends[0], x, ends[1]], axis)
    if first.producer.op == last.producer.op:
        return f.pad(x, axis, before, after, mode, first.value.item())
    return f.pad(f.pad(x, axis, before, 0, mode, first.value.item()), axis, 0, after, mode, last.value.item())


def _repeated(x: Wire, axis: int, times: Dim, *, each: bool) -> Wire:
    spread = x.unsqueeze(axis + each)
    spread = spread.broadcast_to(with_dim(spread.shape, axis + each, times))
    return spread.reshape(with_dim(x.shape, axis, x.shape[axis] * times))


@implements(np.repeat)
def repeat(a: Tracer, repeats: Any, axis: int | None = None) -> Tracer:
    a, axis = (a.map(_flat), 0) if axis is None else (a, a.parts[0].axis(int(axis)))
    times = dims_of(repeats)
    if len(times) == 1:
        return a.map(lambda x: _repeated(x, axis, times[0], each=True))
    scope.require_equal(a.dims[axis], len(times), "there must be a number of repeats for each element")
    return a.map(lambda x: x.take(constant(np.repeat(np.arange(len(times)), integers(times))), axis))


@implements(np.tile)
def tile(A: Operand, reps: Any) -> Tracer:
    times = dims_of(reps)
    x = lift(A).map(lambda part: part.with_rank(len(times)))
    for axis, count in enumerate(times, x.ndim - len(times)):
        x = Tracer(*(_repeated(part, axis, count, each=False) for part in x.parts))
    return x


@implements(np.roll)
def roll(a: Tracer, shift: Any, axis: Any = None) -> Tracer:
    if axis is None:
        return roll(a.map(_flat), shift, 0).map(lambda x: x.reshape(a.dims))
    x = Tracer(*a.parts)
    for by, along in np.broadcast(np.array(dims_of(shift), object), integers(axis)):
        cut = -by % dims.maximum(x.dims[along], 1)
        x = concatenate([_along(x, int(along), cut, None), _along(x, int(along), None, cut)], along)
    return x


@implements(np.diff)
def diff(a: Operand, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None) -> Tracer:
    x = lift(a)
    if n < 0:
        raise scope.refuse(f"there is no difference of order {n}")
    if n:
        edge = with_dim(x.dims, x.parts[0].axis(axis), 1)
        parts = [lift(part) for part in (prepend, x, append) if part is not None]
        x = concatenate([p if p.ndim else p.map(lambda wire: wire.broadcast_to(edge)) for p in parts], axis)
    for _ in range(n):
        x = (np.not_equal if x.dtype == BOOL else np.subtract)(_along(x, axis, 1, None), _along(x, axis, None, -1))
    return x
