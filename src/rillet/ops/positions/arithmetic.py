"""Pointwise operators on single elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from rillet.graph import Dim, DType, Expr, dims
from rillet.graph.facts import BOOL, is_float
from rillet.ops.elementwise import Elementwise
from rillet.ops.positions.reals import Real
from rillet.ops.positions.regions import Region
from rillet.ops.positions.trees import Tree, bind, bind_all, choose, larger, mapped, quotient, select, smaller

Value: TypeAlias = Dim | float | Real | None
"""An element. Integers are dims, and booleans are 0 or 1. A `float` is a constant, and None is not known."""
Trust: TypeAlias = Callable[[Real, Region], bool]
"""Whether a float may be taken for its ratio in a comparison, or in rounding to a whole number."""

_MOST_BITS = 6


def is_zero(region: Region, a: Dim) -> Tree[Dim]:
    return select(region, a, lambda r: choose(r, -a, 1, 0), lambda _: 0)


def _truncated(region: Region, a: Dim, b: Dim) -> Tree[Dim | None]:
    if isinstance(b, int) and b < 0:
        a, b = -a, -b
    if not region.proves(b - 1):
        return None

    def towards_zero(parts: list[Dim], part: Region) -> Tree[Dim]:
        return bind_all([quotient(part, x, b) for x in parts], part, lambda q, _: q[0] - q[1])

    return bind_all([larger(region, a, 0), larger(region, -a, 0)], region, towards_zero)


def _bitwise(a: Dim, b: Dim, sums: int, overlaps: int) -> Dim | None:
    """`sums * (a + b) + overlaps * (a & b)`, if one of the two is a small constant."""
    mask, x = (a, b) if isinstance(a, int) else (b, a)
    if not (isinstance(mask, int) and 0 <= mask < 1 << _MOST_BITS):
        return None
    both = dims.total(x // (1 << bit) % 2 * (1 << bit) for bit in range(_MOST_BITS) if mask >> bit & 1)
    return (a + b) * sums + both * overlaps


def _power_of_two(bits: Dim) -> int:
    """0 if it is not known."""
    return 1 << bits if isinstance(bits, int) and 0 <= bits < 31 else 0


_INTEGERS: dict[str, Callable[..., Tree[Dim | None]]] = {
    "add": lambda r, a, b: a + b,
    "sub": lambda r, a, b: a - b,
    "mul": lambda r, a, b: a * b,
    "neg": lambda r, a: -a,
    "abs": lambda r, a: larger(r, a, -a),
    "max": larger,
    "min": smaller,
    "div": _truncated,
    "fmod": lambda r, a, b: mapped(_truncated(r, a, b), lambda q: None if q is None else a - q * b),
    "mod": lambda r, a, b: mapped(quotient(r, a, b), lambda q: a - q * b) if r.proves(b - 1) else None,
    "and": lambda r, a, b: _bitwise(a, b, 0, 1),
    "or": lambda r, a, b: _bitwise(a, b, 1, -1),
    "xor": lambda r, a, b: _bitwise(a, b, 1, -2),
    "shift_left": lambda r, a, b: a * scale if (scale := _power_of_two(b)) else None,
    "shift_right": lambda r, a, b: quotient(r, a, scale) if (scale := _power_of_two(b)) else None,
    "less": lambda r, a, b: choose(r, b - a - 1, 1, 0),
    "less_equal": lambda r, a, b: choose(r, b - a, 1, 0),
    "equal": lambda r, a, b: is_zero(r, a - b),
}
_REALS: dict[str, Callable[..., Real | None]] = {
    "add": Real.plus,
    "sub": lambda a, b: a.plus(-b),
    "mul": Real.times,
    "div": Real.over,
}


def applied(op: Elementwise, operands: Sequence[Value], dtype: DType, region: Region, trust: Trust) -> Tree[Value]:
    """`op`, which is no `where`, on elements of `dtype`."""
    if op.function.formula:  # a user's mini-op may have any name
        return None
    name, result = op.function.name, BOOL if op.function.signature == "predicate" else op.to or dtype
    if all(isinstance(x, int | float) for x in operands):
        with np.errstate(all="ignore"):
            return number(op.eval([np.array(x).astype(dtype) for x in operands])[0])
    if is_float(dtype):
        reals = [real for x in operands if isinstance(real := Real.of(x) if isinstance(x, float) else x, Real)]
        return _on_reals(name, reals, result, region, trust) if len(reals) == len(operands) else None
    integers = [x for x in operands if isinstance(x, int | Expr)]
    if name == "cast":
        return _converted(integers[0], result, region)
    found = _INTEGERS[name](region, *integers) if name in _INTEGERS else None
    return found if result == BOOL else bind(found, region, lambda x, part: _converted(x, result, part))


def number(element: np.ndarray | np.generic) -> int | float:
    return float(element) if is_float(element.dtype) else int(element)


def _converted(x: Dim | None, dtype: DType, region: Region) -> Tree[Value]:
    """An integer in this dtype. As with sizes, 32 signed bits are taken to be enough, but for large constants."""
    if x is None:
        return None
    if dtype == BOOL:
        return mapped(is_zero(region, x), lambda zero: 1 - zero)
    if is_float(dtype):
        return Real(x).stored(dtype, region)
    if dtype.kind not in "iu":
        return None
    limits = np.iinfo(dtype)
    if dtype.kind == "i" and dtype.itemsize >= 4:
        return x if all(abs(factor) <= limits.max // 2 for _, factor in dims.terms_of(x)) else None
    return x if region.proves(x - limits.min) and region.proves(limits.max - x) else None


def _on_reals(name: str, operands: Sequence[Real], result: DType, region: Region, trust: Trust) -> Tree[Value]:
    a, b = operands[0], operands[-1]

    def stored(x: Real | None) -> Real | None:
        return x and x.stored(result, region)

    def whole(found: Tree[Dim]) -> Tree[Value]:
        return mapped(found, lambda x: float(x) if isinstance(x, int) else Real(x)) if trust(a, region) else None

    if name == "div" and isinstance(b.numerator, Expr) and region.proves(b.numerator - 1):
        ratio = a.over_multiple(b)
        return stored(ratio) if ratio and trust(ratio, region) else None
    if name in _REALS:
        return stored(_REALS[name](a, b))
    match name:
        case "cast" if is_float(result):
            return stored(a)
        case "cast" if result == BOOL:
            return _converted(a.numerator, BOOL, region) if trust(a, region) else None
        case "cast":
            found = _truncated(region, a.numerator, a.denominator) if trust(a, region) else None
            return bind(found, region, lambda x, part: _converted(x, result, part))
        case "neg":
            return -a
        case "abs":
            return mapped(larger(region, a.numerator, -a.numerator), lambda x: replace(a, numerator=x))
        case "floor":
            return whole(quotient(region, a.numerator, a.denominator))
        case "ceil":
            return whole(quotient(region, a.numerator + a.denominator - 1, a.denominator))
        case "round" if a.is_whole:
            return a
        case "less" | "less_equal" | "equal" if (gap := a.plus(-b)) and trust(gap, region):
            return _INTEGERS[name](region, gap.numerator, 0)
        case "max" | "min" | "fmod" if a.is_binary and b.is_binary:
            both = Real(0, a.denominator * b.denominator, a.limits | b.limits)
            found = _INTEGERS[name](region, a.numerator * b.denominator, b.numerator * a.denominator)
            return mapped(found, lambda x: None if x is None else replace(both, numerator=x))
    return None
