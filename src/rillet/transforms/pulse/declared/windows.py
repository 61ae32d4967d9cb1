"""An operator that reads windows or prefixes is run on an *excerpt*: the part of the clip that holds all it reads.

An excerpt is a range of steps, and the operator takes it for a whole clip. So it pads the excerpt's ends as it would
the clip's. What it computes from that padding is dropped, unless the clip really ends there.

Take a centred window of 3 frames, in pulses of 4. Steps and positions are counted from the start of the pulse:

    wanted outputs    -1 to 2     one late, since output 3 would read input 4
    excerpt           -2 to 3     the operator gives outputs -2 to 3, of which the first and the last are dropped
    in pulse 0         0 to 3     the clip starts here, so output 0 is right
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

from rillet.graph import Dim, Fact, Node, Reads, Scope, ShapeError, dims
from rillet.ops import Wire, emit_all, from_sizes
from rillet.ops.bodies import branch
from rillet.ops.functions import full, pad
from rillet.ops.outside import for_inputs
from rillet.ops.views import with_dim
from rillet.transforms.pulse.declared.steps import held_back, operands_of
from rillet.transforms.pulse.frames import FAR
from rillet.transforms.pulse.hosts import Run
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import ALWAYS, Pulse, Refusal, Span, Track

_LONGEST_SEARCH = 1 << 12  # steps, for the shortest clip that the operator takes


def _least(holds: Callable[[int], bool]) -> int:
    """The first number from which on it holds."""
    return bisect_left(range(-FAR // 2, FAR // 2), True, key=holds) - FAR // 2


class Excerpts:
    def __init__(self, pulser: Pulser, node: Node[Any]) -> None:
        self._pulser, self._node, self._operands = pulser, node, operands_of(pulser, node)
        self._tracks = {i: course for i, course in enumerate(self._operands) if isinstance(course, Track)}
        self._first = max(course.first for course in self._operands)
        lengths = (wire.shape[axis] for wire in node.inputs + node.outputs for axis in pulser.time_axes(wire))
        self._period = math.lcm(*(Fraction(pulser.rate(length), pulser.size).denominator for length in lengths))
        """An excerpt starts at a multiple of so many steps, where a frame of every tensor starts."""

    def _frames(self, track: Track, steps: int) -> int:
        """Where the track would end, in a long clip that ended at this step of the pulse."""
        return dims.value_of(track.length, {self._pulser.symbol: FAR * self._pulser.size + steps}) - FAR * track.rate

    def _start(self, track: Track, steps: int) -> int:
        return steps * track.rate // self._pulser.size

    def track(self, wire: Wire, reads: Sequence[Reads]) -> Track:
        pulser = self._pulser
        fixed = partial(pulser.fixed, what="its window")
        reads = [replace(read, size=fixed(read.size), offset=fixed(read.offset)) for read in reads]
        y = pulser.new_track(wire, None, lambda pulse, span: self._output(y, reads, pulse, span), self._first)
        for read in reads:
            if read.stride * y.rate != (rate := self._tracks[read.input].rate):
                cause = f"its axes declare a stride of {read.stride}, where its facts make it {Fraction(rate, y.rate)}"
                raise Refusal(cause, "Correct one of the two.")
        is_prefix = any(read.prefix for read in reads)
        if is_prefix and not pulser.caches:
            raise Refusal("it reads the whole past", "Give it an initial_state and a step, or pulse with max_length=.")
        limits = [(x, x.ready_for_keeping if is_prefix else x.ready) for x in self._tracks.values()]

        def is_too_far(end: int) -> bool:
            steps = self._end(y, reads, end)
            return steps > pulser.size or any(
                ready is not None and self._frames(x, steps) > ready for x, ready in limits
            )

        y.ready = min(_least(is_too_far) - 1, y.rate)
        if is_prefix:  # its cache is filled by the newest frames alone
            y.ready, y.first = held_back(y.ready, y.rate, self._operands), ALWAYS
        return pulser.keep(y)

    @cached_property
    def _shortest(self) -> int | None:
        """The steps in the shortest clip that the operator takes, if it refuses any that gives a result."""
        tracks, outputs = self._tracks, self._node.outputs
        symbol, size = self._pulser.symbol, self._pulser.size
        lengths = [wire.shape[self._pulser.time_axes(wire)[0]] for wire in outputs]

        def has_results(steps: int) -> bool:
            at = {symbol: FAR * size + steps}
            return any(dims.value_of(length, at) > FAR * self._pulser.rate(length) for length in lengths)

        def takes(steps: int) -> bool:
            facts = list(self._node.input_facts)
            for i, x in tracks.items():
                facts[i] = Fact(x.wire.dtype, x.shape(max(self._frames(x, steps), 0)))
            try:
                with Scope():
                    results = for_inputs(self._node.op, facts).facts(facts)
            except ShapeError:
                return False
            return all(dims.upper_bound(dim) >= 0 for fact in results for dim in fact.shape)

        first = _least(has_results)
        shortest = next((steps for steps in range(first, first + _LONGEST_SEARCH) if takes(steps)), None)
        if shortest is None:
            raise Refusal("it refuses every short part of the clip", "Let its facts take a few frames.")
        return None if shortest == first else shortest

    def _end(self, y: Track, reads: Sequence[Reads], end: int) -> int:
        """The step at which an excerpt must end, to give the positions before `end`."""
        wanted = [(y, end), *((self._tracks[read.input], max(_reach(read, end - 1)) + 1) for read in reads)]
        steps = _least(lambda steps: all(self._frames(x, steps) >= frames for x, frames in wanted))
        if self._shortest is None:
            return steps
        return max(steps, self._shortest + (end - 1) * self._pulser.size // y.rate)

    def _beginning(self, y: Track, reads: Sequence[Reads], start: int) -> int:
        """The step at which it must begin, to give the positions from `start`."""
        wanted = [(y, start), *((self._tracks[read.input], min(_reach(read, start))) for read in reads)]
        steps = min(position * self._pulser.size // x.rate for x, position in wanted)
        if self._shortest is not None:
            steps = min(steps, _least(lambda steps: self._frames(y, steps) > start) - self._shortest)
        return steps - steps % self._period

    def _output(self, y: Track, reads: Sequence[Reads], pulse: Pulse, span: Span) -> Wire:
        is_prefix = any(read.prefix for read in reads)
        beginning, end = None if is_prefix else self._beginning(y, reads, span.start), self._end(y, reads, span.end)
        key = self, beginning, end, span, y.length, y.rate  # outputs that agree in these share one call
        return pulse.once(key, lambda: self._outputs(y, pulse, span, beginning, end))[y.wire.slot]

    def _outputs(self, y: Track, pulse: Pulse, span: Span, beginning: int | None, end: int) -> dict[int, Wire]:
        """With no `beginning`, the excerpt starts where the clip does."""
        pulser, wanted = self._pulser, Run.within(pulse, y.rate, y.length, span, y.first)
        axes = {wire.slot: pulser.time_axes(wire)[0] for wire in self._node.outputs}
        alike = [wire for wire in self._node.outputs if wire.shape[axes[wire.slot]] == y.length]
        cuts = [
            self._cut(x, pulse, beginning, end) if isinstance(x, Track) else partial(_same, pulse.held(x))
            for x in self._operands
        ]
        origin = 0 if beginning is None else dims.maximum(pulse.number * y.rate + self._start(y, beginning), 0)
        skipped = dims.maximum(pulse.number * y.rate + span.start, 0) - origin

        def placed(x: Wire, axis: int) -> Wire:
            kept = x.narrow(axis, skipped, wanted.count)
            return pad(kept, axis, wanted.start, span.frames - wanted.start - wanted.count)

        def shape(wire: Wire) -> Sequence[Dim]:
            return with_dim(wire.shape, axes[wire.slot], span.frames)

        def called() -> list[Wire]:
            inputs = [cut() for cut in cuts]
            found = emit_all(for_inputs(self._node.op, [x.fact for x in inputs]), *inputs)
            return [placed(found[wire.slot], axes[wire.slot]).reshape(shape(wire)) for wire in alike]

        results = branch(from_sizes([wanted.count]) > 0, called, lambda: [full(shape(w), 0, w.dtype) for w in alike])
        return {wire.slot: result for wire, result in zip(alike, results, strict=True)}

    def _cut(self, x: Track, pulse: Pulse, beginning: int | None, end: int) -> Callable[[], Wire]:
        """Fetches the frames now. Those of the clip are cut out inside the branch, where there are some."""
        if beginning is None:
            past = pulse.past(x.rate, self._frames(x, end), self._pulser.longest(x.length))
            return partial(pulse.fetch(x, past).narrow, x.axis, 0, dims.minimum(past.frames, pulse.size(x.length)))
        start = self._start(x, beginning)
        span = Span(start, max(self._frames(x, end) - start, 0))
        return partial(Run.within(pulse, x.rate, x.length, span, ALWAYS).cut, pulse.fetch(x, span), x.axis)


def _same(x: Wire) -> Wire:
    return x


def _reach(read: Reads, position: int) -> tuple[int, int]:
    """Its first tap and its last."""
    assert isinstance(read.offset, int)
    assert isinstance(read.size, int)
    first = math.floor(position * read.stride) + read.offset
    return first, first + (read.size - 1) * read.dilation
