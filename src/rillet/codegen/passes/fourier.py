"""The fast Fourier transform, as a few small contractions.

A length `a * b` is `b` transforms of length `a`, a twiddle, then `a` transforms of length `b`. Each stage
with a small radix is a dense matrix, so it gets the register tiles, fusion and threads of any other kernel.
"""

from __future__ import annotations

import math

import numpy as np

from rillet.graph import Array
from rillet.ops import Wire, constant, contract, known, pad

_LARGEST_RADIX = 32
_LARGEST_DENSE_PRIME = 256


def fourier_by_contractions(x: Wire, bins: int, inverse: bool) -> Wire:
    """The meaning of `Fourier`. Inside, real and imaginary parts are planes: `[batch, parts, n]`."""
    *batch, length, parts = x.shape
    planes = x.reshape((-1, length, parts)).moveaxis(2, 1)
    return _transform(planes, bins, 1 if inverse else -1).moveaxis(1, 2).reshape((*batch, bins, 2))


def _roots(exponents: Array, length: int, sign: int) -> Array:
    """Quarter turns are exact, so that bins which must be real are."""
    roots: Array = np.exp(sign * 2j * np.pi * (exponents % length) / length)
    return np.asarray(np.where(4 * exponents % length == 0, np.round(roots), roots))


def _as_matrices(factors: Array, x: Wire) -> Wire:
    """Complex factors as `[parts of x, 2, ...]`."""
    return constant(np.array([[factors.real, factors.imag], [-factors.imag, factors.real]])[: x.shape[1]], x.dtype)


def _times(x: Wire, factors: Array) -> Wire:
    """`[batch, parts, ...]` times complex constants."""
    matrices = _as_matrices(factors, x)
    from_real = x[:, :1] * matrices[0]
    return from_real if x.shape[1] == 1 else from_real + x[:, 1:] * matrices[1]


def _transform(x: Wire, bins: int, sign: int) -> Wire:
    batch, parts = x.shape[:2]
    (length,) = known(x.shape[2:])
    divisors = [d for d in range(2, math.isqrt(length) + 1) if length % d == 0]
    if length <= _LARGEST_RADIX or (not divisors and length <= _LARGEST_DENSE_PRIME):
        matrix = _roots(np.outer(np.arange(length), np.arange(bins)), length, sign)
        return contract(x, "bpn", _as_matrices(matrix, x), "pqnk", "bqk")
    if not divisors:
        return _by_convolution(x, bins, sign)
    radix = max(d for d in divisors if d <= _LARGEST_RADIX or d == divisors[0])
    rest = length // radix
    # Input n = i * rest + j and output k = u + radix * v.
    grid = x.reshape((batch, parts, radix, rest))
    if radix <= _LARGEST_DENSE_PRIME:
        matrix = _roots(np.outer(np.arange(radix), np.arange(radix)), radix, sign)
        first = contract(grid, "bpij", _as_matrices(matrix, x), "pqiu", "bquj")
    else:
        columns = _transform(grid.moveaxis(3, 1).reshape((batch * rest, parts, radix)), radix, sign)
        first = columns.reshape((batch, rest, 2, radix)).moveaxis(1, 3)
    twiddled = _times(first, _roots(np.outer(np.arange(radix), np.arange(rest)), length, sign))
    needed = -(-bins // radix)
    if rest <= _LARGEST_RADIX:
        matrix = _roots(np.outer(np.arange(rest), np.arange(needed)), rest, sign)
        second = contract(twiddled, "bpuj", _as_matrices(matrix, twiddled), "pqjv", "bqvu")
    else:
        rows = _transform(twiddled.moveaxis(2, 1).reshape((batch * radix, 2, rest)), needed, sign)
        second = rows.reshape((batch, radix, 2, needed)).moveaxis(1, 3)
    return second.reshape((batch, 2, needed * radix)).narrow(2, 0, bins)


def _by_convolution(x: Wire, bins: int, sign: int) -> Wire:
    """Bluestein's identity, `2nk = n^2 + k^2 - (k - n)^2`, makes a prime length a convolution of any longer one."""
    (length,) = known(x.shape[2:])
    size = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    response = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(pad(_times(x, chirp), 2, 0, size - length), size, -1)
    return _times(_transform(_times(spectrum, np.fft.fft(response) / size), bins, 1), chirp[:bins])
