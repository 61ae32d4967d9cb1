"""Resizing one axis. Positions are float64 coordinates on the input's axis, and its edges repeat outwards."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from rillet.graph import F64, I64, Dim, dims, scope
from rillet.ops import concatenate, floor, full, maximum, pad, where, with_dim
from rillet.ops.assembly import PadMode
from rillet.ops.layers.pointwise import clip
from rillet.ops.wire import Wire, constant

Phase: TypeAlias = Mapping[int, float]
"""The weights of the inputs at some offsets, which sum to 1."""

_MOST_SLICES = 32  # each is a term of a pointwise formula, which takes time to compile


@dataclass(frozen=True)
class Filter:
    weight: Callable[[Wire], Wire]
    """Of a sample at some distance, which is not negative."""
    radius: float

    def stretched(self, factor: float) -> Filter:
        return Filter(lambda distance: self.weight(distance / factor), self.radius * factor)

    def taps(self, positions: Wire, length: Dim | None = None) -> tuple[Wire, Wire]:
        """Indices and weights, each `[positions, taps]`. Given a `length`, samples outside it get no weight."""
        reach = math.ceil(self.radius)
        neighbours = floor(positions)[:, None] + constant(np.arange(1 - reach, reach + 1), F64)
        weights = self.weight(abs(neighbours - positions[:, None]))
        if length is not None:
            weights = where((neighbours >= 0) & (neighbours < length), weights, 0)
        return neighbours.astype(I64), weights / weights.sum(1, keepdims=True)


LINEAR = Filter(lambda distance: maximum(1 - distance, 0), 1)


def cubic(slope: float) -> Filter:
    """The piecewise cubic that has this slope one sample away."""

    def weight(d: Wire) -> Wire:
        near, far = (d * (slope + 2) - (slope + 3)) * d * d + 1, (d - 1) * (d - 2) * (d - 2) * slope
        return where(d <= 1, near, where(d < 2, far, 0))

    return Filter(weight, 2)


def repeat(x: Wire, axis: int, times: Dim) -> Wire:
    """Each position `times` times in a row."""
    spread = x.unsqueeze(axis + 1)
    spread = spread.broadcast_to(with_dim(spread.shape, axis + 1, times))
    return spread.reshape(with_dim(x.shape, axis, x.shape[axis] * times))


def sample(x: Wire, axis: int, indices: Wire, weights: Wire | None) -> Wire:
    """Weighted sums of the positions in each row of `indices`; without weights, a row holds one position."""
    indices = clip(indices, 0, x.shape[axis] - 1)
    if weights is None:
        return x.take(indices[:, 0], axis)
    weights = weights.astype(x.dtype).unsqueeze(range(2, x.rank - axis + 1))
    assert isinstance(indices.shape[1], int)
    return reduce(Wire.__add__, (x.take(indices[:, j], axis) * weights[:, j] for j in range(indices.shape[1])))


def resample(x: Wire, axis: int, phases: Sequence[Phase], step: int, length: Dim, *, inside_only: bool = False) -> Wire:
    """`length` outputs, one for each phase in turn. After each round of phases, the offsets move on by `step` inputs.

    With `inside_only`, samples outside the axis get no weight, and the others share theirs.
    Unlike `sample`, this is made of windows, so it can stream.
    """
    if not inside_only:
        return _polyphase(x, axis, phases, step, length, "edge")
    shares = _polyphase(full([x.shape[axis]], 1, x.dtype), 0, phases, step, length, "constant")
    return _polyphase(x, axis, phases, step, length, "constant") / shares.unsqueeze(range(1, x.rank - axis))


def _polyphase(x: Wire, axis: int, phases: Sequence[Phase], step: int, length: Dim, margin: PadMode) -> Wire:
    # A round starts with the first phase that reads a new input, so that in a stream no phase waits for another.
    newest = [max(phase) for phase in phases]
    skipped = 0 if isinstance(length, int) else -newest.index(max(newest)) % len(phases)
    if skipped:
        phases = [*({j - step: w for j, w in phase.items()} for phase in phases[-skipped:]), *phases[:-skipped]]
    rounds = dims.ceil_divide(length + skipped, len(phases))
    offsets = [0, *(offset for phase in phases for offset in phase)]
    before, reach = -min(offsets), max(offsets)
    after = reach + step * bool(skipped)
    runs = [list(run) for _, run in itertools.groupby(phases, key=tuple)]  # phases that read the same offsets
    if sum(len(run[0]) for run in runs) > _MOST_SLICES:
        windows = pad(x, axis, before, after, margin).windows(axis, before + 1 + reach, step)
        y = _weighted_taps(windows.narrow(axis, 0, rounds), phases, before).moveaxis(-1, axis + 1)
    else:
        overhangs = not scope.proves(x.shape[axis], at_least=(rounds - 1) * step + reach + 1)
        padded = pad(x, axis, before, after * overhangs, margin)
        shifted = {offset: padded.narrow(axis, before + offset, rounds, step) for offset in sorted(set(offsets))}
        terms = ([_weighted(shifted[j], [phase[j] for phase in run], axis + 1) for j in run[0]] for run in runs)
        y = concatenate([reduce(Wire.__add__, summands) for summands in terms], axis + 1)
    return y.reshape(with_dim(x.shape, axis, rounds * len(phases))).narrow(axis, skipped, length)


def _weighted_taps(windows: Wire, phases: Sequence[Phase], origin: int) -> Wire:
    """The last axis goes from taps, of which `origin` has offset 0, to phases."""
    width = max(map(len, phases))
    taps = constant([np.pad(list(phase), (0, width - len(phase)), "edge") + origin for phase in phases], I64)
    if width == 1:
        return windows.take(taps[:, 0], -1)
    weights = [np.pad(list(phase.values()), (0, width - len(phase))) for phase in phases]
    return (windows.take(taps, -1) * constant(weights, windows.dtype)).sum(-1)


def _weighted(x: Wire, weights: Sequence[float], axis: int) -> Wire:
    """`x` times each weight, along a new axis."""
    x = x.unsqueeze(axis)
    if set(weights) == {1}:
        return x.broadcast_to(with_dim(x.shape, axis, len(weights)))
    return x * constant(weights, x.dtype).unsqueeze(range(1, x.rank - axis))
