"""Fourier transforms. The window functions come from the standard's function bodies."""

from __future__ import annotations

from rillet.formats.common.operands import fixed, integer
from rillet.formats.common.operators.fourier import fourier_transform, with_fixed_length
from rillet.formats.common.refusals import require_rank
from rillet.formats.onnx.registry import importer
from rillet.ops import Fourier, Wire, emit
from rillet.ops.layers.pointwise import widened


@importer("STFT")
def short_time_transform(x: Wire, step: Wire, window: Wire | None, length: Wire | None, *, onesided: int = 1) -> Wire:
    x = x.unsqueeze(2) if x.rank == 2 else x  # PyTorch leaves out the axis of parts
    require_rank(x, 3, "the signal")
    what = "the length of its frames"
    size = integer(length, what) if length else fixed([window.size if window else x.shape[1]], what)[0]
    frames = widened(x).windows(1, size, integer(step, "its step")).moveaxis(-1, -2)
    if window:
        frames = frames * widened(window).reshape((size, 1))
    return emit(Fourier(size // 2 + 1 if onesided else size), with_fixed_length(frames)).astype(x.dtype)


@importer("DFT")
def discrete_transform(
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
    length = integer(given_length, "the length of its transform") if given_length else None
    return fourier_transform(x, axis, length, inverse=bool(inverse), onesided=bool(onesided))
