"""Prefetches of what a contraction will touch next, in the patterns that a processor follows late or not at all."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rillet.codegen.cpu.cells import Cell, Cells
from rillet.codegen.ir.kernel import Kernel
from rillet.codegen.ir.tiling import Schedule
from rillet.codegen.llvm.builder import Builder, Value

_MANY_PLANES = 32  # more streams than a processor follows, and a sum deep enough to hide the prefetches
_MANY_READ_PLANES = 64  # a read's prefetch comes in every step of the sum, so it must save more
_LONG_PLANE = 512  # elements
_AHEAD = 4096  # bytes, which take about as long to read as one takes to come from memory


def crosses_planes(kernel: Kernel, number: int, schedule: Schedule, axis: int) -> bool:
    """Whether a tile's rows lie side by side in each of many long planes, which `axis` counts."""
    access, row_axis = kernel.accesses[number], schedule.row_axis
    if row_axis is None or access.role == "constant" or access.strides[row_axis] != 1:
        return False
    stride, depth = access.strides[axis], math.prod(kernel.size_hints[kernel.parallel :])
    is_long = not isinstance(stride, int) or abs(stride) >= _LONG_PLANE
    return is_long and min(kernel.size_hints[axis], depth) >= _MANY_PLANES


def prefetch_plane(k: Builder, address: Value) -> None:
    """The line that the tiles after this one will reach."""
    k.prefetch(k.offset(address, k.target.caches.line * 3 // 2))


def prefetch_rows(cells: Cells, schedule: Schedule, first: Cell, steps: int) -> None:
    """For one trip of a contraction's innermost loop, which takes so many steps."""
    kernel, last = cells.kernel, cells.kernel.reduced_axes[-1]
    for number in kernel.factors or ():
        if crosses_planes(kernel, number, schedule, last) and kernel.size_hints[last] >= _MANY_READ_PLANES:
            for step in range(steps):
                prefetch_plane(cells.k, cells.address(number, first.moved(last, step)))
        elif span := _interleaved_span(cells, number, schedule):
            # The sum along one window keeps pace with a sweep over all the next tile's windows.
            at = cells.counters[last]
            cells.counters[last] = at * -(-span // kernel.size_hints[last])
            cells.k.prefetch(cells.k.offset(cells.address(number, first), span, kernel.accesses[number].dtype))
            cells.counters[last] = at


def prefetch_streams(cells: Cells, schedule: Schedule, tile: Sequence[Cell], steps: Sequence[int]) -> None:
    """A product with one row waits for memory, and a processor's own prefetcher keeps too few lines on their way.

    `steps` are the offsets along the innermost loop that one trip takes.
    """
    k, kernel, last = cells.k, cells.kernel, cells.kernel.reduced_axes[-1]
    for number in kernel.factors or ():
        if _is_read_once_in_order(cells, number, schedule):
            access, fetched = kernel.accesses[number], 0
            for cell in (cell.moved(last, step) for step in steps for cell in tile):
                if fetched <= 0:
                    k.prefetch(k.offset(cells.address(number, cell), _AHEAD))
                    fetched = k.target.caches.line
                fetched -= schedule.lanes * access.dtype.itemsize


def _is_read_once_in_order(cells: Cells, number: int, schedule: Schedule) -> bool:
    """And too large to have stayed cached."""
    kernel, target, access = cells.kernel, cells.k.target, cells.kernel.accesses[number]
    sizes = (hint for hint, stride in zip(kernel.size_hints, access.strides, strict=True) if stride != 0)
    is_reread = schedule.rows > 1 and schedule.row_axis is not None and access.strides[schedule.row_axis] == 0
    if is_reread or schedule.lanes == 1 or math.prod(sizes) * access.dtype.itemsize <= target.caches.budget:
        return False
    if access.role == "constant":
        return schedule.rows == 1 or schedule.vector_axis >= kernel.parallel
    others = (size for size, stride in zip(kernel.size_hints, access.strides, strict=True) if stride == 0)
    line = kernel.sizes[schedule.vector_axis]
    return math.prod(others) == 1 and access.strides[schedule.vector_axis] == 1 and line in access.strides


def _interleaved_span(cells: Cells, number: int, schedule: Schedule) -> int:
    """The elements from one tile to the next, if its rows are windows on a large image with the channels innermost.

    Those are read at several places of one page at once. A tile of one vector has no load to spare.
    """
    kernel, axis, caches = cells.kernel, schedule.row_axis, cells.k.target.caches
    access = kernel.accesses[number]
    if axis is None or schedule.rows == 1 or schedule.vectors == 1 or len(kernel.reduced_axes) == 1:
        return 0
    step, itemsize = access.strides[axis], access.dtype.itemsize
    if access.role == "constant" or access.strides[-1] != 1 or not isinstance(step, int):
        return 0
    rows = math.prod(kernel.size_hints[each] for each in kernel.parallel_axes if access.strides[each] != 0)
    return step * schedule.rows if step * itemsize >= caches.line and rows * step * itemsize > caches.budget else 0
