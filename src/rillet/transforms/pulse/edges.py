"""What is joined to the ends of a clip: padding, and concatenation along time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from rillet.graph import Dim, Node, dims
from rillet.ops import Broadcast, Concat, Pad, Reshape, Slice, Wire
from rillet.ops.functions import maximum, minimum, where
from rillet.ops.layers.pointwise import clip
from rillet.transforms.pulse.growth import slope, steady
from rillet.transforms.pulse.pulser import Pulser, StreamValue, streams
from rillet.transforms.pulse.reindexing import first_frames
from rillet.transforms.pulse.tracks import ALWAYS, Pulse, Refusal, Span, TimeInvariant, Track, along, earliest


@streams(Pad)
def padding(pulser: Pulser, node: Node[Pad]) -> Track | None:
    op, (source,) = node.op, node.inputs
    if not pulser.mentions(source.shape[op.axis]):
        return None
    if op.mode == "wrap":
        raise Refusal("its padding wraps one end of the clip round to the other", "Pad with zeros or the edge.")
    x, before = pulser.track(source), pulser.fixed(op.before, "its padding in front")
    if slope(op.after, pulser.symbol) != 0:
        raise Refusal("its padding depends on the clip's length", "Pad by a fixed number of frames.")
    if op.mode != "constant":
        return _repeating_frames(pulser, node, x, before)
    filled = pulser.filled(x, op.value, end=op.after != 0)
    track = pulser.new_track(
        node.output,
        filled.ready_after(lambda n: n + before),
        lambda pulse, span: pulse.fetch(filled, span.shifted(-before)),
        filled.first,
        filled.lead + before,
    )
    return replace(track, is_view=filled.is_view)


def _repeating_frames(pulser: Pulser, node: Node[Pad], x: Track, before: int) -> Track:
    reflects, after = node.op.mode == "reflect", dims.upper_bound(node.op.after)
    if not isinstance(after, int):
        after = pulser.extent(node.op.after, "its padding")[1]
    back, ahead = (1 + reflects) * after, (1 + reflects) * before

    def compute(pulse: Pulse, span: Span) -> Wire:
        positions, last = pulse.positions(x.rate, span, before), pulse.size(x.length) - 1
        if before:
            positions = abs(positions) if reflects else maximum(positions, 0)
        if after:
            positions = minimum(positions, 2 * last - positions if reflects else last)
        return pulse.gather(x, positions, Span(span.start - before - back, back + span.frames + ahead))

    ready = earliest([x.ready, pulser.certain(x.length) if after else None])
    first = x.pulse_with(before * reflects) if before else x.first
    track = pulser.new_track(
        node.output, None if ready is None else ready + before, compute, first, 0 if before else x.lead
    )
    return track if reflects else replace(track, alike=before + x.alike)


@dataclass(frozen=True)
class _Piece:
    """One input of a concatenation, addressed by the positions of the result."""

    compute: Callable[[Pulse, Span], Wire]
    ready: int | None = None
    first: int = ALWAYS
    alike: int = 1
    lead: int = 0


@streams(Concat)
def concatenation(pulser: Pulser, node: Node[Concat]) -> Track | None:
    axis = node.op.axis
    length = node.output.shape[axis]
    if not pulser.mentions(length):
        return None
    placed = zip(node.inputs, node.op.starts(node.input_facts), strict=True)
    parts = [(wire, start) for wire, start in placed if wire.shape[axis] != 0]
    growing = [i for i, (wire, _) in enumerate(parts) if slope(wire.shape[axis], pulser.symbol) != 0]
    if len(growing) != 1:
        raise Refusal("it puts one whole clip after another, or parts that grow with it", "Join them on another axis.")
    rate = pulser.rate(length)
    pieces = [
        _body(pulser, wire, start) if i in growing else _margin(pulser, wire, axis, start, rate, parts[growing[0]][0])
        for i, (wire, start) in enumerate(parts)
    ]

    def compute(pulse: Pulse, span: Span) -> Wire:
        result = pieces[-1].compute(pulse, span)
        for piece, (_, end) in reversed(list(zip(pieces, parts[1:], strict=False))):
            is_its_turn = along(pulse.is_before(rate, span, end), axis, result.rank)
            result = where(is_its_turn, piece.compute(pulse, span), result)
        return result

    body_end = pulser.certain(parts[growing[0] + 1][1]) if parts[growing[0] + 1 :] else None
    ready = earliest([body_end, *(piece.ready for piece in pieces)])
    alike = pieces[0].alike + (growing == [1] and _repeats_start(pulser, parts[0][0], parts[1][0], axis))
    late = [dims.lower_bound(at) + p.lead for p, (_, at) in zip(pieces, parts, strict=True) if p.first != ALWAYS]
    first, lead = max(piece.first for piece in pieces), int(max(min(late, default=0), 0))
    return replace(pulser.new_track(node.output, ready, compute, first, lead), alike=alike)


def _repeats_start(pulser: Pulser, margin: Wire, body: Wire, axis: int) -> bool:
    frame = _repeated_frame(pulser, margin, axis)
    cut = frame.producer if frame else None
    return cut is not None and isinstance(cut.op, Slice) and cut.inputs == (body,) and cut.op.start == 0


def _body(pulser: Pulser, wire: Wire, start: Dim) -> _Piece:
    x, offset = pulser.track(wire), pulser.fixed(start, "the length of what it puts in front")
    ready = x.ready_after(lambda n: n + offset)
    return _Piece(lambda pulse, span: pulse.fetch(x, span.shifted(-offset)), ready, x.first, lead=x.lead)


def _margin(pulser: Pulser, wire: Wire, axis: int, start: Dim, rate: int, body: Wire) -> _Piece:
    """A few frames before or after the clip: fixed ones, its first ones, or its last ones.

    After it, their number may vary, as when they fill it up to a multiple.
    """
    count = pulser.extent(wire.shape[axis], "the length of what it joins to the clip")[1]
    source = _repeated_frame(pulser, wire, axis)
    if isinstance(op := (source or wire).producer.op, Slice) and op.axis == axis:
        (whole,), step = (source or wire).producer.inputs, 0 if source else op.step
        if slope(op.start, pulser.symbol):
            return _tail(pulser, pulser.track(whole), op.start, step, count, start, rate)
        if whole is body and not pulser.mentions(start):
            first = pulser.fixed(op.start, "the start of its slice")
            return _head(pulser.track(whole), first, step, count, pulser.fixed(start, "its place"))
    held: StreamValue
    if not source and isinstance(op, Slice) and wire.producer.inputs == (body,) and pulser.mentions(op.count):
        held = first_frames(pulser, pulser.track(body), pulser.fixed(op.start, "the start of its slice"), count, op)
    else:
        held = pulser[wire]
    assert isinstance(held, TimeInvariant)

    def compute(pulse: Pulse, span: Span) -> Wire:
        frames = pulse.held(held)
        return frames.take(clip(pulse.positions(rate, span, start), 0, frames.shape[axis] - 1), axis)

    return _Piece(compute, first=held.first)


def _repeated_frame(pulser: Pulser, wire: Wire, axis: int) -> Wire | None:
    """The one frame that `wire` repeats along the axis, as Expand and Tile do."""

    def sizes(x: Wire) -> list[Dim]:
        return [steady(dim, pulser.symbol) for dim in x.shape]

    def unreshaped(x: Wire) -> Wire:
        while isinstance(x.producer.op, Reshape) and _same_but_for_ones(sizes(x), sizes(x.producer.inputs[0])):
            (x,) = x.producer.inputs
        return x

    spread = unreshaped(wire)
    if not isinstance(spread.producer.op, Broadcast):
        return None
    (one,) = spread.producer.inputs
    stretched = [i for i, (a, b) in enumerate(zip(sizes(one), sizes(spread), strict=True)) if a != b]
    frame, shape = unreshaped(one), sizes(wire)
    is_along_axis = len(stretched) == 1 and _same_but_for_ones(sizes(spread)[: stretched[0]], shape[:axis])
    return frame if is_along_axis and sizes(frame) == [*shape[:axis], 1, *shape[axis + 1 :]] else None


def _same_but_for_ones(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return [dim for dim in a if dim != 1] == [dim for dim in b if dim != 1]


def _head(x: Track, source: int, step: int, count: int, start: int) -> _Piece:
    """Read from the clip's own history, which costs less than holding a copy."""
    first = x.pulse_with(max(source, source + (count - 1) * step))
    piece = _copying(x, source, step, count, start, x.rate, [Fraction(source - start)])
    return replace(piece, ready=None, first=first, alike=1 if step else count)


def _tail(pulser: Pulser, x: Track, source: Dim, step: int, count: int, start: Dim, rate: int) -> _Piece:
    if slope(shift := source * rate - start * x.rate, pulser.symbol) != 0:
        raise Refusal("it puts the end of the clip in front", "Pad with zeros or the first frame.")
    shifts = pulser.extent(shift, "the place of the frames that it repeats")
    return _copying(x, source, step, count, start, rate, [Fraction(bound, rate) for bound in shifts])


def _copying(x: Track, source: Dim, step: int, count: int, start: Dim, rate: int, shifts: Sequence[Fraction]) -> _Piece:
    """Position `start + i`, at `rate`, is frame `source + i * step` of `x`.

    `shifts` bound how many frames of `x` lie between the time of `start` and `source`.
    """
    scale = Fraction(x.rate, rate)
    ends = [shift + (step - scale) * i for shift in shifts for i in (0, count - 1)]
    low, high = min(ends), max(ends)

    def compute(pulse: Pulse, span: Span) -> Wire:
        positions = pulse.positions(rate, span, start) * step + pulse.size(source)
        first, last = math.floor(span.start * scale + low), math.floor((span.end - 1) * scale + high)
        return pulse.gather(x, positions, Span(first, last - first + 1))

    return _Piece(compute, x.ready_after(lambda n: math.ceil((n - high) / scale)), x.first)
