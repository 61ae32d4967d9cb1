"""What the pulser knows of a wire with two time axes, such as attention's scores."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from rillet.ops import Wire
from rillet.transforms.pulse.tracks import Pulse, Span

Block: TypeAlias = Mapping[int, Span]
"""A span of each time axis."""


@dataclass(frozen=True)
class Demand:
    """For a sum along time to be local, `wire` must be zero or negligible outside the band."""

    wire: Wire
    query: int
    key: int
    negligible: Callable[[float], float] | None
    """What it must stay under, given the largest score. None if it must be zero."""


class Diagonals(NamedTuple):
    """The elements whose position on the `column` axis is from `low` to `high` past that on the `row` axis."""

    row: int
    column: int
    low: float
    high: float


@dataclass(eq=False)
class Grid:
    compute: Callable[[Pulse, Block], Wire]
    ready: Mapping[int, int | None]
    """For each time axis."""
    first: int
    softmaxes: tuple[tuple[int, Demand], ...]
    """Those that it is computed from, each with the axis of this wire that it ran along."""
    known: tuple[Diagonals, ...] = ()
    """Outside these, a block holds anything. A relative shift may wrap round there, for the mask to hide.

    With any of these, each span of a block must be of neighbouring frames.
    """
