"""What the emitter does for a kernel under a schedule.

The emitter takes its decisions from here. So do the two that price its work without running it: the scheduler's cost
model, and the estimator's model of a core.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from rillet.codegen.ir.buffers import Weights
from rillet.codegen.ir.kernel import Access, Kernel, Load, Store
from rillet.codegen.ir.steps import Call
from rillet.codegen.ir.tiling import Schedule
from rillet.target.processors import Target

LIGHT = 12
"""Instructions for an element, up to which a loop is worth unrolling."""
_ONE_ROW_VECTORS, _ONE_ROW_CHAINS = 8, 4
_LOWER_TILES = 4, 2
_FEWEST_SHARED_TILES = 8


class Movement(Enum):
    """How the lanes of one vector come from memory, or go to it."""

    CONTIGUOUS = auto()
    SHUFFLED = auto()
    """Loaded with all that lies between the lanes, and shuffled."""
    BY_LANE = auto()
    GATHERED = auto()
    """By lane, each at an index that is checked."""


class TileLoad(NamedTuple):
    """One `Load` term, over a whole tile."""

    access: int
    rows: float
    """How many of the tile's rows load it anew."""
    movement: Movement | None
    """None for a scalar, which all the lanes share."""


def is_contiguous(access: Access, axis: int) -> bool:
    """A constant always is, since it is packed to suit."""
    return access.role in ("constant", "position") or access.panel > 0 or access.strides[axis] in (0, 1)


def movement_of(access: Access, axis: int) -> Movement:
    """For a load. A store is contiguous or by lane."""
    if is_contiguous(access, axis):
        return Movement.CONTIGUOUS
    return Movement.SHUFFLED if access.strides[axis] in (-1, 2, 3, 4) else Movement.BY_LANE


def tile_loads(kernel: Kernel, schedule: Schedule, terms: Sequence[int]) -> Iterator[TileLoad]:
    """For one step of the innermost loop. Overlapping windows share their loads from row to row."""
    for i in terms:
        term, varies = kernel.terms[i], kernel.varies[i]
        if not isinstance(term, Load):
            continue
        access, axis = kernel.accesses[term.access], schedule.vector_axis
        rows: float = schedule.rows if schedule.row_axis in varies else 1
        if kernel.is_inner(i) and schedule.row_axis is not None and schedule.partials == 1 and not schedule.lines:
            step = slides(access, schedule.row_axis, kernel.reduced_axes[-1])
            rows = min(rows, ((rows - 1) * step + schedule.unroll) / schedule.unroll) if step else rows
        gathers = term.subscript is not None and axis in kernel.varies[term.subscript.index]
        movement = Movement.GATHERED if gathers else movement_of(access, axis)
        yield TileLoad(term.access, rows, movement if axis in varies else None)


def slides(access: Access, row_axis: int, tap_axis: int) -> int:
    """By how many taps the window moves from one row to the next; 0 if rows do not share what they read."""
    row, tap = access.strides[row_axis], access.strides[tap_axis]
    return next((step for step in (1, 2) if access.role != "constant" and row == tap * step != 0), 0)


def is_transposed(kernel: Kernel, store: Store, schedule: Schedule) -> bool:
    """Whether it runs along the rows instead of the lanes, so that a tile is transposed in registers to be stored."""
    access, axis = kernel.accesses[store.access], schedule.vector_axis
    if schedule.row_axis is None or schedule.rows < 2 or axis >= kernel.parallel or store.subscript:
        return False
    return access.strides[schedule.row_axis] == 1 and not is_contiguous(access, axis)


def can_mask(kernel: Kernel, axis: int) -> bool:
    """Whether the remainder of a symbolic axis is one masked vector. If not, it is done an element at a time."""
    gathers = any(axis in kernel.varies[subscript.index] for subscript in kernel.subscripts)
    return not kernel.subscripts or (not gathers and all(is_contiguous(access, axis) for access in kernel.accesses))


def for_pass(schedule: Schedule, kernel: Kernel, terms: list[int]) -> Schedule:
    """A pass with much to compute hides its latency by itself, so unrolling would only add code."""
    return schedule if kernel.cost_of(terms, inner=True) <= LIGHT else replace(schedule, unroll=1, partials=1)


def unpacking(kernel: Kernel, rows: int, vectors: int) -> float:
    """For each step of a `BlockSum`, the multiply-adds that take as long as unpacking its weights and scaling its sums.

    Shifts and masks can also run on the ports that do not multiply, so each counts as half of one.
    """
    assert kernel.block_sum
    return vectors * ((0.75 if kernel.block_sum.dot else 1.5) + 2 * rows / math.prod(kernel.size_hints[-2:]))


def fewest_rows(schedule: Schedule) -> int:
    """With fewer than these, a kernel runs by `for_one_row`."""
    return 2 if schedule.repeats_last_row else schedule.rows


def lower_tiles(kernel: Kernel, schedule: Schedule) -> dict[int, int]:
    """The numbers of rows for which a lower tile wastes less, each with that tile's height.

    Only a recurrent layer with many weights is worth the further code: its batch is small, and it runs at every step.
    """
    if kernel.backwards == 0 or not schedule.repeats_last_row:
        return {}
    heights = [schedule.rows, *(height for height in _LOWER_TILES if height < schedule.rows)]
    best = {n: min(heights, key=lambda height: -(-n // height) * (height + 1)) for n in range(2, 2 * schedule.rows)}
    return {rows: height for rows, height in best.items() if height < schedule.rows}


def for_one_row(schedule: Schedule, kernel: Kernel) -> Schedule:
    """A wider tile keeps as many accumulators busy. So do partial sums, where the vector axis is too short for that."""
    row = replace(schedule, rows=1, lines=())
    if kernel.block_sum:  # one panel at a time, so that the weights are read from first to last
        return row
    length = kernel.sizes[schedule.vector_axis]
    if schedule.vector_axis >= kernel.parallel or not isinstance(length, int) or schedule.partials > 1:
        return row if schedule.streamed is None else replace(row, unroll=schedule.partials)
    vectors = schedule.vectors * max(1, _ONE_ROW_VECTORS // schedule.vectors)
    partials = max(1, min(_ONE_ROW_CHAINS * schedule.lanes // length, _ONE_ROW_CHAINS, kernel.size_hints[-1]))
    return (
        replace(row, vectors=vectors, unroll=partials, partials=partials)
        if kernel.passes
        else replace(row, vectors=vectors)
    )


def rounds_per_point(call: Call, target: Target, threads: int) -> float:
    """For each point of a call's loop space, how many parts it pays to give each thread. Under one in all, none."""
    # A core that reads only its share of the weights can keep that share cached.
    weights, costs = sum(view.buffer.bytes for view in call.views if isinstance(view.buffer, Weights)), target.costs
    cycles = max(call.schedule.cycles, weights / costs.uncached_bytes_per_cycle if call.kernel.factors else 0)
    return cycles / math.prod(call.kernel.size_hints) / costs.cycles_per_part / threads


def shares_vectors(kernel: Kernel, schedule: Schedule) -> bool:
    """Whether threads share out the vector axis, since the other parallel axes are likely to have too few tiles."""
    others = math.prod(kernel.size_hints[axis] for axis in kernel.parallel_axes if axis != schedule.vector_axis)
    return schedule.vector_axis < kernel.parallel and others // schedule.rows < _FEWEST_SHARED_TILES
