"""Weights, laid out in the order in which the kernels read them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rillet.codegen.ir.buffers import View, Weights
from rillet.codegen.ir.kernel import Access
from rillet.codegen.ir.steps import Call, LoweredProgram, views_of, walk
from rillet.graph import Array, Shape
from rillet.ops import known, with_dim
from rillet.support.memory import ALIGNMENT, aligned_empty
from rillet.target.abi import SLACK, SLOT_BYTES

LEAST_SHARED = 8 << 10
"""The bytes of a weight that is worth a place of its own."""
FEWEST_SHARED = 2 << 20
"""The bytes of all such weights, below which a program keeps its own copy."""


class Constants(NamedTuple):
    """Where a program's weights lie."""

    block: Array
    """A slot for the address of each of `shared`, which the loader fills, and then the other weights."""
    offsets: dict[Weights, int]
    """In the block."""
    shared: dict[Weights, int]
    """The weights that lie elsewhere, in order, with the offsets of their slots."""


def pack_weights(program: LoweredProgram) -> LoweredProgram:
    """Calls that read one constant in the same order share its packed form."""
    packed: dict[Hashable, Weights] = {}

    def with_packed_weights(call: Call) -> Call:
        operands = zip(call.kernel.accesses, call.views, strict=True)
        laid = [_pack(a, view, call, packed) if a.role == "constant" else (a, view) for a, view in operands]
        accesses, views = zip(*laid, strict=True)
        return replace(call, kernel=replace(call.kernel, accesses=accesses), views=views)

    return program.with_blocks(lambda steps: [with_packed_weights(s) if isinstance(s, Call) else s for s in steps])


def _pack(access: Access, view: View, call: Call, packed: dict[Hashable, Weights]) -> tuple[Access, View]:
    """The vector axis is cut into panels as wide as a tile, and a panel's whole depth lies together."""
    runs, parallel, schedule = call.merged_axes, call.kernel.parallel, call.schedule
    view = replace(
        view, shape=tuple(size if step != 0 else 1 for size, step in zip(view.shape, view.strides, strict=True))
    )
    sizes = [math.prod(known([view.shape[axis] for axis in run])) for run in runs]
    vector, reduced = schedule.vector_axis, list(range(parallel, len(runs)))
    outer = [axis for axis in range(parallel) if axis != vector]
    depth = math.prod(sizes[axis] for axis in reduced)
    across = [vector] if vector < parallel else []
    length = sizes[vector] if across else 1
    panel = schedule.width if depth > 1 and length > schedule.width else length
    panels = -(-length // panel)

    # Where the lanes run along the sum, each run starts on a whole vector, so that no load straddles two lines.
    run = sizes[vector]
    gap = -run % schedule.lanes if not across and run > schedule.lanes else 0

    strides: Shape = (0,) * len(runs)
    step = panel
    for axis in reversed(outer + across + reduced):
        if axis in across:
            strides, step = with_dim(strides, axis, depth if panels > 1 else 1), step * panels
        else:
            strides, step = with_dim(strides, axis, step), step * (sizes[axis] + gap * (axis == vector))
    strides = tuple(stride if size > 1 else 0 for stride, size in zip(strides, sizes, strict=True))
    source_axes = tuple(axis for i in outer + reduced + across for axis in runs[i])

    def content() -> Array:
        elements = view.elements()
        unit = [axis for axis in range(elements.ndim) if axis not in source_axes]
        table = elements.transpose([*unit, *source_axes]).reshape(-1, depth, length)
        if gap:
            return np.concatenate([lines := table.reshape(-1, run), np.zeros((len(lines), gap), table.dtype)], 1)
        if panels * panel > length:
            table = np.concatenate([table, np.zeros((len(table), depth, panels * panel - length), table.dtype)], 2)
        return table.reshape(-1, depth, panels, panel).transpose(0, 2, 1, 3)

    key = view, source_axes, depth, length, panel, gap and (run, gap)
    assert isinstance(view.buffer, Weights)
    buffer = packed.setdefault(key, Weights(step * view.dtype.itemsize, content, is_setting=view.buffer.is_setting))
    return replace(access, strides=strides, panel=panel if panels > 1 else 0), View(buffer, view.dtype, (), ())


def weights_in(program: LoweredProgram) -> list[Weights]:
    """In the order in which they are read."""
    views = *(view for step in walk(program.steps) for view in views_of(step)), *program.late.values()
    return list(dict.fromkeys(view.buffer for view in views if isinstance(view.buffer, Weights)))


def gather_weights(programs: Sequence[LoweredProgram], *, shares: bool) -> Constants:
    buffers = dict.fromkeys(buffer for program in programs for buffer in weights_in(program) if not buffer.is_setting)
    large = [buffer for buffer in buffers if shares and buffer.bytes >= LEAST_SHARED]
    is_heavy = sum(buffer.bytes for buffer in large) >= FEWEST_SHARED
    shared = {buffer: i * SLOT_BYTES for i, buffer in enumerate(large) if is_heavy}
    offsets: dict[Weights, int] = {}
    size = len(shared) * SLOT_BYTES
    for buffer in buffers:
        if buffer not in shared:
            offsets[buffer] = _start(buffer, size)
            size = offsets[buffer] + buffer.bytes
    block = aligned_empty(size + SLACK)
    end = 0
    for buffer, offset in offsets.items():
        content = buffer.content()
        block[end:offset], end = 0, offset + buffer.bytes
        block[offset:end].view(content.dtype).reshape(content.shape)[...] = content
    block[end:] = 0
    return Constants(block, offsets, shared)


def merge_weights(programs: Sequence[Constants]) -> list[Constants]:
    """One block for all, which holds equal weights once. The first program's stay in their order."""
    places: dict[bytes, tuple[int, Array]] = {}
    moved: list[dict[Weights, int]] = [{} for _ in programs]
    size = 0
    for constants, offsets in zip(programs, moved, strict=True):
        for buffer, offset in constants.offsets.items():
            content = constants.block[offset : offset + buffer.bytes]
            if (digest := hashlib.sha256(content.data).digest()) not in places:
                places[digest] = _start(buffer, size), content
                size = places[digest][0] + buffer.bytes
            offsets[buffer] = places[digest][0]
    block = aligned_empty(size + SLACK)
    block[:] = 0
    for start, content in places.values():
        block[start : start + content.size] = content
    return [Constants(block, offsets, {}) for offsets in moved]


def _start(buffer: Weights, free: int) -> int:
    return free + -free % min(ALIGNMENT, 1 << max(buffer.bytes - 1, 0).bit_length())
