"""The pieces of each kernel dealt out to elements that work from SRAM."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from rillet.codegen.ir.buffers import Argument, Persistent, Temporary
from rillet.estimate.boxes import Box, grid
from rillet.estimate.hardware import Element, MachineOps
from rillet.estimate.planner.chips import Chip
from rillet.estimate.planner.cuts import Choice, Cuts, varies_along_sums
from rillet.estimate.planner.dataflow import Job, Value
from rillet.estimate.planner.drafts import Draft, View
from rillet.estimate.simulator.tasks import require_few


def place(jobs: Sequence[Job], cuts: Sequence[Cuts], choices: Sequence[Choice], pool: int) -> list[tuple[int, ...]]:
    """For each piece of each kernel, its place among the `elements` of the kernel's `Cuts`.

    Neighbouring pieces go to one element, which gets as many as its speed earns. A kernel for a single element goes
    to the one that wrote the most of its inputs, or else to the least busy, among the first `pool`.
    """
    held, busy, found = defaultdict[Value, Counter[str]](Counter), defaultdict[str, float](float), []
    for job, cut, choice in zip(jobs, cuts, choices, strict=True):
        names, reads = [element.name for element in cut.elements], len(job.work.reads)
        ticks, pieces = [max(cut.ticks[name], 1) for name in names], math.prod(choice.counts)
        require_few(pieces, job.work.origins[0])
        if choice.elements == 1:
            near = sum((held[value] for value in job.values[:reads]), Counter[str]())
            equals = [i for i, e in enumerate(cut.elements[:pool]) if e.config.sram_bytes >= choice.weight]
            shares = Counter({min(equals, key=lambda i: (ticks[i], -near[names[i]], busy[names[i]])): pieces})
        else:
            shares, queue = Counter[int](), [(ticks[i], i) for i in range(choice.elements)]
            for _ in range(pieces):
                end, i = queue[0]
                heapq.heapreplace(queue, (end + ticks[i], i))
                shares[i] += 1
        for i, share in shares.items():
            busy[names[i]] += ticks[i] * job.work.repeat * share / pieces
            for value in job.values[reads:]:
                held[value][names[i]] += value.bytes * share // pieces
        found.append(tuple(sorted(shares.elements())))
    return found


class Writer:
    def __init__(self, chip: Chip, channels: int, *, is_warm: bool) -> None:
        self._chip, self._channels, self.draft = chip, channels, Draft(is_warm=is_warm)
        self._copies: dict[Value, Value] = {}

    def add(self, job: Job, counts: Sequence[int], elements: Sequence[Element]) -> None:
        """`elements` has one for each piece."""
        work, terms = job.work, math.prod(counts[job.work.parallel :])
        pieces = list(zip(grid(work.sizes, counts), elements, strict=True))
        if terms == 1:
            for _, (piece, element) in _in_turns(pieces):
                self._add_piece(job, piece, element)
        elif work.is_recurrence:
            for first in range(0, len(pieces), terms):
                for pair in itertools.pairwise(self._add_piece(job, *each) for each in pieces[first : first + terms]):
                    self.draft.order(*pair)
        else:
            self._add_in_terms(job, pieces, terms)

    def _add_piece(self, job: Job, piece: Box, element: Element) -> str:
        return self._finish(job, element, job.work.machine_ops(piece.shape), *self._views(job, piece, element))

    def _add_in_terms(self, job: Job, pieces: list[tuple[Box, Element]], terms: int) -> None:
        """A cut reduction: each piece writes a row of partial results, and a last task combines the rows."""
        work, home = job.work, self._chip.common_home(self._channels)
        results = [math.prod(piece.shape[: work.parallel]) * len(work.reductions) for piece, _ in pieces[::terms]]
        starts = [0, *itertools.accumulate(results)]
        partials = Value(Temporary(0), shape=(terms, starts[-1]))
        partials.dtype = min((reduction.dtype for reduction in work.reductions), key=lambda dtype: dtype.itemsize)
        done = [Counter[str]() for _ in results]
        for number, (piece, element) in _in_turns(pieces):
            (group, term), ops = divmod(number, terms), work.machine_ops(piece.shape, is_partial=True)
            reads = [view for i, view in enumerate(self._views(job, piece, element)[0]) if varies_along_sums(job, i)]
            row = Box((term, starts[group]), (1, results[group]))
            self.draft.compute(work, element, ops, reads, [(partials, row, home)])
            done[group].update(ops.model_dump())
        for group, (piece, element) in enumerate(pieces[::terms]):
            whole = Box.of(piece.spans[: work.parallel] + Box.whole(work.sizes).spans[work.parallel :])
            reads, writes = self._views(job, whole, element)
            reads = [view for i, view in enumerate(reads) if not varies_along_sums(job, i)]
            rest = MachineOps(**Counter(work.machine_ops(whole.shape).model_dump()) - done[group])
            rows = partials, Box((0, starts[group]), (terms, results[group])), home
            self._finish(job, element, rest, [rows, *reads], writes)

    def _views(self, job: Job, piece: Box, element: Element) -> tuple[list[View], list[View]]:
        pairs, reads = zip(job.values, job.boxes(piece), strict=True), len(job.work.reads)
        views = [(value, box, self._chip.home(value, element, self._channels)) for value, box in pairs]
        return views[:reads], views[reads:]

    def _finish(self, job: Job, element: Element, ops: MachineOps, reads: list[View], writes: list[View]) -> str:
        name = self.draft.compute(job.work, element, ops, reads, writes)
        for value, box, _ in writes:
            if value.reads and isinstance(value.buffer, Argument | Persistent):  # it outlives the run, unlike SRAM
                copy = self._copies.setdefault(value, Value(value.buffer, writes=value.writes, shape=value.shape))
                copy.dtype = value.dtype
                self.draft.store(job.work, element, (copy, box, self._chip.home(copy, element, self._channels)), name)
        return name


def _in_turns(pieces: list[tuple[Box, Element]]) -> list[tuple[int, tuple[Box, Element]]]:
    """Numbered, with every element's first piece before any one's second, since transfers queue in this order."""
    turns = defaultdict[str, "itertools.count[int]"](itertools.count)
    return sorted(enumerate(pieces), key=lambda item: next(turns[item[1][1].name]))
