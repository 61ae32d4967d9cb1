"""How far two engines may differ on a wire, from the `validation` of the operators that lead to it."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from rillet.graph import Array, Graph, Node, Validation, is_float
from rillet.ops import Constant, Elementwise, Scatter, Wire
from rillet.ops import elementwise as mini

ROUNDING = {1: 0.25, 2: 2e-2, 4: 2e-4, 8: 1e-9}
"""By the bytes of the narrowest float, as a share of a tensor's largest magnitude."""
_MOST_FLIPPED = 0.01
_STAIRCASES = mini.FLOOR, mini.CEIL, mini.ROUND, mini.FMOD


@dataclass(frozen=True)
class Gap:
    """Where a tensor is furthest from what was expected."""

    error: float
    """Over the largest expected magnitude. Infinite if the shapes differ, or a NaN or an infinity does."""
    tolerance: float
    beyond: int
    """How many elements are further off than `tolerance`."""
    size: int
    worst: str

    def __str__(self) -> str:
        return f"{self.worst}, and {self.beyond} of {self.size} elements differ" if self.size > 1 else self.worst


def measure_gap(actual: Array, expected: Array, tolerance: float) -> Gap:
    if actual.shape != expected.shape:
        return Gap(math.inf, tolerance, 1, 1, f"its shape is {list(actual.shape)} instead of {list(expected.shape)}")
    if not actual.size:
        return Gap(0.0, tolerance, 0, 0, "")
    with np.errstate(all="ignore"):
        a, b = actual.astype(float).ravel(), expected.astype(float).ravel()
        if is_float(actual.dtype):
            smallest = np.finfo(np.float64 if actual.itemsize == 8 else np.float32).tiny
            distances = np.abs(a - b)
            # Generated code flushes denormals.
            distances[(a == b) | (np.isnan(a) & np.isnan(b)) | (distances <= 2 * smallest)] = 0
            distances[np.isnan(distances)] = math.inf
        else:  # floats cannot tell the largest integers apart
            distances = np.where(actual.ravel() == expected.ravel(), 0, np.fmax(np.abs(a - b), 1))
        errors = distances / (np.abs(b[np.isfinite(b)]).max(initial=0) or 1)
    at = np.unravel_index(errors.argmax(), actual.shape)
    worst = f"it is {actual[at]!s} instead of {expected[at]!s}" + (f" at {list(map(int, at))}" if at else "")
    return Gap(float(errors.max()), tolerance, int((errors > tolerance).sum()), actual.size, worst)


@dataclass(frozen=True)
class Leeway:
    rounding: float = 0.0
    may_flip: bool = False
    """Whether a rounded value has met a threshold on its way, which can turn the last place into a whole step."""
    is_random: bool = False

    def __or__(self, other: Leeway) -> Leeway:
        return Leeway(
            max(self.rounding, other.rounding), self.may_flip or other.may_flip, self.is_random or other.is_random
        )

    def tolerance(self, wire: Wire) -> float:
        return self.rounding if is_float(wire.dtype) else 0.0

    def excuses(self, gap: Gap) -> bool:
        flips = math.ceil((gap.size - 1) * _MOST_FLIPPED) if self.may_flip and math.isfinite(gap.error) else 0
        return gap.beyond <= flips


def leeways(graph: Graph, *, rewritten: bool, shared: Container[Wire] = ()) -> dict[Wire, Leeway]:
    """Both sides go on from the very same values at the `shared` wires.

    If one side is `rewritten`, even exact arithmetic may have been done in another order, and a constant may be
    the rounded result of folding.
    """
    found: dict[Wire, Leeway] = {}
    for node in graph.nodes:
        leeway = Leeway()
        for wire in node.inputs:
            if wire not in shared:
                leeway |= found[wire]
        for inner in (node, *(inner for body in node.op.nested_graphs.values() for inner in body.walk())):
            leeway |= _added_by(inner, rewritten, leeway)
        found.update(dict.fromkeys(node.outputs, leeway))
    return found


def _added_by(node: Node[Any], rewritten: bool, earlier: Leeway) -> Leeway:
    op, validation = node.op, node.op.validation
    widths = [wire.dtype.itemsize for wire in node.inputs + node.outputs if is_float(wire.dtype)]
    rounds = validation is not Validation.EXACT or (rewritten and isinstance(op, Elementwise | Scatter | Constant))
    if not widths or not (rounds or earlier.rounding):
        return Leeway(is_random=validation is Validation.RANDOM)
    has_steps = isinstance(op, Elementwise) and op.function in _STAIRCASES
    has_steps |= not all(is_float(wire.dtype) for wire in node.outputs)
    return Leeway(ROUNDING[min(widths)], has_steps, validation is Validation.RANDOM)
