"""Dims as int64 arithmetic on vectors of one element, in the forms that the importer turns back into the same dims."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

from rillet.formats.onnx.saved_sizes import solve
from rillet.formats.onnx.writer.table import standard, vector
from rillet.graph import I64, Dim, Fact, dims
from rillet.ops import Sizes, Wire

_ONE_SIZE = Fact(I64, (1,))


def symbols_from(wires: Sequence[Wire], symbols: Iterable[str]) -> dict[str, Wire]:
    """The value of each of these symbols that the wires' shapes tell."""
    values = {}
    for found in solve([wire.shape for wire in wires], symbols):
        value = standard("Shape", _ONE_SIZE, wires[found.tensor], start=found.axis, end=found.axis + 1)
        value = value if found.rest == 0 else _apply("Sub", value, found.rest)
        values[found.symbol] = value if found.factor == 1 else _apply("Div", value, found.factor)
    return values


def lengths_from(wires: Sequence[Wire]) -> dict[Dim, Wire]:
    """The value of each quotient or ramp that some axis's length is, but for a factor and an offset."""
    values: dict[Dim, Wire] = {}
    for wire in wires:
        for axis, dim in enumerate(wire.shape):
            match dims.terms_of(dim):
                case (((dims.Floor() | dims.Ramp(),) as atoms, factor), *rest) if not any(m for m, _ in rest):
                    atom = dims.Expr(((atoms, 1),))
                    value = standard("Shape", _ONE_SIZE, wire, start=axis, end=axis + 1)
                    value = _apply("Sub", value, dim - atom * factor) if rest else value
                    values[atom] = value if factor == 1 else _apply("Div", value, factor)
    return values


def spell_sizes(op: Sizes, value_of: Callable[[dims.Symbol], Wire]) -> Wire:
    """One level of the expression. Its parts are `Sizes` again, so each is computed where its symbols are bound."""
    if len(op.values) == 1:
        flat = _spelled(op.values[0], value_of)
    else:
        flat = standard("Concat", Fact(I64, (len(op.values),)), *(vector([dim]) for dim in op.values), axis=0)
    return flat.reshape(op.shape).astype(op.dtype)


def _spelled(dim: Dim, value_of: Callable[[dims.Symbol], Wire]) -> Wire:
    match dims.atom_of(dim):
        case dims.Symbol() as symbol:
            return value_of(symbol)
        case dims.Ramp(argument):
            return _apply("Max", argument, 0)
        case dims.Floor(dividend, divisor):
            positive = divisor if dims.lower_bound(divisor) >= 1 else _apply("Max", divisor, 1)
            if dims.lower_bound(dividend) >= 0:
                return _apply("Div", dividend, positive)
            return _apply("Div", _apply("Sub", dividend, _apply("Mod", dividend, positive)), positive)  # Div truncates
    terms = dims.terms_of(dim)
    if isinstance(dim, int):
        return vector([dim])
    if len(terms) > 1:
        return _apply("Add", dims.Expr(terms[:-1]), dim - dims.Expr(terms[:-1]))
    ((monomial, coefficient),) = terms
    factors = [vector([dims.Expr((((atom,), 1),))]) for atom in monomial]
    return reduce(partial(_apply, "Mul"), factors + [vector([coefficient])] * (coefficient != 1))


def _apply(operator: str, *operands: Wire | Dim) -> Wire:
    return standard(operator, _ONE_SIZE, *(x if isinstance(x, Wire) else vector([x]) for x in operands))
