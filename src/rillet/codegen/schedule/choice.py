"""How a kernel walks its loop space: which axis fills the lanes, and how big a tile the registers hold.

Each candidate is priced by a rough model of a core that issues two loads and two operations a cycle.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from rillet.codegen.ir.kernel import Access, Apply, Kernel, Load, Reduction, Store
from rillet.graph import Dim
from rillet.target.processors import Target

_LATENCY = 4  # cycles before an accumulator can take its next term
_CHAINS = 8  # independent accumulators that hide that latency
_MOST_UNROLLED_TAPS = 9
_DEEP = 64
_LONG_LINE = 64
_LIGHT = 12  # instructions for an element
CACHE_BUDGET = 192 << 10
"""Bytes that may be counted on to stay in a core's second-level cache."""


@dataclass(frozen=True)
class Schedule:
    vector_axis: int
    """Parallel, so that lanes are separate results; or the last reduced axis, so that lanes are summed in the end."""
    lanes: int
    vectors: int = 1
    row_axis: int | None = None
    rows: int = 1
    unroll: int = 1
    """Steps of the last reduced axis in one trip of its loop."""
    partials: int = 1
    """Accumulators for each result, which those steps take in turn."""
    lines: tuple[int, ...] = ()
    """Further axes that the rows of a tile run on into, where the row axis may be too short to fill its tiles."""
    streamed: int | None = None
    """The access of a contraction that every row reads whole, if it is too big to stay cached between rows."""
    repeats_last_row: bool = False
    """To fill a tile where there are too few. That beats reading the streamed operand once for each."""
    cycles: float = 0
    """The estimate at the likely sizes."""

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


@lru_cache(maxsize=1 << 12)
def choose_schedule(kernel: Kernel, target: Target) -> Schedule:
    model = _CostModel(kernel, target)
    best = min((replace(s, cycles=model.cycles(s)) for s in model.candidates()), key=lambda s: s.cycles)
    best = replace(best, lines=_lines(kernel, best))
    streamed = _streamed_operand(kernel, best)
    if streamed is None:
        return best
    depth = kernel.sizes[-1]
    has_pairs = isinstance(depth, int) and depth % 2 == 0  # two steps a trip make room for the prefetches
    repeats = _can_place_rows(kernel, best)
    return replace(best, streamed=streamed, unroll=max(best.unroll, 1 + has_pairs), repeats_last_row=repeats)


def for_pass(schedule: Schedule, kernel: Kernel, terms: list[int]) -> Schedule:
    """A pass with much to compute hides its latency by itself, so unrolling would only add code."""
    return schedule if kernel.cost_of(terms, inner=True) <= _LIGHT else replace(schedule, unroll=1, partials=1)


def is_contiguous(access: Access, axis: int) -> bool:
    return access.role in ("constant", "position") or access.panel > 0 or access.strides[axis] in (0, 1)


def is_transposed(kernel: Kernel, store: Store, schedule: Schedule) -> bool:
    """Whether it runs along the rows instead of the lanes, so that a tile is transposed in registers to be stored."""
    access, axis = kernel.accesses[store.access], schedule.vector_axis
    if schedule.row_axis is None or schedule.rows < 2 or axis >= kernel.parallel or store.subscript:
        return False
    return access.strides[schedule.row_axis] == 1 and not is_contiguous(access, axis)


def slides(access: Access, row_axis: int, tap_axis: int) -> int:
    """By how many taps the window moves from one row to the next; 0 if rows do not share what they read."""
    row, tap = access.strides[row_axis], access.strides[tap_axis]
    return next((step for step in (1, 2) if access.role != "constant" and row == tap * step != 0), 0)


def _can_place_rows(kernel: Kernel, schedule: Schedule) -> bool:
    """Whether each row of a tile may lie anywhere. Finding its place takes some work, so the sum must be deep."""
    axis, depth = schedule.row_axis, math.prod(kernel.likely[kernel.parallel :])
    if kernel.factors is None or axis is None or isinstance(kernel.sizes[axis], int) or depth < _DEEP:
        return False
    if schedule.vector_axis >= kernel.parallel or any(slides(kernel.accesses[i], axis, -1) for i in kernel.factors):
        return False
    return not any(is_transposed(kernel, store, schedule) for store in kernel.stores)


def _lines(kernel: Kernel, schedule: Schedule) -> tuple[int, ...]:
    axis = schedule.row_axis
    if axis is None or not _can_place_rows(kernel, schedule) or kernel.likely[axis] >= _LONG_LINE:
        return ()
    factors = (kernel.accesses[number] for number in kernel.factors or ())
    shared = next((access for access in factors if access.strides[axis] == 0), None)
    others = (other for other in kernel.parallel_axes if other not in (axis, schedule.vector_axis))
    return tuple(other for other in others if shared and shared.strides[other] == 0)


def _streamed_operand(kernel: Kernel, schedule: Schedule) -> int | None:
    if kernel.factors is None or schedule.row_axis is None or schedule.vector_axis >= kernel.parallel:
        return None
    for number in kernel.factors:
        access = kernel.accesses[number]
        if access.strides[schedule.row_axis] == 0 and access.strides[schedule.vector_axis] != 0:
            # Weights start cold, so all their batches count.
            outer = kernel.parallel_axes if access.role == "constant" else [schedule.vector_axis]
            axes = *outer, *kernel.reduced_axes
            size = math.prod(kernel.likely[axis] for axis in axes if access.strides[axis] != 0)
            return number if size * access.dtype.itemsize > CACHE_BUDGET else None
    return None


class _CostModel:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        dtypes = [access.dtype for access in kernel.accesses if access.role != "position"]
        self.lanes = min(map(target.lanes, dtypes))
        self.folds = sum(isinstance(term, Reduction) for term in kernel.terms)
        is_fused = target.has_fma and all(t.dtype.kind == "f" for t in kernel.terms if isinstance(t, Reduction))
        self.spare_registers = 1 if is_fused else 2
        outer_stores = [store for store in kernel.stores if not kernel.is_inner_store(store)]
        self.tail = kernel.needed_in([], outer_stores), outer_stores
        self.passes = [(kernel.needed_in(folds, stores), stores, len(folds)) for folds, stores in kernel.passes]

    def candidates(self) -> Iterator[Schedule]:
        kernel = self.kernel
        for axis in reversed(kernel.parallel_axes):
            yield from self._across(axis)
        if kernel.reduced_axes and not kernel.scatters:
            yield from self._along(kernel.reduced_axes[-1])

    def _lanes_for(self, axis: int) -> int:
        size = self.kernel.sizes[axis]
        return min(self.lanes, 1 << max(size - 1, 0).bit_length()) if isinstance(size, int) else self.lanes

    def _vectors_in(self, axis: int, most: int) -> int:
        size = self.kernel.sizes[axis]
        return max(1, min(most, -(-size // self.lanes))) if isinstance(size, int) else most

    @property
    def _is_tiled(self) -> bool:
        """Tiles pay where the inner loop is a few loads. Elsewhere they only add code."""
        kernel = self.kernel
        if len(self.passes) != 1 or self.passes[0][1] or kernel.subscripts:
            return False
        return kernel.cost_of(self.passes[0][0], inner=True) <= 2 and self.folds == 1

    def _across(self, axis: int) -> Iterator[Schedule]:
        kernel, lanes = self.kernel, self._lanes_for(axis)
        if not self._is_tiled:
            is_light = sum(term.cost for term in kernel.terms if isinstance(term, Apply)) <= _LIGHT
            is_plain = all(is_contiguous(access, axis) for access in kernel.accesses) and not kernel.subscripts
            most = (
                (4 if self.folds else 2 if isinstance(kernel.sizes[axis], int) else 1) if is_plain and is_light else 1
            )
            yield Schedule(axis, lanes, self._vectors_in(axis, most))
            if is_light and not kernel.reduced_axes and not kernel.subscripts:
                tiles = (Schedule(axis, lanes, 1, row, self._rows_in(row, 8)) for row in kernel.parallel_axes)
                yield from (
                    tile for tile in tiles if any(is_transposed(kernel, store, tile) for store in kernel.stores)
                )
            return
        taps = kernel.reduced_axes[-1]
        yield self._with_partials(Schedule(axis, lanes, self._vectors_in(axis, _CHAINS)))
        for row_axis in reversed(kernel.parallel_axes):
            if row_axis == axis:
                continue
            length = kernel.sizes[taps]
            shares = any(slides(access, row_axis, taps) for access in kernel.accesses)
            unroll = length if shares and isinstance(length, int) and 0 < length <= _MOST_UNROLLED_TAPS else 1
            for vectors in range(1, self._vectors_in(axis, 4) + 1):
                free = self.target.registers - vectors * unroll - self.spare_registers
                rows = self._rows_in(row_axis, min(free // vectors, 12 if vectors == 1 and unroll == 1 else 8))
                if rows > 1:
                    yield self._with_partials(Schedule(axis, lanes, vectors, row_axis, rows, unroll))

    def _along(self, axis: int) -> Iterator[Schedule]:
        lanes = self._lanes_for(axis)
        unroll = self._vectors_in(axis, 1 if self.kernel.subscripts else 4)
        yield Schedule(axis, lanes, unroll=unroll, partials=unroll)
        if self._is_tiled:
            unroll = min(unroll, 2)
            for row_axis in reversed(self.kernel.parallel_axes):
                yield Schedule(axis, lanes, 1, row_axis, self._rows_in(row_axis, 4), unroll, unroll)

    def _rows_in(self, axis: int, most: int) -> int:
        """The last tile steps back to fit, so even tiles waste the least."""
        size = self.kernel.sizes[axis]
        if not isinstance(size, int):
            return min(most, 8)
        return max(1, -(-size // max(1, -(-size // max(1, most)))))

    def _with_partials(self, schedule: Schedule) -> Schedule:
        if schedule.unroll > 1:
            return schedule
        partials = max(1, min(_CHAINS // (schedule.rows * schedule.vectors), self.kernel.likely[-1] // 2, 4))
        return replace(schedule, unroll=partials, partials=partials)

    def cycles(self, schedule: Schedule) -> float:
        tiled = self._tiled_cycles(schedule)
        axis = schedule.row_axis
        if axis is None or self.kernel.likely[axis] >= schedule.rows:
            return tiled
        # A symbolic axis that is likely to be short takes the one-row path, but it may yet be long.
        one_row = self._with_partials(Schedule(schedule.vector_axis, schedule.lanes, schedule.vectors * 4))
        if schedule.vector_axis >= self.kernel.parallel:
            one_row = replace(schedule, row_axis=None, rows=1)
        return 0.9 * self._tiled_cycles(one_row) + 0.1 * tiled * self.kernel.likely[axis] / schedule.rows

    def _tiled_cycles(self, schedule: Schedule) -> float:
        kernel, axis = self.kernel, schedule.vector_axis
        counts = list(kernel.likely)
        if schedule.row_axis is not None:
            counts[schedule.row_axis] = -(-counts[schedule.row_axis] // schedule.rows)
        vectors = -(-counts[axis] // schedule.lanes)
        if axis >= kernel.parallel:
            counts[axis] = vectors
            return math.prod(counts[: kernel.parallel]) * self._tile(schedule, 1, math.prod(counts[kernel.parallel :]))
        counts[axis] = 1
        steps = math.prod(counts[kernel.parallel :])
        whole, rest = divmod(vectors, schedule.vectors)
        row = whole * self._tile(schedule, schedule.vectors, steps) + (rest and self._tile(schedule, rest, steps))
        return math.prod(counts[: kernel.parallel]) * row

    def _tile(self, schedule: Schedule, vectors: int, steps: int) -> float:
        kernel, cells = self.kernel, schedule.rows * vectors
        is_along = schedule.vector_axis >= kernel.parallel
        cycles = 2.0
        for terms, stores, folds in self.passes:
            memory = self._loads(schedule, vectors, terms, inner=True) / 2
            memory += sum(cells * self._move(kernel.accesses[store.access], schedule) for store in stores)
            work = cells * (kernel.cost_of(terms, inner=True) + folds) / 2
            # Loads that fit beside the arithmetic are not quite free, which also breaks ties towards reuse.
            step = max(memory, work, _LATENCY / schedule.partials if folds else 1) + memory / 8 + 0.2 / schedule.unroll
            cycles += steps * step + folds * cells * (4 if is_along else schedule.partials / 2)
        terms, stores = self.tail
        cycles += (self._loads(schedule, vectors, terms, inner=False) + cells * kernel.cost_of(terms, inner=False)) / 2
        for store in stores:
            if is_transposed(kernel, store, schedule):
                cycles += vectors * (2 * schedule.lanes + 24)
            else:
                cycles += cells * self._move(kernel.accesses[store.access], schedule)
        return cycles

    def _loads(self, schedule: Schedule, vectors: int, terms: list[int], *, inner: bool) -> float:
        kernel, count = self.kernel, 0.0
        for i in terms:
            term, varies = kernel.terms[i], kernel.varies[i]
            if not isinstance(term, Load) or kernel.is_inner(i) != inner:
                continue
            access = kernel.accesses[term.access]
            rows: float = schedule.rows if schedule.row_axis in varies else 1
            if inner and schedule.row_axis is not None and schedule.partials == 1:
                step = slides(access, schedule.row_axis, kernel.reduced_axes[-1])
                rows = min(rows, ((rows - 1) * step + schedule.unroll) / schedule.unroll) if step else rows
            gathers = term.subscript is not None and schedule.vector_axis in kernel.varies[term.subscript.index]
            each = 4 * schedule.lanes if gathers else self._move(access, schedule, is_load=True)
            count += rows * (vectors * each if schedule.vector_axis in varies else 1)
        return count

    def _move(self, access: Access, schedule: Schedule, *, is_load: bool = False) -> float:
        if is_contiguous(access, schedule.vector_axis):
            return 1
        stride = access.strides[schedule.vector_axis]
        return 2 * abs(stride) if is_load and isinstance(stride, int) and is_shuffled(stride) else 2 * schedule.lanes


def is_shuffled(stride: Dim) -> bool:
    """Whether to load all that lies between the lanes and shuffle, rather than lane by lane."""
    return stride in (-1, 2, 3, 4)
