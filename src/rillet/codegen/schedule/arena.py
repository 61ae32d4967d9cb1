"""The memory plan: temporaries whose lives do not overlap share a slot of the arena."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rillet.codegen.ir.buffers import Buffer, Either, Growing, Temporary, View
from rillet.codegen.ir.steps import Bind, LoweredProgram, Repeat, Reserve, Step, While, steps_in, views_of, walk
from rillet.graph import dims
from rillet.support.memory import ALIGNMENT
from rillet.target.abi import SLACK


@dataclass(eq=False)
class Slot:
    """As big as its biggest buffer, which may be known only while running."""

    hinted_bytes: int = 0
    buffers: list[Temporary] = field(default_factory=list)


def plan_arena(program: LoweredProgram) -> dict[Bind | None, list[Slot]]:
    """The slots to lay out on entry (None) and after each step that binds symbols."""
    steps, kept, hint = program.steps, [*program.late.values(), *program.journal], program.hint
    binds = [step for step in walk(steps) if isinstance(step, Bind)]
    segments = _segments(steps, kept)
    slots: dict[Bind | None, list[Slot]] = defaultdict(list)
    # Fixed sizes keep to themselves, so that their offsets are constants.
    free: dict[tuple[int, bool], list[Slot]] = defaultdict(list)
    busy: list[tuple[int, int, tuple[int, bool], Slot]] = []
    for serial, (buffer, (first, last)) in enumerate(_lifetimes(steps, kept)):
        while busy and busy[0][0] < first:
            _, _, pool, slot = heapq.heappop(busy)
            bisect.insort_left(free[pool], slot, key=lambda slot: slot.hinted_bytes)
        segment = segments[buffer]
        pool, size = (segment, isinstance(buffer.bytes, int)), hint(buffer.bytes)
        if free[pool]:
            snug = bisect.bisect_left(free[pool], size, key=lambda slot: slot.hinted_bytes)
            slot = free[pool].pop(min(snug, len(free[pool]) - 1))
        else:
            slot = Slot()
            slots[binds[segment] if segment >= 0 else None].append(slot)
        slot.hinted_bytes = max(slot.hinted_bytes, size)
        slot.buffers.append(buffer)
        heapq.heappush(busy, (last, serial, pool, slot))
    slots[None].sort(key=lambda slot: not isinstance(slot.buffers[0].bytes, int))
    return slots


def growing_slots(program: LoweredProgram) -> list[Slot]:
    """What the arena must hold beyond its plan. Storage doubles as it moves, and keeps all the places that it left."""
    slots: dict[Growing, Slot] = defaultdict(Slot)
    for step in walk(program.steps):
        if isinstance(step, Reserve):
            slots[step.storage].buffers.append(Temporary(4 * (step.bytes + SLACK + ALIGNMENT)))
    return list(slots.values())


def _temporaries(buffers: Iterable[Buffer]) -> list[Temporary]:
    found: list[Temporary] = []
    for buffer in buffers:
        if isinstance(buffer, Temporary):
            found.append(buffer)
        elif isinstance(buffer, Either):
            found += _temporaries([buffer.then, buffer.otherwise])
    return found


def _segments(steps: Sequence[Step], kept: Sequence[View]) -> dict[Temporary, int]:
    """The last `Bind` that each temporary's size waits for. Two copies of a body bind the same symbols in turn."""
    segments: dict[Temporary, int] = {}
    bound_at: dict[str, int] = {}
    binds = itertools.count()

    def touch(views: Sequence[View]) -> None:
        for buffer in _temporaries(view.buffer for view in views):
            segments.setdefault(buffer, max((bound_at.get(s, -1) for s in dims.symbols_of(buffer.bytes)), default=-1))

    for step in walk(steps):
        touch(views_of(step))
        if isinstance(step, Bind):
            bound_at.update(dict.fromkeys(step.symbols, next(binds)))
    touch(kept)
    return segments


def _lifetimes(steps: Sequence[Step], kept: Sequence[View]) -> list[tuple[Temporary, tuple[int, int]]]:
    """The first and last moment of each temporary, earliest first. Those in `kept` outlive the run."""
    spans: dict[Temporary, tuple[int, int]] = {}
    loops: list[tuple[int, int, set[Temporary]]] = []
    clock = 0

    def touch(views: Sequence[View]) -> set[Temporary]:
        nonlocal clock
        clock += 1
        buffers = _temporaries(view.buffer for view in views)
        for buffer in buffers:
            spans[buffer] = spans.get(buffer, (clock,))[0], clock
        return set(buffers)

    def visit(block: Sequence[Step]) -> set[Temporary]:
        touched = set()
        for step in block:
            touched |= touch(views_of(step))
            start, inside = clock + 1, visit(steps_in(step))
            touched |= inside
            if isinstance(step, Repeat | While):
                loops.append((start, clock, inside | touch(views_of(step))))
            if isinstance(step, Repeat) and step.private:  # threads are at different kernels at one moment
                for buffer in inside.difference(step.private):
                    spans[buffer] = min(spans[buffer][0], start), clock
        return touched

    visit(steps)
    touch(kept)
    for start, end, inside in loops:  # what crosses a loop's edge must survive all of its trips
        for buffer in inside:
            first, last = spans[buffer]
            if first < start or last > end:
                spans[buffer] = min(first, start), max(last, end)
    return sorted(spans.items(), key=lambda item: item[1][0])
