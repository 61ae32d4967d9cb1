"""Putting elements in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rillet.graph import F32, F64, I32, I64, Array, Axes, Cost, Dim, Fact, Op, scope
from rillet.ops.views import known, same_positions

_LONGEST = (1 << 31) - 1  # so that a position fits an int32


@dataclass(frozen=True)
class Argsort(Op):
    """The positions of the first `count` elements along the last axis, in sorted order.

    Equal elements keep their order, the two zeros are equal, and NaN is the largest.
    """

    count: Dim
    descending: bool

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        (x,) = inputs
        if x.dtype not in (F32, F64, I32, I64) or not x.rank:
            raise scope.refuse(f"cannot sort [{x}]")
        scope.require(x.shape[-1], at_least=self.count, reason="the axis has fewer elements than are asked for")
        scope.require(_LONGEST, at_least=x.shape[-1], reason="the axis is too long to sort")
        return [Fact(I64, (*x.shape[:-1], self.count))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        (x,), (count,) = inputs, known([self.count])
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        return [order[..., :count].astype(I64)]

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        return [same_positions(inputs[0].rank, inputs[0].rank - 1)]

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        (x,), (result,) = inputs, self.facts(inputs)
        return self.comparing(x.size, result.size) + Cost.moving(x, result)

    @staticmethod
    def comparing(elements: Dim, kept: Dim) -> Cost:
        """Two passes find the candidates. Sorting takes about 16 comparisons for each."""
        return Cost(compares=2 * elements + 16 * kept)
