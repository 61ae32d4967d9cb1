"""Attention to a cache gets a second version, for a single query.

A decoder's one graph serves both its prompt and each token. For a prompt it pays to transpose the keys, and for a token
that copy would cost more than the attention.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rillet.codegen.ir.hints import SizeHints
from rillet.graph import Dim, Graph, Node, dims, scope
from rillet.graph.graph import ancestry
from rillet.ops import Broadcast, Einsum, Elementwise, Reduce, Reshape, Softmax, Transpose, Wire, emit, from_sizes
from rillet.ops.bodies import branch

_BETWEEN = Elementwise | Softmax | Reduce | Reshape | Transpose | Broadcast
"""What may stand between the scores and their product with the values."""
_MOST_NODES = 48


@dataclass(eq=False)
class _Attention:
    nodes: list[Node[Any]]
    """In order. The last is the product with the values."""
    queries: Dim
    results: list[Wire]
    """Those of its wires that the rest of the graph reads."""


def version_attention(graph: Graph, hint: SizeHints, *, nested: bool = False) -> Graph:
    found = {x.nodes[-1]: x for node in graph.nodes if (x := _attention_from(node, graph)) and hint(x.queries) > 1}
    bodies: dict[Node[Any], dict[str, Any]] = {}
    for node in graph.nodes:
        for name, body in node.op.nested_graphs.items():
            if (new := version_attention(body, hint, nested=True)) is not body:
                bodies.setdefault(node, {})[name] = new
    if not (found or bodies):
        return graph
    wires = {wire: wire for wire in graph.inputs}

    def build(node: Node[Any], _: list[Wire]) -> Sequence[Wire]:
        op = replace(node.op, **bodies[node]) if node in bodies else None
        wires.update(zip(node.outputs, node.rebuilt([wires[x] for x in node.inputs], op).outputs, strict=True))
        if attention := found.get(node):
            with scope.origin(node.origin):
                wires.update(zip(attention.results, _both_versions(attention, wires), strict=True))
        return [wires[x] for x in node.outputs]

    with graph.scope(nested=nested):
        graph.replay(graph.inputs, build)
        closed = Graph.close(graph.inputs, [wires[wire] for wire in graph.outputs])
    return replace(graph, outputs=closed.outputs, guards=closed.guards, binders=closed.binders)


def _both_versions(attention: _Attention, outside: dict[Wire, Wire]) -> list[Wire]:
    def version(queries: Dim) -> list[Wire]:
        def resized(wire: Wire) -> list[Dim]:
            return [queries if dim == attention.queries else dim for dim in wire.shape]

        def entering(wire: Wire) -> Wire:
            x = outside[wire]
            for axis, size in enumerate(resized(wire)):
                x = x.narrow(axis, 0, size)
            return x

        own: dict[Wire, Wire] = {}
        for node in attention.nodes:
            operands = [own.get(wire) or entering(wire) for wire in node.inputs]
            with scope.origin(node.origin):
                match node.op:
                    case Reshape():
                        own[node.output] = operands[0].reshape(resized(node.output))
                    case Broadcast():
                        own[node.output] = operands[0].broadcast_to(resized(node.output))
                    case op:
                        own[node.output] = emit(op, *operands)
        return [own[wire].broadcast_to(wire.shape) for wire in attention.results]

    return branch(from_sizes(attention.queries).equal(1), lambda: version(1), lambda: version(attention.queries))


def _attention_from(scores: Node[Any], graph: Graph) -> _Attention | None:
    """If the node gives scores for as many queries as a symbol says, and for another number of keys."""
    if not isinstance(scores.op, Einsum) or any(wire.value is not None for wire in scores.inputs):
        return None
    own = [[dim for dim in a.shape if dim not in b.shape] for a, b in (scores.inputs, scores.inputs[::-1])]
    reached = [scores]
    for node in reached:
        for reader in graph.readers[node.output]:
            if isinstance(reader.op, Einsum) and any(isinstance(x.op, Softmax | Reduce) for x in reached):
                kept = (dim for dim in own[0] + own[1] if dim in reader.output.shape)
                queries = next((dim for dim in kept if isinstance(dims.atom_of(dim), dims.Symbol)), None)
                return None if queries is None else _between(scores, reader, queries, graph)
            if isinstance(reader.op, _BETWEEN) and reader not in reached and len(reached) < _MOST_NODES:
                reached.append(reader)
    return None


def _between(scores: Node[Any], mixing: Node[Any], queries: Dim, graph: Graph) -> _Attention | None:
    inside = {scores}
    for node in ancestry([mixing.output], lambda node: node.depth > scores.depth):
        if any(wire.producer in inside for wire in node.inputs):
            inside.add(node)
    if not all(isinstance(node.op, _BETWEEN) for node in inside - {scores, mixing}):
        return None
    pending = [wire for node in inside - {scores, mixing} for wire in node.inputs]
    while pending:  # a mask that nothing else reads comes along, and so stays fused
        wire = pending.pop()
        is_private = wire not in graph.outputs and inside.issuperset(graph.readers[wire])
        if wire.producer not in inside and is_private and isinstance(wire.producer.op, Elementwise):
            inside.add(wire.producer)
            pending += wire.producer.inputs
    turns = {node: i for i, node in enumerate(graph.nodes)}
    nodes = sorted(inside, key=turns.__getitem__)
    for node in graph.nodes[turns[scores] : turns[mixing]]:  # views of the weights, as when those are outputs
        if isinstance(node.op, Reshape | Transpose) and node not in inside and node.inputs[0].producer in inside:
            inside.add(node)
            nodes.insert(-1, node)
    outer = [reader for node in nodes for reader in graph.readers[node.output] if reader not in inside]
    sizes = {dim for node in nodes for wire in (*node.inputs, node.output) for dim in wire.shape}
    is_merged = any(dim != queries and dims.divide_exactly(dim, queries) not in (None, 0) for dim in sizes)
    if is_merged or any(turns[reader] < turns[mixing] for reader in outer):
        return None
    read = {*graph.outputs, *(wire for reader in outer for wire in reader.inputs)}
    return _Attention(nodes, queries, [node.output for node in nodes if node.output in read])
