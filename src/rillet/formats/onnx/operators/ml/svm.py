"""Support vector machines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.refusals import choose, malformed
from rillet.formats.onnx.operators.ml.linear import affine
from rillet.formats.onnx.operators.ml.scores import (
    as_rows,
    best_label,
    both_classes,
    class_labels,
    either_label,
    transformed,
)
from rillet.formats.onnx.registry import importer
from rillet.graph import BOOL, F32, I64, Array, scope
from rillet.ops import Wire, concatenate, constant, exp, full, matmul, scan, sigmoid, tanh, where, while_loop
from rillet.ops.layers.pointwise import clip

_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS, _TOLERANCE = 100, 0.005


@dataclass(frozen=True)
class Machine(AttributeGroup):
    coefficients: Sequence[float]
    rho: Sequence[float]
    support_vectors: Sequence[float] = ()
    kernel_type: str = "LINEAR"
    kernel_params: Sequence[float] = ()
    post_transform: str = "NONE"

    def similarities(self, x: Wire, count: int) -> Wire:
        """The kernel of each row with each of the `count` support vectors."""
        x, vectors = as_rows(x), constant(np.array(self.support_vectors, F32).reshape(count, -1).T)
        scope.require_equal(x.shape[1], vectors.shape[0], f"it takes {vectors.shape[0]} features, not {x.shape[1]}")
        gamma, offset, degree = self.kernel_params or (0, 0, 0)
        gaps = x[..., None] - vectors  # multiplying the squares out would cancel the digits of near vectors
        kernels: dict[str, Callable[[], Wire]] = {
            "LINEAR": lambda: matmul(x, vectors),
            "POLY": lambda: (matmul(x, vectors) * gamma + offset) ** degree,
            "RBF": lambda: exp((gaps * gaps).sum(1) * -gamma),
            "SIGMOID": lambda: tanh(matmul(x, vectors) * gamma + offset),
        }
        return choose("kernel_type", self.kernel_type, kernels)()


@importer("ai.onnx.ml.SVMRegressor")
def svm_regressor(x: Wire, *, machine: Machine, n_supports: int = 0, one_class: int = 0) -> Wire:
    """onnxruntime applies no `post_transform` here."""
    features = machine.similarities(x.astype(F32), n_supports) if n_supports else x.astype(F32)
    y = affine(features, machine.coefficients, machine.rho[:1])
    return where(y > 0, constant(1, F32), -1) if one_class else y


@importer("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    x: Wire,
    *,
    machine: Machine,
    vectors_per_class: Sequence[int] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> tuple[Wire, Wire]:
    """Each pair of classes has a score, and votes for its first if that is positive."""
    x, labels = x.astype(F32), class_labels(classlabels_ints, classlabels_strings)
    if not sum(vectors_per_class):
        return _linear_classifier(x, machine, labels, has_probabilities=bool(prob_a))
    if not 2 <= len(labels) == len(vectors_per_class):
        raise malformed(f"it has support vectors for {len(vectors_per_class)} classes, and {len(labels)} labels")
    first, second = np.triu_indices(len(labels), 1)
    owners = np.repeat(np.arange(len(labels)), vectors_per_class)
    table = np.array(machine.coefficients, F32).reshape(-1, len(owners))
    weights = table[second - 1] * (owners == first[:, None]) + table[first] * (owners == second[:, None])
    scores = affine(machine.similarities(x, len(owners)), weights.ravel().tolist(), machine.rho[: len(first)])
    classes = np.eye(len(labels), dtype=F32)
    votes = matmul((scores > 0).astype(F32), constant(classes[first] - classes[second])) + classes[second].sum(0)
    label = best_label(votes, labels)
    if prob_a:
        logits = scores * constant(prob_a[: len(first)], F32) + constant(prob_b[: len(first)], F32)
        wins = clip(sigmoid(-logits), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return label, transformed(_coupled(wins, len(labels)), machine.post_transform)
    if len(labels) == 2:
        return label, both_classes(scores, machine.post_transform, is_probability=machine.post_transform != "NONE")
    return label, transformed(scores, machine.post_transform)


def _linear_classifier(x: Wire, machine: Machine, labels: Array, *, has_probabilities: bool) -> tuple[Wire, Wire]:
    scores = affine(x, machine.coefficients, [machine.rho[0]] * len(labels))
    label = best_label(scores, labels)
    if len(labels) == 2 and not has_probabilities:  # onnxruntime lets any large score count for the second class
        largest = scores.max(1, keepdims=True)
        is_large = largest >= 0.5 if min(machine.coefficients) >= 0 else largest > 0
        label = either_label(is_large | (scores[:, 1:] > scores[:, :1]), labels)
    return label, transformed(scores, machine.post_transform)


def _coupled(wins: Wire, count: int) -> Wire:
    """Each class's probability, from those of winning each pair, by the second method of Wu, Lin and Weng (2004).

    It minimises `p @ Q @ p` a class at a time. Each row stops where libsvm would, and the rows are the last axis.
    """
    rows, (first, second) = wins.shape[0], np.triu_indices(count, 1)
    places = np.full((count, count), 2 * len(first))
    places[first, second], places[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    wins = wins.transpose((1, 0))
    beats = concatenate([wins, 1 - wins, full((1, rows), 0, F32)], 0).take(constant(places, I64), 0)
    diagonal, units = (beats * beats).sum(0), constant(np.eye(count)[..., None], F32)
    q = units * diagonal - beats * beats.transpose((1, 0, 2))

    def improve(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        (p, qp, pqp), (row, own, unit) = carried, items
        slope = (qp * unit).sum(0)
        step = (pqp - slope) / own
        total, pqp = 1 + step, pqp + step * (step * own + 2 * slope)
        return [(p + step * unit) / total, (qp + step * row) / total, pqp / total / total], []

    def sweep(carried: list[Wire]) -> list[Wire]:
        _, sweeps, p = carried
        qp = (q * p).sum(1)
        pqp = (p * qp).sum(0)
        is_far = abs(qp - pqp).max(0) >= _TOLERANCE / count
        (better, _, _), _ = scan(improve, [p, qp, pqp], [q, diagonal, units])
        return [(is_far.astype(I64).sum() > 0) & (sweeps < _MOST_SWEEPS), sweeps + 1, where(is_far, better, p)]

    start = [constant(True, BOOL), constant(1, I64), full((count, rows), 1 / count, F32)]
    return while_loop(sweep, start)[2].transpose((1, 0))
