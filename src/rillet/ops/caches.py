"""Key-value caches that an operator updates by position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rillet.graph import Array, Axes, Fact, Node
from rillet.ops.assembly import Assembly
from rillet.ops.functions import where
from rillet.ops.views import broadcast_positions
from rillet.ops.wire import Wire


@dataclass(frozen=True)
class ClearUnused(Assembly):
    """(cache, is_used) gives the cache with zeros in its other rows. If the cache is a state, those stay as they are.

    onnxruntime's attention does the same, when a cache's input and output are two buffers and when they are one.
    """

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return inputs[:1]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        cache, is_used = inputs
        return [np.where(is_used, cache, np.zeros((), cache.dtype))]

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        return [broadcast_positions(inputs, inputs[0].shape)]

    def expand(self, node: Node[ClearUnused]) -> Wire:
        cache, is_used = node.inputs
        return where(is_used, cache, 0)
