"""A graph built again with other formulas for its sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rillet.graph import Dim, Graph, Guard, Node, Scope, dims, scope
from rillet.graph.attributes import with_dims
from rillet.ops import Reshape, Sizes, Slice, Wire, emit_all, from_sizes, placeholder


def resized(
    graph: Graph, change: Callable[[Dim], Dim], assumed: Iterable[Guard] = (), inputs: Sequence[Wire] | None = None
) -> Graph:
    """`change` keeps each size's value while the `assumed` guards hold. They join the graph's own.

    If it changes the sizes of inputs, `inputs` are the new ones.
    """
    with scope.spelled(scope.Spelling.PLAIN), Scope(assumed):
        return rebuilt_with(graph, graph.inputs if inputs is None else inputs, change)


def rebuilt_with(graph: Graph, inputs: Sequence[Wire], change: Callable[[Dim], Dim]) -> Graph:
    """In the current scope."""

    def body(inner: Graph) -> Graph:
        with Scope(nested=True):
            entries = [placeholder(wire.producer.origin, with_dims(wire.fact, change)) for wire in inner.inputs]
            return rebuilt_with(inner, entries, change)

    def build(node: Node[Any], operands: list[Wire]) -> Sequence[Wire]:
        op = node.op
        if not (op.free_symbols() or op.binds):
            return node.rebuilt(operands).outputs
        fields = {field.name: with_dims(getattr(op, field.name), change) for field in dataclasses.fields(op)}
        op = dataclasses.replace(op, **(fields | {label: body(inner) for label, inner in op.nested_graphs.items()}))
        with scope.origin(node.origin):
            match op:
                case Reshape(shape):
                    return [operands[0].reshape(shape)]
                case Slice(axis, start, count, step):
                    return [operands[0].narrow(axis, start, count, step)]
                case Sizes(values, shape, dtype):
                    return [from_sizes(values, dtype).reshape(shape)]
            return emit_all(op, *operands)

    for guard in graph.guards:
        left, right = change(guard.left), change(guard.right)
        if (left != right) if guard.exact else dims.lower_bound(left - right) < 0:
            scope.current_scope().add_guard(dataclasses.replace(guard, left=left, right=right))
    closed = Graph.close(inputs, dataclasses.replace(graph, guards=()).replay(inputs, build))
    return dataclasses.replace(closed, output_names=graph.output_names)
