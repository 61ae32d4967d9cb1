"""Floats that stand for ratios of integers, such as `T / 160.0`, and the sizes up to which they do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rillet.graph import Dim, DType, dims, periodic
from rillet.graph.facts import F32, F64
from rillet.ops.positions.regions import Region

_LARGEST_WHOLE = 1 << 24  # float32 holds every integer up to this
_LARGEST_WHOLE_DOUBLE = 1 << 53
_LARGEST_TERM = 1 << 10  # of a binary fraction that is taken at its word; 0.1 is not one
_LARGEST_SIZE = 1 << 33  # float64 is trusted if it is exact for sizes up to this


@dataclass(frozen=True)
class Real:
    """`numerator / denominator`, but for rounding.

    Only a division rounds, and only whole numbers are added after it. So where the ratio is whole, the float is too.
    """

    numerator: Dim
    denominator: int = 1
    limits: frozenset[Dim] = frozenset()
    """Conditions on sizes, under which the steps before any division are exact."""
    error: Dim = 0
    """The float is within `error / 2**24` of the ratio, counted in units of `1 / denominator`."""

    @classmethod
    def of(cls, number: float) -> Real | None:
        if not math.isfinite(number):
            return None
        numerator, denominator = number.as_integer_ratio()
        is_plain = max(abs(numerator), denominator) <= (_LARGEST_WHOLE if denominator == 1 else _LARGEST_TERM)
        return cls(numerator, denominator) if is_plain else None

    @property
    def is_binary(self) -> bool:
        """Whether the float is the very ratio, within the limits."""
        return self.error == 0 and self.denominator.bit_count() == 1

    @property
    def is_whole(self) -> bool:
        return self.error == 0 and self.denominator == 1

    def __neg__(self) -> Real:
        return replace(self, numerator=-self.numerator)

    def plus(self, other: Real) -> Real | None:
        if not ((self.is_binary and other.is_binary) or self.is_whole or other.is_whole):
            return None
        numerator = self.numerator * other.denominator + other.numerator * self.denominator
        limits = self.limits | other.limits
        return Real(numerator, self.denominator * other.denominator, limits, self.error + other.error)._reduced()

    def times(self, other: Real) -> Real | None:
        limits = self.limits | other.limits
        for a, b in ((self, other), (other, self)):
            if b.is_whole and b.numerator in (-1, 0, 1):
                return replace(a, numerator=a.numerator * b.numerator, limits=limits)._reduced()
        if not (self.is_binary and other.is_binary):
            return None
        return Real(self.numerator * other.numerator, self.denominator * other.denominator, limits)._reduced()

    def over(self, other: Real) -> Real | None:
        if not (self.is_binary and other.is_binary and isinstance(other.numerator, int) and other.numerator):
            return None
        numerator = self.numerator * other.denominator * (1 if other.numerator > 0 else -1)
        return Real(numerator, self.denominator * abs(other.numerator), self.limits | other.limits)._reduced()

    def over_multiple(self, other: Real) -> Real | None:
        """The ratio of two whole sizes, if it is one number, as for a resize to twice the length."""
        slopes = [periodic.slope(x.numerator) if x.is_whole else None for x in (self, other)]
        if not (slopes[0] and slopes[1]):
            return None
        up, down = (slopes[0] / slopes[1]).as_integer_ratio()
        is_fixed = periodic.extent(self.numerator * down - other.numerator * up) == (0, 0)
        return Real(up, down, self.limits | other.limits) if is_fixed else None

    def stored(self, dtype: DType, region: Region) -> Real | None:
        """As the result of an operation in this dtype."""
        common = math.gcd(*(factor for _, factor in dims.terms_of(self.numerator))) if self.is_binary else 1
        size = region.magnitude(self.numerator // (common & -common or 1))  # a power of two only moves the exponent
        if size is None or dtype not in (F32, F64):
            return None
        if dtype == F64:
            largest = dims.value_of(size, dict.fromkeys(dims.symbols_of(size), _LARGEST_SIZE))
            return self if largest < _LARGEST_WHOLE_DOUBLE else None
        if self.is_binary:
            return replace(self, limits=self.limits | {_LARGEST_WHOLE - size})
        return replace(self, error=self.error + size)

    def margins(self, region: Region) -> Iterator[Dim]:
        """Conditions on sizes, under which rounding takes the float neither to a whole number nor past one."""
        if self.error == 0:
            return
        gap: Dim = 1
        if region.coordinates.isdisjoint(dims.symbols_of(self.numerator)):  # most lengths are far from a whole number
            gap = dims.minimum((self.numerator - 1) % self.denominator, (-self.numerator - 1) % self.denominator) + 1
        yield gap * _LARGEST_WHOLE - 1 - self.error

    def _reduced(self) -> Real:
        """In lowest terms. The error stays, which only overstates it."""
        common = math.gcd(self.denominator, *(factor for _, factor in dims.terms_of(self.numerator)))
        return replace(self, numerator=self.numerator // common, denominator=self.denominator // common)
