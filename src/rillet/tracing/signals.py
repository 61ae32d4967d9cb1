"""Convolution and the short-time Fourier transform, on tracers and plain arrays alike."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rillet.graph import Dim, scope
from rillet.ops import Wire, convolve
from rillet.tracing.calling import on_wires
from rillet.tracing.tracer import Operand, Tracer, dim_of


def conv(
    x: Operand,
    weights: Operand,
    bias: Operand = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Any:
    """Correlate `[batch, channels, *space]` with `[filters, channels / groups, *taps]`, as ONNX's Conv does.

    `stride`, `dilation` and `padding` are one number, or one for each axis of space. An axis's padding, of zeros,
    may be a pair: `padding=[(2, 0)]` makes a filter of three taps causal.
    """

    def build(x: Wire, weights: Wire, *biases: Wire) -> list[Wire]:
        rank, dtype = x.rank - 2, np.result_type(*(wire.dtype for wire in (x, weights, *biases)))
        strides, dilations = ([*map(operator.index, _for_each(n, rank))] for n in (stride, dilation))
        if min([*strides, *dilations], default=1) < 1:
            raise scope.refuse("strides and dilations must be positive")
        pads = [_ends(amount) for amount in _for_each(padding, rank)]
        y = convolve(
            x.astype(dtype), weights.astype(dtype), pads=pads, strides=strides, dilations=dilations, groups=groups
        )
        return [sum((b.astype(dtype).reshape((y.shape[1],) + (1,) * rank) for b in biases), y)]

    return on_wires(build, x, weights, *([] if bias is None else [bias]))[0]


def _for_each(value: Any, count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise scope.refuse(f"{value} must be one number or have {count} item(s). Write one axis's two ends as [(2, 0)]")
    return list(value)


def _ends(amount: Any) -> tuple[Dim, Dim]:
    before, after = _for_each(amount, 2)
    return dim_of(before), dim_of(after)


def _framing(window: Operand, hop: int, dtype: Any) -> tuple[Any, int]:
    """The window takes the signal's precision, so that a float64 one from NumPy does not double the work."""
    window = window if isinstance(window, Tracer) else np.asarray(window)
    if window.ndim != 1 or not len(window) or operator.index(hop) < 1:
        raise scope.refuse("the window must be a vector, such as np.hanning(513)[:-1], and the hop must be positive")
    return window.astype(np.result_type(dtype, np.float32)), len(window)


def stft(x: Operand, window: Operand, hop: int) -> Any:
    """From `[..., samples]` to complex `[..., frames, len(window) // 2 + 1]`. Nothing is padded."""
    x = x if isinstance(x, Tracer) else np.asarray(x)
    window, size = _framing(window, hop, x.dtype)
    return np.fft.rfft(sliding_window_view(x, size, axis=-1)[..., ::hop, :] * window)


def istft(spectrum: Operand, window: Operand, hop: int) -> Any:
    """The inverse of `stft` with this window and hop: `(frames - 1) * hop + len(window)` samples.

    The first and last `len(window) - hop` of them fade, since fewer frames hold them. Pad by that much to keep them.
    """
    spectrum = spectrum if isinstance(spectrum, Tracer) else np.asarray(spectrum)
    window, size = _framing(window, hop, spectrum.real.dtype)
    if spectrum.ndim < 2:
        raise scope.refuse("a spectrum must be [..., frames, bins]")
    bins = dim_of(spectrum.shape[-1])
    scope.require_equal(bins, size // 2 + 1, f"a window of {size} goes with {size // 2 + 1} bins")
    overlaps, batch = -(-size // hop), [(0, 0)] * (spectrum.ndim - 2)
    spare = overlaps * hop - size
    weight = np.pad(window * window, (0, spare)).reshape(overlaps, hop).sum(0)
    if not isinstance(weight, Tracer) and not (weight > 1e-11 * weight.max()).all():
        raise scope.refuse(f"with a hop of {hop}, some samples are in no frame of this window. Use a shorter hop")
    frames = np.fft.irfft(spectrum, size) * (window / np.tile(weight, overlaps)[:size])
    frames = np.pad(frames, [*batch, (0, 0), (0, spare)])
    first, *others = (
        np.pad(frames[..., i * hop : (i + 1) * hop], [*batch, (i, overlaps - 1 - i), (0, 0)]) for i in range(overlaps)
    )
    blocks = sum(others, first)
    return blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * hop)[..., : -spare or None]
