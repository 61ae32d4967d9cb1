"""Pointwise arithmetic, comparison, logic and activations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from rillet.formats.common.operators.pointwise import UNARY, is_infinite, modulo, rounded_once
from rillet.formats.common.refusals import unsupported
from rillet.formats.common.tf_dialect.registry import ALL, FIRST, importer
from rillet.formats.common.tf_dialect.values import Complex, describe
from rillet.formats.common.widening import file_cast
from rillet.graph import F32, DType, is_float, scope
from rillet.ops import Wire, full, sqrt, where
from rillet.ops import functions as f
from rillet.ops.layers import activations, trigonometry
from rillet.ops.layers.pointwise import arctan, clip, is_nan, log1p, reinterpreted, softplus, widened


def unary(names: str, function: Callable[[Wire], Wire], linear: slice | None = None) -> None:
    @importer(*names.split(), linear=linear)
    def apply(x: Wire) -> Wire:
        return function(x)


def binary(names: str, function: Callable[[Wire, Wire], Wire], linear: slice | None = None) -> None:
    @importer(*names.split(), linear=linear)
    def apply(a: Wire, b: Wire) -> Wire:
        return function(a, b)


def floor_divide(a: Wire, b: Wire) -> Wire:
    return f.floor(a / b) if is_float(a.dtype) else (a - a % b) / b


def truncated(x: Wire) -> Wire:
    return where(x < 0, f.ceil(x), f.floor(x)) if is_float(x.dtype) else x


def complementary_erf(x: Wire) -> Wire:
    """In the tail, where `1 - erf(x)` has no digits left, a continued fraction."""
    fraction = x
    for term in range(16 if x.dtype == F32 else 60, 0, -1):
        fraction = x + (term / 2) / fraction
    return where(x > 1.75, f.exp(-x * x) / (fraction * math.sqrt(math.pi)), 1 - f.erf(x))


for name, function in UNARY.items():
    unary(name, function)
unary("Neg", operator.neg, FIRST)
unary("LogicalNot Invert", operator.invert)
unary("Round Rint", lambda x: f.rint(x) if is_float(x.dtype) else x)
unary("Sign", lambda x: where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, x)))
unary("Square", lambda x: x * x)
unary("Inv", UNARY["Reciprocal"])
unary("Log", f.log)
unary("Erf", f.erf)
unary("IsNan", is_nan)
unary("IsInf", is_infinite)
unary("IsFinite", lambda x: abs(widened(x)) < math.inf)
unary("Relu", activations.relu)
unary("Relu6", lambda x: clip(x, 0, 6))
unary("Elu", activations.elu)
unary("Selu", activations.selu)
unary("Softsign", activations.softsign)

unary("Rsqrt", rounded_once(lambda x: 1 / sqrt(x)))
unary("Softplus", rounded_once(softplus))
unary("Erfc", rounded_once(complementary_erf))
unary("Atan", rounded_once(arctan))

binary("Add AddV2", operator.add, ALL)
binary("Sub", operator.sub, ALL)
binary("FloorDiv", floor_divide)
binary("TruncateDiv", lambda a, b: truncated(a / b))
binary("FloorMod", modulo)
binary("Mod TruncateMod", f.fmod)
binary("Pow", operator.pow)
binary("Maximum", f.maximum)
binary("Minimum", f.minimum)
binary("SquaredDifference", lambda a, b: (difference := a - b) * difference)
binary("DivNoNan", lambda a, b: where(b.equal(0), 0, a / b))
binary("MulNoNan", lambda a, b: where(b.equal(0), 0, a * b))
binary("Xdivy", lambda a, b: where(a.equal(0), 0, a / b))
binary("Xlogy", lambda a, b: where(a.equal(0), 0, a * f.log(b)))
binary("Xlog1py", lambda a, b: where(a.equal(0), 0, a * log1p(b)))
binary("Atan2", lambda y, x: trigonometry.arctan2(widened(y), widened(x)).astype(x.dtype))
binary("Less", operator.lt)
binary("LessEqual", operator.le)
binary("Greater", operator.gt)
binary("GreaterEqual", operator.ge)
binary("LogicalAnd BitwiseAnd", operator.and_)
binary("LogicalOr BitwiseOr", operator.or_)
binary("BitwiseXor", operator.xor)
binary("LeftShift", lambda x, n: x << clip(n, 0, 8 * x.dtype.itemsize - 1))
binary("RightShift", lambda x, n: x >> clip(n, 0, 8 * x.dtype.itemsize - 1))


@importer("AddN", "AccumulateNV2", linear=ALL)
def total(*terms: Wire, shape: object = None) -> Wire:
    return reduce(Wire.__add__, terms)


@importer("Mul")
def multiply(a: Wire | Complex, b: Wire | Complex) -> Wire | Complex:
    if isinstance(a, Wire) and isinstance(b, Wire):
        return a * b
    a, b = _complex_pair(a, b)
    return Complex(a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real)


@importer("RealDiv", "Div")
def divide(a: Wire | Complex, b: Wire | Complex) -> Wire | Complex:
    if isinstance(a, Wire) and isinstance(b, Wire):
        return a / b
    a, b = _complex_pair(a, b)
    real, imaginary = (part / magnitude(b) for part in (b.real, b.imaginary))
    return multiply(a, Complex(real / magnitude(b), -imaginary / magnitude(b)))


def _complex_pair(a: Wire | Complex, b: Wire | Complex) -> tuple[Complex, Complex]:
    if isinstance(a, Wire) or isinstance(b, Wire):
        raise scope.refuse(f"cannot combine {describe(a)} with {describe(b)}")
    return a, b


@importer("Exp")
def exponential(x: Wire | Complex) -> Wire | Complex:
    if isinstance(x, Wire):
        return f.exp(x)
    return Complex(f.exp(x.real) * f.cos(x.imaginary), f.exp(x.real) * f.sin(x.imaginary))


@importer("Complex")
def from_parts(real: Wire, imaginary: Wire) -> Complex:
    shape = (real + imaginary).shape
    return Complex(real.broadcast_to(shape), imaginary.broadcast_to(shape))


def _of_complex(function: Callable[[Wire, Wire], Wire | Complex], x: Complex) -> Wire | Complex:
    return function(x.real, x.imaginary)


importer("Real")(partial(_of_complex, lambda real, imaginary: real))
importer("Imag")(partial(_of_complex, lambda real, imaginary: imaginary))
importer("Conj")(partial(_of_complex, lambda real, imaginary: Complex(real, -imaginary)))
importer("Angle")(partial(_of_complex, lambda real, imaginary: trigonometry.arctan2(imaginary, real)))


@importer("ComplexAbs")
def magnitude(x: Complex) -> Wire:
    return sqrt(x.real * x.real + x.imaginary * x.imaginary)


@importer("Cast")
def cast(x: Wire | Complex, *, DstT: DType, Truncate: bool = False) -> Wire | Complex:
    real = x if isinstance(x, Wire) else x.real
    if DstT.hasobject or (Truncate and is_float(DstT) and DstT.itemsize < real.dtype.itemsize):
        raise unsupported("it casts to a type that is not a plain number, or by truncating")
    if DstT.kind != "c":
        return file_cast(real, DstT)
    real = real.astype(f"f{DstT.itemsize // 2}")
    return Complex(real, full(real.shape, 0, real.dtype) if isinstance(x, Wire) else x.imaginary.astype(real.dtype))


@importer("Bitcast")
def bitcast(x: Wire, *, type: DType) -> Wire:
    if type.itemsize != x.dtype.itemsize or type.kind in "Oc":
        raise unsupported(f"it cannot take the bits of {x.dtype} as {type}")
    return reinterpreted(x, type)


@importer("Equal")
def equal(a: Wire, b: Wire, *, incompatible_shape_error: bool = True) -> Wire:
    """Shapes that do not broadcast are refused either way."""
    return a.equal(b)


@importer("NotEqual")
def not_equal(a: Wire, b: Wire, *, incompatible_shape_error: bool = True) -> Wire:
    return ~a.equal(b)


@importer("SelectV2", linear=slice(1, None))
def select(condition: Wire, a: Wire, b: Wire) -> Wire:
    return where(condition, a, b)


@importer("Select", linear=slice(1, None))
def select_rows(condition: Wire, a: Wire, b: Wire) -> Wire:
    """A vector of conditions runs along the first axis."""
    return where(condition.unsqueeze(range(condition.rank, a.rank)), a, b)


@importer("ClipByValue")
def clip_by_value(x: Wire, low: Wire, high: Wire) -> Wire:
    return f.maximum(f.minimum(x, high), low)


@importer("LeakyRelu")
def leaky_relu(x: Wire, *, alpha: float = 0.2) -> Wire:
    return activations.leaky_relu(x, alpha=alpha)
