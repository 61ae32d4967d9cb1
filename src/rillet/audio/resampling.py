"""Changing the sample rate, with a Kaiser-windowed sinc."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from rillet.audio.samples import as_signal, padded, windows
from rillet.graph import Array, scope
from rillet.tracing.tracer import Operand, Tracer

_ATTENUATION = 100
"""Of the stop band, in dB."""
_LARGEST_TABLE = 1 << 20
"""The most weights in a bank of phases, and the largest term of a ratio."""
_DEGREE = 7
"""Of the polynomials that stand for a larger bank. Their error is below the stop band's."""
_BLOCK_ELEMENTS = 1 << 18


def resample(x: Operand, from_rate: float, to_rate: float, *, axis: int = -1, passband: float = 0.9) -> Any:
    """`ceil(samples * to_rate / from_rate)` samples, the first at the time of the first of `x`, with zeros around it.

    `passband` is the share of the lower Nyquist frequency that is kept flat. All above that frequency is removed.
    A smaller share makes the filter shorter, and so the delay of a stream.
    """
    x, (up, down) = as_signal(x, axis), _ratio(from_rate, to_rate)
    if not 0 < passband < 1:
        raise scope.refuse(f"passband must be between 0 and 1, not {passband}")
    if up == down:
        return np.moveaxis(x.copy(), -1, axis)
    lowpass = _Lowpass(min(up / down, 1), passband)
    if 2 * lowpass.reach > _LARGEST_TABLE:
        raise scope.refuse(
            f"from {from_rate} to {to_rate} Hz the filter would have over {_LARGEST_TABLE} taps. "
            "Resample in two steps, or lower passband"
        )
    is_small = (down + 2 * lowpass.reach) * up <= _LARGEST_TABLE
    periods = (_by_phases if is_small else _by_polynomials)(x, up, down, lowpass)
    y = periods.reshape(*x.shape[:-1], periods.shape[-2] * up)
    return np.moveaxis(y[..., : (x.shape[-1] * up + down - 1) // down], -1, axis)


def _ratio(from_rate: float, to_rate: float) -> tuple[int, int]:
    """In each period, `up` samples are made from `down`."""
    try:
        source, target = Fraction(str(from_rate)), Fraction(str(to_rate))  # as typed: 0.1 is a tenth
    except ValueError:
        source = target = Fraction(0)
    if min(source, target) <= 0:
        raise scope.refuse(f"sample rates must be positive numbers, not {from_rate!r} and {to_rate!r}")
    up, down = (target / source).as_integer_ratio()
    if max(up, down) > _LARGEST_TABLE:
        raise scope.refuse(
            f"the ratio of {to_rate} to {from_rate} Hz is {up}/{down}, and neither term may pass {_LARGEST_TABLE}. "
            "Round the rates"
        )
    return up, down


@dataclass(frozen=True)
class _Lowpass:
    """The impulse response, as a function of time in input samples. Its length and shape are by Kaiser's formulas."""

    stop: float
    """Where the stop band starts, as a share of the input's Nyquist frequency."""
    passband: float

    @property
    def reach(self) -> int:
        """It is zero from this many samples away."""
        transition = math.pi * self.stop * (1 - self.passband)
        return math.ceil((_ATTENUATION - 7.95) / (2.285 * transition) / 2)

    def __call__(self, time: Array) -> Array:
        cutoff, beta = self.stop * (1 + self.passband) / 2, 0.1102 * (_ATTENUATION - 8.7)
        window = np.i0(beta * np.sqrt(np.maximum(1 - (time / self.reach) ** 2, 0))) / np.i0(beta)
        return np.where(abs(time) < self.reach, cutoff * np.sinc(cutoff * time) * window, 0)


def _by_phases(x: Any, up: int, down: int, lowpass: _Lowpass) -> Any:
    """`[..., periods, up]`. Each sample of a period has its own filter, so this is one matrix product."""
    bank = _phase_bank(up, down, lowpass).astype(x.dtype)
    before = lowpass.reach - 1
    return _product(windows(padded(x, before, len(bank) - before), len(bank), down), bank)


@lru_cache(maxsize=8)
def _phase_bank(up: int, down: int, lowpass: _Lowpass) -> Array:
    taps = np.arange(1 - lowpass.reach, (up - 1) * down // up + lowpass.reach + 1)
    return lowpass(taps[:, None] - np.arange(up) * down / up)


def _by_polynomials(x: Any, up: int, down: int, lowpass: _Lowpass) -> Any:
    """The same for a ratio with too many phases to store, such as 16000/44101, by Farrow's structure.

    Between two input samples, each tap is a polynomial in the output's place there. So a few fixed filters give the
    coefficients of the signal's own polynomial in each gap, and an output evaluates the one that it falls in.
    """
    taps = np.arange(1 - lowpass.reach, lowpass.reach + 1)
    nodes = chebyshev.chebpts1(_DEGREE + 1)
    bank = chebyshev.chebfit(nodes, lowpass(taps - (nodes[:, None] + 1) / 2), _DEGREE).T.astype(x.dtype)
    gaps, places = np.divmod(np.arange(up) * down, up)
    basis = chebyshev.chebvander(2 * places / up - 1, _DEGREE).astype(x.dtype)

    span, before = down + len(taps) - 1, lowpass.reach - 1
    periods = windows(padded(x, before, span - before), span, down)
    coefficients = _product(windows(periods, len(taps), 1), bank)
    return (coefficients[..., gaps, :] * basis).sum(-1)


def _product(rows: Any, bank: Array) -> Any:
    """`rows @ bank`. NumPy has to copy rows that overlap, so it gets a few at a time."""
    if isinstance(rows, Tracer):
        return rows @ bank
    result, step = np.empty((*rows.shape[:-1], bank.shape[1]), bank.dtype), -(-_BLOCK_ELEMENTS // len(bank))
    for signal in np.ndindex(rows.shape[:-2]):
        for start in range(0, rows.shape[-2], step):
            block = (*signal, slice(start, start + step))
            result[block] = np.ascontiguousarray(rows[block]) @ bank
    return result
