"""Turns a whole-clip graph into one that takes a pulse at a time, with the least delay and the same results."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rillet.graph import Fact, Graph, Node, Scope, StreamError, dims, scope
from rillet.graph.facts import I64
from rillet.graph.graph import ancestry
from rillet.graph.streaming import LENGTH, POSITION, Pulsing, State, Timeline
from rillet.ops import Wire, placeholder
from rillet.ops.functions import measure, where
from rillet.ops.positions import Positions
from rillet.ops.positions.rounding import Rounding
from rillet.transforms.declutter import declutter
from rillet.transforms.pulse import edges, recurrences, reindexing
from rillet.transforms.pulse.attention import blockwise, involves_grid
from rillet.transforms.pulse.frames import FAR, HistoryAnalysis, Running
from rillet.transforms.pulse.framewise import framewise
from rillet.transforms.pulse.growth import slope
from rillet.transforms.pulse.limits import as_limits, excess, unmet_guards, within_limits
from rillet.transforms.pulse.masks import OUTWEIGHED
from rillet.transforms.pulse.obstacles import Analysis, Obstacle, Obstructed, obstructed
from rillet.transforms.pulse.positional import indexing
from rillet.transforms.pulse.positional.formulas import by_formula
from rillet.transforms.pulse.positional.measures import with_measures_resolved
from rillet.transforms.pulse.positional.rearranging import rearranged
from rillet.transforms.pulse.pulser import RULES, Pulser, StreamValue
from rillet.transforms.pulse.scales import scales_after_windows
from rillet.transforms.pulse.tracks import Carried, Pulse, Refusal, TimeInvariant, Track, earliest

__all__ = ["FAMILIES", "pulse"]

FAMILIES = edges, indexing, recurrences, reindexing
"""Importing a family registers its rules."""

_MOST_ELEMENTS = 1 << 31
"""Of an input in one pulse, or of one history."""


def pulse(graph: Graph, symbol: str, size: int | None = None, max_length: int | None = None) -> Graph:
    """With no `size`, the smallest legal one. `max_length` limits the clip. The result is not decluttered."""
    positions = Positions(rounding := Rounding())
    if (resolved := with_measures_resolved(graph, positions)) is not graph:
        graph = declutter(resolved)
    graph = within_limits(scales_after_windows(graph), symbol, max_length)
    _check_streamable(graph, symbol)
    smallest = _smallest_pulse(graph, symbol)
    if size is not None and (size < 1 or size % smallest):
        raise StreamError(
            f"cannot stream along {symbol} in pulses of {size}: every layer must get a whole number of frames. "
            f"Legal sizes are the multiples of {smallest}: {smallest}, {2 * smallest}, {3 * smallest} and so on."
        )
    pulser = Pulser(symbol, size or smallest, graph.guards, positions, caches=bool(max_length))
    limits = unmet_guards(graph, symbol)
    outputs = None
    with graph.scope(), suppress(Refusal):
        outputs = None if graph.binders or limits else _analyse(pulser, graph)
    if outputs is None:
        with graph.scope():
            again = Pulser(symbol, pulser.size, graph.guards, positions, caches=pulser.caches)
            raise obstructed(again, graph, Analysis(_entering, _courses, _leaving), limits)
    with Scope(guard for guard in graph.guards if symbol not in guard.symbols) as building:
        building.avoid(name for node in graph.walk() for name in node.op.binds)
        return _build(pulser, graph, outputs, rounding)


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
    alone = (dims.substitute(dim, dict.fromkeys(dims.symbols_of(dim) - {symbol}, 1)) for dim in sizes)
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
    rule = RULES.get(type(node.op))
    found = rule(pulser, node) if rule else None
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


def _build(pulser: Pulser, graph: Graph, outputs: Mapping[str, Track], rounding: Rounding) -> Graph:
    symbol = pulser.symbol
    streamed = {name: track for name, wire in graph.fed.items() if isinstance(track := pulser[wire], Track)}
    fed = {
        wire: placeholder(
            name, Fact(wire.dtype, streamed[name].shape(streamed[name].rate)) if name in streamed else wire.fact
        )
        for name, wire in graph.fed.items()
    }
    with Scope(nested=True):
        _compute(survey := HistoryAnalysis(symbol, fed), pulser, outputs)
    _check_sizes(symbol, {track: track.rate for track in streamed.values()} | survey.depths)

    position, length = (placeholder(State(name).input_name, Fact(I64, ())) for name in (POSITION, LENGTH))
    steps = where(length > 0, length - 1, position * pulser.size + FAR)
    running = Running(symbol, position, measure(steps), fed, survey.depths)
    results = _compute(running, pulser, outputs)
    checks = running.checks(OUTWEIGHED)
    guards = tuple(dict.fromkeys(pulser.guards + rounding.guards + as_limits(rounding.positional, symbol)))
    over = excess(guards, symbol, where(length > 0, length - 1, (position + 1) * pulser.size))
    carried = [
        Carried(State(POSITION), position, position, position + 1 + over if over else position + 1),
        Carried(State(LENGTH), length, length, length),
        *_needed(running.carried, [*results.values(), *(state.following for state in checks)]),
        *checks,
    ]
    closed = Graph.close(
        [*fed.values(), *(state.input for state in carried)],
        results | {state.state.output_name: state.following for state in carried},
    )
    checked = dict.fromkeys(Timeline(0, x.rate, max(-x.newest.start, 0), x.length) for x in pulser.checked)
    pulsing = Pulsing(symbol, pulser.size, _timelines(streamed), _timelines(outputs), guards, tuple(checked))
    return replace(closed, states=tuple(state.state for state in carried), pulsing=pulsing)


def _needed(carried: Sequence[Carried], results: Iterable[Wire]) -> list[Carried]:
    """The states that some result comes to depend on."""
    reached: set[Node[Any]] = set()
    while fresh := ancestry(results, lambda node: node not in reached):
        reached.update(fresh)
        results = [state.following for state in carried if state.input.producer in reached]
    return [state for state in carried if state.input.producer in reached]


def _compute(pulse: Pulse, pulser: Pulser, outputs: Mapping[str, Track]) -> dict[str, Wire]:
    for item in pulser.schedule:  # in order, so that no fetch recurses far
        pulse.held(item) if isinstance(item, TimeInvariant) else pulse.compute(item)
    return {
        name: pulse.masked(track, track.newest, pulse.fetch(track, track.newest), 0, end=False)
        for name, track in outputs.items()
    }


def _timelines(tracks: Mapping[str, Track]) -> dict[str, Timeline]:
    return {name: Timeline(x.axis, x.rate, -x.newest.start, x.length) for name, x in tracks.items()}


def _check_sizes(symbol: str, frames: Mapping[Track, int]) -> None:
    for track, count in frames.items():
        if dims.lower_bound(dims.product(track.shape(count))) > _MOST_ELEMENTS:
            cause = f"it would hold {count} frames, which is over the limit of {_MOST_ELEMENTS} elements"
            way_out = "Use a smaller pulse, or a shorter window."
            raise Obstructed(symbol, [Obstacle(track.wire.producer.origin, cause, way_out)])


def _example_inputs(graph: Graph, symbol: str) -> str:
    """A guess: time is the last symbolic axis, or else the longest, of the input with the most axes."""
    name, shape = max(
        ((name, wire.shape) for name, wire in graph.fed.items()), key=lambda x: len(x[1]), default=("x", ())
    )
    sizes = [str(dim) if isinstance(dim, int) else "?" for dim in shape] or ["?"]
    lengths = [dim if isinstance(dim, int) else math.inf for dim in shape] or [0]
    sizes[max(reversed(range(len(sizes))), key=lengths.__getitem__)] = symbol
    return f'{{"{name}": "{",".join(sizes)}"}}'
