"""Symbolic sizes: integer polynomials over symbols, floor divisions and ramps, in canonical form.

A `Dim` is an `int` whenever its value is known, so `==` is structural and fixed shapes cost nothing.
Minimum and maximum are both written with one atom, `ramp(x) = max(x, 0)`, which makes
`T - min(T, 1)` and `max(T - 1, 0)` the same expression.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

from rillet.graph.errors import LoadError

_MOST_FACTORS = 4096  # in one expression, whose length each product or division can double
_MOST_BITS = 256  # of a coefficient
_MOST_ATOMS_UNWRAPPED, _MOST_ATOMS_UNWRAPPED_WITH_LIMITS = 4, 6  # each one may double the search for a bound
_NO_SYMBOLS: frozenset[str] = frozenset()


class FormulaTooLong(LoadError):
    def __init__(self, message: str = "") -> None:
        super().__init__(message or "the formula for a size has grown too long. Give the inputs fixed shapes.")


@dataclass(frozen=True)
class Symbol:
    name: str
    signed: bool = False

    @cached_property
    def text(self) -> str:
        return self.name


@dataclass(frozen=True)
class Floor:
    """Floor division by a divisor that is not negative. Dividing by zero divides by one."""

    dividend: Dim
    divisor: Dim

    @cached_property
    def text(self) -> str:
        return f"({_operand_text(self.dividend)}//{_operand_text(self.divisor)})"


@dataclass(frozen=True)
class Ramp:
    argument: Expr

    @cached_property
    def text(self) -> str:
        return f"max({self.argument},0)"


Atom: TypeAlias = Symbol | Floor | Ramp
Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A size that is not a plain integer: (monomial, coefficient) terms, highest degree first."""

    __slots__ = ("_hash", "_text", "length", "symbols", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.length: int = sum(1 + sum(map(_atom_length, monomial)) for monomial, _ in terms)
        if self.length > _MOST_FACTORS or any(int(factor).bit_length() > _MOST_BITS for _, factor in terms):
            raise FormulaTooLong
        self._hash, self._text = hash(terms), ""
        self.symbols: frozenset[str] = frozenset().union(
            *(_atom_symbols(atom) for monomial, _ in terms for atom in monomial)
        )

    def __reduce__(self) -> tuple[type[Expr], tuple[object, ...]]:
        return Expr, (self.terms,)  # hashes of strings differ between processes

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, _DIM_TYPES) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, _DIM_TYPES) else NotImplemented

    def __radd__(self, other: int) -> Dim:
        return self + other

    def __rmul__(self, other: int) -> Dim:
        return self * other

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, _DIM_TYPES) else NotImplemented

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        self._text = self._text or self._spelled()  # operators word their guards' reasons whether or not they need any
        return self._text

    def _spelled(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            text += ("-" if coefficient < 0 else "+") + "*".join(factors + [atom.text for atom in monomial])
        bare_division = isinstance(atom_of(self), Floor)
        return text[2:-1] if bare_division else text.removeprefix("+")


_DIM_TYPES = int, Expr
Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
SymbolLimits: TypeAlias = frozenset[tuple[str, int]]
"""Symbols by name, each with the largest magnitude that it can have."""


def symbol(name: str, *, signed: bool = False) -> Expr:
    """A size known only while running. It is never negative, unless `signed`."""
    return from_atom(Symbol(name, signed))


def atom_of(dim: Dim) -> Atom | None:
    """The atom that `dim` consists of, if it is nothing more."""
    match terms_of(dim):
        case (((atom,), 1),):
            return atom
    return None


def terms_of(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Expr):
        return dim.terms
    return (((), dim),) if dim else ()


def symbols_of(*dims: Dim) -> frozenset[str]:
    found: frozenset[str] = _NO_SYMBOLS
    for dim in dims:
        if isinstance(dim, Expr) and not dim.symbols <= found:
            found = found | dim.symbols if found else dim.symbols
    return found


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for dim in dims:
        result = result + dim
    return result


def ceil_divide(dividend: Dim, divisor: Dim) -> Dim:
    return floor_divide(dividend + divisor - 1, divisor)


def maximum(a: Dim, b: Dim) -> Dim:
    return b + ramp(a - b)


def minimum(a: Dim, b: Dim) -> Dim:
    return a - ramp(a - b)


def ramp(dim: Dim) -> Dim:
    """max(dim, 0)"""
    if isinstance(dim, int):
        return max(dim, 0)
    if lower_bound(dim) >= 0:
        return dim
    if upper_bound(dim) <= 0:
        return 0
    common = math.gcd(*(coefficient for _, coefficient in dim.terms))
    sign = 1 if dim.terms[0][1] > 0 else -1
    argument = Expr(tuple((monomial, coefficient * sign // common) for monomial, coefficient in dim.terms))
    return from_atom(Ramp(argument)) * common + (0 if sign > 0 else dim)


@lru_cache(maxsize=1 << 14)
def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    """A symbolic divisor must not be negative."""
    if isinstance(divisor, Expr):
        exact = divide_exactly(dividend, divisor)
        return from_atom(Floor(dividend, divisor)) if exact is None else exact
    if divisor < 0:
        return floor_divide(-dividend, -divisor)
    if isinstance(dividend, int) or divisor <= 1:
        return dividend // divisor if isinstance(dividend, int) and divisor else dividend
    whole = _from_terms({monomial: coefficient // divisor for monomial, coefficient in dividend.terms})
    rest = dividend - whole * divisor
    if isinstance(rest, int) or (lower_bound(rest) >= 0 and upper_bound(rest) < divisor):
        return whole
    common = math.gcd(divisor, *(coefficient for monomial, coefficient in rest.terms if monomial))
    if common > 1:
        reduced = _from_terms({monomial: coefficient // common for monomial, coefficient in rest.terms})
        return whole + floor_divide(reduced, divisor // common)
    for term in rest.terms:
        match term:
            case ((Floor(inner, int() as inner_divisor) as atom,), 1):
                return whole + floor_divide(inner + (rest - from_atom(atom)) * inner_divisor, inner_divisor * divisor)
    return whole + from_atom(Floor(rest, divisor))


def divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial that gives `dividend` when multiplied by `divisor`, if there is one."""
    if divisor == 0:
        return None
    leading, leading_coefficient = terms_of(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        monomial, coefficient = terms_of(dividend)[0]
        left = list(monomial)
        for atom in leading:
            if atom not in left:
                return None
            left.remove(atom)
        if coefficient % leading_coefficient:
            return None
        step = _from_terms({tuple(left): coefficient // leading_coefficient})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    if isinstance(dim, int) or dim.symbols.isdisjoint(values):
        return dim

    def atom_value(atom: Atom) -> Dim:
        match atom:
            case Symbol(name):
                return values[name] if name in values else from_atom(atom)
            case Floor(dividend, divisor):
                return floor_divide(substitute(dividend, values), substitute(divisor, values))
            case Ramp(argument):
                return ramp(substitute(argument, values))

    return with_atoms(dim, atom_value)


def with_atoms(dim: Dim, value: Callable[[Atom], Dim]) -> Dim:
    """`dim` with each of its outermost atoms replaced."""
    return total(product(map(value, monomial)) * coefficient for monomial, coefficient in terms_of(dim))


def atoms_in(dim: Dim) -> Iterator[Atom]:
    """At every depth."""
    for atom in (atom for monomial, _ in terms_of(dim) for atom in monomial):
        yield atom
        if not isinstance(atom, Symbol):
            for part in (atom.argument,) if isinstance(atom, Ramp) else (atom.dividend, atom.divisor):
                yield from atoms_in(part)


def value_of(dim: Dim, values: Mapping[str, int]) -> int:
    """`dim` as an integer, given all of its symbols."""
    result = substitute(dim, values)
    assert isinstance(result, int), f"{result} has no value"
    return result


def upper_bound(dim: Dim, limits: SymbolLimits | None = None) -> float:
    return -lower_bound(-dim, limits)


@lru_cache(maxsize=1 << 14)
def lower_bound(dim: Dim, limits: SymbolLimits | None = None) -> float:
    """A number that `dim` is never under; `-inf` when none is found.

    Without `limits` the search is shorter, and what it finds must stay as it is: it decides the canonical form of
    sizes, which the fingerprints of traced models cover, and so their saved snapshots. See `scope.Spelling`.
    """
    if isinstance(dim, int):
        return dim
    # From Python 3.12, `sum` compensates by subtracting infinities. That sets a flag, which NumPy reports as a warning.
    bound: float = 0
    for monomial, coefficient in dim.terms:
        bound += _term_range(monomial, coefficient, limits)[0]
    return max(bound, _bound_by_unwrapping(dim, limits))


def _bound_by_unwrapping(dim: Expr, limits: SymbolLimits | None) -> float:
    """Intervals forget that terms share symbols, so put the outermost ramp's or floor's argument in its place."""
    terms = {monomial: c for monomial, c in dim.terms if limits is not None or len(monomial) == 1}
    wrapped = dict.fromkeys(atom for monomial in terms for atom in monomial if not isinstance(atom, Symbol))
    if not 0 < len(wrapped) <= (_MOST_ATOMS_UNWRAPPED if limits is None else _MOST_ATOMS_UNWRAPPED_WITH_LIMITS):
        return -math.inf
    atom = max(wrapped, key=lambda atom: (len(atom.text), "" if limits is None else atom.text))
    terms = {monomial: c for monomial, c in terms.items() if atom in monomial}
    if any(monomial.count(atom) > 1 for monomial in terms):
        return -math.inf
    factor = _from_terms({tuple(a for a in monomial if a != atom): c for monomial, c in terms.items()})
    rest, is_positive = dim - factor * from_atom(atom), lower_bound(factor, limits) >= 0
    match atom:
        case Ramp(argument):
            either = lower_bound(rest, limits), lower_bound(rest + factor * argument, limits)
            return max(either) if is_positive else min(either)
        case Floor(dividend, int() as divisor) if is_positive or upper_bound(factor, limits) <= 0:
            scaled = lower_bound(rest * divisor + factor * (dividend - (divisor - 1) * is_positive), limits)
            return -_floor(-scaled, divisor)
    return -math.inf


def _term_range(monomial: Monomial, coefficient: int, limits: SymbolLimits | None) -> tuple[float, float]:
    low: float = coefficient
    high: float = coefficient
    for atom in monomial:
        corners = [a * b if a and b else 0 for a in (low, high) for b in _atom_range(atom, limits)]
        low, high = min(corners), max(corners)
    return low, high


def _atom_range(atom: Atom, limits: SymbolLimits | None) -> tuple[float, float]:
    match atom:
        case Symbol(name, signed):
            limit = dict(limits or ()).get(name, math.inf)
            return -limit if signed else 0, limit
        case Ramp(argument):
            return max(lower_bound(argument, limits), 0), max(upper_bound(argument, limits), 0)
        case Floor(dividend, divisor):
            low, high = lower_bound(dividend, limits), upper_bound(dividend, limits)
            if isinstance(divisor, int):
                return _floor(low, divisor), _floor(high, divisor)
            least = 1 if limits is None else max(lower_bound(divisor, limits), 1)
            return min(_floor(low, least), 0), max(_floor(high, least), 0)


def _floor(number: float, divisor: float) -> float:
    return number if math.isinf(number) else number // divisor


@lru_cache(maxsize=1 << 14)
def _add(a: Expr, b: Dim) -> Dim:
    terms = dict(a.terms)
    for monomial, coefficient in terms_of(b):
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return _from_terms(terms)


@lru_cache(maxsize=1 << 14)
def _multiply(a: Expr, b: Dim) -> Dim:
    if len(a.terms) * len(terms_of(b)) > _MOST_FACTORS:
        raise FormulaTooLong
    terms: dict[Monomial, int] = {}
    for left, left_coefficient in a.terms:
        for right, right_coefficient in terms_of(b):
            monomial = tuple(sorted(left + right, key=lambda atom: atom.text))
            terms[monomial] = terms.get(monomial, 0) + left_coefficient * right_coefficient
    return _from_terms(terms)


def _from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = [term for term in terms.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return terms.get((), 0)
    return Expr(tuple(sorted(kept, key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))))


def from_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def _atom_symbols(atom: Atom) -> frozenset[str]:
    match atom:
        case Symbol(name):
            return frozenset([name])
        case Floor(dividend, divisor):
            return symbols_of(dividend, divisor)
        case Ramp(argument):
            return argument.symbols


def _atom_length(atom: Atom) -> int:
    if isinstance(atom, Symbol):
        return 1
    parts = (atom.argument,) if isinstance(atom, Ramp) else (atom.dividend, atom.divisor)
    return 1 + sum(part.length for part in parts if isinstance(part, Expr))


def _operand_text(dim: Dim) -> str:
    atom = atom_of(dim)
    return atom.text if atom else str(dim) if isinstance(dim, int) else f"({dim})"
