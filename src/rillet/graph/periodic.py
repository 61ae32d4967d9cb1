"""Exact answers about a dim of one symbol, found by evaluating it.

Past its last clamp, such a dim repeats: a period later it has grown by a fixed amount, which may differ from one
remainder to the next. So its values up to there, and two periods more, tell all its values. That decides what intervals
cannot, such as that `-(-T // 4)` is `(T + 3) // 4` however an exporter has spelled it.

A condition is a dim of the same symbol that is not negative.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache, reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rillet.graph import dims
from rillet.graph.dims import Atom, Dim, Expr, Floor, Ramp, Symbol
from rillet.graph.inequalities import Conditions

_Integers = NDArray[np.int64]

_MOST_POINTS = 1 << 17
_LARGEST = 1 << 50  # of a term, so that no sum of terms overflows


class Pattern(NamedTuple):
    """From `start` on, a dim is affine along each remainder by `period`."""

    start: int = 0
    period: int = 1

    def joined(self, other: Pattern) -> Pattern:
        return Pattern(max(self.start, other.start), math.lcm(self.period, other.period))


class _Undecided(Exception):
    """The dim has no pattern, or one that is too long to evaluate."""


def extent(dim: Dim, conditions: Conditions = frozenset()) -> tuple[float, float]:
    """The least and the greatest value while the conditions hold. Infinite where there is none, or none is found."""
    return (dim, dim) if isinstance(dim, int) else _extent(dim, conditions)


@lru_cache(maxsize=1 << 14)
def _extent(dim: Expr, conditions: Conditions) -> tuple[float, float]:
    try:
        start, period = pattern = _pattern(dim).joined(_pattern_of_all(conditions))
        values, allowed = _values(dim, 0, start + 2 * period), _allowed(conditions, pattern)
    except _Undecided:
        return _extent(dim, frozenset()) if conditions else (-math.inf, math.inf)
    if not allowed.any():
        return _extent(dim, frozenset())
    early, growth = values[:-period][allowed], (values[-period:] - values[start:-period])[allowed[start:]]
    return -math.inf if (growth < 0).any() else int(early.min()), math.inf if (growth > 0).any() else int(early.max())


def long_run_extent(dim: Dim) -> tuple[float, float]:
    """`extent`, once the symbol is past every clamp and every change of sign."""
    try:
        values, growth = _tail(dim, _sign_pattern(dim))
    except _Undecided:
        return dims.lower_bound(dim), dims.upper_bound(dim)
    return -math.inf if (growth < 0).any() else int(values.min()), math.inf if (growth > 0).any() else int(values.max())


def slope(dim: Dim) -> Fraction | None:
    """How much it grows for each step in the long run, if that is the same along every remainder."""
    try:
        growth = _tail(dim, pattern := _pattern(dim))[1]
    except _Undecided:
        return None
    return Fraction(int(growth[0]), pattern.period) if (growth == growth[0]).all() else None


def is_condition(dim: Dim) -> bool:
    """Whether `dim >= 0` can serve as one."""
    try:
        return isinstance(dim, Expr) and sum(_sign_pattern(dim)) <= _MOST_POINTS // 4
    except _Undecided:
        return False


@lru_cache(maxsize=1 << 14)
def plain(dim: Dim, conditions: Conditions = frozenset()) -> Dim:
    """A plainer spelling of a dim of one symbol, which is equal to it while the conditions hold."""
    if is_plain(dim):
        return dim
    rebuilt = dims.with_atoms(dim, lambda atom: _plain_atom(atom, conditions))
    if is_plain(rebuilt):
        return rebuilt
    assert isinstance(rebuilt, Expr)
    equal = (form for form in _forms(rebuilt, conditions) if extent(form - rebuilt, conditions) == (0, 0))
    # Intervals must still see that `min(n, 1)` is at most 1, which they do only while both `n` are spelled alike.
    return next((form for form in chain(equal, [rebuilt]) if dims.upper_bound(form) <= dims.upper_bound(dim)), dim)


def is_plain(dim: Dim) -> bool:
    """Whether it has only symbols, and at most one floor such as `(T + 3) // 4`."""
    match list({atom for monomial, _ in dims.terms_of(dim) for atom in monomial if not isinstance(atom, Symbol)}):
        case []:
            return True
        case [Floor(Expr(terms=[((Symbol(),), 1)] | [((Symbol(),), 1), ((), _)]), int())]:
            return True
    return False


def _plain_atom(atom: Atom, conditions: Conditions) -> Dim:
    match atom:
        case Symbol():
            return dims.from_atom(atom)
        case Floor(dividend, divisor):
            return dims.floor_divide(plain(dividend, conditions), plain(divisor, conditions))
        case Ramp(argument):
            inner = plain(argument, conditions)
            low, high = extent(inner, conditions)
            return inner if low >= 0 else 0 if high <= 0 else dims.ramp(inner)


def _forms(dim: Expr, conditions: Conditions) -> Iterator[Dim]:
    """Guesses: what `dim` is in the long run, that clamped by a number or by its first slope, and that but for 0."""
    if (fitted := _with_one_floor(dim)) is None:
        return
    yield fitted
    (name,), clamps = dim.symbols, (dims.maximum, dims.minimum)
    steps, (first, second) = dims.symbol(name), (dims.value_of(dim, {name: n}) for n in (0, 1))
    bounds = zip(clamps, extent(dim, conditions), strict=True)
    forms = [clamp(fitted, bound) for clamp, bound in bounds if isinstance(bound, int)]
    forms += [clamp(steps * (second - first) + first, fitted) for clamp in clamps]
    forms.append(fitted + dims.ramp(1 - steps) * (first - dims.value_of(fitted, {name: 0})))
    yield from (form for form in forms if isinstance(form, Expr) and form.length < dim.length)


def _with_one_floor(dim: Expr) -> Dim | None:
    """`a*T + b*((u*T + v) // w) + c`, where from one T to the next the dim comes to change by just `a` or `a + b`."""
    try:
        start, period = _pattern(dim)
        values = _values(dim, start, period + 1)
    except _Undecided:
        return None
    first, steps, changes = int(values[0]), dims.symbol(*dim.symbols) - start, np.diff(values)
    low, high = int(changes.min()), int(changes.max())
    if low == high:
        return steps * low + first
    if ((changes != low) & (changes != high)).any():
        return None
    usual, rare = sorted((low, high), key=lambda change: (change != 0, -int((changes == change).sum())))
    jumps = np.concatenate([[0], np.cumsum(changes == rare)])
    offset = int((jumps * period - np.arange(period + 1) * jumps[-1]).max())
    return steps * usual + (steps * int(jumps[-1]) + offset) // period * (rare - usual) + first


@lru_cache(maxsize=1 << 12)
def _found_pattern(dim: Expr) -> Pattern | None:
    try:
        atoms = {atom for monomial, _ in dim.terms for atom in monomial}
        start, period = pattern = reduce(Pattern.joined, map(_atom_pattern, atoms))
        if (degree := len(dim.terms[0][0])) > 1:  # it is a polynomial along each remainder, whose powers may cancel
            rows = _values(dim, start, (degree + 1) * period).reshape(-1, period)
            return None if np.diff(rows, 2, axis=0).any() else pattern
    except _Undecided:
        return None
    return pattern


def _pattern(dim: Dim) -> Pattern:
    pattern = Pattern() if isinstance(dim, int) else _found_pattern(dim) if len(dim.symbols) == 1 else None
    if pattern is None:
        raise _Undecided
    return pattern


def _atom_pattern(atom: Atom) -> Pattern:
    match atom:
        case Symbol(signed=False):
            return Pattern()
        case Floor(dividend, int() as divisor):
            start, period = pattern = _pattern(dividend)
            common = int(np.gcd.reduce(_tail(dividend, pattern)[1]))
            return Pattern(start, period * divisor // math.gcd(divisor, common))
        case Ramp(argument):
            return _sign_pattern(argument)
    raise _Undecided


@lru_cache(maxsize=1 << 12)
def _sign_pattern(dim: Dim) -> Pattern:
    """One in which no remainder changes from negative to not, or back."""
    start, period = pattern = _pattern(dim)
    values, growth = _tail(dim, pattern)
    periods = np.where(growth > 0, growth - 1 - values, np.where(growth < 0, values - growth, 0))
    periods //= np.maximum(abs(growth), 1)
    if (most := int(periods.max())) > 0:
        start += (most - 1) * period + int(np.flatnonzero(periods == most)[-1]) + 1
    return Pattern(start, period)


def _pattern_of_all(conditions: Conditions) -> Pattern:
    return reduce(Pattern.joined, map(_sign_pattern, conditions), Pattern())


@lru_cache(maxsize=1 << 6)
def _allowed(conditions: Conditions, pattern: Pattern) -> NDArray[np.bool_]:
    """Where they all hold, up to the end of the first period."""
    allowed = np.ones(sum(pattern), bool)
    for condition in conditions:
        allowed &= _values(condition, 0, sum(pattern)) >= 0
    return allowed


def _tail(dim: Dim, pattern: Pattern) -> tuple[_Integers, _Integers]:
    """The values in the first period, and how much each grows in a period."""
    first, second = _values(dim, pattern.start, 2 * pattern.period).reshape(2, -1)
    return first, second - first


def _values(dim: Dim, start: int, count: int) -> _Integers:
    if count > _MOST_POINTS or start > _LARGEST:
        raise _Undecided
    known: dict[Atom, tuple[_Integers, int]] = {}

    def atom_values(atom: Atom) -> tuple[_Integers, int]:
        """With their largest magnitude."""
        if atom not in known:
            match atom:
                case Symbol():
                    found = np.arange(start, start + count, dtype=np.int64)
                case Ramp(argument):
                    found = np.maximum(total(argument), 0)
                case Floor(dividend, int() as divisor) if divisor <= _LARGEST:
                    found = total(dividend) // divisor
                case _:
                    raise _Undecided
            known[atom] = found, max(int(abs(found).max()), 1)
        return known[atom]

    def total(part: Dim) -> _Integers:
        result = np.zeros(count, np.int64)
        for monomial, coefficient in dims.terms_of(part):
            factors = list(map(atom_values, monomial))
            if math.prod((magnitude for _, magnitude in factors), start=abs(int(coefficient))) > _LARGEST:
                raise _Undecided
            result += math.prod((factor for factor, _ in factors), start=coefficient)
        return result

    return total(dim)
