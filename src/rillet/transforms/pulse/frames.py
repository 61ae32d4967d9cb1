"""The three pulses that building runs: a dry run, the moment before the first, and any pulse of the stream."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from rillet.graph import Array, Dim, Fact, Graph, Guard, Input, Validation, dims, scope
from rillet.graph.facts import F64, I64
from rillet.graph.graph import ancestry
from rillet.graph.streaming import PEAKS, State
from rillet.ops import Delay, Iota, Measure, Sizes, Wire, constant, emit, emit_all, placeholder
from rillet.ops.functions import concatenate, full, maximum, pad, where
from rillet.ops.views import with_dim
from rillet.transforms.pulse.tracks import Carried, Pulse, Span, Track

FAR = 1 << 32
"""Until the end is known, it is taken to be this many steps ahead."""


class Prelude(Pulse):
    """The moment before the first pulse. Frames that padding alone decides exist already, and fill the state."""

    def __init__(self, symbol: str, fed: Mapping[Wire, Wire]) -> None:
        super().__init__(symbol, constant(-1, I64), FAR, fed)

    def carry(self, fact: Fact, initial: Callable[[Pulse], Wire] | None = None, prefix: str = "") -> Carried:
        zeros = full(fact.shape, 0, fact.dtype)
        return Carried(State(""), zeros, zeros, zeros)

    def past(self, rate: int, end: int, most: int) -> Span:
        return Span(min(rate, end - 1), max(end - rate, 1))

    def with_head(self, rate: int, span: Span, head: int) -> Span:
        return self.past(rate, span.end, head)

    def _recall(self, track: Track, span: Span) -> Wire:
        early, fill = Span(track.rate, track.newest.start), track.fill or 0
        if early.frames <= 0 or span.end <= early.start:
            return full(track.shape(span.frames), fill, track.wire.dtype)
        x, axis = track.split(self.once(track, lambda: track.compute(self, early)), early.frames)
        x = pad(x, axis, early.start - span.start, span.end - early.end, value=fill)
        return x.reshape(track.shape(span.frames))


class HistoryAnalysis(Pulse):
    """A dry run, which finds how many past frames each kept track must remember."""

    def __init__(self, symbol: str, fed: Mapping[Wire, Wire], count: int) -> None:
        super().__init__(symbol, placeholder("", Fact(I64, ())), dims.symbol("#steps"), fed, count)
        self.depths: dict[Track, int] = {}

    def _recall(self, track: Track, span: Span) -> Wire:
        assert span.end <= self.newest(track).end, f"{track.wire} is not ready"
        self.depths[track] = max(self.depths.get(track, 0), track.newest.start - span.start)
        return placeholder("", Fact(track.wire.dtype, track.shape(span.frames)))


class Running(Pulse):
    """Any pulse of the stream."""

    def __init__(
        self, symbol: str, counter: Wire, steps: Dim, fed: Mapping[Wire, Wire], depths: Mapping[Track, int], count: int
    ) -> None:
        super().__init__(symbol, counter, steps, fed, count)
        self._prelude = Prelude(symbol, fed)
        self._prelude.watch = self.watch
        self.carried: list[Carried] = []
        self._depths = depths
        self._ordinals = Counter[str]()

    def _recall(self, track: Track, span: Span) -> Wire:
        depth = self._depths.get(track, 0)
        remembered = Span(track.newest.start - depth, depth + track.rate * self.count)
        return track.narrow(self.once(track, lambda: self._remember(track, depth)), remembered, span)

    def _remember(self, track: Track, depth: int) -> Wire:
        chunk = self.compute(track)
        if track.newest.start > 0:  # in order, so that no chain of them recurses
            self._prelude.fetch(track, Span(track.rate, 1))
        if not depth:
            return chunk
        chunk, axis = track.split(chunk, frames := track.rate * self.count)

        def initial(prelude: Pulse) -> Wire:
            return track.split(prelude.fetch(track, Span(track.newest.end - depth, depth)), depth)[0]

        history = self.carry(Fact(chunk.dtype, with_dim(chunk.shape, axis, depth)), initial)
        joined, history.following = emit_all(Delay(axis), history.value, chunk)
        return joined.reshape(track.shape(depth + frames))

    def carry(self, fact: Fact, initial: Callable[[Pulse], Wire] | None = None, prefix: str = "") -> Carried:
        origin = scope.current_origin()
        name = f"{prefix}{origin}.{self._ordinals[origin]}"
        self._ordinals[origin] += 1
        start = initial and initial(self._prelude)
        known = _known_value(start) if start else None
        state = State(name, known if known is not None and known.any() else None)
        last = placeholder(state.input_name, fact)
        value = where(self.is_number(0), start, last) if start and known is None and self.count == 1 else last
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
