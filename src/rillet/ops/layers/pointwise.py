"""Pointwise functions made of the primitives. Each stays accurate near zero and finite in its tails."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from rillet.graph import BOOL, F64, Cost, DType, is_float
from rillet.ops import cos, exp, full, log, maximum, minimum, sin, tanh, where, working_dtype
from rillet.ops.elementwise import Elementwise, MiniOp
from rillet.ops.wire import Operand, Wire, emit


def widened(x: Wire) -> Wire:
    """Narrow floats as float32, so that a formula of several steps rounds only once."""
    return x.astype(working_dtype(x.dtype))


def clip(x: Wire, low: Operand, high: Operand) -> Wire:
    return minimum(maximum(x, low), high)


def is_nan(x: Wire) -> Wire:
    return ~x.equal(x) if is_float(x.dtype) else full(x.shape, False, BOOL)


def is_negative(x: Wire) -> Wire:
    """Minus zero is, too."""
    return (x < 0) | (1 / x < 0)


def with_sign_of(magnitude: Wire, x: Wire) -> Wire:
    return where(x < 0, -magnitude, magnitude)


def negative_expm1(x: Wire) -> Wire:
    """exp(x) - 1, for x up to about 1."""
    half = tanh(x * 0.5)
    return (half + half) / (1 - half)


def expm1(x: Wire) -> Wire:
    return where(x < 0.5, negative_expm1(x), exp(x) - 1)


def log1p(x: Wire) -> Wire:
    """Near zero, where 1 + x would lose digits, this sums the series of 2 atanh(x / (2 + x))."""
    ratio = x / (x + 2)
    square, terms = ratio * ratio, 10 if x.dtype == F64 else 4
    series = square * (2 / (2 * terms - 1))
    for power in range(2 * terms - 3, 1, -2):
        series = (series + 2 / power) * square
    return where(abs(x) < 0.25, (series + 2) * ratio, log(x + 1))


def softplus(x: Wire) -> Wire:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def arctan(x: Wire) -> Wire:
    """A rational guess, refined by steps that each cube its error."""
    size = with_sign_of(x, x)  # unlike abs, it has a slope at 0
    steep = size > 1
    slope = where(steep, 1 / size, size)
    angle = slope / (slope * slope * 0.28 + 1)
    for _ in range(2 if x.dtype == F64 else 1):
        sine, cosine = sin(angle), cos(angle)
        angle = angle + (slope * cosine - sine) / (cosine + slope * sine)
    return with_sign_of(where(steep, math.pi / 2 - angle, angle), x)


@cache
def _bitcast(source: str, target: str) -> MiniOp:
    """Kernels hold narrow floats widened, so the name has to tell both types."""
    return MiniOp(f"bitcast.{source}.{target}", lambda x, dtype: x.view(dtype), Cost(), signature="cast")


def reinterpreted(x: Wire, dtype: DType) -> Wire:
    """`dtype` must be as wide as that of `x`. Any bit makes a bool true."""
    if x.dtype == dtype or not (is_float(x.dtype) or is_float(dtype)):
        return x.astype(dtype)
    if BOOL in (x.dtype, dtype):
        return reinterpreted(reinterpreted(x, np.dtype(np.uint8)), dtype)
    return emit(Elementwise(_bitcast(x.dtype.name, dtype.name), dtype), x)
