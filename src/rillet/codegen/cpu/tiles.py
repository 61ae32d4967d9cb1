"""The loops of a kernel: tiles over the parallel axes, and passes over the reduced ones inside each tile."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

from rillet.codegen.cpu import primitives
from rillet.codegen.cpu.blocks import BlockSums
from rillet.codegen.cpu.cells import Cell, Cells, Known
from rillet.codegen.cpu.dots import add_dots
from rillet.codegen.cpu.epilogue import Epilogue
from rillet.codegen.cpu.prefetching import prefetch_rows, prefetch_streams
from rillet.codegen.cpu.summation import LongSums
from rillet.codegen.ir.kernel import Reduction, Store
from rillet.codegen.ir.tiling import Schedule
from rillet.codegen.llvm.builder import Index, Value, Variable
from rillet.codegen.schedule.workload import can_mask, for_pass, shares_vectors, slides
from rillet.graph import F32, I32, I64, Dim, dims
from rillet.ops import identity_of, working_dtype


class Share(NamedTuple):
    """Which of several equal parts of the work this call does."""

    part: Value
    parts: Value

    def of(self, count: Index) -> tuple[Index, Index]:
        return self.part * count // self.parts, (self.part + 1) * count // self.parts


class _Piece(NamedTuple):
    """Some lanes of one axis, at a fixed step from its counter."""

    offset: int
    lanes: int
    live: Value | None = None


class TiledLoops:
    """Emits the loops of one kernel under one schedule. With a `share`, they cover only that part of the results."""

    def __init__(self, cells: Cells, schedule: Schedule, share: Share | None) -> None:
        self.cells, self.schedule, self.share = cells, schedule, share
        self.k, self.kernel = cells.k, cells.kernel
        self.is_across = schedule.vector_axis < self.kernel.parallel
        skipped = schedule.vector_axis, *schedule.lines
        self.outer_axes = [axis for axis in self.kernel.parallel_axes if axis not in skipped]
        if not schedule.lines:  # a tile that runs across lines stays, so that finding its rows serves the later axes
            self.outer_axes.sort(key=lambda axis: axis == schedule.row_axis)

    def _size(self, axis: int) -> Index:
        return self.cells.size(self.length(axis))

    # Parallel axes

    def emit(self) -> None:
        splits_vectors = shares_vectors(self.kernel, self.schedule)
        span = self.share.of(self._tiles(self.outer_axes)) if self.share and not splits_vectors else None
        for _ in self._walk(self.outer_axes, span):
            for pieces in self._vector_steps(self.share if splits_vectors else None):
                self._tile(pieces)

    def _tiles(self, axes: Sequence[int]) -> Index:
        tiles: Index = 1
        for axis in axes:
            tiles = tiles * self._trips(axis)
        return tiles

    def length(self, axis: int) -> Dim:
        """The row axis includes the lines that are flattened into it."""
        lines = self.schedule.lines if axis == self.schedule.row_axis else ()
        return dims.product(self.kernel.sizes[each] for each in (*lines, axis))

    def _hinted(self, axes: Sequence[int]) -> int:
        lines = self.schedule.lines if self.schedule.row_axis in axes else ()
        return math.prod(self.kernel.size_hints[axis] for axis in (*lines, *axes))

    def _trips(self, axis: int) -> Index:
        rows = self.schedule.rows if axis == self.schedule.row_axis else 1
        return (self._size(axis) + (rows - 1)) // rows

    def _enter(self, axis: int, trip: Index) -> None:
        """The last tile of rows steps back to fit, and computes a few results again."""
        rows = self.schedule.rows if axis == self.schedule.row_axis else 1
        size = self._size(axis)
        fits = rows == 1 or (isinstance(size, int) and size % rows == 0)
        first = trip * rows if fits else self.k.smaller(trip * rows, size - rows)
        repeats = rows > 1 and self.schedule.repeats_last_row
        self.cells.counters[axis] = first = self.k.larger(first, 0) if repeats else first
        if axis == self.schedule.row_axis and (self.schedule.lines or repeats):
            self.cells.places = self._places([*self.schedule.lines, axis], first, size if repeats else None)

    def _places(self, axes: Sequence[int], first: Index, count: Index | None) -> list[dict[int, Index]]:
        """Where each row of a tile is. The first takes divisions, and the others count on, up to `count` rows."""
        k, sizes = self.k, [self.cells.size(self.kernel.sizes[axis]) for axis in axes]
        digits: list[Index] = []
        for size in reversed(sizes[1:]):
            digits, first = [first % size, *digits], first // size
        rows = [[first, *digits]]
        while len(rows) < self.schedule.rows:
            step = 1 if count is None else (k.value(count) > len(rows)).to(I64)
            digits = [*rows[-1][:-1], rows[-1][-1] + step]
            for i in range(len(axes) - 1, 0, -1):
                wraps = k.value(digits[i]).equal(sizes[i])
                digits[i - 1 : i + 1] = digits[i - 1] + wraps.to(I64), k.select(wraps, 0, digits[i])
            rows.append(digits)
        return [dict(zip(axes, row, strict=True)) for row in rows]

    def _walk(self, axes: Sequence[int], span: tuple[Index, Index] | None) -> Iterator[None]:
        """Loop over some outer axes: all of their tiles, or a span of them in row-major order."""
        k = self.k
        if span is None or not axes:
            with ExitStack() as loops:
                if span is not None:
                    loops.enter_context(k.loop(span[1], span[0]))
                for axis in axes:
                    loops.enter_context(self._loop(axis, self._trips(axis)))
                yield
            return
        (first, end), (*others, last) = span, axes
        per_line = self._trips(last)
        lines = ((end + per_line - 1) // per_line, first // per_line) if others else (1, 0)
        with k.loop(*lines) as line:
            rest = line
            for axis in reversed(others):
                self._enter(axis, rest if axis == others[0] else rest % self._trips(axis))
                rest = rest // self._trips(axis) if axis != others[0] else 0
            done = line * per_line if others else 0
            with self._loop(last, k.smaller(end - done, per_line), k.larger(first - done, 0)):
                yield

    @contextmanager
    def _loop(self, axis: int, stop: Index, start: Index = 0) -> Iterator[None]:
        """Over the tiles of one axis. Finding a tile's rows is slow, so those within one line only shift the first."""
        k, cells, rows = self.k, self.cells, self.schedule.rows
        if axis != self.schedule.row_axis or not self.schedule.lines:
            with k.loop(stop, start) as trip:
                self._enter(axis, trip)
                yield
            return
        done = k.variable(k.value(start))
        with k.repeat() as leave_if:
            trip = done.get()
            leave_if(trip >= stop)
            self._enter(axis, trip)
            in_line = (cells.size(self.kernel.sizes[axis]) - cells.places[0][axis]) // rows
            count = k.larger(k.smaller(in_line, stop - trip), 1)
            done.set(trip + count)
            with k.loop(count * rows, 0, rows) as cells.shift:
                yield
            cells.shift = 0

    def _vector_steps(self, share: Share | None) -> Iterator[list[_Piece]]:
        schedule = self.schedule
        if self.is_across:
            yield from self._steps(schedule.vector_axis, schedule.lanes, schedule.vectors, share)
        else:
            yield [_Piece(0, 1)]

    def _steps(
        self, axis: int, lanes: int, count: int, share: Share | None = None, long_sums: LongSums | None = None
    ) -> Iterator[list[_Piece]]:
        """Cover an axis `count` vectors at a time. The caller's code is emitted once for each shape of step."""
        k, counters, size, width = self.k, self.cells.counters, self._size(axis), lanes * count
        whole = size // width * width
        first, end = (bound * width for bound in share.of((size + (width - 1)) // width)) if share else (0, whole)
        span = nullcontext((k.smaller(end, whole) if share else whole, first))
        with long_sums.blocks(whole, width) if long_sums else span as (stop, start):
            if not isinstance(whole, int) or whole:
                with k.loop(stop, start, width) as at:
                    backwards = (
                        self.cells.size(self.kernel.backwards) if axis < self.kernel.parallel and not share else 0
                    )
                    counters[axis] = (
                        at if isinstance(backwards, int) else k.select(backwards > 0, whole - width - at, at)
                    )
                    yield [_Piece(i * lanes, lanes) for i in range(count)]
        if width == 1 or (isinstance(size, int) and size == whole):
            return
        with k.when((share.part + 1).equal(share.parts)) if share else nullcontext():
            if isinstance(size, int) and isinstance(whole, int):
                counters[axis] = whole
                yield [_Piece(offset, min(lanes, size - whole - offset)) for offset in range(0, size - whole, lanes)]
            elif lanes > 1 and can_mask(self.kernel, axis):
                with k.loop(size, whole, lanes) as counters[axis]:
                    yield [_Piece(0, lanes, k.value(size - counters[axis]))]
            else:
                with k.loop(size, whole) as counters[axis]:
                    yield [_Piece(0, 1)]

    # One tile

    def _tile(self, pieces: Sequence[_Piece]) -> None:
        kernel, schedule = self.kernel, self.schedule
        origin = Cell((0,) * len(kernel.sizes))
        row = [Cell(origin.moved(schedule.vector_axis, offset).offsets, lanes, live) for offset, lanes, live in pieces]
        axis = schedule.row_axis
        tile = row if axis is None else [cell.moved(axis, i) for i in range(schedule.rows) for cell in row]
        known: Known = {}
        if kernel.block_sum:
            BlockSums(self.cells, schedule, tile).emit(known)
        else:
            for number, (reductions, stores) in enumerate(kernel.passes):
                self._pass(number, reductions, stores, tile, known)
        Epilogue(self.cells, schedule, tile).emit(known)

    # Reduced axes

    def _pass(
        self, number: int, reductions: list[int], stores: list[Store], tile: Sequence[Cell], known: Known
    ) -> None:
        k, kernel, cells = self.k, self.kernel, self.cells
        terms = kernel.needed_in(reductions, stores)
        schedule = for_pass(self.schedule, kernel, terms)
        self._hoist(terms, tile, known)

        def accumulators() -> dict[tuple[int, int], list[Variable]]:
            return {
                (reduction, i): [self._accumulator(reduction, cell) for _ in range(schedule.partials)]
                for reduction in reductions
                for i, cell in enumerate(tile)
            }

        # A scaled sum starts anew in each trip of the outer loops, and is then added to a float total.
        is_scaled = any(self._reduction(reduction).scale is not None for reduction in reductions)
        scaled = [k.variable(0, F32, cell.lanes) for cell in tile] if is_scaled else []
        totals = {} if is_scaled else accumulators()
        spilled, passes_left = kernel.spilled, len(kernel.passes) - number - 1
        stores = [*stores, spilled] if spilled and passes_left == 1 else stores
        *outer, last = kernel.reduced_axes
        long_sums = LongSums.of(k, kernel, schedule, totals)
        with ExitStack() as loops:
            for axis in outer:
                cells.counters[axis] = loops.enter_context(k.loop(self._size(axis)))
            totals = totals or accumulators()
            lanes = 1 if self.is_across else schedule.lanes
            for pieces in self._steps(last, lanes, schedule.unroll, long_sums=long_sums):
                self._start_trip(tile, len(pieces))
                prefetch_streams(cells, schedule, tile, [piece.offset for piece in pieces])
                inner = dict(known)
                running = {key: [total.get() for total in partials] for key, partials in totals.items()}
                for step, i in self._visiting_order(len(pieces), tile):
                    cell = tile[i].moved(last, pieces[step].offset)
                    cell = cell if self.is_across else Cell(cell.offsets, *pieces[step][1:])
                    if spilled and not passes_left:
                        inner[cells.key(spilled.term, cell)] = cells.load(spilled.access, cell, inner)
                    for reduction in reductions:
                        values, turn = running[reduction, i], step % schedule.partials
                        values[turn] = self._accumulate(reduction, values[turn], cell, inner)
                    for store in stores:
                        cells.store(store, cell, inner)
                for key, partials in totals.items():
                    for total, value in zip(partials, running[key], strict=True):
                        total.set(value)
            if is_scaled:
                self._add_scaled(totals, scaled, tile, dict(known))
        if long_sums:
            long_sums.finish()
        for (reduction, i), partials in totals.items():
            known[cells.key(reduction, tile[i])] = scaled[i].get() if is_scaled else self._conclude(reduction, partials)

    def _hoist(self, terms: list[int], tile: Sequence[Cell], known: Known) -> None:
        """Compute those that stay the same throughout a pass."""
        for term in terms:
            if not self.kernel.is_inner(term):
                for cell in tile:
                    self.cells.value(term, cell, known)

    def _add_scaled(
        self, sums: dict[tuple[int, int], list[Variable]], totals: list[Variable], tile: Sequence[Cell], known: Known
    ) -> None:
        for (reduction, i), partials in sums.items():
            scale = self._reduction(reduction).scale
            assert scale is not None
            part, factor = self._conclude(reduction, partials), self.cells.value(scale, tile[i], known)
            has_one_trip = len(self.kernel.reduced_axes) == 1
            totals[i].set(part * factor if has_one_trip else self.k.multiply_add(part, factor, totals[i].get()))

    def _start_trip(self, tile: Sequence[Cell], steps: int) -> None:
        """Comes before each trip of the innermost loop."""
        if self.is_across:
            prefetch_rows(self.cells, self.schedule, tile[0], steps)

    def _visiting_order(self, steps: int, tile: Sequence[Cell]) -> list[tuple[int, int]]:
        """Step by step; but where rows share their loads, load by load, so that few are live at once."""
        order = [(step, i) for step in range(steps) for i in range(len(tile))]
        axis, kernel = self.schedule.row_axis, self.kernel
        slide = 0 if axis is None else max(slides(a, axis, kernel.reduced_axes[-1]) for a in kernel.accesses)
        if slide and axis is not None and self.is_across and not self.schedule.lines:
            order.sort(key=lambda visit: tile[visit[1]].offsets[axis] * slide + visit[0])
        return order

    def _reduction(self, index: int) -> Reduction:
        reduction = self.kernel.terms[index]
        assert isinstance(reduction, Reduction)
        return reduction

    def _accumulator(self, index: int, cell: Cell) -> Variable:
        reduction = self._reduction(index)
        dtype = I32 if reduction.dot else working_dtype(reduction.dtype)
        lanes = cell.lanes if self.is_across else self.schedule.lanes
        return self.k.variable(identity_of(reduction.combiner, dtype), dtype, lanes)

    def _accumulate(self, index: int, total: Value, cell: Cell, known: Known) -> Value:
        k, reduction = self.k, self._reduction(index)
        first, *others = (self.cells.value(operand, cell, known) for operand in reduction.operands)
        is_partial = not self.is_across and (cell.lanes < total.lanes or cell.mask is not None)
        if others and not is_partial:
            return (
                add_dots(reduction.dot, total, first, *others)
                if reduction.dot
                else k.multiply_add(first, others[0], total)
            )
        if reduction.dot:
            value = add_dots(reduction.dot, k.spread(k.value(0, total.dtype), cell.lanes), first, *others)
        else:
            value = k.spread(first * others[0] if others else first, cell.lanes)
        if is_partial:
            identity = identity_of(reduction.combiner, total.dtype)
            value = k.widen(value if cell.mask is None else k.select(cell.mask, value, identity), total.lanes, identity)
        return primitives.apply(reduction.combiner, [total, value])

    def _conclude(self, index: int, accumulators: list[Variable]) -> Value:
        reduction, partials = self._reduction(index), [total.get() for total in accumulators]
        while len(partials) > 1:
            partials = [*partials[2:], primitives.apply(reduction.combiner, partials[:2])]
        (total,) = partials
        while not self.is_across and total.lanes > 1:
            half = total.lanes // 2
            total = primitives.apply(reduction.combiner, [total.shuffle([*range(i, i + half)]) for i in (0, half)])
        return total if total.dtype == reduction.dtype else primitives.cast(total, reduction.dtype)
