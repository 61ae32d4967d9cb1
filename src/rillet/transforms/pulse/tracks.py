"""What the pulser knows of each wire of the whole-clip graph, and the pulse from which its frames are fetched.

A wire's *rate* is how many of its frames one pulse brings. In pulse `n`, positions on a wire of rate `r` are counted
from its frame `n * r`, so one graph serves every pulse. Positions outside the clip may hold anything at all, and
whatever must not see them masks them.

Take `y = conv(pad(x, 2, 2), taps=5)` in pulses of 4. Every rate is 4, and in pulse `n` position 0 is frame `4 * n`:

    wire       ready   newest        kept   its frames come from
    x          4       Span(0, 4)    yes    the feed
    padded     6       Span(2, 4)    no     x, 2 positions earlier, and zeros outside the clip
    windows    2       Span(-2, 4)   no     `padded`: the window at position i covers i to i + 4
    y          2       Span(-2, 4)   yes    the contraction of `windows`

Each pulse computes the newest span of `y`, positions -2 to 1. So `y` is 2 frames late, which is its delay. That span
fetches positions -2 to 5 of `padded`, and so -4 to 3 of `x`. The feed has 0 to 3, and the other 4 are the history of
`x`, which is the stream's only state besides its position.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, cast

from rillet.graph import Dim, Fact, Shape, dims, scope
from rillet.graph.streaming import PAST, State
from rillet.ops import Wire, from_sizes, placeholder
from rillet.ops.functions import arange, concatenate, measure, pad, put_along_axis, where
from rillet.ops.layers.pointwise import clip
from rillet.ops.views import with_dim

T = TypeVar("T")

ALWAYS = -1
"""The `first` pulse of a value that needs nothing of the clip, and so is right even before pulse 0."""


class Refusal(Exception):
    """Why a node cannot stream. It matters only if an output comes to depend on that node."""

    def __init__(self, cause: str, way_out: str = "Do that step outside the stream.") -> None:
        """The cause follows a colon, and has no full stop. The way out is a sentence."""
        super().__init__(cause)
        self.cause, self.way_out = cause, way_out


class Span(NamedTuple):
    start: int
    frames: int
    head: int = 0
    """So many of its first frames stand for the clip's first. Only `fetch`, `offsets` and `inside` take that."""

    @property
    def end(self) -> int:
        return self.start + self.frames

    def shifted(self, by: int) -> Span:
        return Span(self.start + by, self.frames)


@dataclass(eq=False)
class TimeInvariant:
    """A value that is the same at all times. Where its wire has a time axis, it has size 1."""

    compute: Callable[[Pulse], Wire]
    first: int = ALWAYS
    """The pulse from which it is right."""


@dataclass(eq=False)
class Track:
    """A wire with one time axis."""

    wire: Wire
    axis: int
    length: Dim
    rate: int
    ready: int | None
    """Every position before this one can be computed in the present pulse. None if all can, as for a range."""
    compute: Callable[[Pulse, Span], Wire]
    first: int = ALWAYS
    """No position is right before this pulse: reflected padding starts with a later frame."""
    outer: Dim = 1
    inner: Dim = 1
    """A reshape may merge other axes with time. The axis then holds `[outer, length, inner]`."""
    is_kept: bool = False
    """Computed once, a pulse at a time, and remembered. Any other track is computed for each span asked of it."""
    fill: float | None = None
    """What a kept track holds before the clip, and with `fills_end` after it too."""
    fills_end: bool = False
    is_view: bool = False
    """Whether it only re-indexes kept frames, so that a long span of it costs no more than a short one."""
    alike: int = 1
    """This many frames at the start are all the same, as after edge padding."""
    lead: int = 0
    """This many frames at the start need not wait for the `first` pulse, as after constant padding."""
    settled: Track | None = None
    """For a track with a `surplus`, a kept one that holds all but those newest frames."""

    @property
    def is_merged(self) -> bool:
        return (self.outer, self.inner) != (1, 1)

    @property
    def ready_for_keeping(self) -> int:
        """`ready`, held back so that no position of the clip but the `lead` comes before the first pulse."""
        ready = self.rate if self.ready is None else self.ready
        return ready if self.first == ALWAYS else min(ready, self.lead + (1 - self.first) * self.rate)

    @property
    def surplus(self) -> int:
        """The frames that keeping would hold back, because its first pulse brings that many more than the others."""
        return 0 if self.ready is None else self.ready - self.ready_for_keeping

    @property
    def newest(self) -> Span:
        """The frames that each pulse adds."""
        return Span(self.ready_for_keeping - self.rate, self.rate)

    def ready_after(self, length_rule: Callable[[int], int]) -> int | None:
        """An operator treats what is ready just as it treats a whole clip of that length."""
        return None if self.ready is None else length_rule(self.ready)

    def held_back_to(self, ready: int | None) -> Track:
        """The same frames, of which fewer count as ready."""
        fetched = replace(self, ready=ready, compute=lambda pulse, span: pulse.fetch(self, span))
        return replace(fetched, is_kept=False, fill=None, fills_end=False, settled=None)

    def pulse_with(self, position: int) -> int:
        """The first pulse in which this position of the clip can be computed."""
        return self.first if self.ready is None else max(self.first, (position - self.ready) // self.rate + 1)

    def shape(self, frames: int) -> Shape:
        return with_dim(self.wire.shape, self.axis, self.outer * frames * self.inner)

    def split(self, x: Wire, frames: int) -> tuple[Wire, int]:
        """`x` with time on an axis of its own, and that axis."""
        if not self.is_merged:
            return x, self.axis
        return x.reshape(
            (*x.shape[: self.axis], self.outer, frames, self.inner, *x.shape[self.axis + 1 :])
        ), self.axis + 1

    def narrow(self, x: Wire, held: Span, wanted: Span) -> Wire:
        """From the frames in `held`, those in `wanted`."""
        if held == wanted:
            return x
        x, axis = self.split(x, held.frames)
        return x.narrow(axis, wanted.start - held.start, wanted.frames).reshape(self.shape(wanted.frames))

    def join(self, parts: Sequence[tuple[Wire, int]]) -> Wire:
        """Spans, each with its number of frames, as one."""
        split = [self.split(x, frames) for x, frames in parts]
        return concatenate([x for x, _ in split], split[0][1]).reshape(self.shape(sum(n for _, n in parts)))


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
    """The wires of the pulse whose number is in `counter`, in a clip of `steps`.

    With a `count` over 1 it is a burst: that pulse and the next ones as one. The analysis holds for each of them, so
    a burst may start at any pulse that comes after the `settling` ones.
    """

    def __init__(self, symbol: str, counter: Wire, steps: Dim, fed: Mapping[Wire, Wire], count: int = 1) -> None:
        self.symbol, self.number, self.steps, self.fed, self.count = symbol, measure(counter), steps, fed, count
        self.settling = 0
        """Past the last pulse that is told from the others by its number."""
        self._counter = counter
        self._built: dict[Hashable, Any] = {}
        self._pasts: dict[Span, int] = {}
        """The spans that reach back to the start of the clip, each with the most frames that it can have."""
        self.watch = Watch()

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._built:
            self._built[key] = build()
        built: T = self._built[key]
        return built

    def newest(self, track: Track) -> Span:
        return Span(track.newest.start, track.rate * self.count)

    def ready(self, ready: int | None, rate: int) -> int | None:
        """Where the positions end that this pulse has, if a single one has them up to `ready`."""
        return None if ready is None else ready + (self.count - 1) * rate

    def held(self, held: TimeInvariant) -> Wire:
        return self.once(held, lambda: held.compute(self))

    def fetch(self, track: Track, span: Span) -> Wire:
        def build() -> Wire:
            with scope.origin(track.wire.producer.origin):
                if span in self._pasts:
                    return self._first_frames(track, span.end, span.frames, self._pasts[span], PAST)
                if span.head:
                    near = Span(span.start + span.head, span.frames - span.head)
                    head = self._first_frames(track, span.end, span.head, span.head)
                    return track.join([(head, span.head), (self.fetch(track, near), near.frames)])
                return self._recall(track, span) if track.is_kept else track.compute(self, span)

        return self.once((track, span), build)

    def compute(self, kept: Track) -> Wire:
        """The newest frames of a kept track."""

        def build() -> Wire:
            with scope.origin(kept.wire.producer.origin):
                x = kept.compute(self, newest := self.newest(kept))
                return x if kept.fill is None else self.masked(kept, newest, x, kept.fill, end=kept.fills_end)

        return self.once((kept, "newest"), build)

    @abstractmethod
    def _recall(self, track: Track, span: Span) -> Wire:
        """A span of a kept track."""

    def past(self, rate: int, end: int, most: int) -> Span:
        """The span from the start of the clip up to `end`. Its size is a symbol, so only `fetch` and masks take it."""

        def build() -> Span:
            frames = measure(clip(self._counter * rate + end, 1, most), signed=False)
            scope.require(most, at_least=frames, reason="its cache is full")
            span = Span(cast(int, end - frames), cast(int, frames))
            self._pasts[span] = most
            return span

        return self.once(("past", rate, end, most), build)

    def with_head(self, rate: int, span: Span, head: int) -> Span:
        return Span(span.start - head, span.frames + head, head)

    def _first_frames(self, track: Track, end: int, count: int, most: int, prefix: str = "") -> Wire:
        """A state keeps each frame at its position in the clip. Frames outside that land in one spare row."""
        newest = Span(end - track.rate * self.count, track.rate * self.count)
        chunk, axis = track.split(self.fetch(track, newest), newest.frames)

        def initial(prelude: Pulse) -> Wire:
            early = track.split(prelude.fetch(track, Span(track.rate, newest.start)), newest.start)[0]
            return pad(early, axis, 0, most + 1 - newest.start)

        fact = Fact(chunk.dtype, with_dim(chunk.shape, axis, most + 1))
        cache = self.carry(fact, initial if newest.start > 0 else None, prefix)
        rows = self.positions(track.rate, newest)
        rows = along(where((rows >= 0) & (rows < most), rows, most), axis, chunk.rank)
        cache.following = put_along_axis(cache.value, rows, chunk, axis)
        return cache.following.narrow(axis, 0, count).reshape(track.shape(count))

    def carry(self, fact: Fact, initial: Callable[[Pulse], Wire] | None = None, prefix: str = "") -> Carried:
        """Add a state, which starts as zeros if there is no `initial`. The `prefix` is for its name."""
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

    def offsets(self, rate: int, span: Span) -> Wire:
        """Of its frames, from its start."""
        frames = arange(span.frames)
        return where(frames < span.head, frames - self._counter * rate - span.start, frames) if span.head else frames

    def is_before(self, rate: int, span: Span, position: Dim) -> Wire:
        return arange(span.frames) < from_sizes([self.size(position) - self.number * rate - span.start])

    def is_number(self, number: int) -> Wire:
        self.settling = max(self.settling, number + 1)
        return from_sizes([self.number - number]).equal(0).reshape(())

    def inside(self, rate: int, length: Dim, span: Span, *, front: bool = True, end: bool = True) -> Wire:
        """Which frames belong to the clip, as far as the edges asked for can tell."""
        if span.head:  # each frame counts once, and only when it has come
            near, first = Span(span.start + span.head, span.frames - span.head), arange(span.head)
            has_come = first < from_sizes([dims.minimum(self.number * rate + span.end, self.size(length))])
            return concatenate([has_come, self.inside(rate, length, near) & ~self.is_before(rate, near, span.head)], 0)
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
        if (ready := self.ready(track.ready, track.rate)) is not None:
            start = min(reach.start, ready - 1)
            reach = Span(start, min(reach.end, ready) - start)
        relative = positions - from_sizes([self.number * track.rate + reach.start])
        return self.fetch(track, reach).take(clip(relative, 0, reach.frames - 1), track.axis)


def along(vector: Wire, axis: int, rank: int) -> Wire:
    return vector.reshape(vector.shape[0] if i == axis else 1 for i in range(rank))


def earliest(readies: Iterable[int | None]) -> int | None:
    return min((ready for ready in readies if ready is not None), default=None)


def common_lead(courses: Iterable[TimeInvariant | Track]) -> int:
    """The `lead` of what is computed frame by frame from these."""
    late = (course for course in courses if course.first != ALWAYS)
    return min((course.lead if isinstance(course, Track) else 0 for course in late), default=0)
