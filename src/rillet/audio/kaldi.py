"""Kaldi's filter-bank features, under the argument names of `torchaudio.compliance.kaldi`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rillet.audio.mel import triangles
from rillet.audio.samples import as_signal, chosen, frames, padded, require_counts
from rillet.graph import Array, scope
from rillet.tracing.tracer import Operand

_EPSILON = float(np.finfo(np.float32).eps)
"""The floor under every logarithm."""
_WINDOWS: dict[str, Callable[[int], Array]] = {
    "povey": lambda size: np.hanning(size) ** 0.85,
    "hanning": np.hanning,
    "hamming": np.hamming,
    "blackman": np.blackman,
    "rectangular": np.ones,
}


def fbank(
    x: Operand,
    sample_frequency: float = 16000.0,
    *,
    num_mel_bins: int = 23,
    frame_length: float = 25.0,
    frame_shift: float = 10.0,
    snip_edges: bool = True,
    dither: float = 0.0,
    remove_dc_offset: bool = True,
    preemphasis_coefficient: float = 0.97,
    window_type: str = "povey",
    round_to_power_of_two: bool = True,
    low_freq: float = 20.0,
    high_freq: float = 0.0,
    use_power: bool = True,
    use_log_fbank: bool = True,
    use_energy: bool = False,
    raw_energy: bool = True,
    energy_floor: float = 1.0,
    htk_compat: bool = False,
    axis: int = -1,
) -> Any:
    """From `[..., samples]` to `[..., frames, num_mel_bins]`, and one more column with `use_energy`.

    Frames are measured in milliseconds. Samples are not scaled, and most models expect the range of int16.
    """
    size, hop = (int(sample_frequency * duration / 1000) for duration in (frame_length, frame_shift))
    if size < 2 or hop < 1:
        raise scope.refuse(f"frames of {frame_length} ms every {frame_shift} ms are too short at {sample_frequency} Hz")
    if dither:
        raise scope.refuse("fbank adds no noise. Pass dither=0, and add any noise to the samples")
    n_fft = 1 << (size - 1).bit_length() if round_to_power_of_two else size
    filters = _filters(sample_frequency, n_fft, num_mel_bins, low_freq, high_freq)

    x = as_signal(x, axis)
    raw = frames(x if snip_edges else _mirrored(x, size, hop), size, hop)
    if remove_dc_offset:
        raw = raw - raw.mean(-1, keepdims=True)
    previous = np.concatenate([raw[..., :1], raw[..., :-1]], -1)
    window = chosen("window_type", window_type, _WINDOWS)(size).astype(x.dtype)
    windowed = (raw - float(preemphasis_coefficient) * previous) * window
    spectrum = np.fft.rfft(windowed, n_fft)
    power = spectrum.real**2 + spectrum.imag**2
    mels = (power if use_power else np.sqrt(power)) @ filters.astype(x.dtype)
    if use_log_fbank:
        mels = np.log(np.maximum(mels, _EPSILON))
    if not use_energy:
        return mels
    energy = np.square(raw if raw_energy else windowed).sum(-1, keepdims=True)
    energy = np.log(np.maximum(energy, max(float(energy_floor), _EPSILON)))
    return np.concatenate([mels, energy] if htk_compat else [energy, mels], -1)


def _mirrored(x: Any, size: int, hop: int) -> Any:
    """Padded so that each frame is centred on its hop, and a last hop counts if half of it is there."""
    before = size // 2 - hop // 2
    after = size - before - hop + hop // 2
    return padded(x, max(before, 0), after, "symmetric")[..., max(-before, 0) :]


def _filters(rate: float, n_fft: int, count: int, low: float, high: float) -> Array:
    """`[bins, count]`: triangles in HTK's mels, where librosa's are in Hz. A `high` up to 0 counts from Nyquist's."""
    require_counts(num_mel_bins=count)
    high = high if high > 0 else rate / 2 + high
    if not 0 <= low < high <= rate / 2:
        raise scope.refuse(f"low_freq and high_freq give {low} to {high} Hz, which is no band within 0 to {rate / 2}")
    corners = np.linspace(np.log1p(low / 700), np.log1p(high / 700), count + 2)
    return triangles(np.log1p(np.fft.rfftfreq(n_fft, 1 / rate) / 700), corners)
