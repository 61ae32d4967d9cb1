"""The one graph type: inputs, outputs, and whatever lies between them."""

from __future__ import annotations

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet.graph import dims
from rillet.graph.errors import InputError, ShapeError
from rillet.graph.facts import Array, Fact, solve_sizes
from rillet.graph.node import Input, Node
from rillet.graph.op import Cost, Validation, is_outside
from rillet.graph.scope import Guard, Scope, current_scope
from rillet.graph.streaming import Pulsing, State

if TYPE_CHECKING:
    from rillet.ops.wire import Wire


@dataclass(frozen=True, eq=False)
class Graph:
    """Immutable. Only what the outputs need belongs to it, so dead code never exists."""

    inputs: tuple[Wire, ...]
    outputs: tuple[Wire, ...]
    output_names: tuple[str, ...] = ()
    guards: tuple[Guard, ...] = ()
    binders: tuple[Node[Any], ...] = ()
    """Nodes that give symbols their values. A node that mentions such a symbol needs its binder."""
    given_sizes: Mapping[str, int] = field(default_factory=dict)
    """Values of an enclosing graph's symbols, for `evaluate`."""
    states: tuple[State, ...] = ()
    """The last inputs, whose next values are the last outputs, in this order."""
    pulsing: Pulsing | None = None

    @classmethod
    def close(cls, inputs: Sequence[Wire], outputs: Sequence[Wire] | Mapping[str, Wire]) -> Graph:
        """The graph built in the current scope."""
        scope = current_scope()
        names, wires = (tuple(outputs), outputs.values()) if isinstance(outputs, Mapping) else ((), outputs)
        graph = cls(tuple(inputs), tuple(wires), names, tuple(scope.guards.values()), tuple(scope.binders))
        if not graph.binders:
            return graph
        live = set(graph.nodes)
        unbound = {name for node in graph.binders if node not in live for name in node.op.binds}
        guards = tuple(guard for guard in graph.guards if unbound.isdisjoint(guard.symbols))
        return dataclasses.replace(graph, guards=guards, binders=tuple(n for n in graph.binders if n in live))

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(wire.producer.op.label for wire in self.inputs if isinstance(wire.producer.op, Input))

    @property
    def fed(self) -> dict[str, Wire]:
        """The inputs that are not state."""
        return dict(zip(self.input_names, self.inputs[: len(self.inputs) - len(self.states)], strict=False))

    @property
    def results(self) -> dict[str, Wire]:
        """The outputs that are not state."""
        return dict(zip(self.output_names, self.outputs[: len(self.outputs) - len(self.states)], strict=False))

    @property
    def carried(self) -> list[tuple[State, Wire, Wire]]:
        """Each state, with its input and its output."""
        inputs, outputs = (wires[len(wires) - len(self.states) :] for wires in (self.inputs, self.outputs))
        return list(zip(self.states, inputs, outputs, strict=True))

    @cached_property
    def nodes(self) -> list[Node[Any]]:
        """In an order that can run, and as near as possible to the order in which they were made."""
        binder_of = {name: node for node in self.binders for name in node.op.binds}
        waiting: dict[Node[Any], int] = {}
        followers = defaultdict(list)
        pending = [wire.producer for wire in self.inputs + self.outputs]
        while pending:
            node = pending.pop()
            if node not in waiting:
                needs = {wire.producer for wire in node.inputs}
                needs.update(binder_of[name] for name in (node.symbols if binder_of else ()) if name in binder_of)
                waiting[node] = len(needs)
                pending += needs
                for need in needs:
                    followers[need].append(node)
        ready = sorted((node.serial, node) for node, count in waiting.items() if not count)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for node in followers[order[-1]]:
                waiting[node] -= 1
                if not waiting[node]:
                    heapq.heappush(ready, (node.serial, node))
        assert len(order) == len(waiting), "a size depends on itself"
        return order

    @cached_property
    def readers(self) -> Mapping[Wire, list[Node[Any]]]:
        """The nodes that read each wire, in order, each once."""
        readers: dict[Wire, list[Node[Any]]] = {wire: [] for node in self.nodes for wire in node.outputs}
        for node in self.nodes:
            for wire in dict.fromkeys(node.inputs):
                readers[wire].append(node)
        return readers

    @cached_property
    def free_symbols(self) -> frozenset[str]:
        """The symbols that no node of this graph binds."""
        mentioned = frozenset[str]().union(*(n.symbols for n in self.nodes), *(g.symbols for g in self.guards))
        return mentioned.difference(*(node.op.binds for node in self.binders))

    @cached_property
    def validation(self) -> Validation:
        """The loosest among the nodes."""
        found = {node.op.validation for node in self.nodes} | {Validation.EXACT}
        return next(kind for kind in reversed(Validation) if kind in found)

    def walk(self) -> Iterator[Node[Any]]:
        """Every node, those of nested graphs too."""
        for node in self.nodes:
            yield node
            for body in node.op.nested_graphs.values():
                yield from body.walk()

    def scope(self, *, nested: bool = False) -> Scope:
        """A scope in which to build this graph's successor."""
        return Scope(self.guards, nested=nested)

    def cost(self) -> Cost | None:
        with self.scope():
            costs = [node.op.cost(node.input_facts) for node in self.nodes]
        return None if None in costs else sum(costs, Cost())

    def replay(
        self, inputs: Sequence[Wire], build: Callable[[Node[Any], list[Wire]], Sequence[Wire]] | None = None
    ) -> list[Wire]:
        """Copy this graph into the current scope, reading `inputs`. `build` may make each node differently."""
        scope = current_scope()
        for guard in self.guards:
            scope.add_guard(guard)
        wires = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            if node.outputs[0] not in wires:
                operands = [wires[wire] for wire in node.inputs]
                outputs = build(node, operands) if build else node.rebuilt(operands).outputs
                wires.update(zip(node.outputs, outputs, strict=True))
                if node.op.binds and outputs[0].producer not in scope.binders:
                    scope.binders.append(outputs[0].producer)
        return [wires[wire] for wire in self.outputs]

    def with_sizes(self, sizes: Mapping[str, int]) -> Graph:
        return dataclasses.replace(self, given_sizes={**self.given_sizes, **sizes})

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        """Run in NumPy: the oracle for generated code."""
        shapes = zip(self.input_names, self.inputs, inputs, strict=True)
        sizes = solve_sizes(((name, wire.fact.shape, x.shape) for name, wire, x in shapes), self.given_sizes)
        unchecked = _check(self.guards, sizes)
        values, kept = dict(zip(self.inputs, inputs, strict=True)), {*self.inputs, *self.outputs}
        for node in self.nodes:
            if node.outputs[0] in values:
                continue
            results = evaluate_node(node, [values[wire] for wire in node.inputs], sizes)
            values.update(zip(node.outputs, results, strict=True))
            if node.op.binds:
                sizes.update(zip(node.op.binds, node.op.bound_sizes(results), strict=True))
                unchecked = _check(unchecked, sizes)
            for wire in set(node.inputs) - kept:
                if self.readers[wire][-1] is node:
                    del values[wire]
        return [values[wire] for wire in self.outputs]


def evaluate_node(node: Node[Any], inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
    """Operators report an index out of range as `IndexError`; here it gets the node's name."""
    try:
        with np.errstate(all="ignore"):
            results = (node.op.with_sizes(sizes) if sizes else node.op).eval(inputs)
    except IndexError as error:
        raise InputError(f'"{node.origin}": {error}.') from None
    return _as_promised(node, results, sizes) if is_outside(node.op) else list(map(np.asarray, results))


def _as_promised(node: Node[Any], results: object, sizes: Mapping[str, int]) -> list[Array]:
    """What an outside operator's `eval` gave, if that is what its facts say."""
    op = node.op
    if not isinstance(results, Iterable) or isinstance(results, np.ndarray):
        raise ShapeError(f'"{node.origin}": the eval of {op.name} must give a list, with an array for each output.')
    arrays = list(map(np.asarray, results))
    if op.binds and len(arrays) == len(node.outputs):
        sizes = {**sizes, **dict(zip(op.binds, op.bound_sizes(arrays), strict=True))}
    given = [Fact(x.dtype, x.shape) for x in arrays]
    promised = [Fact(wire.dtype, tuple(dims.substitute(dim, sizes) for dim in wire.shape)) for wire in node.outputs]
    if given != promised:
        actual, declared = (" and ".join(f"[{fact}]" for fact in facts) for facts in (given, promised))
        raise ShapeError(
            f'"{node.origin}": the eval of {op.name} gave {actual or "nothing"}, where its facts say {declared}. '
            "Correct one of the two."
        )
    return arrays


def _check(guards: Sequence[Guard], sizes: Mapping[str, int]) -> list[Guard]:
    """Raise for a guard that fails, and return those whose symbols have no value yet."""
    unchecked = []
    for guard in guards:
        if dims.symbols_of(guard.left, guard.right) - sizes.keys():
            unchecked.append(guard)
        elif not guard.holds(sizes):
            raise InputError(guard.complaint(sizes))
    return unchecked


def initial_state(graph: Graph, feeds: Mapping[str, Array]) -> list[Array]:
    """What `evaluate` takes after the feeds, at the start of a stream."""
    sizes = solve_sizes((name, wire.shape, feeds[name].shape) for name, wire in graph.fed.items())
    return [
        np.full(
            [dims.value_of(dim, sizes) for dim in wire.shape], 0 if state.initial is None else state.initial, wire.dtype
        )
        for state, wire, _ in graph.carried
    ]
