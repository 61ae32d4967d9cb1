"""Checks, while a stream runs, that a finite mask outweighs the scores that it hides.

A stream never computes those, so it bounds them: a product by the longest query and the longest key so far, after
Cauchy and Schwarz. The bounds only grow, so a key that would have changed an earlier frame fails when it arrives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rillet.graph import Dim, Node, dims
from rillet.graph.facts import BOOL, F32, F64, is_float
from rillet.ops import (
    Broadcast,
    Einsum,
    Elementwise,
    Gather,
    Pad,
    Reshape,
    Scatter,
    Slice,
    Transpose,
    Wire,
    constant,
    from_sizes,
)
from rillet.ops.functions import exp, maximum, minimum, sqrt, where
from rillet.ops.positions.movement import MOVES
from rillet.transforms.pulse.bounds import UNDERFLOW, Bounds, bounds_of, is_shifted, name_of
from rillet.transforms.pulse.framewise import followed_axes
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import Pulse, Span, TimeInvariant, Track, along

Region: TypeAlias = tuple[Dim, Dim]
"""Positions of queries and of keys that the stream does not pair."""
Roles: TypeAlias = Mapping[int, int]
"""For each time axis of a wire, 0 if it follows the queries and 1 if it follows the keys."""

OUTWEIGHED = (
    "its scores have grown too large for its finite mask, are not numbers, or are all masked for some frame, so in the "
    "whole clip masked frames may count. Export the mask with minus infinity, or scale the input down"
)

_NARROW_UNDERFLOW = -110
"""`UNDERFLOW` for the floats narrower than float64."""
_SLACK = 2**-6
"""For rounding, even in bfloat16."""


class _Range(NamedTuple):
    """Float64 vectors, with an element for each region or one for all."""

    low: Wire
    high: Wire

    @property
    def magnitude(self) -> Wire:
        return maximum(-self.low, self.high)


def within_clip(pulser: Pulser, pulse: Pulse, wire: Wire, x: Wire, block: Mapping[int, Span], fill: float) -> Wire:
    for axis, span in block.items():
        inside = pulse.inside(pulser.rate(wire.shape[axis]), wire.shape[axis], span)
        x = where(along(inside, axis, x.rank), x, fill)
    return x


class Unseen:
    """The elements of wires with two time axes that lie outside the band, for one block of queries and keys."""

    def __init__(self, pulser: Pulser, pulse: Pulse, spans: tuple[Span, Span], regions: Sequence[Region]) -> None:
        self._pulser, self._pulse, self._spans, self._regions = pulser, pulse, spans, regions

    def require_zero(self, wire: Wire, roles: Roles) -> None:
        reach = self._range(wire, roles)
        self._pulse.require(lambda: reach().magnitude <= 0)

    def require_vanishing(self, scores: Wire, roles: Roles, computed: Wire, keys: Span) -> None:
        """They must lie far under the best score of every query. `computed` is the block, which has those `keys`."""
        query, key = sorted(roles, key=roles.__getitem__)
        seen = within_clip(self._pulser, self._pulse, scores, _wide(computed), {key: keys}, -math.inf)
        best = seen.reduce("max", [key], keepdims=True)
        lowest = self._peak(scores, {query: 0}, -best, "best")
        reach = self._range(scores, roles)
        self._pulse.require(lambda: _raised(reach().high) + _raised(lowest()) < _underflow(scores))

    def _peak(self, wire: Wire, roles: Roles, x: Wire, kind: object) -> Callable[[], Wire]:
        """The largest of 0 and of all that `x`, which has the time axes of `wire`, has held in the clip."""
        block = {axis: self._spans[role] for axis, role in roles.items()}
        x = within_clip(self._pulser, self._pulse, wire, x, block, 0)
        return self._pulse.peak((wire, kind), x.reduce("max", range(x.rank)).astype(F64).reshape((1,)))

    def _frames(self, wire: Wire, roles: Roles) -> tuple[Wire, Roles] | None:
        """The values of a wire that is not made of pairs of frames, and that positions alone do not decide."""
        course = self._pulser.courses[wire]
        if isinstance(course, TimeInvariant):
            return _wide(self._pulse.held(course)), {}
        if isinstance(course, Track) and course.ready is not None:
            return _wide(self._pulse.fetch(course, self._spans[roles[course.axis]])), roles
        return None

    def _known(self, wire: Wire, roles: Roles) -> list[Bounds]:
        places = ({axis: region[role] for axis, role in roles.items()} for region in self._regions)
        return [bounds_of(self._pulser, wire, positions, math.inf) for positions in places]

    def _range(self, wire: Wire, roles: Roles) -> Callable[[], _Range]:
        """It can be worked out only when every block of the pulse has added to the peaks."""
        node, known = wire.producer, self._known(wire, roles)
        lows, highs = (
            np.array([float(end) for end in ends]) for ends in zip(*((x.low, x.high) for x in known), strict=True)
        )

        def proved() -> _Range:
            return _Range(constant(lows), constant(highs))

        if wire.dtype == BOOL or np.isfinite([lows, highs]).all() or (lows == highs).all():
            return proved
        if frames := self._frames(wire, roles):
            below, above = (self._peak(wire, frames[1], frames[0] * sign, sign) for sign in (-1, 1))
            return lambda: _Range(-below(), above())
        if is_shifted(self._pulser, wire):
            size = self._magnitude(wire)
            return lambda: _Range(-_raised(size()), _raised(size()))
        followed = followed_axes(self._pulser, node)
        if len(roles) < 2 or any(None in axes.values() for axes in followed):
            return proved
        inner = [{own: roles[axis] for own, axis in axes.items() if axis is not None} for axes in followed]
        match node.op:
            case Transpose() | Reshape() | Broadcast() | Slice() | Gather():
                return self._range(node.inputs[0], inner[0])
            case Einsum():
                left, right = (self._norm(node, i, inner[i]) for i in range(2))
                return lambda: _Range(-(size := _raised(_times(left(), right()))), size)
            case Elementwise() if name_of(node.op) == "where":
                closed = self._known(node.inputs[0], inner[0])
                options = [(np.array([not x.is_always(other) for x in closed]), i) for other, i in ((0, 1), (1, 2))]
                taken = [(may, self._range(node.inputs[i], inner[i])) for may, i in options if may.any()]
                return lambda: _either([(constant(may), reach()) for may, reach in taken])
            case Elementwise() if is_float(wire.dtype) and (formula := _FORMULAS.get(name_of(node.op))):
                operands = list(map(self._range, node.inputs, inner))
                return lambda: _meet(formula(wire, *(reach() for reach in operands)), proved())
        return proved

    def _magnitude(self, wire: Wire) -> Callable[[], Wire]:
        """A bound on all the elements of scores by relative position, or of what they are computed from."""
        node, course = wire.producer, self._pulser.courses[wire]
        if frames := self._frames(wire, {course.axis: 0} if isinstance(course, Track) else {}):
            return self._peak(wire, frames[1], abs(frames[0]), "magnitude")
        name = name_of(node.op) if isinstance(node.op, Elementwise) else ""
        if name in ("sin", "cos", "tanh", "sigmoid"):
            return lambda: constant([1.0])
        combine: Callable[[Wire, Wire], Wire] = maximum
        inputs, terms = node.inputs, 1.0
        if isinstance(node.op, Einsum):
            sizes = node.op.label_sizes(node.input_facts)
            combine, terms = _times, dims.upper_bound(dims.product(sizes[label] for label in node.op.summed))
        elif name in ("add", "sub", "mul"):
            combine = _times if name == "mul" else Wire.__add__
        elif isinstance(node.op, Gather) or (isinstance(node.op, Scatter) and not node.op.combine):
            inputs = inputs[::2]
        elif not isinstance(node.op, MOVES) or (isinstance(node.op, Pad) and node.op.value):
            return lambda: constant([math.inf])
        operands = list(map(self._magnitude, inputs))
        return lambda: _times(reduce(combine, (size() for size in operands)), constant([float(terms)]))

    def _norm(self, node: Node[Any], index: int, roles: Roles) -> Callable[[], Wire]:
        """A bound on the length of each vector that this operand brings to a sum."""
        wire, labels = node.inputs[index], node.op.operands[index]
        summed = [labels.index(label) for label in node.op.summed]
        if frames := self._frames(wire, roles):
            x = frames[0]
            squares = self._peak(wire, frames[1], (x * x).reduce("add", summed, keepdims=True), tuple(summed))
            return lambda: sqrt(squares())
        count: Dim = dims.product(wire.shape[axis] for axis in summed)
        reach = self._range(wire, roles)
        return lambda: reach().magnitude * sqrt(from_sizes([count]).astype(F64))


def _wide(x: Wire) -> Wire:
    return x if x.dtype == F64 else x.astype(F32)


def _underflow(wire: Wire) -> int:
    return UNDERFLOW if wire.dtype == F64 else _NARROW_UNDERFLOW


def _raised(x: Wire) -> Wire:
    return maximum(x * (1 + _SLACK), x * (1 - _SLACK))


def _times(a: Wire, b: Wire) -> Wire:
    """An infinite end only says that there is no bound, so 0 times that is 0."""
    return where(a.equal(0) | b.equal(0), 0, a * b)


def _either(options: Sequence[tuple[Wire, _Range]]) -> _Range:
    low = reduce(minimum, (where(may, x.low, math.inf) for may, x in options))
    return _Range(low, reduce(maximum, (where(may, x.high, -math.inf) for may, x in options)))


def _meet(a: _Range, b: _Range) -> _Range:
    return _Range(maximum(a.low, b.low), minimum(a.high, b.high))


def _product(wire: Wire, a: _Range, b: _Range) -> _Range:
    corners = [_times(x, y) for x in a for y in b]
    return _Range(reduce(minimum, corners), reduce(maximum, corners))


def _quotient(wire: Wire, a: _Range, b: _Range) -> _Range:
    has_pole = (b.low <= 0) & (b.high >= 0)
    return _product(wire, a, _Range(where(has_pole, -math.inf, 1 / b.high), where(has_pole, math.inf, 1 / b.low)))


def _exponential(wire: Wire, x: _Range) -> _Range:
    return _Range(exp(x.low) * 0.5, where(_raised(x.high) < _underflow(wire), 0, maximum(exp(x.high) * 2, 1e-300)))


_FORMULAS: dict[str, Callable[..., _Range]] = {
    "add": lambda wire, a, b: _Range(a.low + b.low, a.high + b.high),
    "sub": lambda wire, a, b: _Range(a.low - b.high, a.high - b.low),
    "mul": _product,
    "div": _quotient,
    "neg": lambda wire, x: _Range(-x.high, -x.low),
    "abs": lambda wire, x: _Range(x.low, x.magnitude),
    "max": lambda wire, a, b: _Range(maximum(a.low, b.low), maximum(a.high, b.high)),
    "min": lambda wire, a, b: _Range(minimum(a.low, b.low), minimum(a.high, b.high)),
    "floor": lambda wire, x: _Range(x.low - 1, x.high),
    "ceil": lambda wire, x: _Range(x.low, x.high + 1),
    "cast": lambda wire, x: x,
    "exp": _exponential,
}
