"""A call of a function. It stays one named node, to be saved or differentiated whole, until compiling inlines it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rillet.graph import Array, Cost, Fact, Graph, Node, Wire, scope
from rillet.ops.control import Control


@dataclass(frozen=True)
class Function(Control):
    """Runs `body` once. The other fields only record the call, since the body is already specialized for it."""

    title: str
    """As `domain::Type`."""
    body: Graph = field(repr=False)
    attributes: Mapping[str, Any] = field(repr=False, compare=False)
    blanks: tuple[int, ...] = field(repr=False)
    """The positions of the optional inputs that were left out."""

    @property
    def name(self) -> str:
        return self.title

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        for given, wire in zip(inputs, self.body.inputs, strict=True):
            for a, b in zip(given.shape, wire.shape, strict=True):
                scope.require_equal(a, b, f"an input of {self.title} is [{given}] where [{wire.fact}] is expected")
        return [wire.fact for wire in self.body.outputs]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self.body.evaluate(inputs)

    def cost(self, inputs: Sequence[Fact]) -> Cost | None:
        return self.body.cost()

    def expand(self, node: Node[Self]) -> Sequence[Wire]:
        return inline(self.body, node.inputs)


def inline(body: Graph, inputs: Sequence[Wire]) -> list[Wire]:
    return body.replay([wire.reshape(own.shape) for wire, own in zip(inputs, body.inputs, strict=True)])
