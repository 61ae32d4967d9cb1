"""Pointwise arithmetic, comparison and logic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from rillet.formats.common.operands import scalar
from rillet.formats.common.refusals import choose
from rillet.formats.onnx.idioms import spelled_arctan2
from rillet.formats.onnx.registry import importer
from rillet.graph.facts import F64, is_float
from rillet.ops import Wire
from rillet.ops import functions as f
from rillet.ops.functions import exp, sqrt, where
from rillet.ops.layers import trigonometry
from rillet.ops.layers.pointwise import expm1, is_nan, log1p, widened, with_sign_of

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def unary(name: str, function: Callable[[Wire], Wire]) -> None:
    @importer(name)
    def apply(x: Wire) -> Wire:
        return function(x)


def formula(name: str, function: Callable[[Wire], Wire]) -> None:
    """For a function of several steps, which narrow floats should not round between."""
    unary(name, lambda x: function(widened(x)).astype(x.dtype))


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


unary("Abs", abs)
unary("Neg", operator.neg)
unary("Not", operator.invert)
unary("BitwiseNot", operator.invert)
unary("Floor", f.floor)
unary("Ceil", f.ceil)
unary("Round", f.rint)
unary("Sqrt", sqrt)
unary("Exp", exp)
unary("Sin", f.sin)
unary("Cos", f.cos)
unary("Tanh", f.tanh)
unary("Sigmoid", f.sigmoid)
unary("IsNaN", is_nan)
unary("Reciprocal", lambda x: 1 / x)
unary("Erf", lambda x: f.erf(x if is_float(x.dtype) else x.astype(F64)).astype(x.dtype))
unary("Sign", lambda x: where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, abs(x))))

formula("Expm1", expm1)
formula("Log1p", log1p)
formula("Tan", lambda x: f.sin(x) / f.cos(x))
unary("Atan", trigonometry.ARCTAN)
formula("Asin", trigonometry.arcsin)
formula("Acos", trigonometry.arccos)
formula("Sinh", trigonometry.sinh)
formula("Cosh", trigonometry.cosh)
formula("Asinh", trigonometry.arcsinh)
formula("Acosh", trigonometry.arccosh)
formula("Atanh", trigonometry.arctanh)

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


@importer("Mod")
def modulo(a: Wire, b: Wire, *, fmod: int = 0) -> Wire:
    if fmod:
        return f.fmod(a, b)
    if not is_float(a.dtype):
        return a % b
    rest = f.fmod(a, b)
    return where(rest.equal(0), with_sign_of(abs(rest), b), where((rest < 0) ^ (b < 0), rest + b, rest))


@importer("BitShift")
def bit_shift(x: Wire, amount: Wire, *, direction: str) -> Wire:
    return choose("direction", direction, {"LEFT": Wire.__lshift__, "RIGHT": Wire.__rshift__})(x, amount)


@importer("IsInf")
def is_infinite(x: Wire, *, detect_negative: int = 1, detect_positive: int = 1) -> Wire:
    x = widened(x)
    return x.equal(-math.inf if detect_negative else math.nan) | x.equal(math.inf if detect_positive else math.nan)


@importer("Where")
def select(condition: Wire, a: Wire, b: Wire) -> Wire:
    return spelled_arctan2(condition, a, b) or where(condition, a, b)


@importer("Clip")
def clip_by_attributes(x: Wire, *, min: float = -_LARGEST_FLOAT, max: float = _LARGEST_FLOAT) -> Wire:
    return f.minimum(f.maximum(x, min), max)


@importer("Clip", since=11)
def clip_by_inputs(x: Wire, low: Wire | None, high: Wire | None) -> Wire:
    x = f.maximum(x, scalar(low)) if low else x
    return f.minimum(x, scalar(high)) if high else x
