"""The states of a batched graph become tables with room for every stream of a pool, of which a call runs any few.

Stream `i` owns the slots `2 * i` and `2 * i + 1` of each table. A pulse reads the slots in `SOURCES` and writes those
in `TARGETS`, so the state that it started from is still there if it fails. An input without time is a table too, with
one entry for each stream.

A history that is longer than a pulse would be too dear to move, so it is a ring of `past + frames` entries for each
stream, a frame in each. At position `p` the history starts at entry `p * frames`, and the pulse writes the entries
after it, which hold nothing that is still needed. With `past=3` and `frames=1`:

    position   entry 0   entry 1   entry 2   entry 3
    0          oldest    .         newest    written
    1          written   oldest    .         newest
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rillet.graph import I64, POSITION, Array, Fact, Graph, Node, scope
from rillet.graph.streaming import SETTING, Pulsing, Ring, Table, Timeline
from rillet.ops import Delay, Slice, Window, Wire, constant, emit, placeholder
from rillet.ops.assembly import DistinctScatter
from rillet.transforms.batching.batcher import ROW_COUNT

SOURCES, TARGETS = "#sources", "#targets"
"""The last two inputs: a slot for each row."""


def rings_of(graph: Graph) -> dict[str, Ring]:
    """The states of a batched graph that are kept as rings."""
    rings = {}
    for state, old, new in graph.carried if graph.pulsing else ():
        node = new.producer
        is_private = graph.readers[old] == [node] and not graph.readers[new] and graph.outputs.count(new) == 1
        if isinstance(node.op, Delay) and new.slot == 1 and node.inputs[0] is old and is_private:
            past, frames = (x.shape[node.op.axis] for x in node.inputs)
            if isinstance(past, int) and isinstance(frames, int) and past > frames > 0 and old not in graph.outputs:
                rings[state.name] = Ring(node.op.axis - 1, past, frames)
    return rings


def in_tables(graph: Graph, capacity: int) -> Graph:
    """From a batched and decluttered graph. Its inputs are those with time, and then the slots."""
    rings, pulsing = rings_of(graph), graph.pulsing
    settings = [name for name in graph.fed if pulsing and name not in pulsing.inputs]
    with graph.scope():
        sources, targets = (placeholder(name, Fact(I64, (ROW_COUNT,))) for name in (SOURCES, TARGETS))
        tables = {s.name: _table(s.name, old, 2 * capacity) for s, old, _ in graph.carried if s.name not in rings}
        values = {name: table.take(sources, 0) for name, table in tables.items()}
        following: dict[str, Wire] = {}
        fed = dict(graph.fed)
        for name in settings:
            following[SETTING + name] = tables[SETTING + name] = _table(SETTING + name, fed[name], capacity)
            fed[name] = tables[SETTING + name].take(targets >> 1, 0)
        histories = {}
        for state, old, new in graph.carried:
            if ring := rings.get(state.name):
                tables[state.name] = _table(state.name, old, capacity * ring.lap, ring.axis + 1)
                histories[new.producer] = _History(ring, tables[state.name], targets >> 1, values[POSITION])
        inputs = [*fed.values(), *(values.get(state.name, old) for state, old, _ in graph.carried)]
        outputs = dict(zip(graph.output_names, graph.replay(inputs, _RingReader(histories).build), strict=True))
        for state, _, new in graph.carried:
            name, value = state.name, outputs.pop(state.output_name)
            with scope.origin(state.output_name):
                following[name] = histories[new.producer].table if name in rings else _put(tables[name], targets, value)
        timed = [*(x for name, x in fed.items() if name not in settings), sources, targets]
        outputs |= {Table(name).output_name: following[name] for name in tables}
        closed = replace(Graph.close([*timed, *tables.values()], outputs), states=tuple(map(Table, tables)))
    if pulsing:  # so that a call runs any number of pulses, on arrays with an extra first axis
        taken, given = (dict.fromkeys(names, Timeline(0, 1, 0, 0)) for names in (closed.fed, closed.results))
        pulsing = Pulsing(pulsing.symbol, pulsing.size, taken, given, ())
    return replace(closed, pulsing=pulsing)


def _table(name: str, batched: Wire, entries: int, time_axis: int = 0) -> Wire:
    shape = (dim for axis, dim in enumerate(batched.shape) if axis not in (0, time_axis))
    return placeholder(Table(name).input_name, Fact(batched.dtype, (entries, *shape)))


def _put(table: Wire, places: Wire, entries: Wire) -> Wire:
    return emit(DistinctScatter(0), table, places.unsqueeze(range(1, table.rank)), entries)


class _History:
    """The rings of one state. An *offset* counts frames from the oldest of the history, on into the pulse."""

    def __init__(self, ring: Ring, table: Wire, streams: Wire, positions: Wire) -> None:
        self.ring, self.table, self.axis = ring, table, ring.axis + 1
        self._first, self._oldest = streams * ring.lap, positions * ring.frames
        self._newest = np.arange(ring.past, ring.lap)

    def _entries(self, offsets: Array) -> Wire:
        first, oldest = (x.unsqueeze(range(1, offsets.ndim + 1)) for x in (self._first, self._oldest))
        return first + (oldest + constant(offsets, I64)) % self.ring.lap

    def write(self, chunk: Wire) -> None:
        entries = self._entries(self._newest)
        frames = chunk.moveaxis(self.axis, 1).reshape((entries.size, *self.table.shape[1:]))
        self._chunk, self.table = chunk, _put(self.table, entries.reshape((entries.size,)), frames)

    def read(self, offsets: Array) -> Wire:
        """The first axis of `offsets` is time. Any others are the taps of windows, which come last."""
        if np.array_equal(offsets, self._newest):
            return self._chunk
        x = self.table.take(self._entries(offsets), 0)
        taps, others = range(2, offsets.ndim + 1), range(offsets.ndim + 1, x.rank)
        return x.transpose((0, *others[: self.ring.axis], 1, *others[self.ring.axis :], *taps))


class _RingReader:
    """Slices and windows along time pick their frames straight from a ring, so a dilated filter reads only its taps."""

    def __init__(self, histories: dict[Node[Any], _History]) -> None:
        self._histories = histories
        self._views: dict[Wire, tuple[_History, Array]] = {}
        """The wires that hold nothing but frames of a ring, each with the offsets of those."""

    def build(self, node: Node[Any], operands: list[Wire]) -> Sequence[Wire]:
        op = node.op
        with scope.origin(node.origin):
            if history := self._histories.get(node):
                history.write(operands[1])
                return [self._read(node.outputs[0], history, np.arange(history.ring.lap)), operands[0]]
            if isinstance(op, Slice | Window) and not op.free_symbols() and node.inputs[0] in self._views:
                history, offsets = self._views[node.inputs[0]]
                if op.axis == history.axis and (picked := replace(op, axis=0).view(offsets)).size <= offsets.size:
                    return [self._read(node.output, history, picked.copy())]
            return node.rebuilt(operands, op).outputs

    def _read(self, wire: Wire, history: _History, offsets: Array) -> Wire:
        self._views[wire] = history, offsets
        return history.read(offsets)
