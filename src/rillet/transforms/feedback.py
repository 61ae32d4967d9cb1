"""The caches of a model that was streamed by hand become state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from rillet.graph import Graph, ShapeError, State, StreamError, scope
from rillet.ops import Wire, placeholder


def feed_back(graph: Graph, pairs: Mapping[str, str]) -> Graph:
    """`pairs` maps outputs to the inputs that take them in the next call."""
    caches = {name: State(name) for name in pairs.values()}
    with graph.scope():
        entries = {name: placeholder(state.input_name, graph.fed[name].fact) for name, state in caches.items()}
        inputs = [entries.get(name, wire) for name, wire in zip(graph.input_names, graph.inputs, strict=True)]
        outputs = dict(zip(graph.output_names, graph.replay(inputs), strict=True))
        for output, cache in pairs.items():
            outputs[caches[cache].output_name] = _fitted(outputs.pop(output), output, entries[cache], cache)
        closed = Graph.close([*(wire for wire in inputs if wire not in entries.values()), *entries.values()], outputs)
    return replace(closed, states=(*graph.states, *caches.values()))


def _fitted(result: Wire, output: str, entry: Wire, cache: str) -> Wire:
    reason = f'it is fed back to "{cache}", so it must keep the dtype and shape [{entry.fact}]'
    try:
        with scope.origin(output):
            if (result.dtype, result.rank) != (entry.dtype, entry.rank):
                raise ShapeError
            for new, old in zip(result.shape, entry.shape, strict=True):
                scope.require_equal(new, old, reason)
            return result.reshape(entry.shape)
    except ShapeError:
        raise StreamError(
            f'cannot feed "{output}" [{result.fact}] back to "{cache}" [{entry.fact}]: a state keeps its dtype and '
            "shape. Pass a cache that grows to run() yourself."
        ) from None
