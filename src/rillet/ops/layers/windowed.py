"""Pooling and transposed convolution of `[batch, channels, *space]`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rillet.graph import I64, Dim, DType, dims, limits, scope
from rillet.ops import Combiner, concatenate, convolve, full, identity_of, pad
from rillet.ops.wire import Operand, Wire, constant


@dataclass(frozen=True)
class Sliding:
    """How a window moves along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Dim) -> Dim:
        return (length + self.before + self.after - self.span) // self.stride + 1

    def padded_to_same(self, length: Dim, *, more_before: bool = False) -> Sliding:
        """Padded evenly, to give one window for each stride of `length`."""
        befores = {(max(self.span - last, 0) + more_before) // 2 for last in (1, self.stride)}
        needed = scope.larger((dims.ceil_divide(length, self.stride) - 1) * self.stride + self.span - length, 0)
        if len(befores) == 1 and not isinstance(needed, int):  # fixed padding can stream; no window reads the excess
            before: Dim = befores.pop()
            return replace(self, before=before, after=self.span - 1 - before)
        before = (needed + more_before) // 2
        return replace(self, before=before, after=needed - before)

    def rounded_up(self, length: Dim) -> Sliding:
        """With a last window that may overhang, if it starts before the padding does."""
        longest = replace(self, after=scope.smaller(self.after + self.stride - 1, self.span - 1))
        needed = (longest.count(length) - 1) * self.stride + self.span - length - self.before
        return replace(self, after=max(needed, 0)) if isinstance(needed, int) else longest


def patches(x: Wire, slidings: Sequence[Sliding], fill: float) -> Wire:
    """`[batch, channels, *windows, *taps]`, without the taps of axes that have only one."""
    for axis, sliding in enumerate(slidings, 2):
        x = pad(x, axis, sliding.before, sliding.after, value=fill)
    for axis, s in enumerate(slidings, 2):
        x = x.slice(axis, step=s.stride) if s.size == 1 else x.windows(axis, s.size, s.stride, s.dilation)
    return x


def overlap_add(x: Wire, axis: int, sliding: Sliding, length: Dim) -> Wire:
    """Windows along `axis`, with their taps on the last, summed into the `length` positions that they slid over."""
    together = sliding.stride if sliding.dilation == 1 else 1  # taps that never meet, and so interleave
    limits.check_unrolled(f'"{scope.current_origin()}"', sliding.size // together)
    x, layers = x.moveaxis(-1, axis + 1), []
    for first in range(0, sliding.size, together):
        taps = x.narrow(axis + 1, first, min(together, sliding.size - first))
        taps = pad(taps, axis + 1, 0, sliding.stride - taps.shape[axis + 1])
        line = taps.reshape((*x.shape[:axis], x.shape[axis] * sliding.stride, *x.shape[axis + 2 :]))
        layers.append(_padded_stretch(line, axis, sliding.before - first * sliding.dilation, length))
    return sum(layers[1:], layers[0])


def pool(x: Wire, combiner: Combiner, slidings: Sequence[Sliding]) -> Wire:
    taps = patches(x, slidings, identity_of(combiner, x.dtype))
    return taps.reduce(combiner, range(x.rank, taps.rank))


def average_pool(x: Wire, slidings: Sequence[Sliding], counted: Sequence[tuple[Dim, Dim]]) -> Wire:
    """`counted` is how much of each axis's padding belongs in the divisor."""
    whole, partial = 1, []
    for axis, (sliding, margins) in enumerate(zip(slidings, counted, strict=True), 2):
        if (taps := _taps_inside(sliding, x.shape[axis], *margins, x.dtype)) is None:
            whole *= sliding.size
        else:
            partial.append(taps.unsqueeze(range(1, x.rank - axis)))
    divisor: Operand = whole
    for taps in partial:
        divisor = taps if divisor == 1 else taps * divisor
    return pool(x, "add", slidings) / divisor


def _taps_inside(sliding: Sliding, length: Dim, before: Dim, after: Dim, dtype: DType) -> Wire | None:
    """How many taps of each window fall on the axis or its counted margins. None if they all do."""
    if scope.proves(before, at_least=sliding.before) and scope.proves(after, at_least=sliding.after):
        return None
    counted = pad(full([length], 1, dtype), 0, before, after, value=1)
    padded = pad(counted, 0, sliding.before - before, sliding.after - after)
    return padded.windows(0, sliding.size, sliding.stride, sliding.dilation).sum(1)


@dataclass(frozen=True)
class _Phases:
    """Neighbouring output positions within a stride that all read the same inputs."""

    lags: tuple[int, ...]
    """How far back each tap reads, farthest first."""
    taps: tuple[tuple[int, ...], ...]
    """For each phase, the weights that those taps use."""


def _phase_runs(sliding: Sliding, *, merge: bool = True) -> list[_Phases]:
    runs: list[_Phases] = []
    for phase in range(sliding.stride):
        taps = tuple(k for k in reversed(range(sliding.size)) if k * sliding.dilation % sliding.stride == phase)
        lags = tuple(k * sliding.dilation // sliding.stride for k in taps)
        earlier = runs.pop().taps if merge and runs and runs[-1].lags == lags else ()
        runs.append(_Phases(lags, (*earlier, taps)))
    return runs


def convolve_transposed(
    x: Wire, weights: Wire, bias: Wire | None, slidings: Sequence[Sliding], *, groups: int = 1
) -> Wire:
    """Spread each input over `[channels, filters / groups, *taps]`, then crop `before` and `after`.

    A negative `after` lengthens the result. Each phase of the stride is an ordinary convolution, and phases that
    read the same inputs share one, so no multiplication is by a zero that was stuffed in.
    """
    reason = f"cannot convolve {list(x.shape)} with transposed weights {list(weights.shape)} in {groups} group(s)"
    scope.require_equal(x.shape[1], weights.shape[0], reason)
    scope.require_equal(x.shape[1], weights.shape[0] // groups * groups, reason)
    lengths = [(n - 1) * s.stride + s.span - s.before - s.after for n, s in zip(x.shape[2:], slidings, strict=True)]
    for length in lengths:
        scope.require(length, at_least=0, reason="the padding is longer than the result")
    steps = [dims.ceil_divide(s.before % s.stride + n, s.stride) for n, s in zip(lengths, slidings, strict=True)]

    if all(sliding.stride == 1 for sliding in slidings):
        return _convolve_phases(x, weights, bias, slidings, [_phase_runs(s)[0] for s in slidings], steps, groups)

    limits.check_unrolled(f'"{scope.current_origin()}"', math.prod(sliding.stride for sliding in slidings))
    is_depthwise = groups > 1 and weights.shape[0] == groups
    runs = [_phase_runs(sliding, merge=not is_depthwise) for sliding in slidings]
    blocks = [_phase_block(x, weights, bias, slidings, chosen, steps, groups) for chosen in itertools.product(*runs)]
    for i in reversed(range(len(runs))):
        count = len(runs[i])
        blocks = [concatenate(blocks[start : start + count], 3 + 2 * i) for start in range(0, len(blocks), count)]
    y = blocks[0].reshape((*blocks[0].shape[:2], *(n * s.stride for n, s in zip(steps, slidings, strict=True))))
    for axis, (sliding, length) in enumerate(zip(slidings, lengths, strict=True), 2):
        y = y.narrow(axis, sliding.before % sliding.stride, length)
    return y


def _phase_block(
    x: Wire,
    weights: Wire,
    bias: Wire | None,
    slidings: Sequence[Sliding],
    runs: Sequence[_Phases],
    steps: Sequence[Dim],
    groups: int,
) -> Wire:
    """One run of phases on each axis, as `[batch, filters, steps, phases, steps, phases, ...]`."""
    rank, filters = len(runs), weights.shape[1]
    phases = [len(run.taps) for run in runs]
    shape = (x.shape[0], groups * filters, *itertools.chain(*zip(steps, phases, strict=True)))
    if not all(run.lags for run in runs):
        return full(shape, 0 if bias is None else bias.reshape((-1,) + (1,) * 2 * rank), x.dtype)
    y = _convolve_phases(x, weights, bias, slidings, runs, steps, groups)
    if math.prod(phases) > 1:
        interleaved = itertools.chain(*((3 + rank + i, 2 + i) for i in range(rank)))
        y = y.reshape((x.shape[0], groups, *phases, filters, *steps)).transpose([0, 1, 2 + rank, *interleaved])
    return y.reshape(shape)


def _convolve_phases(
    x: Wire,
    weights: Wire,
    bias: Wire | None,
    slidings: Sequence[Sliding],
    runs: Sequence[_Phases],
    steps: Sequence[Dim],
    groups: int,
) -> Wire:
    for axis, (sliding, run, count) in enumerate(zip(slidings, runs, steps, strict=True), 2):
        start = sliding.before // sliding.stride - run.lags[0]
        x = _padded_stretch(x, axis, start, count + run.lags[0] - run.lags[-1])
    dilations = [s.dilation // math.gcd(s.dilation, s.stride) for s in slidings]
    y = convolve(x, _phase_weights(weights, runs, groups), dilations=dilations, groups=groups)
    if bias is None:
        return y
    filters, phases = weights.shape[1], math.prod(len(run.taps) for run in runs)
    repeated = bias.reshape((groups, 1, filters)).broadcast_to((groups, phases, filters))
    return y + repeated.reshape((-1,) + (1,) * len(runs))


def _phase_weights(weights: Wire, runs: Sequence[_Phases], groups: int) -> Wire:
    """Ordinary weights, with their filters ordered by group, then phase, then channel."""
    for axis, run in reversed(list(enumerate(runs, 2))):
        weights = weights.take(constant(np.array(run.taps), I64), axis)
    depth = weights.shape[0] // groups
    weights = weights.reshape((groups, depth, *weights.shape[1:]))
    weights = weights.transpose([0, *range(3, weights.rank, 2), 2, 1, *range(4, weights.rank, 2)])
    return weights.reshape((dims.product(weights.shape[: 2 + len(runs)]), depth, *(len(run.lags) for run in runs)))


def _padded_stretch(x: Wire, axis: int, start: Dim, count: Dim) -> Wire:
    """`count` positions from `start`, with zeros wherever those are outside the axis."""
    before = scope.larger(-start, 0)
    return pad(x, axis, before, scope.larger(start + count - x.shape[axis], 0)).narrow(axis, start + before, count)
