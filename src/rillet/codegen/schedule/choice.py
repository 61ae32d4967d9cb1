"""Choosing a kernel's schedule: which axis fills the lanes, and how big a tile the registers hold.

Every candidate is priced in cycles, by the target's `Costs` and the estimates below, and the cheapest wins.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from statistics import fmean
from typing import NamedTuple

from rillet.codegen.ir.kernel import Access, Apply, Kernel, Load, Reduction, Store
from rillet.codegen.ir.tiling import Schedule
from rillet.codegen.schedule.workload import (
    LIGHT,
    Movement,
    can_mask,
    for_one_row,
    is_contiguous,
    is_transposed,
    slides,
    tile_loads,
)
from rillet.target.processors import Target

# The largest tiles that are tried. Code, and so compile time, grows with each.
_MOST_ROWS, _MOST_NARROW_ROWS, _MOST_DOT_ROWS = 8, 12, 4
_MOST_VECTORS = _MOST_PARTIALS = 4
_MOST_UNROLLED_TAPS = 9

_MOST_UNROLLED_CELLS = 96  # multiply-adds in one trip, where unrolling only saves the loop

_DEEP = 16  # terms in a sum, below which finding each row's place is not even tried
_LONG_PASS = 1024  # terms, whose cache lines are gone before the next tile reads their neighbours

# In cycles.
_TILE_OVERHEAD, _LOOP_OVERHEAD = 2.0, 0.2
_HORIZONTAL_SUM = 4
_ROW_PLACE = 8  # of one row, in the tiles that start or cross a line
_TRANSPOSE = 24  # of one vector's worth of a tile, besides storing its lanes

_FAR_BYTES_PER_CYCLE = 32  # from the second-level cache

# In contiguous loads or stores.
_PER_LANE, _PER_GATHERED_LANE, _PER_SHUFFLED_VECTOR = 2, 3, 2
_EXPOSED_LOADS = 1 / 8  # loads that fit beside the arithmetic are not quite free, which breaks ties towards reuse

_USUAL_VECTORS = 3  # in a panel. Tiles of 4 or 8 such rows fill 16 or 32 registers
_PRICE_OF_SHARING = 1.1  # the time, as a factor, that the usual panel may take

_CHANCE_OF_LONG, _LONG = 1 / 3, 256  # that a batch is long though its hint is short, and how long it then is
_SHRINKINGS, _SHORT = (1, 4, 16), 8  # a symbolic axis is also priced at these fractions of its hint, down to a length


@lru_cache(maxsize=1 << 12)
def choose_schedule(kernel: Kernel, target: Target, *, is_heavy: bool = False) -> Schedule:
    model = _CostModel(kernel, target)
    best = _cheapest(model, model.candidates())
    best = _with_usual_panels(model, best) if is_heavy else best
    streamed = _streamed_operand(kernel, best, target)
    if streamed is None:
        return best
    depth = kernel.sizes[-1]
    has_pairs = isinstance(depth, int) and depth % 2 == 0  # two steps a trip make room for the prefetches
    repeats = _can_place_rows(kernel, best) and not any(is_transposed(kernel, s, best) for s in kernel.stores)
    repeats = repeats and (bool(best.lines) or not _rows_share_loads(kernel, best.row_axis))
    return replace(best, streamed=streamed, unroll=max(best.unroll, 1 + has_pairs), repeats_last_row=repeats)


def _cheapest(model: _CostModel, candidates: Iterable[Schedule]) -> Schedule:
    """A geometric mean weighs the sizes, since being twice too slow is as bad at one as at another."""
    kernel, target = model.kernel, model.target
    priced = [(model.cycles(schedule), schedule) for schedule in candidates]
    symbolic = [axis for axis in kernel.parallel_axes if not isinstance(kernel.sizes[axis], int)]
    if not symbolic or any(kernel.size_hints[axis] >= _SHORT for axis in symbolic):
        cycles, best = min(priced, key=lambda pair: pair[0])
    else:
        hints = tuple(_LONG if axis == symbolic[0] else hint for axis, hint in enumerate(kernel.size_hints))
        long = _CostModel(replace(kernel, size_hints=hints), target, shrinkings=(1,))
        cycles, best = min(priced, key=lambda x: x[0] ** (1 - _CHANCE_OF_LONG) * long.cycles(x[1]) ** _CHANCE_OF_LONG)
    return replace(best, cycles=cycles)


def _with_usual_panels(model: _CostModel, best: Schedule) -> Schedule:
    """A schedule that packs the weights in the same way for any number of rows, if one is nearly as quick as `best`.

    Its lanes are filters. A heavy model's weights come from memory on each run, so no schedule is quicker than that.
    """
    kernel, target = model.kernel, model.target
    if kernel.factors is None or not model.is_tiled:
        return best
    x, weights = sorted((kernel.accesses[i] for i in kernel.factors), key=lambda a: a.role == "constant")
    filters = [axis for axis in kernel.parallel_axes if weights.strides[axis] != 0 and x.strides[axis] == 0]
    if weights.role != "constant" or not filters or weights.strides[best.vector_axis] == 0:
        return best
    axis = best.vector_axis if best.vector_axis in filters else filters[-1]
    usual = _cheapest(model, model.usual_candidates(axis))
    reading = _bytes(kernel, weights) / target.costs.uncached_bytes_per_cycle
    return usual if usual.cycles <= max(best.cycles, reading) * _PRICE_OF_SHARING else best


def _bytes(kernel: Kernel, access: Access) -> int:
    sizes = (hint for hint, stride in zip(kernel.size_hints, access.strides, strict=True) if stride != 0)
    return math.prod(sizes) * access.dtype.itemsize


def _most_lanes(kernel: Kernel, target: Target, axis: int) -> int:
    """The widest dtype decides, but for that of an index which all the lanes share."""
    shared = kernel.needed_for([each.index for each in kernel.subscripts if axis not in kernel.varies[each.index]])
    indices = {term.access for i in shared if isinstance(term := kernel.terms[i], Load)}
    counted = (a for i, a in enumerate(kernel.accesses) if i not in indices and a.role != "position")
    return min(target.lanes(access.dtype) for access in counted)


def _can_place_rows(kernel: Kernel, schedule: Schedule) -> bool:
    """Whether each row of a tile may lie anywhere. Finding its place takes some work, so the sum must be deep."""
    axis, depth = schedule.row_axis, math.prod(kernel.size_hints[kernel.parallel :])
    if kernel.factors is None or axis is None or isinstance(kernel.sizes[axis], int) or depth < _DEEP:
        return False
    return schedule.vector_axis < kernel.parallel


def _rows_share_loads(kernel: Kernel, row_axis: int | None) -> bool:
    return row_axis is not None and any(slides(access, row_axis, -1) for access in kernel.accesses)


def _lines(kernel: Kernel, schedule: Schedule) -> tuple[int, ...]:
    """The axes that a tile's rows may run across: those along which it reads the same second operand."""
    axis = schedule.row_axis
    if axis is None or not _can_place_rows(kernel, schedule):
        return ()
    factors = (kernel.accesses[number] for number in kernel.factors or ())
    shared = next((access for access in factors if access.strides[axis] == 0), None)
    return _adjoining(kernel, schedule, (each for each in kernel.parallel_axes if shared and shared.strides[each] == 0))


def _adjoining(kernel: Kernel, schedule: Schedule, axes: Iterable[int]) -> tuple[int, ...]:
    """A transposed store writes a tile's rows as one run, so each line must start where the last one ended."""
    assert schedule.row_axis is not None
    runs = [kernel.accesses[store.access] for store in kernel.stores if is_transposed(kernel, store, schedule)]
    others = (axis for axis in axes if axis not in (schedule.row_axis, schedule.vector_axis))
    lines = [line for line in others if all(run.strides[line] == kernel.sizes[schedule.row_axis] for run in runs)]
    return tuple(lines[-1:] if runs else lines)


def _streamed_operand(kernel: Kernel, schedule: Schedule, target: Target) -> int | None:
    if kernel.factors is None or schedule.row_axis is None or schedule.vector_axis >= kernel.parallel:
        return None
    for number in kernel.factors:
        access = kernel.accesses[number]
        if access.strides[schedule.row_axis] == 0 and access.strides[schedule.vector_axis] != 0:
            # Weights start cold, so all their batches count.
            outer = kernel.parallel_axes if access.role == "constant" else [schedule.vector_axis]
            axes = *outer, *kernel.reduced_axes
            size = math.prod(kernel.size_hints[axis] for axis in axes if access.strides[axis] != 0)
            # With a channel for each lane, no load is a broadcast, and only the first-level cache keeps up.
            is_depthwise = all(kernel.accesses[each].strides[schedule.vector_axis] != 0 for each in kernel.factors)
            has_panels = kernel.size_hints[schedule.vector_axis] > schedule.width
            room = target.caches.near_budget // 2 if is_depthwise and has_panels else target.caches.budget
            return number if size * access.dtype.itemsize > room else None
    return None


class _Work(NamedTuple):
    """What a tile does for each cell: in one step of a pass, or in its epilogue."""

    loads: list[int]
    """Terms."""
    instructions: int
    reductions: int
    stores: list[Store]

    @classmethod
    def of(cls, kernel: Kernel, reductions: list[int], stores: list[Store], *, inner: bool) -> _Work:
        terms = [i for i in kernel.needed_in(reductions, stores) if kernel.is_inner(i) == inner]
        loads = [i for i in terms if isinstance(kernel.terms[i], Load)]
        return cls(loads, kernel.cost_of(terms, inner=inner), len(reductions), stores)


class _CostModel:
    def __init__(self, kernel: Kernel, target: Target, shrinkings: tuple[int, ...] = _SHRINKINGS) -> None:
        self.kernel, self.target, self.costs, self._shrinkings = kernel, target, target.costs, shrinkings
        self.lanes = [_most_lanes(kernel, target, axis) for axis in range(len(kernel.sizes))]
        self.reductions = sum(isinstance(term, Reduction) for term in kernel.terms)
        is_fused = target.has_fma and all(t.dtype.kind == "f" for t in kernel.terms if isinstance(t, Reduction))
        self.spare_registers = 1 if is_fused else 2
        outer_stores = [store for store in kernel.stores if not kernel.is_inner_store(store)]
        self.epilogue = _Work.of(kernel, [], outer_stores, inner=False)
        self.passes = [_Work.of(kernel, reductions, stores, inner=True) for reductions, stores in kernel.passes]

    def candidates(self) -> Iterator[Schedule]:
        kernel = self.kernel
        if kernel.rank:
            yield Schedule(kernel.reduced_axes[-1], self.target.lanes(kernel.accesses[kernel.rank.room].dtype))
            return
        if kernel.descent:
            yield Schedule(kernel.reduced_axes[-1], 1)
            return
        if kernel.carried:
            yield from map(self._chains, reversed(kernel.parallel_axes))
            return
        for axis in reversed(kernel.parallel_axes):
            yield from self._across(axis)
        if kernel.reduced_axes and not kernel.scatters:
            yield from self._along(kernel.reduced_axes[-1])

    def _chains(self, axis: int) -> Schedule:
        """A few recurrences side by side, to hide their latency. They are scalars unless they lie together."""
        kernel, size = self.kernel, self.kernel.sizes[axis]
        is_plain = all(is_contiguous(access, axis) for access in kernel.accesses if access.strides[-1] != 0)
        lanes = self._lanes_for(axis) if is_plain else 1
        most = _MOST_VECTORS if self.passes[0].instructions <= LIGHT else 1
        return Schedule(axis, lanes, max(1, min(most, -(-size // lanes))) if isinstance(size, int) else most)

    def usual_candidates(self, axis: int) -> Iterator[Schedule]:
        """Those whose width follows from the filters alone. A few are not cut so as to leave a narrow rest."""
        count = -(-self.kernel.size_hints[axis] // self.lanes[axis])
        is_wide = count in (_MOST_VECTORS, 2 * _MOST_VECTORS) and self.target.registers > 16
        vectors = _MOST_VECTORS if is_wide else min(count, _USUAL_VECTORS)
        yield self._with_partials(Schedule(axis, self._lanes_for(axis), vectors))
        yield from (schedule for schedule in self._across(axis) if schedule.vectors == vectors)

    def _lanes_for(self, axis: int) -> int:
        size, most = self.kernel.sizes[axis], self.lanes[axis]
        return min(most, 1 << max(size - 1, 0).bit_length()) if isinstance(size, int) else most

    def _vectors_in(self, axis: int, most: int) -> int:
        size = self.kernel.sizes[axis]
        return max(1, min(most, -(-size // self.lanes[axis]))) if isinstance(size, int) else most

    @property
    def is_tiled(self) -> bool:
        """Tiles pay where the inner loop is a few loads. Elsewhere they only add code."""
        if len(self.passes) != 1 or self.passes[0].stores or self.kernel.subscripts:
            return False
        return self.passes[0].instructions <= 2 and self.reductions == 1

    def _across(self, axis: int) -> Iterator[Schedule]:
        """With the lanes along a parallel axis, so that each is a result of its own."""
        kernel, lanes = self.kernel, self._lanes_for(axis)
        if not self.is_tiled:
            is_light = sum(term.cost for term in kernel.terms if isinstance(term, Apply)) <= LIGHT
            if math.prod(kernel.size_hints[kernel.parallel :]) >= _LONG_PASS:  # only the passes' own work counts
                is_light = all(work.instructions <= LIGHT for work in self.passes)
            is_plain = all(is_contiguous(access, axis) for access in kernel.accesses) and can_mask(kernel, axis)
            is_fixed = isinstance(kernel.sizes[axis], int)
            most = _MOST_VECTORS if self.reductions else 1 + is_fixed
            if kernel.subscripts:  # looked-up rows come from afar, and the wider a step, the more are on their way
                most = _MOST_VECTORS * (1 + (is_fixed and self.target.registers > 16))
            yield Schedule(axis, lanes, self._vectors_in(axis, most if is_plain and is_light else 1))
            if is_light and not kernel.reduced_axes and not kernel.subscripts:
                yield from self._transposing(axis, lanes)
            return
        yield self._with_partials(row := Schedule(axis, lanes, self._vectors_in(axis, self.costs.chains)))
        for row_axis in reversed(kernel.parallel_axes):
            if row_axis != axis and not self._has_enough_work(row, row_axis):
                for vectors in range(1, self._vectors_in(axis, _MOST_VECTORS) + 1):
                    yield from self._tiles(Schedule(axis, lanes, vectors, row_axis))

    def _has_enough_work(self, row: Schedule, row_axis: int) -> bool:
        """Whether more rows would only add code: this one hides its latency, and they would share no load or store."""
        kernel, axis = self.kernel, row.vector_axis
        is_wide = isinstance(kernel.sizes[axis], int) and row.vectors == self.costs.chains
        is_plain = kernel.factors is None and all(is_contiguous(access, axis) for access in kernel.accesses)
        return is_wide and is_plain and not _rows_share_loads(kernel, row_axis)

    def _transposing(self, axis: int, lanes: int) -> Iterator[Schedule]:
        """Pointwise tiles that are stored along their rows. A few rows, as in a pixel shuffle, run on across lines."""
        kernel = self.kernel
        for row in kernel.parallel_axes:
            tile = Schedule(axis, lanes, 1, row, self._rows_in(row, _MOST_ROWS))
            if any(is_transposed(kernel, store, tile) for store in kernel.stores):
                yield tile
                if 2 * tile.rows <= _MOST_ROWS and (lines := _adjoining(kernel, tile, kernel.parallel_axes)):
                    yield replace(tile, rows=_MOST_ROWS, lines=lines)

    def _tiles(self, row: Schedule) -> Iterator[Schedule]:
        """As many such rows as the registers hold: from wherever they lie, or from one line."""
        assert row.row_axis is not None
        kernel, axis, vectors = self.kernel, row.row_axis, row.vectors
        length = kernel.sizes[-1]
        taps = length if isinstance(length, int) and 0 < length <= _MOST_UNROLLED_TAPS else 1

        def filled(unroll: int) -> Schedule:
            free = self.target.registers - vectors * unroll - self.spare_registers
            most = _MOST_NARROW_ROWS if vectors == 1 and unroll == 1 else _MOST_ROWS
            return replace(row, rows=self._rows_in(axis, min(free // vectors, most)), unroll=unroll)

        tile = filled(1)
        lines = _lines(kernel, tile) if tile.rows > 1 else ()
        if lines:
            unroll = taps if taps * tile.rows * vectors <= _MOST_UNROLLED_CELLS else 1
            yield self._with_partials(replace(tile, lines=lines, unroll=unroll))
        # Rows that share only scalars gain too little by it to give up running across lines.
        sliding = [access for access in kernel.accesses if slides(access, axis, -1)]
        if any(access.strides[row.vector_axis] != 0 or not lines for access in sliding):
            tile = filled(taps)
        if tile.rows > 1:
            yield self._with_partials(tile)

    def _along(self, axis: int) -> Iterator[Schedule]:
        """With the lanes along the last reduced axis, so that they are combined at the end."""
        lanes = self._lanes_for(axis)
        unroll = self._vectors_in(axis, 1 if self.kernel.subscripts else _MOST_PARTIALS)
        yield Schedule(axis, lanes, unroll=unroll, partials=unroll)
        if self.is_tiled:
            unroll = min(unroll, 2)
            for row_axis in reversed(self.kernel.parallel_axes):
                yield Schedule(axis, lanes, 1, row_axis, self._rows_in(row_axis, _MOST_DOT_ROWS), unroll, unroll)

    def _rows_in(self, axis: int, most: int) -> int:
        """The last tile steps back to fit, so even tiles waste the least."""
        size = self.kernel.sizes[axis]
        if not isinstance(size, int):
            return min(most, _MOST_ROWS)
        return max(1, -(-size // max(1, -(-size // max(1, most)))))

    def _with_partials(self, schedule: Schedule) -> Schedule:
        if schedule.unroll > 1:
            return schedule
        partials = max(
            1,
            min(
                self.costs.chains // (schedule.rows * schedule.vectors), self.kernel.size_hints[-1] // 2, _MOST_PARTIALS
            ),
        )
        return replace(schedule, unroll=partials, partials=partials)

    def cycles(self, schedule: Schedule) -> float:
        axis = schedule.row_axis
        if axis is None or math.prod(self.kernel.size_hints[each] for each in (*schedule.lines, axis)) >= schedule.rows:
            return self._tiled_cycles(schedule)
        return self._tiled_cycles(for_one_row(schedule, self.kernel))

    def _lengths(self, *axes: int) -> list[int]:
        """Of these axes as one: at their hints, and shorter where they are symbolic."""
        sizes = [(self.kernel.size_hints[axis], isinstance(self.kernel.sizes[axis], int)) for axis in axes]
        return [
            math.prod(hint if is_fixed else max(hint // shrinking, min(hint, _SHORT)) for hint, is_fixed in sizes)
            for shrinking in self._shrinkings
        ]

    def _tiled_cycles(self, schedule: Schedule) -> float:
        kernel, axis = self.kernel, schedule.vector_axis
        counts: list[float] = list(kernel.size_hints)
        if schedule.row_axis is not None:
            for line in schedule.lines:
                counts[line] = 1
            counts[schedule.row_axis] = self._row_tiles(schedule.row_axis, schedule)
        if axis >= kernel.parallel:
            counts[axis] = -(-counts[axis] // schedule.lanes)
            return math.prod(counts[: kernel.parallel]) * self._tile(schedule, 1, math.prod(counts[kernel.parallel :]))
        counts[axis] = 1
        row = self._row_of_tiles(schedule, math.prod(counts[kernel.parallel :]))
        return math.prod(counts[: kernel.parallel]) * (row + self._placing(schedule))

    def _placing(self, schedule: Schedule) -> float:
        """The cycles that a tile takes to find its rows, on average. About two tiles of each line do so."""
        if not schedule.lines or schedule.row_axis is None:
            return 0
        share = fmean([min(1, 2 * schedule.rows / length) for length in self._lengths(schedule.row_axis)])
        return share * _ROW_PLACE * schedule.rows

    def _row_tiles(self, axis: int, schedule: Schedule) -> float:
        """Along a symbolic axis, half of the last tile is wasted on average."""
        lengths, rows = self._lengths(*schedule.lines, axis), schedule.rows
        if isinstance(self.kernel.sizes[axis], int) or lengths[0] < rows:
            return -(-lengths[0] // rows)
        return lengths[0] * fmean([(length + (rows - 1) / 2) / rows / length for length in lengths])

    def _row_of_tiles(self, schedule: Schedule, steps: float) -> float:
        """The cycles of all the tiles along the vector axis. What a symbolic one leaves goes a vector at a time."""
        lengths, lanes, width = self._lengths(schedule.vector_axis), schedule.lanes, schedule.width
        tile = self._tile(schedule, schedule.vectors, steps)
        if isinstance(self.kernel.sizes[schedule.vector_axis], int):
            whole, rest = divmod(-(-lengths[0] // lanes), schedule.vectors)
            return whole * tile + (rest and self._tile(schedule, rest, steps))
        single = tile if schedule.vectors == 1 else self._tile(schedule, 1, steps)

        def cycles(length: int) -> float:
            rest = min(length, (width - 1) / 2)
            return (length - rest) / width * tile + max(1, (rest + (lanes - 1) / 2) / lanes) * single

        return lengths[0] * fmean([cycles(length) / length for length in lengths])

    def _tile(self, schedule: Schedule, vectors: int, steps: float) -> float:
        kernel, costs, cells = self.kernel, self.costs, schedule.rows * vectors
        joining = _HORIZONTAL_SUM if schedule.vector_axis >= kernel.parallel else schedule.partials / 2
        cycles = _TILE_OVERHEAD
        for loads, instructions, reductions, stores in self.passes:
            memory = self._loads(schedule, vectors, loads, inner=True) / costs.loads_per_cycle
            memory += sum(cells * _store(kernel.accesses[store.access], schedule) for store in stores)
            work = cells * (instructions + reductions) / costs.operations_per_cycle
            far = vectors * schedule.lanes * self._far_bytes(schedule) / _FAR_BYTES_PER_CYCLE
            step = max(memory, far, work, costs.latency / schedule.partials if reductions else 1)
            cycles += (
                steps * (step + memory * _EXPOSED_LOADS + _LOOP_OVERHEAD / schedule.unroll)
                + reductions * cells * joining
            )
        loads, instructions, _, stores = self.epilogue
        operations = self._loads(schedule, vectors, loads, inner=False) + cells * instructions
        cycles += operations / costs.operations_per_cycle
        for store in stores:
            if is_transposed(kernel, store, schedule):
                cycles += vectors * (_PER_LANE * schedule.lanes + _TRANSPOSE)
            else:
                cycles += cells * _store(kernel.accesses[store.access], schedule)
        return cycles

    def _far_bytes(self, schedule: Schedule) -> int:
        """For each lane and step."""
        found = 0
        for access in self._far_weights:
            if access.strides[schedule.vector_axis] != 0:
                is_shared = schedule.row_axis is None or access.strides[schedule.row_axis] == 0
                found += access.dtype.itemsize * (1 if is_shared else schedule.rows)
        return found

    @cached_property
    def _far_weights(self) -> list[Access]:
        """Those that are too many to stay in the first-level cache."""
        kernel, room = self.kernel, 2 * self.target.caches.near_budget
        factors = (kernel.accesses[number] for number in kernel.factors or ())
        return [access for access in factors if access.role == "constant" and _bytes(kernel, access) > room]

    def _loads(self, schedule: Schedule, vectors: int, terms: list[int], *, inner: bool) -> float:
        kernel, count = self.kernel, 0.0
        for access, rows, movement in tile_loads(kernel, schedule, terms):
            match movement, kernel.accesses[access].strides[schedule.vector_axis]:
                case Movement.SHUFFLED, int(stride):
                    each: float = _PER_SHUFFLED_VECTOR * abs(stride)
                case Movement.BY_LANE | Movement.GATHERED, _:
                    each = schedule.lanes * (_PER_LANE if movement is Movement.BY_LANE else _PER_GATHERED_LANE)
                case _:
                    each = 1 + (self._split_share(kernel.accesses[access], schedule) if inner else 0)
            count += rows * (vectors * each if movement else 1)
        return count

    def _split_share(self, access: Access, schedule: Schedule) -> float:
        """Of its vectors, those that straddle two cache lines and so load twice. A symbolic stride may be aligned."""
        axis, lanes = schedule.vector_axis, schedule.lanes
        if access.role == "constant" or access.strides[axis] != 1:
            return 0
        steps = (stride for other, stride in enumerate(access.strides) if other != axis and isinstance(stride, int))
        return (lanes - math.gcd(lanes, *steps)) * access.dtype.itemsize / self.target.caches.line


def _store(access: Access, schedule: Schedule) -> float:
    return 1 if is_contiguous(access, schedule.vector_axis) else _PER_LANE * schedule.lanes
