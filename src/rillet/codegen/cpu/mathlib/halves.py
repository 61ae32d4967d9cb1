"""float16 and bfloat16, between their 16 stored bits and float32. Narrowing rounds to nearest, ties to even."""

from __future__ import annotations

import numpy as np

from rillet.codegen.cpu.mathlib.floats import bits_of, magnitude
from rillet.codegen.llvm.builder import Value
from rillet.graph import F32, F64, I32, DType

STORED: DType = np.dtype(np.uint16)
_HALF: DType = np.dtype(np.float16)
_REBIAS = (127 - 15) << 23
_INFINITY, _NAN, _SIGN = 0x7C00, 0x7E00, 0x8000


def widen_float16(stored: Value) -> Value:
    k = stored.k
    if k.target.converts_float16:
        return stored.bits_as(_HALF).to(F32)
    bits = stored.to(I32)
    size = bits & _SIGN - 1
    normal = (size << 13) + _REBIAS
    wide = k.select(
        size < 0x400, bits_of(size.to(F32) * 2.0**-24), k.select(size < _INFINITY, normal, normal + _REBIAS)
    )
    return (wide | (bits & _SIGN) << 16).bits_as(F32)


def narrow_float16(x: Value) -> Value:
    k = x.k
    if k.target.converts_float16:
        return x.to(_HALF).bits_as(STORED)
    size = magnitude(x)
    normal = k.intrinsic("smin", drop_bits(bits_of(size) - _REBIAS, 13), _INFINITY)
    # The last place of 0.5 is float16's smallest step, so the addition does the rounding.
    subnormal = bits_of(size + 0.5) - bits_of(k.value(0.5, F32))
    narrow = k.select(x.is_nan(), _NAN, k.select(size < 2.0**-14, subnormal, normal))
    return (narrow | bits_of(x) >> 16 & _SIGN).to(STORED)


def widen_bfloat16(stored: Value) -> Value:
    return (stored.to(I32) << 16).bits_as(F32)


def narrow_bfloat16(x: Value) -> Value:
    return x.k.select(x.is_nan(), bits_of(x) >> 16 | 0x40, drop_bits(bits_of(x), 16)).to(STORED)


def round_to_odd(x: Value) -> Value:
    """Any number as a float32 such that narrowing further gives what one rounding would have."""
    if x.dtype == F32 or x.dtype.itemsize < F32.itemsize:
        return x.to(F32)
    if x.dtype.kind != "f" and x.dtype.itemsize == F64.itemsize:
        x = x.k.select(magnitude(x.to(F64)) < 2.0**53, x, _sticky(x, 64 - 53))
    return _sticky(bits_of(x.to(F64)), 53 - 24).bits_as(F64).to(F32)


def _sticky(bits: Value, count: int) -> Value:
    """Clears the lowest bits, and sets the next one if any of them was set."""
    lost = (1 << count) - 1
    return (bits | (bits & lost) + lost) & ~lost


def drop_bits(bits: Value, count: int) -> Value:
    return bits + (bits >> count & 1) + ((1 << count - 1) - 1) >> count
