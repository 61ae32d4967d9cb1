"""The path from a file to generated code, as steps that can be looked at or repeated one by one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from rillet.codegen.options import Options
from rillet.driver import pipeline
from rillet.driver.pipeline import Pass
from rillet.driver.recipes import FromFile, Recipe
from rillet.graph import U64, Array, Graph, InputError, Journal, Node, scope
from rillet.graph.patches import journalling
from rillet.ops import Entropy, Wire, constant

PulseArguments: TypeAlias = tuple[str, int | None, int | None]
"""A symbol, a pulse size and the most steps in a clip."""


def is_general(recipe: Recipe, feeds: Mapping[str, Array] | None) -> bool:
    """Whether the model's one graph takes these feeds. If not, a program imports it again for just their shapes."""
    if (graph := recipe.graph) is None or feeds is None or graph.pulsing:
        return graph is not None
    try:
        graph.check_feeds(feeds)
    except InputError:
        return False
    return True


def imported(recipe: Recipe, feeds: Mapping[str, Array] | None) -> Graph:
    """Before any rewrite. A model that is typed only by its feeds needs them."""
    assert isinstance(recipe, FromFile)
    if is_general(recipe, feeds) and (graph := recipe.imported_graph()):
        return graph
    assert feeds is not None
    with journalling(Journal(limit=0)):
        return recipe.graph_for({name: feeds[name] for name in recipe.inputs})[0]


def passes(options: Options, pulsed: PulseArguments | None) -> list[Pass]:
    """From the imported graph to the one that is lowered."""
    streaming = pipeline.streaming(*pulsed) if pulsed else []
    return [pipeline.DECLUTTER, pipeline.EXPAND, *streaming, *pipeline.preparing(options)]


def seeded(graph: Graph) -> Graph:
    """With the same random bits in every run. Loops keep their own, since fixed ones could make a loop endless."""
    generator = np.random.default_rng(0)

    def build(node: Node[Any], operands: list[Wire]) -> list[Wire]:
        if not isinstance(node.op, Entropy):
            return list(node.rebuilt(operands).outputs)
        with scope.origin(node.origin):
            return [constant(np.asarray(generator.integers(1 << 64, dtype=U64)))]

    if not any(isinstance(node.op, Entropy) for node in graph.nodes):
        return graph
    with graph.scope():
        closed = Graph.close(graph.inputs, graph.replay(graph.inputs, build))
    return replace(graph, outputs=closed.outputs, binders=closed.binders)


def cut_at(graph: Graph, wires: Sequence[Wire] | Mapping[str, Wire]) -> Graph:
    """The same inputs, with these outputs and no state."""
    with graph.scope() as current:
        current.binders += graph.binders
        return Graph.close(graph.inputs, wires)
