"""Loops that may stop early, but not late, and whose variables grow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from rillet.graph import Dim, Scope, dims, scope
from rillet.ops import Loop, Wire, measure, pad, while_loop

_Step = Callable[[list[Wire]], Sequence[Wire]]


def bounded_loop(step: _Step, initial: Sequence[Wire], most: Wire) -> list[Wire]:
    """`while_loop`, whose second value counts at most `most` trips.

    What grows by the same amount at every trip, as a decoder's tokens and caches do, is carried at its largest size.
    So no shape changes, and the loop is native.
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

    def used(wires: Sequence[Wire]) -> list[Wire]:
        wires, trips = list(wires), measure(wires[1], signed=False)
        for position, axis in rates:
            wires[position] = wires[position].narrow(axis, 0, size(position, axis, trips))
        return wires

    return used(while_loop(lambda wires: filled(step(used(wires))), filled(initial)))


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
