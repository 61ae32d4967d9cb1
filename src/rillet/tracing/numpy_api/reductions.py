"""Sums, extremes and statistics along axes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from rillet.graph import BOOL, F64, Dim, DType, dims, scope
from rillet.ops import Wire, bodies
from rillet.ops.layers.indexing import arg_extreme
from rillet.ops.layers.pointwise import widened
from rillet.ops.reductions import COMBINERS, Combiner, identity_of, working_dtype
from rillet.tracing.conversions import cast
from rillet.tracing.locations import untraceable
from rillet.tracing.numpy_api import formulas
from rillet.tracing.numpy_api.table import axes_of, implements
from rillet.tracing.tracer import Tracer, size_of


def _accumulator(a: Tracer, dtype: Any) -> DType:
    """Small integers are summed as large ones."""
    chosen: DType = np.zeros(1, a.dtype).sum().dtype if dtype is None else np.dtype(dtype)
    return chosen


def _count(a: Tracer, axis: Any) -> Dim:
    return dims.product(a.dims[i] for i in a.parts[0].axes(axes_of(axis)))


def _as_float(a: Tracer) -> Tracer:
    return cast(a, F64) if a.dtype.kind in "biu" else a


@implements(np.sum)
def total(a: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    x = cast(a, _accumulator(a, dtype))
    return x.map(lambda part: part.reduce("max" if x.dtype == BOOL else "add", axes_of(axis), keepdims))


@implements(np.prod)
def product(a: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    x = cast(a, _accumulator(a, dtype)).wire
    return Tracer(x.reduce("min" if x.dtype == BOOL else "mul", axes_of(axis), keepdims))


def _extreme(combiner: Combiner, a: Tracer, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Any:
    result = Tracer(a.wire.reduce(combiner, axes_of(axis), keepdims))
    if initial is not None:
        return (np.maximum if combiner == "max" else np.minimum)(result, cast(initial, a.dtype))
    for i in a.wire.axes(axes_of(axis)):
        scope.require(a.dims[i], at_least=1, reason="an empty axis has no largest or smallest element")
    return result


largest = implements(np.max, np.amax)(partial(_extreme, "max"))
smallest = implements(np.min, np.amin)(partial(_extreme, "min"))


@implements(np.ptp)
def peak_to_peak(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Any:
    return largest(a, axis, keepdims=keepdims) - smallest(a, axis, keepdims=keepdims)


@implements(np.any)
def any_true(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return total(a, axis, BOOL, keepdims=keepdims)


@implements(np.all)
def all_true(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return product(a, axis, BOOL, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return total(cast(a, BOOL), axis, keepdims=keepdims)


@implements(np.mean)
def mean(a: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    x = _as_float(a) if dtype is None else cast(a, np.dtype(dtype))
    summed: Any = total(x, axis, working_dtype(x.dtype), keepdims=keepdims)
    return cast(summed / size_of(_count(a, axis)), x.dtype)


@implements(np.var)
def variance(a: Any, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Tracer:
    squares = sum(Tracer(part * part) for part in (a - mean(a, axis, dtype, keepdims=True)).parts)
    assert isinstance(squares, Tracer)
    summed: Any = total(squares, axis, dtype, keepdims=keepdims)
    return cast(summed / size_of(scope.larger(_count(a, axis) - ddof, 0)), summed.dtype)


@implements(np.std)
def deviation(a: Tracer, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return np.sqrt(variance(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@implements(np.linalg.norm)
def norm(x: Tracer, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    size: Any = np.abs(_as_float(x))
    axes = size.wire.axes(axes_of(axis))
    if (ord is None and (axis is None or len(axes) <= 2)) or (ord, len(axes)) in (("fro", 2), (2, 1)):
        return np.sqrt(np.sum(size * size, axes, keepdims=keepdims))
    if len(axes) != 1:
        raise untraceable("this norm of a matrix", "Write it with np.sum and np.max.")
    if math.isinf(ord):
        return (largest if ord > 0 else smallest)(size, axes, keepdims=keepdims)
    if ord == 0:
        return total(size != 0, axes, size.dtype, keepdims=keepdims)
    return np.sum(size ** float(ord), axes, keepdims=keepdims) ** (1 / float(ord))


def _position(combiner: Combiner, a: Tracer, axis: int | None = None, *, keepdims: bool = False) -> Tracer:
    if axis is None:
        return Tracer(arg_extreme(a.wire.reshape([a.wire.size]), combiner, 0).reshape((1,) * a.ndim * keepdims))
    found = arg_extreme(a.wire, combiner, int(axis))
    return Tracer(found if keepdims else found.squeeze(int(axis)))


implements(np.argmax)(partial(_position, "max"))
implements(np.argmin)(partial(_position, "min"))


def running(x: Wire, axis: int | None, combiner: Combiner) -> Wire:
    x, axis = (x.reshape([x.size]), 0) if axis is None or not x.rank else (x, int(axis))
    wide, combine = widened(x), formulas.REAL[COMBINERS[combiner].__name__]
    return bodies.running(wide, combine, identity_of(combiner, wide.dtype), axis).astype(x.dtype)


@implements(np.cumsum)
def cumsum(a: Tracer, axis: int | None = None, dtype: Any = None) -> Tracer:
    return cast(a, _accumulator(a, dtype)).map(lambda part: running(part, axis, "add"))


@implements(np.cumprod)
def cumprod(a: Tracer, axis: int | None = None, dtype: Any = None) -> Tracer:
    return Tracer(running(cast(a, _accumulator(a, dtype)).wire, axis, "mul"))


@implements(np.trace)
def diagonal_sum(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tracer:
    return total(a.diagonal(offset, axis1, axis2), -1, dtype)
