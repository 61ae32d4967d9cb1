"""The compiler's buffers as values that are written once: a shape for each, and a box for each strided view."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from rillet.codegen.ir.buffers import Buffer
from rillet.estimate.boxes import Box, Sizes
from rillet.estimate.work import Strided, Work, dense_strides
from rillet.graph import DType


class _Use(NamedTuple):
    job: Job
    operand: int

    @property
    def strided(self) -> Strided:
        return self.job.operands[self.operand]

    @property
    def sizes(self) -> Sizes:
        return self.job.work.sizes if self.strided.shape is None else self.strided.shape


@dataclass(eq=False)
class Value:
    """What a buffer holds for a while. Writing to a buffer that has been read starts a new one."""

    buffer: Buffer
    after: list[Value] = field(default_factory=list)
    """Those that hold the rest of it, and so must be complete before it is read."""
    reads: list[_Use] = field(default_factory=list)
    writes: list[_Use] = field(default_factory=list)
    shape: Sizes = ()

    @cached_property
    def dtype(self) -> DType:
        return min((use.strided.dtype for use in self.reads + self.writes), key=lambda dtype: dtype.itemsize)

    @property
    def width(self) -> int:
        return min(self.dtype.itemsize, 8)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.width

    @property
    def is_given(self) -> bool:
        """Whether it is in memory when the run starts."""
        return not self.writes and not self.after

    @property
    def is_passed_on(self) -> bool:
        return bool(self.reads) and not self.is_given

    @cached_property
    def steps(self) -> Sizes:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def runs(self, operand: Strided, box: Box) -> tuple[int, list[tuple[int, int]]]:
        """Its lowest position, and the stride and count of each axis that it moves along."""
        scale = operand.dtype.itemsize // self.width
        first, runs = operand.offset * scale, [(1, scale)]
        for stride, start, count in zip(operand.strides, *box, strict=True):
            first += scale * stride * (start if stride > 0 else start + count - 1)
            runs.append((abs(stride) * scale, count))
        return first, [(stride, count) for stride, count in runs if stride and count > 1]

    def box(self, operand: Strided, loops: Box) -> Box:
        """What these trips of the loops touch.

        Its shape follows from their counts alone, so that if one piece fits, all do. A read that wraps around the end
        of a row is moved back to stay within the row.
        """
        if not loops.size or not math.prod(self.shape):
            return Box.whole([0] * len(self.shape))
        (first, runs), offsets, counts = self.runs(operand, loops), [], []
        for size, step in zip(self.shape, self.steps, strict=True):
            period = size * step
            reach = sum([stride * (count - 1) for stride, count in runs if stride % period])
            counts.append(min(size, reach // step + 1))
            offsets.append(min(first % period // step, size - counts[-1]))
        return Box(tuple(offsets), tuple(counts))


@dataclass(eq=False)
class Job:
    work: Work
    values: list[Value] = field(default_factory=list)
    """For its reads, then its writes."""
    _boxes: dict[Box, list[Box]] = field(default_factory=dict)
    """Many plans have the same pieces."""

    @property
    def operands(self) -> list[Strided]:
        return self.work.reads + self.work.writes

    def boxes(self, piece: Box) -> list[Box]:
        if piece not in self._boxes:
            views = zip(self.values, self.operands, self.work.views(piece), strict=True)
            self._boxes[piece] = [value.box(operand, view) for value, operand, view in views]
        return self._boxes[piece]


def connect(works: Sequence[Work], *, keeps_writes_apart: bool) -> list[Job]:
    """With `keeps_writes_apart`, no two pieces of any cuts have views of a value that overlap, as GWR demands."""
    jobs, latest, values = [Job(work) for work in works], dict[Buffer, Value](), list[Value]()
    for job in jobs:
        for i, operand in enumerate(job.operands):
            value, is_write = latest.get(operand.buffer), i >= len(job.work.reads)
            if value is None or (is_write and value.reads):
                value = latest[operand.buffer] = Value(operand.buffer, [value] if value and value.writes else [])
                values.append(value)
            (value.writes if is_write else value.reads).append(_Use(job, i))
            job.values.append(value)
    for value in values:
        value.shape = _shape(value)
    for value in values if keeps_writes_apart else ():
        _keep_writes_apart(value)
    return jobs


def _shape(value: Value) -> Sizes:
    """An axis for each stride that it is used with, as far as those divide one another and keep the writes whole.

    It has two axes or more, as every input of GWR's gemm must.
    """

    def runs_of(uses: list[_Use]) -> list[tuple[int, list[tuple[int, int]]]]:
        largest_first = sorted((use for use in uses if all(use.sizes)), key=lambda use: -math.prod(use.sizes))
        return [value.runs(use.strided, Box.whole(use.sizes)) for use in largest_first]

    writes, reads, steps = runs_of(value.writes), runs_of(value.reads), {1}
    for i, (_, runs) in enumerate(writes + reads):
        for stride, _ in sorted(runs, reverse=True):
            divides = all(max(step, stride) % min(step, stride) == 0 for step in steps)
            if divides and all(_fills_rows(stride, *write) for write in writes[: i + 1]):
                steps.add(stride)
    ends = (first + sum(stride * (count - 1) for stride, count in runs) + 1 for first, runs in writes + reads)
    outer, *inner = sorted(steps, reverse=True)
    shape = -(-max(ends, default=0) // outer), *(a // b for a, b in zip([outer, *inner], inner, strict=False))
    return (1,) * (2 - len(shape)) + shape


def _fills_rows(row: int, first: int, runs: list[tuple[int, int]]) -> bool:
    """Whether a view is a box in rows of this length: each of its runs stays within a row, or covers whole ones."""
    reach = first % row
    for stride, count in runs:
        if stride % row:
            if stride * count > row and row % stride == 0 and count % (row // stride) == 0:
                count = row // stride
            reach += stride * (count - 1)
    return reach < row


def _keep_writes_apart(value: Value) -> None:
    """A write that is no box of the value, or that a later one covers in part, gets a value of its own."""
    boxes: list[Box] = []
    for use in value.writes[::-1]:
        _split_loops(use, value)
        box = value.box(use.strided, Box.whole(use.sizes))
        if _is_box(use, value) and not any(map(box.overlap, boxes)):
            boxes.append(box)
            continue
        job, work, operand = use.job, use.job.work, use.strided
        if work.call:
            axes = [
                i for i in range(len(work.sizes)) if i < work.parallel or (not operand.shape and operand.strides[i])
            ]
            sizes, operand = work.sizes, operand._replace(shape=None)
        else:
            axes, sizes = [*range(len(use.sizes))], use.sizes
        writes = list(work.writes)
        writes[use.operand - len(work.reads)] = operand._replace(offset=0, strides=dense_strides(sizes, axes))
        job.work, job.values[use.operand] = replace(work, writes=writes), (own := Value(value.buffer, writes=[use]))
        own.shape = _shape(own)
        _ = value.dtype  # which the shape was made for
        value.writes.remove(use)
        value.after.append(own)


def _split_loops(use: _Use, value: Value) -> None:
    """So that each loop of the writer moves along one axis of the value."""

    def spanning() -> Iterator[tuple[int, int]]:
        scale = use.strided.dtype.itemsize // value.width
        for loop, (stride, count) in enumerate(zip(use.strided.strides, use.sizes, strict=True)):
            for inner, rest in (divmod(step, abs(stride) * scale) for step in value.steps if stride):
                if not rest and 1 < inner < count and count % inner == 0:
                    yield loop, inner

    while use.strided.shape is None and (found := next(spanning(), None)):
        use.job.work = use.job.work.split(*found)


def _is_box(use: _Use, value: Value) -> bool:
    """Whether the pieces of any cut write boxes that lie apart."""
    work, operand = use.job.work, use.strided
    if not all(use.sizes):
        return True
    if work.call and operand.shape is not None:
        return False
    if any(work.sizes[loop] > 1 and not operand.strides[loop] for loop in work.cuttable):
        return False
    first, runs = value.runs(operand, Box.whole(use.sizes))
    for size, step in zip(value.shape, value.steps, strict=True):
        along = [(stride, count) for stride, count in runs if step <= stride < size * step]
        if len(along) > 1 or any(s % step or first // step % size + s // step * (n - 1) >= size for s, n in along):
            return False
    return True
