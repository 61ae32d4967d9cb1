"""Wires with an axis of relative positions, such as attention's product of the queries with a position table.

That axis has some `2*T - 1` entries, and entry `T - 1 + d` belongs to the distance `d` from query to key. A pulse
needs only the distances within its band. So the index is put into the formulas that the axis comes from, where the
clip's length cancels, and the operators after those run on that many entries.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from rillet.graph import Dim, Node, dims
from rillet.graph.facts import I64
from rillet.ops import Concat, Gather, Pad, Slice, Wire
from rillet.ops.functions import arange, where
from rillet.ops.layers.pointwise import clip
from rillet.ops.positions import Region
from rillet.ops.positions.analysis import is_exact, symbols_in
from rillet.ops.positions.building import Builder
from rillet.ops.positions.movement import Element
from rillet.ops.positions.trees import mapped, pieces
from rillet.transforms.pulse.framewise import followed_axes, rebuilt, require_no_length
from rillet.transforms.pulse.hosts import calls_user
from rillet.transforms.pulse.positional.formulas import can_build
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import ALWAYS, Pulse, Refusal, Span, TimeInvariant, Track, along, earliest

DISTANCE = dims.symbol("#distance", signed=True)

Compute: TypeAlias = Callable[[Pulse, Span, Span], Wire]
"""For a span of queries and one of distances."""

_NOT_RELATIVE = "its relative positions depend on the clip's length"


class ByDistance:
    def __init__(self, pulser: Pulser) -> None:
        self._pulser = pulser
        self._computes: dict[tuple[Wire, int, Dim, Region], Compute] = {}
        self.ready: int | None = None
        """Of the queries."""
        self.first = ALWAYS

    def along(self, wire: Wire, axis: int, index: Dim, region: Region) -> Compute:
        """The entries of one axis at `index`, which mentions `DISTANCE`. Any other time axis follows the queries."""
        key = wire, axis, index, region
        if key not in self._computes:
            compute = self._find(*key)
            self._computes[key] = lambda pulse, *spans: pulse.once((self, key, spans), partial(compute, pulse, *spans))
        return self._computes[key]

    def _find(self, wire: Wire, axis: int, index: Dim, region: Region) -> Compute:
        pulser, node = self._pulser, wire.producer
        if not pulser.mentions(wire.shape[axis]):
            if pulser.symbol in dims.symbols_of(index):
                raise Refusal(_NOT_RELATIVE)
            return partial(self._looked_up, self._whole(wire), axis, index)
        position = []
        for own, size in enumerate(wire.shape):
            region, coordinate = (region, index) if own == axis else region.with_axis(size)
            position.append(coordinate)
        element = Element(wire, tuple(position))
        if pulser.time_axes(wire) == [axis] and pulser.positions.is_positional(wire):
            tree = pulser.positions.at(element, region)
            if pulser.symbol not in symbols_in(tree) and can_build(pulser, tree, region):
                return lambda pulse, *spans: self._spread(
                    wire, axis, self._builder(element, axis, spans[1]).tree(tree, wire.dtype), *spans
                )
        if isinstance(node.op, Slice | Concat | Pad | Gather) and node.op.axis == axis:
            return self._moved(element, axis, region)
        return self._framewise(node, axis, index, region)

    def _whole(self, wire: Wire) -> Callable[[Pulse, Span], Wire]:
        """A wire that has no axis of distances."""
        if wire.value is not None:
            return lambda pulse, queries: wire
        course = self._pulser[wire] if not self._pulser.time_axes(wire) else self._pulser.track(wire)
        self.first = max(self.first, course.first)
        if isinstance(course, TimeInvariant):
            return lambda pulse, queries: pulse.held(course)
        assert isinstance(course, Track)
        self.ready = earliest([self.ready, course.ready])
        return lambda pulse, queries: pulse.fetch(course, queries)

    def _looked_up(
        self, table: Callable[[Pulse, Span], Wire], axis: int, index: Dim, pulse: Pulse, queries: Span, distances: Span
    ) -> Wire:
        x = table(pulse, queries)
        indices = Builder({}, {str(DISTANCE): arange(distances.frames) + distances.start}).dim(index)
        return x.take(clip(indices.broadcast_to([distances.frames]), 0, x.shape[axis] - 1), axis)

    def _moved(self, element: Element, axis: int, region: Region) -> Compute:
        tree = self._pulser.positions.source_of(element, region)
        parts: dict[Element, Compute] = {}
        for part, source in pieces(tree, region):
            if (
                source is None
                or (source in parts and source.position)
                or not region.coordinates.isdisjoint(
                    dims.symbols_of(*source.position[axis : axis + 1]) - {str(DISTANCE)}
                )
            ):
                raise Refusal(_NOT_RELATIVE)
            x = source.wire
            parts[source] = self.along(x, axis, source.position[axis], part) if x.rank else lambda *_, x=x: x
        which = mapped(tree, list(parts).index)
        if not is_exact(which) or symbols_in(which) - {str(DISTANCE)}:
            raise Refusal(_NOT_RELATIVE)

        def compute(pulse: Pulse, queries: Span, distances: Span) -> Wire:
            numbers = self._builder(element, axis, distances).tree(which, I64)
            result, *others = (part(pulse, queries, distances) for part in parts.values())
            for number, x in enumerate(others, 1):
                result = where(numbers.equal(number), x, result)
            return self._spread(element.wire, axis, result, queries, distances)

        return compute

    def _framewise(self, node: Node[Any], axis: int, index: Dim, region: Region) -> Compute:
        pulser = self._pulser
        require_no_length(pulser, node.op)
        followed = followed_axes(pulser, node)
        is_plain = len(node.outputs) == 1 and node.inputs and not (node.op.nested_graphs or calls_user(node.op))
        if not is_plain or any(None in axes.values() for axes in followed):
            raise Refusal(_NOT_RELATIVE)

        def operand(x: Wire, axes: Mapping[int, int | None]) -> Compute:
            for own in (own for own, out in axes.items() if out == axis):
                return self.along(x, own, index, region)
            whole = self._whole(x)
            return lambda pulse, queries, distances: whole(pulse, queries)

        operands = list(map(operand, node.inputs, followed))

        def compute(pulse: Pulse, queries: Span, distances: Span) -> Wire:
            sizes = dict.fromkeys(pulser.time_axes(node.output), queries.frames) | {axis: distances.frames}
            return rebuilt(pulser, node.op, [x(pulse, queries, distances) for x in operands], sizes)[0]

        return compute

    def _builder(self, element: Element, axis: int, distances: Span) -> Builder:
        wire, position = element
        others = (i for i, at in enumerate(position) if i not in self._pulser.time_axes(wire) and at != 0)
        wires = {str(position[i]): along(arange(wire.shape[i]), i, wire.rank) for i in others}
        return Builder({}, wires | {str(DISTANCE): along(arange(distances.frames) + distances.start, axis, wire.rank)})

    def _spread(self, wire: Wire, axis: int, x: Wire, queries: Span, distances: Span) -> Wire:
        sizes = dict.fromkeys(self._pulser.time_axes(wire), queries.frames) | {axis: distances.frames}
        return x.broadcast_to(sizes.get(i, size) for i, size in enumerate(wire.shape))
