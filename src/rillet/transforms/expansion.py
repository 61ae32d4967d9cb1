"""Operators that can say themselves with others do so, when a stage has no use for them whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from rillet.graph import Cost, Graph, Node, Op, Rules, Wire, ancestry, next_serial, scope
from rillet.graph.graph import Replacement, hook, is_outside, native_body
from rillet.ops.quantization import Conversion
from rillet.transforms.declutter import declutter
from rillet.transforms.declutter.folding import fold_constants
from rillet.transforms.integers import on_integers


def expanded(graph: Graph, keeps: Callable[[Node[Any]], object] = native_body) -> Graph:
    """From a decluttered graph to another; the very same if it has only core operators.

    By default, a node with a C function stays whole.
    """
    if any(type(node.op).expand is not Op.expand for node in graph.walk()):
        graph = _replaced(graph, lambda node: None if keeps(node) else node.op.expand(node))
    return on_integers(graph) if any(isinstance(node.op, Conversion) for node in graph.walk()) else graph


def has_outside_operators(graph: Graph) -> bool:
    return any(is_outside(node.op) for node in graph.walk())


def states_its_cost(node: Node[Any]) -> bool:
    """Whether it is an outside operator whose own counts stand, in place of those of its expansion."""
    return is_outside(node.op) and node.op.cost(node.input_facts) is not None


def for_counting(graph: Graph) -> Graph:
    """With each outside operator that states no cost expanded."""

    def replace(node: Node[Any]) -> Replacement:
        return node.op.expand(node) if is_outside(node.op) and not states_its_cost(node) else None

    return _replaced(graph, replace) if has_outside_operators(graph) else graph


def for_quantizing(graph: Graph) -> Graph:
    """With the layers inside custom operators in sight, beside their weights."""

    def replace(node: Node[Any]) -> Replacement:
        if own := hook(node.op, "quantize"):
            return cast(Replacement, own(node))
        if is_outside(node.op):
            return None if native_body(node) else node.op.expand(node)
        return fold_constants(node)  # one operator may hand another its weights transposed

    has_any = any(is_outside(node.op) or hook(node.op, "quantize") for node in graph.walk())
    return _replaced(graph, replace) if has_any else graph


def _replaced(graph: Graph, replace: Callable[[Node[Any]], Replacement]) -> Graph:
    rules = Rules()

    @rules(Op)
    def expand(node: Node[Op]) -> Replacement:
        return replace(node)

    return declutter(rules.apply(graph))


def expansion_of(node: Node[Any]) -> list[Wire] | None:
    """New wires for its outputs, in the current scope."""
    with scope.origin(node.origin):
        found = node.op.expand(node)
    return None if found is None else [found] if isinstance(found, Wire) else list(found)


def cost_of_node(node: Node[Any]) -> Cost | None:
    """Its operator's own, or else that of its expansion."""
    cost: Cost | None = node.op.cost(node.input_facts)
    first = next_serial()
    if cost is not None or not is_outside(node.op) or (wires := expansion_of(node)) is None:
        return cost
    costs = [cost_of_node(inner) for inner in ancestry(wires, lambda inner: inner.serial > first)]
    return None if None in costs else sum(filter(None, costs), Cost())
