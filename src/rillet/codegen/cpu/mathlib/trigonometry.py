"""sin and cos: both become the sine of an angle within a quarter turn of 0."""

from __future__ import annotations

import math
from fractions import Fraction

from rillet.codegen.cpu.mathlib import floats
from rillet.codegen.cpu.mathlib.coefficients import SIN, TURN_BITS, TURNS_PER_RADIAN
from rillet.codegen.llvm.builder import Builder, Module, Value
from rillet.graph import F32, F64, I64

_HALF_PI = Fraction(2**TURN_BITS, 4 * TURNS_PER_RADIAN)
_QUICK_REDUCTIONS = {
    (F32, True): (2**17, floats.split_constant(_HALF_PI, (24, 24, 24))),
    (F32, False): (2**12, floats.split_constant(_HALF_PI, (12, 12, 12, 24))),
    (F64, True): (2**40, floats.split_constant(_HALF_PI, (53, 53, 53))),
    (F64, False): (2**20, floats.split_constant(_HALF_PI, (33, 33, 33, 53))),
}
"""By dtype and fused multiply-add: the largest angle that these terms of pi / 2 reduce accurately."""

_DIGIT_BITS, _DIGITS = 27, 6


def sin(x: Value) -> Value:
    return _shifted_sine(x, quarter_turns=0)


def cos(x: Value) -> Value:
    return _shifted_sine(x, quarter_turns=1)


def _shifted_sine(x: Value, quarter_turns: int) -> Value:
    k, dtype = x.k, x.dtype
    limit, terms = _QUICK_REDUCTIONS[dtype, k.target.has_fma]
    shift = floats.rounding_shift(dtype)
    half_turns = k.multiply_add(floats.magnitude(x), 1 / math.pi, quarter_turns / 2) + shift
    rest = floats.subtract_multiple(floats.magnitude(x), k.multiply_add(half_turns - shift, 2, -quarter_turns), terms)
    angle = k.variable((floats.bits_of(rest) ^ floats.bits_of(half_turns) << dtype.itemsize * 8 - 1).bits_as(dtype))
    with k.when(floats.any_lane(floats.magnitude(x) > limit)):
        sizes, angles = k.scratch(x.lanes, dtype), k.scratch(x.lanes, dtype)
        k.store(sizes, floats.magnitude(x))
        k.store(angles, angle.get())
        with k.loop(x.lanes) as lane:
            size = k.load(k.offset(sizes, lane, dtype), dtype)
            with k.when(size > limit):
                reduced = k.call_for(F64, k.address_of(_exact_reduction(k.module)), size.to(F64), quarter_turns)
                k.store(k.offset(angles, lane, dtype), reduced.to(dtype))
        angle.set(k.load(angles, dtype, x.lanes))
    r = angle.get()
    sine = floats.clamp(k.multiply_add(r * r * r, floats.polynomial(r * r, SIN[dtype]), r), -1, 1)
    return sine if quarter_turns else sine * floats.with_sign(1, x)


def _exact_reduction(module: Module) -> str:
    """A function of a large positive angle and some quarter turns to add: the small angle that has the same sine."""
    name = "rillet.reduce_angle"
    if name not in module.definitions:
        with module.function(name, [F64, I64], F64) as k:
            size, quarter_turns = k.arguments
            top, *lower = _turn_digits(k, size)
            top += quarter_turns << _DIGIT_BITS - 2
            half_turns = top + (1 << _DIGIT_BITS - 2) >> _DIGIT_BITS - 1
            # From the top down, so that leading digits cancel before anything is rounded.
            turns = (top - (half_turns << _DIGIT_BITS - 1)).to(F64)
            for place, digit in enumerate(lower, 1):
                turns += digit.to(F64) * 2.0 ** (-_DIGIT_BITS * place)
            angle = turns * (math.tau / 2**_DIGIT_BITS)
            k.finish(k.select(size < math.inf, k.select((half_turns & 1).equal(0), angle, -angle), math.nan))
    return name


def _turn_digits(k: Builder, size: Value) -> list[Value]:
    """The fractional part of `size / (2 pi)`, most significant digit first (Payne and Hanek's reduction).

    `size` is an integer times 2^e, so the first e bits of 1 / (2 pi) give whole turns and are skipped.
    """
    mask = (1 << _DIGIT_BITS) - 1
    table = k.constant_bytes("rillet.turns_per_radian", TURNS_PER_RADIAN.to_bytes(TURN_BITS // 8 + 16, "little"))
    integer, exponent = floats.bits_of(size) & (1 << 52) - 1 | 1 << 52, (floats.bits_of(size) >> 52) - 1075

    def table_digit(place: int) -> Value:
        position = TURN_BITS - _DIGIT_BITS * (place + 1) - exponent
        return k.load(k.offset(table, position >> 3), I64) >> (position & 7) & mask

    window = [table_digit(place) for place in range(_DIGITS + 1)]
    digits, carry = [], k.value(0)
    for place in reversed(range(_DIGITS)):
        column = (integer & mask) * window[place] + (integer >> _DIGIT_BITS) * window[place + 1] + carry
        digits.append(column & mask)
        carry = column >> _DIGIT_BITS
    return digits[::-1]
