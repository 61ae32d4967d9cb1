"""Wires that are functions of position stream by their formulas, whatever the file takes to compute them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from rillet.graph import dims
from rillet.ops import Wire
from rillet.ops.positions import Formula, Region, Select, Tree
from rillet.ops.positions.analysis import is_exact, symbols_in
from rillet.ops.positions.arithmetic import Value
from rillet.ops.positions.reals import Real
from rillet.ops.positions.trees import pieces, select
from rillet.transforms.pulse.grids import Grid
from rillet.transforms.pulse.positional.reach import Coordinates, horizon
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import ALWAYS, Pulse, Span, TimeInvariant, Track

_FAR = 1 << 20


def by_formula(pulser: Pulser, wire: Wire) -> TimeInvariant | Track | Grid | None:
    axes = pulser.time_axes(wire)
    if len(axes) > 2 or not pulser.positions.is_positional(wire):
        return None
    formula = pulser.positions.formula(wire)
    if len(axes) == 2 and pulser.symbol in symbols_in(formula.tree):
        formula = _far_from_end(formula, pulser.symbol)
    if len(axes) != 1 and pulser.symbol in symbols_in(formula.tree):
        return None
    coordinates = Coordinates(formula.position, wire.shape, {axis: pulser.rate(wire.shape[axis]) for axis in axes})
    ready = (
        horizon(pulser, formula.tree, formula.region, formula.position[axes[0]], coordinates.rates[axes[0]])
        if axes
        else None
    )
    if not can_build(pulser, formula.tree, formula.region):
        return None

    def compute(pulse: Pulse, block: Mapping[int, Span]) -> Wire:
        x = coordinates.builder(pulser, pulse, block).tree(formula.tree, wire.dtype)
        return x.broadcast_to(coordinates.shape_of(pulser, block))

    if not axes:
        return pulser.hold(lambda pulse: compute(pulse, {}))
    if len(axes) == 1:
        return pulser.new_track(wire, ready, lambda pulse, span: compute(pulse, {axes[0]: span}))
    return Grid(compute, dict.fromkeys(axes), ALWAYS, ())


def _far_from_end(formula: Formula, symbol: str) -> Formula:
    """As it is long before the clip ends, if it is so everywhere: a row that stops at `min(end, T)` stops at `end`."""

    def simplified(tree: Tree[Value], region: Region) -> Tree[Value]:
        if not isinstance(tree, Select):
            return tree
        then, otherwise = (partial(simplified, branch) for branch in (tree.then, tree.otherwise))
        return select(region, region.simplified(tree.condition), then, otherwise)

    early = formula.region.where(dims.symbol(symbol) - (dims.total(formula.position) + 1) * _FAR)
    tree = simplified(formula.tree, early)
    pairs = ((both, a, b) for part, a in pieces(formula.tree, formula.region) for both, b in pieces(tree, part))
    return replace(formula, tree=tree) if all(a == b or both.is_empty for both, a, b in pairs) else formula


def can_build(pulser: Pulser, tree: Tree[Value], region: Region) -> bool:
    """Whether nodes made from the formula give the very values of the wire."""
    reals = ((part, x) for part, x in pieces(tree, region) if isinstance(x, Real))
    return is_exact(tree) and all(x.is_binary and pulser.positions.trust(x, part) for part, x in reals)
