"""Bounds on a dim under conditions, by Fourier-Motzkin elimination with the integer tightening of Pugh's Omega test.

A condition is a dim that is not negative. Every monomial is one integer variable, which its meaning ties to the
others: `f = a // 4` brings `4*f <= a <= 4*f + 3`, and a ramp splits the problem in two. A bound is always true. It is
also the best one unless there are products, many ramps, or floors that interlock.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

from rillet.graph import dims
from rillet.graph.dims import Dim, Floor, Monomial, Ramp

Conditions: TypeAlias = frozenset[Dim]
_Rows: TypeAlias = dict[tuple[int, ...], int]
"""Inequalities `coefficients . variables + constant >= 0`, as the constant by the coefficients."""

_OBJECTIVE = dims.symbol("#objective", signed=True)
_MOST_SPLITS = 6
_MOST_ROWS = 256


def holds(dim: Dim, conditions: Conditions) -> bool:
    """Whether `dim >= 0` is proved to follow from the conditions."""
    return dim in conditions or dims.lower_bound(dim) >= 0 or not is_feasible(conditions | {-1 - dim})


def is_feasible(conditions: Conditions) -> bool:
    """False is a proof that the conditions cannot all hold."""
    return least(0, conditions) < math.inf


def greatest(dim: Dim, conditions: Conditions) -> float:
    return -least(-dim, conditions)


@lru_cache(maxsize=1 << 14)
def least(dim: Dim, conditions: Conditions) -> float:
    """A number that `dim` is never under while the conditions hold. Infinite if they cannot."""
    facts = [_OBJECTIVE - dim, *sorted(conditions, key=str)]  # sorted, so that every process finds the same bound
    facts += _products(facts)
    variables: dict[Monomial, int] = {}
    for fact in facts:  # which grow as new monomials bring their meanings
        for monomial, _ in dims.terms_of(fact):
            if monomial and monomial not in variables:
                variables[monomial] = len(variables)
                facts += _meaning(monomial)
    objective = variables[dims.terms_of(_OBJECTIVE)[0][0]]

    def row(fact: Dim) -> tuple[tuple[int, ...], int]:
        terms = dict(dims.terms_of(fact))
        return tuple(terms.get(monomial, 0) for monomial in variables), terms.get((), 0)

    def search(rows: Sequence[tuple[tuple[int, ...], int]], ramps: Sequence[Ramp]) -> float:
        relaxed = _projected(rows, objective)
        if not ramps or relaxed == math.inf:
            return relaxed
        value, argument = dims.from_atom(ramps[0]), ramps[0].argument
        sloped = search([*rows, row(argument - value)], ramps[1:])
        return max(relaxed, sloped if sloped <= relaxed else min(sloped, search([*rows, row(-value)], ramps[1:])))

    ramps = [atom for atom, *others in variables if isinstance(atom, Ramp) and not others]
    return search(list(map(row, facts)), ramps[:_MOST_SPLITS])


def _meaning(monomial: Monomial) -> Iterator[Dim]:
    value = dims.product(map(dims.from_atom, monomial))
    if dims.lower_bound(value) >= 0:
        yield value
    match monomial:
        case (Ramp(argument),):
            yield value - argument
        case (Floor(dividend, int() as divisor),):
            yield dividend - value * divisor
            yield value * divisor + divisor - 1 - dividend
        case (Floor(dividend, _),) if dims.lower_bound(dividend) >= 0:
            yield dividend - value


def _products(facts: Sequence[Dim]) -> list[Dim]:
    """For a product `b*T`, the linear facts about `b` times `T`. They show that `b*T + t` is under `B*T`."""
    monomials = [[monomial for monomial, _ in dims.terms_of(fact)] for fact in facts]
    pairs = dict.fromkeys(pair for own in monomials for m in own if len(m) == 2 for pair in (m, m[::-1]))
    return [
        fact * dims.from_atom(factor)
        for atom, factor in pairs
        if dims.lower_bound(dims.from_atom(factor)) >= 0
        for fact, own in zip(facts[1:], monomials[1:], strict=True)
        if (atom,) in own and all(len(monomial) < 2 for monomial in own)
    ]


def _projected(given: Iterable[tuple[tuple[int, ...], int]], objective: int) -> float:
    """The least value of one variable, once all the others are eliminated."""
    rows = _tightened(given)
    while rows is not None:
        columns = [(_effort(column), i) for i, column in enumerate(zip(*rows, strict=True)) if any(column)]
        chosen = min((entry for entry in columns if entry[1] != objective), default=None)
        if chosen is None:
            return max((-constant for row, constant in rows.items() if row[objective] > 0), default=-math.inf)
        rows = _tightened(_eliminated(rows, chosen[1]))
    return math.inf


def _effort(column: Sequence[int]) -> tuple[bool, int]:
    """Whether eliminating this variable may admit points that are not integers, and how many rows it adds."""
    lower, upper = [c for c in column if c > 0], [-c for c in column if c < 0]
    return min(max(lower, default=1), max(upper, default=1)) > 1, len(lower) * len(upper) - len(lower) - len(upper)


def _eliminated(rows: _Rows, variable: int) -> Iterator[tuple[tuple[int, ...], int]]:
    yield from ((row, constant) for row, constant in rows.items() if not row[variable])
    upper = [(row, constant) for row, constant in rows.items() if row[variable] < 0]
    for low, low_constant in rows.items():
        if (b := low[variable]) > 0:
            for high, high_constant in upper:
                a = -high[variable]
                yield tuple(a * x + b * y for x, y in zip(low, high, strict=True)), a * low_constant + b * high_constant


def _tightened(given: Iterable[tuple[tuple[int, ...], int]]) -> _Rows | None:
    """In lowest terms, and the strongest of parallel rows. None if a row is false. Dropping rows is always safe."""
    rows: _Rows = {}
    for coefficients, constant in given:
        common = math.gcd(*coefficients)
        if not common:
            if constant < 0:
                return None
            continue
        row = coefficients if common == 1 else tuple(c // common for c in coefficients)
        if row in rows or len(rows) < _MOST_ROWS:
            rows[row] = min(constant // common, rows.get(row, constant // common))
    return rows
