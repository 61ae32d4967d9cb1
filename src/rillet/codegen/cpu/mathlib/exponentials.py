"""exp, and the S-shaped functions: sigmoid, tanh and erf."""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import Context
from fractions import Fraction

from rillet.codegen.cpu.mathlib import coefficients, floats
from rillet.codegen.llvm.builder import Value
from rillet.graph import F32, F64

_LN2 = Fraction(Context(prec=50).ln(2))
LN2_TERMS = {F32: floats.split_constant(_LN2, (16, 24)), F64: floats.split_constant(_LN2, (42, 53))}
"""The first term is short enough for its product with any exponent to be exact."""


def exp(x: Value, correction: Value | None = None) -> Value:
    """Of `x + correction`, where the correction is what did not fit in `x`."""
    # The scale is halved and the polynomial doubled, since the largest results need 2^(bias + 1) times less than 1.
    bias = floats.exponent_bias(x.dtype)
    lift = 0 if x.k.target.flushes_denormals else floats.fraction_bits(x.dtype) + 4
    x = floats.clamp(x, (1 - bias - lift) * math.log(2), (bias + 2) * math.log(2))
    scale, rest = _reduce(x, LN2_TERMS[x.dtype], scale_by=-1)
    rest = rest if correction is None else rest + correction
    result = floats.polynomial(rest, [2 * c for c in coefficients.EXP[x.dtype]])
    if not lift:
        return result * scale
    # A denormal result has no scale of its own, so it is made 2^lift times as large and then scaled down.
    lifted = (floats.bits_of(scale) + (lift << floats.fraction_bits(x.dtype))).bits_as(x.dtype)
    return result * x.k.select(x < 0, lifted, scale) * x.k.select(x < 0, x.k.value(2.0**-lift, x.dtype), 1)


def sigmoid(x: Value) -> Value:
    k, bias = x.k, floats.exponent_bias(x.dtype)
    # float32's ln 2 happens to be good to 28 bits, which a fused multiply-add keeps.
    ln2 = [math.log(2)] if x.dtype == F32 and k.target.has_fma else LN2_TERMS[x.dtype]
    scale, rest = _reduce(-floats.clamp(x, -(bias + 1) * math.log(2), bias * math.log(2)), ln2)
    # exp(rest) is (even + rest * odd) / (even - rest * odd), and that division merges with the sigmoid's own.
    odd, even = (floats.polynomial(rest * rest, part) for part in coefficients.TANH_HALF[x.dtype])
    below = k.multiply_add(-rest, odd, even)
    result = below / k.multiply_add(scale, k.multiply_add(rest, odd, even), below)
    if k.target.flushes_denormals:
        return result
    is_tiny, tail = x < (2 - bias) * math.log(2), k.variable(result)
    with k.when(floats.any_lane(is_tiny)):
        tail.set(k.select(is_tiny, exp(x), result))
    return tail.get()


def tanh(x: Value) -> Value:
    if x.dtype == F32:
        return _saturating_ratio(x, coefficients.TANH[F32], limit=81)
    # The addition formula, with tanh(n ln 2 / 2) = (2^n - 1) / (2^n + 1), cancels nothing near 0.
    scale, rest = _reduce(floats.minimum(floats.magnitude(x), 20) * 2, LN2_TERMS[F64])
    odd, even = (floats.polynomial(rest * rest, part) for part in coefficients.TANH_HALF[F64])
    small = rest * odd / even
    return floats.with_sign(
        x.k.multiply_add(scale + 1, small, scale - 1) / x.k.multiply_add(scale - 1, small, scale + 1), x
    )


def erf(x: Value) -> Value:
    if x.dtype == F32:
        return _saturating_ratio(x, coefficients.ERF[F32], limit=15)
    size = floats.minimum(floats.magnitude(x), 6)
    above, below = (floats.polynomial(size, part) for part in coefficients.ERF_TAIL[F64])
    large = floats.with_sign(1 - exp(-(size * size)) * above / below, x)
    return x.k.select(size < 1, x * floats.polynomial(size * size, coefficients.ERF_SMALL[F64]), large)


def _reduce(x: Value, ln2: Sequence[float], scale_by: int = 0) -> tuple[Value, Value]:
    """2^(n + scale_by) and r, where x = n ln 2 + r. Just past either end of the exponents lie 0 and infinity."""
    shift = floats.rounding_shift(x.dtype) + floats.exponent_bias(x.dtype) + scale_by
    shifted = x.k.multiply_add(x, 1 / math.log(2), shift)
    scale = (floats.bits_of(shifted) << floats.fraction_bits(x.dtype)).bits_as(x.dtype)
    return scale, floats.subtract_multiple(x, shifted - shift, ln2)


def _saturating_ratio(x: Value, ratio: Sequence[Sequence[float]], limit: float) -> Value:
    """x P(x^2) / Q(x^2). Where x^2 is past the limit this is a straight line, which the clamp cuts to exactly 1."""
    above, below = (floats.polynomial(floats.minimum(x * x, limit), part) for part in ratio)
    return floats.clamp(x * above / below, -1, 1)
