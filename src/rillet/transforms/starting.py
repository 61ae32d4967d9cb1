"""Work that only a clip's first pulse needs.

Padding in front passes through the layers, so with a knob among the inputs, no history has a constant to start from.
A pulsed graph says `where(position == 0, start, state)` for those, which would compute each `start` in every pulse.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rillet.graph import POSITION, Dim, Graph, Input, Node, Validation, dims, periodic
from rillet.graph.graph import ancestry
from rillet.ops import Elementwise, Measure, Wire
from rillet.ops import elementwise as mini


def split_start(graph: Graph) -> tuple[Graph, Graph | None]:
    """The graph of a pulse whose states are right already, and one that gives them their first values, if any need it.

    That one takes the inputs without time, and its outputs have the names of their states.
    """
    if graph.pulsing is None:
        return graph, None
    unstreamed = [wire for name, wire in graph.fed.items() if name not in graph.pulsing.inputs]
    position = next(old for state, old, _ in graph.carried if state.name == POSITION)
    numbers = {name for node in graph.binders if _measures(node, position) for name in node.op.binds}
    choices: dict[Node[Any], str] = {}
    for state, old, _ in graph.carried:
        match graph.readers[old]:
            case [node] if _chooses_start(node, old, numbers) and old not in graph.outputs:
                if all(_is_settled(step, unstreamed, graph) for step in ancestry(node.inputs[1:2])):
                    choices[node] = state.name
    if not choices:
        return graph, None

    def build(node: Node[Any], operands: list[Wire]) -> Sequence[Wire]:
        return operands[2:] if node in choices else node.rebuilt(operands).outputs

    with graph.scope():
        starts = {name: node.inputs[1].broadcast_to(node.output.shape) for node, name in choices.items()}
        steady = Graph.close(graph.inputs, graph.replay(graph.inputs, build))
    starter = Graph(tuple(unstreamed), tuple(starts.values()), tuple(starts))
    return replace(graph, outputs=steady.outputs, guards=steady.guards, binders=steady.binders), starter


def _measures(node: Node[Any], wire: Wire) -> bool:
    return isinstance(node.op, Measure) and node.inputs[0] is wire


def _chooses_start(node: Node[Any], state: Wire, numbers: set[str]) -> bool:
    if not isinstance(node.op, Elementwise) or node.op.function is not mini.WHERE or node.inputs[2] is not state:
        return False
    flags = node.inputs[0].symbolic_value
    if flags is None or flags.size != 1 or node.output.fact != state.fact:
        return False
    flag: Dim = flags.item()
    return any(
        dims.symbols_of(flag) == {name}
        and dims.value_of(flag, {name: 0}) == 1
        and periodic.extent(dims.substitute(flag, {name: dims.symbol("#later") + 1})) == (0, 0)
        for name in numbers
    )


def _is_settled(node: Node[Any], unstreamed: Sequence[Wire], graph: Graph) -> bool:
    """Whether it can run before the first pulse."""
    if isinstance(node.op, Input):
        return node.output in unstreamed
    is_measured = node.op.binds or not node.symbols.isdisjoint(graph.bound_symbols)
    return not is_measured and node.op.validation is not Validation.RANDOM
