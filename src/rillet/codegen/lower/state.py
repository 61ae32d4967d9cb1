"""Where a stream keeps its state. A call that fails must change nothing.

So a call writes each state beside the one that it started from, or past its end, or else keeps a journal.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from rillet.codegen.ir.buffers import Order, Persistent, View
from rillet.codegen.ir.kernel import storage_dtype
from rillet.codegen.lower.journal import Journal
from rillet.codegen.lower.overwriting import Overwriting
from rillet.graph import Dim, Fact, Graph, Guard, Node, State, dims
from rillet.graph.graph import kept_sizes
from rillet.graph.streaming import PAST, Cache
from rillet.ops import Delay, Scatter, Wire, with_dim
from rillet.support.memory import ALIGNMENT
from rillet.target.abi import ROOM, SLACK, TICK, StateBlock

_LONG_PULSE = 16  # frames enough to fill the lanes


@dataclass(frozen=True)
class Ring:
    """A `Delay` whose cost follows its chunk, however long its history is."""

    joined: View
    chunk: View
    """Where in `joined` the new frames go."""
    upkeep: tuple[View, View]
    """The source and the destination of the one copy that follows the writing of the chunk."""


class StateLayout:
    def __init__(self, graph: Graph, tick: Dim, overwriting: Overwriting) -> None:
        self._graph, self._tick, self._overwriting = graph, tick, overwriting
        self.growing = {name: size for name, size in kept_sizes(graph).items() if size != dims.symbol(name)}
        """The lengths of the caches that grow, each with its next value."""
        self.places: dict[Wire, View] = {}
        """Of the wires that are a state part of the way through its update in place."""
        self.journal = Journal()
        self._bytes: Dim = 0
        self._histories = {
            new.producer: state.name for state, old, new in graph.carried if _is_history(graph, old, new)
        }
        self._rings: dict[Node[Any], Ring] = {}
        self._views: dict[str, View] = {}
        self._replaced = list(self._histories.values())
        caches = {old: self._lay_out(state, old, new) for state, old, new in graph.carried if isinstance(state, Cache)}
        self._unset = self._bytes
        ends = [caches.get(old) or self._lay_out(state, old, new) for state, old, new in graph.carried]
        self.inputs, self.outputs = [before for before, _ in ends], [after for _, after in ends]

    @property
    def guards(self) -> tuple[Guard, ...]:
        """That the caches have room for what the call adds."""
        return tuple(Guard(dims.symbol(ROOM), size, False, "", "") for size in dict.fromkeys(self.growing.values()))

    def _lay_out(self, state: State, old: Wire, new: Wire) -> tuple[View, View | None]:
        """Where a call finds the state, and where it leaves it."""
        if self._histories.get(new.producer) == state.name:
            return View.dense(Persistent(0), old.fact), None  # only its ring ever looks at it
        room = tuple(dims.symbol(ROOM) if str(dim) in self.growing else dim for dim in old.shape)
        whole = View.dense(Persistent(self._bytes), Fact(old.dtype, room))
        places = self._overwriting.places(old, new, replace(whole, shape=old.shape), replace(whole, shape=new.shape))
        is_in_place = places is not None and all(map(self._can_undo, places))
        if not (is_in_place and (new is old or room != old.shape or state.name.startswith(PAST))):
            self._replaced.append(state.name)
        slots = 1 if is_in_place else 2
        both = self._reserve(Fact(old.dtype, (slots, *room)))
        if places and is_in_place:
            self.places |= {wire: replace(view, buffer=both.buffer) for wire, view in places.items()}

        def at(tick: Dim, wire: Wire) -> View:
            return replace(both.pick(tick % slots), shape=wire.shape)

        self._views[state.name] = at(dims.symbol(TICK), old)
        return at(self._tick, old), at(self._tick + 1, new)

    def _can_undo(self, wire: Wire) -> bool:
        """A journal is laid out before the call has found any size in the data."""
        node = wire.producer
        if not isinstance(node.op, Scatter):
            return True
        sizes = dims.symbols_of(*node.inputs[1].shape, *node.inputs[2].shape)
        return storage_dtype(wire.dtype) is not None and sizes.isdisjoint(self._graph.bound_symbols)

    def _reserve(self, fact: Fact, order: Order | None = None) -> View:
        view = View.dense(Persistent(self._bytes), fact, order)
        self._bytes += dims.ceil_divide(fact.size * fact.dtype.itemsize, ALIGNMENT) * ALIGNMENT
        return view

    def ring(self, node: Node[Delay], order: Order) -> Ring | None:
        """None unless the node's history is a state. The first to ask chooses the order of its axes."""
        if node in self._histories and node not in self._rings:
            axis, (history, chunk) = node.op.axis, node.inputs
            past, frames = history.shape[axis], chunk.shape[axis]
            assert isinstance(past, int) and isinstance(frames, int)
            if frames < _LONG_PULSE:
                order = (axis, *(other for other in order if other != axis))
            lay_out = self._mirrored if past > frames else self._alternating
            self._rings[node], at_rest = lay_out(chunk.fact, axis, past, frames, order)
            self._views[self._histories[node]] = at_rest.narrow(axis, 0, past)
        return self._rings.get(node)

    def _mirrored(self, chunk: Fact, axis: int, past: int, frames: int, order: Order) -> tuple[Ring, View]:
        """Each chunk is written twice, a lap apart, so that the last lap is always in one piece."""
        chunks = -(-past // frames) + 1
        lap = chunks * frames
        spare = _line_along(chunk, axis, order)  # or rows a power of two apart would crowd into few sets of the cache
        memory = self._reserve(Fact(chunk.dtype, with_dim(chunk.shape, axis, 2 * lap + spare)), order)

        def joined(tick: Dim) -> View:
            return memory.narrow(axis, tick % chunks * frames + lap - past, past + frames)

        newest = joined(self._tick).narrow(axis, past, frames)
        mirror = memory.narrow(axis, self._tick % chunks * frames, frames)
        return Ring(joined(self._tick), newest, (newest, mirror)), joined(dims.symbol(TICK))

    def _alternating(self, chunk: Fact, axis: int, past: int, frames: int, order: Order) -> tuple[Ring, View]:
        """A short history is copied to the front of the other of two buffers."""
        lead = -past % (_line_along(chunk, axis, order) or 1)  # so that the chunk and the copy are whole cache lines
        kept = lead + past
        fact = Fact(chunk.dtype, (2, *with_dim(chunk.shape, axis, kept + frames)))
        both = self._reserve(fact, (0, *(other + 1 for other in order)))
        now, then, at_rest = (both.pick(tick % 2) for tick in (self._tick, self._tick + 1, dims.symbol(TICK)))
        upkeep = now.narrow(axis, frames, kept), then.narrow(axis, 0, kept)
        ring = Ring(now.narrow(axis, lead, past + frames), now.narrow(axis, kept, frames), upkeep)
        return ring, at_rest.narrow(axis, lead, past)

    def block(self) -> StateBlock:
        states = self._graph.states
        initial = {state.name: state.initial for state in states if state.initial is not None}
        layouts = {state.name: self._views[state.name].layout for state in states}
        sizes = tuple(kept_sizes(self._graph)), tuple(self.growing)
        is_journalled = bool(self.journal.views)
        return StateBlock(
            self._bytes + SLACK, layouts, initial, *sizes, self._unset, tuple(self._replaced), is_journalled
        )


def _line_along(chunk: Fact, axis: int, order: Order) -> int:
    """The frames in a cache line, if each channel's frames lie together and fill several whole lines. Otherwise 0."""
    line, frames = ALIGNMENT // chunk.dtype.itemsize, chunk.shape[axis]
    return line if order[-1] == axis and frames % line == 0 and frames != line else 0


def _is_history(graph: Graph, old: Wire, new: Wire) -> bool:
    node = new.producer
    if not isinstance(node.op, Delay) or new.slot != 1 or graph.readers[old] != [node] or old in graph.outputs:
        return False
    lengths = [wire.shape[node.op.axis] for wire in node.inputs]
    return node.inputs[0] is old is not node.inputs[1] and all(isinstance(n, int) and n > 0 for n in lengths)
