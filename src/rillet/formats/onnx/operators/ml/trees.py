"""Ensembles of decision trees."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.refusals import choose, malformed
from rillet.formats.onnx.operators.ml.scores import (
    TRANSFORMS,
    best_label,
    both_classes,
    class_labels,
    either_label,
    transformed,
)
from rillet.formats.onnx.registry import importer
from rillet.graph import F32, F64, I64, Array, DType, dims, scope
from rillet.ops import Combiner, Wire, concatenate, constant, emit, identity_of, where
from rillet.ops.forests import Forest, Test, Trees
from rillet.ops.reductions import COMBINERS

_MEMBER, _LEAF = len(Test), -1
_MODES = {f"BRANCH_{test.name}": test.value for test in Test} | {"LEAF": _LEAF}
_AGGREGATES: dict[str, Combiner] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
"""In the order in which TreeEnsemble numbers them."""


class _Votes(NamedTuple):
    """What leaves give to targets. A leaf may have any number of votes."""

    leaves: Array
    targets: Array
    weights: Array


class _Ensemble:
    """Trees with their votes, and the rows that they are asked about."""

    def __init__(self, x: Wire, trees: Trees, leaves: int, votes: _Votes, targets: int) -> None:
        if ((votes.targets < 0) | (votes.targets >= targets)).any():
            raise malformed(f"a leaf votes for a target that is not among its {targets}")
        if flaw := trees.flaw(leaves):
            raise malformed(flaw)
        x = x.reshape((dims.product(x.shape[:-1]), x.shape[-1]))
        needed = int(trees.features.max(initial=0)) + 1
        scope.require(x.shape[1], at_least=needed, reason=f"its trees read {needed} features, not {x.shape[1]}")
        self._x = x.narrow(1, 0, needed).astype(trees.thresholds.dtype)
        self._trees, self._leaves, self.votes, self._targets = trees, leaves, votes, targets

    def scores(self, aggregate: str = "SUM") -> Wire:
        """0 for a target that no leaf votes for."""
        combiner = choose("aggregate_function", aggregate, _AGGREGATES)
        total = self._combined(self.votes.weights, combiner)
        if combiner != "add":
            return where(self.has_votes, total, 0)
        return total / len(self._trees.roots) if aggregate == "AVERAGE" else total

    @cached_property
    def has_votes(self) -> Wire:
        """For each row and target. As a rule some tree votes for a target in all its leaves, or none does in any."""
        voted = np.zeros((self._leaves, 1), bool)
        settled = []
        for target in range(self._targets):
            voted[:] = False
            voted[self.votes.leaves[self.votes.targets == target]] = True
            if voted.any() and not self._trees.folded(np.logical_and, voted).any():
                return self._combined(np.ones_like(self.votes.weights), "max") > 0
            settled.append(voted.any())
        return constant([settled])

    def _combined(self, weights: Array, combiner: Combiner) -> Wire:
        """Boosting gives each tree one class, so a leaf holds only the span of targets that its tree votes for."""
        (leaves, targets, _), trees = self.votes, self._trees
        lowest, highest = np.full(self._leaves, self._targets), np.zeros(self._leaves, I64)
        np.minimum.at(lowest, leaves, targets)
        np.maximum.at(highest, leaves, targets)
        first, last = trees.folded(np.minimum, lowest), trees.folded(np.maximum, highest)
        width = 1 if (first >= last).all() else self._targets
        first = np.minimum(first, self._targets - width)
        values = np.full((self._leaves, width), identity_of(combiner, weights.dtype), weights.dtype)
        COMBINERS[combiner].at(values.reshape(-1), leaves * width + targets % width, weights)
        return emit(Forest(combiner, self._targets), self._x, *map(constant, (*trees.tables(), first, values)))


def _dtype_for(x: Wire, *tensors: Array | None) -> DType:
    return F64 if F64 in (x.dtype, *(tensor.dtype for tensor in tensors if tensor is not None)) else F32


def _numbers(listed: Sequence[float], tensor: Array | None, dtype: DType) -> Array:
    return np.array(listed if tensor is None else tensor, dtype).ravel()


@dataclass(frozen=True)
class Nodes(AttributeGroup):
    """Branches and leaves alike, each known by its tree's id and its own. A tree's first node is its root."""

    nodes_treeids: Sequence[int]
    nodes_nodeids: Sequence[int]
    nodes_modes: Sequence[str]
    nodes_featureids: Sequence[int]
    nodes_truenodeids: Sequence[int]
    nodes_falsenodeids: Sequence[int]
    nodes_values: Sequence[float] = ()
    nodes_values_as_tensor: Array | None = None
    nodes_missing_value_tracks_true: Sequence[int] = ()
    nodes_hitrates: Sequence[float] = ()
    nodes_hitrates_as_tensor: Array | None = None
    base_values: Sequence[float] = ()
    base_values_as_tensor: Array | None = None
    post_transform: str = "NONE"

    def base(self, dtype: DType) -> Array:
        return _numbers(self.base_values, self.base_values_as_tensor, dtype)

    def ensemble(self, x: Wire, ids: tuple[Sequence[int], ...], weights: Array, targets: int) -> _Ensemble:
        """`ids` are those of each vote's tree, node and target."""
        tree_ids, node_ids = np.array(self.nodes_treeids, I64), np.array(self.nodes_nodeids, I64)
        find = _Index(tree_ids, node_ids).find
        numbered = {mode: choose("mode", mode, _MODES) for mode in set(self.nodes_modes)}
        tests = np.fromiter(map(numbered.__getitem__, self.nodes_modes), I64)
        is_branch = tests != _LEAF
        links = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))

        def of_branches(values: Sequence[int]) -> Array:
            return np.compress(is_branch, np.array(values, I64))

        children = [
            find(tree_ids[is_branch], of_branches(x)) for x in (self.nodes_truenodeids, self.nodes_falsenodeids)
        ]
        trees = Trees(
            links[np.sort(np.unique(tree_ids, return_index=True)[1])],
            of_branches(self.nodes_featureids),
            tests[is_branch],
            _padded(self.nodes_missing_value_tracks_true, len(tests))[is_branch],
            links[np.stack(children, 1)],
            _numbers(self.nodes_values, self.nodes_values_as_tensor, weights.dtype)[is_branch],
        )
        vote_trees, vote_nodes, vote_targets = (np.array(each, I64) for each in ids)
        voters = links[find(vote_trees, vote_nodes)]
        counted = np.flatnonzero(voters < 0)
        if targets == 1:  # onnxruntime reads only a leaf's first vote, and skl2onnx's decision paths rest on that
            counted = counted[np.unique(voters[counted], return_index=True)[1]]
        votes = _Votes(~voters[counted], vote_targets[counted], weights[counted])
        return _Ensemble(x, trees, int((~is_branch).sum()), votes, targets)


def _padded(flags: Sequence[int], count: int) -> Array:
    return np.pad(np.array(flags, I64) == 1, (0, count - len(flags)))


class _Index:
    """Finds nodes by their ids."""

    def __init__(self, trees: Array, nodes: Array) -> None:
        keys = self._keys(trees, nodes)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]
        if not len(keys) or (self._sorted[1:] == self._sorted[:-1]).any():
            raise malformed("two of its nodes have the same ids" if len(keys) else "it has no trees")

    @staticmethod
    def _keys(trees: Array, nodes: Array) -> Array:
        if max(abs(ids).max(initial=0) for ids in (trees, nodes)) >> 31:
            raise malformed("an id of its nodes is past 2^31")
        keys: Array = (trees << 32) + nodes
        return keys

    def find(self, trees: Array, nodes: Array) -> Array:
        keys = self._keys(trees, nodes)
        places = np.minimum(np.searchsorted(self._sorted, keys), len(self._sorted) - 1)
        for lost in np.flatnonzero(self._sorted[places] != keys):
            raise malformed(f"its tree {trees[lost]} has no node {nodes[lost]}")
        return self._order[places]


@importer("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Wire,
    *,
    nodes: Nodes,
    target_treeids: Sequence[int],
    target_nodeids: Sequence[int],
    target_ids: Sequence[int],
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Array | None = None,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
) -> Wire:
    dtype = _dtype_for(x, nodes.nodes_values_as_tensor, target_weights_as_tensor)
    weights = _numbers(target_weights, target_weights_as_tensor, dtype)
    ensemble = nodes.ensemble(x, (target_treeids, target_nodeids, target_ids), weights, n_targets)
    scores, base = ensemble.scores(aggregate_function), nodes.base(dtype)
    if len(base) == n_targets:  # in onnxruntime, one of several targets that has no votes has no base either
        scores = scores + base if n_targets == 1 else where(ensemble.has_votes, scores + base, 0)
    return transformed(scores, nodes.post_transform).astype(F32)


@importer("ai.onnx.ml.TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Wire,
    *,
    nodes: Nodes,
    class_treeids: Sequence[int],
    class_nodeids: Sequence[int],
    class_ids: Sequence[int],
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> tuple[Wire, Wire]:
    dtype = _dtype_for(x, nodes.nodes_values_as_tensor, class_weights_as_tensor)
    labels, base = class_labels(classlabels_int64s, classlabels_strings), nodes.base(dtype)
    weights = _numbers(class_weights, class_weights_as_tensor, dtype)
    ensemble = nodes.ensemble(x, (class_treeids, class_nodeids, class_ids), weights, len(labels))
    if len(labels) == 2:
        is_second, scores = _binary(ensemble, base, nodes.post_transform)
        has_own_labels = classlabels_strings or len(set(class_ids)) == 1
        return either_label(is_second, labels if has_own_labels else (0, 1)), scores.astype(F32)
    scores = ensemble.scores() + np.pad(base, (0, len(labels) - len(base)))
    competes = ensemble.has_votes | (np.arange(len(labels)) < len(base))
    return best_label(where(competes, scores, -math.inf), labels), transformed(scores, nodes.post_transform).astype(F32)


def _binary(ensemble: _Ensemble, base: Array, post_transform: str) -> tuple[Wire, Wire]:
    """Whether each row is of the second class, and both scores.

    Converters write one score, for the second class, and give it the id of the first. It is a probability if no weight
    is negative. The standard says nothing of this, so every case here is onnxruntime's.
    """
    scores, votes, has_votes = ensemble.scores(), ensemble.votes, ensemble.has_votes
    first, second, has_second = scores[:, :1], scores[:, 1:], has_votes[:, 1:]
    is_probability = len(np.unique(votes.targets)) == 1 and bool((votes.weights >= 0).all())
    if len(base) == 2:
        mirrored = first + base[1]
        first, second = _chosen(has_second, -mirrored, first + base[0]), mirrored
    elif len(base) == 1:
        first = first + base[0]
    pair = transformed(where(has_votes, concatenate([first, second], 1), 0), post_transform)
    if len(base) != 2:
        pair = _chosen(has_second, pair, both_classes(first, post_transform, is_probability=is_probability))
    return _chosen(has_second, second, first) > (0.5 if is_probability else 0), pair


def _chosen(condition: Wire, then: Wire, otherwise: Wire) -> Wire:
    return where(condition, then, otherwise) if condition.value is None else then if condition.value else otherwise


@importer("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    x: Wire,
    *,
    tree_roots: Sequence[int],
    nodes_modes: Array,
    nodes_featureids: Sequence[int],
    nodes_splits: Array,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    n_targets: int,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Wire:
    dtype = _dtype_for(x)
    ids = np.array([nodes_truenodeids, nodes_falsenodeids], I64).T
    trees = Trees(
        np.array(tree_roots, I64),
        np.array(nodes_featureids, I64),
        nodes_modes.astype(I64).ravel(),
        _padded(nodes_missing_value_tracks_true, len(ids)),
        np.where(np.array([nodes_trueleafs, nodes_falseleafs], bool).T, ~ids, ids),
        nodes_splits.astype(dtype).ravel(),
    )
    if membership_values is not None:
        trees = _without_sets(trees, membership_values.astype(dtype).ravel())
    votes = _Votes(np.arange(len(leaf_targetids)), np.array(leaf_targetids, I64), leaf_weights.astype(dtype).ravel())
    scores = _Ensemble(x, trees, len(leaf_targetids), votes, n_targets).scores(list(_AGGREGATES)[aggregate_function])
    return transformed(scores, list(TRANSFORMS)[post_transform]).astype(x.dtype)


def _without_sets(trees: Trees, members: Array) -> Trees:
    """Each test of membership as a chain of tests for equality. A NaN ends each set, and equals nothing."""
    owners, ends = np.flatnonzero(trees.tests == _MEMBER), np.flatnonzero(np.isnan(members))
    if len(owners) != len(ends):
        raise malformed(f"it has {len(ends)} sets for {len(owners)} tests of membership")
    members = members[: ends.max(initial=-1) + 1]
    starts, count = np.append(0, ends + 1)[:-1], len(trees.tests)
    source = np.append(np.arange(count), np.repeat(owners, ends + 1 - starts))
    tests, children, thresholds = trees.tests[source], trees.children[source], np.append(trees.thresholds, members)
    # An owner tests its first member itself, and goes on to the new branch of its second.
    tests[tests == _MEMBER], thresholds[owners] = Test.EQ, members[starts]
    linked = count + np.flatnonzero(~np.isnan(members))
    children[linked[~np.isnan(thresholds[linked + 1])], 1] = linked[~np.isnan(thresholds[linked + 1])] + 1
    children[owners] = children[count + starts]
    copied = {"features": trees.features[source], "takes_missing": trees.takes_missing[source]}
    return replace(trees, tests=tests, children=children, thresholds=thresholds, **copied)
