"""Symbolic sizes as values in generated code."""

from __future__ import annotations

from collections.abc import Mapping

from rillet.codegen.ir.steps import Repeat
from rillet.codegen.llvm.builder import Builder, Index, Value
from rillet.graph import F64, Dim, dims


def enter_trip(k: Builder, loop: Repeat, trip: Index, symbols: dict[str, Index]) -> None:
    """Give the loop's counter and indices their values."""
    symbols[loop.counter] = trip
    for name, dim in loop.indices.items():
        symbols[name] = evaluate(k, dim, symbols)


def evaluate(k: Builder, dim: Dim, symbols: Mapping[str, Index], overflows: list[Value] | None = None) -> Index:
    """With `overflows`, each product adds to that list the condition under which it is too large to trust."""
    if isinstance(dim, int):
        return dim
    if overflows is not None:
        return _computed(k, dim, symbols, overflows)
    key = dim, *[symbols[name] for name in dim.symbols]
    if key not in k.formulas:
        k.formulas[key] = _computed(k, dim, symbols, None)
    return k.formulas[key]


def _computed(k: Builder, dim: Dim, symbols: Mapping[str, Index], overflows: list[Value] | None) -> Index:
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
