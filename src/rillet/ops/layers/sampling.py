"""Reading an image between its pixels, at positions that data decide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal, NamedTuple, TypeAlias

from rillet.graph import I64, Dim, dims, scope
from rillet.ops import floor, minimum, pad, rint
from rillet.ops.layers.pointwise import clip
from rillet.ops.layers.resampling import Filter
from rillet.ops.wire import Wire

Outside: TypeAlias = Literal["zeros", "edge", "reflect", "symmetric"]
"""What lies beyond an image. The last three are as in `np.pad`."""

_FARTHEST = 2.0**31


class _Tap(NamedTuple):
    """The index of one of the pixels that each point blends, and its weight. Both are `[batch, points]`."""

    pixel: Wire
    weight: Wire


def _taps(positions: Wire, length: Dim, kernel: Filter | None, outside: Outside) -> list[_Tap]:
    """With "zeros", the indices are into the axis with a zero at each end."""
    scope.require(length, at_least=1, reason="an empty image cannot be sampled")
    positions = clip(positions, -_FARTHEST, _FARTHEST)

    def inside(index: Wire) -> Wire:
        if outside == "zeros":
            return clip(index + 1, 0, length + 1)
        if outside != "edge":
            repeats = int(outside == "symmetric")
            period = scope.larger((length - 1 + repeats) * 2, 1)
            index = minimum(index % period, period - repeats - index % period)
        return clip(index, 0, length - 1)

    if kernel is None:
        return [_Tap(inside(rint(positions).astype(I64)), positions * 0 + 1)]
    whole, reach = floor(positions), math.ceil(kernel.radius)
    index, fraction = whole.astype(I64), positions - whole
    return [_Tap(inside(index + i), kernel.weight(abs(fraction - i))) for i in range(1 - reach, reach + 1)]


def interpolate(x: Wire, positions: Sequence[Wire], kernel: Filter | None, outside: Outside) -> Wire:
    """`[batch, channels, *space]` at `[batch, points]` positions on each axis, giving `[batch, channels, points]`.

    With no kernel it is the nearest pixel, and `x` may be of any type.
    """
    taps, *others = (
        _taps(along, length, kernel, outside) for along, length in zip(positions, x.shape[2:], strict=True)
    )
    for axis in range(2, x.rank) if outside == "zeros" else ():
        x = pad(x, axis, 1, 1)
    for inner, length in zip(others, x.shape[3:], strict=True):
        taps = [_Tap(a.pixel * length + b.pixel, a.weight * b.weight) for a in taps for b in inner]
    # With channels last, one index fetches a whole vector.
    pixels = x.moveaxis(1, -1).reshape((x.shape[0], dims.product(x.shape[2:]), x.shape[1]))

    def term(tap: _Tap) -> Wire:
        values = pixels.take_along_axis(tap.pixel[..., None], 1)
        return values * tap.weight.astype(x.dtype)[..., None] if kernel else values

    return reduce(Wire.__add__, map(term, taps)).moveaxis(-1, 1)
