"""Formulas in the trip's number for what a loop carries: counters, and the sizes of tensors that grow.

Each is guessed from one trace of the body, and proved by induction in the next: given the formulas at trip `i`, the
body must give them at `i + 1`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from rillet.formats.common.loops.trips import Trips
from rillet.graph import Dim, Fact, Graph, Node, dims
from rillet.graph.graph import is_outside
from rillet.ops import Gather, If, Scatter, Wire, from_sizes, where, with_dim
from rillet.ops.bodies import closure

_MOST_TRIPS = 1 << 31  # of a fixed count, since the trips' numbers are a tensor

Step: TypeAlias = Callable[[Dim, list[Wire]], tuple[Sequence[Wire], Sequence[Wire]]]
"""From the trip's number and the carried values, the next carried values and the values to stack."""


class Irregular(Exception):
    """The trips of a loop do not all have one graph."""


@dataclass(frozen=True)
class Variable:
    """A carried value. In trip `i`, a counter is `start + rate * i`. Any other has grown by `rate * i` on `axis`."""

    initial: Wire
    start: Dim | None = None
    rate: int = 0
    axis: int = 0

    @classmethod
    def first_guess(cls, initial: Wire) -> Variable:
        value = initial.symbolic_value
        may_count = initial.dtype.kind == "i" and initial.dtype.itemsize >= 4 and initial.size == 1
        return cls(initial, value.item() if may_count and value is not None else None)

    @property
    def grows(self) -> bool:
        return self.start is None and self.rate > 0

    def fact(self, trip: Dim) -> Fact:
        x = self.initial
        return (
            Fact(x.dtype, with_dim(x.shape, self.axis, x.shape[self.axis] + self.rate * trip)) if self.grows else x.fact
        )

    def counted(self, trip: Dim) -> Wire | None:
        if self.start is None:
            return None
        return from_sizes(self.start + self.rate * trip, self.initial.dtype).reshape(self.initial.shape)

    def recounted(self, after: Wire, trips: Trips) -> Variable:
        """The guess that fits what a trip made of this counter, which may be that it is none."""
        if self.start is not None and after.fact == self.initial.fact and (value := after.symbolic_value) is not None:
            rate = value.item() - self.start - self.rate * trips.number
            if isinstance(rate, int) and self.rate in (0, rate):
                return replace(self, rate=rate)
        return Variable(self.initial)

    def resized(self, after: Wire, trips: Trips) -> Variable:
        """The guess that fits the shape that a trip gave this tensor."""
        before = self.fact(trips.number)
        if (before.dtype, before.rank) != (after.dtype, after.rank):
            raise Irregular
        changes = [new - old for old, new in zip(before.shape, after.shape, strict=True)]
        match [(axis, added) for axis, added in enumerate(changes) if added != 0]:
            case [] if not self.rate:
                return self
            case [(axis, added)] if isinstance(rate := trips.whole(added), int) and rate > 0:
                guess = replace(self, rate=rate, axis=axis)
                if dims.upper_bound(added) <= rate and (not self.rate or guess == self):
                    return guess
        raise Irregular


@dataclass(frozen=True)
class Body:
    """The graph of any one trip. It takes the variables and then `captured`, and gives them and then the items."""

    graph: Graph
    captured: Sequence[Wire]
    variables: Sequence[Variable]
    trips: Trips

    @property
    def items(self) -> Sequence[Wire]:
        return self.graph.outputs[len(self.variables) :]


def trace_body(step: Step, initial: Sequence[Wire], count: Dim) -> Body:
    """Raises `Irregular` unless every variable keeps its shape, or grows steadily along one axis."""
    if count == 0 or dims.lower_bound(count) > _MOST_TRIPS:
        raise Irregular
    variables = [Variable.first_guess(x) for x in initial]
    while True:  # each guess changes at most three times
        body = _traced(step, variables, Trips(count))
        pairs = list(zip(variables, body.graph.outputs, strict=False))
        # Sizes may follow from counters, so those are settled first.
        variables = [x if x.start is None else x.recounted(after, body.trips) for x, after in pairs]
        if variables == body.variables:
            variables = [x.resized(after, body.trips) if x.start is None else x for x, after in pairs]
        if variables == body.variables:
            break
    # Two sizes that differ in some trips may still broadcast in those, if one is then 1.
    if any(guard.exact and guard.symbols & body.trips.own_symbols for guard in body.graph.guards):
        raise Irregular
    return _without_branches(body)


def _traced(step: Step, variables: Sequence[Variable], trips: Trips) -> Body:
    def trip(wires: list[Wire]) -> list[Wire]:
        values = [x.counted(trips.number) or wire for x, wire in zip(variables, wires, strict=True)]
        carried, items = step(trips.number, values)
        return [*carried, *items]

    with trips:
        graph, captured = closure(trip, [x.fact(trips.number) for x in variables])
    return Body(graph, captured, variables, trips)


def _without_branches(body: Body) -> Body:
    """Where branches index by the trip's number and cannot fail, both run, so that their rows can be found."""

    def is_selection(node: Node[Any]) -> bool:
        if not isinstance(node.op, If) or node.op.varying or body.trips.name not in node.op.free_symbols():
            return False
        arms = node.op.nested_graphs.values()
        ops = [inner.op for arm in arms for inner in arm.nodes]
        may_fail = any(op.nested_graphs or op.binds or is_outside(op) or isinstance(op, Gather | Scatter) for op in ops)
        return not may_fail and not any(arm.guards for arm in arms)

    def build(node: Node[Any], inputs: list[Wire]) -> Sequence[Wire]:
        if not is_selection(node):
            return node.rebuilt(inputs).outputs
        pairs = zip(node.op.then.replay(inputs[1:]), node.op.otherwise.replay(inputs[1:]), strict=True)
        return [where(inputs[0], then, otherwise) for then, otherwise in pairs]

    graph = body.graph
    if not any(map(is_selection, graph.nodes)):
        return body
    with body.trips, graph.scope(nested=True):
        return replace(body, graph=Graph.close(graph.inputs, graph.replay(graph.inputs, build)))
