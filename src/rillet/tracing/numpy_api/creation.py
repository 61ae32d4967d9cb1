"""New arrays: those like another, and those whose maker is given `like=`."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillet.graph import Dim, dims, scope
from rillet.ops import Wire
from rillet.ops import functions as f
from rillet.tracing.conversions import cast, lift
from rillet.tracing.locations import untraceable
from rillet.tracing.numpy_api.table import implements
from rillet.tracing.tracer import Operand, Size, Tracer, dim_of, dims_of


@implements(np.full)
def full(shape: Any, fill_value: Operand, dtype: Any = None, order: str = "C") -> Tracer:
    """NumPy passes `order` itself. It decides only the layout in memory, which nothing traced can see."""
    value = lift(fill_value) if dtype is None else cast(fill_value, np.dtype(dtype))
    return value.map(lambda part: part.broadcast_to(dims_of(shape)))


implements(np.zeros, np.empty)(lambda shape, dtype=None, order="C": full(shape, 0, np.dtype(dtype)))
implements(np.ones)(lambda shape, dtype=None, order="C": full(shape, 1, np.dtype(dtype)))


@implements(np.full_like)
def full_like(a: Tracer, fill_value: Operand, dtype: Any = None, *, shape: Any = None) -> Tracer:
    return full(a.dims if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


implements(np.zeros_like, np.empty_like)(lambda a, dtype=None, *, shape=None: full_like(a, 0, dtype, shape=shape))
implements(np.ones_like)(lambda a, dtype=None, *, shape=None: full_like(a, 1, dtype, shape=shape))


@implements(np.array)
def array(object: Operand, dtype: Any = None) -> Tracer:
    return cast(object, lift(object).dtype if dtype is None else np.dtype(dtype))


@implements(np.asarray)
def asarray(a: Operand, dtype: Any = None) -> Tracer:
    return a if isinstance(a, Tracer) and not a.is_weak and (dtype is None or a.dtype == dtype) else array(a, dtype)


@implements(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tracer:
    start, stop = (0, start) if stop is None else (start, stop)
    if not any(isinstance(bound, Tracer) for bound in (start, stop, step)):
        return lift(np.arange(start, stop, step, dtype=dtype))
    if not all(isinstance(x, int | np.integer | Size) for x in (start, stop)) or not isinstance(step, int) or not step:
        raise untraceable("this range", "Give whole numbers or sizes, and a fixed step, and scale the result.")
    first, distance = dim_of(start), (dim_of(stop) - dim_of(start)) * (1 if step > 0 else -1)
    return array(Tracer(f.arange(dims.ceil_divide(scope.larger(distance, 0), abs(step))) * step + first), dtype)


def _lags(rows: Dim, columns: Dim) -> Wire:
    """How far each element of a matrix is above the diagonal."""
    return f.arange(columns) - f.arange(rows)[:, None]


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: str = "C") -> Tracer:
    return array(Tracer(_lags(dim_of(N), dim_of(N if M is None else M)).equal(dim_of(k))), dtype)


@implements(np.tril)
def lower_triangle(m: Tracer, k: Any = 0) -> Tracer:
    return m.map(lambda x: f.where(_lags(*(x.shape * 2)[-2:]) <= dim_of(k), x, 0))


@implements(np.triu)
def upper_triangle(m: Tracer, k: Any = 0) -> Tracer:
    return m.map(lambda x: f.where(_lags(*(x.shape * 2)[-2:]) >= dim_of(k), x, 0))
