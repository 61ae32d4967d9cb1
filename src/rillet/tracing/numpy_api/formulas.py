"""NumPy's ufuncs on wires of one dtype, by name."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from rillet.graph import BOOL, is_float
from rillet.ops import Wire, cos, exp, fmod, log, maximum, minimum, sin, sqrt, where
from rillet.ops import functions as f
from rillet.ops.layers import trigonometry
from rillet.ops.layers.pointwise import arctan, expm1, is_nan, is_negative, log1p
from rillet.ops.layers.trigonometry import arctan2


def _copy_sign(x: Wire, sign: Wire) -> Wire:
    return where(is_negative(sign), -abs(x), abs(x))


def _rounds_up(rest: Wire, divisor: Wire) -> Wire:
    """Whether the quotient that left `rest` was rounded up on its way towards zero."""
    return ~rest.equal(0) & ((rest < 0) ^ (divisor < 0))


def _remainder(a: Wire, b: Wire) -> Wire:
    if not is_float(a.dtype):
        return a % b
    rest = fmod(a, b)
    return where(rest.equal(0), _copy_sign(rest, b), where(_rounds_up(rest, b), rest + b, rest))


def _floor_divide(a: Wire, b: Wire) -> Wire:
    """Not `floor(a / b)`, which rounds first: 1 // 0.1 is 9."""
    rest = fmod(a, b)
    if not is_float(a.dtype):
        return a / b - _rounds_up(rest, b).astype(a.dtype)
    return where(b.equal(0), a / b, f.rint((a - rest) / b - _rounds_up(rest, b).astype(a.dtype)))


def _sign(x: Wire) -> Wire:
    flat = where(is_nan(x), x, 0)
    return where(x > 0, 1, flat if x.dtype.kind == "u" else where(x < 0, -1, flat))


def _is_infinite(x: Wire) -> Wire:
    return abs(x).equal(math.inf) if is_float(x.dtype) else f.full(x.shape, False, BOOL)


def hypot(a: Wire, b: Wire) -> Wire:
    """Scaled, so that the squares neither overflow nor vanish. At zero its gradient is 0."""
    large, small = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    ratio = small / where(large.equal(0), 1, large)
    return where(_is_infinite(a) | _is_infinite(b), math.inf, large * sqrt(ratio * ratio + 1))


def _log_add_exp(a: Wire, b: Wire) -> Wire:
    return where(a.equal(b), (a + b) * 0.5 + math.log(2), maximum(a, b) + log1p(exp(-abs(a - b))))


def _cube_root(x: Wire) -> Wire:
    """A step of Newton's makes up for the rounding of 1/3."""
    root = abs(x) ** (1 / 3)
    return where(x.equal(0) | _is_infinite(x), x, _copy_sign(root + (abs(x) / (root * root) - root) / 3, x))


def _truncated(x: Wire) -> Wire:
    return where(x < 0, f.ceil(x), f.floor(x))


def _on_floats(function: Callable[[Wire], Wire]) -> Callable[[Wire], Wire]:
    return lambda x: function(x) if is_float(x.dtype) else x


def _ordered(compare: Callable[[Wire, Wire], Wire]) -> Callable[[Wire, Wire], Wire]:
    return lambda a, b: compare(a.astype("u1"), b.astype("u1")) if a.dtype == BOOL else compare(a, b)


REAL: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a | b if a.dtype == BOOL else a + b,
    "subtract": operator.sub,
    "multiply": lambda a, b: a & b if a.dtype == BOOL else a * b,
    "divide": operator.truediv,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "divmod": lambda a, b: (_floor_divide(a, b), _remainder(a, b)),
    "fmod": fmod,
    "power": operator.pow,
    "float_power": operator.pow,
    "negative": operator.neg,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "absolute": lambda x: x if x.dtype.kind in "bu" else abs(x),
    "fabs": abs,
    "sign": _sign,
    "copysign": _copy_sign,
    "signbit": is_negative,
    "modf": lambda x: (_copy_sign(where(_is_infinite(x), 0, x - _truncated(x)), x), _truncated(x)),
    "heaviside": lambda x, half: where(x.equal(0), half, maximum(_sign(x), 0)),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "cbrt": _cube_root,
    "hypot": hypot,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: where(is_nan(a), b, where(is_nan(b), a, maximum(a, b))),
    "fmin": lambda a, b: where(is_nan(a), b, where(is_nan(b), a, minimum(a, b))),
    "floor": _on_floats(f.floor),
    "ceil": _on_floats(f.ceil),
    "trunc": _on_floats(_truncated),
    "rint": f.rint,
    "exp": exp,
    "exp2": lambda x: f.full((), 2, x.dtype) ** x,
    "expm1": expm1,
    "log": log,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "log1p": log1p,
    "logaddexp": _log_add_exp,
    "logaddexp2": lambda a, b: _log_add_exp(a * math.log(2), b * math.log(2)) / math.log(2),
    "sin": sin,
    "cos": cos,
    "tan": lambda x: sin(x) / cos(x),
    "arcsin": trigonometry.arcsin,
    "arccos": trigonometry.arccos,
    "arctan": arctan,
    "arctan2": arctan2,
    "sinh": trigonometry.sinh,
    "cosh": trigonometry.cosh,
    "tanh": f.tanh,
    "arcsinh": trigonometry.arcsinh,
    "arccosh": trigonometry.arccosh,
    "arctanh": trigonometry.arctanh,
    "deg2rad": lambda x: x * (math.pi / 180),
    "radians": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "degrees": lambda x: x * (180 / math.pi),
    "equal": Wire.equal,
    "not_equal": lambda a, b: ~a.equal(b),
    "less": _ordered(operator.lt),
    "less_equal": _ordered(operator.le),
    "greater": _ordered(operator.gt),
    "greater_equal": _ordered(operator.ge),
    "isnan": is_nan,
    "isinf": _is_infinite,
    "isfinite": lambda x: ~(is_nan(x) | _is_infinite(x)),
    "logical_and": lambda a, b: a.astype(BOOL) & b.astype(BOOL),
    "logical_or": lambda a, b: a.astype(BOOL) | b.astype(BOOL),
    "logical_xor": lambda a, b: a.astype(BOOL) ^ b.astype(BOOL),
    "logical_not": lambda x: ~x.astype(BOOL),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "matmul": lambda a, b: counting(f.matmul, a, b),
    "erf": f.erf,  # SciPy's, as is the next
    "expit": f.sigmoid,
}


def counting(product: Callable[[Wire, Wire], Wire], a: Wire, b: Wire) -> Wire:
    """A sum of products, which for bools is whether any is true."""
    return product(a.astype("i8"), b.astype("i8")) > 0 if a.dtype == BOOL else product(a, b)


def complex_product(product: Callable[[Wire, Wire], Wire], a: Wire, b: Wire, c: Wire, d: Wire) -> tuple[Wire, Wire]:
    """(a + bi) (c + di)"""
    return product(a, c) - product(b, d), product(a, d) + product(b, c)


def _complex_quotient(a: Wire, b: Wire, c: Wire, d: Wire) -> tuple[Wire, Wire]:
    scale = maximum(abs(c), abs(d))
    c, d = c / scale, d / scale
    real, imaginary = complex_product(operator.mul, a, b, c, -d)
    norm = (c * c + d * d) * scale
    return real / norm, imaginary / norm


COMPLEX: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, c, d: (a + c, b + d),
    "subtract": lambda a, b, c, d: (a - c, b - d),
    "multiply": lambda *parts: complex_product(operator.mul, *parts),
    "matmul": lambda *parts: complex_product(f.matmul, *parts),
    "divide": _complex_quotient,
    "square": lambda a, b: complex_product(operator.mul, a, b, a, b),
    "negative": lambda a, b: (-a, -b),
    "positive": lambda a, b: (a, b),
    "conjugate": lambda a, b: (a, -b),
    "absolute": hypot,
    "exp": lambda a, b: (exp(a) * cos(b), exp(a) * sin(b)),
    "log": lambda a, b: (log(hypot(a, b)), arctan2(b, a)),
    "equal": lambda a, b, c, d: a.equal(c) & b.equal(d),
    "not_equal": lambda a, b, c, d: ~(a.equal(c) & b.equal(d)),
    "isnan": lambda a, b: is_nan(a) | is_nan(b),
}
"""Each takes the real and the imaginary part of each operand."""
