"""Building one pulse: fetching spans of tracks, and the state that this takes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from rillet.graph import Array, Dim, Fact, Graph, Guard, Input, Validation, dims, scope
from rillet.graph.facts import F64, I64
from rillet.graph.graph import ancestry
from rillet.graph.streaming import PEAKS, State
from rillet.ops import Delay, Iota, Measure, Sizes, Wire, constant, emit, emit_all, from_sizes, placeholder
from rillet.ops.functions import arange, concatenate, full, maximum, measure, pad, where
from rillet.ops.layers.pointwise import clip
from rillet.ops.views import with_dim
from rillet.transforms.pulse.tracks import Span, TimeInvariant, Track

T = TypeVar("T")

FAR = 1 << 32
"""Until the end is known, it is taken to be this many steps ahead."""


@dataclass
class Carried:
    """A state. Whoever adds one reads `value`, and sets `following` for the next pulse."""

    state: State
    input: Wire
    value: Wire
    following: Wire


@dataclass
class Watch:
    """What a pulse must check of the clip so far."""

    samples: dict[Hashable, list[Wire]] = field(default_factory=dict)
    """What this pulse adds to each running maximum."""
    peaks: dict[Hashable, Wire] = field(default_factory=dict)
    """The running maxima, once all samples are in."""
    conditions: list[tuple[str, Callable[[], Wire]]] = field(default_factory=list)
    """Each with the name of its node."""


class Pulse(ABC):
    """The wires of the pulse whose number is in `counter`, in a clip of `steps`."""

    def __init__(self, symbol: str, counter: Wire, steps: Dim, fed: Mapping[Wire, Wire]) -> None:
        self.symbol, self.number, self.steps, self.fed = symbol, measure(counter), steps, fed
        self._counter = counter
        self._built: dict[Hashable, Any] = {}
        self.watch = Watch()

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._built:
            self._built[key] = build()
        built: T = self._built[key]
        return built

    def held(self, held: TimeInvariant) -> Wire:
        return self.once(held, lambda: held.compute(self))

    def fetch(self, track: Track, span: Span) -> Wire:
        def build() -> Wire:
            with scope.origin(track.wire.producer.origin):
                return self._recall(track, span) if track.is_kept else track.compute(self, span)

        return self.once((track, span), build)

    def compute(self, kept: Track) -> Wire:
        """The newest frames of a kept track."""

        def build() -> Wire:
            with scope.origin(kept.wire.producer.origin):
                x = kept.compute(self, kept.newest)
                return x if kept.fill is None else self.masked(kept, kept.newest, x, kept.fill, end=kept.fills_end)

        return self.once((kept, "newest"), build)

    @abstractmethod
    def _recall(self, track: Track, span: Span) -> Wire:
        """A span of a kept track."""

    def carry(self, fact: Fact, initial: Callable[[Prelude], Wire] | None = None) -> Carried:
        """Add a state, which starts as zeros if there is no `initial`."""
        last = placeholder("", fact)
        return Carried(State(""), last, last, last)

    def peak(self, key: Hashable, sample: Wire) -> Callable[[], Wire]:
        """The largest of 0 and of the samples under `key`, in all pulses so far. Only a condition may ask for it."""
        self.watch.samples.setdefault(key, []).append(sample)
        return lambda: self.watch.peaks[key]

    def require(self, condition: Callable[[], Wire]) -> None:
        """The pulse fails unless all its elements are true."""
        self.watch.conditions.append((scope.current_origin(), condition))

    def size(self, dim: Dim) -> Dim:
        """A size of the whole-clip graph."""
        return dims.substitute(dim, {self.symbol: self.steps})

    def positions(self, rate: int, span: Span, origin: Dim = 0) -> Wire:
        """Counted from `origin`, a position in the whole clip. As sizes, their formulas would grow with each use."""
        return arange(span.frames) + from_sizes([span.start - self.size(origin)]) + self._counter * rate

    def is_before(self, rate: int, span: Span, position: Dim) -> Wire:
        return arange(span.frames) < from_sizes([self.size(position) - self.number * rate - span.start])

    def is_number(self, number: int) -> Wire:
        return from_sizes([self.number - number]).equal(0).reshape(())

    def inside(self, rate: int, length: Dim, span: Span, *, front: bool = True, end: bool = True) -> Wire:
        """Which frames belong to the clip, as far as the edges asked for can tell."""
        after_start = from_sizes([-self.number * rate - span.start]) <= arange(span.frames)
        before_end = self.is_before(rate, span, length)
        return after_start & before_end if front and end else after_start if front else before_end

    def masked(self, track: Track, span: Span, x: Wire, fill: float, *, end: bool = True) -> Wire:
        """`x`, which is this span of the track, with `fill` outside the clip."""
        front = span.start < 0 or self.number == -1
        if not (front or end):
            return x
        split, axis = track.split(x, span.frames)
        inside = self.inside(track.rate, track.length, span, front=front, end=end)
        return where(along(inside, axis, split.rank), split, fill).reshape(x.shape)

    def gather(self, track: Track, positions: Wire, reach: Span) -> Wire:
        """The frames at these positions of the clip. Those that matter lie within `reach`."""
        if track.ready is not None:
            start = min(reach.start, track.ready - 1)
            reach = Span(start, min(reach.end, track.ready) - start)
        relative = positions - from_sizes([self.number * track.rate + reach.start])
        return self.fetch(track, reach).take(clip(relative, 0, reach.frames - 1), track.axis)


class Prelude(Pulse):
    """The moment before the first pulse. Frames that padding alone decides exist already, and fill the state."""

    def __init__(self, symbol: str, fed: Mapping[Wire, Wire]) -> None:
        super().__init__(symbol, constant(-1, I64), FAR, fed)

    def carry(self, fact: Fact, initial: Callable[[Prelude], Wire] | None = None) -> Carried:
        zeros = full(fact.shape, 0, fact.dtype)
        return Carried(State(""), zeros, zeros, zeros)

    def _recall(self, track: Track, span: Span) -> Wire:
        early, fill = Span(track.rate, track.newest.start), track.fill or 0
        if early.frames <= 0 or span.end <= early.start:
            return full(track.shape(span.frames), fill, track.wire.dtype)
        x, axis = track.split(self.once(track, lambda: track.compute(self, early)), early.frames)
        x = pad(x, axis, early.start - span.start, span.end - early.end, value=fill)
        return x.reshape(track.shape(span.frames))


class HistoryAnalysis(Pulse):
    """A dry run, which finds how many past frames each kept track must remember."""

    def __init__(self, symbol: str, fed: Mapping[Wire, Wire]) -> None:
        super().__init__(symbol, placeholder("", Fact(I64, ())), dims.symbol("#steps"), fed)
        self.depths: dict[Track, int] = {}

    def _recall(self, track: Track, span: Span) -> Wire:
        assert span.end <= track.newest.end, f"{track.wire} is not ready"
        self.depths[track] = max(self.depths.get(track, 0), track.newest.start - span.start)
        return placeholder("", Fact(track.wire.dtype, track.shape(span.frames)))


class Running(Pulse):
    """Any pulse of the stream."""

    def __init__(
        self, symbol: str, counter: Wire, steps: Dim, fed: Mapping[Wire, Wire], depths: Mapping[Track, int]
    ) -> None:
        super().__init__(symbol, counter, steps, fed)
        self._prelude = Prelude(symbol, fed)
        self._prelude.watch = self.watch
        self.carried: list[Carried] = []
        self._depths = depths
        self._ordinals = Counter[str]()

    def _recall(self, track: Track, span: Span) -> Wire:
        depth = self._depths.get(track, 0)
        remembered = Span(track.newest.start - depth, depth + track.rate)
        return track.narrow(self.once(track, lambda: self._remember(track, depth)), remembered, span)

    def _remember(self, track: Track, depth: int) -> Wire:
        chunk = self.compute(track)
        if track.newest.start > 0:  # in order, so that no chain of them recurses
            self._prelude.fetch(track, Span(track.rate, 1))
        if not depth:
            return chunk
        chunk, axis = track.split(chunk, track.rate)

        def initial(prelude: Prelude) -> Wire:
            return track.split(prelude.fetch(track, Span(track.newest.end - depth, depth)), depth)[0]

        history = self.carry(Fact(chunk.dtype, with_dim(chunk.shape, axis, depth)), initial)
        joined, history.following = emit_all(Delay(axis), history.value, chunk)
        return joined.reshape(track.shape(depth + track.rate))

    def carry(self, fact: Fact, initial: Callable[[Prelude], Wire] | None = None) -> Carried:
        origin = scope.current_origin()
        name = f"{origin}.{self._ordinals[origin]}"
        self._ordinals[origin] += 1
        start = initial and initial(self._prelude)
        known = _known_value(start) if start else None
        state = State(name, known if known is not None and known.any() else None)
        last = placeholder(state.input_name, fact)
        value = where(self.is_number(0), start, last) if start and known is None else last
        self.carried.append(Carried(state, last, value, value))
        return self.carried[-1]

    def checks(self, reason: str) -> list[Carried]:
        """Make guards of the conditions. Gives the state that holds the peaks, if there is one."""
        watch = self.watch
        if not watch.conditions:
            return []
        state = State(PEAKS)
        samples = [reduce(maximum, wires) for wires in watch.samples.values()] or [full((1,), 0, F64)]
        last = placeholder(state.input_name, Fact(F64, (len(samples),)))
        with scope.origin(watch.conditions[0][0]):
            following = maximum(last, concatenate(samples, 0))
            watch.peaks.update({key: following.narrow(0, i, 1) for i, key in enumerate(watch.samples)})
        for origin, condition in watch.conditions:
            with scope.origin(origin):
                name = scope.current_scope().fresh_name()
                failures = emit(Measure(name), (~condition()).astype(I64).sum(0))
                scope.current_scope().add_guard(Guard(0, dims.symbol(name, signed=True), True, origin, reason))
                following += failures.astype(F64)  # 0 once the guard holds, but a guard lives only while it is read
        return [Carried(state, last, last, following)]


def along(vector: Wire, axis: int, rank: int) -> Wire:
    return vector.reshape(vector.shape[0] if i == axis else 1 for i in range(rank))


def _known_value(wire: Wire) -> Array | None:
    """Its elements, if no input decides them. A symbolic axis, such as a batch, has size 1."""
    nodes = ancestry([wire])
    if any(
        isinstance(n.op, Input)
        or n.op.validation is Validation.RANDOM
        or (isinstance(n.op, Iota | Sizes) and n.symbols)
        for n in nodes
    ):
        return None
    sizes = {name: 1 for node in nodes for name in node.symbols}
    (value,) = Graph((), (wire,), given_sizes=sizes).evaluate([])
    compact = value[tuple(slice(None if isinstance(dim, int) else 1) for dim in wire.shape)]
    return np.array(compact) if np.array_equal(np.broadcast_to(compact, value.shape), value, equal_nan=True) else None
