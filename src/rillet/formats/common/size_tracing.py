"""The elements of a small tensor as sizes, where constant folding gives up.

Exporters join known sizes with data-dependent ones, and take sizes on detours through floats.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rillet.graph import Dim, dims
from rillet.graph.facts import I64
from rillet.ops import Elementwise, Wire
from rillet.ops import elementwise as mini
from rillet.ops.positions import Positions, Region, positions_in_scope
from rillet.ops.positions.analysis import as_size
from rillet.ops.positions.movement import Element
from rillet.ops.positions.reals import Real
from rillet.ops.positions.regions import flattened
from rillet.ops.views import known

MOST_ELEMENTS = 64


@dataclass(frozen=True)
class Unknown:
    """An element that only running can tell."""

    wire: Wire
    index: int

    @property
    def scalar(self) -> Wire:
        return self.wire.reshape([-1])[self.index]


def trace_sizes(wire: Wire) -> list[Dim | Unknown]:
    """The flattened elements; nothing if there are too many, or their number is not known."""
    if not _is_small(wire):
        return []
    if (value := wire.symbolic_value) is not None:
        return list(value.flat)
    positions, traced = positions_in_scope(_is_binary), list[Dim | Unknown]()
    for position in np.ndindex(known(wire.shape)):
        element = Element(wire, position)
        size = as_size(positions.at(element, Region()))
        traced.append(_unknown(positions, element) if size is None else size)
    return traced


def _is_binary(x: Real, region: Region) -> bool:
    """A scale such as 2.0 or 0.5 is meant exactly. A division by 160.0 is left to run, since it rounds."""
    return x.is_binary


def _is_small(wire: Wire) -> bool:
    return all(isinstance(dim, int) for dim in wire.shape) and dims.upper_bound(wire.size) <= MOST_ELEMENTS


def _unknown(positions: Positions, element: Element) -> Unknown:
    """Named by where it is computed, so that a size which is only copied about stays one size."""
    while True:
        node = element.wire.producer
        widens = node.op == Elementwise(mini.CAST, I64) and node.inputs[0].dtype.kind == "i"
        source = Element(node.inputs[0], element.position) if widens else positions.source_of(element, Region())
        if not (isinstance(source, Element) and _is_small(source.wire)) or dims.symbols_of(*source.position):
            return Unknown(element.wire, dims.value_of(flattened(element.position, element.wire.shape), {}))
        element = source
