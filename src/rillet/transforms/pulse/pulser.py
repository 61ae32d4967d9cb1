"""The analysis of a whole-clip graph, which rules fill in node by node."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from rillet.graph import Dim, Guard, Node, dims, periodic, scope
from rillet.graph.streaming import limit_among
from rillet.ops import Wire
from rillet.ops.functions import maximum
from rillet.ops.positions import Positions
from rillet.transforms.pulse.grids import Grid
from rillet.transforms.pulse.growth import TOO_SHORT, least_excess, slope, steady
from rillet.transforms.pulse.tracks import ALWAYS, Pulse, Refusal, Span, TimeInvariant, Track, earliest

StreamValue: TypeAlias = TimeInvariant | Track | Grid | Refusal
Rule: TypeAlias = Callable[["Pulser", Node[Any]], StreamValue | Sequence[StreamValue] | None]
"""Gives None for a node that is not its business, such as a slice of another axis."""

RULES: dict[type, Rule] = {}

MOST_SURPLUS = 64
"""Frames that a layer computes again in every pulse, so as not to be late. Past this, it adds delay instead."""
_LONGEST_SEARCH = 1 << 10


def streams(*op_types: type) -> Callable[[Rule], Rule]:
    """Register how an operator streams where it does more than treat each frame by itself."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


class Pulser:
    def __init__(self, symbol: str, size: int, guards: Iterable[Guard], positions: Positions, *, caches: bool) -> None:
        """With `caches`, attention may keep its whole past, up to the limit among the guards."""
        self.symbol, self.size, self.positions, self.caches = symbol, size, positions, caches
        self.courses: dict[Wire, StreamValue] = {}
        self.schedule: list[TimeInvariant | Track] = []
        """What each pulse computes once, in an order that can run."""
        self.guards = [guard for guard in guards if symbol in guard.symbols]
        """What the model and its streaming assume of the clip's length."""
        self.checked: list[Track] = []
        """Those that check their inputs as they are computed."""
        self._shortest = 0
        self.followed: dict[tuple[Node[Any], int], list[dict[int, int | None]]] = {}
        """What `followed_axes` has found, since proving a band asks for it many times."""
        self.bounded: dict[Hashable, Any] = {}
        """What `bounds_of` has found of masks, which layers share."""
        self._filled: dict[tuple[Track, str, int | None], Track] = {}

    def __getitem__(self, wire: Wire) -> TimeInvariant | Track | Grid:
        course = self.courses[wire]
        if isinstance(course, Refusal):
            raise course
        return course

    def mentions(self, *sizes: Dim) -> bool:
        """Not if only short clips tell the difference, as with the length of `x[:3]`."""
        return any(self.symbol in dims.symbols_of(steady(size, self.symbol)) for size in sizes)

    def settled(self, dim: Dim) -> Dim:
        """A size that does not follow time, as it is in all but short clips."""
        return self.fixed(dim, "its size") if self.symbol in dims.symbols_of(dim) else dim

    def time_axes(self, wire: Wire) -> list[int]:
        return [axis for axis, dim in enumerate(wire.shape) if self.mentions(dim)]

    def rate(self, length: Dim) -> int:
        growth = slope(length, self.symbol) if dims.symbols_of(length) == {self.symbol} else None
        if growth is None or growth <= 0:
            raise Refusal(f"its length, {length}, does not grow steadily with {self.symbol}")
        if (growth * self.size).denominator != 1:
            raise Refusal(f"a pulse of {self.size} is not a whole number of its frames")
        return int(growth * self.size)

    def fixed(self, dim: Dim, what: str, *, unless_zero: Dim = 1) -> int:
        """`dim` as a number. A clip so short that it differs is refused at the flush."""
        number = steady(dim, self.symbol)
        if not isinstance(number, int):
            if not self.mentions(dim):
                raise Refusal(f"{what}, {dim}, is not fixed", "Fix the inputs' other sizes with inputs={...}.")
            multiple = f"Declare the input's length as a multiple of the stride, such as 2*{self.symbol}."
            way_out = multiple if slope(dim, self.symbol) == 0 else "Make it a fixed number."
            raise Refusal(f"{what}, {dim}, depends on the clip's length", way_out)
        if dim != number:
            self.guards.append(Guard(dim * unless_zero, number * unless_zero, True, scope.current_origin(), TOO_SHORT))
        return number

    def extent(self, dim: Dim, what: str) -> tuple[int, int]:
        """Like `fixed`, the least and the most of a size that may vary, as padding up to a multiple does."""
        if not self.mentions(dim):
            return (number := self.fixed(dim, what)), number
        low, high = periodic.long_run_extent(dim)
        if not (isinstance(low, int) and isinstance(high, int)):
            raise Refusal(f"{what}, {dim}, depends on the clip's length")
        if periodic.extent(dim) != (low, high):
            origin = scope.current_origin()
            self.guards += [Guard(dim, low, False, origin, TOO_SHORT), Guard(high, dim, False, origin, TOO_SHORT)]
        return low, high

    def certain(self, length: Dim) -> int:
        """Where the positions end that are sure to be in the clip, whenever it ends."""
        rate = self.rate(length)
        bound = least_excess(length, self.symbol, self.size, rate, self._shortest_clip())
        if not isinstance(bound, int):
            raise Refusal(f"there is no telling where its length, {length}, ends")
        return bound + rate

    def longest(self, length: Dim) -> int:
        """In the longest clip that the model takes."""
        limit = limit_among(self.guards, self.symbol)
        assert limit
        return dims.value_of(length, {self.symbol: dims.value_of(limit.left, {})})

    def _shortest_clip(self) -> int:
        """The flush refuses any clip of fewer steps."""
        guards = [guard for guard in self.guards if guard.symbols == {self.symbol}]
        while self._shortest < _LONGEST_SEARCH and not all(g.holds({self.symbol: self._shortest}) for g in guards):
            self._shortest += 1
        return self._shortest

    def track(self, wire: Wire) -> Track:
        """For an operator that works along time, which needs time on an axis of its own."""
        course, axes = self[wire], self.time_axes(wire)
        if isinstance(course, TimeInvariant) and len(axes) == 1:

            def repeated(pulse: Pulse, span: Span) -> Wire:
                return pulse.held(course).broadcast_to(spread.shape(span.frames))

            spread = self.new_track(wire, None, repeated, course.first)
            return spread
        if not isinstance(course, Track):
            raise Refusal("it needs a tensor with exactly one time axis")
        if course.is_merged:
            raise Refusal("it works along an axis in which time is merged with another", "Keep time on its own axis.")
        return course

    def new_track(
        self, wire: Wire, ready: int | None, compute: Callable[[Pulse, Span], Wire], first: int = ALWAYS, lead: int = 0
    ) -> Track:
        axes = self.time_axes(wire)
        if len(axes) != 1:
            raise Refusal(f"it has {len(axes)} time axes, where a stream needs one", "Compute masks inside the model.")
        self.require_steady_frames(wire)
        length = wire.shape[axes[0]]
        return Track(wire, axes[0], length, self.rate(length), ready, compute, first, lead=lead)

    def require_steady_frames(self, wire: Wire) -> None:
        if any(self.symbol in dims.symbols_of(dim) and not self.mentions(dim) for dim in wire.shape):
            raise Refusal("the size of its frames depends on the clip's length")

    def hold(self, compute: Callable[[Pulse], Wire], first: int = ALWAYS) -> TimeInvariant:
        origin = scope.current_origin()

        def named(pulse: Pulse) -> Wire:
            with scope.origin(origin):
                return compute(pulse)

        self.schedule.append(held := TimeInvariant(named, first))
        return held

    def keep(self, track: Track) -> Track:
        """The same frames, computed once and remembered."""
        if 0 < track.surplus < track.alike and not (track.is_merged or track.lead):
            return self._kept_from(track, track.surplus)
        kept = replace(track, ready=track.ready_for_keeping, first=ALWAYS, is_kept=True, is_view=True, alike=1)
        self.schedule.append(kept)
        return _with_surplus(kept, track) if 0 < track.surplus <= MOST_SURPLUS else kept

    def _kept_from(self, track: Track, start: int) -> Track:
        """The frames before `start` are all the same as that one, so they need not be computed."""
        ready = track.ready_after(lambda n: n - start)
        later = replace(track.held_back_to(ready), compute=lambda pulse, span: pulse.fetch(track, span.shifted(start)))
        kept = self.keep(later)

        def compute(pulse: Pulse, span: Span) -> Wire:
            positions = maximum(pulse.positions(track.rate, span, start), 0)
            return pulse.gather(kept, positions, Span(span.start - start, span.frames + start))

        return replace(track, compute=compute, is_view=False)

    def keep_unless_late(self, track: Track) -> Track:
        """For cheap operators, which are better computed for each reader than made to wait."""
        return self.keep(track) if track.surplus <= MOST_SURPLUS else track

    def filled(self, track: Track, value: float, *, end: bool) -> Track:
        """The track with `value` before the clip, and with `end` after it too. Each frame is masked only once."""
        ready = earliest([track.ready, self.certain(track.length) if end else None])
        masked = replace(
            track.held_back_to(ready),
            compute=lambda pulse, span: pulse.masked(track, span, pulse.fetch(track, span), value, end=end),
            is_view=False,
            alike=1,
        )
        if track.settled:
            kept = self.filled(track.settled, value, end=end)
            return _with_surplus(kept, masked) if masked.surplus else kept
        if track.ready is None or masked.surplus:
            return masked
        kept = track
        if not (track.is_kept and track.ready == ready and track.fill in (None, value)):
            key = track, repr(float(value)), ready
            if key not in self._filled:
                self._filled[key] = self.keep(track.held_back_to(ready))
            kept = self._filled[key]
        kept.fill, kept.fills_end = value, kept.fills_end or end
        return kept


def _with_surplus(kept: Track, track: Track) -> Track:
    """`track`, read from `kept` as far as that goes. The frames after it cost something only if they are asked for."""

    def compute(pulse: Pulse, span: Span) -> Wire:
        newest = Span(pulse.newest(kept).end, track.surplus)
        middle = min(max(newest.start, span.start), span.end)
        old, new, parts = Span(span.start, middle - span.start), Span(middle, span.end - middle), []
        if old.frames:
            parts.append((pulse.fetch(kept, old), old.frames))
        if new.frames:
            parts.append((track.narrow(pulse.fetch(track, newest), newest, new), new.frames))
        return track.join(parts)

    return replace(track, compute=compute, is_view=False, settled=kept)
