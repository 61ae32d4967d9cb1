"""Reading an image between its pixels, at positions that data decide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from rillet.graph import I64, Dim, dims, scope
from rillet.ops import floor, minimum, rint, where
from rillet.ops.layers.pointwise import clip
from rillet.ops.layers.resampling import Filter
from rillet.ops.wire import Wire, constant

Outside: TypeAlias = Literal["zeros", "edge", "reflect", "symmetric"]
"""What lies beyond an image. The last three are as in `np.pad`."""

_FARTHEST = 2.0**31


@dataclass(frozen=True)
class _Taps:
    """Each is `[batch, taps, points]`."""

    indices: Wire
    weights: Wire
    inside: Wire

    def crossed(self, inner: _Taps, length: Dim) -> _Taps:
        """With the taps of the next axis, which has this length."""
        batch, taps, points = self.indices.shape
        pairs = (
            self.indices[:, :, None] * length + inner.indices[:, None],
            self.weights[:, :, None] * inner.weights[:, None],
            self.inside[:, :, None] & inner.inside[:, None],
        )
        return _Taps(*(x.reshape((batch, taps * inner.indices.shape[1], points)) for x in pairs))


def _taps(positions: Wire, length: Dim, kernel: Filter | None, outside: Outside) -> _Taps:
    scope.require(length, at_least=1, reason="an empty image cannot be sampled")
    positions = clip(positions, -_FARTHEST, _FARTHEST)[:, None]
    if kernel is None:
        indices, weights = rint(positions).astype(I64), positions * 0 + 1
    else:
        offsets, whole = constant(np.arange(1 - kernel.radius, kernel.radius + 1)[:, None], I64), floor(positions)
        indices = whole.astype(I64) + offsets
        weights = kernel.weight(abs(positions - whole - offsets.astype(positions.dtype)))
    if outside in ("reflect", "symmetric"):
        repeats = int(outside == "symmetric")
        period = scope.larger((length - 1 + repeats) * 2, 1)
        indices = minimum(indices % period, period - repeats - indices % period)
    nearest = clip(indices, 0, length - 1)
    return _Taps(nearest, weights, nearest.equal(indices))


def interpolate(x: Wire, positions: Sequence[Wire], kernel: Filter | None, outside: Outside) -> Wire:
    """`[batch, channels, *space]` at `[batch, points]` positions on each axis, giving `[batch, channels, points]`.

    With no kernel it is the nearest pixel, and `x` may be of any type.
    """
    space = x.shape[2:]
    taps = _taps(positions[0], space[0], kernel, outside)
    for along, length in zip(positions[1:], space[1:], strict=True):
        taps = taps.crossed(_taps(along, length, kernel, outside), length)
    # With channels last, one index fetches a whole vector.
    pixels = x.moveaxis(1, -1).reshape((x.shape[0], 1, dims.product(space), x.shape[1]))
    values = pixels.take_along_axis(taps.indices[..., None], 2)
    if outside == "zeros":
        values = where(taps.inside[..., None], values, 0)
    return (values * taps.weights.astype(x.dtype)[..., None] if kernel else values).sum(1).moveaxis(-1, 1)
