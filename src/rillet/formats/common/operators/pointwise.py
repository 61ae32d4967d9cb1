"""Pointwise operators that mean the same in ONNX and TensorFlow."""

from __future__ import annotations

import math
from collections.abc import Callable

from rillet.graph import is_float
from rillet.ops import Wire, where
from rillet.ops import functions as f
from rillet.ops.layers import trigonometry
from rillet.ops.layers.pointwise import expm1, log1p, widened, with_sign_of


def modulo(a: Wire, b: Wire, *, fmod: int = 0) -> Wire:
    if fmod:
        return f.fmod(a, b)
    if not is_float(a.dtype):
        return a % b
    rest = f.fmod(a, b)
    return where(rest.equal(0), with_sign_of(abs(rest), b), where((rest < 0) ^ (b < 0), rest + b, rest))


def is_infinite(x: Wire, *, detect_negative: int = 1, detect_positive: int = 1) -> Wire:
    x = widened(x)
    return x.equal(-math.inf if detect_negative else math.nan) | x.equal(math.inf if detect_positive else math.nan)


def rounded_once(formula: Callable[[Wire], Wire]) -> Callable[[Wire], Wire]:
    """For a function of several steps, which narrow floats should not round between."""
    return lambda x: formula(widened(x)).astype(x.dtype)


UNARY: dict[str, Callable[[Wire], Wire]] = {
    "Abs": abs,
    "Floor": f.floor,
    "Ceil": f.ceil,
    "Sqrt": f.sqrt,
    "Reciprocal": lambda x: 1 / x,
    "Sin": f.sin,
    "Cos": f.cos,
    "Tanh": f.tanh,
    "Sigmoid": f.sigmoid,
    "Expm1": rounded_once(expm1),
    "Log1p": rounded_once(log1p),
    "Tan": rounded_once(lambda x: f.sin(x) / f.cos(x)),
    "Asin": rounded_once(trigonometry.arcsin),
    "Acos": rounded_once(trigonometry.arccos),
    "Sinh": rounded_once(trigonometry.sinh),
    "Cosh": rounded_once(trigonometry.cosh),
    "Asinh": rounded_once(trigonometry.arcsinh),
    "Acosh": rounded_once(trigonometry.arccosh),
    "Atanh": rounded_once(trigonometry.arctanh),
}
"""By the name that both formats use."""
