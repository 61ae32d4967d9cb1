"""Operators that rillet puts around one from outside, to say what the `Op` protocol cannot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np

from rillet.graph import Array, Cost, Fact, Op, Validation, dims, scope
from rillet.graph.graph import hook

Place: TypeAlias = tuple[int, int]
"""An output, and an axis of it."""


@dataclass(frozen=True)
class Wrapper(Op):
    inner: Op

    is_wrapper = True

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def info(self) -> str:
        return self.inner.info

    @property
    def families(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.inner.families

    @property
    def is_canonic(self) -> bool:  # type: ignore[override]
        return self.inner.is_canonic

    @property
    def validation(self) -> Validation:
        return self.inner.validation

    def free_symbols(self) -> frozenset[str]:
        return self.inner.free_symbols()

    def with_sizes(self, sizes: Mapping[str, int]) -> Self:
        return replace(self, inner=self.inner.with_sizes(sizes))


@dataclass(frozen=True)
class SizedByData(Wrapper):
    """Gives a symbol to each size that the facts of `inner` leave as None."""

    names: tuple[str, ...]
    places: tuple[Place, ...]

    @property
    def binds(self) -> tuple[str, ...]:
        return self.names

    @property
    def backward(self) -> Any:
        return hook(self.inner, "backward")

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return named(self.inner.facts(inputs), self.names)

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self.inner.eval(inputs)

    def bound_sizes(self, outputs: Sequence[Array]) -> Sequence[int]:
        return sizes_at(outputs, self.places)

    def cost(self, inputs: Sequence[Fact]) -> Cost | None:
        return self.inner.cost(inputs)


@dataclass(frozen=True)
class Stepping(Wrapper):
    """The `step` of `inner`. Its first inputs and its last outputs are the state."""

    states: int

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return [*self.inner.facts(inputs[self.states :]), *inputs[: self.states]]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The state is a copy, so that a step may change it and a failed pulse still leaves no trace."""
        step: Any = hook(self.inner, "step")
        state, outputs = step([x.copy() for x in inputs[: self.states]], inputs[self.states :])
        return [*outputs, *state]

    def cost(self, inputs: Sequence[Fact]) -> Cost | None:
        return self.inner.cost(inputs[self.states :])


def with_sizes_from_data(op: Op, inputs: Sequence[Fact]) -> Op:
    """Wrapped, if its facts leave any size open."""
    places = open_places(op.facts(inputs))
    return SizedByData(op, fresh_names(places), places) if places else op


def open_places(facts: Sequence[Fact]) -> tuple[Place, ...]:
    shapes: Any = (fact.shape for fact in facts)
    return tuple((slot, axis) for slot, shape in enumerate(shapes) for axis, dim in enumerate(shape) if dim is None)


def fresh_names(places: Sequence[Place]) -> tuple[str, ...]:
    return tuple(scope.current_scope().fresh_name() for _ in places)


def named(facts: Sequence[Fact], names: Sequence[str]) -> tuple[Fact, ...]:
    """With these symbols for the open sizes, in order."""
    symbols = map(dims.symbol, names)
    return tuple(Fact(x.dtype, tuple(next(symbols) if dim is None else dim for dim in x.shape)) for x in facts)


def sizes_at(outputs: Sequence[Array], places: Sequence[Place]) -> list[int]:
    """An output with too few axes gives 0, and is then refused for contradicting its facts."""
    return [outputs[slot].shape[axis] if axis < outputs[slot].ndim else 0 for slot, axis in places]


def for_inputs(op: Op, inputs: Sequence[Fact]) -> Op:
    """The same operator for other sizes. An opaque one holds its outputs' facts, and must work them out again."""
    again = hook(op, "for_inputs")
    return again(inputs) if again else op


def initial_state_of(op: Op, inputs: Sequence[Fact]) -> list[Array | Fact] | None:
    """None unless it can go step by step. A fact stands for zeros."""
    initial = hook(op, "initial_state")
    if not initial or not hook(op, "step") or (found := initial(inputs)) is None:
        return None
    if not isinstance(found, list | tuple):
        raise scope.refuse(f"the initial_state of {op.name} must give a list, with an array or a Fact for each state")
    return [Fact(np.dtype(x.dtype), tuple(x.shape)) if isinstance(x, Fact) else np.array(x) for x in found]
