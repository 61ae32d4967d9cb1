"""Operators that make values out of attributes and sizes, and the one that makes a size out of a value."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rillet.graph import I64, U64, Array, Cost, Dim, DType, Fact, Op, Validation, scope

_LARGEST_COMPARED = 1 << 12  # bigger constants are equal only to themselves


@dataclass(frozen=True)
class Source(Op):
    families = ("source",)

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        return Cost()


@dataclass(frozen=True, eq=False)
class Constant(Source):
    value: Array

    @cached_property
    def _key(self) -> object:
        small = self.value.size <= _LARGEST_COMPARED
        return (self.value.dtype, self.value.shape, self.value.tobytes()) if small else id(self.value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    @property
    def info(self) -> str:
        return str(self.value.ravel().tolist()) if self.value.size <= 8 else ""

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return [Fact(self.value.dtype, self.value.shape)]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [self.value]


@dataclass(frozen=True)
class Sizes(Source):
    """A small integer or boolean tensor whose elements are dims, such as a shape."""

    values: tuple[Dim, ...]
    shape: tuple[int, ...]
    dtype: DType

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return [Fact(self.dtype, self.shape)]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [np.array(self.values).astype(self.dtype).reshape(self.shape)]


@dataclass(frozen=True)
class Iota(Source):
    """0, 1, ... up to `count`, as int64."""

    count: Dim

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        scope.require(self.count, at_least=0, reason="a range cannot have a negative length")
        return [Fact(I64, (self.count,))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        assert isinstance(self.count, int)
        return [np.arange(self.count, dtype=I64)]


@dataclass(frozen=True)
class Entropy(Source):
    """64 new random bits each time it runs. Random tensors hash these with each element's position."""

    @property
    def validation(self) -> Validation:
        return Validation.RANDOM

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return [Fact(U64, ())]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [np.array(secrets.randbits(64), U64)]


@dataclass(frozen=True)
class Measure(Source):
    """Binds a symbol to an int64 scalar, so that shapes can depend on data. It passes the scalar on."""

    symbol: str

    @property
    def binds(self) -> tuple[str, ...]:
        return (self.symbol,)

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        if inputs[0] != Fact(I64, ()):
            raise scope.refuse(f"a size must be one int64, not {inputs[0]}")
        return inputs

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return inputs

    def bound_sizes(self, outputs: Sequence[Array]) -> Sequence[int]:
        return [int(outputs[0])]
