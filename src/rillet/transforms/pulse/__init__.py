"""Turns a whole-clip graph into one that takes a pulse at a time, with the least delay and the same results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rillet.graph import Graph, Node, ShapeError, StreamError, dims, scope
from rillet.ops import Wire
from rillet.ops.positions import Positions
from rillet.ops.positions.regions import EVERYWHERE
from rillet.ops.positions.rounding import Rounding
from rillet.transforms.declutter import declutter
from rillet.transforms.pulse import edges, recurrences, reindexing
from rillet.transforms.pulse.attention import blockwise, involves_grid
from rillet.transforms.pulse.building import Builder
from rillet.transforms.pulse.declared import as_declared
from rillet.transforms.pulse.framewise import framewise
from rillet.transforms.pulse.growth import for_one_clip, slope
from rillet.transforms.pulse.limits import unmet_guards, within_limits, without_short_clips
from rillet.transforms.pulse.obstacles import Analysis, Obstructed, obstructed
from rillet.transforms.pulse.positional import indexing
from rillet.transforms.pulse.positional.formulas import by_formula
from rillet.transforms.pulse.positional.measures import with_measures_resolved
from rillet.transforms.pulse.positional.rearranging import rearranged
from rillet.transforms.pulse.pulser import RULES, Pulser, StreamValue
from rillet.transforms.pulse.scales import scales_after_windows
from rillet.transforms.pulse.sinks import with_sinks_apart
from rillet.transforms.pulse.tracks import Refusal, TimeInvariant, Track, earliest

__all__ = ["FAMILIES", "pulse"]

FAMILIES = edges, indexing, recurrences, reindexing
"""Importing a family registers its rules."""


def pulse(
    graph: Graph, symbol: str, size: int | None = None, max_length: int | None = None, up_to: int | None = None
) -> Graph:
    """With no `size`, the smallest legal one. The others are as for `Model.pulse`. The result is not decluttered."""
    try:
        return _pulse(graph, symbol, size, max_length, up_to, takes_short_clips=True)
    except Obstructed:
        with suppress(Obstructed, ShapeError, dims.FormulaTooLong):  # the first refusal is in the file's own sizes
            return _pulse(graph, symbol, size, max_length, up_to, takes_short_clips=False)
        raise


def _pulse(
    graph: Graph, symbol: str, size: int | None, max_length: int | None, up_to: int | None, *, takes_short_clips: bool
) -> Graph:
    steps = dims.symbol(symbol)
    positions = Positions(rounding := Rounding(), EVERYWHERE if takes_short_clips else EVERYWHERE.where(steps - 1))
    if (resolved := with_measures_resolved(graph, positions)) is not graph:
        graph = declutter(resolved)
    graph = within_limits(scales_after_windows(graph), symbol, max_length)
    if not takes_short_clips:
        graph, shortest = without_short_clips(graph, symbol)
        graph, positions = declutter(graph), Positions(rounding, EVERYWHERE.where(steps - shortest))
    graph = with_sinks_apart(graph, symbol)
    _check_streamable(graph, symbol)
    smallest = _smallest_pulse(graph, symbol)
    if size is not None and (size < 1 or size % smallest):
        raise StreamError(
            f"cannot stream along {symbol} in pulses of {size}: every layer must get a whole number of frames. "
            f"Legal sizes are the multiples of {smallest}: {smallest}, {2 * smallest}, {3 * smallest} and so on."
        )
    if up_to is not None and up_to < (size or smallest):
        raise StreamError(f"cannot stream along {symbol} in steps of up to {up_to}: one pulse is {size or smallest}.")
    pulser = Pulser(symbol, size or smallest, graph.guards, positions, caches=bool(max_length))
    limits = unmet_guards(graph, symbol)
    outputs = None
    with graph.scope(), suppress(Refusal):
        outputs = None if graph.binders or limits else _analyse(pulser, graph)
    if outputs is None:
        with graph.scope():
            again = Pulser(symbol, pulser.size, graph.guards, positions, caches=pulser.caches)
            raise obstructed(again, graph, Analysis(_entering, _courses, _leaving), limits)
    builder = Builder(pulser, graph, outputs, rounding)
    return builder.graph(1) if up_to is None else builder.with_bursts(up_to // pulser.size)


def _check_streamable(graph: Graph, symbol: str) -> None:
    if graph.states:
        raise StreamError("this model carries state already. Pulse the whole-clip model that it was made from.")
    sizes = [dim for wire in graph.inputs for dim in wire.shape]
    if symbol not in dims.symbols_of(*sizes):
        shapes = ", ".join(f'"{name}" [{wire.fact}]' for name, wire in graph.fed.items())
        raise StreamError(
            f"cannot stream along {symbol}: no input has that size. The inputs are {shapes}. "
            f"Name the time axis when loading, as in inputs={_example_inputs(graph, symbol)}."
        )
    if not any(isinstance(dims.divide_exactly(dim, dims.symbol(symbol)), int) for dim in sizes if dim != 0):
        raise StreamError(f"cannot stream along {symbol}: one input's length must be {symbol} or a multiple of it.")


def _smallest_pulse(graph: Graph, symbol: str) -> int:
    sizes = {dim for node in graph.nodes for wire in node.outputs for dim in wire.shape}
    alone = (for_one_clip(dim, symbol) for dim in sizes)
    return math.lcm(*(growth.denominator for dim in alone if (growth := slope(dim, symbol))))


def _analyse(pulser: Pulser, graph: Graph) -> dict[str, Track]:
    """Give every wire its course, and return those of the outputs."""
    for node in graph.nodes:
        pulser.courses.update(zip(node.outputs, _courses(pulser, graph, node), strict=True))
    for wire in graph.inputs + graph.outputs:
        if isinstance(course := pulser.courses[wire], Refusal):
            raise course
    return {name: _leaving(pulser, wire) for name, wire in graph.results.items()}


def _courses(pulser: Pulser, graph: Graph, node: Node[Any]) -> list[StreamValue]:
    with scope.origin(node.origin):
        if pulser.caches and node.inputs and len(node.outputs) == 1 and pulser.time_axes(node.output):
            with suppress(Refusal):  # a formula needs no state, so the stream can rewind
                if course := by_formula(pulser, node.output):
                    return [course]
        try:
            return [_entering(pulser, node.output)] if node.outputs[0] in graph.inputs else _follow(pulser, node)
        except Refusal as refusal:
            return [_as_a_whole(pulser, wire) or refusal for wire in node.outputs]


def _leaving(pulser: Pulser, wire: Wire) -> Track:
    axes, course, way_out = pulser.time_axes(wire), pulser[wire], "Leave it out of the model's outputs."
    for length in (dim for dim in wire.shape if pulser.symbol in dims.symbols_of(dim) and not axes):
        raise Refusal(f"this output's length, {length}, stops growing with the clip", "Take the limit off its length.")
    if len(axes) != 1:
        raise Refusal(f"this output has {'more than one' if axes else 'no'} time axis", way_out)
    if isinstance(course, Track) and course.is_merged:
        raise Refusal("this output has time merged with another axis", "Keep time on its own axis.")
    track = pulser.track(wire)
    return track.held_back_to(earliest([track.ready, track.rate, pulser.certain(track.length)]))


def _entering(pulser: Pulser, wire: Wire) -> TimeInvariant | Track:
    if not pulser.time_axes(wire):
        return pulser.hold(lambda pulse: pulse.fed[wire])
    track = pulser.new_track(wire, None, lambda pulse, span: pulse.fed[wire])
    return pulser.keep(replace(track, ready=track.rate))


def _follow(pulser: Pulser, node: Node[Any]) -> list[StreamValue]:
    if involves_grid(pulser, node):
        return [blockwise(pulser, node)]
    found = RULES.get(type(node.op), as_declared)(pulser, node)
    if found is None:
        return [*framewise(pulser, node)]
    return [*found] if isinstance(found, Sequence) else [found]


def _as_a_whole(pulser: Pulser, wire: Wire) -> StreamValue | None:
    """For a wire that does not stream node by node. If this fails too, the first refusal tells the user more."""
    for rule in (by_formula, rearranged):
        with suppress(Refusal):
            if course := rule(pulser, wire):
                return course
    return None


def _example_inputs(graph: Graph, symbol: str) -> str:
    """A guess: time is the last symbolic axis, or else the longest, of the input with the most axes."""
    name, shape = max(
        ((name, wire.shape) for name, wire in graph.fed.items()), key=lambda x: len(x[1]), default=("x", ())
    )
    sizes = [str(dim) if isinstance(dim, int) else "?" for dim in shape] or ["?"]
    lengths = [dim if isinstance(dim, int) else math.inf for dim in shape] or [0]
    sizes[max(reversed(range(len(sizes))), key=lengths.__getitem__)] = symbol
    return f'{{"{name}": "{",".join(sizes)}"}}'
