"""The gradient of what every step of a scan reads is a sum over the steps, best taken outside the loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rillet.graph import Graph, Node, dims
from rillet.graph.graph import ancestry
from rillet.ops import Concat, Einsum, Elementwise, ViewOp, Window, Wire
from rillet.ops import elementwise as mini
from rillet.ops.functions import contract
from rillet.transforms.gradients.sums import is_zero_padding


@dataclass
class SumsOverSteps:
    """Plans how to sum wires of a body over all steps. A contraction is done once, after the loop, on stacks."""

    body: Graph
    history: Mapping[Wire, Wire]
    """The stacks that the loop reads."""
    changing: Set[Wire]
    accumulated: list[Wire] = field(default_factory=list)
    stacked: list[Wire] = field(default_factory=list)
    totals: dict[Wire, Wire] = field(default_factory=dict)
    stacks: dict[Wire, Wire] = field(default_factory=dict)

    def plan(self, wire: Wire) -> Callable[[], Wire]:
        """What gives the sum, once `totals` and `stacks` hold the loop's results."""
        node = wire.producer
        if self._keeps_its_shapes(node) and _is_linear(node):
            parts = [self.plan(operand) for operand in node.inputs]
            return lambda: node.rebuilt([part() for part in parts]).output
        if self._keeps_its_shapes(node) and isinstance(node.op, Einsum) and all(map(self._stacks_well, node.inputs)):
            self.stacked += [x for x in dict.fromkeys(node.inputs) if x not in self.history and x not in self.stacked]
            return partial(self._contracted, node)
        if wire not in self.accumulated:
            self.accumulated.append(wire)
        return lambda: self.totals[wire]

    def _keeps_its_shapes(self, node: Node[Any]) -> bool:
        mentioned = node.symbols | dims.symbols_of(*(dim for wire in node.inputs for dim in wire.shape))
        return all(mentioned.isdisjoint(binder.op.binds) for binder in self.body.binders)

    def _stacks_well(self, wire: Wire) -> bool:
        """A stack of one tensor, or of overlapping windows, would be mostly copies."""
        views = ancestry([wire], lambda node: isinstance(node.op, ViewOp))
        return wire in self.changing and not any(isinstance(node.op, Window) for node in views)

    def _contracted(self, node: Node[Any]) -> Wire:
        a, b = (self.history.get(wire) or self.stacks[wire] for wire in node.inputs)
        return contract(a, ["step", *node.op.left], b, ["step", *node.op.right], node.op.result)


def _is_linear(node: Node[Any]) -> bool:
    op = node.op
    is_sum = isinstance(op, Elementwise) and op.function is mini.ADD
    return is_sum or isinstance(op, ViewOp | Concat) or is_zero_padding(op)
