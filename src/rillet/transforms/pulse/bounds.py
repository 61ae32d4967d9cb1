"""Interval arithmetic on scores, which proves that they vanish outside a band. Masks are known by their formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np

from rillet.graph import Dim, Expr, Node, dims
from rillet.graph.facts import BOOL, is_float
from rillet.ops import (
    Broadcast,
    Constant,
    Einsum,
    Elementwise,
    Gather,
    Reduce,
    Reshape,
    Slice,
    Softmax,
    Transpose,
    Wire,
)
from rillet.ops.positions import Region, Select, Tree
from rillet.ops.positions.analysis import is_exact, symbols_in
from rillet.ops.positions.arithmetic import Value
from rillet.ops.positions.movement import MOVES
from rillet.ops.positions.reals import Real
from rillet.transforms.pulse.framewise import followed_axes
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import Track

LARGEST_SCORES = 4000, 20
"""The band of a finite mask is found for the first of these that it outweighs. `masks.py` checks it on real scores."""
UNDERFLOW = -800
"""The exponential of anything less is exactly 0, in float64 too."""

PULSES, ONWARDS = dims.symbol("#pulses"), dims.symbol("#onwards")
"""Any counts from 0 up. `4 * PULSES + 6 + ONWARDS` is position 6 or a later one, in any pulse of 4 frames."""


@dataclass(frozen=True)
class Bounds:
    low: float = -math.inf
    high: float = math.inf

    def is_always(self, value: float) -> bool:
        return self.low == self.high == value

    def __add__(self, other: Bounds) -> Bounds:
        if infinite := [x for x in (self, other) if x.is_always(-math.inf) or x.is_always(math.inf)]:
            return infinite[0] if len(set(infinite)) == 1 else ANYTHING
        return Bounds(self.low + other.low, self.high + other.high)

    def __neg__(self) -> Bounds:
        return Bounds(-self.high, -self.low)

    def __sub__(self, other: Bounds) -> Bounds:
        return self + -other

    def __mul__(self, other: Bounds) -> Bounds:
        corners = [x * y if x and y else 0 for x in (self.low, self.high) for y in (other.low, other.high)]
        return Bounds(min(corners), max(corners))

    def __truediv__(self, other: Bounds) -> Bounds:
        if other.low <= 0 <= other.high:
            return FALSE if self.is_always(0) and not other.is_always(0) else ANYTHING
        return self * Bounds(1 / other.high, 1 / other.low)

    def either(self, other: Bounds) -> Bounds:
        return Bounds(min(self.low, other.low), max(self.high, other.high))

    def both(self, other: Bounds) -> Bounds:
        return Bounds(max(self.low, other.low), min(self.high, other.high))


ANYTHING, FALSE, TRUE, UNDECIDED = Bounds(), Bounds(0, 0), Bounds(1, 1), Bounds(0, 1)
_NOTHING = Bounds(math.inf, -math.inf)


def _maximum(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(max(a.low, b.low), max(a.high, b.high))


def _minimum(a: Bounds, b: Bounds) -> Bounds:
    return -_maximum(-a, -b)


def _less(a: Bounds, b: Bounds) -> Bounds:
    return TRUE if a.high < b.low else FALSE if a.low >= b.high else UNDECIDED


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return _minimum(TRUE - _less(a, b), TRUE - _less(b, a))


_FORMULAS: dict[str, Callable[..., Bounds]] = {
    "add": Bounds.__add__,
    "sub": Bounds.__sub__,
    "mul": Bounds.__mul__,
    "div": Bounds.__truediv__,
    "neg": Bounds.__neg__,
    "max": _maximum,
    "min": _minimum,
    "abs": lambda x: _maximum(_maximum(x, -x), FALSE),
    "floor": lambda x: x - UNDECIDED,
    "ceil": lambda x: x + UNDECIDED,
    "cast": lambda x: x,
    "where": lambda c, a, b: a if c.is_always(1) else b if c.is_always(0) else a.either(b),
    "exp": lambda x: FALSE if x.high < UNDERFLOW else Bounds(0),
    "tanh": lambda x: Bounds(-1, 1),
    "sin": lambda x: Bounds(-1, 1),
    "cos": lambda x: Bounds(-1, 1),
    "sigmoid": lambda x: UNDECIDED,
}
_PREDICATES: dict[str, Callable[..., Bounds]] = {
    "less": _less,
    "less_equal": lambda a, b: TRUE - _less(b, a),
    "equal": _equal,
    "cast": lambda x: TRUE - _equal(x, FALSE),
    "where": _FORMULAS["where"],
    "and": _minimum,
    "or": _maximum,
    "not": TRUE.__sub__,
    "xor": lambda a, b: TRUE - _equal(a, b),
}


def name_of(op: Elementwise) -> str:
    """Empty unless it is a primitive, since the user's mini-op may have any name."""
    return "" if op.function.formula else op.function.name


def is_shifted(pulser: Pulser, wire: Wire) -> bool:
    """Whether it holds scores that have been moved to other positions, as by a relative shift."""
    node = wire.producer
    moves = isinstance(node.op, MOVES | Gather) and not pulser.positions.is_positional(wire)
    return moves and any(None in axes.values() for axes in followed_axes(pulser, node))


def bounds_of(pulser: Pulser, root: Wire, positions: Mapping[int, Dim], largest: float) -> Bounds:
    """Of the elements at these positions, outside the band of every softmax, if no score is past `largest`."""

    @cache
    def visit(wire: Wire, places: tuple[tuple[int, Dim], ...]) -> Bounds:
        if is_float(wire.dtype) and not pulser.positions.is_positional(wire):
            return by_operands(wire, dict(places))
        if (wire, places) not in pulser.bounded:
            pulser.bounded[wire, places] = _by_formula(pulser, wire, dict(places))
        bounds: Bounds = pulser.bounded[wire, places]
        is_best = is_exact(pulser.positions.formula(wire).tree) or not (wire.dtype == BOOL or is_float(wire.dtype))
        return bounds if is_best else bounds.both(by_operands(wire, dict(places)))

    def of_inputs(node: Node[Any], where: Mapping[int, Dim]) -> list[Bounds]:
        """Empty unless it takes each position by itself."""
        followed = followed_axes(pulser, node)
        if any(None in axes.values() for axes in followed):
            return []
        places = (tuple((axis, where[out]) for axis, out in axes.items() if out is not None) for axes in followed)
        return list(map(visit, node.inputs, places))

    def by_operands(wire: Wire, where: Mapping[int, Dim]) -> Bounds:
        node, course, is_square = wire.producer, pulser.courses[wire], len(where) == 2
        match node.op:
            case Constant(value) if value.size:
                low, high = float(value.min()), float(value.max())
                return Bounds(low, high) if low <= high else ANYTHING
            case Softmax(axis):
                return FALSE if is_square and axis in where else UNDECIDED
            case Einsum() if is_square:
                if any(x.value is not None and np.isfinite(x.value).all() for x in node.inputs):  # it mixes heads
                    return FALSE if FALSE in of_inputs(node, where) else Bounds(-largest, largest)
                return Bounds(-largest, largest)
            case Reduce("max") if len(pulser.time_axes(node.inputs[0])) == 2:
                return Bounds(-largest, largest)
            case Gather() if node.inputs[0].value is not None:
                return by_operands(node.inputs[0], {})
            case op if is_square and (is_shifted(pulser, wire) or (isinstance(op, Gather) and is_float(wire.dtype))):
                return Bounds(-largest, largest)
            case Elementwise() | Transpose() | Reshape() | Broadcast() | Slice():
                is_data = isinstance(course, Track) and course.ready is not None and isinstance(node.op, Elementwise)
                if not is_data and (operands := of_inputs(node, where)):
                    if not isinstance(node.op, Elementwise):
                        return operands[0]
                    if is_square and name_of(node.op) in ("add", "sub"):
                        operands = list(map(as_bias, node.inputs, operands))
                    if formula := (_PREDICATES if wire.dtype == BOOL else _FORMULAS).get(name_of(node.op)):
                        return formula(*operands)
        if wire.dtype == BOOL:
            return UNDECIDED
        return Bounds(-largest, largest) if isinstance(course, Track) and course.ready is not None else ANYTHING

    def as_bias(wire: Wire, known: Bounds) -> Bounds:
        """What data add for each key or query, as ALiBi does by a fed mask, is taken to be no larger than a score."""
        course = pulser.courses[wire]
        is_data = isinstance(course, Track) and course.ready is not None
        return Bounds(-largest, largest) if is_data and known == ANYTHING else known

    return visit(root, tuple(positions.items()))


def _by_formula(pulser: Pulser, wire: Wire, where: Mapping[int, Dim]) -> Bounds:
    formula = pulser.positions.formula(wire)
    values = {str(formula.position[axis]): at for axis, at in where.items()}

    def within(tree: Tree[Value], region: Region) -> Bounds:
        match tree:
            case Select(condition, then, otherwise):
                condition = dims.substitute(condition, values)
                branches = ((then, condition), (otherwise, -1 - condition))
                taken = (within(x, region.where(holds)) for x, holds in branches if not region.proves(-1 - holds))
                return reduce(Bounds.either, taken, _NOTHING)
            case Real(numerator, denominator):
                return within(numerator, region) / Bounds(denominator, denominator)
            case Expr():
                return Bounds(*region.bounds(dims.substitute(tree, values)))
        return ANYTHING if tree is None or math.isnan(tree) else Bounds(tree, tree)

    # The clip's length would only slow the proof, unless the formula has it.
    has_length = pulser.symbol in symbols_in(formula.tree)
    limits = (x for x in formula.region.conditions if has_length or dims.symbols_of(x).isdisjoint(values))
    found = within(formula.tree, Region(frozenset(dims.substitute(x, values) for x in limits)))
    return found if found.low <= found.high else ANYTHING
