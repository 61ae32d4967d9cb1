"""What an operator tells of itself: how exact it is, which input positions it reads, and what it costs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from typing import Any, TypeAlias, cast

from rillet.graph import dims, scope
from rillet.graph.dims import Dim
from rillet.graph.facts import Fact


class Validation(Enum):
    """How closely two engines should agree on an operator."""

    EXACT = "exact"
    ROUNDING = "rounding"
    RANDOM = "random"


def least_exact(found: Iterable[Validation]) -> Validation:
    return max(found, key=list(Validation).index, default=Validation.EXACT)


@dataclass(frozen=True)
class Reads:
    """Position `i` of an output axis reads `floor(i * stride) + offset + j * dilation`, for `j < size`, of an
    input's axis. With `prefix`, it reads all earlier positions too."""

    input: int
    axis: int
    size: Dim = 1
    dilation: int = 1
    offset: Dim = 0
    stride: Fraction = Fraction(1)
    prefix: bool = False

    def __post_init__(self) -> None:
        if type(self.stride) is not Fraction:
            object.__setattr__(self, "stride", Fraction(self.stride).limit_denominator())

    @property
    def is_same_position(self) -> bool:
        return self == Reads(self.input, self.axis)


Axes: TypeAlias = Sequence[Sequence[Sequence[Reads]]]
"""What each axis of each output reads, indexed by output and then by axis. Other input axes are read whole."""


def checked_axes(name: str, axes: Any, outputs: Sequence[Fact]) -> Axes:
    """What a user's `axes` gave, if it is nested as `outputs` need."""

    def is_list(value: Any, length: int | None = None) -> bool:
        return isinstance(value, list | tuple) and length in (None, len(value))

    if not (
        is_list(axes, len(outputs))
        and all(is_list(own, fact.rank) for own, fact in zip(axes, outputs, strict=True))
        and all(is_list(reads) and all(isinstance(x, Reads) for x in reads) for own in axes for reads in own)
    ):
        ranks = " and ".join(str(fact.rank) for fact in outputs)
        raise scope.refuse(
            f"the axes of {name} must hold a list of Reads for each of {ranks} output axes, not {axes!r}"
        )
    return cast(Axes, axes)


@dataclass(frozen=True)
class Cost:
    adds: Dim = 0
    muls: Dim = 0
    compares: Dim = 0
    divides: Dim = 0
    bytes: Dim = 0

    def _counts(self) -> tuple[Dim, ...]:
        return self.adds, self.muls, self.compares, self.divides, self.bytes

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(self._counts(), other._counts(), strict=True)))

    def __mul__(self, times: Dim) -> Cost:
        return Cost(*(count * times for count in self._counts()))

    @property
    def operations(self) -> Dim:
        return self.adds + self.muls + self.compares + self.divides

    @staticmethod
    def moving(*facts: Fact) -> Cost:
        return Cost(bytes=dims.total(fact.size * fact.dtype.itemsize for fact in facts))
