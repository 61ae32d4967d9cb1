"""Runs many streams of one graph side by side: every input, state and output gets a leading axis of rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from rillet.graph import Fact, Graph, Scope, State
from rillet.graph.streaming import Cache, Timeline
from rillet.ops import placeholder
from rillet.transforms.batching import control, rules
from rillet.transforms.batching.batcher import ROW_COUNT, Batcher, Unbatchable, with_rows
from rillet.transforms.batching.tables import in_tables, rings_of

__all__ = ["FAMILIES", "Unbatchable", "batched", "in_tables", "rings_of"]

FAMILIES = control, rules
"""Importing a family registers its rules."""

FAULTS = "#faults"
"""The last result. It is always 0, and is there because a guard lives only while its symbol is read."""


def batched(graph: Graph) -> Graph:
    """Row `i` of each output is what the core `graph` gives for row `i` of each input. It is not decluttered.

    Raises `Unbatchable` if rows could come to have different shapes.
    """
    if any(isinstance(state, Cache) for state in graph.states):
        raise Unbatchable("each stream has a cache of its own length")
    with Scope() as building:
        building.avoid(name for node in graph.walk() for name in node.op.binds)
        named = zip(graph.input_names, graph.inputs, strict=True)
        inputs = [placeholder(name, Fact(x.dtype, (ROW_COUNT, *x.shape))) for name, x in named]
        batcher = Batcher()
        outputs = list(zip(graph.output_names, map(with_rows, batcher.run(graph, inputs), graph.outputs), strict=True))
        outputs.insert(len(graph.results), (FAULTS, batcher.checked()))
        closed = Graph.close(inputs, dict(outputs))
    if pulsing := graph.pulsing:
        pulsing = replace(pulsing, inputs=_shifted(pulsing.inputs), outputs=_shifted(pulsing.outputs), most=None)
    states = tuple(State(s.name, None if s.initial is None else s.initial[None]) for s in graph.states)
    return replace(closed, states=states, pulsing=pulsing)


def _shifted(lines: Mapping[str, Timeline]) -> dict[str, Timeline]:
    return {name: replace(line, axis=line.axis + 1) for name, line in lines.items()}
