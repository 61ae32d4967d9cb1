"""The most that a size can be, given a bound on each of its symbols."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from rillet.graph import CompileError, Dim, Expr, Graph, dims

Range: TypeAlias = tuple[float, float]

_LARGEST_BOUND = (1 << 31) - 1
_MOST_ATOMS_UNWRAPPED = 6  # each one may double the search


class Bounds:
    """A size of the inputs is bounded under its own name, and one that data decides under its node's."""

    def __init__(self, graph: Graph, arguments: Sequence[str], stated: Mapping[str, int]) -> None:
        if not isinstance(stated, Mapping):
            raise CompileError(f'bounds must be a dict such as {{"T": 1000}}, not {stated!r}.')
        self._binders = {name: node.origin for node in graph.walk() for name in node.op.binds}
        known = dict.fromkeys([*arguments, *([] if graph.pulsing else self._binders.values())])
        for name, bound in stated.items():
            if name not in known:
                listed = ", ".join(f'"{other}"' for other in known) or "nothing"
                raise CompileError(f'"{name}" is no size of this model. It takes bounds for {listed}.')
            if not isinstance(bound, numbers.Integral) or not 0 <= int(bound) <= _LARGEST_BOUND:
                raise CompileError(f'the bound of "{name}" must be a whole number from 0 to 2^31 - 1, not {bound!r}.')
        if missing := [name for name in arguments if name not in stated]:
            example = ", ".join(f'"{name}": ...' for name in missing)
            raise CompileError(
                "cannot export a model whose sizes have no limit: its memory is set aside ahead of any call. "
                f"Give bounds={{{example}}}, or load it with inputs={{...}} that fix those sizes."
            )
        keys = {name: name for name in arguments} | self._binders
        self.limits = {symbol: int(stated[key]) for symbol, key in keys.items() if key in stated}

    def most(self, dim: Dim, further: Mapping[str, int] | None = None) -> int:
        """Never too little, and exact for a size that only grows with its symbols."""
        found = largest(dim, {**self.limits, **(further or {})})
        if found == math.inf:
            node = min(self._binders.get(name, name) for name in dims.symbols_of(dim) - self.limits.keys())
            raise CompileError(
                f'cannot export "{node}": it takes a size from the data, and memory is set aside ahead of any call. '
                f'Give the most that this size can be, as bounds={{"{node}": ...}}.'
            )
        return max(int(found), 0)

    def most_elements(self, shape: Sequence[Dim], further: Mapping[str, int] | None = None) -> int:
        return math.prod(self.most(dim, further) for dim in shape)


def largest(dim: Dim, limits: Mapping[str, int]) -> float:
    """A number that `dim` is never over, while no symbol is further from 0 than its limit."""
    bound = _range(dim, limits)[1]
    # Ranges forget that terms share symbols, so also unwrap the outermost atom and look again.
    wrapped = {atom for monomial, _ in dims.terms_of(dim) for atom in monomial if not isinstance(atom, dims.Symbol)}
    if not 0 < len(wrapped) <= _MOST_ATOMS_UNWRAPPED:
        return bound
    atom = max(wrapped, key=lambda atom: (len(atom.text), atom.text))
    terms = [(monomial, coefficient) for monomial, coefficient in dims.terms_of(dim) if atom in monomial]
    if any(monomial.count(atom) > 1 for monomial, _ in terms):
        return bound
    factor = dims.total(dims.product(_as_dim(a) for a in monomial if a != atom) * c for monomial, c in terms)
    rest, (low, high) = dim - factor * _as_dim(atom), _range(factor, limits)
    match atom:
        case dims.Ramp(argument):
            either = largest(rest, limits), largest(rest + factor * argument, limits)
            return min(bound, min(either) if high <= 0 else max(either))
        case dims.Floor(dividend, int() as divisor) if low >= 0 or high <= 0:
            scaled = largest(rest * divisor + factor * (dividend - (divisor - 1) * (low < 0)), limits)
            return min(bound, _floor(scaled, divisor))
    return bound


def _as_dim(atom: dims.Atom) -> Dim:
    return Expr((((atom,), 1),))


def _floor(number: float, divisor: float) -> float:
    return number if math.isinf(number) else number // divisor


def _range(dim: Dim, limits: Mapping[str, int]) -> Range:
    ranges = []
    for monomial, coefficient in dims.terms_of(dim):
        corners: list[float] = [coefficient]
        for atom in monomial:
            ends = min(corners), max(corners)
            corners = [a * b if a and b else 0 for a in ends for b in _atom_range(atom, limits)]
        ranges.append((min(corners), max(corners)))
    return sum(low for low, _ in ranges), sum(high for _, high in ranges)


def _atom_range(atom: dims.Atom, limits: Mapping[str, int]) -> Range:
    match atom:
        case dims.Symbol(name, signed):
            limit = limits.get(name, math.inf)
            return -limit if signed else 0, limit
        case dims.Ramp(argument):
            low, high = _range(argument, limits)
            return max(low, 0), max(high, 0)
        case dims.Floor(dividend, divisor):
            low, high = _range(dividend, limits)
            if isinstance(divisor, int):
                return _floor(low, divisor), _floor(high, divisor)
            least = max(_range(divisor, limits)[0], 1)
            return min(_floor(low, least), 0), max(_floor(high, least), 0)
