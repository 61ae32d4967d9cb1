"""Where a stream keeps its state. A call that fails must change nothing.

So a call writes each state beside the one that it started from, or past its end, or else keeps a journal.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rillet.codegen.ir.buffers import Order, Persistent, View
from rillet.codegen.ir.kernel import storage_dtype
from rillet.codegen.lower import rings
from rillet.codegen.lower.journal import Journal
from rillet.codegen.lower.overwriting import Overwriting, Places
from rillet.codegen.lower.rings import Clock, History, Ring, Rings
from rillet.graph import Dim, Fact, Graph, Guard, Node, State, dims
from rillet.graph.graph import kept_sizes
from rillet.graph.streaming import PAST, Cache, Table
from rillet.ops import Delay, Scatter, Wire, known
from rillet.support.memory import ALIGNMENT
from rillet.target.abi import ROOM, SLACK, SLOT, TICK, StateBlock

_UNDOABLE_BURSTS = 8
"""Of the longest, in one call. More would make the rings too large for the cache."""


class StateLayout:
    """For the graphs of one model, by how many pulses each takes at once."""

    def __init__(self, graphs: Mapping[int, Graph], overwriting: Callable[[Graph], Overwriting]) -> None:
        self._graphs, self._overwriting, graph = graphs, overwriting, graphs[1]
        most = graph.pulsing.most if graph.pulsing else None
        self.slots = 3 if most else 2
        """With a third, the pulses of a call take turns in two and leave the one that it began with."""
        self.undoable = min(most, _UNDOABLE_BURSTS * max(graphs)) if most else 1
        slot = dims.symbol(SLOT) if most else dims.symbol(TICK) % 2
        self.at_rest = Clock(dims.symbol(TICK), slot, slot)
        self.growing = {name: size for name, size in kept_sizes(graph).items() if size != dims.symbol(name)}
        """The lengths of the caches that grow, each with its next value."""
        self.journal = Journal()
        self.memory: dict[State, View] = {}
        """The slots of each state that is no history."""
        self._rings: dict[State, Rings] = {}
        self._bytes: Dim = 0
        self._replaced: list[str] = []
        self._unset: Dim = 0
        for i, state in sorted(enumerate(graph.states), key=lambda pair: not isinstance(pair[1], Cache | Table)):
            self._lay_out(state, i)
            self._unset = self._bytes if isinstance(state, Cache | Table) else self._unset

    def _lay_out(self, state: State, index: int) -> None:
        ends = [(graph, *graph.carried[index][1:]) for graph in self._graphs.values()]
        if all(_is_history(*each) for each in ends):
            self._replaced.append(state.name)
            return
        old = ends[0][1]
        room = Fact(old.dtype, tuple(dims.symbol(ROOM) if str(dim) in self.growing else dim for dim in old.shape))
        is_in_place = all(self._fits_in_place(state, room, *each) for each in ends)
        keeps_rows = room != old.fact or state.name.startswith(PAST) or all(new is old for _, old, new in ends)
        if not (is_in_place and keeps_rows):
            self._replaced.append(state.name)
        self.memory[state] = self._reserve(Fact(room.dtype, (1 if is_in_place else self.slots, *room.shape)))

    def places(self, graph: Graph, old: Wire, new: Wire, room: View) -> Places | None:
        return self._overwriting(graph).places(old, new, replace(room, shape=old.shape), replace(room, shape=new.shape))

    def _fits_in_place(self, state: State, room: Fact, graph: Graph, old: Wire, new: Wire) -> bool:
        """A journal is for one pulse, and is laid out before the call has found any size in the data."""
        if (places := self.places(graph, old, new, View.dense(Persistent(0), room))) is None:
            return False
        return all(
            self.undoable == 1
            and storage_dtype(old.dtype) is not None
            and graph.bound_symbols.isdisjoint(dims.symbols_of(*node.inputs[1].shape, *node.inputs[2].shape))
            for node in _overwrites(state, places)
        )

    def _reserve(self, fact: Fact, order: Order | None = None) -> View:
        view = View.dense(Persistent(self._bytes), fact, order)
        self._bytes += dims.ceil_divide(fact.size * fact.dtype.itemsize, ALIGNMENT) * ALIGNMENT
        return view

    def ring(self, state: State, node: Node[Delay], order: Order, count: int, clock: Clock) -> Ring:
        """The first to ask, which must be the longest burst, chooses the order of its axes."""
        axis, (history, chunk) = node.op.axis, node.inputs
        past, frames = known([history.shape[axis], chunk.shape[axis]])
        if state not in self._rings:
            wanted = History(chunk.fact, axis, past, frames, frames // count, frames // count * self.undoable)
            self._rings[state] = rings.lay_out(wanted, order, self.slots, self._reserve)
        return self._rings[state](clock, frames)

    def views(self) -> dict[str, View]:
        """Where each state is between calls."""

        def view(state: State, old: Wire, new: Wire) -> View:
            if state in self.memory:
                return replace(self.memory[state].pick(self.at_rest.now), shape=old.shape)
            op = new.producer.op
            assert isinstance(op, Delay)
            return self._rings[state](self.at_rest, 1).joined.narrow(op.axis, 0, old.shape[op.axis])

        return {state.name: view(state, old, new) for state, old, new in self._graphs[1].carried}

    def block(self) -> StateBlock:
        graph = self._graphs[1]
        return StateBlock(
            self._bytes + SLACK,
            {name: view.layout for name, view in self.views().items()},
            initial={state.name: state.initial for state in graph.states if state.initial is not None},
            kept=tuple(kept_sizes(graph)),
            growing=tuple(self.growing),
            unset=self._unset,
            replaced=tuple(self._replaced),
            is_journalled=bool(self.journal.views),
            undoable=self.undoable,
        )


class StateAccess:
    """The states as one graph sees them, at one time."""

    def __init__(self, layout: StateLayout, graph: Graph, count: int, clock: Clock) -> None:
        self._layout, self._count, self._clock, self.journal = layout, count, clock, layout.journal
        self._histories = {new.producer: state for state, _, new in graph.carried if state not in layout.memory}
        self.inputs: list[View] = []
        self.outputs: list[View | None] = []
        self.places: dict[Wire, View] = {}
        """Of the wires that are a state part of the way through its update in place."""
        self.journalled: set[Node[Any]] = set()
        self.guards = tuple(Guard(dims.symbol(ROOM), n, False, "", "") for n in dict.fromkeys(layout.growing.values()))
        """That the caches have room for what the call adds."""
        for state, old, new in graph.carried:
            if (slots := layout.memory.get(state)) is None:
                self.inputs.append(View.dense(Persistent(0), old.fact))  # only its ring ever looks at it
                self.outputs.append(None)
                continue
            self.inputs.append(replace(slots.pick(clock.now), shape=old.shape))
            self.outputs.append(replace(slots.pick(clock.then), shape=new.shape))
            if slots.shape[0] == 1 and (places := layout.places(graph, old, new, slots.pick(0))):
                self.places |= places
                self.journalled.update(_overwrites(state, places))

    def ring(self, node: Node[Delay], order: Order) -> Ring | None:
        """None unless the node's history is a state."""
        state = self._histories.get(node)
        return self._layout.ring(state, node, order, self._count, self._clock) if state else None


def _overwrites(state: State, places: Places) -> list[Node[Any]]:
    """The updates that replace rows which matter. A pulse writes its past only at positions that are yet to come."""
    nodes = [] if state.name.startswith(PAST) or isinstance(state, Table) else [wire.producer for wire in places]
    return [node for node in nodes if isinstance(node.op, Scatter)]


def _is_history(graph: Graph, old: Wire, new: Wire) -> bool:
    node = new.producer
    if not isinstance(node.op, Delay) or new.slot != 1 or graph.readers[old] != [node] or old in graph.outputs:
        return False
    lengths = [wire.shape[node.op.axis] for wire in node.inputs]
    return node.inputs[0] is old is not node.inputs[1] and all(isinstance(n, int) and n > 0 for n in lengths)
