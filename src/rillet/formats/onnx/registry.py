"""The table of importers: one function for each ONNX operator.

Inputs are its positional parameters and attributes its keyword parameters, so an attribute that it does not name is
refused. It may also ask for `opset`, the version in force, and `outputs`, the number of outputs that the node has.
Operators with many attributes in common take those as `shared`, a dataclass.
"""

from __future__ import annotations

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from rillet.formats.common.refusals import malformed, unsupported
from rillet.graph import DType
from rillet.ops import Wire

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class WireSequence:
    """An ONNX sequence. Its length is known while importing, so none reaches the graph."""

    items: tuple[Wire, ...]
    dtype: DType


@dataclass(frozen=True)
class Absent:
    """An ONNX optional that is empty. One that holds a value is just that value."""


Value: TypeAlias = Wire | WireSequence | Absent
Subgraph: TypeAlias = Callable[[Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class Importer:
    function: Callable[..., Any]
    since: int
    shared: type[Any] | None

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    @cached_property
    def _is_variadic(self) -> bool:
        return any(p.kind is p.VAR_POSITIONAL for p in self._parameters)

    @cached_property
    def _keywords(self) -> dict[str, inspect.Parameter]:
        return {p.name: p for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    @property
    def attributes(self) -> set[str]:
        """The names of those that it takes."""
        shared = {f.name for f in fields(self.shared)} if self.shared else set()
        return (shared | self._keywords.keys()) - {"opset", "outputs", "shared"}

    @property
    def most_inputs(self) -> float:
        return math.inf if self._is_variadic else len(self._inputs)

    def __call__(
        self, inputs: Sequence[Value | None], attributes: Mapping[str, Any], *, opset: int, outputs: int
    ) -> Sequence[Value]:
        context = {"opset": opset, "outputs": outputs}
        if self.shared:
            attributes = dict(attributes)
            common = {f.name: attributes.pop(f.name) for f in fields(self.shared) if f.name in attributes}
            context["shared"] = self.shared(**common)
        if unread := [name for name in attributes if name not in self._keywords or name in context]:
            raise unsupported(f"the attribute {', '.join(unread)} is not supported")
        keywords = {name: value for name, value in {**attributes, **context}.items() if name in self._keywords}
        if missing := [name for name, p in self._keywords.items() if p.default is p.empty and name not in keywords]:
            raise malformed(f"it lacks the attribute {', '.join(missing)}")
        results = self.function(*self._arguments(inputs), **keywords)
        return [results] if isinstance(results, Value) else list(results)

    def _arguments(self, inputs: Sequence[Value | None]) -> list[Value | None]:
        arguments = [*inputs, *[None] * (len(self._inputs) - len(inputs))]
        if len(arguments) > self.most_inputs:
            raise malformed(f"it has {len(inputs)} inputs, but takes at most {len(self._inputs)}")
        for position, argument in enumerate(arguments):
            is_optional = position < len(self._inputs) and "None" in str(self._inputs[position].annotation)
            if argument is None and not is_optional:
                raise malformed(f"it lacks input {position}")
        return arguments


_IMPORTERS: dict[str, list[Importer]] = defaultdict(list)


def add_importer(operator: str, entry: Importer) -> None:
    _IMPORTERS[operator].append(entry)


def importer(*operators: str, since: int = 0, shared: type[Any] | None = None) -> Callable[[F], F]:
    """Register a function for these operators, from opset `since` until a later registration takes over.

    An operator of another domain has that before its name: `com.microsoft.Gelu`.
    """

    def register(function: F) -> F:
        for operator in operators:
            add_importer(operator, Importer(function, since, shared))
        return function

    return register


def qualified(domain: str, operator: str) -> str:
    return f"{domain}.{operator}" if domain else operator


def all_importers() -> Mapping[str, Sequence[Importer]]:
    return _IMPORTERS
