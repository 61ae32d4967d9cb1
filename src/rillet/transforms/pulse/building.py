"""From the analysis of a whole-clip graph to the graph of one pulse, and to those of bursts of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rillet.graph import Fact, Graph, Node, Scope, dims
from rillet.graph.facts import I64
from rillet.graph.graph import ancestry
from rillet.graph.streaming import LENGTH, POSITION, Pulsing, State, Timeline
from rillet.ops import Wire, placeholder
from rillet.ops.functions import measure, where
from rillet.ops.positions.rounding import Rounding
from rillet.transforms.pulse.frames import FAR, HistoryAnalysis, Running
from rillet.transforms.pulse.limits import as_limits, excess
from rillet.transforms.pulse.masks import OUTWEIGHED
from rillet.transforms.pulse.obstacles import Obstacle, Obstructed
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import Carried, Pulse, TimeInvariant, Track

_MOST_ELEMENTS = 1 << 31
"""Of an input in one pulse, or of one history."""
_BURSTS = 4, 16, 64
"""Pulses at once. Each size costs a compile, and the layers of a longer one would leave the first-level cache."""


class Builder:
    def __init__(self, pulser: Pulser, whole: Graph, outputs: Mapping[str, Track], rounding: Rounding) -> None:
        self._pulser, self._whole, self._outputs, self._rounding = pulser, whole, outputs, rounding
        self._streamed = {name: track for name, wire in whole.fed.items() if isinstance(track := pulser[wire], Track)}
        self._depths: dict[Track, int] = {}
        """Of the histories, as a single pulse needs them."""

    def with_bursts(self, most: int) -> Graph:
        """The graph of one pulse, for steps of up to `most`. A burst that would need other states is left out."""
        single = self.graph(1)
        assert single.pulsing
        _check_sizes(self._pulser.symbol, {track: track.rate * most for track in self._streamed.values()})
        counts = {min(count, most) for count in _BURSTS} - {1}
        bursts = {count: self.graph(count) for count in sorted(counts) if self._suffices_for(count)}
        alike = {count: same for count, burst in bursts.items() if (same := _with_states_of(single, burst))}
        return replace(single, pulsing=replace(single.pulsing, most=most), bursts=alike)

    def graph(self, count: int) -> Graph:
        """For so many pulses at once. That of one must be built first."""
        pulser, symbol = self._pulser, self._pulser.symbol
        if count == 1:
            self._depths = self._histories(1)
            _check_sizes(symbol, {track: track.rate for track in self._streamed.values()} | self._depths)
        with self._scope() as building:
            building.avoid(name for node in self._whole.walk() for name in node.op.binds)
            fed = self._fed(count)
            position, length = (placeholder(State(name).input_name, Fact(I64, ())) for name in (POSITION, LENGTH))
            steps = where(length > 0, length - 1, position * pulser.size + FAR)
            running = Running(symbol, position, measure(steps), fed, self._depths, count)
            results = _compute(running, pulser, self._outputs)
            checks = running.checks(OUTWEIGHED)
            rounding = self._rounding.guards + as_limits(self._rounding.positional, symbol)
            guards, following = tuple(dict.fromkeys(pulser.guards + rounding)), position + count
            over = excess(guards, symbol, where(length > 0, length - 1, following * pulser.size))
            carried = [
                Carried(State(POSITION), position, position, following + over if over else following),
                Carried(State(LENGTH), length, length, length),
                *_needed(running.carried, [*results.values(), *(state.following for state in checks)]),
                *checks,
            ]
            closed = Graph.close(
                [*fed.values(), *(state.input for state in carried)],
                results | {state.state.output_name: state.following for state in carried},
            )
        checked = dict.fromkeys(Timeline(0, x.rate, max(-x.newest.start, 0), x.length) for x in pulser.checked)
        lines = _timelines(self._streamed), _timelines(self._outputs)
        firsts = (course.first for course in pulser.courses.values() if isinstance(course, Track | TimeInvariant))
        pulsing = Pulsing(symbol, pulser.size, *lines, guards, tuple(checked), None, max(running.settling, *firsts))
        return replace(closed, states=tuple(state.state for state in carried), pulsing=pulsing)

    def _scope(self) -> Scope:
        return Scope(guard for guard in self._whole.guards if self._pulser.symbol not in guard.symbols)

    def _fed(self, count: int) -> dict[Wire, Wire]:
        shapes = {name: track.shape(track.rate * count) for name, track in self._streamed.items()}
        return {x: placeholder(name, Fact(x.dtype, shapes.get(name, x.shape))) for name, x in self._whole.fed.items()}

    def _histories(self, count: int) -> dict[Track, int]:
        with self._scope():
            survey = HistoryAnalysis(self._pulser.symbol, self._fed(count), count)
            _compute(survey, self._pulser, self._outputs)
        return survey.depths

    def _suffices_for(self, count: int) -> bool:
        return all(depth <= self._depths.get(track, 0) for track, depth in self._histories(count).items())


def _with_states_of(single: Graph, burst: Graph) -> Graph | None:
    """None unless it made the same states in the same order, which shows that they mean the same."""
    made = ([(state.name, old.fact) for state, old, _ in graph.carried] for graph in (single, burst))
    return replace(burst, states=single.states) if next(made) == next(made) else None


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
        name: pulse.masked(track, pulse.newest(track), pulse.fetch(track, pulse.newest(track)), 0, end=False)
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
