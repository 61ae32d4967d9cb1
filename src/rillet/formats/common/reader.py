"""What every file format offers: declared inputs, output names, and a typed graph on request."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from rillet.graph import Array, Fact, Graph, LoadError, PartialFact, parse_fact


class NeedsInputs(Exception):
    """The graph cannot be typed until every input's shape, and the elements of the inputs in `values`, are known."""

    def __init__(self, reason: str, values: frozenset[str] = frozenset()) -> None:
        super().__init__(reason)
        self.values = values


class Place(NamedTuple):
    """What a file tells of a node besides its name. Any part may be blank."""

    tensor: str = ""
    """Its result, as `outputs=` takes it."""
    module: str = ""
    line: str = ""
    """Of the code that was exported, as in `model.py:41`."""


class Reader(Protocol):
    """A parsed model file, already cut to the inputs and outputs that were asked for."""

    @property
    def inputs(self) -> Mapping[str, PartialFact]:
        """In order, with the user's facts in place of the file's."""

    @property
    def output_names(self) -> tuple[str, ...]: ...

    @property
    def weights(self) -> Mapping[str, Array]:
        """The stored tensors. `build` makes any of them an input, if it is given a fact for it."""

    def build(self, facts: Mapping[str, Fact], values: Mapping[str, Array]) -> Graph:
        """A graph with one input for each of `facts`. Those in `values` stay inputs, but are read as constants.

        It may be called many times, and raises `NeedsInputs` if it must know more.
        """


def given_facts(inputs: Mapping[str, str]) -> dict[str, PartialFact]:
    if not isinstance(inputs, Mapping) or not all(isinstance(text, str) for item in inputs.items() for text in item):
        raise LoadError(f'inputs= must map names to strings, as in {{"x": "1,T,80"}}, but is {inputs!r}.')
    return {name: parse_fact(text, name) for name, text in inputs.items()}


def chosen_outputs(outputs: Sequence[str]) -> tuple[str, ...]:
    if isinstance(outputs, str) or not isinstance(outputs, Collection) or not all(isinstance(n, str) for n in outputs):
        raise LoadError(f'outputs= must be a list of names, as in ["y"], but is {outputs!r}.')
    if not outputs:
        raise LoadError("the model has no outputs. Name some with outputs=[...].")
    return tuple(dict.fromkeys(outputs))
