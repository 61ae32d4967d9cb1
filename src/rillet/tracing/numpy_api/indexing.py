"""Reading and writing by index."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from rillet.graph import BOOL, I64, Dim, Expr, Shape, scope
from rillet.ops import Wire, broadcast_shape, from_sizes
from rillet.ops import functions as f
from rillet.ops.layers import indexing
from rillet.tracing.conversions import across, cast, lift
from rillet.tracing.locations import untraceable
from rillet.tracing.numpy_api.table import implements
from rillet.tracing.tracer import Operand, Size, Tracer, dim_of

_Item: TypeAlias = Dim | slice | Wire | EllipsisType | None


def _item(index: Any) -> _Item:
    if index is None or index is ...:
        return index
    if isinstance(index, slice):
        start, stop = (None if bound is None else dim_of(bound) for bound in (index.start, index.stop))
        return slice(start, stop, 1 if index.step is None else operator.index(index.step))
    if isinstance(index, int | np.integer | Size) and not isinstance(index, bool):
        return dim_of(index)
    wire = lift(np.zeros(0, I64) if isinstance(index, list | tuple) and not index else index).wire
    if wire.dtype.kind not in "iub":
        raise scope.refuse(f"an index must be of integers or bools, not {wire.dtype}")
    if wire.dtype == BOOL and not wire.rank:
        raise untraceable("a single bool as an index", "Use None for a new axis, or np.where.")
    return wire


def _width(item: _Item) -> int:
    """How many axes it indexes."""
    return 0 if item is None or item is ... else item.rank if isinstance(item, Wire) and item.dtype == BOOL else 1


def _parsed(key: Any, rank: int) -> list[_Item]:
    """With an item for every axis. An ellipsis stays, as one that covers no axis, since it parts index arrays."""
    items = [_item(index) for index in (key if isinstance(key, tuple) else (key,))]
    ellipses, spare = [i for i, item in enumerate(items) if item is ...], rank - sum(map(_width, items))
    if spare < 0 or ellipses[1:]:
        raise scope.refuse(
            "an index may have only one ellipsis" if ellipses[1:] else f"too many indices for rank {rank}"
        )
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None, None, 1)] * spare, *items[at:]]


def _is_basic(items: Sequence[_Item]) -> bool:
    return not any(isinstance(item, Wire) for item in items)


def _selected(x: Wire, items: Sequence[_Item]) -> Wire:
    if _is_basic(items):
        return x[tuple(item for item in items if not isinstance(item, Wire))]
    arrays: dict[int, Wire] = {}
    axis, places = 0, []
    for place, item in enumerate(items):
        if item is None or isinstance(item, slice):
            x, axis = x[(*[slice(None)] * axis, item)], axis + 1
        elif item is not ...:
            places.append(place)
            for array in _coordinates(item, x.shape[axis:]):
                arrays[axis], axis = array, axis + 1
    # The indexed axes stay in their place if the arrays are neighbours, and else come first.
    first, rank = min(arrays), max(array.rank for array in arrays.values())
    if len(arrays) == 1:
        return x.take(arrays[first], first)
    shape = broadcast_shape([array.with_rank(rank).shape for array in arrays.values()])
    coordinates = f.stack([array.broadcast_to(shape) for array in arrays.values()], -1)
    y = indexing.gather_nd(x.transpose([*arrays, *(i for i in range(x.rank) if i not in arrays)]), coordinates)
    if places[-1] - places[0] >= len(places):
        return y
    return y.transpose([*range(rank, rank + first), *range(rank), *range(rank + first, y.rank)])


def _coordinates(item: Dim | Wire, shape: Shape) -> list[Wire]:
    if not isinstance(item, Wire):
        return [from_sizes(item)]
    if item.dtype != BOOL:
        return [item.astype(I64)]
    for own, dim in zip(item.shape, shape, strict=False):
        scope.require_equal(own, dim, "a mask must have the shape of the axes that it indexes")
    found = indexing.nonzero(item)
    return [found[axis] for axis in range(item.rank)]


@implements(operator.getitem)
def get_item(x: Tracer, key: Any) -> Tracer:
    items = _parsed(key, x.ndim)
    y = x.map(lambda part: _selected(part, items))
    is_view = _is_basic(items) and (y.ndim or any(item is ... for item in items))
    return y.viewing(x, key if isinstance(key, tuple) else (key,)) if is_view else y


@implements(operator.setitem)
def set_item(x: Tracer, key: Any, value: Operand) -> None:
    items = _parsed(key, x.ndim)
    x.overwrite(across(lambda old, new: _replaced(old, items, new), Tracer(*x.parts), cast(value, x.dtype)))


def _replaced(x: Wire, items: Sequence[_Item], value: Wire) -> Wire:
    """Slices and masks are joins and choices, which stream. The rest is a scatter."""
    mask, *rest = items or [None]
    if isinstance(mask, Wire) and mask.dtype == BOOL and value.size == 1 and all(map(_is_whole, rest)):
        mask = mask.reshape(x.shape[: mask.rank]) if mask.shape == x.shape[: mask.rank] else None
        if mask is not None:
            return f.where(mask.unsqueeze(range(mask.rank, x.rank)), value.reshape(()), x)
    if _is_basic(items) and all(item.step == 1 for item in items if isinstance(item, slice)):
        return _spliced(x, [item for item in items if _width(item)], _fitted(value, _selected(x, items).shape), 0)
    positions = _selected(f.arange(x.size).reshape(x.shape), items)
    flat, count = x.reshape([x.size]), [positions.size]
    updates = _fitted(value, positions.shape).reshape(count)
    return f.put_along_axis(flat, positions.reshape(count), updates, 0).reshape(x.shape)


def _is_whole(item: _Item) -> bool:
    return item is ... or (isinstance(item, slice) and item == slice(None, None, 1))


def _fitted(value: Wire, shape: Shape) -> Wire:
    return value.squeeze(range(value.rank - len(shape))).broadcast_to(shape)


def _spliced(x: Wire, items: Sequence[Any], value: Wire, axis: int) -> Wire:
    if axis == x.rank:
        return value.reshape(x.shape)
    item, length = items[axis], x.shape[axis]
    if isinstance(item, int | Expr):
        start = item if scope.proves(item, at_least=0) else item + length * scope.smaller(scope.larger(-item, 0), 1)
        item = slice(start, start + 1)
    start = length - x.slice(axis, item.start).shape[axis]
    count = x.slice(axis, item.start, item.stop).shape[axis]
    middle = _spliced(x.narrow(axis, start, count), items, value, axis + 1)
    pieces = x.narrow(axis, 0, start), middle, x.narrow(axis, start + count, length - start - count)
    return f.concatenate([piece for piece in pieces if piece is middle or piece.shape[axis] != 0], axis)


def _integer_array(indices: Operand) -> Wire:
    wire = lift(indices).wire
    if wire.dtype.kind not in "iu":
        raise scope.refuse(f"indices must be integers, not {wire.dtype}")
    return wire.astype(I64)


@implements(np.take)
def take(a: Operand, indices: Operand, axis: int | None = None) -> Tracer:
    at = _integer_array(indices)
    return lift(a).map(lambda x: x.reshape([x.size]).take(at, 0) if axis is None else x.take(at, int(axis)))


@implements(np.take_along_axis)
def take_along_axis(arr: Operand, indices: Operand, axis: int | None = -1) -> Tracer:
    at = _integer_array(indices)
    return lift(arr).map(lambda x: (x.reshape([x.size]) if axis is None else x).take_along_axis(at, int(axis or 0)))


@implements(np.nonzero)
def nonzero(a: Tracer) -> tuple[Tracer, ...]:
    return tuple(map(Tracer, _coordinates(cast(a, BOOL).wire, a.dims)))


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    x: Any = np.moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    positions = Tracer(f.arange(scope.smaller(*x.dims[-2:])))
    return x[..., positions, positions].viewing(a)
