"""Runs of views, pads and gathers that stream as a whole, though their steps do not.

Flattening a tensor to index it is one such run, and attention's relative shift (pad, reshape, slice) is another. Each
element of the result is traced back to where it comes from, and a pulse gathers straight from there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from rillet.graph import Dim, Shape, dims
from rillet.graph.facts import I64
from rillet.ops import Wire
from rillet.ops.functions import where
from rillet.ops.layers.pointwise import clip
from rillet.ops.positions import Region, Tree
from rillet.ops.positions.analysis import is_exact, symbols_in
from rillet.ops.positions.movement import Element
from rillet.ops.positions.regions import flattened
from rillet.ops.positions.trees import bind, leaves, mapped, pieces
from rillet.ops.views import with_dim
from rillet.transforms.pulse.frames import FAR
from rillet.transforms.pulse.grids import Block, Diagonals, Grid
from rillet.transforms.pulse.positional.distances import DISTANCE, ByDistance
from rillet.transforms.pulse.positional.reach import Coordinates, Reach, horizon
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import ALWAYS, Pulse, Refusal, Span, TimeInvariant, Track, earliest

_LONGEST_RUN = 32


@dataclass(frozen=True, eq=False)
class _Source:
    """A wire that elements come from."""

    fetch: Callable[[Pulse, Block], tuple[Wire, Mapping[int, Dim]]]
    """As much of it as a block of the result needs, and the position at which that starts on each time axis."""
    ready: Mapping[int, int | None] = field(default_factory=dict)
    """For time axes of the result."""
    first: int = ALWAYS


class _Place(NamedTuple):
    source: _Source
    position: Shape


def rearranged(pulser: Pulser, wire: Wire) -> Track | Grid | None:
    axes = pulser.time_axes(wire)
    if len(axes) not in (1, 2):
        return None
    region, position = pulser.positions.assumed.with_axes(wire.shape)
    coordinates = Coordinates(position, wire.shape, {axis: pulser.rate(wire.shape[axis]) for axis in axes})
    traced = _traced(pulser, Element(wire, position), region, _LONGEST_RUN)
    places = _Sources(pulser, coordinates, list(pieces(traced, region))).placed(traced, region)
    sources = list(dict.fromkeys(place.source for place in leaves(places) if place))
    numbers = _numbers(places, sources)
    if not sources or not all(map(is_exact, numbers)):
        return None
    readies = {axis: earliest(source.ready.get(axis) for source in sources) for axis in axes}
    first = max(source.first for source in sources)

    def compute(pulse: Pulse, block: Block) -> Wire:
        build = coordinates.builder(pulser, pulse, block)
        which = build.tree(numbers[0], I64)
        result, *others = (_gathered(pulser, pulse, block, coordinates, places, source) for source in sources)
        for number, x in enumerate(others, 1):
            result = where(which.equal(number), x, result)
        return result.broadcast_to(coordinates.shape_of(pulser, block))

    gaps = [part for part, place in pieces(places, region) if place is None]
    if len(axes) == 1 and not gaps:
        (axis,) = axes
        known = (horizon(pulser, tree, region, position[axis], coordinates.rates[axis]) for tree in numbers)
        ready = earliest([readies[axis], *known])
        track = pulser.new_track(wire, ready, lambda pulse, span: compute(pulse, {axis: span}), first)
        return pulser.keep_unless_late(track)
    if len(axes) == 1 or any(pulser.symbol in symbols_in(tree) for tree in numbers):
        return None
    distances = [part.bounds(position[axes[1]] - position[axes[0]]) for part in gaps]
    if any(low <= 0 <= high for low, high in distances):
        return None
    low = max((high + 1 for _, high in distances if high < 0), default=-math.inf)
    high = min((low - 1 for low, _ in distances if low > 0), default=math.inf)
    if any(source.ready for source in sources):  # those are fetched for a block of fixed size, never for a whole past
        low, high = max(low, -FAR), min(high, FAR)
    return Grid(compute, readies, first, (), (Diagonals(axes[0], axes[1], low, high),))


def _traced(pulser: Pulser, element: Element, region: Region, steps: int) -> Tree[Element]:
    """Back through whatever only moves elements, as far as a wire that streams frame by frame."""
    course = pulser.courses.get(element.wire)
    is_source = isinstance(course, Track) and not course.is_merged
    is_from_end = pulser.symbol in dims.symbols_of(*element.position)
    if not steps or isinstance(course, TimeInvariant) or (is_source and not is_from_end):
        return element
    further = bind(
        pulser.positions.source_of(element, region),
        region,
        lambda source, part: _traced(pulser, source, part, steps - 1) if source else element,
    )
    # At the end of a stream there may be only padding, which is better read from its constant.
    is_padding = any(leaf.wire.value is not None for leaf in leaves(further))
    return element if is_source and not is_padding else further


def _numbers(places: Tree[_Place | None], sources: Sequence[_Source]) -> list[Tree[Dim]]:
    """All that decides a place: the number of its source, and then each coordinate."""

    def coordinate(axis: int, place: _Place | None) -> Dim:
        return place.position[axis] if place and axis < len(place.position) else 0

    rank = max((len(place.position) for place in leaves(places) if place), default=0)
    which = mapped(places, lambda place: sources.index(place.source) if place else 0)
    return [which, *(mapped(places, partial(coordinate, axis)) for axis in range(rank))]


class _Sources:
    """Works out how to fetch each wire that elements are traced to."""

    def __init__(self, pulser: Pulser, coordinates: Coordinates, elements: Sequence[tuple[Region, Element]]) -> None:
        self._pulser, self._coordinates, self._elements = pulser, coordinates, elements
        self._found: dict[Hashable, _Source | None] = {}

    def placed(self, traced: Tree[Element], region: Region) -> Tree[_Place | None]:
        """None for the elements that a pulse cannot have."""
        return bind(traced, region, self._place)

    def _place(self, element: Element, region: Region) -> _Place | None:
        wire, position = element
        pulser, course = self._pulser, self._pulser.courses.get(wire)
        axes = pulser.time_axes(wire)
        if wire.value is not None:
            source = self._once(wire, lambda: _Source(lambda pulse, block: (wire, {})))
        elif isinstance(course, TimeInvariant):
            source = self._once(wire, lambda: _Source(lambda pulse, block: (pulse.held(course), {}), {}, course.first))
            position = tuple(0 if axis in axes else at for axis, at in enumerate(position))
        elif isinstance(course, Track) and not course.is_merged:
            source = self._once(wire, partial(self._frames, wire, course))
        else:
            return self._by_distance(element, region) if len(axes) == len(self._coordinates.rates) == 2 else None
        return _Place(source, position) if source else None

    def _once(self, key: Hashable, find: Callable[[], _Source | None]) -> _Source | None:
        if key not in self._found:
            try:
                self._found[key] = find()
            except Refusal:
                self._found[key] = None
        return self._found[key]

    def _frames(self, wire: Wire, x: Track) -> _Source | None:
        read = [(region, element.position[x.axis]) for region, element in self._elements if element.wire is wire]
        mentioned, own = dims.symbols_of(*(at for _, at in read)), self._coordinates.position
        axis = max(self._coordinates.rates, key=lambda axis: str(own[axis]) in mentioned)
        reach = Reach(((region, own[axis], at) for region, at in read), self._coordinates.rates[axis], x.rate)

        def fetch(pulse: Pulse, block: Block) -> tuple[Wire, Mapping[int, Dim]]:
            held = reach.source_of(block[axis], pulse.ready(x.ready, x.rate))
            return pulse.fetch(x, held), {x.axis: pulse.number * x.rate + held.start}

        return _Source(fetch, {axis: reach.served(x.ready)}, x.first)

    def _by_distance(self, element: Element, region: Region) -> _Place | None:
        """For a wire that is read at the query's own position, and at one that only the key's distance decides."""
        (wire, position), own, rates = element, self._coordinates.position, self._coordinates.rates
        axes = self._pulser.time_axes(wire)
        pairs = [(query, axis) for query in rates for axis in axes if position[axis] == own[query]]
        if len(pairs) != 1 or len(set(rates.values())) != 1:
            return None
        ((query, row),) = pairs
        key, column, rate = sum(rates) - query, sum(axes) - row, rates[query]
        apart = {str(own[key]): own[query] + DISTANCE}
        index = dims.substitute(position[column], apart)
        if not region.coordinates.isdisjoint(dims.symbols_of(index)):
            return None

        def find() -> _Source:
            conditions = frozenset(dims.substitute(condition, apart) for condition in region.conditions)
            extents = *region.extents, (str(DISTANCE), self._coordinates.shape[query] + self._coordinates.shape[key])
            sampled = ByDistance(self._pulser)
            compute = sampled.along(wire, column, index, Region(conditions, extents))

            def fetch(pulse: Pulse, block: Block) -> tuple[Wire, Mapping[int, Dim]]:
                queries, keys = block[query], block[key]
                distances = Span(keys.start - queries.end + 1, keys.frames + queries.frames - 1)
                starts = {row: pulse.number * rate + queries.start, column: distances.start}
                return compute(pulse, queries, distances), starts

            return _Source(fetch, {query: sampled.ready}, sampled.first)

        source = self._once((wire, index, region), find)
        return _Place(source, with_dim(position, column, own[key] - own[query])) if source else None


def _gathered(
    pulser: Pulser, pulse: Pulse, block: Block, coordinates: Coordinates, places: Tree[_Place | None], source: _Source
) -> Wire:
    """The elements that come from one source, and any of its elements elsewhere."""
    x, starts = source.fetch(pulse, block)
    positions = [place.position for place in leaves(places) if place and place.source is source]
    # An axis that the result has as it is stays out of the index.
    whole = {
        own: axis
        for own, at in enumerate(coordinates.position)
        for axis in range(x.rank)
        if own not in block and at != 0 and x.shape[axis] == coordinates.shape[own]
        if all(position[axis] == at for position in positions)
    }
    indexed = [axis for axis in range(x.rank) if axis not in whole.values()]
    sizes = [x.shape[axis] for axis in indexed]

    def index(place: _Place | None) -> Dim:
        if not place or place.source is not source:
            return 0
        return flattened((place.position[axis] - starts.get(axis, 0) for axis in indexed), sizes)

    shape = (size if own in whole else 1 for own, size in enumerate(coordinates.shape))
    rows = x.transpose([*indexed, *whole.values()]).reshape((dims.product(sizes), *shape))
    indices = coordinates.builder(pulser, pulse, block).tree(mapped(places, index), I64)
    return rows.take_along_axis(clip(indices, 0, rows.shape[0] - 1).with_rank(rows.rank), 0).squeeze(0)
