"""Fourier transforms. The window functions come from the standard's function bodies."""

from __future__ import annotations

import numpy as np

from rillet.formats.common.operands import fixed, integer
from rillet.formats.common.refusals import malformed, require_rank
from rillet.formats.onnx.registry import importer
from rillet.graph import scope
from rillet.ops import Fourier, Wire, emit
from rillet.ops.functions import concatenate, pad
from rillet.ops.layers.pointwise import widened


def _with_fixed_ends(x: Wire) -> Wire:
    return x.reshape((*x.shape[:-2], *fixed(x.shape[-2:], "the length of its transform")))


def _fitted(x: Wire, length: int) -> Wire:
    """Cut or padded with zeros to `length` samples."""
    padded = pad(x, -2, 0, scope.larger(length - x.shape[-2], 0))
    return _with_fixed_ends(padded.narrow(-2, 0, length))


@importer("DFT")
def fourier_transform(
    x: Wire,
    given_length: Wire | None,
    given_axis: Wire | None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Wire:
    if axis is None:
        axis = integer(given_axis, "its axis") if given_axis else 1 if opset < 20 else -2
    if (axis := x.axis(axis)) == x.rank - 1:
        raise malformed("its last axis holds the real and imaginary parts, and cannot be transformed")
    signal, gives_real = widened(x).moveaxis(axis, -2), inverse and onesided
    if given_length:
        length = integer(given_length, "the length of its transform")
    else:
        (length,) = fixed([(x.shape[axis] - 1) * 2 if gives_real else x.shape[axis]], "the length of its transform")
    if length < 1:
        raise scope.refuse(f"cannot take a Fourier transform of length {length}")
    if gives_real:
        scope.require_equal(x.shape[-1], 2, "a one-sided spectrum must be complex")
        half = _fitted(signal, length // 2 + 1)
        mirrored = half[..., (length - 1) // 2 : 0 : -1, :] * np.array([1, -1])
        y = emit(Fourier(length, inverse=True), concatenate([half, mirrored], -2))[..., :1]
    else:
        y = emit(Fourier(length // 2 + 1 if onesided else length, bool(inverse)), _fitted(signal, length))
    return (y / length if inverse else y).moveaxis(-2, axis).astype(x.dtype)


@importer("STFT")
def short_time_transform(x: Wire, step: Wire, window: Wire | None, length: Wire | None, *, onesided: int = 1) -> Wire:
    x = x.unsqueeze(2) if x.rank == 2 else x  # PyTorch leaves out the axis of parts
    require_rank(x, 3, "the signal")
    what = "the length of its frames"
    size = integer(length, what) if length else fixed([window.size if window else x.shape[1]], what)[0]
    frames = widened(x).windows(1, size, integer(step, "its step")).moveaxis(-1, -2)
    if window:
        frames = frames * widened(window).reshape((size, 1))
    return emit(Fourier(size // 2 + 1 if onesided else size), _with_fixed_ends(frames)).astype(x.dtype)
