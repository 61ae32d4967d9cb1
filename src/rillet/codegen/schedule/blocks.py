"""The schedule of a product with 4-bit weights. Its lanes are filters, so one layout serves any number of rows."""

from __future__ import annotations

import math
from dataclasses import replace

from rillet.codegen.ir.kernel import Kernel
from rillet.codegen.ir.tiling import Schedule
from rillet.codegen.schedule.workload import is_transposed
from rillet.graph import F32
from rillet.target.dots import DotInstruction
from rillet.target.processors import Target

_MOST_ROWS = 6
_STEPS_PER_TRIP = 8  # so many products of a byte and 4 bits, in pairs, still fit int16


def block_schedule(kernel: Kernel, target: Target) -> Schedule:
    assert kernel.factors and kernel.block_sum
    weights, hints = kernel.factors[1], kernel.size_hints
    (axis,) = (axis for axis in kernel.parallel_axes if kernel.accesses[weights].strides[axis] != 0)
    lanes = min(target.lanes(F32), 1 << (hints[axis] - 1).bit_length())
    vectors, rows = _largest_tile(kernel.block_sum.dot, target)
    vectors = min(vectors, -(-hints[axis] // lanes))
    unroll = min(hints[-2], _STEPS_PER_TRIP // hints[-1])
    cycles = math.prod(hints) / lanes / target.costs.operations_per_cycle
    others = [other for other in reversed(kernel.parallel_axes) if other != axis]
    if not others:
        return Schedule(axis, lanes, vectors, unroll=unroll, cycles=cycles)
    row_axis = max(others, key=hints.__getitem__)
    if isinstance(size := kernel.sizes[row_axis], int):  # the last tile steps back to fit, so even ones waste least
        rows = -(-size // -(-size // rows))
    tile = Schedule(axis, lanes, vectors, row_axis, rows, unroll, streamed=weights, cycles=cycles)
    # Unpacking to floats costs more than a row's products, so a few rows had better share a whole tile.
    may_repeat = not isinstance(size, int) and not any(is_transposed(kernel, store, tile) for store in kernel.stores)
    return replace(tile, repeats_last_row=may_repeat and not kernel.block_sum.dot)


def _largest_tile(dot: DotInstruction | None, target: Target) -> tuple[int, int]:
    """Vectors and rows. Each cell has a sum and a total, and with 16 registers the totals lie on the stack."""
    if dot and dot.gives == "int16 pairs":  # LLVM keeps a trip's unpacked weights, and goes from row to row
        return 1, _MOST_ROWS
    return 2, min(_MOST_ROWS - bool(dot), target.registers // 4)
