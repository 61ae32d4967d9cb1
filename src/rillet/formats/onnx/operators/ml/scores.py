"""What classifiers and regressors share: their rows, their labels, and the transforms of their scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from rillet.formats.common.refusals import choose, malformed
from rillet.formats.onnx.operators.ml.words import codes
from rillet.graph import I64, Array, scope
from rillet.ops import Wire, arange, concatenate, constant, exp, log, sigmoid, softmax, sqrt, where
from rillet.ops.layers.pointwise import is_nan, with_sign_of

_NEAR_ZERO = 1e-7
_WINITZKI = 0.147  # the constant of his approximation to erf


def as_rows(x: Wire) -> Wire:
    """A vector is one row."""
    if x.rank not in (1, 2):
        raise scope.refuse(f"its input must be rows of features, but has shape {list(x.shape)}")
    return x.with_rank(2)


def class_labels(numbers: Sequence[int], strings: Sequence[str]) -> Array:
    if not (numbers or strings):
        raise malformed("it has no class labels")
    return codes(strings) if strings else np.array(numbers, I64)


def best_label(scores: Wire, labels: Array) -> Wire:
    """Of the first largest score in each row. A NaN is never larger than another score, and none is larger than it."""
    count = scores.shape[1]
    known = where(is_nan(scores), constant([math.inf] + [-math.inf] * (len(labels) - 1), scores.dtype), scores)
    position = where(known.equal(known.max(1, keepdims=True)), arange(count), count).min(1)
    return position if np.array_equal(labels, range(len(labels))) else constant(labels).take(position, 0)


def either_label(is_second: Wire, labels: Sequence[int] | Array) -> Wire:
    """For a column of flags."""
    return where(is_second, constant(labels[1], I64), constant(labels[0], I64)).squeeze(1)


def _softmax_of_nonzero(scores: Wire) -> Wire:
    largest = scores.max(1, keepdims=True)
    weights = where(abs(scores) > _NEAR_ZERO, exp(scores - largest), scores * exp(-largest))
    return weights / weights.sum(1, keepdims=True)


def _probit(p: Wire) -> Wire:
    """By Winitzki's inverse of erf, as in onnxruntime. It is within 0.2% of the true one."""
    x = 2 * p - 1
    logarithm = log((1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + 0.5 * logarithm
    return with_sign_of(sqrt(sqrt(middle * middle - logarithm * (1 / _WINITZKI)) - middle), x) * math.sqrt(2)


TRANSFORMS: dict[str, Callable[[Wire], Wire]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: softmax(scores, 1),
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}
"""In the order in which TreeEnsemble numbers them."""


def transformed(scores: Wire, post_transform: str) -> Wire:
    """A lone score takes no transform but the probit."""
    transform = choose("post_transform", post_transform, TRANSFORMS)
    return transform(scores) if scores.shape[1] != 1 or post_transform == "PROBIT" else scores


def both_classes(score: Wire, post_transform: str, *, is_probability: bool) -> Wire:
    """Two columns from the score of the second class alone."""
    transform = choose("post_transform", post_transform, TRANSFORMS)
    if post_transform in ("LOGISTIC", "PROBIT"):
        return transform(concatenate([1 - score if post_transform == "PROBIT" else -score, score], 1))
    return concatenate([1 - score if is_probability else -score, score], 1)
