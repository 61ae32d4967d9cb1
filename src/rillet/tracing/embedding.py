"""A finished graph, copied into the one being traced."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rillet.graph import Array, Dim, Expr, Fact, Graph, InputError, Node, PartialFact, Scope, dims, scope
from rillet.ops import Sizes, Wire, emit_all, from_sizes, placeholder
from rillet.tracing.conversions import cast, lift
from rillet.tracing.locations import at_users_line, untraceable
from rillet.tracing.tracer import Operand, Tracer


def gathered_feeds(names: Sequence[str], arrays: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    is_dict = len(arrays) == 1 and isinstance(arrays[0], Mapping)
    given = [*(arrays[0].items() if is_dict else zip(names, arrays, strict=False)), *named.items()]
    if len(given) != len(names) or dict(given).keys() != set(names) or (not is_dict and len(arrays) > len(names)):
        keys = [name for name, _ in given] if is_dict or not arrays else f"{len(arrays)} in order and {list(named)}"
        raise InputError(f"the model takes the inputs {list(names)}, each once, but is given {keys}.")
    return {name: dict(given)[name] for name in names}


def call_model(
    graph_at: Callable[[Mapping[str, Fact], Mapping[str, Array]], Graph],
    declared: Mapping[str, Fact | PartialFact],
    feeds: Mapping[str, Operand],
) -> dict[str, Tracer]:
    with at_users_line():
        wires = {name: _conformed(x, declared[name]) for name, x in feeds.items()}
        values = {name: wire.value for name, wire in wires.items() if wire.value is not None}
        graph = graph_at({name: wire.fact for name, wire in wires.items()}, values)
        if graph.states:
            raise untraceable("a model that has state", "Call the model that it was made from, and pulse the result.")
        inputs = [wires[name] for name in graph.input_names]
        outputs = _Copier(_solved(graph, inputs)).replay(graph, inputs)
        return dict(zip(graph.output_names, map(Tracer, outputs), strict=True))


def _conformed(x: Operand, fact: Fact | PartialFact) -> Wire:
    """A dtype of the same kind is converted, as a float64 that a NumPy constant has brought in."""
    tracer = lift(x)
    converts = fact.dtype is not None and np.can_cast(tracer.dtype, fact.dtype, "same_kind")
    return (cast(tracer, np.dtype(fact.dtype)) if converts else tracer).wire


def _solved(graph: Graph, inputs: Sequence[Wire]) -> dict[str, Dim]:
    """The graph's symbols, in terms of the shapes of `inputs`."""
    pairs: list[tuple[str, Dim, Dim]] = []
    for name, own, wire in zip(graph.input_names, graph.inputs, inputs, strict=True):
        reason = f'the model\'s input "{name}" is [{own.fact}], but it is given [{wire.fact}]'
        if (own.dtype, own.rank) != (wire.dtype, wire.rank):
            raise scope.refuse(reason)
        pairs += [(reason, a, b) for a, b in zip(own.shape, wire.shape, strict=True)]
    sizes: dict[str, Dim] = {}
    for _, own_dim, given in sorted(pairs, key=lambda pair: len(dims.symbols_of(pair[1]))):
        for name in dims.symbols_of(own_dim) - sizes.keys():
            rest = dims.substitute(own_dim, {name: 0})
            factor = dims.divide_exactly(own_dim - rest, dims.symbol(name))
            if isinstance(factor, int) and dims.symbols_of(rest) <= sizes.keys():
                sizes[name] = (given - dims.substitute(rest, sizes)) // factor
    for reason, own_dim, given in pairs:
        if dims.symbols_of(own_dim) - sizes.keys():
            raise scope.refuse(f"{reason}, which does not tell {own_dim}. Give that axis a symbol of its own")
        scope.require_equal(dims.substitute(own_dim, sizes), given, reason)
    return sizes


class _Copier:
    """Symbols that the graph binds itself get new names, so that it can be copied twice."""

    def __init__(self, sizes: Mapping[str, Dim]) -> None:
        self._sizes = sizes
        self._names: dict[str, str] = {}

    def replay(self, graph: Graph, inputs: Sequence[Wire]) -> list[Wire]:
        for guard in graph.guards:
            left, right = self._changed((guard.left, guard.right))
            if (left != right) if guard.exact else not scope.proves(left, at_least=right):
                scope.current_scope().add_guard(dataclasses.replace(guard, left=left, right=right))
        fitted = [wire.reshape(self._changed(own.shape)) for wire, own in zip(inputs, graph.inputs, strict=True)]
        return dataclasses.replace(graph, guards=()).replay(fitted, self._node)

    def _node(self, node: Node[Any], inputs: list[Wire]) -> Sequence[Wire]:
        op = node.op
        with scope.origin(node.origin):
            if isinstance(op, Sizes):
                return [from_sizes(self._changed(op.values), op.dtype).reshape(op.shape)]
            if op.free_symbols() or op.binds or op.nested_graphs:
                fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
                op = dataclasses.replace(op, **{name: self._changed(x, op.binds) for name, x in fields.items()})
            return emit_all(op, *inputs)

    def _changed(self, value: Any, bound: Sequence[str] = ()) -> Any:
        match value:
            case Expr():
                symbols = (atom for atom in dims.atoms_in(value) if isinstance(atom, dims.Symbol))
                own = {s.name: s for s in symbols if s.name not in self._sizes}
                renamed = {name: dims.symbol(self._renamed(name), signed=s.signed) for name, s in own.items()}
                return dims.substitute(value, {**self._sizes, **renamed})
            case str() if value in bound:
                return self._renamed(value)
            case tuple():
                return tuple(self._changed(item, bound) for item in value)
            case Fact(dtype, shape):
                return Fact(dtype, self._changed(shape))
            case Graph():
                with Scope(nested=True):
                    inputs = [placeholder(wire.producer.origin, self._changed(wire.fact)) for wire in value.inputs]
                    return Graph.close(inputs, self.replay(value, inputs))
        return value

    def _renamed(self, name: str) -> str:
        if name not in self._names:
            self._names[name] = scope.current_scope().fresh_name()
        return self._names[name]
