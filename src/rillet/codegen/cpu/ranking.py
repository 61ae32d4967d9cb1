"""The kernel that ranks each row, for TopK and sorts.

To find the first `k` of a long row, it deals the row into about `2k` hands and takes the best of each. At least `k`
elements are as good as the `k`th of those, and seldom many more, so only they are sorted.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rillet.codegen.cpu.cells import Cell, Cells
from rillet.codegen.cpu.mathlib.floats import any_lane, bits_of
from rillet.codegen.cpu.tiles import Share
from rillet.codegen.ir.kernel import Rank
from rillet.codegen.llvm.builder import POINTER, Builder, Index, Value, Variable
from rillet.graph import I64, DType, dims

_SHORT_VECTORS = 2  # a row that fits in these is sorted whole, with no loop
_RUN_VECTORS = 6  # up to here, comparing all pairs in vectors beats merging


class _Entries(NamedTuple):
    """Room for `capacity` integer keys, and after them as many positions. The smallest key goes first."""

    start: Value
    capacity: Index
    dtype: DType

    def key(self, at: Index, lanes: int = 1) -> Value:
        return self.start.k.load(self._address(0, at), self.dtype, lanes)

    def position(self, at: Index) -> Value:
        return self.start.k.load(self._address(1, at), self.dtype)

    def put(self, at: Index, key: Value | None = None, position: Index | None = None) -> None:
        k = self.start.k
        if key is not None:
            k.store(self._address(0, at), key)
        if position is not None:
            k.store(self._address(1, at), k.value(position).to(self.dtype))

    def at(self, start: Value) -> _Entries:
        return self._replace(start=start)

    def following(self, count: Index = 1) -> _Entries:
        return self.at(self._address(2 * count, 0))

    def _address(self, array: Index, at: Index) -> Value:
        k = self.start.k
        return k.offset(k.offset(self.start, array * self.capacity, self.dtype), at, self.dtype)


class Ranking:
    """Emits a kernel whose one store puts each position at its `Rank`."""

    def __init__(self, cells: Cells, rank: Rank) -> None:
        self.k, self.cells, self.rank, kernel = cells.k, cells, rank, cells.kernel
        (self.store,), (self.subscript,) = kernel.stores, kernel.subscripts
        self.length, self.wanted = cells.size(kernel.sizes[-1]), cells.size(self.subscript.length)
        self.dtype = kernel.accesses[rank.room].dtype
        self.lanes, self.worst = self.k.target.lanes(self.dtype), np.iinfo(self.dtype).max
        self.origin = Cell((0,) * len(kernel.sizes))

    def emit(self, share: Share | None) -> None:
        k, cells, kernel = self.k, self.cells, self.cells.kernel
        rows = cells.size(dims.product(kernel.sizes[: kernel.parallel]))
        room = _Entries(cells.operands.bases[self.rank.room], self.length, self.dtype)
        start: Index = 0
        stop = rows
        if share:  # each part that has work needs a room to itself
            parts = k.value(k.smaller(share.parts, k.smaller(rows, Rank.MOST_ROOMS)))
            start, stop = Share(share.part, parts).of(rows)
            stop, room = k.smaller(stop, rows), room.following(2 * share.part)
        with k.when(k.value(self.wanted) > 0), k.loop(stop, start) as row:
            for axis in reversed(kernel.parallel_axes):
                size = cells.size(kernel.sizes[axis])
                cells.counters[axis], row = (k.value(row) % size, k.value(row) // size) if axis else (row, 0)
            self._row(room)

    def _row(self, room: _Entries) -> None:
        k, cells = self.k, self.cells
        if isinstance(self.length, int) and 0 < self.length <= _SHORT_VECTORS * self.lanes:
            ordered = self._sorted_in_registers(room, self.length)
        else:
            ordered = _sorted(room, self._shortlist(room, self._threshold(room)), self.wanted)
        results, stride = cells.address(self.store.access, self.origin), cells.size(self.subscript.stride)
        with k.loop(self.wanted) as place:
            k.store(k.offset(results, place * stride, I64), ordered.position(place).to(I64))

    def _sorted_in_registers(self, room: _Entries, length: int) -> _Entries:
        """Only the positions are written. An element's place is the number of others that go before it."""
        k, lanes = self.k, 1 << (length - 1).bit_length()
        keys, numbers = k.widen(self._keys(0, length), lanes), k.vector(range(lanes), self.dtype)
        places = k.variable(0, self.dtype, lanes)
        for i in range(length):
            _count(places, k.select(numbers > i, keys.lane(i) <= keys, keys.lane(i) < keys))
        found = places.get()
        for i in range(length):
            room.put(found.lane(i).to(I64), position=i)
        return room

    def _keys(self, at: Index, lanes: int = 1) -> Value:
        """Integers in the wanted order. Floats go by their bits, so that no denormal passes for zero."""
        k = self.k
        self.cells.counters[-1] = at
        keys = k.spread(self.cells.value(self.rank.operands[0], self.origin._replace(lanes=lanes), {}), lanes)
        if keys.dtype.kind == "f":
            bits, infinity = bits_of(keys), int(np.array(np.inf, keys.dtype).view(self.dtype))
            magnitude = bits & self.worst
            keys = k.select(magnitude > infinity, self.worst, k.select(bits < 0, -magnitude, magnitude))
        return ~keys if self.rank.descending else keys

    def _threshold(self, room: _Entries) -> Value:
        """A key that no wanted element is past."""
        k, lanes = self.k, self.lanes
        threshold = k.variable(self.worst, self.dtype)
        hands = (2 * self.wanted + (lanes - 1)) // lanes * lanes
        with k.when(k.value(self.length) >= 2 * hands):
            with k.loop(hands, 0, lanes) as first:
                best = k.variable(self.worst, self.dtype, lanes)
                with k.loop(self.length - (lanes - 1), first, k.larger(hands, 1)) as at:
                    best.set(k.intrinsic("smin", best.get(), self._keys(at, lanes)))
                room.put(first, best.get())
            threshold.set(_sorted(room, hands, self.wanted).key(self.wanted - 1))
        return threshold.get()

    def _shortlist(self, room: _Entries, threshold: Value) -> Value:
        """Put the candidates in the room, and count them. Once there are enough, a later tie cannot be wanted."""
        k, lanes, count = self.k, self.lanes, self.k.variable(0)

        def admits(keys: Value, takes_ties: Value) -> Value:
            return (keys < threshold) | keys.equal(threshold) & takes_ties

        def append(key: Value, position: Index, is_admitted: Value) -> None:
            room.put(count.get(), key, position)
            count.set(count.get() + is_admitted.to(I64))

        whole = self.length // lanes * lanes
        with k.loop(whole, 0, lanes) as first:
            keys = self._keys(first, lanes)
            admitted = admits(keys, count.get() < self.wanted)
            with k.when(any_lane(admitted)):
                for lane in range(lanes):
                    append(keys.lane(lane), first + lane, admitted.lane(lane))
        takes_ties = count.get() < self.wanted
        with k.loop(self.length, whole) as at:
            key = self._keys(at)
            append(key, at, admits(key, takes_ties))
        return count.get()


def _sorted(entries: _Entries, count: Index, wanted: Index) -> _Entries:
    """The first `wanted` of `count` entries, by a stable merge sort. It uses the room that follows them too."""
    k, name = entries.start.k, f"sort_{entries.dtype}"
    if name not in k.module.definitions:
        with k.module.function(name, [POINTER, I64, I64, I64], POINTER) as inner:
            start, capacity, *counts = inner.arguments
            inner.finish(_merge_sort(inner, _Entries(start, capacity, entries.dtype), *counts))
    return entries.at(k.call_for(POINTER, k.address_of(name), entries.start, entries.capacity, count, wanted))


def _merge_sort(k: Builder, entries: _Entries, count: Value, wanted: Value) -> Value:
    run = _RUN_VECTORS * k.target.lanes(entries.dtype)
    with k.loop(count, 0, run) as first:
        _sort_run(k, entries, entries.following(), first, k.smaller(first + run, count))
    full, empty, width = k.variable(entries.following().start), k.variable(entries.start), k.variable(run)
    with k.repeat() as leave_if:
        source, target, half = entries.at(full.get()), entries.at(empty.get()), width.get()
        leave_if(half >= count)
        with k.loop(count, 0, 2 * half) as first:
            bounds = first, k.smaller(first + half, count), k.smaller(first + 2 * half, count)
            _merge(k, source, target, bounds, wanted)
        full.set(target.start)
        empty.set(source.start)
        width.set(2 * half)
    return full.get()


def _sort_run(k: Builder, source: _Entries, target: _Entries, first: Index, end: Index) -> None:
    """An entry's place is the number of others that go before it. Counting them takes no branch."""
    dtype, lanes = source.dtype, k.target.lanes(source.dtype)
    places = k.scratch(_RUN_VECTORS * lanes, dtype)
    with k.loop(end, first, lanes) as at:
        keys, numbers = source.key(at, lanes), k.vector(range(lanes), dtype) + k.value(at).to(dtype)
        place = k.variable(k.value(first).to(dtype), dtype, lanes)
        with k.loop(at, first) as earlier:
            _count(place, source.key(earlier) <= keys)
        with k.loop(end, at + lanes) as later:
            _count(place, source.key(later) < keys)
        with k.loop(k.smaller(at + lanes, end), at) as own:
            rival = source.key(own)
            _count(place, (rival < keys) | rival.equal(keys) & (k.value(own).to(dtype) < numbers))
        k.store(k.offset(places, at - first, dtype), place.get())
    with k.loop(end, first) as at:
        target.put(k.load(k.offset(places, at - first, dtype), dtype).to(I64), source.key(at), source.position(at))


def _count(totals: Variable, flags: Value) -> None:
    before = totals.get()
    totals.set(flags.k.select(flags, before + 1, before))


def _merge(k: Builder, source: _Entries, target: _Entries, bounds: tuple[Index, Index, Index], wanted: Value) -> None:
    """Two neighbouring runs become one, of which only the first `wanted` entries are written, or ever read."""
    first, middle, end = bounds
    left, right = k.variable(first), k.variable(middle)
    with k.loop(k.smaller(end, first + wanted), first) as at:
        a, b = left.get(), right.get()
        from_right = ((b < end) & ((a >= middle) | (source.key(b) < source.key(a)))).to(I64)
        taken = a + (b - a & -from_right)  # not a select, which LLVM may make a branch that no processor can predict
        target.put(at, source.key(taken), source.position(taken))
        left.set(a + 1 - from_right)
        right.set(b + from_right)
