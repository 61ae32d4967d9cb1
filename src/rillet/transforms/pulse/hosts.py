"""Host operators see only the frames of the clip, since the user's code may refuse, count or keep what it is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rillet.graph import Dim, Fact, Op, dims
from rillet.graph.graph import is_outside
from rillet.ops import Wire, from_sizes
from rillet.ops.bodies import branch
from rillet.ops.functions import arange, full, pad
from rillet.ops.views import with_dim
from rillet.transforms.pulse.tracks import ALWAYS, Pulse, Span, Track


def calls_user(op: Op) -> bool:
    inner = (node.op for body in op.nested_graphs.values() for node in body.walk())
    return any(is_outside(x) or "opaque" in x.families for x in (op, *inner))


@dataclass(frozen=True)
class Run:
    """Of the `frames` of a span, the `count` from `start` that are the clip's. See `Track` for `outer` and `inner`."""

    frames: int
    start: Dim
    count: Dim
    outer: Dim = 1
    inner: Dim = 1

    @classmethod
    def within(cls, pulse: Pulse, rate: int, length: Dim, span: Span, first: int, lead: int = 0) -> Run:
        """Before the pulse `first`, only the `lead` is right."""
        position = pulse.number * rate + span.start

        def clamped(place: Dim) -> Dim:
            return dims.minimum(dims.maximum(place - position, 0), span.frames)

        start, end = clamped(0), clamped(pulse.size(length))
        if first != ALWAYS:
            end = dims.minimum(end, clamped(lead) + has_reached(pulse, first) * span.frames)
        return cls(span.frames, start, dims.maximum(end - start, 0))

    @classmethod
    def of(cls, pulse: Pulse, track: Track, span: Span, first: int, lead: int) -> Run:
        plain = cls.within(pulse, track.rate, track.length, span, first, lead)
        return cls(plain.frames, plain.start, plain.count, track.outer, track.inner)

    @property
    def mask(self) -> Wire:
        offsets = arange(self.frames) - from_sizes([self.start])
        return (offsets >= 0) & (offsets < from_sizes([self.count]))

    def size(self, frames: Dim) -> Dim:
        return self.outer * frames * self.inner

    def _split(self, x: Wire, axis: int, frames: Dim) -> Wire:
        return x.reshape((*x.shape[:axis], self.outer, frames, self.inner, *x.shape[axis + 1 :]))

    def cut(self, x: Wire, axis: int) -> Wire:
        kept = self._split(x, axis, self.frames).narrow(axis + 1, self.start, self.count)
        return kept.reshape(with_dim(x.shape, axis, self.size(self.count)))

    def restore(self, x: Wire, axis: int) -> Wire:
        """The inverse of `cut`, with zeros for the other frames."""
        whole = pad(self._split(x, axis, self.count), axis + 1, self.start, self.frames - self.start - self.count)
        return whole.reshape(with_dim(x.shape, axis, self.size(self.frames)))


def has_reached(pulse: Pulse, first: int) -> Dim:
    """1 from that pulse on, and 0 before."""
    return 1 if first == ALWAYS else dims.minimum(dims.maximum(pulse.number - first + 1, 0), 1)


def on_clip_frames(
    build: Callable[[list[Wire]], Sequence[Wire]],
    inputs: Sequence[tuple[Wire, Mapping[int, Run]]],
    outputs: Sequence[tuple[Fact, Mapping[int, Run]]],
    count: Dim,
) -> list[Wire]:
    """Apply `build` to just the runs along the time axes, or not at all if `count` is 0. The rest is zeros."""

    def each_axis(change: Callable[[Run, Wire, int], Wire], x: Wire, runs: Mapping[int, Run]) -> Wire:
        for axis, run in runs.items():
            x = change(run, x, axis)
        return x

    def called() -> list[Wire]:
        results = build([each_axis(Run.cut, x, runs) for x, runs in inputs])
        return [each_axis(Run.restore, y, runs) for y, (_, runs) in zip(results, outputs, strict=True)]

    return branch(from_sizes([count]) > 0, called, lambda: [full(fact.shape, 0, fact.dtype) for fact, _ in outputs])
