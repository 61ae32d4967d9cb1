"""Pointwise arithmetic, comparison and logic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from rillet.formats.common.operands import scalar
from rillet.formats.common.operators.pointwise import UNARY, is_infinite, modulo
from rillet.formats.common.refusals import choose
from rillet.formats.onnx.registry import importer
from rillet.graph import F64, is_float
from rillet.ops import Elementwise, MiniOp, Reshape, Wire, exp, where
from rillet.ops import elementwise as mini
from rillet.ops import functions as f
from rillet.ops.layers import trigonometry
from rillet.ops.layers.pointwise import is_nan, widened
from rillet.ops.layers.trigonometry import ARCTAN, arctan2

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def unary(name: str, function: Callable[[Wire], Wire]) -> None:
    @importer(name)
    def apply(x: Wire) -> Wire:
        return function(x)


def binary(name: str, function: Callable[[Wire, Wire], Wire]) -> None:
    @importer(name)
    def apply(a: Wire, b: Wire, *, broadcast: int = 0, axis: int | None = None) -> Wire:
        if broadcast and axis is not None:  # before opset 7, `axis` says where the axes of `b` begin
            b = b.reshape(b.shape + (1,) * (a.rank - a.axis(axis) - b.rank))
        return function(a, b)


def variadic(name: str, function: Callable[[Wire, Wire], Wire]) -> None:
    @importer(name)
    def apply(first: Wire, *others: Wire) -> Wire:
        return reduce(function, others, first)


def power(base: Wire, exponent: Wire) -> Wire:
    if base.dtype == exponent.dtype:
        return base**exponent
    working = F64 if is_float(exponent.dtype) and not is_float(base.dtype) else widened(base).dtype
    return (base.astype(working) ** exponent.astype(working)).astype(base.dtype)


for name, function in UNARY.items():
    unary(name, function)
unary("Neg", operator.neg)
unary("Not", operator.invert)
unary("BitwiseNot", operator.invert)
unary("Round", f.rint)
unary("Exp", exp)
unary("IsNaN", is_nan)
unary("Erf", lambda x: f.erf(x if is_float(x.dtype) else x.astype(F64)).astype(x.dtype))
unary("Sign", lambda x: where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, abs(x))))

unary("Atan", trigonometry.ARCTAN)

binary("Add", operator.add)
binary("Sub", operator.sub)
binary("Mul", operator.mul)
binary("Div", operator.truediv)
binary("Pow", power)
binary("Equal", Wire.equal)
binary("Less", operator.lt)
binary("LessOrEqual", operator.le)
binary("Greater", operator.gt)
binary("GreaterOrEqual", operator.ge)
for prefix in ("", "Bitwise"):
    binary(f"{prefix}And", operator.and_)
    binary(f"{prefix}Or", operator.or_)
    binary(f"{prefix}Xor", operator.xor)

variadic("Max", f.maximum)
variadic("Min", f.minimum)
variadic("Sum", operator.add)


@importer("Mean")
def mean(first: Wire, *others: Wire) -> Wire:
    return (reduce(Wire.__add__, map(widened, others), widened(first)) / (1 + len(others))).astype(first.dtype)


@importer("BitShift")
def bit_shift(x: Wire, amount: Wire, *, direction: str) -> Wire:
    return choose("direction", direction, {"LEFT": Wire.__lshift__, "RIGHT": Wire.__rshift__})(x, amount)


@importer("Where")
def select(condition: Wire, a: Wire, b: Wire) -> Wire:
    return _spelled_arctan2(condition, a, b) or where(condition, a, b)


@importer("Clip")
def clip_by_attributes(x: Wire, *, min: float = -_LARGEST_FLOAT, max: float = _LARGEST_FLOAT) -> Wire:
    return f.minimum(f.maximum(x, min), max)


@importer("Clip", since=11)
def clip_by_inputs(x: Wire, low: Wire | None, high: Wire | None) -> Wire:
    x = f.maximum(x, scalar(low)) if low else x
    return f.minimum(x, scalar(high)) if high else x


importer("Mod")(modulo)
importer("IsInf")(is_infinite)


def _spelled_arctan2(condition: Wire, then: Wire, otherwise: Wire) -> Wire | None:
    """PyTorch writes `where(x < 0, where(y > 0, t + pi, t - pi), t)` with `t = atan(y / x)`, which is NaN at 0 / 0."""
    match _operands(otherwise, ARCTAN), _operands(condition, mini.LESS), _operands(then, mini.WHERE):
        case [slope], [tested, zero], [is_upper, upper, lower] if _is_number(zero, 0):
            pass
        case _:
            return None
    match _operands(slope, mini.DIV), _operands(is_upper, mini.LESS, mini.LESS_EQUAL):
        case [y, x], [zero, other] if _is_number(zero, 0) and _are_same(x, tested) and _are_same(y, other):
            if _is_turned(upper, otherwise, math.pi) and _is_turned(lower, otherwise, -math.pi):
                return arctan2(widened(y), widened(x)).astype(x.dtype).with_rank(max(condition.rank, then.rank))
    return None


def _operands(wire: Wire, *functions: MiniOp) -> tuple[Wire, ...]:
    node = _without_leading_axes(wire).producer
    return node.inputs if isinstance(node.op, Elementwise) and node.op.function in functions else ()


def _is_turned(turned: Wire, angle: Wire, by: float) -> bool:
    if terms := _operands(turned, mini.ADD):
        return any(_are_same(x, angle) and _is_number(amount, by) for x, amount in (terms, terms[::-1]))
    terms = _operands(turned, mini.SUB)
    return bool(terms) and _are_same(terms[0], angle) and _is_number(terms[1], -by)


def _is_number(wire: Wire, number: float) -> bool:
    """As nearly as its own dtype or float32 can say it."""
    if (value := wire.value) is None or value.size != 1:
        return False
    return any(value == value.dtype.type(spelling) for spelling in (number, np.float32(number)))


def _are_same(a: Wire, b: Wire) -> bool:
    return _without_leading_axes(a) is _without_leading_axes(b)


def _without_leading_axes(wire: Wire) -> Wire:
    """Those that broadcasting has added."""
    if isinstance(wire.producer.op, Reshape):
        (source,) = wire.producer.inputs
        if wire.shape == (1,) * (wire.rank - source.rank) + source.shape:
            return _without_leading_axes(source)
    return wire
