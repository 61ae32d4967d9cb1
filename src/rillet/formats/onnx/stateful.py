"""A saved model's states and pulsing, put back on its graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rillet.formats.onnx.messages import GraphProto
from rillet.formats.onnx.metadata import Metadata, damaged
from rillet.formats.onnx.saved_sizes import SavedSizes
from rillet.graph import I64, Array, Dim, Fact, Graph, LoadError, Node, dims, scope
from rillet.graph.streaming import LENGTH, POSITION, Cache, Pulsing, State, Timeline
from rillet.ops import Concat, Delay, Slice, Wire, concatenate, emit_all


def state_tensors(metadata: Metadata, graph: GraphProto) -> set[str]:
    """The inputs and outputs of the file that are not the user's."""
    names = [state.name for state in metadata.states] + ([metadata.started] if metadata.started else [])
    inputs, outputs = ({info.name for info in side} for side in (graph.input, graph.output))
    if len(set(names)) < len(names):
        raise damaged("two states have one name")
    for state in map(State, names):
        if state.input_name not in inputs or state.output_name not in outputs:
            raise damaged(f'there is no input "{state.input_name}" with an output "{state.output_name}"')
    return {name for state in map(State, names) for name in (state.input_name, state.output_name)}


def check_cut(metadata: Metadata, role: str, names: Collection[str], own: Collection[str], hidden: set[str]) -> None:
    """States need all that feeds them, and only the ends of a pulsed graph have a known delay."""
    for name in names:
        if name in hidden:
            raise LoadError(f'"{name}" is a state, which the model carries by itself. Leave it out of {role}s=.')
        if name not in own and (metadata.pulsing or (metadata.states and role == "input")):
            raise LoadError(
                f'cannot cut a model with state at its inner tensor "{name}". Cut the model that it was made from, '
                "and save that again."
            )


def check_frames(lines: Mapping[str, Timeline], wires: Mapping[str, Wire]) -> None:
    for name, wire in wires.items():
        if (line := lines.get(name)) and wire.shape[line.axis : line.axis + 1] != (line.frames,):
            raise LoadError(
                f'"{name}" is [{wire.fact}], but the model was pulsed with {line.frames} frames on its axis '
                f"{line.axis}. For another size, pulse the model that it was made from."
            )


def with_states(graph: Graph, metadata: Metadata, constants: Mapping[str, Array], sizes: SavedSizes) -> Graph:
    """`graph` has the states' inputs and outputs last."""
    states = [
        Cache(s.name, axes=s.axes) if s.axes else State(s.name, None if s.initial is None else constants[s.initial])
        for s in metadata.states
    ]
    graph = _with_steady_states(dataclasses.replace(graph, states=tuple(states)))
    pulsing = metadata.pulsing and _fitted_pulsing(metadata.pulsing, graph, sizes)
    return recognise_delays(dataclasses.replace(graph, pulsing=pulsing))


def _with_steady_states(graph: Graph) -> Graph:
    """Each next state has exactly the shape of its input, but for the sizes that the stream keeps."""
    with graph.scope() as current:
        following, grown = [], dict[Dim, Dim]()
        for state, before, after in graph.carried:
            if (before.dtype, before.rank) != (after.dtype, after.rank):
                raise damaged(f'the state "{state.name}" is [{before.fact}], and next [{after.fact}]')
            if state.initial is not None and not _fills(state.initial, before.fact):
                raise damaged(f'the initial value of the state "{state.name}" does not suit [{before.fact}]')
            for axis in state.axes if isinstance(state, Cache) else ():
                if not 0 <= axis < before.rank or not isinstance(dims.atom_of(before.shape[axis]), dims.Symbol):
                    raise damaged(f'the state "{state.name}" [{before.fact}] has no axis {axis} that can grow')
                grown.setdefault(before.shape[axis], after.shape[axis])
            shape = [grown.get(dim, dim) for dim in before.shape]
            with scope.origin(state.output_name):
                for a, b in zip(shape, after.shape, strict=True):
                    scope.require_equal(a, b, "a state cannot change its shape")
                following.append(after.reshape(shape))
        outputs = (*graph.results.values(), *following)
        return dataclasses.replace(graph, outputs=outputs, guards=tuple(current.guards.values()))


def _fills(value: Array, fact: Fact) -> bool:
    pairs = zip(reversed(value.shape), reversed(fact.shape), strict=False)
    fits = all(size in (1, dim) or not isinstance(dim, int) for size, dim in pairs)
    return value.dtype == fact.dtype and value.ndim <= fact.rank and fits


def _fitted_pulsing(pulsing: Pulsing, graph: Graph, sizes: SavedSizes) -> Pulsing:
    """For the outputs that were kept, and the sizes that were given."""

    def fitted(lines: Mapping[str, Timeline], wires: Mapping[str, Wire]) -> dict[str, Timeline]:
        check_frames(lines, wires)
        kept = {name: line for name, line in lines.items() if name in wires}
        return {n: dataclasses.replace(x, length=dims.substitute(x.length, sizes.values)) for n, x in kept.items()}

    counters = {state.name: wire.fact for state, wire, _ in graph.carried}
    if any(counters.get(name) != Fact(I64, ()) for name in (POSITION, LENGTH)):
        raise damaged(f'it is pulsed, but lacks the int64 states "{POSITION}" and "{LENGTH}"')
    if not pulsing.inputs or not pulsing.inputs.keys() <= graph.fed.keys():
        raise damaged("it is pulsed along an input that it lacks")
    inputs, outputs = fitted(pulsing.inputs, graph.fed), fitted(pulsing.outputs, graph.results)
    guards = tuple(map(sizes.substituted, pulsing.guards))
    checked = tuple(dataclasses.replace(x, length=dims.substitute(x.length, sizes.values)) for x in pulsing.checked)
    return dataclasses.replace(pulsing, inputs=inputs, outputs=outputs, guards=guards, checked=checked)


def recognise_delays(graph: Graph) -> Graph:
    """Wherever a state's next value is the end of that state joined to a chunk, one `Delay` does both."""
    tails = {after.producer for _, before, after in graph.carried if _is_tail(after, before)}
    joins = {tail.inputs[0].producer for tail in tails}
    if not joins:
        return graph

    def build(node: Node[Any], operands: list[Wire]) -> Sequence[Wire]:
        if node in tails:
            return operands[0].producer.outputs[1:]
        if node not in joins:
            return node.rebuilt(operands).outputs
        with scope.origin(node.origin):
            return emit_all(Delay(node.op.axis), operands[0], concatenate(operands[1:], node.op.axis))[:1]

    with graph.scope():
        closed = Graph.close(graph.inputs, graph.replay(graph.inputs, build))
    return dataclasses.replace(graph, outputs=closed.outputs, guards=closed.guards, binders=closed.binders)


def _is_tail(wire: Wire, history: Wire) -> bool:
    match wire.producer.op, wire.producer.inputs:
        case Slice(axis, start, count, 1), [joined] if joined.producer.op == Concat(axis):
            first, *chunk = joined.producer.inputs
            return first is history and bool(chunk) and wire.fact == first.fact and start + count == joined.shape[axis]
    return False
