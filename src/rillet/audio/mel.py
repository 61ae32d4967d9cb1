"""Log-mel spectrograms, as librosa and Whisper compute them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from rillet.audio.samples import as_array, as_signal, chosen, frames, padded, require_counts
from rillet.graph import Array, scope
from rillet.tracing.tracer import Operand


class _Defaults(NamedTuple):
    sample_rate: int
    n_fft: int
    hop_length: int
    n_mels: int
    pad_mode: str


_CONVENTIONS = {
    "librosa": _Defaults(22050, 2048, 512, 128, "constant"),
    "whisper": _Defaults(16000, 400, 160, 80, "reflect"),
}
_PAD_MODES = {mode: mode for mode in ("constant", "reflect", "edge")}
_WINDOWS: dict[str, Callable[[int], Array]] = {
    "hann": np.hanning,
    "hamming": np.hamming,
    "blackman": np.blackman,
    "boxcar": np.ones,
}

# Slaney's mel scale is linear up to a knee, and logarithmic above it.
_KNEE_HZ, _KNEE_MELS, _MELS_PER_NEPER = 1000, 15, 27 / math.log(6.4)


def log_mel(
    x: Operand,
    sample_rate: float | None = None,
    *,
    convention: Literal["librosa", "whisper"] = "librosa",
    n_fft: int | None = None,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Operand = "hann",
    center: bool = True,
    pad_mode: str | None = None,
    power: float = 2.0,
    n_mels: int | None = None,
    fmin: float = 0.0,
    fmax: float | None = None,
    htk: bool = False,
    norm: Literal["slaney"] | None = "slaney",
    amin: float = 1e-10,
    top_db: float | None = 80.0,
    peak_db: Operand = None,
    axis: int = -1,
) -> Any:
    """From `[..., samples]` to `[..., n_mels, frames]`: librosa's `power_to_db(melspectrogram())`, or Whisper's input.

    What is left as None follows the convention. Both raise all that is more than `top_db` under the clip's peak, which
    a stream cannot know. To stream, state the peak as `peak_db`, or pass `top_db=None`.
    """
    usual, is_whisper = chosen("convention", convention, _CONVENTIONS), convention == "whisper"
    sample_rate = usual.sample_rate if sample_rate is None else sample_rate
    n_fft = usual.n_fft if n_fft is None else n_fft
    hop_length = usual.hop_length if hop_length is None else hop_length
    n_mels = usual.n_mels if n_mels is None else n_mels
    require_counts(n_fft=n_fft, hop_length=hop_length, n_mels=n_mels)
    if is_whisper and sample_rate != usual.sample_rate:
        raise scope.refuse(f"Whisper takes 16000 Hz. Pass it rillet.audio.resample(x, {sample_rate}, 16000)")
    if as_array(x).dtype.kind in "iu":
        raise scope.refuse("log_mel takes samples from -1 to 1, not integers. Divide int16 by 32768")
    if amin <= 0 or power <= 0 or (top_db or 0) < 0:
        raise scope.refuse("amin and power must be positive, and top_db cannot be negative")
    filters = _filters(sample_rate, n_fft, n_mels, fmin, sample_rate / 2 if fmax is None else fmax, htk, norm)

    x = as_signal(x, axis)
    if center:
        x = padded(x, n_fft // 2, n_fft // 2, chosen("pad_mode", pad_mode or usual.pad_mode, _PAD_MODES))
    pieces = frames(x, n_fft, hop_length)[..., : -1 if is_whisper else None, :]
    spectrum = np.fft.rfft(pieces * _window(window, win_length, n_fft).astype(x.dtype))
    energy = spectrum.real**2 + spectrum.imag**2
    mels = (energy if power == 2 else energy ** float(power / 2)) @ filters.astype(x.dtype)
    decibels = 10 * np.log10(np.maximum(np.swapaxes(mels, -1, -2), float(amin)))
    if top_db is not None:
        peak = _peak(decibels) if peak_db is None else as_array(peak_db).astype(x.dtype)
        decibels = np.maximum(decibels, peak - float(top_db))
    return decibels / 40 + 1 if is_whisper else decibels


def _peak(decibels: Any) -> Any:
    """Of each clip. A refusal to stream quotes the node's name, so that holds the way out."""
    with scope.origin("log_mel's peak, which peak_db= or top_db=None does without"):
        return decibels.max((-2, -1), keepdims=True, initial=-np.inf)


def _window(window: Operand, length: int | None, n_fft: int) -> Any:
    """In the middle of `n_fft` samples. One given by name is periodic."""
    if isinstance(window, str):
        length = n_fft if length is None else length
        require_counts(win_length=length)
        window = chosen("window", window, _WINDOWS)(length + 1)[:-1]
    window = as_array(window)
    if window.ndim != 1 or len(window) > n_fft or length not in (None, len(window)):
        raise scope.refuse(f"the window must be a name or a vector of win_length, which is at most n_fft, {n_fft}")
    spare = n_fft - len(window)
    return padded(window, spare // 2, spare - spare // 2)


def _filters(rate: float, n_fft: int, count: int, fmin: float, fmax: float, htk: bool, norm: str | None) -> Array:
    """`[bins, count]`: triangles in Hz, whose corners are evenly spaced in mels."""
    if rate <= 0 or not 0 <= fmin < fmax:
        raise scope.refuse(f"there is no band from fmin={fmin} to fmax={fmax} at a sample rate of {rate}")
    if htk:
        corners = 700 * np.expm1(np.linspace(math.log1p(fmin / 700), math.log1p(fmax / 700), count + 2))
    else:
        corners = _slaney_hertz(np.linspace(_slaney_mels(fmin), _slaney_mels(fmax), count + 2))
    has_unit_area = chosen("norm", norm, {"slaney": True, None: False})
    heights = 2 / (corners[2:] - corners[:-2]) if has_unit_area else 1
    return np.asarray(triangles(np.fft.rfftfreq(n_fft, 1 / rate), corners) * heights)


def triangles(points: Array, corners: Array) -> Array:
    """`[points, corners - 2]`. Each column rises from 0 at one corner to 1 at the next, and is 0 again at a third."""
    return np.stack([np.interp(points, corners[i : i + 3], [0, 1, 0]) for i in range(len(corners) - 2)], 1)


def _slaney_mels(hertz: float) -> float:
    ratio = hertz / _KNEE_HZ
    return _KNEE_MELS * ratio if ratio < 1 else _KNEE_MELS + _MELS_PER_NEPER * math.log(ratio)


def _slaney_hertz(mels: Array) -> Array:
    return _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_NEPER))
