"""Histories, laid out so that adding a chunk costs no more than the chunk, and leaves the old frames as they are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from rillet.codegen.ir.buffers import Order, View
from rillet.graph import Dim, Fact
from rillet.ops import with_dim
from rillet.support.memory import ALIGNMENT

_LONG_PULSE = 16  # frames enough to fill the lanes


class Clock(NamedTuple):
    """Where a stream's states are, for one pulse or one burst of them."""

    tick: Dim
    """The pulses before it."""
    now: Dim
    """The slot that it reads."""
    then: Dim
    """The slot that it writes."""


@dataclass(frozen=True)
class Ring:
    """The places of a `Delay` in one pulse."""

    joined: View
    chunk: View
    """Where in `joined` the new frames go."""
    upkeep: tuple[View, View]
    """The source and the destination of the one copy that follows the writing of the chunk."""


@dataclass(frozen=True)
class History:
    """What a ring is laid out for. All counts are of frames."""

    chunk: Fact
    """The longest."""
    axis: int
    past: int
    longest: int
    rate: int
    """In one pulse."""
    undoable: int
    """The most in one call, all of which must leave the history that the call began with."""

    def frames_in_line(self, order: Order) -> int:
        """Those in a cache line, if each channel's frames lie together and fill several whole lines. Otherwise 0."""
        line = ALIGNMENT // self.chunk.dtype.itemsize
        return line if order[-1] == self.axis and self.longest % line == 0 and self.longest != line else 0

    def holding(self, frames: int) -> Fact:
        return Fact(self.chunk.dtype, with_dim(self.chunk.shape, self.axis, frames))


Reserve: TypeAlias = Callable[[Fact, Order], View]
Rings: TypeAlias = Callable[[Clock, int], Ring]
"""For a chunk of so many frames."""


def lay_out(history: History, order: Order, slots: int, reserve: Reserve) -> Rings:
    if history.longest < _LONG_PULSE:
        order = (history.axis, *(other for other in order if other != history.axis))
    is_long = history.past > history.longest
    return _mirrored(history, order, reserve) if is_long else _alternating(history, order, slots, reserve)


def _mirrored(history: History, order: Order, reserve: Reserve) -> Rings:
    """Each chunk is written twice, a lap apart, so that the last lap is always in one piece."""
    axis, past, longest = history.axis, history.past, history.longest
    lap = -(-(past + history.undoable) // longest) * longest
    spare = history.frames_in_line(order)  # or rows a power of two apart would crowd into few sets of the cache
    overhang = longest if longest > history.rate else 0  # a burst may start near the end of a lap
    memory = reserve(history.holding(2 * lap + overhang + spare), order)

    def ring(clock: Clock, frames: int) -> Ring:
        start = clock.tick % (lap // history.rate) * history.rate
        joined = memory.narrow(axis, start + lap - past, past + frames)
        newest = joined.narrow(axis, past, frames)
        return Ring(joined, newest, (newest, memory.narrow(axis, start, frames)))

    return ring


def _alternating(history: History, order: Order, slots: int, reserve: Reserve) -> Rings:
    """A short history is copied to the front of another slot."""
    axis, past = history.axis, history.past
    lead = -past % (history.frames_in_line(order) or 1)  # so that the chunk and the copy are whole cache lines
    kept = lead + past
    one = history.holding(kept + history.longest)
    memory = reserve(Fact(one.dtype, (slots, *one.shape)), (0, *(other + 1 for other in order)))

    def ring(clock: Clock, frames: int) -> Ring:
        now, then = memory.pick(clock.now), memory.pick(clock.then)
        upkeep = now.narrow(axis, frames, kept), then.narrow(axis, 0, kept)
        return Ring(now.narrow(axis, lead, past + frames), now.narrow(axis, kept, frames), upkeep)

    return ring
