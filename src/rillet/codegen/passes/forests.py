"""Lays a forest out so that a step down a tree takes one comparison of integers, and no jump.

Floats become integer keys in the same order, with NaN past infinity. Every test is then a range of keys, which may
wrap around to take in NaN: `key - low <= span`, unsigned. The two children of a branch lie together, so the outcome
of the test is simply added to the position of the first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rillet.codegen.ir.kernel import Descent
from rillet.graph import Array, DType, Fact, Node
from rillet.ops import Combiner, Reduction, Wire, constant, emit, identity_of, where
from rillet.ops.forests import Forest, Test, Trees
from rillet.ops.layers.pointwise import reinterpreted
from rillet.ops.reductions import COMBINERS

_MOST_AT_ONCE = 8  # trees. Each takes a register, and so many hide the latency of a step


@dataclass(frozen=True)
class Descend(Reduction):
    """A `Forest` of (keys, nodes, groups, values), which are as `Descent` describes them."""

    combiner: Combiner
    targets: int
    depth: int
    """Of a typical group."""

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return [Fact(inputs[-1].dtype, (inputs[0].shape[0], self.targets))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        keys, nodes, groups, values = inputs
        combine = COMBINERS[self.combiner]
        result = np.full((len(keys), self.targets), identity_of(self.combiner, values.dtype), values.dtype)
        rows, unsigned = np.arange(len(keys)), f"u{keys.itemsize}"
        for depth, *trees in groups:
            for root, start in zip(trees[::2], trees[1::2], strict=True):
                at = np.full(len(keys), root)
                for _ in range(depth):
                    distance = keys[rows, nodes[at + Descent.FEATURE]] - nodes[at + Descent.LOW]
                    at = nodes[at + Descent.NEXT] + (distance.view(unsigned) > nodes[at + Descent.SPAN].view(unsigned))
                span = result[:, start : start + values.shape[1]]
                combine(span, values[nodes[at + Descent.LOW]], out=span)
        return [result]


def descend_by_keys(node: Node[Forest]) -> Wire:
    x, *constants = node.inputs
    *tables, starts, values = (wire.value for wire in constants if wire.value is not None)
    trees, dtype = _with_simple_equalities(_with_searches(Trees.of(*tables))), np.dtype(f"i{x.dtype.itemsize}")
    depths = trees.folded(np.maximum, np.zeros(len(values), dtype), step=1)

    # The last group is filled up with trees that are one leaf, which changes nothing.
    count = -(-len(depths) // _MOST_AT_ONCE)
    size = -(-len(depths) // count)
    spare = 0, count * size - len(depths)
    roots = np.pad(trees.roots, spare, constant_values=~len(values))
    values = np.pad(values, [(0, 1), (0, 0)], constant_values=identity_of(node.op.combiner, x.dtype))
    nodes, places = _nodes(trees, roots, dtype)
    depths = np.pad(depths, spare).reshape(count, size).max(1)
    groups = np.column_stack([depths, np.stack([places, np.pad(starts, spare)], 1).reshape(count, -1)]).astype(dtype)
    op = Descend(node.op.combiner, node.op.targets, int(depths.mean()))
    return emit(op, _keys(reinterpreted(x, dtype), where), *map(constant, (nodes, groups, values)))


def _keys(bits: Any, select: Any) -> Any:
    """Of a wire or an array of floats' bits. Both zeros get one key, and every NaN the largest."""
    largest = int(np.iinfo(bits.dtype).max)
    magnitude = bits & largest
    return select(magnitude > _infinity(bits.dtype), largest, select(bits < 0, -magnitude, magnitude))


def _infinity(dtype: DType) -> int:
    return int(np.array(np.inf, f"f{dtype.itemsize}").view(dtype))


def _with_searches(trees: Trees) -> Trees:
    """A set of categories comes as a chain of tests for equality. A binary search finds a member in fewer steps."""
    is_member, (passed, failed) = (trees.tests == Test.EQ) & ~np.isnan(trees.thresholds), trees.children.T
    following = np.maximum(failed, 0)
    is_alike = (trees.features[following] == trees.features) & (passed[following] == passed)
    goes_on = is_member & (failed >= 0) & is_member[following] & is_alike
    goes_on &= np.bincount(failed[goes_on], minlength=len(failed))[following] == 1  # so that no chains merge
    heads, added = np.setdiff1d(np.flatnonzero(goes_on), failed[goes_on]), list[tuple[Any, ...]]()

    def search(head: int, members: Array, otherwise: int, takes_missing: bool) -> int:
        """NaN goes the way of the least member."""
        if len(members) == 1:
            added.append((trees.features[head], Test.EQ, takes_missing, (passed[head], otherwise), members[0]))
        else:
            low, high = np.array_split(members, 2)
            halves = search(head, low, otherwise, takes_missing), search(head, high, otherwise, False)
            added.append((trees.features[head], Test.LEQ, True, halves, low[-1]))
        return len(failed) + len(added) - 1

    starts = []
    for head in heads:
        chain = [head]
        while goes_on[chain[-1]]:
            chain.append(failed[chain[-1]])
        members = np.unique(trees.thresholds[chain])
        starts.append(search(head, members, failed[chain[-1]], bool(trees.takes_missing[chain].any())))
    if not added:
        return trees
    old = trees.features, trees.tests, trees.takes_missing, trees.children, trees.thresholds
    columns = [
        np.concatenate([x, np.array(new, x.dtype)]) for x, new in zip(old, zip(*added, strict=True), strict=True)
    ]
    for column in columns:
        column[heads] = column[starts]
    return Trees(trees.roots, *columns)


def _with_simple_equalities(trees: Trees) -> Trees:
    """One value and NaN are no range. So what fails such a test meets a second, which only NaN passes."""
    split = np.flatnonzero((trees.tests == Test.EQ) & trees.takes_missing & ~np.isnan(trees.thresholds))
    if not len(split):
        return trees
    count = len(trees.tests)
    source = np.append(np.arange(count), split)
    takes_missing, children, thresholds = trees.takes_missing[source], trees.children[source], trees.thresholds[source]
    takes_missing[split], children[split, 1], thresholds[count:] = False, np.arange(count, len(source)), np.nan
    return Trees(trees.roots, trees.features[source], trees.tests[source], takes_missing, children, thresholds)


def _ranges(trees: Trees, dtype: DType) -> tuple[Array, Array]:
    """The first and last key of those that pass each test. For NEQ that is all the way round, and NaN passes."""
    nan, infinity = np.iinfo(dtype).max, _infinity(dtype)
    key = _keys(trees.thresholds.view(dtype), np.where).astype(dtype)
    bottom, top = (np.where(trees.takes_missing, nan, end).astype(dtype) for end in (-infinity - 1, infinity + 1))
    low = np.choose(trees.tests, [bottom, bottom, key, key + 1, key, key + 1])
    high = np.choose(trees.tests, [key, key - 1, top, top, key, key - 1])
    # No number equals a threshold of NaN, or is more or less. No row has the key past infinity.
    is_nan, is_unequal = key == nan, trees.tests == Test.NEQ
    low[is_nan] = np.where(is_unequal, -infinity, top)[is_nan]
    high[is_nan] = np.where(is_unequal, nan, top)[is_nan]
    return low, high


def _nodes(trees: Trees, roots: Array, dtype: DType) -> tuple[Array, Array]:
    """The table of nodes, and where the roots are in it. A pair of nodes for each branch, and then the roots."""
    low, high = _ranges(trees, dtype)
    links = np.concatenate([trees.children.ravel(), roots, roots[: len(roots) % 2]])
    places = (np.arange(len(links)) >> 1) * Descent.PAIR + (np.arange(len(links)) & 1)
    table, is_leaf = np.empty((len(links) // 2, Descent.PAIR), dtype), links < 0
    branches = np.maximum(links, -1)
    fields = {
        Descent.FEATURE: np.append(trees.features, 0)[branches],
        Descent.LOW: np.where(is_leaf, ~links, np.append(low, 0)[branches]),
        Descent.SPAN: np.append(high - low, -1)[branches],
        Descent.NEXT: np.where(is_leaf, places, links * Descent.PAIR),
    }
    for offset, column in fields.items():
        table[:, offset : offset + 2] = column.reshape(-1, 2)
    return table.ravel(), places[trees.children.size :][: len(roots)]
