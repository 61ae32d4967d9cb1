"""Which updates may write over what they update, so that they cost no more than the rows that they change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

from rillet.codegen.ir.buffers import View
from rillet.codegen.lower.fusion import Group
from rillet.graph import Graph, Node
from rillet.ops import Broadcast, Concat, Constant, Delay, Measure, Reshape, Scatter, Transpose, ViewOp, Wire

Places: TypeAlias = Mapping[Wire, View]

_KEEPS_PLACE = Reshape | Transpose | Concat | Scatter
"""Operators whose result can lie where their first input does."""


class Overwriting:
    def __init__(self, graph: Graph, groups: Mapping[Node[Any], Group]) -> None:
        self._graph, self._groups = graph, groups

    @cached_property
    def _turns(self) -> dict[Node[Any], int]:
        """When each node runs. A fused one waits for its kernel."""
        turns = {node: i for i, node in enumerate(self._graph.nodes)}
        return turns | {node: turns[group.root] for node, group in self._groups.items()}

    def is_last_use(self, scatter: Node[Scatter]) -> bool:
        """Whether nothing reads the memory of its data from its turn on."""
        pending, seen = _placed_within(scatter.inputs[0]), set[Wire]()
        while pending:
            seen.add(wire := pending.pop())
            if wire in self._graph.outputs or wire in scatter.inputs[1:] or isinstance(wire.producer.op, Delay):
                return False
            for reader in self._graph.readers[wire]:
                if isinstance(reader.op, ViewOp | Measure):
                    pending |= {reader.output} - seen
                elif self._turns[reader] > self._turns[scatter]:
                    return False
        return True

    def places(self, old: Wire, new: Wire, before: View, after: View) -> Places | None:
        """Where each wire from `old` to `new` must lie, if `new` only appends to `old` or changes some of its rows.

        `before` and `after` are one stretch of memory, in the shapes of the two.
        """
        path: list[Node[Any]] = []
        while new is not old:
            if not isinstance(new.producer.op, _KEEPS_PLACE):
                return None
            path.append(new.producer)
            new = new.producer.inputs[0]
        view, places = before, {}
        for node in reversed(path):
            if isinstance(node.op, Scatter) and not self.is_last_use(node):
                return None
            shape = node.output.shape
            seen = view.through(node.op, shape) if isinstance(node.op, ViewOp) else replace(view, shape=shape)
            if seen is None:
                return None
            places[node.output] = view = seen
        return places if view.is_same_place(after) else None


def _placed_within(wire: Wire) -> set[Wire]:
    """The wires that placement may put where `wire` is, to spare a copy."""
    found, pending = set[Wire](), [wire]
    while pending:
        op = (wire := pending.pop()).producer.op
        if wire not in found and not isinstance(op, Constant | Broadcast):
            found.add(wire)
            if isinstance(op, _KEEPS_PLACE):
                pending += wire.producer.inputs if isinstance(op, Concat) else wire.producer.inputs[:1]
    return found
