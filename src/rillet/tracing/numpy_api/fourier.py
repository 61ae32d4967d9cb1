"""`np.fft`, along one axis of a fixed length."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from rillet.graph import F64, Dim, scope
from rillet.ops import Fourier, Wire, concatenate, emit, pad, stack
from rillet.ops.layers.pointwise import widened
from rillet.tracing.conversions import cast
from rillet.tracing.locations import untraceable
from rillet.tracing.numpy_api.table import implements
from rillet.tracing.tracer import Tracer, dim_of

_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
"""The power of the length that a forward transform is divided by."""


def _signal(a: Tracer, axis: int, length: Dim) -> Wire:
    """`[..., length, parts]`, cut or padded with zeros."""
    x = cast(a, F64) if a.dtype.kind in "biu" else a
    parts = (widened(part).moveaxis(int(axis), -1) for part in x.parts)
    return stack([pad(part, -1, 0, length - part.shape[-1]) for part in parts], -1)


def _length(n: Any, usual: Dim) -> int:
    length = usual if n is None else dim_of(n)
    if not isinstance(length, int):
        raise untraceable(f"a Fourier transform of length {length}", "Give a fixed n=, or frames with rillet.stft.")
    if length < 1:
        raise scope.refuse(f"cannot take a Fourier transform of length {length}")
    return length


def _transformed(signal: Wire, bins: int, norm: str | None, axis: int, *, inverse: bool) -> Tracer:
    if norm not in _NORMS:
        raise scope.refuse(f'norm must be "backward", "ortho" or "forward", not {norm!r}')
    y, power = emit(Fourier(bins, inverse), signal), abs(inverse - _NORMS[norm])
    parts = (y[..., i] / math.pow(_length(None, signal.shape[-2]), power) if power else y[..., i] for i in range(2))
    return Tracer(*(part.moveaxis(-1, int(axis)) for part in parts))


def _complex_transform(inverse: bool, a: Tracer, n: Any = None, axis: int = -1, norm: str | None = None) -> Tracer:
    length = _length(n, a.dims[axis])
    return _transformed(_signal(a, axis, length), length, norm, axis, inverse=inverse)


implements(np.fft.fft)(partial(_complex_transform, False))
implements(np.fft.ifft)(partial(_complex_transform, True))


@implements(np.fft.rfft)
def rfft(a: Tracer, n: Any = None, axis: int = -1, norm: str | None = None) -> Tracer:
    length = _length(n, a.dims[axis])
    return _transformed(_signal(Tracer(a.wire), axis, length), length // 2 + 1, norm, axis, inverse=False)


@implements(np.fft.irfft)
def irfft(a: Tracer, n: Any = None, axis: int = -1, norm: str | None = None) -> Tracer:
    length = _length(n, (a.dims[axis] - 1) * 2)
    half = _signal(a, axis, length // 2 + 1)
    mirrored = half[..., (length - 1) // 2 : 0 : -1, :] * np.array([1, -1][: len(a.parts)])
    y = _transformed(concatenate([half, mirrored], -2), length, norm, axis, inverse=True).parts[0]
    return Tracer(y.astype(a.dtype) if a.dtype.kind == "f" else y)
