"""Operators that can say themselves with others do so, before a graph is streamed or compiled."""

from __future__ import annotations

from rillet.graph import Graph, Node, Op, Rules
from rillet.graph.graph import Replacement
from rillet.ops.quantization import Conversion
from rillet.transforms.declutter import declutter
from rillet.transforms.integers import on_integers

_rewrite = Rules()


@_rewrite(Op)
def expand(node: Node[Op]) -> Replacement:
    return node.op.expand(node)


def expanded(graph: Graph) -> Graph:
    """From a decluttered graph to another; the very same if it has only core operators."""
    if any(type(node.op).expand is not Op.expand for node in graph.walk()):
        graph = declutter(_rewrite.apply(graph))
    return on_integers(graph) if any(isinstance(node.op, Conversion) for node in graph.walk()) else graph
