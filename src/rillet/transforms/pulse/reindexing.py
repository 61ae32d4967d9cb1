"""Ranges, and the views that re-index time: windows, slices and reshapes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial

from rillet.graph import Dim, Node, dims
from rillet.ops import Concat, Entropy, Iota, Reshape, Slice, Window, Wire, emit
from rillet.ops.functions import concatenate, full, pad, where
from rillet.ops.layers.pointwise import clip
from rillet.transforms.pulse.framewise import followed_axes
from rillet.transforms.pulse.growth import slope
from rillet.transforms.pulse.pulser import Pulser, streams
from rillet.transforms.pulse.tracks import Pulse, Refusal, Span, TimeInvariant, Track, earliest

_LEAST_GAP = 4
"""Taps that lie this many times their own length apart are computed one by one, and the frames between them never."""


@streams(Iota)
def positions(pulser: Pulser, node: Node[Iota]) -> Track | None:
    if not pulser.mentions(node.op.count):
        return None
    rate = pulser.rate(node.op.count)
    return pulser.new_track(node.output, None, lambda pulse, span: pulse.positions(rate, span))


@streams(Entropy)
def one_draw_a_clip(pulser: Pulser, node: Node[Entropy]) -> TimeInvariant:
    return pulser.hold(lambda pulse: _latched(pulse, 0, emit(node.op)), 0)


def _latched(pulse: Pulse, number: int, x: Wire) -> Wire:
    """What `x` was in that pulse."""
    latch = pulse.carry(x.fact)
    latch.following = where(pulse.is_number(number), x, latch.value)
    return latch.following


@streams(Window)
def windows(pulser: Pulser, node: Node[Window]) -> Track | None:
    op, (source,) = node.op, node.inputs
    if not pulser.mentions(source.shape[op.axis]):
        return None
    x, size = pulser.track(source), pulser.fixed(op.size, "the size of its window")
    reach = (size - 1) * op.dilation + 1

    def compute(pulse: Pulse, span: Span) -> Wire:
        tap = Span(span.start * op.stride, (span.frames - 1) * op.stride + 1)
        if x.is_view or op.dilation < _LEAST_GAP * tap.frames:
            frames = pulse.fetch(x, Span(tap.start, tap.frames + reach - 1))
            return frames.windows(op.axis, size, op.stride, op.dilation)
        taps = concatenate([pulse.fetch(x, tap.shifted(i * op.dilation)) for i in range(size)], op.axis)
        return taps.windows(op.axis, size, op.stride, tap.frames)

    return _reindexed(pulser, node.output, x, compute, lambda n: (n - reach) // op.stride + 1)


def _reindexed(
    pulser: Pulser, wire: Wire, x: Track, compute: Callable[[Pulse, Span], Wire], length_rule: Callable[[int], int]
) -> Track:
    track = pulser.new_track(wire, x.ready_after(length_rule), compute, x.first, max(length_rule(x.lead), 0))
    return replace(track, is_view=x.is_view, alike=max(length_rule(x.alike), 1))


@streams(Slice)
def slices(pulser: Pulser, node: Node[Slice]) -> TimeInvariant | Track | None:
    op, (source,) = node.op, node.inputs
    if not pulser.mentions(source.shape[op.axis]):
        return _rows_of_table(pulser, node) if pulser.mentions(op.count) else None
    x = pulser.track(source)
    if slope(op.start, pulser.symbol):
        cause = "it runs backwards in time" if op.step < 0 else "it counts from the end of the clip"
        raise Refusal(cause, "Slice forwards, from a fixed start.")
    start = pulser.fixed(op.start, "the start of its slice", unless_zero=op.count)
    if not slope(op.count, pulser.symbol):
        return first_frames(pulser, x, start, pulser.fixed(op.count, "the length of its slice"), op)

    def compute(pulse: Pulse, span: Span) -> Wire:
        frames = pulse.fetch(x, Span(start + span.start * op.step, (span.frames - 1) * op.step + 1))
        return frames.narrow(op.axis, 0, span.frames, op.step)

    return _reindexed(pulser, node.output, x, compute, lambda n: -((start - n) // op.step))


def _rows_of_table(pulser: Pulser, node: Node[Slice]) -> Track:
    """A row for each frame. A guard keeps the clip within the table, but a pulse may reach past either end."""
    op, table = node.op, pulser[node.inputs[0]]
    if not isinstance(table, TimeInvariant) or pulser.time_axes(node.inputs[0]):
        raise Refusal("it does not keep time on one axis")
    start = pulser.fixed(op.start, "the start of its slice", unless_zero=op.count)

    def compute(pulse: Pulse, span: Span) -> Wire:
        rows, wanted = pulse.held(table), pulse.positions(track.rate, span) * op.step + start
        return rows.take(clip(wanted, 0, rows.shape[op.axis] - 1), op.axis)

    track = pulser.new_track(node.output, None, compute, table.first)
    return track


def first_frames(pulser: Pulser, x: Track, start: int, count: int, op: Slice) -> TimeInvariant:
    """Some frames near the start, which are held from the pulse that brings the last of them."""
    low, high = sorted((start, start + max(count - 1, 0) * op.step))
    number = max(x.pulse_with(high), 0)

    def compute(pulse: Pulse) -> Wire:
        frames = pulse.fetch(x, Span(low - number * x.rate, high - low + 1))
        return _latched(pulse, number, frames.narrow(op.axis, start - low, count, op.step))

    return pulser.hold(compute, number)


@streams(Reshape)
def regroup(pulser: Pulser, node: Node[Reshape]) -> Track | None:
    """Time is merged with, or split from, the axes next to it."""
    (source,), shape, axes = node.inputs, node.op.shape, pulser.time_axes(node.output)
    if None not in followed_axes(pulser, node)[0].values():
        return None
    course = pulser[source]
    x = course if isinstance(course, Track) else pulser.track(source)
    scrambles = Refusal(
        "its reshape spreads each frame over the whole clip, as far as can be proved", "Keep time on its own axis."
    )
    if len(axes) != 1:
        raise scrambles
    (axis,) = axes
    outer = dims.divide_exactly(dims.product(source.shape[: x.axis]) * x.outer, dims.product(shape[:axis]))
    growth = _ratio(dims.product(source.shape[x.axis + 1 :]) * x.inner, dims.product(shape[axis + 1 :]))
    if outer is None or growth is None:
        raise scrambles
    inner, made, taken = growth
    length = dims.divide_exactly(shape[axis], outer * inner)
    if length is None:
        raise scrambles

    def compute(pulse: Pulse, span: Span) -> Wire:
        start, end = span.start // made, -(-span.end // made)
        whole = Span(start * made, (end - start) * made)
        rounds = Span(start * taken, (end - start) * taken)
        parts = [_as_far_as_ready(pulse, phase, rounds) for phase, _ in phases]
        frames = concatenate(parts, x.axis + 1) if phases else pulse.fetch(x, rounds)
        return track.narrow(frames.reshape(track.shape(whole.frames)), whole, span)

    phases = _phases(pulser, x, made) if (taken, outer, inner) == (1, 1, 1) else []
    ready = earliest(phase.ready_after(partial(_in_turn, made, turn)) for phase, turn in phases)
    ready = ready if phases else x.ready_after(lambda n: n // taken * made)
    rate, lead = pulser.rate(length), x.lead // taken * made
    track = Track(node.output, axis, length, rate, ready, compute, x.first, outer, inner, lead=lead)
    return pulser.keep_unless_late(track)


def _phases(pulser: Pulser, x: Track, made: int) -> list[tuple[Track, int]]:
    """If upsampling interleaves tracks of which the earlier are ready sooner: each, and its first frame in a round."""
    node = x.wire.producer
    if not isinstance(node.op, Concat) or node.op.axis != x.axis + 1 or x.is_merged:
        return []
    turns = [dims.divide_exactly(at * made, x.wire.shape[node.op.axis]) for at in node.op.starts(node.input_facts)]
    pairs = zip((pulser[wire] for wire in node.inputs), turns, strict=False)
    phases = [(phase, turn) for phase, turn in pairs if isinstance(phase, Track) and isinstance(turn, int)]
    return phases if len(phases) == len(node.inputs) and phases[0][0].ready != x.ready else []


def _in_turn(made: int, turn: int, rounds: int) -> int:
    return rounds * made + turn


def _as_far_as_ready(pulse: Pulse, x: Track, span: Span) -> Wire:
    """With zeros for the rest."""
    ready = pulse.ready(x.ready, x.rate)
    frames = span.frames if ready is None else min(span.frames, ready - span.start)
    if frames <= 0:
        return full(x.shape(span.frames), 0, x.wire.dtype)
    return pad(pulse.fetch(x, Span(span.start, frames)), x.axis, 0, span.frames - frames)


def _ratio(before: Dim, after: Dim) -> tuple[Dim, int, int] | None:
    """`before / after` as a symbolic factor, or else as a numerator and a denominator."""
    if before == 0 or after == 0:
        return None
    ratio = Fraction(dims.terms_of(before)[0][1], dims.terms_of(after)[0][1])
    if before * ratio.denominator == after * ratio.numerator:
        return 1, ratio.numerator, ratio.denominator
    factor = dims.divide_exactly(before, after)
    return None if factor is None else (factor, 1, 1)
