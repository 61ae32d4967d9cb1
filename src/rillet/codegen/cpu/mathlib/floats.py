"""Exact operations on floats, and the pieces that the approximations are made of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from rillet.codegen.llvm.builder import Number, Value, suffix_text
from rillet.graph import BOOL, F64, DType


def fraction_bits(dtype: DType) -> int:
    return int(np.finfo(dtype).nmant)


def exponent_bias(dtype: DType) -> int:
    return int(np.finfo(dtype).maxexp) - 1


def bits_of(x: Value) -> Value:
    return x.bits_as(np.dtype(f"i{x.dtype.itemsize}"))


def magnitude(x: Value) -> Value:
    return x.k.intrinsic("fabs", x)


def with_sign(x: Number, source: Value) -> Value:
    return source.k.intrinsic("copysign", x, source)


def any_lane(mask: Value) -> Value:
    if mask.lanes == 1:
        return mask
    return mask.k.pure_call(f"llvm.vector.reduce.or.{suffix_text(BOOL, mask.lanes)}", [mask], BOOL)


def maximum(a: Value, b: Number) -> Value:
    """NaN if either is."""
    return _extreme(a, b, largest=True)


def minimum(a: Value, b: Number) -> Value:
    """NaN if either is."""
    return _extreme(a, b, largest=False)


def _extreme(x: Value, other: Number, *, largest: bool) -> Value:
    k = x.k
    if k.target.architecture.has_nan_maximum:
        return k.intrinsic("maximum" if largest else "minimum", x, other)
    a, b = k.alike(x, other)
    if b.literal is not None:
        a, b = b, a
    # This is exactly x86's instruction, which gives its second operand when either is NaN.
    chosen = k.select(a > b if largest else a < b, a, b)
    return chosen if a.literal is not None and not math.isnan(a.literal) else k.select(a.is_nan(), a, chosen)


def clamp(x: Value, low: float, high: float) -> Value:
    return minimum(maximum(x, low), high)


def nearest(x: Value) -> Value:
    """Ties go to even."""
    if x.k.target.has_rounding:
        return x.k.intrinsic("roundeven", x)
    whole = 2.0 ** fraction_bits(x.dtype)
    return x.k.select(magnitude(x) < whole, with_sign(magnitude(x) + whole - whole, x), x)


def floor(x: Value) -> Value:
    if x.k.target.has_rounding:
        return x.k.intrinsic("floor", x)
    near = nearest(x)
    return x.k.select(near > x, near - 1, near)


def ceil(x: Value) -> Value:
    return x.k.intrinsic("ceil", x) if x.k.target.has_rounding else -floor(-x)


def remainder(x: Value, y: Value) -> Value:
    """C's `fmod`, by long division: every subtraction is exact, and clears at least one bit."""
    k, dtype = x.k, x.dtype
    divisor, fraction = magnitude(y), (1 << fraction_bits(dtype)) - 1
    defined = (magnitude(x) < math.inf) & (divisor >= float(np.finfo(dtype).tiny))
    rest = k.variable(k.select(defined, magnitude(x), math.nan))
    with k.repeat() as leave_if:
        left = rest.get()
        unfinished = left >= divisor
        leave_if(~any_lane(unfinished))
        aligned = (bits_of(left) & ~fraction | bits_of(divisor) & fraction).bits_as(dtype)
        rest.set(k.select(unfinished, left - k.select(aligned > left, aligned * 0.5, aligned), left))
    return with_sign(rest.get(), x)


def square_root(x: Value) -> Value:
    """Correctly rounded. Arm's run-time ABI has no helper for it, so without an instruction it is done bit by bit."""
    k = x.k
    if x.dtype != F64 or k.target.has_float64:
        return k.intrinsic("sqrt", x)
    width, bias = fraction_bits(F64), exponent_bias(F64)
    is_tiny = x < float(np.finfo(F64).tiny)
    bits = bits_of(k.select(is_tiny, x * 4.0**width, x))
    exponent = (bits >> width) - bias
    rest = k.variable((bits & (1 << width) - 1 | 1 << width) << (exponent & 1) + 1)
    root = k.variable(0, lanes=x.lanes)
    with k.loop(width + 2) as step:  # a bit more than the result has. No root lies halfway, so that bit rounds it
        bit = k.value(1 << width + 1) >> step
        trial = (root.get() << 1) + bit
        fits = rest.get() >= trial
        root.set(k.select(fits, root.get() + bit, root.get()))
        rest.set(k.select(fits, rest.get() - trial, rest.get()) << 1)
    result = (((exponent >> 1) + (bias - 1) << width) + (root.get() + 1 >> 1)).bits_as(F64)
    result = k.select(is_tiny, result * 0.5**width, result)
    return k.select((x > 0) & (x < math.inf), result, k.select(x < 0, math.nan, x))


def polynomial(t: Value, coefficients: Sequence[float]) -> Value:
    result = t.k.value(coefficients[-1], t.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = t.k.multiply_add(result, t, coefficient)
    return result


def rounding_shift(dtype: DType) -> float:
    """Adding this rounds to an integer, which is then also in the low bits of the sum."""
    return 1.5 * 2.0 ** fraction_bits(dtype)


def split_constant(constant: Fraction, widths: Sequence[int]) -> list[float]:
    """Terms of so many significant bits each, whose sum is nearest to `constant`."""
    terms = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(constant)[1] - width)
        term = round(constant / unit) * unit
        terms.append(float(term))
        constant -= term
    return terms


def subtract_multiple(x: Value, count: Value, terms: Sequence[float]) -> Value:
    """`x - count * sum(terms)`, largest term first, so that what cancels does so exactly."""
    for term in terms:
        x = x.k.multiply_add(count, -term, x)
    return x
