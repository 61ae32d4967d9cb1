"""Symbolic sizes in the generator: guesses at them while compiling, and their values in generated code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from rillet.codegen.llvm.builder import Builder
from rillet.codegen.llvm.values import Index, Value
from rillet.graph import Dim, Expr, Graph, dims
from rillet.graph.facts import F64

_LIKELY_LENGTH, _LONGEST_GUESS = 256, 1 << 18
_SHORTEST_CLIP, _SHORTEST_SIDE = 32, 8


class SizeHints:
    """Likely values of symbols. They steer tiling and layout, and never affect a result."""

    def __init__(self, graph: Graph) -> None:
        inner = dims.symbols_of(*(dim for wire in graph.inputs for dim in wire.shape[1:]))
        batches = dims.symbols_of(*(wire.shape[0] for wire in graph.inputs if wire.rank > 1)) - inner
        sizes = {dim for node in graph.nodes for wire in node.outputs for dim in wire.shape if isinstance(dim, Expr)}
        shortest = _SHORTEST_CLIP if len(inner) == 1 else _SHORTEST_SIDE
        self._likely = {name: _length_for(name, sizes, shortest) for name in inner} | dict.fromkeys(batches, 1)
        self._guessed: dict[Dim, int] = {}

    def __call__(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim not in self._guessed:
            values = {name: self._likely.get(name, _LIKELY_LENGTH) for name in dim.symbols}
            self._guessed[dim] = dims.value_of(dim, values) or 1
        return self._guessed[dim]


def _length_for(name: str, sizes: Iterable[Expr], shortest: int) -> int:
    """A network that shrinks an axis a lot, as from samples to frames, is meant for long inputs."""
    length = _LIKELY_LENGTH
    for size in (size for size in sizes if size.symbols == {name}):
        half, whole = (dims.value_of(size, {name: at}) for at in (_LONGEST_GUESS // 2, _LONGEST_GUESS))
        if whole > max(half, shortest):
            while dims.value_of(size, {name: length}) < shortest - 1:
                length *= 2
    return length


def evaluate(k: Builder, dim: Dim, symbols: Mapping[str, Index], overflows: list[Value] | None = None) -> Index:
    """With `overflows`, each product adds to that list the condition under which it is too large to trust."""

    def multiply(a: Index, b: Index) -> Index:
        if overflows is not None:
            overflows.append(k.intrinsic("fabs", k.value(a).to(F64) * k.value(b).to(F64)) > 2.0**56)
        return a * b

    def atom_value(atom: dims.Atom) -> Index:
        match atom:
            case dims.Symbol(name):
                return symbols[name]
            case dims.Ramp(argument):
                return k.larger(evaluate(k, argument, symbols, overflows), 0)
            case dims.Floor(dividend, divisor):
                top, bottom = k.value(evaluate(k, dividend, symbols, overflows)), evaluate(k, divisor, symbols)
                if dims.lower_bound(dividend) >= 0:
                    return top // bottom
                sign = top >> 63  # floor(n / d) == ~(~n / d) for a negative n
                return (top ^ sign) // bottom ^ sign

    result: Index = 0
    for monomial, coefficient in dims.terms_of(dim):
        term: Index = 1
        for i, atom in enumerate(monomial):
            term = multiply(term, atom_value(atom)) if i else atom_value(atom)
        result = result + (multiply(term, coefficient) if monomial and abs(coefficient) > 1 else term * coefficient)
    return result
