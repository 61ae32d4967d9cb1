"""A plan for CPU cores, which is what rillet's own threads do: one kernel after another, and only large ones shared."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rillet.codegen.ir.kernel import Rank
from rillet.codegen.ir.steps import Repeat
from rillet.codegen.schedule import workload
from rillet.estimate.boxes import Box, grid
from rillet.estimate.cpu.core import core_ticks
from rillet.estimate.hardware import Element, Hardware
from rillet.estimate.planner.dataflow import connect
from rillet.estimate.planner.drafts import Draft, Home
from rillet.estimate.work import Lowered, Work
from rillet.graph import dims
from rillet.target.processors import Target


def threads_of(hardware: Hardware) -> list[Element]:
    """The cores that map all of the first one's memories."""
    first = hardware.processing_elements[0]
    memories = {*hardware.memories_of(first)}
    return [e for e in hardware.processing_elements if e.config.core and memories <= {*hardware.memories_of(e)}]


def on_cores(
    lowered: Lowered, hardware: Hardware, target: Target, pins: Mapping[Work, Sequence[Element]], *, is_warm: bool
) -> Draft:
    cores, works = threads_of(hardware), lowered.works
    draft, home = Draft(is_warm=is_warm, slots=lowered.slots), Home(tuple(hardware.memories_of(cores[0])))
    ticks = {core.name: core_ticks(works, core) for core in cores}
    banded = Counter[Repeat | None]()
    for work in works:
        banded[work.band] += round(_cycles(work)) if work.band else 0
    before: list[str] = []
    for job, earlier in zip(connect(works, keeps_writes_apart=False), [None, *works], strict=False):
        work, threads, names = job.work, pins.get(job.work, cores), []
        if work.band:
            count = min(len(threads), banded[work.band] // target.costs.cycles_per_part)
        else:
            count = len(threads) if work.call and _rounds(work, target, len(threads)) >= 1 else 1
        forks = count > 1 and not (work.band and earlier and earlier.band is work.band)
        pieces = _shares(work, max(1, count))
        for piece, core in zip(pieces, threads, strict=False):
            views = [(value, box, home) for value, box in zip(job.values, job.boxes(piece), strict=True)]
            more: dict[str, Any] = {}
            if work.call and core.config.core:
                share = piece.size / math.prod(work.sizes) if len(pieces) > 1 else 1
                more["core_ticks"] = round(ticks[core.name][work] * share + core.config.core.fork_ticks * forks, 2)
                if len(pieces) == 1 and dims.substitute(work.call.kernel.backwards, work.parameters):
                    more["backwards"] = True
            reads, writes = views[: len(work.reads)], views[len(work.reads) :]
            names.append(draft.compute(work, core, work.machine_ops(piece.shape), reads, writes, **more))
            for name in before:
                draft.order(name, names[-1])
        before = names
    return draft


def _points(work: Work) -> int:
    return math.prod(work.sizes)


def _cycles(work: Work) -> float:
    """As the generated code reckons them, to decide whether a loop over bands is worth sharing."""
    assert work.call
    return _points(work) * work.call.schedule.cycles / math.prod(work.call.kernel.size_hints)


def _rounds(work: Work, target: Target, threads: int) -> float:
    assert work.call
    return _points(work) * workload.rounds_per_point(work.call, target, threads)


def _shares(work: Work, threads: int) -> list[Box]:
    """Threads share the bands, or else a kernel's outer loops. With few tiles in those, they share its vectors."""
    if threads == 1 or not work.call or not all(work.sizes):
        return [Box.whole(work.sizes)]
    kernel, schedule, steps = work.call.kernel, work.call.schedule, [1] * len(work.sizes)
    loops = [loop for loop, axis in enumerate(work.axes) if axis is None]
    if kernel.rank and not loops:
        threads, loops = min(threads, Rank.MOST_ROOMS), [*kernel.parallel_axes]
    elif not loops and workload.shares_vectors(kernel, schedule):
        loops, steps[schedule.vector_axis] = [schedule.vector_axis], schedule.width
    elif not loops:
        loops = [axis for axis in kernel.parallel_axes if axis != schedule.vector_axis]
    tiles = {loop: -(-work.sizes[loop] // steps[loop]) for loop in loops}
    best = min(loops, key=lambda loop: round(-(-tiles[loop] // threads) / tiles[loop], 1), default=None)
    return grid(work.sizes, [min(threads, tiles[loop]) if loop == best else 1 for loop in range(len(work.sizes))])
