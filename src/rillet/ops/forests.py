"""Ensembles of decision trees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from rillet.graph import F32, F64, I32, I64, Array, Axes, Cost, Fact
from rillet.ops.reductions import COMBINERS, Combiner, Reduction, identity_of
from rillet.ops.views import known, same_positions

_ROWS_AT_ONCE = 1 << 12  # so that evaluating a large batch takes little memory


class Test(IntEnum):
    """How a branch compares its feature with its threshold."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5


_COMPARISONS = np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal


@dataclass(frozen=True, eq=False)
class Trees:
    """All the branches of some trees, an array for each property. Branches may share children.

    A link is the number of a branch or, if negative, the complement of the number of a leaf.
    """

    roots: Array
    """A link for each tree."""
    features: Array
    tests: Array
    takes_missing: Array
    """Whether NaN passes the test."""
    children: Array
    """Two links for each branch: for rows that pass its test, and for those that fail."""
    thresholds: Array

    @classmethod
    def of(cls, roots: Array, branches: Array, thresholds: Array) -> Trees:
        """From its `tables`."""
        features, tests, takes_missing = branches[:, :3].T
        return cls(roots, features, tests, takes_missing.astype(bool), branches[:, 3:], thresholds)

    def tables(self) -> tuple[Array, Array, Array]:
        columns = self.features, self.tests, self.takes_missing, *self.children.T
        return self.roots.astype(I32), np.stack(columns, 1, dtype=I32, casting="unsafe"), self.thresholds

    def flaw(self, leaves: int) -> str | None:
        """What would make a row get lost. Generated code checks nothing."""
        count, links = len(self.children), np.append(self.children, self.roots)
        if not len(self.roots) or {len(x) for x in (self.features, self.tests, self.thresholds)} != {count}:
            return "its lists of nodes differ in length, or are empty"
        if links.min() < -leaves or links.max() >= count or self.features.min(initial=0) < 0:
            return "it refers to a node or a feature that does not exist"
        if not np.isin(self.tests, list(Test)).all():
            return "a node has an unknown mode"
        return "its nodes form a cycle" if sum(map(len, self._levels)) < count else None

    @cached_property
    def _levels(self) -> list[Array]:
        """The branches, each in a later group than all its parents."""
        parents = np.bincount(self.children[self.children >= 0], minlength=len(self.children))
        levels = [np.flatnonzero(parents == 0)]
        while len(levels[-1]):
            below = self.children[levels[-1]].ravel()
            below, counts = np.unique(below[below >= 0], return_counts=True)
            parents[below] -= counts
            levels.append(below[parents[below] == 0])
        return levels

    def folded(self, combine: np.ufunc, of_leaves: Array, step: int = 0) -> Array:
        """For each tree, its leaves' values combined. Each branch on the way up adds `step`."""
        found = np.concatenate([np.zeros(len(self.children), of_leaves.dtype), of_leaves.ravel()[::-1]])
        for level in reversed(self._levels):
            found[level] = combine(*found[self.children[level].T]) + step
        return found[self.roots]

    def leaves_for(self, x: Array) -> Array:
        """The leaf that each row reaches in each tree."""
        links = np.tile(self.roots.astype(I64), (len(x), 1))
        rows, trees = np.nonzero(links >= 0)
        while len(rows):
            at = links[rows, trees]
            values = x[rows, self.features[at]]
            passes = np.choose(self.tests[at], [compare(values, self.thresholds[at]) for compare in _COMPARISONS])
            passes |= self.takes_missing[at] & np.isnan(values)
            links[rows, trees] = at = self.children[at, 1 - passes]
            rows, trees = rows[at >= 0], trees[at >= 0]
        return ~links


@dataclass(frozen=True)
class Forest(Reduction):
    """`[rows, targets]`, of (x, *Trees.tables(), starts, values). All but `x`, `[rows, features]`, are constants.

    Each tree in turn combines the `values` of the row's leaf, `[leaves, width]`, into the targets from its start on.
    The order is fixed, because equal votes for two classes are common, and rounding then decides the label.
    """

    combiner: Combiner
    targets: int

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        x, *_, thresholds, _, values = inputs
        assert x.rank == 2 and x.dtype == thresholds.dtype == values.dtype and x.dtype in (F32, F64)
        return [Fact(x.dtype, (x.shape[0], self.targets))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        x, *tables, starts, values = inputs
        trees, combine = Trees.of(*tables), COMBINERS[self.combiner]
        result = np.full((len(x), self.targets), identity_of(self.combiner, x.dtype), x.dtype)
        for first in range(0, len(x), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            for start, leaves in zip(starts, trees.leaves_for(x[rows]).T, strict=True):
                span = result[rows, start : start + values.shape[1]]
                combine(span, values[leaves], out=span)
        return [result]

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        return [same_positions(2, 1)]

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        """As if the trees were balanced."""
        (x, roots, *_, values), (result,) = inputs, self.facts(inputs)
        trees, leaves, width = known([*roots.shape, *values.shape])
        each = Cost(compares=(leaves // trees).bit_length(), adds=width)
        return each * (trees * x.shape[0]) + Cost.moving(*inputs, result)
