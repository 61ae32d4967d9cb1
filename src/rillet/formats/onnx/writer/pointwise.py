"""Mini-ops. Where ONNX leaves a result undefined and rillet does not, the file spells out rillet's."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from rillet.formats.onnx.writer.sources import element_code
from rillet.formats.onnx.writer.table import standard, unwritable, with_kernels, writer
from rillet.graph import BOOL, F32, F64, U64, DType, Fact, Node, is_float
from rillet.ops import Elementwise, MiniOp, Wire, broadcast_shape, constant, exp, maximum, minimum, where
from rillet.ops import elementwise as mini
from rillet.ops.layers.formulas import spelled_out

_OPERATORS = {
    mini.ADD: "Add", mini.SUB: "Sub", mini.MUL: "Mul", mini.DIV: "Div", mini.NEG: "Neg", mini.ABS: "Abs",
    mini.MAX: "Max", mini.MIN: "Min", mini.FLOOR: "Floor", mini.CEIL: "Ceil", mini.ROUND: "Round", mini.SQRT: "Sqrt",
    mini.EQUAL: "Equal", mini.LESS: "Less", mini.LESS_EQUAL: "LessOrEqual", mini.AND: "BitwiseAnd",
    mini.OR: "BitwiseOr", mini.XOR: "BitwiseXor", mini.NOT: "BitwiseNot", mini.EXP: "Exp", mini.LOG: "Log",
    mini.TANH: "Tanh", mini.SIGMOID: "Sigmoid", mini.ERF: "Erf", mini.SIN: "Sin", mini.COS: "Cos", mini.POW: "Pow",
}  # fmt: skip
_LOGIC = {
    mini.AND: "And", mini.MIN: "And", mini.OR: "Or", mini.MAX: "Or", mini.XOR: "Xor", mini.NOT: "Not",
    mini.EQUAL: "Equal",
}  # fmt: skip
_ERF_IS_ONE, _ERF_TERMS = 6.0, 100

_Spelling = Callable[..., Wire | None]
_SPELLINGS: dict[MiniOp, _Spelling] = {}


def spelling(function: MiniOp) -> Callable[[_Spelling], _Spelling]:
    """For operands of a dtype that has kernels. None leaves them to the operator in `_OPERATORS`."""
    return lambda spell: _SPELLINGS.setdefault(function, spell)


@writer(Elementwise)
def elementwise(node: Node[Elementwise]) -> Wire:
    function, result = node.op.function, node.output
    if function is mini.CAST:
        return cast(node.inputs[0], result.dtype)
    if function is mini.WHERE:
        condition, *values = node.inputs
        if leaky := _leaky_rectifier(*node.inputs):
            return leaky
        return _apply("Where", condition, *map(with_kernels, values)).astype(result.dtype)
    if node.inputs[0].dtype == BOOL and function in _LOGIC:
        return _apply(_LOGIC[function], *node.inputs)
    if function.formula:
        return spelled_out(node)
    wide = [with_kernels(x, [U64]) for x in node.inputs]
    if function in _SPELLINGS and (spelled := _SPELLINGS[function](*wide)):
        return spelled.astype(result.dtype).broadcast_to(result.shape)
    if function not in _OPERATORS:
        raise unwritable(f"ONNX has no form for the function {function.name}")
    dtype = BOOL if function.signature == "predicate" else wide[0].dtype
    return standard(_OPERATORS[function], Fact(dtype, result.shape), *wide).astype(result.dtype)


def _apply(operator: str, *operands: Wire, **attributes: object) -> Wire:
    fact = Fact(operands[-1].dtype, broadcast_shape([x.shape for x in operands]))
    return standard(operator, fact, *operands, **attributes)


def cast(x: Wire, dtype: DType) -> Wire:
    def plain(y: Wire) -> Wire:
        return standard("Cast", Fact(dtype, y.shape), y, to=element_code(dtype))

    if not is_float(x.dtype) or dtype.kind not in "iu":
        return plain(x)
    x, limits = with_kernels(x), np.iinfo(dtype)
    beyond = float(limits.max + 1)  # a power of two, so exact in any float
    inside = where(x < beyond, maximum(x, float(limits.min)), 0)  # NaN is not less
    return where(x >= beyond, constant(limits.max, dtype), plain(inside))


def _scalar(x: Wire) -> float | None:
    return x.value.item() if x.value is not None and x.value.size == 1 else None


@spelling(mini.MAX)
def rectifier(x: Wire, low: Wire) -> Wire | None:
    """Runtimes fuse Relu and Clip into a convolution, but not Max and Min."""
    return _apply("Relu", x) if x.dtype == F32 and _scalar(low) == 0 else None


def _leaky_rectifier(condition: Wire, scaled: Wire, x: Wire) -> Wire | None:
    """`where(x < 0, x * slope, x)`, since Where is slow."""
    match condition.producer.inputs, scaled.producer.inputs:
        case [compared, zero], [source, slope] if compared is source is x and _scalar(zero) == 0:
            is_leaky = (condition.producer.op, scaled.producer.op) == (Elementwise(mini.LESS), Elementwise(mini.MUL))
            if not is_leaky or x.dtype != F32 or slope.value is None or scaled.shape != x.shape:
                return None
            alpha = _scalar(slope)
            return _apply("PRelu", x, slope) if alpha is None else _apply("LeakyRelu", x, alpha=alpha)
    return None


@spelling(mini.MIN)
def clip(x: Wire, high: Wire) -> Wire | None:
    if x.dtype != F32 or x.producer.op != Elementwise(mini.MAX):
        return None
    source, low = x.producer.inputs
    least, most = _scalar(low), _scalar(high)
    if least is None or most is None or not -math.inf < least <= most < math.inf:
        return None
    return standard("Clip", source.fact, source, low.reshape(()), high.reshape(()))


@spelling(mini.NEG)
def negate(x: Wire) -> Wire | None:
    return 0 - x if x.dtype == U64 else None


def _harmless(divisor: Wire) -> Wire:
    """A processor traps on dividing by 0, and on dividing the least integer by -1."""
    return where(divisor.equal(0) if divisor.dtype == U64 else divisor.equal(0) | divisor.equal(-1), 1, divisor)


@spelling(mini.DIV)
def divide(a: Wire, b: Wire) -> Wire | None:
    if is_float(a.dtype):
        return None
    quotient, sign = _apply("Div", a, _harmless(b)), where(_harmless(b).equal(b), constant(1, b.dtype), b)
    return quotient if sign.value is not None and (sign.value == 1).all() else quotient * sign


@spelling(mini.MOD)
def modulo(a: Wire, b: Wire) -> Wire:
    return _apply("Mod", a, _harmless(b))


@spelling(mini.FMOD)
def remainder(a: Wire, b: Wire) -> Wire:
    """onnxruntime takes this remainder of integers in float64."""
    return _apply("Mod", a, b, fmod=1) if is_float(a.dtype) else a - _apply("Div", a, _harmless(b)) * _harmless(b)


@spelling(mini.POW)
def power(base: Wire, exponent: Wire) -> Wire | None:
    """Integers by squaring, since runtimes raise them in float64."""
    if is_float(base.dtype):
        return None
    is_negative = exponent < 0
    natural = where(is_negative, exponent & 1, exponent)
    bits = np.iinfo(base.dtype).max if natural.value is None else natural.value.max(initial=0)
    result, square = constant(1, base.dtype), base
    for bit in range(int(bits).bit_length()):
        result, square = where((natural & (1 << bit)).equal(0), result, result * square), square * square
    return where(is_negative & ~abs(base).equal(1), 0, result)


def _shifted(x: Wire, amount: Wire, direction: str) -> Wire:
    """BitShift takes only unsigned integers, by less than their width."""
    distance = amount.astype(U64)
    y = _apply("BitShift", x.astype(U64), minimum(distance, 63), direction=direction).astype(x.dtype)
    is_near = distance < 64
    return y if is_near.value is not None and is_near.value.all() else where(is_near, y, 0)


@spelling(mini.SHIFT_LEFT)
def shift_left(x: Wire, amount: Wire) -> Wire:
    return _shifted(x, amount, "LEFT")


@spelling(mini.SHIFT_RIGHT)
def shift_right(x: Wire, amount: Wire) -> Wire:
    if x.dtype == U64:
        return _shifted(x, amount, "RIGHT")
    sign = -(x < 0).astype(x.dtype)
    return _shifted(x ^ sign, amount, "RIGHT") ^ sign


@spelling(mini.ERF)
def error_function(x: Wire) -> Wire | None:
    """onnxruntime has none for float64. No term of this series is negative, so nothing cancels."""
    if x.dtype != F64:
        return None
    x = minimum(maximum(x, -_ERF_IS_ONE), _ERF_IS_ONE)
    square, series = x * x, constant(1, F64)
    for n in range(_ERF_TERMS, 0, -1):
        series = series * square * (2 / (2 * n + 1)) + 1
    return series * x * exp(-square) * (2 / math.sqrt(math.pi))
