"""How far along time a function of position reaches, and how soon it is known."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rillet.graph import Dim, Expr, dims, inequalities
from rillet.ops.functions import arange
from rillet.ops.positions import Region, Tree
from rillet.ops.positions.analysis import symbols_in
from rillet.ops.positions.arithmetic import Value
from rillet.ops.positions.building import Builder
from rillet.ops.positions.reals import Real
from rillet.ops.positions.trees import pieces
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import Pulse, Refusal, Span, along

_NUMBER = dims.symbol("#number", signed=True)
"""Of any pulse."""


class Reach:
    """Which frames of a source each frame of a result is made from.

    Each link is a region, in which one position of the result reads one position of the source. For
    `y = x[min(i + 2, T - 1)]` in pulses of 4, the source of `Span(0, 4)` is `Span(0, 6)`, and when the source is ready
    up to 4 the result is ready up to 2.
    """

    def __init__(self, links: Iterable[tuple[Region, Dim, Dim]], result_rate: int, source_rate: int) -> None:
        self._links = [
            (region.conditions, result - _NUMBER * result_rate, source - _NUMBER * source_rate)
            for region, result, source in links
        ]
        low, high = self._ends(Span(0, result_rate))
        if low == -math.inf or high == math.inf:
            side = "back" if high < math.inf else "ahead"
            raise Refusal(
                f"it moves frames by index, and nothing proves a limit on how far {side} they come from",
                "Keep each index within a fixed distance of its own position.",
            )

    def source_of(self, span: Span, ready: int | None) -> Span:
        """Never empty, and never past what is ready."""
        low, high = self._ends(span)
        low, high = (int(low), int(high)) if low <= high else (span.start, span.start)
        end = high + 1 if ready is None else min(high + 1, ready)
        return Span(min(low, end - 1), max(end - low, 1))

    def served(self, ready: int | None) -> int | None:
        """Where the positions of the result end whose sources are all ready."""
        if ready is None:
            return None
        waiting = (inequalities.least(result, known | {source - ready}) for known, result, source in self._links)
        return _as_ready(min(waiting, default=math.inf))

    def _ends(self, span: Span) -> tuple[float, float]:
        links = [(known | {at - span.start, span.end - 1 - at}, source) for known, at, source in self._links]
        low = min((inequalities.least(source, known) for known, source in links), default=math.inf)
        return low, max((inequalities.greatest(source, known) for known, source in links), default=-math.inf)


def horizon(pulser: Pulser, tree: Tree[Value], region: Region, time: Dim, rate: int) -> int | None:
    """Where the positions end at which a formula has its value, whenever the clip may yet end.

    It compares two clips that both last through this pulse, and looks for the first position at which they differ.
    """
    if pulser.symbol not in symbols_in(tree):
        return None
    lengths = dims.symbol(pulser.symbol), dims.symbol("#other")
    lasting = {length - (_NUMBER + 1) * pulser.size for length in lengths}

    def in_other(dim: Dim) -> Dim:
        return dims.substitute(dim, {pulser.symbol: lengths[1]})

    firsts = [math.inf]
    for (one, a), (other, b) in itertools.product(pieces(tree, region), repeat=2):
        known = one.conditions | set(map(in_other, other.conditions)) | lasting
        if isinstance(a, int | Expr | Real) and isinstance(b, int | Expr | Real):
            x, y = (value if isinstance(value, Real) else Real(value) for value in (a, b))
            known |= {x.numerator * y.denominator - in_other(y.numerator) * x.denominator - 1}
        elif a == b:
            continue
        firsts.append(inequalities.least(time - _NUMBER * rate, known))
    return _as_ready(min(firsts))


def _as_ready(position: float) -> int | None:
    if position == -math.inf:
        raise Refusal(
            "its positions depend on the clip's length, which a stream knows only at its end",
            "Count positions from the start.",
        )
    return None if position == math.inf else int(position)


@dataclass(frozen=True)
class Coordinates:
    """The symbols of a position, of which some count frames."""

    position: tuple[Dim, ...]
    shape: tuple[Dim, ...]
    rates: Mapping[int, int]
    """For each time axis."""

    def shape_of(self, pulser: Pulser, block: Mapping[int, Span]) -> tuple[Dim, ...]:
        return tuple(block[i].frames if i in block else pulser.settled(size) for i, size in enumerate(self.shape))

    def builder(self, pulser: Pulser, pulse: Pulse, block: Mapping[int, Span]) -> Builder:
        """For a span of each time axis. Relative positions lose the pulse's number, and become constants."""
        shape = self.shape_of(pulser, block)
        ranges = [pulse.offsets(self.rates[i], block[i]) if i in block else arange(n) for i, n in enumerate(shape)]
        wires = {str(at): along(ranges[i], i, len(shape)) for i, at in enumerate(self.position) if at != 0}
        frames = {
            str(self.position[i]): self.position[i] + pulse.number * self.rates[i] + block[i].start for i in block
        }
        return Builder(frames | {pulse.symbol: pulse.steps}, wires)
