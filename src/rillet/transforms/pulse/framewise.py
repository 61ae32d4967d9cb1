"""Operators that treat each frame by itself. `Op.axes` says which those are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rillet.graph import Dim, Fact, Graph, Node, Op, Scope
from rillet.graph.graph import hook
from rillet.ops import (
    Broadcast,
    Concat,
    Elementwise,
    Gather,
    Measure,
    Pad,
    Reshape,
    Scan,
    Scatter,
    Slice,
    ViewOp,
    Wire,
    emit_all,
    placeholder,
)
from rillet.ops.outside import for_inputs
from rillet.ops.views import reshape_groups
from rillet.transforms.pulse.causes import across_time
from rillet.transforms.pulse.hosts import Run, calls_user, has_reached, on_clip_frames
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import ALWAYS, Pulse, Refusal, Span, TimeInvariant, Track, common_lead, earliest


def followed_axes(pulser: Pulser, node: Node[Any], slot: int = 0) -> list[dict[int, int | None]]:
    """For each time axis of each input, the output axis that moves in step with it. None if it is read otherwise."""
    if (node, slot) not in pulser.followed:
        reads = node.op.axes(node.input_facts)[slot]
        # These leave frames in place, but also write at places that count from the ends of the whole clip.
        edited = node.op.axis if isinstance(node.op, Scatter | Pad | Concat) else None
        found = {
            (read.input, read.axis): axis
            for axis in pulser.time_axes(node.outputs[slot])
            for read in reads[axis]
            if read.is_same_position and axis != edited
        }
        pulser.followed[node, slot] = [
            {axis: found.get((i, axis)) for axis in pulser.time_axes(wire)} for i, wire in enumerate(node.inputs)
        ]
    return [dict(axes) for axes in pulser.followed[node, slot]]


def require_no_length(pulser: Pulser, op: Op) -> None:
    if isinstance(op, Slice) and not pulser.mentions(op.start, op.count):
        return
    if pulser.symbol in op.free_symbols() and not (isinstance(op, Reshape | Broadcast) or hook(op, "for_inputs")):
        raise Refusal(
            "it uses the clip's length, which a stream knows only at its end", "Use a fixed number, or a running count."
        )


def _require_framewise(pulser: Pulser, node: Node[Any], lengths: set[Dim] | None = None) -> None:
    """Inside a body, time may have only the `lengths` that it has at the door."""
    own = {wire.shape[axis] for wire in node.inputs + node.outputs for axis in pulser.time_axes(wire)}
    if (lengths is not None and not own <= lengths) or any(len(pulser.time_axes(w)) > 1 for w in node.outputs):
        raise Refusal("it cuts, pads or pairs frames inside a loop or a branch", "Move that work out of there.")
    if not node.op.nested_graphs:
        slots = range(len(node.outputs))
        if any(None in axes.values() for slot in slots for axes in followed_axes(pulser, node, slot)):
            raise across_time(pulser, node)
        require_no_length(pulser, node.op)
    elif isinstance(node.op, Scan) and pulser.mentions(node.op.length):
        raise Refusal("it runs along time inside another loop or branch", "Move that work out of there.")
    for body in node.op.nested_graphs.values():
        for inner in body.nodes:
            if inner.outputs[0] not in body.inputs:
                _require_framewise(pulser, inner, own if lengths is None else lengths)


def rebuilt(pulser: Pulser, op: Op, inputs: Sequence[Wire], sizes: Mapping[int, Dim] | Dim) -> Sequence[Wire]:
    """`op` on a few frames. `sizes` is that of the time axis, or of each by its place in the output."""

    def resized(shape: Sequence[Dim]) -> tuple[Dim, ...]:
        return tuple(
            (sizes[axis] if isinstance(sizes, Mapping) else sizes) if pulser.mentions(dim) else pulser.settled(dim)
            for axis, dim in enumerate(shape)
        )

    def resized_body(body: Graph) -> Graph:
        with Scope(nested=True):
            entries = [placeholder("", Fact(wire.dtype, resized(wire.shape))) for wire in body.inputs]
            free = replace(body, guards=tuple(g for g in body.guards if pulser.symbol not in g.symbols))
            pulser.guards += [guard for guard in body.guards if guard not in free.guards]
            return Graph.close(entries, free.replay(entries, lambda n, wires: rebuilt(pulser, n.op, wires, sizes)))

    if isinstance(op, Reshape):
        return [inputs[0].reshape(resized(op.shape))]
    if isinstance(op, Broadcast):
        return [inputs[0].broadcast_to(resized(op.shape))]
    if isinstance(op, Slice):
        return [inputs[0].narrow(op.axis, pulser.settled(op.start), pulser.settled(op.count), op.step)]
    op = for_inputs(op, [wire.fact for wire in inputs])
    if pulser.symbol in op.free_symbols():
        changes: dict[str, Any] = {label: resized_body(body) for label, body in op.nested_graphs.items()}
        if results := getattr(op, "results", None):
            changes["results"] = tuple(Fact(fact.dtype, resized(fact.shape)) for fact in results)
        op = replace(op, **changes)
    return emit_all(op, *inputs)


def holds_indices(node: Node[Any], index: int) -> bool:
    """Whether nonsense in this input, outside the clip, could stop the run."""
    if isinstance(node.op, Gather | Scatter):
        return index == 1
    inner = (n.op for body in node.op.nested_graphs.values() for n in body.walk())
    return node.inputs[index].dtype.kind in "iu" and any(isinstance(op, Gather | Scatter | Measure) for op in inner)


def framewise(pulser: Pulser, node: Node[Any]) -> list[TimeInvariant | Track]:
    _require_framewise(pulser, node)
    courses = [pulser[wire] for wire in node.inputs]
    tracks = [course for course in courses if isinstance(course, Track)]
    first = max((course.first for course in courses), default=ALWAYS)
    lead = common_lead(course for course in courses if isinstance(course, TimeInvariant | Track))
    if len({(track.rate, track.outer, track.inner) for track in tracks}) > 1:
        raise Refusal("its inputs have time merged with other axes in different ways", "Keep time on its own axis.")

    def outputs(pulse: Pulse, span: Span | None) -> Sequence[Wire]:
        size = tracks[0].shape(span.frames)[tracks[0].axis] if span else 1

        def operand(index: int) -> Wire:
            course = courses[index]
            if isinstance(course, TimeInvariant):
                shape = (size if pulser.mentions(dim) else pulser.settled(dim) for dim in node.inputs[index].shape)
                return pulse.held(course).broadcast_to(shape)
            assert isinstance(course, Track) and span
            x = pulse.fetch(course, span)
            return pulse.masked(course, span, x, 0) if holds_indices(node, index) else x

        def build() -> Sequence[Wire]:
            inputs = list(map(operand, range(len(courses))))
            if not calls_user(node.op):
                return rebuilt(pulser, node.op, inputs, size)
            run = Run.of(pulse, tracks[0], span, first, lead) if span else Run(1, 0, 1)

            def runs(wire: Wire) -> dict[int, Run]:
                return dict.fromkeys(pulser.time_axes(wire), run)

            def fact(wire: Wire) -> Fact:
                return Fact(wire.dtype, tuple(size if pulser.mentions(n) else pulser.settled(n) for n in wire.shape))

            return on_clip_frames(
                lambda cut: rebuilt(pulser, node.op, cut, run.size(run.count)),
                list(zip(inputs, map(runs, node.inputs), strict=True)),
                [(fact(wire), runs(wire)) for wire in node.outputs],
                run.count if span else has_reached(pulse, first),
            )

        return pulse.once((node, span), build)

    def output(slot: int, pulse: Pulse, span: Span | None = None) -> Wire:
        return outputs(pulse, span)[slot]

    results: list[TimeInvariant | Track] = []
    for wire in node.outputs:
        axes, compute = pulser.time_axes(wire), partial(output, wire.slot)
        if not tracks:
            results.append(pulser.hold(compute, first))
        elif not axes:
            raise Refusal("it mixes results that follow time with results that do not")
        else:
            pulser.require_steady_frames(wire)
            leader = tracks[0]
            length = leader.length if leader.is_merged else wire.shape[axes[0]]
            ready = earliest(track.ready for track in tracks)
            track = Track(wire, axes[0], length, leader.rate, ready, compute, first, leader.outer, leader.inner)
            results.append(_stored(pulser, node, replace(track, alike=min(x.alike for x in tracks), lead=lead), leader))
    return results


def _stored(pulser: Pulser, node: Node[Any], track: Track, source: Track) -> Track:
    """A view shares the history of its source. All else is computed once."""
    op = node.op
    may_copy = isinstance(op, Reshape) and any(
        len(old) > 1 for old, _ in reshape_groups(node.inputs[0].shape, op.shape)
    )
    if isinstance(op, ViewOp) and not may_copy:
        return replace(track, is_view=source.is_view)
    if track.ready is None:
        return track
    return (
        pulser.keep_unless_late(track) if isinstance(op, Elementwise | Reshape | Concat | Pad) else pulser.keep(track)
    )
