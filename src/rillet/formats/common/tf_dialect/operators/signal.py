"""Fourier transforms, spectrograms and cepstra."""

from __future__ import annotations

import math

import numpy as np

from rillet.formats.common.operands import fixed, integers, scalar
from rillet.formats.common.operators.fourier import fourier_transform
from rillet.formats.common.refusals import malformed, require_rank
from rillet.formats.common.tf_dialect.registry import importer
from rillet.formats.common.tf_dialect.values import Complex
from rillet.graph import F32, F64
from rillet.ops import Fourier, Wire, arange, constant, emit, floor, log, matmul, maximum, pad, sqrt, stack, where

_QUIETEST = 1e-12  # energy of a mel band, so that its logarithm is finite


def _transformed(x: Wire | Complex, axis: int, length: int | None, *, inverse: bool, onesided: bool) -> Wire:
    """With the real and imaginary parts along a new last axis."""
    parts = x.unsqueeze(-1) if isinstance(x, Wire) else stack([x.real, x.imaginary], -1)
    return fourier_transform(parts, axis - 1, length, inverse=inverse, onesided=onesided)


def _complex(parts: Wire) -> Complex:
    return Complex(parts[..., 0], parts[..., 1])


def _transforms(suffix: str, rank: int) -> None:
    def along(x: Complex, lengths: list[int] | list[None], *, inverse: bool, last: int) -> Complex:
        for axis, length in enumerate(lengths, last + 1 - len(lengths)):
            x = _complex(_transformed(x, axis, length, inverse=inverse, onesided=False))
        return x

    @importer(f"FFT{suffix}")
    def forward(x: Complex) -> Complex:
        return along(x, [None] * rank, inverse=False, last=-1)

    @importer(f"IFFT{suffix}")
    def backward(x: Complex) -> Complex:
        return along(x, [None] * rank, inverse=True, last=-1)

    @importer(f"RFFT{suffix}")
    def from_real(x: Wire, lengths: Wire) -> Complex:
        *outer, length = integers(lengths, "the length of its transform")
        return along(_complex(_transformed(x, -1, length, inverse=False, onesided=True)), outer, inverse=False, last=-2)

    @importer(f"IRFFT{suffix}")
    def to_real(x: Complex, lengths: Wire) -> Wire:
        *outer, length = integers(lengths, "the length of its transform")
        return _transformed(along(x, outer, inverse=True, last=-2), -1, length, inverse=True, onesided=True)[..., 0]


_transforms("", 1)
_transforms("2D", 2)
_transforms("3D", 3)


@importer("AudioSpectrogram")
def spectrogram(samples: Wire, *, window_size: int, stride: int, magnitude_squared: bool = False) -> Wire:
    """From `[samples, channels]` to `[channels, frames, bins]`, by a Hann window and a transform of a power of two."""
    require_rank(samples, 2, "the audio")
    if window_size < 2:
        raise malformed(f"its window has {window_size} samples")
    length = 1 << (window_size - 1).bit_length()
    frames = samples.transpose([1, 0]).windows(1, window_size, stride) * np.hanning(window_size + 1)[:-1]
    parts = emit(Fourier(length // 2 + 1), pad(frames, 2, 0, length - window_size).unsqueeze(-1))
    power = parts[..., 0] * parts[..., 0] + parts[..., 1] * parts[..., 1]
    return power if magnitude_squared else sqrt(power)


def _mel(hertz: Wire) -> Wire:
    return log(hertz / 700 + 1) * 1127


def mel_filters(bins: int, rate: Wire, bands: int, lowest: float, highest: float) -> Wire:
    """`[bins, bands]` triangles, evenly spaced in mel. They fold to a constant if the sample rate is one."""
    bottom, top = (_mel(constant(limit, F64)) for limit in (lowest, highest))
    width, positions = rate.astype(F64) * 0.5 / (bins - 1), arange(bins).astype(F64)
    is_used = (positions >= floor(lowest / width + 1.5)) & (positions <= floor(highest / width))
    place = where(is_used, (_mel(positions * width) - bottom) / (top - bottom) * (bands + 1) - 1, -1)
    return maximum(1 - abs(place[:, None] - arange(bands).astype(F64)), 0).astype(F32)


@importer("Mfcc")
def cepstrum(
    power: Wire,
    rate: Wire,
    *,
    upper_frequency_limit: float = 4000,
    lower_frequency_limit: float = 20,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Wire:
    require_rank(power, 3, "the spectrogram")
    bands, (bins,) = filterbank_channel_count, fixed(power.shape[2:], "its number of bins")
    if not (0 <= lower_frequency_limit < upper_frequency_limit and 0 < dct_coefficient_count <= bands and bins > 1):
        raise malformed("its limits are out of order, or it has more coefficients than bands")
    filters = mel_filters(bins, scalar(rate), bands, lower_frequency_limit, upper_frequency_limit)
    cosines = np.cos(np.outer(np.arange(bands) + 0.5, np.arange(dct_coefficient_count)) * math.pi / bands)
    energies = maximum(matmul(sqrt(power), filters), _QUIETEST)
    return matmul(log(energies), constant(cosines * math.sqrt(2 / bands), F32))
