"""Gathers and scatters along time, whose indices stay within a bounded reach of their own position."""

from __future__ import annotations

from operator import itemgetter

from rillet.graph import Dim, Node, Shape, dims
from rillet.graph.facts import I64
from rillet.ops import Gather, Scatter, Wire, emit, from_sizes
from rillet.ops.functions import pad, where
from rillet.ops.layers.pointwise import clip
from rillet.ops.positions import Region, Tree
from rillet.ops.positions.analysis import is_exact
from rillet.ops.positions.movement import broadcast_from
from rillet.ops.positions.regions import flattened
from rillet.ops.positions.trees import bind, mapped, pieces, unflattened
from rillet.transforms.pulse.positional.reach import Coordinates, Reach, horizon
from rillet.transforms.pulse.pulser import Pulser, streams
from rillet.transforms.pulse.tracks import Pulse, Refusal, Span, Track, along, earliest

_CLAMP = "Clamp them, or pad the clip first."


@streams(Gather)
def gathering(pulser: Pulser, node: Node[Gather]) -> Track | None:
    (data, indices), axis = node.inputs, node.op.axis
    if not pulser.mentions(data.shape[axis]):
        return None
    if not pulser.time_axes(indices):
        raise Refusal(
            "it picks a few frames, from anywhere in the clip as far as can be proved", "Slice from a fixed start."
        )
    x, index, formula = pulser.track(data), pulser.track(indices), pulser.positions.formula(indices)
    found = list(pieces(formula.tree, formula.region))
    reach = Reach(((part, formula.position[index.axis], at) for part, at in found), index.rate, x.rate)
    if not all(part.proves(at) for part, at in found):
        raise Refusal("its indices may be negative, and so wrap round to the end of the clip", _CLAMP)
    is_in_range = all(part.proves(x.length - 1 - at) for part, at in found)
    x_ready = x.ready if is_in_range else earliest([x.ready, pulser.certain(x.length)])

    def compute(pulse: Pulse, span: Span) -> Wire:
        positions, held = pulse.fetch(index, span), reach.source_of(span, pulse.ready(x.ready, x.rate))
        local = clip(positions - from_sizes(pulse.number * x.rate + held.start), 0, held.frames - 1)
        if not is_in_range:  # the whole clip would fail, so the pulse must
            is_past_end = pulse.masked(index, span, positions >= from_sizes(pulse.size(x.length)), 0)
            local = where(is_past_end, held.frames, local)
        return emit(node.op, pulse.fetch(x, held), local)

    ready = earliest([index.ready, reach.served(x_ready)])
    return pulser.keep_unless_late(pulser.new_track(node.output, ready, compute, max(x.first, index.first)))


@streams(Scatter)
def scattering(pulser: Pulser, node: Node[Scatter]) -> Track | None:
    """Each span takes the updates that can reach it. Those that miss it land in one spare frame."""
    axis = node.op.axis
    if not pulser.mentions(node.output.shape[axis]):
        return None
    if pulser.time_axes(node.inputs[2]) != [axis]:
        raise Refusal("it puts a few frames at places in the whole clip")
    x, updates = (course if isinstance(course := pulser[w], Track) else pulser.track(w) for w in node.inputs[::2])
    coordinates, region, targets = _targets(pulser, node, x, updates)
    time = coordinates.position[axis + 1]
    reach = Reach(((part, at[1], time) for part, at in pieces(targets, region)), x.rate, updates.rate)
    known = (horizon(pulser, mapped(targets, itemgetter(i)), region, time, updates.rate) for i in range(3))
    updates_ready = earliest([updates.ready, pulser.certain(updates.length), *known])

    def compute(pulse: Pulse, span: Span) -> Wire:
        held = reach.source_of(span, pulse.ready(updates_ready, updates.rate))
        build, start = coordinates.builder(pulser, pulse, {axis + 1: held}), pulse.number * x.rate + span.start
        frame = build.tree(mapped(targets, lambda at: at[1] - start), I64)
        is_real = along(pulse.inside(updates.rate, updates.length, held), axis + 1, len(coordinates.shape))
        frame = where(is_real & (frame >= 0) & (frame < span.frames), frame, span.frames)
        sizes = x.outer, span.frames + 1, x.inner
        local = frame * x.inner + build.tree(mapped(targets, lambda at: flattened((at[0], 0, at[2]), sizes)), I64)
        before, after = local.shape[:axis], local.shape[axis + 3 :]
        local = local.broadcast_to((*before, updates.outer, held.frames, updates.inner, *after))
        local = local.reshape((*before, updates.shape(held.frames)[axis], *after))
        split, along_time = x.split(pulse.fetch(x, span), span.frames)
        wider = pad(split, along_time, 0, 1).reshape(x.shape(span.frames + 1))
        result = emit(node.op, wider, local, pulse.fetch(updates, held))
        return x.narrow(result, Span(span.start, span.frames + 1), span)

    ready, first = earliest([x.ready, reach.served(updates_ready)]), max(x.first, updates.first)
    return pulser.keep(Track(node.output, axis, x.length, x.rate, ready, compute, first, x.outer, x.inner))


def _targets(pulser: Pulser, node: Node[Scatter], x: Track, updates: Track) -> tuple[Coordinates, Region, Tree[Shape]]:
    """Where each update goes, as (outer, frame, inner). Its own coordinates have the axis split in those three too."""
    axis, indices = node.op.axis, node.inputs[1]
    parts = updates.outer, updates.length, updates.inner
    shape = (*indices.shape[:axis], *parts, *indices.shape[axis + 1 :])
    region, position = pulser.positions.assumed.with_axes(shape)
    flat = flattened(position[axis : axis + 3], map(region.simplified, parts))
    index = pulser.positions.at(broadcast_from(indices, (*position[:axis], flat, *position[axis + 3 :])), region)
    if not is_exact(index):
        raise Refusal("the places that it writes do not follow from positions alone", "Compute them from arange.")
    sizes = tuple(map(region.simplified, (x.outer, x.length, x.inner)))

    def target(at: Dim, part: Region) -> Tree[Shape]:
        if not part.proves(at):
            raise Refusal("its indices may be negative, and so wrap round to the end of the clip", _CLAMP)
        if not part.proves(dims.product(sizes) - 1 - at):
            raise Refusal("its indices may lie past the end of the clip", _CLAMP)
        return unflattened(part, at, sizes)

    return Coordinates(position, shape, {axis + 1: updates.rate}), region, bind(index, region, target)
