"""Sorting and selecting along any axis, in any dtype. Equal elements keep their order, and NaN is the largest."""

from __future__ import annotations

import numpy as np

from rillet.graph import I32, I64, U64, Dim, is_float
from rillet.ops import Argsort, Wire, emit
from rillet.ops.layers.pointwise import widened


def top_positions(x: Wire, count: Dim, axis: int, *, largest: bool = True) -> Wire:
    """Where along `axis` the `count` largest or smallest elements are, the most extreme first."""
    return emit(Argsort(count, largest), _keys(x.moveaxis(axis, -1))).moveaxis(-1, axis)


def argsort(x: Wire, axis: int) -> Wire:
    return top_positions(x, x.shape[axis], axis, largest=False)


def _keys(x: Wire) -> Wire:
    """In the same order as `x`, and of a dtype that `Argsort` takes."""
    if is_float(x.dtype):
        return widened(x)
    if x.dtype == U64:
        return x.astype(I64) ^ np.iinfo(I64).min
    return x.astype(I32 if x.dtype == I32 or x.dtype.itemsize < I32.itemsize else I64)
