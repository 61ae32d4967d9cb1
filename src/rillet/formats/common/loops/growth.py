"""Tensors that grow by the same amount in each of at most so many trips, and are carried at their largest size."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rillet.graph import Dim, Graph, Node, Scope, dims, scope
from rillet.ops import Loop, Wire, arange, concatenate, measure, pad, put_along_axis, while_loop, with_dim
from rillet.ops.bodies import closure, joins_onto

_Step = Callable[[list[Wire]], Sequence[Wire]]


class Appends:
    """Rebuilds the joins onto such tensors as writes into their buffers, so that a trip copies only what it adds."""

    def __init__(self, body: Graph, trip: Dim, counter: Wire) -> None:
        """`counter` is `trip` as data. Written with a symbol, the writes would be simplified to joins again."""
        self._body, self._trip, self._counter = body, trip, counter
        self._joins: dict[Node[Any], tuple[int, Dim]] = {}
        self.buffers: dict[int, Wire] = {}
        """For each position whose tensor is only appended to, its buffer as last written."""

    def follow(self, position: int, buffer: Wire, rate: Dim) -> None:
        if joins := joins_onto(self._body, position):
            self.buffers[position] = buffer
            self._joins |= dict.fromkeys(joins, (position, rate))

    def rebuilt(self, node: Node[Any], inputs: Sequence[Wire]) -> Wire | None:
        if node not in self._joins:
            return None
        (position, rate), axis = self._joins[node], node.op.axis
        with scope.origin(node.origin):
            start, rows = inputs[0].shape[axis], concatenate(inputs[1:], axis)
            places = arange(rows.shape[axis]) + (start - self._trip * rate) + self._counter * rate
            places = places.reshape(with_dim((1,) * rows.rank, axis, rows.shape[axis]))
            self.buffers[position] = put_along_axis(self.buffers[position], places, rows, axis)
            return self.buffers[position].narrow(axis, 0, node.output.shape[axis]).reshape(node.output.shape)


def bounded_loop(step: _Step, initial: Sequence[Wire], most: Wire) -> list[Wire]:
    """`while_loop`, whose second value counts at most `most` trips.

    What grows by the same amount at every trip, as a decoder's tokens and caches do, is carried at its largest size.
    So no shape changes: the loop has a gradient, and an export needs no bound for it.
    """
    if not (rates := _rates(step, initial)):
        return while_loop(step, initial)
    limit = measure(most, signed=False)

    def size(position: int, axis: int, trips: Dim) -> Dim:
        return initial[position].shape[axis] + rates[position, axis] * trips

    def filled(wires: Sequence[Wire]) -> list[Wire]:
        wires = list(wires)
        for position, axis in rates:
            spare = size(position, axis, limit) - wires[position].shape[axis]
            scope.require(spare, at_least=0, reason="the loop runs past its bound")
            wires[position] = pad(wires[position], axis, 0, spare)
        return wires

    def used(wires: Sequence[Wire], trips: Dim) -> list[Wire]:
        wires = list(wires)
        for position, axis in rates:
            wires[position] = wires[position].narrow(axis, 0, size(position, axis, trips))
        return wires

    def trip(buffers: list[Wire]) -> list[Wire]:
        given = used(buffers, trips := measure(buffers[1], signed=False))
        body, captured = closure(step, [wire.fact for wire in given])
        appends = Appends(body, trips, buffers[1])
        for (position, _), rate in rates.items():
            appends.follow(position, buffers[position], rate)

        def build(node: Node[Any], inputs: list[Wire]) -> Sequence[Wire]:
            return [joined] if (joined := appends.rebuilt(node, inputs)) else node.rebuilt(inputs, node.op).outputs

        results = body.replay([*given, *captured], build)
        return filled([appends.buffers.get(position, wire) for position, wire in enumerate(results)])

    last = while_loop(trip, filled(initial))
    return used(last, measure(last[1], signed=False))


def _rates(step: _Step, initial: Sequence[Wire]) -> Mapping[tuple[int, int], Dim]:
    """What a trip adds to each axis that changes. Nothing, unless all of them grow steadily."""
    with Scope(nested=True):
        loop = while_loop(step, initial)[0].producer.op
    assert isinstance(loop, Loop)
    inner = loop.body.bound_symbols.union(loop.varying)
    changes = {
        (position, axis): (before, after)
        for position, (old, new) in enumerate(zip(loop.body.inputs, loop.body.outputs, strict=False))
        for axis, (before, after) in enumerate(zip(old.shape, new.shape, strict=True))
        if inner & dims.symbols_of(before)
    }
    # No size falls below its first if no rate is negative. That makes `x[-1:]` one row.
    grown = {str(size): size + initial[position].shape[axis] for (position, axis), (size, _) in changes.items()}
    rates = {place: dims.substitute(after - before, grown) for place, (before, after) in changes.items()}
    is_steady = inner.isdisjoint(dims.symbols_of(*rates.values()))
    return rates if is_steady and all(rate != 0 and scope.proves(rate, at_least=0) for rate in rates.values()) else {}
