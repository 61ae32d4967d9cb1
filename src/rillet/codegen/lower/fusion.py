"""Which nodes share a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from rillet.codegen.passes.settings import Setting
from rillet.graph import Dim, Graph, Node, Shape
from rillet.ops import Constant, Contraction, Elementwise, Gather, Reduce, ViewOp, Wire

_MOST_NODES = 64
_Rows: TypeAlias = tuple[Shape, tuple[int, ...]]
"""A shape, and the axes of it that are reduced."""


@dataclass(eq=False)
class Group:
    """Pointwise nodes, with one contraction at their head or any number of like reductions among them."""

    root: Node[Any]
    """The kernel runs in this node's turn."""
    nodes: list[Node[Any]]
    outputs: list[Wire]
    rows: _Rows | None = None
    contraction: Node[Contraction] | None = None
    inputs: list[Wire] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return self.rows[0] if self.rows else self.root.output.shape


def fuse(graph: Graph, is_native: Callable[[Node[Any]], bool]) -> dict[Node[Any], Group]:
    """The group of each node that computes.

    A node joins its readers if they are all in one group, so no group can come to depend on itself.
    Contractions choose first: their epilogues are free, where a norm would compute those nodes in every pass.
    """
    fusion = _Fusion(graph)
    kinds = Elementwise, Gather, Contraction, Reduce
    nodes = [node for node in graph.nodes if isinstance(node.op, kinds) and is_native(node)]
    tails = fusion.grow([node for node in nodes if not isinstance(node.op, Reduce) and node not in fusion.rows])
    groups = {node: group for node, group in tails.items() if group.contraction}
    groups |= fusion.grow([node for node in nodes if node not in groups])
    for group in dict.fromkeys(groups[node] for node in nodes if groups[node].root is node):
        group.nodes.reverse()
        group.inputs = [w for w in _read_by(group.nodes) if groups.get(w.producer) is not group]
        fusion.join_producer(group, groups)
    return groups


def _read_by(nodes: Iterable[Node[Any]]) -> list[Wire]:
    return list(dict.fromkeys(wire for node in nodes for wire in node.inputs))


def _is_pointwise_operand(wire: Wire, reader: Node[Any]) -> bool:
    return not isinstance(reader.op, Contraction) and not (isinstance(reader.op, Gather) and wire is reader.inputs[0])


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.turn = {node: i for i, node in enumerate(graph.nodes)}
        self._inputs, self._measured = set(graph.inputs), {name for node in graph.binders for name in node.op.binds}
        self._equal_dims: dict[Dim, Dim] = {guard.right: guard.left for guard in graph.guards if guard.exact}
        self.rows: dict[Node[Any], _Rows] = {}
        """For reductions and what is computed from them at their own size."""
        self._activations: set[Wire] = set()
        """The results of contractions, and what is computed from them at their own size, short of a norm."""
        self._layer: dict[Node[Any], int] = {}
        """The number of the last contraction that each node waits for."""
        layers = itertools.count(1)
        for node in graph.nodes:
            waited_for = max((self._layer[wire.producer] for wire in node.inputs), default=0)
            self._layer[node] = next(layers) if isinstance(node.op, Contraction) else waited_for
            is_norm = any(wire.producer in self.rows for wire in node.inputs)
            if isinstance(node.op, Contraction) or (self._activations_into(node) and not is_norm):
                self._activations.add(node.output)
            if isinstance(node.op, Reduce):
                self.rows[node] = node.inputs[0].shape, node.op.over
            elif isinstance(node.op, Elementwise):
                for wire in node.inputs:
                    if wire.producer in self.rows and self.same(wire.shape, node.output.shape):
                        self.rows[node] = self.rows[wire.producer]

    def same(self, a: Shape, b: Shape) -> bool:
        equal = self._equal_dims
        return a == b or [equal.get(dim, dim) for dim in a] == [equal.get(dim, dim) for dim in b]

    def grow(self, nodes: list[Node[Any]]) -> dict[Node[Any], Group]:
        groups: dict[Node[Any], Group] = {}
        for node in reversed(nodes):
            wire, readers = node.output, self.graph.readers[node.output]
            group = groups.get(readers[0]) if readers and wire not in self.graph.outputs else None
            is_private = all(groups.get(reader) is group and _is_pointwise_operand(wire, reader) for reader in readers)
            if group is None or not is_private or not self._admits(group, node):
                group = Group(node, [], [wire])
            group.nodes.append(node)
            if isinstance(node.op, Contraction):
                group.contraction = node
            elif isinstance(node.op, Reduce) or not self._has_size_of(group, node):
                group.rows = self.rows[node]
            groups[node] = group
        return groups

    def _has_size_of(self, group: Group, node: Node[Any]) -> bool:
        return self.same(node.output.shape, group.shape) or self.same(node.output.shape, group.root.output.shape)

    def _admits(self, group: Group, node: Node[Any]) -> bool:
        if len(group.nodes) >= _MOST_NODES or self._merges_long_before(node, group.root):
            return False
        if isinstance(node.op, Contraction):
            return not group.contraction and not group.rows and self._has_size_of(group, node)
        if not isinstance(node.op, Reduce) and self._has_size_of(group, node):
            return True
        if node not in self.rows or group.contraction:
            return False
        shape, over = self.rows[node]
        if group.rows:
            return self.same(group.rows[0], shape) and group.rows[1] == over
        return self.same(group.shape, shape) or self.same(group.shape, node.output.shape)

    def _merges_long_before(self, node: Node[Any], root: Node[Any]) -> bool:
        """Whether it merges activations, layers before `root`. If it waited, they would all stay alive meanwhile.

        So a sum of skip connections grows layer by layer, while each term is still cached.
        """
        return self._layer[root] - self._layer[node] > 1 and len(self._activations_into(node)) > 1

    def _activations_into(self, node: Node[Any]) -> set[Wire]:
        """Those that it reads pointwise, at its own size."""
        operands = node.inputs if isinstance(node.op, Elementwise) else ()
        return {wire for wire in operands if wire in self._activations and self.same(wire.shape, node.output.shape)}

    def join_producer(self, group: Group, groups: dict[Node[Any], Group]) -> None:
        """Make a pointwise group a further output of the kernel that computes its latest input."""
        computed = [wire for wire in group.inputs if not isinstance(wire.producer.op, Constant | Setting)]
        if group.rows or group.contraction or not computed:
            return

        def ready_at(wire: Wire) -> int:
            """An input is there from the start, and a view as soon as what it shows."""
            while isinstance(wire.producer.op, ViewOp) and not wire.producer.symbols & self._measured:
                (wire,) = wire.producer.inputs
            if wire in self._inputs:
                return -1
            return self.turn[groups[wire.producer].root if wire.producer in groups else wire.producer]

        host = groups.get(max(computed, key=ready_at).producer)
        if host is None or host.rows or not self.same(host.shape, group.shape):
            return
        shared = [wire for wire in computed if groups.get(wire.producer) is host]
        if any(ready_at(wire) >= self.turn[host.root] for wire in computed if wire not in shared):
            return
        fits = len(host.nodes) + len(group.nodes) <= _MOST_NODES
        if fits and all(_is_pointwise_operand(w, node) for node in group.nodes for w in node.inputs if w in shared):
            host.nodes += group.nodes
            host.outputs += group.outputs
            host.inputs += [wire for wire in group.inputs if wire not in shared and wire not in host.inputs]
            groups.update(dict.fromkeys(group.nodes, host))
