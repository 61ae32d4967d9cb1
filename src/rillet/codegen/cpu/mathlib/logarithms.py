"""log and pow."""

from __future__ import annotations

import math

from rillet.codegen.cpu.mathlib import coefficients
from rillet.codegen.cpu.mathlib.exponentials import LN2_TERMS, exp
from rillet.codegen.cpu.mathlib.floats import bits_of, fraction_bits, magnitude, nearest, polynomial
from rillet.codegen.llvm.builder import Value
from rillet.graph import F32, F64, I32


def log(x: Value) -> Value:
    k, (exponent, mantissa) = x.k, _decompose(x)
    # log(1 + f) is 2 atanh(s). Writing 2s as f - sf leaves the division's rounding in a small term.
    f = mantissa - 1
    s = f / (mantissa + 1)
    series = k.multiply_add(s * s, polynomial(s * s, coefficients.LOG[x.dtype]), -f)
    high, low = LN2_TERMS[x.dtype]
    return _with_edges(x, k.multiply_add(exponent, high, k.multiply_add(s, series, exponent * low) + f))


def power(base: Value, exponent: Value) -> Value:
    k, size = base.k, magnitude(base)
    # exp multiplies the logarithm's error by as much as its argument, so the logarithm needs spare bits.
    result = exp(exponent.to(F64) * log(size.to(F64))).to(F32) if base.dtype == F32 else _wide_power(size, exponent)
    result = k.select(size.equal(1) | exponent.equal(0), 1, result)
    whole = nearest(exponent).equal(exponent)
    odd = whole & ~nearest(exponent * 0.5).equal(exponent * 0.5)
    result = k.select(odd & (bits_of(base) < 0), -result, result)
    return k.select((base < 0) & (base > -math.inf) & ~whole, math.nan, result)


def _decompose(x: Value) -> tuple[Value, Value]:
    """e and m, where x = 2^e m and m is within a factor of sqrt(2) of 1."""
    if x.k.target.flushes_denormals:
        return _decompose_normal(x)
    is_small = x < 2.0**-64
    exponent, mantissa = _decompose_normal(x.k.select(is_small, x * 2.0**64, x))
    return x.k.select(is_small, exponent - 64, exponent), mantissa


def _decompose_normal(x: Value) -> tuple[Value, Value]:
    width = fraction_bits(x.dtype)
    exponent = (bits_of(x) - bits_of(x.k.value(math.sqrt(0.5), x.dtype))) >> width
    return exponent.to(I32).to(x.dtype), (bits_of(x) - (exponent << width)).bits_as(x.dtype)


def _with_edges(x: Value, logarithm: Value) -> Value:
    k = x.k
    return k.select(
        x > 0, k.select(x < math.inf, logarithm, x), k.select(x.equal(0), k.value(-math.inf, x.dtype), math.nan)
    )


def _wide_power(x: Value, y: Value) -> Value:
    high, low = _wide_log(x)
    product, error = _exact_product(y, _with_edges(x, high))
    return exp(product, x.k.select(magnitude(product) < 1000, x.k.multiply_add(y, low, error), 0))


def _wide_log(x: Value) -> tuple[Value, Value]:
    """A float64 logarithm as the sum of two floats."""
    exponent, mantissa = _decompose(x)
    f, divisor = mantissa - 1, mantissa + 1
    s = f / divisor
    product, error = _exact_product(s, divisor)
    s_low = (f - product - error - s * (mantissa - (divisor - 1))) / divisor
    square = s * s
    series = s * square * polynomial(square, coefficients.LOG[F64]) + 2 * s_low * (1 + square)
    ln2_high, ln2_low = LN2_TERMS[F64]
    high, low = _exact_sum(exponent * ln2_high, 2 * s)
    return _exact_sum(high, low + exponent * ln2_low + series)


def _exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    total = larger + smaller
    return total, smaller - (total - larger)


def _exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded float64 product, and what the rounding lost."""
    product = a * b
    if a.k.target.has_fma:
        return product, a.k.intrinsic("fma", a, b, -product)
    a_high, b_high = ((bits_of(x) & -(1 << 27)).bits_as(F64) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
