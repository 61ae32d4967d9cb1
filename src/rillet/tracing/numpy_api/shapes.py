"""The functions that give views."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rillet.graph import dims, scope
from rillet.ops import Wire, broadcast_shape
from rillet.tracing.conversions import lift
from rillet.tracing.locations import untraceable
from rillet.tracing.numpy_api.table import axes_of, implements, integers
from rillet.tracing.tracer import Operand, Tracer, dims_of, size_of


def _view(a: Tracer, function: Callable[[Wire], Wire]) -> Tracer:
    return a.map(function).viewing(a)


implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else size_of(a.dims[axis]))
implements(np.copy)(lambda a: Tracer(*a.parts))


@implements(np.reshape)
def reshape(a: Tracer, shape: Any, order: str = "C") -> Tracer:
    if order != "C":
        raise untraceable(f"order={order!r}", "Transpose, and reshape in the usual order.")
    return _view(a, lambda x: x.reshape(dims_of(shape)))


@implements(np.ravel)
def ravel(a: Tracer, order: str = "C") -> Tracer:
    return reshape(a, [dims.product(a.dims)], order)


@implements(np.transpose)
def transpose(a: Tracer, axes: Any = None) -> Tracer:
    return _view(a, lambda x: x.transpose(range(x.rank)[::-1] if axes is None else integers(axes)))


@implements(np.swapaxes)
def swapaxes(a: Tracer, axis1: int, axis2: int) -> Tracer:
    i, j = map(a.parts[0].axis, integers([axis1, axis2]))
    return transpose(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.ndim)])


implements(np.matrix_transpose)(lambda x: swapaxes(x, -1, -2))


@implements(np.moveaxis)
def moveaxis(a: Tracer, source: Any, destination: Any) -> Tracer:
    sources, destinations = ([a.parts[0].axis(axis) for axis in integers(axes)] for axes in (source, destination))
    moved, others = dict(zip(destinations, sources, strict=True)), (i for i in range(a.ndim) if i not in sources)
    return transpose(a, [moved[axis] if axis in moved else next(others, -1) for axis in range(a.ndim)])


@implements(np.squeeze)
def squeeze(a: Tracer, axis: Any = None) -> Tracer:
    if axis is None and dims.symbols_of(*a.dims):
        raise untraceable(f"a squeeze of {list(a.dims)}, whose rank would depend on its sizes", "Give axis=.")
    return _view(
        a, lambda x: x.squeeze([i for i in range(x.rank) if x.shape[i] == 1] if axis is None else integers(axis))
    )


@implements(np.expand_dims)
def expand_dims(a: Tracer, axis: Any) -> Tracer:
    return _view(a, lambda x: x.unsqueeze(integers(axis)))


def _with_rank(rank: int, a: Tracer) -> Tracer:
    return _view(a, lambda x: x.with_rank(rank))


implements(np.atleast_1d)(partial(_with_rank, 1))
implements(np.atleast_2d)(partial(_with_rank, 2))


@implements(np.broadcast_to)
def broadcast_to(array: Tracer, shape: Any) -> Tracer:
    return _view(array, lambda x: x.broadcast_to(dims_of(shape)))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Operand) -> tuple[Tracer, ...]:
    arrays = list(map(lift, args))
    rank = max(x.ndim for x in arrays)
    shape = broadcast_shape([(1,) * (rank - x.ndim) + x.dims for x in arrays])
    return tuple(broadcast_to(x, shape) for x in arrays)


@implements(np.flip)
def flip(m: Tracer, axis: Any = None) -> Any:
    flipped = m.parts[0].axes(axes_of(axis))
    return m[tuple(slice(None, None, -1 if i in flipped else 1) for i in range(m.ndim))]


@implements(sliding_window_view)
def windows(x: Tracer, window_shape: Any, axis: Any = None) -> Tracer:
    axes = list(range(x.ndim)) if axis is None else [x.parts[0].axis(i) for i in integers(axis)]

    def slide(part: Wire, along: tuple[int, Any]) -> Wire:
        scope.require(part.shape[along[0]], at_least=along[1], reason="the window is longer than the axis")
        return part.windows(*along)

    return _view(x, lambda part: reduce(slide, zip(axes, dims_of(window_shape), strict=True), part))
