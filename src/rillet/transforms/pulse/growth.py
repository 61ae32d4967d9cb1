"""How sizes behave as the clip gets long."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import lru_cache

from rillet.graph import Dim, Guard, dims, periodic
from rillet.graph.dims import Atom, Floor, Ramp, Symbol

TOO_SHORT = "the clip is too short to stream"

_LONG_CLIP = 10**6
_ROUND_CLIP = math.factorial(20)  # long, and a multiple of any usual stride
_SHORT_CLIPS = 32
_MOST_REMAINDERS = 1 << 10


@lru_cache(maxsize=1 << 12)
def slope(dim: Dim, symbol: str) -> Fraction | None:
    """The growth of `dim` for each step of `symbol`, in the long run. None unless that is a fixed number."""
    total = Fraction(0)
    for monomial, coefficient in dims.terms_of(steady(dim, symbol)):
        slopes = [_atom_slope(atom, symbol) for atom in monomial]
        if None in slopes or (any(slopes) and len(slopes) > 1):
            return periodic.slope(dim) if dims.symbols_of(dim) == {symbol} else None
        total += coefficient * sum(filter(None, slopes))
    return total


def _atom_slope(atom: Atom, symbol: str) -> Fraction | None:
    match atom:
        case Symbol(name):
            return Fraction(name == symbol)
        case Ramp(argument):
            inner = slope(argument, symbol)
            return inner and max(inner, Fraction(0))
        case Floor(dividend, divisor):
            inner = slope(dividend, symbol)
            if isinstance(divisor, int):
                return inner and inner / divisor
            return None if inner != 0 or symbol in divisor.symbols else inner


@lru_cache(maxsize=1 << 12)
def steady(dim: Dim, symbol: str) -> Dim:
    """`dim` without the clamps that only short clips meet: `min(T, 1)` is 1."""

    def settled(atom: Atom) -> Dim:
        match atom:
            case Symbol(name, signed):
                return dims.symbol(name, signed=signed)
            case Floor(dividend, divisor):
                return dims.floor_divide(steady(dividend, symbol), steady(divisor, symbol))
            case Ramp(argument):
                growth, inner = slope(argument, symbol), steady(argument, symbol)
                return dims.ramp(inner) if not growth else inner if growth > 0 else 0

    return dims.total(dims.product(map(settled, monomial)) * factor for monomial, factor in dims.terms_of(dim))


@lru_cache(maxsize=1 << 10)
def least_excess(length: Dim, symbol: str, size: int, rate: int, shortest: int) -> float:
    """A bound on `length`, less `rate` for each whole pulse of `size`, in any clip of `shortest` steps or more."""

    def excess(steps: Dim, pulses: Dim) -> float:
        return dims.lower_bound(dims.substitute(length, {symbol: steps}) - pulses * rate)

    pulses = dims.symbol("#pulses")
    rough = excess(pulses * size + dims.symbol("#more"), pulses)
    if size > _MOST_REMAINDERS or rough == excess(_LONG_CLIP * size, _LONG_CLIP):
        return rough
    # Intervals lose at clamps and floors. Past the short clips, and a remainder at a time, those come out exactly.
    short = range(shortest, shortest + _SHORT_CLIPS)
    clips = [*short, *(short.stop + pulses * size + rest for rest in range(size))]
    found = max(rough, min(excess(steps, steps // size) for steps in clips))
    if found > -math.inf:
        return found
    whole = dims.symbol(symbol)  # intervals also lose all in a product with a remainder
    return periodic.extent(length - whole // size * rate, frozenset([whole - shortest]))[0]


def for_one_clip(dim: Dim, symbol: str) -> Dim:
    """With 1 for the batch, and for any other size."""
    return dims.substitute(dim, dict.fromkeys(dims.symbols_of(dim) - {symbol}, 1))


def fails_when_long(guard: Guard, symbol: str) -> bool:
    slack = steady(guard.left - guard.right, symbol)
    trend = slack if isinstance(slack, int) else slope(slack, symbol)
    if trend is None and guard.symbols == {symbol}:  # a product of lengths
        return not any(guard.holds({symbol: _ROUND_CLIP + steps}) for steps in range(_SHORT_CLIPS))
    return bool(trend) if guard.exact else (trend or 0) < 0
