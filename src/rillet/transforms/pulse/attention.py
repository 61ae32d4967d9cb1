"""Wires with two time axes. Under a banded or chunked mask, a pulse needs only one block of them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from rillet.graph import Fact, Node, dims
from rillet.ops import Einsum, Reduce, Softmax, Wire
from rillet.ops.reductions import identity_of
from rillet.transforms.pulse.bounds import LARGEST_SCORES, ONWARDS, PULSES, UNDERFLOW, Bounds, bounds_of
from rillet.transforms.pulse.causes import across_time
from rillet.transforms.pulse.framewise import followed_axes, holds_indices, rebuilt, require_no_length
from rillet.transforms.pulse.grids import Block, Demand, Diagonals, Grid
from rillet.transforms.pulse.growth import steady
from rillet.transforms.pulse.hosts import Run, calls_user, on_clip_frames
from rillet.transforms.pulse.masks import Region, Unseen, within_clip
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import ALWAYS, Pulse, Refusal, Span, TimeInvariant, Track, earliest

_USUAL_BAND, _WIDEST_BAND = 1 << 11, 1 << 16
_LONGEST_HEAD = 1 << 8
_ROUNDING = 2**-10
"""Scores this close, as a share of their size, may come out the same. Bounds are exact, and do not show it."""


def involves_grid(pulser: Pulser, node: Node[Any]) -> bool:
    return any(len(pulser.time_axes(wire)) > 1 for wire in node.inputs + node.outputs)


def blockwise(pulser: Pulser, node: Node[Any]) -> Grid | Track:
    require_no_length(pulser, node.op)
    if len(node.outputs) > 1 or node.op.nested_graphs or len(pulser.time_axes(node.output)) not in (1, 2):
        raise across_time(pulser, node)
    followed, axes = followed_axes(pulser, node), pulser.time_axes(node.output)
    if len(axes) == 1:
        return _sum_over_keys(pulser, node, followed)
    key = node.op.axis if isinstance(node.op, Softmax) and node.op.axis in axes else None
    if key is not None:
        followed[0][key] = key
    operands = _Operands(pulser, node, followed)
    softmaxes = operands.softmaxes
    if key is not None:
        softmaxes += ((key, _vanishing(pulser, node.inputs[0], sum(axes) - key, key)),)

    def compute(pulse: Pulse, block: Block) -> Wire:
        def build() -> Wire:
            inputs = operands.fetch(pulse, block)
            if key is not None:
                inputs[0] = within_clip(pulser, pulse, node.inputs[0], inputs[0], {key: block[key]}, -math.inf)
            if calls_user(node.op):
                lengths = node.output.shape
                runs = {
                    axis: Run.within(pulse, pulser.rate(lengths[axis]), lengths[axis], span, operands.first)
                    for axis, span in block.items()
                }
                given = [{own: runs[axis] for own, axis in axes.items()} for axes in operands.followed]
                shape = tuple(block[i].frames if i in block else pulser.settled(n) for i, n in enumerate(lengths))
                counts = {axis: run.count for axis, run in runs.items()}
                return on_clip_frames(
                    lambda cut: rebuilt(pulser, node.op, cut, counts),
                    list(zip(inputs, given, strict=True)),
                    [(Fact(node.output.dtype, shape), runs)],
                    dims.product(counts.values()),
                )[0]
            return rebuilt(pulser, node.op, inputs, {axis: span.frames for axis, span in block.items()})[0]

        return pulse.once((node, *sorted(block.items())), build)

    known = operands.known + (Diagonals(axes[0], axes[1], -math.inf, math.inf),) * calls_user(node.op)
    return Grid(compute, {axis: operands.ready(axis) for axis in axes}, operands.first, softmaxes, known)


class _Operands:
    """The inputs of a node, each with the axis of the block that each of its time axes follows."""

    def __init__(self, pulser: Pulser, node: Node[Any], followed: Sequence[Mapping[int, int | None]]) -> None:
        if any(None in axes.values() for axes in followed):
            raise across_time(pulser, node)
        self.pulser, self.node = pulser, node
        self.followed = [{own: axis for own, axis in axes.items() if axis is not None} for axes in followed]
        self.courses = [
            pulser[w] if isinstance(pulser[w], TimeInvariant | Grid) else pulser.track(w) for w in node.inputs
        ]
        self.first = max((course.first for course in self.courses), default=ALWAYS)
        grids = [(c, axes) for c, axes in zip(self.courses, self.followed, strict=True) if isinstance(c, Grid)]
        self.softmaxes = tuple((axes[axis], demand) for grid, axes in grids for axis, demand in grid.softmaxes)
        self.known = tuple(
            x._replace(row=axes[x.row], column=axes[x.column]) for grid, axes in grids for x in grid.known
        )

    def ready(self, along_axis: int) -> int | None:
        return earliest(
            course.ready if isinstance(course, Track) else course.ready[own]
            for course, axes in zip(self.courses, self.followed, strict=True)
            for own, axis in axes.items()
            if axis == along_axis and not isinstance(course, TimeInvariant)
        )

    def fetch(self, pulse: Pulse, block: Block) -> list[Wire]:
        wires = []
        for i, (wire, course) in enumerate(zip(self.node.inputs, self.courses, strict=True)):
            spans = {own: block[axis] for own, axis in self.followed[i].items()}
            if isinstance(course, TimeInvariant):
                x = pulse.held(course).broadcast_to(
                    spans[a].frames if a in spans else n for a, n in enumerate(wire.shape)
                )
            else:
                x = (
                    pulse.fetch(course, spans[course.axis])
                    if isinstance(course, Track)
                    else course.compute(pulse, spans)
                )
            wires.append(within_clip(self.pulser, pulse, wire, x, spans, 0) if holds_indices(self.node, i) else x)
        return wires


def _vanishing(pulser: Pulser, scores: Wire, query: int, key: int) -> Demand:
    """Scores vanish at minus infinity, or far under that of the query's own frame."""

    @cache
    def negligible(largest: float) -> float:
        if steady(scores.shape[query], pulser.symbol) != steady(scores.shape[key], pulser.symbol):
            return -math.inf
        rate = pulser.rate(scores.shape[query])
        diagonal = (dict.fromkeys((query, key), PULSES * rate + phase) for phase in range(rate))
        own = min(_unpadded_low(bounds_of(pulser, scores, positions, largest)) for positions in diagonal)
        return own - abs(own) * _ROUNDING + UNDERFLOW

    return Demand(scores, query, key, negligible)


def _unpadded_low(own: Bounds) -> float:
    """A padding mask that is fed may hide a query's own frame. Each pulse then checks that some frame is still seen."""
    mirrored = -abs(float(own.high))
    return mirrored if own.low < mirrored + UNDERFLOW and own.high > UNDERFLOW else float(own.low)


def _is_met(pulser: Pulser, demand: Demand, region: Region, largest: float) -> bool:
    x = bounds_of(pulser, demand.wire, {demand.query: region[0], demand.key: region[1]}, largest)
    if demand.negligible is None:
        return x.is_always(0)
    return x.is_always(-math.inf) or x.high < demand.negligible(largest)


def _sum_over_keys(pulser: Pulser, node: Node[Any], followed: list[dict[int, int | None]]) -> Track:
    op, (query,) = node.op, pulser.time_axes(node.output)
    squares = [i for i, axes in enumerate(followed) if len(axes) == 2]
    key = -1  # the block's name for the axis that the output lacks
    roles = [{own: key if axis is None else axis for own, axis in axes.items()} for axes in followed]
    is_sum = isinstance(op, Einsum) or (isinstance(op, Reduce) and op.combiner in ("add", "max"))
    if not is_sum or any(sorted(roles[i].values()) != [key, query] for i in squares):
        raise across_time(pulser, node)
    operands, weights = _Operands(pulser, node, roles), node.inputs[squares[0]]
    own_axis = {role: own for own, role in roles[squares[0]].items()}
    nothing = identity_of(op.combiner, weights.dtype) if isinstance(op, Reduce) else 0
    if nothing == 0:
        demand = Demand(weights, own_axis[query], own_axis[key], None)
    else:
        demand = _vanishing(pulser, weights, own_axis[query], own_axis[key])
    if any(axis != key for axis, _ in operands.softmaxes):
        raise across_time(pulser, node)
    band = _Band(pulser, [demand, *(demand for _, demand in operands.softmaxes)], may_have_head=not operands.known)
    if not all(
        band.lies_within(x if x.column == key else Diagonals(query, key, -x.high, -x.low)) for x in operands.known
    ):
        if band.is_cached:
            raise Refusal("its scores are rearranged by distance, over the whole past", "Use a windowed mask.")
        raise Refusal(
            "its mask lets through scores that its relative shift takes from the far end of the clip",
            "Mask later frames, or use a table of 2*T-1 distances.",
        )
    keys_ready = earliest([operands.ready(key), pulser.certain(weights.shape[own_axis[key]])])
    assert keys_ready is not None
    if (band.is_cached or band.head) and operands.first != ALWAYS:  # each frame is stored once, when it is new
        keys_ready = min(keys_ready, (1 - operands.first) * pulser.rate(weights.shape[own_axis[key]]))
    ready = earliest([operands.ready(query), band.queries_served(keys_ready)])
    for i, course in enumerate(operands.courses):
        if isinstance(course, Track) and key in roles[i].values():
            operands.courses[i] = pulser.filled(course, nothing, end=True)

    def compute(pulse: Pulse, span: Span) -> Wire:
        block = {query: span, key: band.keys_of(pulse, span)}
        inputs = operands.fetch(pulse, block)
        for i, course in enumerate(operands.courses):
            keys = {own: block[key] for own, role in roles[i].items() if role == key}
            if not isinstance(course, Track):
                inputs[i] = within_clip(pulser, pulse, node.inputs[i], inputs[i], keys, nothing)
        band.check(pulse, span)
        return rebuilt(pulser, op, inputs, span.frames)[0]

    track = pulser.new_track(node.output, ready, compute, operands.first)
    if band.unproved:
        pulser.checked.append(track)
    return pulser.keep(track)


def _first_from(guess: int, holds: Callable[[int], bool]) -> float:
    """Where something starts to hold for good, searching outwards. Infinite if that is past the widest band."""
    at_guess, near, distance = holds(guess), guess, 1
    while holds(far := guess - distance if at_guess else guess + distance) == at_guess:
        if distance >= _WIDEST_BAND:
            return -math.inf if at_guess else math.inf
        near, distance = far, 2 * distance
    between = range(min(near, far) + 1, max(near, far))
    return between.start + bisect.bisect_left(between, True, key=holds)


class _Band:
    """Which keys each query sees. The pattern repeats with each pulse."""

    def __init__(self, pulser: Pulser, demands: Sequence[Demand], *, may_have_head: bool) -> None:
        self._pulser, self._demands = pulser, demands
        self.head = 0
        """The first keys of the clip, which any later query may see besides its band: anchors, or learned memory."""
        self._queries, self._keys = (pulser.rate(demands[0].wire.shape[a]) for a in (demands[0].query, demands[0].key))
        self._key_ends, self._query_ends = self._edges(may_have_head)
        self.is_cached = not self._query_ends
        """Whether each query sees all earlier keys, which a cache then keeps."""
        self._regions = [
            self._region(phase, end, of_query=of_query)
            for of_query, ends in ((True, self._key_ends), (False, self._query_ends))
            for phase, end in enumerate(ends)
        ]
        self.unproved = [d for d in demands if not all(_is_met(pulser, d, x, math.inf) for x in self._regions)]

    def _edges(self, may_have_head: bool) -> tuple[list[int], list[int]]:
        """A bias that grows with distance outweighs any score far enough out. A mask nearer in is the real edge."""
        causal: list[int] = []
        band = None
        for largest in LARGEST_SCORES:
            key_ends, query_ends = (self._ends_of_sight(largest, of_query=x) for x in (True, False))
            if key_ends and query_ends:
                band = key_ends, query_ends
                if key_ends[0] + query_ends[0] <= _USUAL_BAND:
                    break
            causal = causal or key_ends
        if band:
            return band
        if causal and self._pulser.caches:
            return causal, []
        if causal and may_have_head and self._is_banded_past(_LONGEST_HEAD):
            self.head = bisect.bisect_left(range(_LONGEST_HEAD), True, key=self._is_banded_past)
            return self._edges(may_have_head=False)
        window = (
            f"a windowed mask that follows from positions alone, within {_WIDEST_BAND} frames, "
            "and that fills in minus infinity or adds -1000 or less."
        )
        raise Refusal(
            f"each frame attends to all {'earlier' if causal else 'later'} ones, as far as can be proved",
            f'Keep them in a cache, with pulse("{self._pulser.symbol}", max_length=...). Or use {window}'
            if causal
            else f"Use {window}",
        )

    def _is_banded_past(self, head: int) -> bool:
        self.head = head
        return any(self._ends_of_sight(largest, of_query=False) for largest in LARGEST_SCORES)

    def lies_within(self, diagonals: Diagonals) -> bool:
        """Where queries are the rows, and have the rate of the keys."""
        edges = self._key_ends, self._query_ends
        ahead, back = (max((end - 1 - i for i, end in enumerate(ends)), default=math.inf) for ends in edges)
        return diagonals.low <= -back and ahead <= diagonals.high

    def check(self, pulse: Pulse, queries: Span) -> None:
        """Have the pulse check the demands that large scores would break."""
        keys = recent = self.keys_of(pulse, queries)
        if self.is_cached or self.head:  # earlier pulses have seen the rest
            recent = Span(start := min(keys.end - self._keys * pulse.count, 0), keys.end - start)
        unseen = Unseen(self._pulser, pulse, (queries, recent), self._regions)
        for demand in self.unproved:
            wire, roles = demand.wire, {demand.query: 0, demand.key: 1}
            if demand.negligible is None:
                unseen.require_zero(wire, roles)
            elif isinstance(grid := self._pulser[wire], Grid):
                block = grid.compute(pulse, {demand.query: queries, demand.key: keys})
                unseen.require_vanishing(wire, roles, block, keys)

    def _region(self, phase: int, end: int, *, of_query: bool) -> Region:
        """A query and the keys from `end` on, or a key and the queries from there on."""
        own_rate, other_rate = (self._queries, self._keys) if of_query else (self._keys, self._queries)
        pulses = PULSES if of_query else PULSES + dims.ceil_divide(self.head - phase, own_rate)
        own, other = pulses * own_rate + phase, pulses * other_rate + end + ONWARDS
        return (own, other) if of_query else (other, own)

    def _ends_of_sight(self, largest: float, *, of_query: bool) -> list[int]:
        """For each frame of a pulse, where the keys end that it sees, or the queries that see it. Empty if nowhere."""
        own_rate, other_rate = (self._queries, self._keys) if of_query else (self._keys, self._queries)

        def is_closed_from(phase: int, end: int) -> bool:
            region = self._region(phase, end, of_query=of_query)
            return all(_is_met(self._pulser, demand, region, largest) for demand in self._demands)

        ends: list[int] = []
        for phase in range(own_rate):
            level = phase * other_rate // own_rate + 1
            found = _first_from(ends[-1] if ends else level, partial(is_closed_from, phase))
            if found == math.inf:
                return []
            ends.append(level if found == -math.inf else int(found))
        return ends

    def _key_end(self, query: int) -> int:
        pulses, phase = divmod(query, self._queries)
        return self._key_ends[phase] + pulses * self._keys

    def queries_served(self, keys_ready: int) -> int:
        """Where the queries end whose keys are all ready."""
        return min(
            phase + ((keys_ready - end) // self._keys + 1) * self._queries for phase, end in enumerate(self._key_ends)
        )

    def keys_of(self, pulse: Pulse, queries: Span) -> Span:
        end = max(map(self._key_end, range(queries.start, queries.end)))
        if self.is_cached:
            scores = self._demands[0]
            last_pulse = (self._pulser.longest(scores.wire.shape[scores.query]) - 1 - queries.start) // self._queries
            single = end - (pulse.count - 1) * self._keys
            return pulse.past(self._keys, end, max(last_pulse, 0) * self._keys + max(single, 1))
        start = min(
            phase + ((queries.start - last) // self._queries + 1) * self._keys
            for phase, last in enumerate(self._query_ends)
        )
        near = Span(min(start, end - 1), max(end - start, 1))
        return pulse.with_head(self._keys, near, self.head) if self.head else near
