"""Functions that exporters spell out in a way that is wrong at some inputs."""

from __future__ import annotations

import math

import numpy as np

from rillet.ops import Elementwise, MiniOp, Reshape, Wire
from rillet.ops import elementwise as mini
from rillet.ops.layers.pointwise import widened
from rillet.ops.layers.trigonometry import ARCTAN, arctan2


def spelled_arctan2(condition: Wire, then: Wire, otherwise: Wire) -> Wire | None:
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
