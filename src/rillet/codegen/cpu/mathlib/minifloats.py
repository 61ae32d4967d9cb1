"""Floats of at most 8 bits, between their stored byte and float32. Narrowing rounds to nearest, ties to even."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from rillet.codegen.cpu.mathlib.floats import bits_of, magnitude
from rillet.codegen.cpu.mathlib.halves import drop_bits
from rillet.codegen.llvm.builder import Value
from rillet.graph import F32, I32, DType

STORED: DType = np.dtype(np.uint8)
_FRACTION, _BIAS, _INFINITY, _NAN = 23, 127, 0x7F800000, 0x7FC00000  # of float32


@dataclass(frozen=True)
class Minifloat:
    """Codes are those of positive numbers. A format whose NaN is its sign bit alone has no negative zero."""

    width: int
    fraction: int
    bias: int
    largest: int
    nan: int | None = None
    infinity: int | None = None

    @property
    def _sign(self) -> int:
        return 1 << self.width - 1

    @property
    def _step(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction)

    def widen(self, stored: Value) -> Value:
        k, code = stored.k, stored.to(I32)
        size = code & self._sign - 1
        normal = (size << _FRACTION - self.fraction) + (_BIAS - self.bias << _FRACTION)
        wide = k.select(size < 1 << self.fraction, bits_of(size.to(F32) * self._step), normal)
        if self.nan is not None:
            wide = k.select(code.equal(self.nan) if self.nan == self._sign else size > self.largest, _NAN, wide)
        if self.infinity is not None:
            wide = k.select(size.equal(self.infinity), _INFINITY, wide)
        return (wide | (code & self._sign) << 32 - self.width).bits_as(F32)

    def narrow(self, x: Value) -> Value:
        """What is too large becomes infinity, else NaN, else the largest number."""
        k, size, sign = x.k, magnitude(x), bits_of(x) >> 32 - self.width & self._sign
        normal = drop_bits(bits_of(size) - (_BIAS - self.bias << _FRACTION), _FRACTION - self.fraction)
        # The last place of this number is the format's smallest step, so the addition does the rounding.
        shift = k.value(self._step * 2.0**_FRACTION, F32)
        code = k.select(size < 2.0 ** (1 - self.bias), bits_of(size + shift) - bits_of(shift), normal)
        code = k.select(code > self.largest, self.infinity or self.nan or self.largest, code)
        signed = k.select(code.equal(0), 0, code | sign) if self.nan == self._sign else code | sign
        return k.select(x.is_nan(), sign | self.nan if self.nan else sign ^ self._sign, signed).to(STORED)


def widen_exponent(stored: Value) -> Value:
    """The format that holds only powers of two. The least of them is subnormal in float32."""
    k, code = stored.k, stored.to(I32)
    return k.select(code.equal(0), 1 << _FRACTION - 1, k.select(code.equal(0xFF), _NAN, code << _FRACTION)).bits_as(F32)


def narrow_exponent(x: Value) -> Value:
    k, bits, half = x.k, bits_of(x), 1 << _FRACTION - 1
    code = k.select(bits <= half, 0, bits + half >> _FRACTION)
    return k.select((bits > 0) & (x < math.inf), code, 0xFF).to(STORED)


FORMATS = {
    "float8_e4m3fn": Minifloat(8, 3, 7, 0x7E, nan=0x7F),
    "float8_e4m3fnuz": Minifloat(8, 3, 8, 0x7F, nan=0x80),
    "float8_e5m2": Minifloat(8, 2, 15, 0x7B, nan=0x7E, infinity=0x7C),
    "float8_e5m2fnuz": Minifloat(8, 2, 16, 0x7F, nan=0x80),
    "float6_e2m3fn": Minifloat(6, 3, 1, 0x1F),
    "float6_e3m2fn": Minifloat(6, 2, 3, 0x1F),
    "float4_e2m1fn": Minifloat(4, 1, 1, 0x7),
}
