"""Activation functions. Their keywords and defaults are ONNX's attributes."""

from __future__ import annotations

import math

from rillet.ops import erf, exp, maximum, tanh, where
from rillet.ops.layers.pointwise import clip, log1p, negative_expm1, widened
from rillet.ops.wire import Wire


def relu(x: Wire) -> Wire:
    return maximum(x, 0)


def leaky_relu(x: Wire, *, alpha: float = 0.01) -> Wire:
    return where(x < 0, x * alpha, x)


def thresholded_relu(x: Wire, *, alpha: float = 1.0) -> Wire:
    return where(x > alpha, x, 0)


def elu(x: Wire, *, alpha: float = 1.0) -> Wire:
    below = negative_expm1(widened(x))
    return where(x < 0, (below if alpha == 1 else below * alpha).astype(x.dtype), x)


def selu(x: Wire, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Wire:
    return elu(x, alpha=alpha) * gamma


def celu(x: Wire, *, alpha: float = 1.0) -> Wire:
    below = negative_expm1(widened(x) / alpha) if alpha > 0 else exp(widened(x) / alpha) - 1
    return where(x < 0, (below * alpha).astype(x.dtype), x)


def hard_sigmoid(x: Wire, *, alpha: float = 0.2, beta: float = 0.5) -> Wire:
    return clip(x * alpha + beta, 0, 1)


def hard_swish(x: Wire) -> Wire:
    return x * hard_sigmoid(x, alpha=1 / 6)


def softsign(x: Wire) -> Wire:
    return x / (abs(x) + 1)


def gelu(x: Wire, *, approximate: bool = False) -> Wire:
    wide = widened(x)
    if approximate:
        curve = tanh((wide + wide * wide * wide * 0.044715) * math.sqrt(2 / math.pi))
    else:
        curve = erf(wide * math.sqrt(0.5))
    return (wide * 0.5 * (curve + 1)).astype(x.dtype)


def log_of_total(shifted: Wire, axes: int | tuple[int, ...]) -> Wire:
    """`log(sum(exp(shifted)))`, whose largest term is 1. Leaving that out keeps the digits of a probability near 1."""
    is_largest = shifted.equal(0)
    ties = is_largest.astype(shifted.dtype).sum(axes, keepdims=True) - 1
    return log1p(where(is_largest, 0, exp(shifted)).sum(axes, keepdims=True) + ties)


def log_softmax(x: Wire, axis: int) -> Wire:
    shifted = widened(x) - widened(x).max(axis, keepdims=True)
    return (shifted - log_of_total(shifted, axis)).astype(x.dtype)
