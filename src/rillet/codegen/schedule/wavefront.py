"""Small scans, run side by side so that each fills the cycles in which the others wait.

A step of a narrow recurrent layer is one long chain of dependent instructions. The two directions of a layer can
share a loop as they are. A layer that reads another runs one step behind it, and takes the kernels between them along:

    repeat t < N: first(t)                  first(0)
    project all N rows               ->     repeat t < N - 1: first(t + 1), project(t), second(t)
    repeat t < N: second(t)                 project(N - 1), second(N - 1)
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rillet.codegen.ir.buffers import View
from rillet.codegen.ir.nests import LoopNest
from rillet.codegen.ir.steps import LoweredProgram, Repeat, Step
from rillet.graph import Dim, dims

_FEWEST_STEPS = 8


def overlap_scans(program: LoweredProgram) -> LoweredProgram:
    def block(steps: list[Step]) -> list[Step]:
        done: list[Step] = []
        wave: _Wavefront | None = None
        for step in steps:
            if wave and wave.take(step):
                continue
            done += wave.steps() if wave else []
            wave = _Wavefront.starting_with(step, program)
            done += [] if wave else [step]
        return done + (wave.steps() if wave else [])

    return program.with_blocks(block)


class _Stage(NamedTuple):
    """One step of one scan."""

    nests: list[LoopNest]
    lag: int
    """How many steps it runs behind the first."""


@dataclass
class _Wavefront:
    """Scans of one length, and the kernels that stood among them."""

    program: LoweredProgram
    counter: str
    length: Dim
    stages: list[_Stage]
    before: list[LoopNest] = field(default_factory=list)
    after: list[LoopNest] = field(default_factory=list)

    @classmethod
    def starting_with(cls, step: Step, program: LoweredProgram) -> _Wavefront | None:
        if not isinstance(step, Repeat) or program.hint(step.count) < _FEWEST_STEPS or not (body := _nests_of(step)):
            return None
        return cls(program, step.counter, step.count, [_Stage(body, 0)])

    def take(self, step: Step) -> bool:
        """Add the block's next step, if that can be."""
        if isinstance(step, LoopNest):
            self.after.append(step)
            return True
        if not isinstance(step, Repeat) or step.count != self.length or not (body := _nests_of(step)):
            return False
        body = _at(body, step.counter, dims.symbol(self.counter))
        running = [nest for stage in self.stages for nest in stage.nests]
        dependent, free = _tied_to(running, self.after)
        between, later = (nests[::-1] for nests in _tied_to(body, dependent[::-1]))
        rows: list[LoopNest] = []
        for nest in between:
            if not (row := next((row for row in self._rows_of(nest) if self._can_follow(running + rows, [row])), None)):
                return False
            rows.append(row)
        if not self._can_follow(running + rows, body) or not self._is_small(running + rows + body):
            return False
        lag = max((stage.lag + 1 for stage in self.stages if _read_from(stage.nests, rows + body)), default=0)
        self.stages.append(_Stage(rows + body, lag))
        self.before, self.after = self.before + free, later
        return True

    def _rows_of(self, nest: LoopNest) -> Iterable[LoopNest]:
        """The ways to do one step's part of it."""
        axes = (axis for axis, size in enumerate(nest.shape) if size == self.length and nest.can_cut(axis))
        return (nest.narrow(axis, dims.symbol(self.counter), 1) for axis in axes)

    def _can_follow(self, earlier: Sequence[LoopNest], later: Sequence[LoopNest]) -> bool:
        """Whether a step of `later` needs only the same step of `earlier`, and overwrites nothing that it reads."""
        pitches = ((self._pitch(written), self._pitch(read)) for written, read in _read_from(earlier, later))
        return not _read_from(later, earlier) and all(a is not None and a == b for a, b in pitches)

    def _pitch(self, view: View) -> Dim | None:
        """The bytes in a row of the buffer, if each step keeps to the row of its own number."""
        first, second = (dims.substitute(view.offset, {self.counter: step}) for step in (0, 1))
        pitch = second - first
        margins = first, pitch - replace(view, offset=first).end, *view.strides
        is_row = view.offset == first + pitch * dims.symbol(self.counter) and min(map(dims.lower_bound, margins)) >= 0
        return pitch * view.dtype.itemsize if is_row else None

    def _is_small(self, nests: Sequence[LoopNest]) -> bool:
        """A step with more to do has few idle cycles, and the weights of all would not stay in the nearest cache."""
        touched = sum(dims.product(nest.shape) * max(view.dtype.itemsize for view in nest.views) for nest in nests)
        return self.program.hint(touched) <= 2 * self.program.target.caches.near_budget

    def steps(self) -> list[Step]:
        """The stages that lead start alone, and those that lag finish alone."""
        counter, length, depth = self.counter, self.length, max(stage.lag for stage in self.stages)
        step, together = dims.symbol(counter), dims.ramp(length - depth)
        starts: list[Step] = []
        ends: list[Step] = []
        for nests, lag in self.stages:
            lead = dims.minimum(length, depth - lag)
            if lag < depth:
                starts.append(Repeat(counter, lead, [*_at(nests, counter, step)]))
            if lag:
                ends.append(Repeat(counter, length - lead - together, [*_at(nests, counter, step + lead + together)]))
        # The stages take turns, so that the core has independent kernels in view at every moment.
        turns = (
            (turn, nest)
            for nests, lag in self.stages
            for turn, nest in enumerate(_at(nests, counter, step + depth - lag), -len(nests))
        )
        body: list[Step] = [nest for _, nest in sorted(turns, key=lambda pair: pair[0])]
        return [*self.before, *starts, Repeat(counter, together, body), *ends, *self.after]


def _nests_of(scan: Repeat) -> list[LoopNest]:
    """Its body, if that is kernels and nothing else."""
    nests = [step for step in scan.body if isinstance(step, LoopNest)]
    return nests if len(nests) == len(scan.body) else []


def _at(nests: Sequence[LoopNest], counter: str, step: Dim) -> list[LoopNest]:
    def moved(nest: LoopNest) -> LoopNest:
        views = tuple(replace(view, offset=dims.substitute(view.offset, {counter: step})) for view in nest.views)
        return replace(nest, views=views, trip=dims.substitute(nest.trip, {counter: step}))

    return [*map(moved, nests)]


def _read_from(writers: Sequence[LoopNest], readers: Sequence[LoopNest]) -> list[tuple[View, View]]:
    """Each write and read of one buffer. Two kernels that only write a buffer fill separate parts of it."""
    writes, reads = [view for nest in writers for view in nest.written], [view for n in readers for view in n.read]
    return [(written, read) for written in writes for read in reads if written.buffer is read.buffer]


def _tied_to(group: Sequence[LoopNest], nests: Sequence[LoopNest]) -> tuple[list[LoopNest], list[LoopNest]]:
    """Of the nests, nearest first: those that cannot move to the other side of `group`, and those that can."""
    tied: list[LoopNest] = []
    free: list[LoopNest] = []
    touched = {view.buffer for nest in group for view in nest.views}
    written = {view.buffer for nest in group for view in nest.written}
    for nest in nests:
        touches, writes = ({view.buffer for view in views} for views in (nest.views, nest.written))
        if touches & written or writes & touched:
            tied.append(nest)
            touched, written = touched | touches, written | writes
        else:
            free.append(nest)
    return tied, free
