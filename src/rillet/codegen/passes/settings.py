"""Work that depends only on settings: knobs, a speaker, or weights that are fed. It is done when they change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rillet.graph import Array, Cost, Fact, Graph, Input, Node, Op, Validation, scope
from rillet.graph.graph import is_outside
from rillet.ops import Constant, ViewOp, Wire, emit


@dataclass(frozen=True)
class Setting(Op):
    """A result of the setter, which lies ready in memory."""

    index: int
    fact: Fact

    is_foldable = False

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return [self.fact]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        raise AssertionError("only generated code has the setter's results")

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        return Cost()


class Hoisting:
    """Moves that work out of several graphs of one model, into one setter."""

    def __init__(self, settings: dict[str, Wire]) -> None:
        self._settings = settings
        self._merged: dict[tuple[Op, tuple[Wire, ...]], Node[Any]] = {}
        self._results: dict[Wire, int] = {}

    @property
    def setter(self) -> Graph:
        """For the graphs so far."""
        return Graph(tuple(self._settings.values()), tuple(self._results), tuple(map(str, self._results.values())))

    def hoisted(self, graph: Graph) -> Graph:
        """Without the settings among its inputs."""
        given = {wire: self._settings[name] for name, wire in graph.fed.items() if name in self._settings}
        moved, depends = dict(given), set(given)
        """Each wire that the setter can compute, as it is there, and those of them that are not just constants."""
        with graph.scope():
            for node in graph.nodes:
                if _can_move(node, graph) and all(wire in moved for wire in node.inputs):
                    moved.update(zip(node.outputs, self._shared(node, [moved[x] for x in node.inputs]), strict=True))
                    depends.update(node.outputs if depends.intersection(node.inputs) else ())

            def stored(wire: Wire) -> Wire:
                with scope.origin(wire.producer.origin):
                    return emit(Setting(self._results.setdefault(moved[wire], len(self._results)), wire.fact))

            def read(wire: Wire) -> Wire:
                """Views stay with their readers, since a broadcast or a window is larger than what it shows."""
                if wire not in found:
                    node = wire.producer
                    found[wire] = (
                        node.rebuilt([read(node.inputs[0])]).output if isinstance(node.op, ViewOp) else stored(wire)
                    )
                return found[wire]

            def build(node: Node[Any], operands: list[Wire]) -> Sequence[Wire]:
                if node.outputs[0] in depends:
                    return node.outputs
                return node.rebuilt([read(x) if x in depends else x for x in operands]).outputs

            found: dict[Wire, Wire] = {}
            outputs = [read(x) if x in depends else x for x in graph.replay(graph.inputs, build)]
            closed = Graph.close([wire for wire in graph.inputs if wire not in given], outputs)
        return replace(graph, inputs=closed.inputs, outputs=closed.outputs, binders=closed.binders)

    def _shared(self, node: Node[Any], operands: list[Wire]) -> Sequence[Wire]:
        key = node.op, tuple(operands)
        if key not in self._merged:
            self._merged[key] = node.rebuilt(operands)
        return self._merged[key].outputs


def _can_move(node: Node[Any], graph: Graph) -> bool:
    """The user's own code runs as often as before."""
    op = node.op
    if isinstance(op, Constant):
        return True
    steps = [op, *(inner.op for body in op.nested_graphs.values() for inner in body.walk())]
    if isinstance(op, Input) or op.binds or any(is_outside(step) or "opaque" in step.families for step in steps):
        return False
    return op.validation is not Validation.RANDOM and node.symbols.isdisjoint(graph.bound_symbols)
