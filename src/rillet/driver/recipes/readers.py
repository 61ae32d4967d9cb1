"""Readers that give another reader's graphs with other inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rillet.formats.common.reader import Reader
from rillet.graph import Array, Fact, Graph, InputError, LoadError, PartialFact, is_float, solve_sizes
from rillet.runtime.feeds import conform


@dataclass(frozen=True)
class Forwarding:
    """Answers as `reader` does, but for what a subclass changes."""

    reader: Reader

    @property
    def inputs(self) -> Mapping[str, PartialFact]:
        return self.reader.inputs

    @property
    def weights(self) -> Mapping[str, Array]:
        return self.reader.weights

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.reader.output_names

    def build(self, facts: Mapping[str, Fact], values: Mapping[str, Array]) -> Graph:
        return self.reader.build(facts, values)


@dataclass(frozen=True)
class Exposing(Forwarding):
    """These weights are inputs."""

    names: Sequence[str]

    @property
    def inputs(self) -> Mapping[str, PartialFact]:
        stored = self.reader.weights
        exposed = {name: PartialFact(stored[name].dtype, stored[name].shape) for name in self.names}
        return {**self.reader.inputs, **exposed}

    @property
    def weights(self) -> Mapping[str, Array]:
        return {name: value for name, value in self.reader.weights.items() if name not in self.names}


@dataclass(frozen=True)
class Redeclaring(Forwarding):
    """These tensors are inputs, with these facts."""

    facts: Mapping[str, PartialFact]

    @property
    def inputs(self) -> Mapping[str, PartialFact]:
        return {**self.reader.inputs, **self.facts}


@dataclass(frozen=True)
class Fixing(Forwarding):
    """These inputs are constants."""

    values: Mapping[str, Array]

    @classmethod
    def of(cls, reader: Reader, values: Mapping[str, Array]) -> Reader:
        """Values for tensors that are not read, after a cut, are left out."""
        fitted = {name: _fitted(name, x, fact) for name, x in values.items() if (fact := reader.inputs.get(name))}
        return cls(reader, fitted) if fitted else reader

    @property
    def inputs(self) -> Mapping[str, PartialFact]:
        return {name: fact for name, fact in self.reader.inputs.items() if name not in self.values}

    def build(self, facts: Mapping[str, Fact], values: Mapping[str, Array]) -> Graph:
        fixed = {name: Fact(x.dtype, x.shape) for name, x in self.values.items()}
        graph = self.reader.build({**facts, **fixed}, {**values, **self.values})
        pairs = zip(graph.input_names, graph.inputs, strict=True)
        return replace(graph, inputs=tuple(wire for name, wire in pairs if name not in fixed))


def as_value(name: str, value: Any) -> Array:
    """A copy of what the user gave in place of a fact."""
    try:
        array = np.array(value)
    except (TypeError, ValueError):
        array = np.array(None)
    if not isinstance(name, str) or (array.dtype.kind not in "biuc" and not is_float(array.dtype)):
        raise LoadError(f'inputs= must map names to strings such as "1,T,80", or to values, not {name!r} to {value!r}.')
    return array


def _fitted(name: str, value: Array, fact: PartialFact) -> Array:
    """In the input's dtype. A single number also stands for a tensor of one element."""
    if not value.ndim:
        value = value.astype(fact.dtype) if value.dtype.kind in "iu" and fact.dtype and is_float(fact.dtype) else value
        value = value.reshape([1] * len(fact.shape or ()))
    try:
        (value,) = conform({name: value}, {name: fact})
        solve_sizes([] if fact.shape is None else [(name, fact.shape, value.shape)])
    except InputError as error:
        raise LoadError(f'cannot fix an input: {error} To state a shape, give a string such as "1,T,80".') from None
    return value
