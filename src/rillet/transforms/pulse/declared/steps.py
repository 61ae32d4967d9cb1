"""An operator with a `step` sees each frame of the clip once, in order. Its state is the stream's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from rillet.graph import Array, Fact, Node
from rillet.ops import Wire, constant, emit_all, from_sizes
from rillet.ops.bodies import branch
from rillet.ops.functions import full
from rillet.ops.outside import Stepping, for_inputs
from rillet.ops.views import with_dim
from rillet.transforms.pulse.hosts import Run
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import ALWAYS, Pulse, Refusal, Span, TimeInvariant, Track


def operands_of(pulser: Pulser, node: Node[Any]) -> list[Track | TimeInvariant]:
    courses = [pulser.track(wire) if pulser.time_axes(wire) else pulser[wire] for wire in node.inputs]
    return [course for course in courses if isinstance(course, Track | TimeInvariant)]


def held_back(ready: int, rate: int, operands: Sequence[Track | TimeInvariant]) -> int:
    """So that no frame is due before every operand is right, since none can be computed a second time."""
    first = max(course.first for course in operands)
    return min(ready, rate) if first == ALWAYS else min(ready, (1 - first) * rate)


class Steps:
    def __init__(self, pulser: Pulser, node: Node[Any], initial: Sequence[Array | Fact]) -> None:
        self._node, self._initial, self._operands = node, initial, operands_of(pulser, node)
        self._tracks = [course for course in self._operands if isinstance(course, Track)]
        if any(pulser.mentions(*x.shape) for x in initial):
            raise Refusal("its state grows with the clip", "Give it a state of a fixed size.")
        lengths = {wire.shape[axis] for wire in node.inputs + node.outputs for axis in pulser.time_axes(wire)}
        if len(lengths) > 1:
            raise Refusal("it has a step, but its tensors differ in length", "Give one frame for each that it takes.")
        ready = min(track.ready_for_keeping for track in self._tracks)
        ready = held_back(ready, self._tracks[0].rate, self._operands)
        self.results = [pulser.keep(pulser.new_track(y, ready, partial(self._output, y.slot))) for y in node.outputs]

    def _output(self, slot: int, pulse: Pulse, span: Span) -> Wire:
        return pulse.once(self, lambda: self._outputs(pulse, span))[slot]

    def _outputs(self, pulse: Pulse, span: Span) -> list[Wire]:
        run = Run.of(pulse, self._tracks[0], span, ALWAYS, 0)
        given = [pulse.fetch(x, span) if isinstance(x, Track) else pulse.held(x) for x in self._operands]
        states = [pulse.carry(Fact(x.dtype, x.shape), partial(_starting_as, x)) for x in self._initial]
        before = [state.value for state in states]

        def called() -> list[Wire]:
            pairs = zip(given, self._operands, strict=True)
            inputs = [run.cut(x, course.axis) if isinstance(course, Track) else x for x, course in pairs]
            op = Stepping(for_inputs(self._node.op, [x.fact for x in inputs]), len(states))
            found = emit_all(op, *before, *inputs)
            restored = (run.restore(y, track.axis) for y, track in zip(found, self.results, strict=False))
            return [*restored, *found[len(self.results) :]]

        def skipped() -> list[Wire]:
            return [
                *(full(with_dim(y.wire.shape, y.axis, span.frames), 0, y.wire.dtype) for y in self.results),
                *before,
            ]

        outputs = branch(from_sizes([run.count]) > 0, called, skipped)
        for state, following in zip(states, outputs[len(self.results) :], strict=True):
            state.following = following
        return outputs


def _starting_as(initial: Array | Fact, prelude: Pulse) -> Wire:
    return full(initial.shape, 0, initial.dtype) if isinstance(initial, Fact) else constant(initial)
