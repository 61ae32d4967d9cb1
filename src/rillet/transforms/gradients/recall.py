"""Forward values for the way back. Storing each step of an activation costs more than taking the steps again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from rillet.graph import Node, is_float
from rillet.ops import Elementwise, Reduce, Wire, maximum, minimum

_LONGEST_CHAIN = 12


class Recall:
    """Cheap pointwise functions of one tensor are computed again, so that of all their steps only that is stored."""

    def __init__(self, nodes: Sequence[Node[Any]], outputs: Iterable[Wire]) -> None:
        stored = {
            *outputs,
            *(x for node in nodes if not isinstance(node.op, Elementwise | Reduce) for x in node.inputs),
        }
        self._roots: dict[Wire, Wire] = {}
        self._again: dict[tuple[Wire, bool], Wire] = {}
        for node in nodes:
            if _is_cheap(node) and node.output not in stored:
                roots = {self._roots.get(x, x) for x in node.inputs if _is_whole(x, node)}
                root = roots.pop() if len(roots) == 1 else None
                if root and is_float(root.dtype) and node.depth - root.producer.depth <= _LONGEST_CHAIN:
                    self._roots[node.output] = root

    def __call__(self, wire: Wire, *, for_sum: bool) -> Wire:
        """A sum is a kernel of its own, so it gets its own steps: shared ones would be stored after all."""
        if wire not in self._roots:
            return wire
        if (wire, for_sum) not in self._again:
            # Equal nodes merge. These start from the root under another name, which costs nothing in a kernel.
            root, node, renamed = self._roots[wire], wire.producer, minimum if for_sum else maximum
            operands = [renamed(x, x) if x is root else self(x, for_sum=for_sum) for x in node.inputs]
            self._again[wire, for_sum] = node.rebuilt(operands).output
        return self._again[wire, for_sum]


def _is_cheap(node: Node[Any]) -> bool:
    op = node.op
    return isinstance(op, Elementwise) and op.function.cost.operations == 1 and not op.function.cost.divides


def _is_whole(operand: Wire, node: Node[Any]) -> bool:
    return operand.value is None and operand.shape == node.output.shape
