"""Linear models."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rillet.formats.common.refusals import malformed
from rillet.formats.onnx.operators.ml.scores import (
    as_rows,
    best_label,
    both_classes,
    class_labels,
    either_label,
    transformed,
)
from rillet.formats.onnx.registry import importer
from rillet.graph import F32, F64
from rillet.ops import Wire, constant, matmul


def affine(x: Wire, coefficients: Sequence[float], intercepts: Sequence[float]) -> Wire:
    """A column for each intercept."""
    weights = np.array(coefficients, x.dtype).reshape(len(intercepts), -1)
    return matmul(as_rows(x), constant(weights.T)) + constant(intercepts, x.dtype)


@importer("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Wire,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Wire:
    intercepts = intercepts if len(intercepts) == targets else [0] * targets
    scores = affine(x.astype(F64 if x.dtype == F64 else F32), coefficients, intercepts)
    return transformed(scores, post_transform).astype(F32)


@importer("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Wire,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Wire, Wire]:
    """`multi_class` only tells how it was trained."""
    labels = class_labels(classlabels_ints, classlabels_strings)
    scores = affine(x.astype(F32), coefficients, intercepts or [0] * len(labels))
    if scores.shape[1] == 1 and len(labels) == 2:
        return either_label(scores > 0, labels), both_classes(scores, post_transform, is_probability=True)
    if scores.shape[1] != len(labels):
        raise malformed(f"it has {scores.shape[1]} scores for {len(labels)} classes")
    return best_label(scores, labels), transformed(scores, post_transform)
