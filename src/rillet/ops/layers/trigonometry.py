"""Inverse and hyperbolic functions made of the primitives."""

from __future__ import annotations

import math

import numpy as np

from rillet.graph import Cost
from rillet.ops import exp, log, maximum, minimum, sqrt, where
from rillet.ops.elementwise import MiniOp
from rillet.ops.layers.pointwise import arctan, expm1, is_negative, log1p, with_sign_of
from rillet.ops.wire import Wire

_HUGE = 1e9  # past this, 1 is nothing beside a square


ARCTAN = MiniOp(
    "arctan",
    np.arctan,
    Cost(adds=28, muls=28, compares=7, divides=3),
    "f",
    formula=arctan,
    exact=False,
    derivative=lambda y, x: [1 / (x * x + 1)],
)
"""`arctan` as one node, by which a reader can recognise a spelled-out `arctan2`."""


def arctan2(y: Wire, x: Wire) -> Wire:
    is_steep, is_diagonal = abs(y) > abs(x), abs(x).equal(math.inf) & abs(y).equal(math.inf)
    large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    angle = arctan(where(is_diagonal, 1, small / where(large.equal(0), 1, large)))
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(is_negative(x), math.pi - angle, angle)
    return where(is_negative(y), -angle, angle)


def arcsin(x: Wire) -> Wire:
    return arctan(x / sqrt((1 - x) * (1 + x)))


def arccos(x: Wire) -> Wire:
    return arctan(sqrt((1 - x) / (1 + x))) * 2


def _half_exp(x: Wire) -> Wire:
    """exp(x) / 2, which is finite a little further than exp(x) is."""
    root = exp(x * 0.5)
    return root * 0.5 * root


def sinh(x: Wire) -> Wire:
    grown = expm1(x)
    return where(abs(x) < 1, (grown + grown / (grown + 1)) * 0.5, _half_exp(x) - _half_exp(-x))


def cosh(x: Wire) -> Wire:
    return _half_exp(x) + _half_exp(-x)


def arcsinh(x: Wire) -> Wire:
    size = with_sign_of(x, x)  # unlike abs, it has a slope at 0
    near = log1p(size + x * x / (sqrt(x * x + 1) + 1))
    return with_sign_of(where(size < _HUGE, near, log(size) + math.log(2)), x)


def arccosh(x: Wire) -> Wire:
    return where(x < _HUGE, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)), log(x) + math.log(2))


def arctanh(x: Wire) -> Wire:
    return (log1p(x) - log1p(-x)) * 0.5
