"""The order in which a kernel's tiles run, which for a large contraction decides whether its operands stay cached."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from rillet.codegen.cpu.cells import Cell, Cells, Operands
from rillet.codegen.cpu.forests import ForestLoops
from rillet.codegen.cpu.ranking import Ranking
from rillet.codegen.cpu.recurrence import RecurrentLoops
from rillet.codegen.cpu.tiles import Share, TiledLoops
from rillet.codegen.ir.kernel import Kernel
from rillet.codegen.ir.tiling import Schedule
from rillet.codegen.llvm.builder import Builder, Index
from rillet.codegen.schedule.workload import fewest_rows, for_one_row, lower_tiles
from rillet.graph import dims

_FEWEST_TILES = 8  # in a block, to pay for streaming a panel past it
_NEAR = 1024  # bytes ahead of the reads, which is time enough to come from the second-level cache


def emit_kernel(k: Builder, kernel: Kernel, schedule: Schedule, operands: Operands, share: Share | None) -> None:
    cells = Cells(k, kernel, schedule.vector_axis, operands)
    if kernel.rank:
        Ranking(cells, kernel.rank).emit(share)
        return
    if kernel.descent:
        ForestLoops(cells, kernel.descent).emit(share)
        return
    if kernel.carried:
        RecurrentLoops(cells, schedule, share).emit()
        return
    loops = (TiledLoops if schedule.streamed is None else _BlockedLoops)(cells, schedule, share)
    axis = schedule.row_axis
    if axis is None or dims.lower_bound(loops.length(axis)) >= schedule.rows:
        loops.emit()
        return
    rows, lower = k.value(cells.size(loops.length(axis))), lower_tiles(kernel, schedule)
    height = k.select(rows >= fewest_rows(schedule), schedule.rows, 1)
    for count, better in lower.items():
        height = k.select(rows.equal(count), better, height)
    others = {each: replace(schedule, rows=each) for each in lower.values()} | {1: for_one_row(schedule, kernel)}
    for each, variant in ({schedule.rows: schedule} | others).items():
        with k.when(height.equal(each)):
            type(loops)(Cells(k, kernel, schedule.vector_axis, operands), variant, share).emit()


class _BlockedLoops(TiledLoops):
    """A block of rows stays cached while the streamed operand passes by, one panel of a tile's width at a time."""

    def __init__(self, cells: Cells, schedule: Schedule, share: Share | None) -> None:
        super().__init__(cells, schedule, share)
        assert schedule.streamed is not None
        self.streamed, self.access = schedule.streamed, self.kernel.accesses[schedule.streamed]
        self.batch_axes = [axis for axis in self.outer_axes if self.access.strides[axis] != 0]
        self.row_axes = [axis for axis in self.outer_axes if axis not in self.batch_axes]
        self.caches = self.k.target.caches
        self.depth = math.prod(self.kernel.size_hints[self.kernel.parallel :])
        size = self.depth * self._hinted([*self.batch_axes, schedule.vector_axis]) * self.access.dtype.itemsize
        self.prefetches = self.access.role == "constant" and schedule.rows > 1 and size > self.caches.budget

    def emit(self) -> None:
        k, likely, tiles = self.k, self.kernel.size_hints, self._tiles(self.row_axes)
        batches, rows = self._hinted(self.batch_axes), self._hinted(self.row_axes)
        # Threads each read the whole of what they do not divide, so they divide the larger side.
        divided = "batches" if batches >= 4 else "rows" if rows > likely[self.schedule.vector_axis] else "columns"
        shares = {divided: self.share} if self.share else {}
        batch_span = shares["batches"].of(self._tiles(self.batch_axes)) if "batches" in shares else None
        start, stop = shares["rows"].of(tiles) if "rows" in shares else (0, tiles)
        most = self._tiles_per_block()
        blocks = k.larger((stop - start + (most - 1)) // most, 1)
        block = k.larger((stop - start + blocks - 1) // blocks, 1)
        for _ in self._walk(self.batch_axes, batch_span):
            with k.loop(stop, start, block) as first:
                for pieces in self._vector_steps(shares.get("columns")):
                    self._plan_prefetches(block)
                    for _ in self._walk(self.row_axes, (first, k.smaller(first + block, stop))):
                        self._tile(pieces)

    def _tiles_per_block(self) -> int:
        kernel, schedule = self.kernel, self.schedule
        assert kernel.factors is not None
        assert schedule.row_axis is not None
        (rows,) = (kernel.accesses[number] for number in kernel.factors if number != self.streamed)
        step = rows.strides[schedule.row_axis]
        fresh = min(self.depth, 2 * abs(step)) if isinstance(step, int) else self.depth  # windows share most reads
        return max(_FEWEST_TILES, self.caches.budget // max(1, fresh * schedule.rows * rows.dtype.itemsize))

    def _plan_prefetches(self, tiles: Index) -> None:
        """Weights lie in the order of their use, so the tiles that read one panel fetch the next between them."""
        if self.prefetches:
            cells, schedule = self.cells, self.schedule
            cells.places = []
            for axis in (*self.row_axes, *self.kernel.reduced_axes):
                cells.counters[axis] = 0
            step_bytes = min(schedule.width, self.kernel.size_hints[schedule.vector_axis]) * self.access.dtype.itemsize
            panel = cells.address(self.streamed, Cell((0,) * len(cells.counters)))
            self._far = self.k.variable(self.k.offset(panel, self.depth * step_bytes))
            self._pace = self.k.smaller((step_bytes * schedule.unroll + tiles - 1) // tiles, self.caches.line)

    def _start_trip(self, tile: Sequence[Cell], steps: int) -> None:
        super()._start_trip(tile, steps)
        if not self.prefetches:
            return
        k, far = self.k, self._far.get()
        k.prefetch(far, locality=2)
        self._far.set(k.offset(far, self._pace))
        step_bytes = sum(cell.lanes for cell in tile) // self.schedule.rows * self.access.dtype.itemsize
        if self.depth * step_bytes > self.caches.near_budget and self.k.target.vector_bytes == self.caches.line:
            for line in range(0, steps * step_bytes, self.caches.line):
                k.prefetch(k.offset(self.cells.address(self.streamed, tile[0]), _NEAR + line))
