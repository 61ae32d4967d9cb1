"""Pointwise identities that hold for NaN, infinity and overflowing integers too."""

from __future__ import annotations

import math

import numpy as np

from rillet.graph import DType, Node
from rillet.graph.facts import BOOL, is_float
from rillet.ops import Elementwise, Wire
from rillet.ops import elementwise as mini
from rillet.ops.functions import full, sqrt, where
from rillet.transforms.declutter.patterns import function_of, is_wide_float, scalar
from rillet.transforms.declutter.sensitivity import rounding_matters, scales_exactly
from rillet.transforms.declutter.table import rewrite

_LARGEST_POWER = 8

_NEUTRAL_ON_THE_RIGHT = {mini.SUB: 0, mini.DIV: 1, mini.POW: 1, mini.SHIFT_LEFT: 0, mini.SHIFT_RIGHT: 0}
_NEUTRAL = {mini.ADD: 0, mini.MUL: 1, mini.MAX: -math.inf, mini.MIN: math.inf, mini.OR: 0, mini.XOR: 0}


@rewrite(Elementwise)
def drop_neutral_operand(node: Node[Elementwise]) -> Wire | None:
    function = node.op.function
    if function in _NEUTRAL:
        for x, other in (node.inputs, node.inputs[::-1]):
            if scalar(other) == _NEUTRAL[function]:
                return x
    elif function in _NEUTRAL_ON_THE_RIGHT and scalar(node.inputs[1]) == _NEUTRAL_ON_THE_RIGHT[function]:
        return node.inputs[0]
    return None


@rewrite(Elementwise)
def drop_double_negation(node: Node[Elementwise]) -> Wire | None:
    function, x = node.op.function, node.inputs[0]
    return x.producer.inputs[0] if function in (mini.NEG, mini.NOT) and function_of(x) is function else None


@rewrite(Elementwise)
def select_known_side(node: Node[Elementwise]) -> Wire | None:
    if node.op.function is not mini.WHERE:
        return None
    condition, a, b = node.inputs
    if a is not b and scalar(condition) is None:
        return None
    return (a if scalar(condition) else b).broadcast_to(node.output.shape)


@rewrite(Elementwise)
def multiply_by_reciprocal(node: Node[Elementwise]) -> Wire | None:
    if node.op.function is not mini.DIV or not is_wide_float(node.output.dtype):
        return None
    x, divisor = node.inputs[0], node.inputs[1].value
    if divisor is None:
        return None
    tiny, size = np.finfo(x.dtype).tiny, np.abs(divisor)
    if not ((size >= tiny) & (size <= 1 / tiny)).all():
        return None
    return x * (1 / divisor) if scales_exactly(divisor) or not rounding_matters(node.output) else None


@rewrite(Elementwise)
def expand_power(node: Node[Elementwise]) -> Wire | None:
    if node.op.function is not mini.POW or (exponent := scalar(node.inputs[1])) is None:
        return None
    x = node.inputs[0]
    if exponent == 0:
        return full(x.shape, 1, x.dtype)
    if not is_wide_float(x.dtype) and exponent != 2 and (is_float(x.dtype) or exponent < 0):
        return None
    if abs(exponent) == 0.5:
        power = abs(sqrt(where(x.equal(-math.inf), math.inf, x)))  # unlike sqrt, pow gives inf for -inf and 0 for -0
    elif abs(exponent) <= _LARGEST_POWER and exponent == int(exponent):
        power = _power(x, abs(int(exponent)))
    else:
        return None
    return power if exponent > 0 else 1 / power


def _power(x: Wire, exponent: int) -> Wire:
    if exponent == 1:
        return x
    root = _power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@rewrite(Elementwise)
def merge_casts(node: Node[Elementwise]) -> Wire | None:
    """A cast that loses nothing need not come before another."""
    if node.op.function is not mini.CAST:
        return None
    (middle,), to = node.inputs, node.output.dtype
    if middle.dtype == to:
        return middle
    if function_of(middle) is not mini.CAST:
        return None
    (x,) = middle.producer.inputs
    saturates = is_float(middle.dtype) and to.kind in "iu" and not is_float(x.dtype)  # where integers would wrap
    if not _holds_all(middle.dtype, x.dtype) or (saturates and not _holds_all(to, x.dtype)):
        return None
    return x.astype(to)


def _holds_all(wide: DType, narrow: DType) -> bool:
    if narrow == BOOL:
        return wide.kind in "iuf"
    if narrow.kind in "iu" and wide.kind == "f":  # NumPy calls int64 to float64 safe
        return narrow.itemsize < wide.itemsize
    return wide.kind in "iuf" and bool(np.can_cast(narrow, wide, "safe"))
