"""From a function of position back to wires."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from rillet.graph import Dim, DType, Expr, dims
from rillet.graph.dims import Atom, Floor, Ramp, Symbol
from rillet.ops.functions import maximum, where
from rillet.ops.positions.arithmetic import Value
from rillet.ops.positions.reals import Real
from rillet.ops.positions.trees import Select, Tree
from rillet.ops.wire import Wire, constant, from_sizes


@dataclass(frozen=True)
class Builder:
    """Evaluates trees at many positions at once. The results have a size of 1 where they do not vary."""

    values: Mapping[str, Dim]
    """Put in for symbols first, so that terms cancel before they become nodes."""
    wires: Mapping[str, Wire]
    """For the symbols that vary. They broadcast against each other."""

    def tree(self, tree: Tree[Value], dtype: DType) -> Wire:
        match tree:
            case Select(condition, then, otherwise):
                return where(self.dim(condition) >= 0, self.tree(then, dtype), self.tree(otherwise, dtype))
            case Real(numerator, denominator):
                return self.dim(numerator).astype(dtype) / denominator
            case Expr():
                return self.dim(tree).astype(dtype)
        assert tree is not None
        return constant(tree, dtype)

    def dim(self, dim: Dim) -> Wire:
        return self._sum(dims.substitute(dim, self.values))

    def _sum(self, dim: Dim) -> Wire:
        varying = []
        for monomial, factor in dims.terms_of(dim):
            term = dims.product(map(dims.from_atom, monomial)) * factor
            if not dims.symbols_of(term).isdisjoint(self.wires):
                varying.append(reduce(Wire.__mul__, map(self._atom, monomial)) * factor)
                dim -= term
        return reduce(Wire.__add__, [*varying, from_sizes(dim)])

    def _atom(self, atom: Atom) -> Wire:
        match atom:
            case Symbol(name):
                return self.wires[name] if name in self.wires else from_sizes(dims.from_atom(atom))
            case Floor(dividend, divisor):
                a, b = self._sum(dividend), maximum(self._sum(divisor), 1)
                return (a - a % b) / b
            case Ramp(argument):
                return maximum(self._sum(argument), 0)
