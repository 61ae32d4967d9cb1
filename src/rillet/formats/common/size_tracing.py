"""Finds the elements of a small tensor that follow from shapes, where constant folding gives up.

Exporters join known sizes with data-dependent ones, and take sizes on detours through floats.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rillet.graph import Array, Dim, Node, dims, scope
from rillet.graph.graph import ancestry
from rillet.ops import Concat, Elementwise, Gather, ViewOp, Wire
from rillet.ops import elementwise as mini

MOST_ELEMENTS = 64
_LARGEST_WHOLE = 1 << 24  # float32 holds every integer up to this
_LARGEST_TERM = 1 << 10  # float32 multiplies sizes by such small binary fractions without rounding


@dataclass(frozen=True)
class Unknown:
    """An element that only running can tell."""

    wire: Wire
    index: int

    @property
    def scalar(self) -> Wire:
        return self.wire.reshape([-1])[self.index]


@dataclass(frozen=True)
class _Ratio:
    """The denominator is a power of two."""

    numerator: Dim
    denominator: int = 1


_Element: TypeAlias = _Ratio | Unknown


def trace_sizes(wire: Wire) -> list[Dim | Unknown]:
    """The flattened elements; nothing if there are too many, or their number is not known."""
    if not _is_small(wire):
        return []
    if (value := wire.symbolic_value) is not None:
        return list(value.flat)
    traced: dict[Wire, Array] = {}
    for node in ancestry([wire], _is_transparent):
        traced[node.output] = _trace(node, [traced[x] if x in traced else _leaf(x) for x in node.inputs])
    return [
        item if isinstance(item, Unknown) else item.numerator if item.denominator == 1 else Unknown(wire, index)
        for index, item in enumerate((traced[wire] if wire in traced else _leaf(wire)).flat)
    ]


def _is_small(wire: Wire) -> bool:
    return all(isinstance(dim, int) for dim in wire.shape) and dims.upper_bound(wire.size) <= MOST_ELEMENTS


def _holds_sizes(wire: Wire) -> bool:
    return _is_small(wire) and wire.dtype.kind in "if" and wire.dtype.itemsize >= 4


def _is_transparent(node: Node[Any]) -> bool:
    op = node.op
    moves = isinstance(op, ViewOp | Concat) or (isinstance(op, Gather) and node.inputs[1].value is not None)
    computes = isinstance(op, Elementwise) and op.function in _ARITHMETIC
    return (moves or computes) and not node.symbols and all(map(_holds_sizes, node.inputs + node.outputs))


def _shaped(elements: list[_Element], wire: Wire) -> Array:
    return np.array(elements, object).reshape([dims.value_of(dim, {}) for dim in wire.shape])


def _leaf(wire: Wire) -> Array:
    if (value := wire.symbolic_value) is not None:
        return _shaped([_Ratio(dim) for dim in value.flat], wire)
    elements: list[_Element] = [Unknown(wire, index) for index in range(dims.value_of(wire.size, {}))]
    for index, number in enumerate(() if wire.value is None else map(float, wire.value.flat)):
        if math.isfinite(number):
            numerator, denominator = number.as_integer_ratio()
            if max(abs(numerator), denominator) <= (_LARGEST_WHOLE if denominator == 1 else _LARGEST_TERM):
                elements[index] = _Ratio(numerator, denominator)
    return _shaped(elements, wire)


def _trace(node: Node[Any], operands: list[Array]) -> Array:
    op, output = node.op, node.output
    if isinstance(op, Gather):
        return op.eval([operands[0], np.asarray(node.inputs[1].value)])[0]
    if not isinstance(op, Elementwise):
        return np.asarray(op.eval(operands)[0], object)
    if op.function is mini.CAST and node.inputs[0].dtype.kind == "i" and output.dtype == np.int64:
        return operands[0]
    elements: list[_Element] = []
    for index, items in enumerate(zip(*(x.flat for x in np.broadcast_arrays(*operands)), strict=True)):
        result = _ARITHMETIC[op.function](*items) if all(isinstance(item, _Ratio) for item in items) else None
        if result and output.dtype.kind == "i":
            result = _truncated(result)
        elements.append(result or Unknown(output, index))
    return _shaped(elements, output)


def _reduced(numerator: Dim, denominator: int) -> _Ratio:
    common = math.gcd(denominator, *(coefficient for _, coefficient in dims.terms_of(numerator)))
    return _Ratio(numerator // common, denominator // common)


def _truncated(x: _Ratio) -> _Ratio:
    if x.denominator == 1:
        return x
    return _Ratio(scope.larger(x.numerator, 0) // x.denominator - scope.larger(-x.numerator, 0) // x.denominator)


def _sum(a: _Ratio, b: _Ratio, sign: int = 1) -> _Ratio:
    return _reduced(a.numerator * b.denominator + b.numerator * a.denominator * sign, a.denominator * b.denominator)


def _quotient(a: _Ratio, b: _Ratio) -> _Ratio | None:
    if not isinstance(b.numerator, int) or b.numerator <= 0 or b.numerator.bit_count() != 1:
        return None
    return _reduced(a.numerator * b.denominator, a.denominator * b.numerator)


_ARITHMETIC: dict[mini.MiniOp, Any] = {
    mini.CAST: lambda a: a,
    mini.ADD: _sum,
    mini.SUB: lambda a, b: _sum(a, b, -1),
    mini.MUL: lambda a, b: _reduced(a.numerator * b.numerator, a.denominator * b.denominator),
    mini.DIV: _quotient,
    mini.FLOOR: lambda a: _Ratio(a.numerator // a.denominator),
    mini.CEIL: lambda a: _Ratio(dims.ceil_divide(a.numerator, a.denominator)),
}
