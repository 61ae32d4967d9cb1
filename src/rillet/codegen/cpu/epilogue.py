"""A tile's epilogue: the pointwise work on its sums, and the storing of its results."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rillet.codegen.cpu import primitives
from rillet.codegen.cpu.cells import Cell, Cells, Known
from rillet.codegen.cpu.prefetching import crosses_planes, prefetch_plane
from rillet.codegen.ir.kernel import Store
from rillet.codegen.ir.tiling import Schedule
from rillet.codegen.llvm.builder import Index, Value
from rillet.codegen.schedule.workload import LIGHT, is_contiguous, is_transposed
from rillet.graph import I64, DType

_MOST_INSTRUCTIONS = 48  # a longer epilogue is a loop over the tile's rows, since compile time follows code size


class Epilogue:
    def __init__(self, cells: Cells, schedule: Schedule, tile: Sequence[Cell]) -> None:
        self.k, self.cells, self.schedule, self.tile = cells.k, cells, schedule, tile
        self.row = tile[: len(tile) // schedule.rows]
        kernel = cells.kernel
        stores = [store for store in kernel.stores if not kernel.is_inner_store(store)]
        self.transposed = [store for store in stores if is_transposed(kernel, store, schedule)]
        self.plain = [store for store in stores if store not in self.transposed]
        skipped = {store.access for store in self.transposed}
        scattered = (
            i not in skipped and not is_contiguous(a, schedule.vector_axis) for i, a in enumerate(kernel.accesses)
        )
        self.length = kernel.cost_of(kernel.needed_in([], stores), inner=False) + sum(scattered) * schedule.lanes

    def emit(self, known: Known) -> None:
        cells, axis = self.cells, self.schedule.row_axis
        # A kernel of one tile has no other work to hide the wait for spilled sums.
        is_whole = math.prod(cells.kernel.size_hints[: cells.kernel.parallel]) == sum(cell.lanes for cell in self.tile)
        is_long = self.length * len(self.tile) > _MOST_INSTRUCTIONS and not (is_whole and self.length <= LIGHT)
        if axis is not None and self.schedule.rows > 1 and cells.kernel.passes and is_long:
            to_transpose = self._by_rows(axis, known)
        else:
            to_transpose = self._compute(self.tile, known)
        for store, values in zip(self.transposed, to_transpose, strict=True):
            for j, cell in enumerate(self.row):
                self._store_transposed(store, cell, values[j :: len(self.row)])

    def _compute(self, tile: Sequence[Cell], known: Known) -> list[list[Value]]:
        """Make the plain stores, and give what the transposed ones are to store."""
        for cell in tile:
            for store in self.plain:
                self.cells.store(store, cell, known)
        return [[self.k.spread(self.cells.value(s.term, c, known), c.lanes) for c in tile] for s in self.transposed]

    def _by_rows(self, axis: int, known: Known) -> list[list[Value]]:
        k, cells = self.k, self.cells
        (reduction,), _ = cells.kernel.passes[0]
        sums = _Spilled(cells, self.schedule.lanes, len(self.tile))
        sums.put(0, [known[cells.key(reduction, cell)] for cell in self.tile])
        results = [_Spilled(cells, self.schedule.lanes, len(self.tile)) for _ in self.transposed]
        top, places = cells.counters[axis], cells.places
        tables = {line: k.table([place[line] for place in places]) for line in (places[0] if places else ())}
        with k.loop(self.schedule.rows) as number:
            cells.counters[axis], first = top + number, number * len(self.row)
            if places:
                cells.places = [{line: k.load(k.offset(table, number, I64), I64) for line, table in tables.items()}]
            mine = dict(zip((cells.key(reduction, cell) for cell in self.row), sums.get(first, self.row), strict=True))
            for spilled, values in zip(results, self._compute(self.row, mine), strict=True):
                spilled.put(first, values)
        cells.counters[axis], cells.places = top, places
        return [spilled.get(0, self.tile) for spilled in results]

    def _store_transposed(self, store: Store, cell: Cell, rows: Sequence[Value]) -> None:
        k, cells, access = self.k, self.cells, self.cells.kernel.accesses[store.access]
        lanes, count = 1 << (cell.lanes - 1).bit_length(), 1 << (len(rows) - 1).bit_length()
        vectors = [k.widen(primitives.to_storage(row, access.dtype), max(lanes, count)) for row in rows]
        vectors = _transposed([*vectors, *vectors[: count - len(rows)]])
        for lane in cell.storing_order:
            start = lane * count % vectors[0].lanes
            column = vectors[lane * count // vectors[0].lanes].shuffle(list(range(start, start + len(rows))))
            address = cells.lane_address(store.access, cells.address(store.access, cell), cell, lane)
            k.store(address, column)
            if crosses_planes(cells.kernel, store.access, self.schedule, cells.vector_axis):
                prefetch_plane(k, address)


class _Spilled:
    """A tile's values on the stack, where a loop can reach them."""

    def __init__(self, cells: Cells, lanes: int, count: int) -> None:
        self._k, self._lanes, self._count = cells.k, lanes, count
        self._dtype: DType
        self._room: Value

    def put(self, first: Index, values: Sequence[Value]) -> None:
        self._dtype = values[0].dtype
        self._room = self._k.scratch(self._count * self._lanes, self._dtype)
        for i, value in enumerate(values):
            self._k.store(self._place(first, i), self._k.widen(value, self._lanes) if value.lanes > 1 else value)

    def get(self, first: Index, tile: Sequence[Cell]) -> list[Value]:
        def load(i: int, lanes: int) -> Value:
            whole = self._k.load(self._place(first, i), self._dtype, self._lanes if lanes > 1 else 1)
            return whole if whole.lanes == lanes else whole.shuffle(list(range(lanes)))

        return [load(i, cell.lanes) for i, cell in enumerate(tile)]

    def _place(self, first: Index, step: int) -> Value:
        start = self._k.offset(self._room, first * self._lanes, self._dtype)
        return self._k.offset(start, step * self._lanes, self._dtype)


def _transposed(vectors: list[Value]) -> list[Value]:
    """Laid end to end, the results hold the first lane of every vector, then the second, and so on."""
    half, lanes = len(vectors) // 2, vectors[0].lanes
    zips = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, lanes // 2)]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffle(picks, vectors[i + half]) for i in range(half) for picks in zips]
    return vectors
