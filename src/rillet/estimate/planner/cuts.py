"""The ways to cut one kernel, and the cheapest of them for each number of elements, size of SRAM and of memories."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from rillet.codegen.ir.buffers import Weights
from rillet.estimate.boxes import Box, Sizes, largest_piece, outermost_counts, refinements
from rillet.estimate.hardware import DataType, Element, data_type
from rillet.estimate.planner.chips import Chip
from rillet.estimate.planner.dataflow import Job
from rillet.estimate.simulator.tasks import MOST_TASKS, cannot_fit
from rillet.graph import Array, Error

_PLAINNESS = 0.05  # twice the rounds must gain 3.5%, since each makes the schedule longer to read and to simulate
_THRIFT = 0.01  # and twice the elements 0.7%


class Choice(NamedTuple):
    counts: Sizes
    """Of pieces, for each loop."""
    elements: int
    weight: int
    """The most bytes that one task has in SRAM."""


def speeds(job: Job, elements: list[Element]) -> dict[str, float]:
    """The ticks that each element would take over all of it, fastest first. Those that lack a rate are left out."""
    dtype: DataType = next((data_type(value.dtype) for value in job.values), "fp32")
    ops, ticks = job.work.machine_ops(job.work.sizes), dict[str, float]()
    for element in elements:
        with suppress(Error):
            ticks[element.name] = element.compute_ticks(ops, dtype)
    if not ticks:
        elements[0].compute_ticks(ops, dtype)  # says which rate is missing
    return dict(sorted(ticks.items(), key=lambda item: item[1]))


def varies_along_sums(job: Job, operand: int) -> bool:
    """Whether the partial results of a reduction need this operand. The step that combines them takes the others."""
    strided = job.operands[operand]
    return operand < len(job.work.reads) and (strided.shape is not None or any(strided.strides[job.work.parallel :]))


class Cuts:
    """Neither the cuts that a budget admits nor their prices depend on what else the chip has."""

    def __init__(self, job: Job, chip: Chip, ticks: dict[str, float], kept_bytes: float) -> None:
        """`kept_bytes` is what SRAM must hold for the weights to stay there from one run to the next."""
        self._job, self._chip, self.ticks, self._kept_bytes = job, chip, ticks, kept_bytes
        self._bytes = cache(self._bytes_of)
        by_name = {element.name: element for element in chip.elements}
        able = [by_name[name] for name in ticks]
        work, sums = job.work, list(range(job.work.parallel, len(job.work.sizes)))
        self._sums = sums if work.is_recurrence or (work.reductions and all(map(chip.can_exchange, able))) else []
        self._partial = sum(reduction.dtype.itemsize for reduction in work.reductions)
        fewest = dict.fromkeys(self._refined(work.cuttable), 1)
        fewest |= dict.fromkeys(self._refined(work.cuttable + self._sums), 1) if self._sums else {}
        self._lightest = min(map(self._weight, fewest))
        self.elements = [element for element in able if element.config.sram_bytes >= self._lightest]
        """Fastest first."""
        if not self.elements:
            cause = "for a single result" if work.cuttable else "and its axes do not say how to split it"
            raise cannot_fit(work.origins[0], self._lightest, max(able, key=lambda e: e.config.sram_bytes), cause)
        self._counts = [count for count in chip.counts if count <= len(self.elements)]
        for count in self._counts[1:]:  # a piece for each element
            for axes in work.cuttable, *([axis] for axis in work.cuttable + self._sums):
                fewest.setdefault(tuple(outermost_counts(work.sizes, axes, count)), count)
        self._cuts, self._fewest = list(fewest), np.array(list(fewest.values()))
        self._weights = np.array([*map(self._weight, self._cuts)], float)
        self._tables = cache(self._table)

    def choose(self, count: int, room: int, channels: int) -> tuple[Choice, float]:
        """The cheapest within a budget, and its price. The first two count rungs of the chip's ladders."""
        return self._tables(channels)[room][min(count, len(self._counts) - 1)]

    def _refined(self, axes: list[int]) -> Iterable[Sizes]:
        cuts = (counts for counts, _ in refinements(self._job.work.sizes, axes, lambda piece: sum(self._bytes(piece))))
        return itertools.takewhile(lambda counts: math.prod(counts) <= MOST_TASKS, cuts)

    def _bytes_of(self, piece: Sizes) -> list[int]:
        """For each operand. Where an operator has halos or reads all that went before, the place matters."""
        job, sizes = self._job, self._job.work.sizes
        shares = (0, 1, 2) if job.work.operation else (0,)
        places = [
            tuple((size - count) * share // 2 for size, count in zip(sizes, piece, strict=True)) for share in shares
        ]
        found = zip(job.values, *(job.boxes(Box(place, piece)) for place in places), strict=True)
        return [max(box.size for box in boxes) * value.width for value, *boxes in found]

    def _weight(self, counts: Sizes) -> int:
        job, parallel = self._job, self._job.work.parallel
        piece = largest_piece(job.work.sizes, counts)
        sizes, terms = self._bytes(piece), math.prod(counts[parallel:])
        if terms == 1 or job.work.is_recurrence:
            return sum(dict(zip(zip(job.values, job.operands, strict=True), sizes, strict=True)).values())
        summed = sum(size for i, size in enumerate(sizes) if varies_along_sums(job, i))
        row = math.prod(piece[:parallel]) * self._partial
        return max(summed + row, sum(sizes) - summed + terms * row)

    def _traffic(self, counts: Sizes) -> list[tuple[float, float]]:
        """For each operand, the bytes of a piece and how many pieces in a row have other views of it."""
        job, found = self._job, []
        for operand, size in zip(job.operands, self._bytes(largest_piece(job.work.sizes, counts)), strict=True):
            moves = [i for i, n in enumerate(counts) if n > 1 and (operand.shape is not None or operand.strides[i])]
            found.append((float(size), float(math.prod(counts[: moves[-1] + 1]) if moves else 1)))
        return found

    def _table(self, channels: int) -> list[list[tuple[Choice, float]]]:
        """By room and by count. Fewer elements than the count may be the cheapest."""
        prices = self._prices(channels)

        def choice(count: int, cut: int, price: float) -> tuple[Choice, float]:
            return Choice(self._cuts[cut], count, int(self._weights[cut])), price

        rows = zip(prices.argmin(-1).tolist(), prices.min(-1).tolist(), strict=True)
        cheaper = partial(min, key=itemgetter(1))
        return [list(itertools.accumulate(map(choice, self._counts, *row), cheaper)) for row in rows]

    def _prices(self, channels: int) -> Array:
        """A roofline's ticks, by room, by number of elements and by cut."""
        job, chip, work, weights = self._job, self._chip, self._job.work, self._weights
        groups, first = [self.elements[:count] for count in self._counts], self.elements[0]

        def by_count(values: Iterable[float]) -> Array:
            return np.array(list(values), float)[:, None]

        count, sram = by_count(self._counts), by_count(min(e.config.sram_bytes for e in found) for found in groups)
        room = np.minimum(np.maximum(np.array(chip.rooms), self._lightest)[:, None, None], sram)
        pieces = np.array([math.prod(counts) for counts in self._cuts], float)
        terms = np.array([math.prod(counts[work.parallel :]) for counts in self._cuts], float)
        share = np.array([math.prod(largest_piece(work.sizes, c)) for c in self._cuts]) / max(1, math.prod(work.sizes))
        rounds, used = np.ceil(pieces / count), np.minimum(pieces, count)
        together = by_count(1 / sum(1 / max(self.ticks[e.name], 1e-9) for e in found) for found in groups)
        busy = together * count * rounds * share + rounds * first.config.kernel_overhead_ticks

        moved = far = np.zeros_like(rounds)
        traffic = np.array([*map(self._traffic, self._cuts)]).reshape(len(self._cuts), len(job.values), 2)
        for value, (size, changes) in zip(job.values, traffic.transpose(1, 2, 0), strict=True):
            total = size * np.maximum(changes, used)
            stays_on_chip = value.is_passed_on & (2 * value.bytes <= room * count)
            is_kept = isinstance(value.buffer, Weights) & (self._kept_bytes <= room * count)
            moved, far = moved + total * ~is_kept, far + total * ~(stays_on_chip | is_kept)
        partials = (terms > 1) * terms * math.prod(work.sizes[: work.parallel]) * self._partial
        memory = chip.memories[first.name][0]
        intake = chip.network.intake(first, memory)
        latency = by_count(max(chip.network.latency(e, chip.memories[e.name][0]) for e in found) for found in groups)
        supply = by_count(chip.supply(found, channels) for found in groups)
        moving = np.maximum(moved / used / intake, far / supply)

        exchange = np.maximum(latency - memory.delay_ticks, 0)  # with another element
        waiting = np.where(far > 0, latency, exchange * (moved > 0))
        serial = busy + moving + rounds * waiting
        overlapped = np.maximum(np.maximum(busy, moving) + np.minimum(busy, moving) / rounds + waiting, serial / 2)
        # Results that lie on several elements keep their reader waiting too.
        ticks = np.where(2 * weights <= room, overlapped, serial) + exchange * (1 * (count > 1) + (terms > 1))
        ticks = ticks + partials / np.minimum(pieces / terms, count) / intake
        at_once = pieces / terms if work.is_recurrence else pieces
        is_allowed = (weights <= room) & (self._fewest <= count) & (at_once >= count)
        return np.where(is_allowed, ticks * rounds**_PLAINNESS * count**_THRIFT, np.inf)
