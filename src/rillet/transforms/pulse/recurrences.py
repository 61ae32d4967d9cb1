"""A scan along time carries its values from pulse to pulse."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import cast

from rillet.graph import Fact, Node
from rillet.ops import Scan, Wire, constant
from rillet.ops.bodies import branch, scan
from rillet.ops.functions import full, where
from rillet.ops.layers.running import summed_in_float64
from rillet.transforms.pulse.frames import Prelude
from rillet.transforms.pulse.framewise import holds_indices
from rillet.transforms.pulse.hosts import Run, calls_user
from rillet.transforms.pulse.pulser import Pulser, StreamValue, streams
from rillet.transforms.pulse.tracks import ALWAYS, Pulse, Refusal, Span, TimeInvariant, Track, common_lead, earliest


@streams(Scan)
def recurrence(pulser: Pulser, node: Node[Scan]) -> list[StreamValue] | None:
    op = node.op
    if not pulser.mentions(op.length):
        return None
    if op.reverse and op.carried:
        raise Refusal("it runs backwards in time", "Use a recurrence that runs forwards only.")
    if pulser.symbol in op.body.free_symbols:
        raise Refusal(
            "each of its steps reads the whole clip, or its length", "Have each step read only its own frame."
        )
    steps = _Steps(pulser, node)
    last: StreamValue = Refusal("its last state is known only at the end of the clip", "Use its result at every step.")
    return [last] * op.carried + [pulser.keep(track) for track in steps.results]


class _Steps:
    def __init__(self, pulser: Pulser, node: Node[Scan]) -> None:
        self.node, self.rate = node, pulser.rate(node.op.length)
        wide = summed_in_float64(node)
        self.op: Scan = cast(Scan, wide[1].producer.op) if wide else node.op
        courses = [pulser.track(w) if node.op.is_scanned(i) else pulser[w] for i, w in enumerate(node.inputs)]
        self.tracks = [course for course in courses if isinstance(course, Track)]
        held = [course for course in courses if isinstance(course, TimeInvariant)]
        self.initial, self.fixed = held[: node.op.carried], held[node.op.carried :]
        ready = earliest(track.ready for track in self.tracks)
        first = self.first = max((course.first for course in courses), default=ALWAYS)
        stacked = enumerate(node.outputs[node.op.carried :])
        lead = self.lead = common_lead([*self.tracks, *held])
        self.results = [pulser.new_track(wire, ready, partial(self.stacked, i), first, lead) for i, wire in stacked]

    def stacked(self, slot: int, pulse: Pulse, span: Span) -> Wire:
        newest = pulse.newest(self.results[slot])
        if isinstance(pulse, Prelude) or span == newest:
            return self._outputs(pulse, span)[1][slot]
        last = self._outputs(pulse, newest)[0]  # a surplus goes on from there, and leaves no state
        return pulse.once((self, span), lambda: self._run(pulse, span, last, resets=False))[1][slot]

    def _initial(self, pulse: Pulse) -> list[Wire]:
        return [pulse.held(x).astype(own.dtype) for x, own in zip(self.initial, self.op.body.inputs, strict=False)]

    def _outputs(self, pulse: Pulse, span: Span) -> tuple[list[Wire], list[Wire]]:
        def build() -> tuple[list[Wire], list[Wire]]:
            if isinstance(pulse, Prelude):
                return self._run(pulse, span, self._initial(pulse), resets=False)
            states = [
                pulse.carry(
                    Fact(self.op.body.inputs[i].dtype, wire.shape), partial(initial, i) if span.start >= 0 else None
                )
                for i, wire in enumerate(self.node.inputs[: len(self.initial)])
            ]
            last, stacked = self._run(pulse, span, [state.value for state in states], resets=span.start < 0)
            for state, wire in zip(states, last, strict=True):
                state.following = wire
            return last, stacked

        def initial(index: int, prelude: Pulse) -> Wire:
            if span.start == 0:
                return self._initial(pulse)[index]
            return self._outputs(prelude, Span(self.rate, span.start))[0][index]

        return pulse.once(self, build)

    def _run(self, pulse: Pulse, span: Span, carried: list[Wire], *, resets: bool) -> tuple[list[Wire], list[Wire]]:
        """With `resets`, the clip starts in a later pulse, and the warm-up before it must leave no trace."""
        op, initial = self.op, self._initial(pulse)
        sequences = [pulse.fetch(track, span) for track in self.tracks]
        for i, track in enumerate(self.tracks):
            if holds_indices(self.node, op.carried + i):
                sequences[i] = pulse.masked(track, span, sequences[i], 0)

        def restarted(values: Sequence[Wire], now: Wire) -> list[Wire]:
            return [where(now, start, value) for start, value in zip(initial, values, strict=True)]

        if resets and span.start % self.rate == 0:
            carried = restarted(carried, pulse.is_number(-span.start // self.rate))
        elif resets:
            sequences.append(pulse.positions(self.rate, span).equal(0))
        fixed = list(map(pulse.held, self.fixed))
        if skips := calls_user(op):
            sequences.append(Run.within(pulse, self.rate, op.length, span, self.first, self.lead).mask)

        def step(values: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            is_in_clip = items.pop() if skips else constant(True)
            if len(items) > op.scanned:
                values = restarted(values, items.pop())
            outputs = branch(
                is_in_clip,
                lambda: op.body.replay([*values, *items, *fixed]),
                lambda: [*values, *(full(y.shape, 0, y.dtype) for y in op.body.outputs[op.carried :])],
            )
            return outputs[: op.carried], outputs[op.carried :]

        return scan(step, carried, sequences, length=span.frames)
