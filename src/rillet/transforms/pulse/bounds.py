"""Interval arithmetic over positions, which proves that a mask is closed outside a band.

Every value is `slope * n + [low, high]`, for any pulse number `n` from 0 up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import TypeAlias

from rillet.graph.facts import BOOL, is_float
from rillet.ops import Broadcast, Constant, Einsum, Elementwise, Gather, Iota, Reduce, Reshape, Softmax, Transpose, Wire
from rillet.transforms.pulse.framewise import followed_axes
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import Track

Number: TypeAlias = Fraction | float

LARGEST_SCORE = 4000
"""The scores for which the band of a finite mask, like -1e4, is found. `masks.py` checks the band on the real ones."""
UNDERFLOW = -800
"""The exponential of anything less is exactly 0, in float64 too."""


@dataclass(frozen=True)
class Bounds:
    low: Number = -math.inf
    high: Number = math.inf
    slope: Number = 0

    def at(self, slope: Number) -> Bounds:
        """The same values, described with another slope."""
        drift = self.slope - slope
        return Bounds(-math.inf if drift < 0 else self.low, math.inf if drift > 0 else self.high, slope)

    def is_always(self, value: float) -> bool:
        return self.slope == 0 and self.low == self.high == value

    @property
    def constant(self) -> Number | None:
        return self.low if self.slope == 0 and self.low == self.high else None

    def __add__(self, other: Bounds) -> Bounds:
        if infinite := [x for x in (self, other) if x.is_always(-math.inf) or x.is_always(math.inf)]:
            return infinite[0] if len(set(infinite)) == 1 else ANYTHING
        return Bounds(self.low + other.low, self.high + other.high, self.slope + other.slope)

    def __neg__(self) -> Bounds:
        return Bounds(-self.high, -self.low, -self.slope)

    def __sub__(self, other: Bounds) -> Bounds:
        return self + -other

    def __mul__(self, other: Bounds) -> Bounds:
        if self.constant is not None and other.constant is None:
            return other * self
        scales = other.constant is not None and abs(other.constant) != math.inf
        a, b = self if scales else self.at(0), other.at(0)
        corners = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
        return Bounds(min(corners), max(corners), a.slope * b.low if scales else 0)

    def either(self, other: Bounds) -> Bounds:
        other = other.at(self.slope)
        return Bounds(min(self.low, other.low), max(self.high, other.high), self.slope)


ANYTHING, FALSE, TRUE, UNDECIDED = Bounds(), Bounds(0, 0), Bounds(1, 1), Bounds(0, 1)


def _exactly(value: float) -> Number:
    return Fraction(value) if math.isfinite(value) else value


def _down(end: Number, grain: Fraction) -> Number:
    return end if abs(end) == math.inf else end // grain * grain


def _grain(x: Bounds) -> Fraction:
    """The fractional part of `slope * n` is a multiple of this."""
    return Fraction(1, Fraction(x.slope).denominator)


def _floor(x: Bounds) -> Bounds:
    grain = _grain(x)
    return Bounds(_down(x.low, grain) - (1 - grain), _down(x.high, grain), x.slope)


def _whole(x: Bounds) -> Bounds:
    """Tightened, given that the values are integers."""
    return Bounds(-_down(-x.low, _grain(x)), _down(x.high, _grain(x)), x.slope)


def _truncate(x: Bounds) -> Bounds:
    return _floor(x) if x.at(0).low >= 0 else _floor(x).either(-_floor(-x))


def _divide(a: Bounds, b: Bounds, *, whole: bool) -> Bounds:
    if not b.constant or abs(b.constant) == math.inf:
        return FALSE if a.is_always(0) and not b.is_always(0) else ANYTHING
    quotient = a * Bounds(1 / Fraction(b.constant), 1 / Fraction(b.constant))
    return _truncate(quotient) if whole else quotient


def _modulo(a: Bounds, b: Bounds) -> Bounds:
    if not b.constant or b.constant < 0:
        return ANYTHING
    if a.low == a.high and a.slope % b.constant == 0:
        return Bounds(a.low % b.constant, a.low % b.constant)
    return Bounds(0, b.constant - 1)


def _maximum(a: Bounds, b: Bounds) -> Bounds:
    a, b = a.at(max(a.slope, b.slope)), b.at(max(a.slope, b.slope))
    return Bounds(max(a.low, b.low), max(a.high, b.high), a.slope)


def _minimum(a: Bounds, b: Bounds) -> Bounds:
    return -_maximum(-a, -b)


def _less(a: Bounds, b: Bounds) -> Bounds:
    gap = (b - a).at(0)
    return TRUE if gap.low > 0 else FALSE if gap.high <= 0 else UNDECIDED


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return _minimum(TRUE - _less(a, b), TRUE - _less(b, a))


_FORMULAS: dict[str, Callable[..., Bounds]] = {
    "add": Bounds.__add__,
    "sub": Bounds.__sub__,
    "mul": Bounds.__mul__,
    "neg": Bounds.__neg__,
    "mod": _modulo,
    "max": _maximum,
    "min": _minimum,
    "abs": lambda x: _maximum(x, -x),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "less": _less,
    "less_equal": lambda a, b: TRUE - _less(b, a),
    "equal": _equal,
    "where": lambda c, a, b: a if c.is_always(1) else b if c.is_always(0) else a.either(b),
    "exp": lambda x: FALSE if x.at(0).high < UNDERFLOW else Bounds(0),
    "tanh": lambda x: Bounds(-1, 1),
    "sin": lambda x: Bounds(-1, 1),
    "cos": lambda x: Bounds(-1, 1),
    "sigmoid": lambda x: UNDECIDED,
}
_LOGIC: dict[str, Callable[..., Bounds]] = {
    "and": _minimum,
    "or": _maximum,
    "not": TRUE.__sub__,
    "xor": lambda a, b: TRUE - _equal(a, b),
}


def name_of(op: Elementwise) -> str:
    """Empty unless it is a primitive, since the user's mini-op may have any name."""
    return "" if op.function.formula else op.function.name


def _pointwise(wire: Wire, op: Elementwise, operands: list[Bounds]) -> Bounds:
    name, x = name_of(op), operands[0]
    if name == "cast" and wire.dtype == BOOL:
        return TRUE - _equal(x, FALSE)
    if wire.dtype.kind in "iu" and (wire.dtype.kind == "u" or wire.dtype.itemsize < 4):
        return x if name == "cast" and x in (FALSE, TRUE, UNDECIDED) else ANYTHING  # it may wrap round
    if name == "cast":
        return _truncate(x) if is_float(wire.producer.inputs[0].dtype) and not is_float(wire.dtype) else x
    if name == "div":
        return _divide(*operands, whole=not is_float(wire.dtype))
    if name == "fmod" and x.at(0).low >= 0 and not is_float(wire.dtype):
        return _modulo(*operands)
    if name in ("less", "less_equal", "equal") and wire.producer.inputs[0].dtype.kind == "i":
        operands = [_whole(x - operands[1]), FALSE]
    formula = _FORMULAS.get(name) or (_LOGIC.get(name) if wire.dtype == BOOL else None)
    return formula(*operands) if formula else ANYTHING


def bounds_of(pulser: Pulser, root: Wire, positions: Mapping[int, Bounds], largest: float) -> Bounds:
    """Of the elements at these positions, outside the band of every softmax, if no score is past `largest`."""

    @cache
    def visit(wire: Wire, places: tuple[tuple[int, Bounds], ...]) -> Bounds:
        node, where, course = wire.producer, dict(places), pulser.courses[wire]
        is_square = len(where) == 2
        match node.op:
            case Constant(value) if value.size:
                low, high = float(value.min()), float(value.max())
                return Bounds(_exactly(low), _exactly(high)) if low <= high else ANYTHING
            case Iota():
                return where.get(0, Bounds(0))
            case Softmax(axis):
                return FALSE if is_square and axis in where else UNDECIDED
            case Einsum() if is_square:
                return Bounds(-largest, largest)
            case Reduce("max") if len(pulser.time_axes(node.inputs[0])) == 2:
                return Bounds(-largest, largest)
            case Gather() if node.inputs[0].value is not None:
                return visit(node.inputs[0], ())
            case Elementwise() | Transpose() | Reshape() | Broadcast():
                followed = followed_axes(pulser, node)
                is_data = isinstance(course, Track) and course.ready is not None and isinstance(node.op, Elementwise)
                if not is_data and not any(None in axes.values() for axes in followed):
                    operands = [
                        visit(x, tuple((axis, where[out]) for axis, out in axes.items() if out is not None))
                        for x, axes in zip(node.inputs, followed, strict=True)
                    ]
                    return _pointwise(wire, node.op, operands) if isinstance(node.op, Elementwise) else operands[0]
        return UNDECIDED if wire.dtype == BOOL else ANYTHING

    return visit(root, tuple(positions.items()))
