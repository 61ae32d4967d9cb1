"""Fourier transforms of tensors whose last axis holds the real and imaginary parts."""

from __future__ import annotations

import numpy as np

from rillet.formats.common.operands import fixed
from rillet.formats.common.refusals import malformed
from rillet.graph import scope
from rillet.ops import Fourier, Wire, concatenate, emit, pad
from rillet.ops.layers.pointwise import widened


def with_fixed_length(x: Wire) -> Wire:
    return x.reshape((*x.shape[:-2], *fixed(x.shape[-2:], "the length of its transform")))


def _fitted(x: Wire, length: int) -> Wire:
    """Cut or padded with zeros to `length` samples."""
    padded = pad(x, -2, 0, scope.larger(length - x.shape[-2], 0))
    return with_fixed_length(padded.narrow(-2, 0, length))


def fourier_transform(x: Wire, axis: int, length: int | None, *, inverse: bool, onesided: bool) -> Wire:
    """Without a `length`, the axis gives it."""
    if (axis := x.axis(axis)) == x.rank - 1:
        raise malformed("its last axis holds the real and imaginary parts, and cannot be transformed")
    signal, gives_real = widened(x).moveaxis(axis, -2), inverse and onesided
    if length is None:
        (length,) = fixed([(x.shape[axis] - 1) * 2 if gives_real else x.shape[axis]], "the length of its transform")
    if length < 1:
        raise scope.refuse(f"cannot take a Fourier transform of length {length}")
    if gives_real:
        scope.require_equal(x.shape[-1], 2, "a one-sided spectrum must be complex")
        half = _fitted(signal, length // 2 + 1)
        mirrored = half[..., (length - 1) // 2 : 0 : -1, :] * np.array([1, -1])
        y = emit(Fourier(length, inverse=True), concatenate([half, mirrored], -2))[..., :1]
    else:
        y = emit(Fourier(length // 2 + 1 if onesided else length, inverse), _fitted(signal, length))
    return (y / length if inverse else y).moveaxis(-2, axis).astype(x.dtype)
