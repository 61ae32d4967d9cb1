"""Importers: the functions that turn one node of a file into core operators. Every format keeps a table of them.

An importer's signature says what it accepts. Its positional parameters are the node's inputs, optional where the
annotation allows None. Its keyword parameters are the node's attributes, with the format's own names and defaults:

    @importer("Gather")
    def gather(data: Wire, indices: Wire, *, axis: int = 0) -> Wire: ...

An attribute that the signature does not name is refused, since ignoring it could change the result.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields
from functools import cached_property, partial
from typing import Any, ClassVar, Generic, TypeVar, get_type_hints

from rillet.formats.common.refusals import malformed, unsupported

_SYMPTOMS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, MemoryError)


class AttributeGroup:
    """Base of a dataclass of attributes that several operators share. An importer takes it as one keyword parameter."""


@dataclass(frozen=True)
class Importer:
    """Binds a node to a function. Each format subclasses it, to add what its decorator can say of an operator."""

    CONTEXT: ClassVar[tuple[str, ...]] = ()
    """Keyword parameters that the format's translator supplies, and that are not attributes."""

    function: Callable[..., Any]
    since: int = 0
    """The first version of the operator set that it is for."""

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @cached_property
    def _named_inputs(self) -> int:
        return sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in self._parameters)

    @cached_property
    def most_inputs(self) -> float:
        return math.inf if any(p.kind is p.VAR_POSITIONAL for p in self._parameters) else self._named_inputs

    def input_annotation(self, position: int) -> str:
        return str(self._parameters[min(position, self._named_inputs)].annotation)

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(p.name for p in self._parameters if p.kind is p.KEYWORD_ONLY)

    @cached_property
    def _required(self) -> list[str]:
        return [p.name for p in self._parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty]

    @cached_property
    def _groups(self) -> dict[str, Any]:
        """The class of each keyword parameter that is an `AttributeGroup`."""
        function = self.function.func if isinstance(self.function, partial) else self.function
        hints = get_type_hints(function) if self._required else {}
        return {name: hint for name, hint in hints.items() if AttributeGroup in getattr(hint, "__mro__", ())}

    @cached_property
    def attributes(self) -> dict[str, str]:
        """Those that it reads, each with its annotation."""
        grouped = {field.name: str(field.type) for group in self._groups.values() for field in fields(group)}
        own = dict.fromkeys(sorted(self.keywords.difference(self._groups, self.CONTEXT)), "")
        return grouped | own | {p.name: str(p.annotation) for p in self._parameters if p.name in own}

    def may_ignore(self, attribute: str) -> bool:
        """Whether the format has this attribute only as a hint, or to repeat what the inputs say."""
        return False

    def unread(self, attributes: Iterable[str]) -> list[str]:
        return [name for name in attributes if name not in self.attributes and not self.may_ignore(name)]

    def __call__(self, inputs: Sequence[Any], attributes: Mapping[str, Any], **context: Any) -> list[Any]:
        """The node's results. An input that the node leaves out is None."""
        refuse_unread(self.unread(attributes))
        keywords = {name: value for name, value in {**attributes, **context}.items() if name in self.keywords}
        grouped = (f.name for group in self._groups.values() for f in fields(group) if f.default is MISSING)
        missing = [name for name in self._required if name not in keywords and name not in self._groups]
        if missing := missing + [name for name in grouped if name not in attributes]:
            raise malformed(f"it lacks the attribute {', '.join(missing)}")
        for name, group in self._groups.items():
            keywords[name] = group(**{f.name: attributes[f.name] for f in fields(group) if f.name in attributes})
        arguments = [*inputs, *[None] * (self._named_inputs - len(inputs))]
        if len(arguments) > self.most_inputs:
            raise malformed(f"it has {len(inputs)} inputs, but takes at most {self._named_inputs}")
        for position, argument in enumerate(arguments):
            if argument is None and "None" not in self.input_annotation(position):
                raise malformed(f"it lacks input {position}")
        return self.apply(arguments, keywords)

    def apply(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        results = self.function(*arguments, **keywords)
        return list(results) if isinstance(results, list | tuple | Iterator) else [results]


Entry = TypeVar("Entry", bound=Importer)
Function = TypeVar("Function", bound=Callable[..., Any])


class ImporterTable(Generic[Entry]):
    """One format's importers, by the operator's name."""

    def __init__(self, entry_type: type[Entry]) -> None:
        self._entry_type = entry_type
        self.versions: dict[str, list[Entry]] = {}

    def register(self, *operators: str, **traits: Any) -> Callable[[Function], Function]:
        """The decorator. `traits` are fields of the format's `Importer`, such as `since`."""

        def decorate(function: Function) -> Function:
            entry = self._entry_type(function, **traits)
            for operator in operators:
                self.versions.setdefault(operator, []).append(entry)
            return function

        return decorate

    def find(self, operator: str, version: float = math.inf) -> Entry | None:
        """The latest importer that is not newer than this version of the operator set."""
        candidates = (entry for entry in self.versions.get(operator, ()) if entry.since <= version)
        return max(candidates, key=lambda entry: entry.since, default=None)

    def __contains__(self, operator: str) -> bool:
        return operator in self.versions

    def __getitem__(self, operator: str) -> Entry:
        return max(self.versions[operator], key=lambda entry: entry.since)


def refuse_unread(attributes: Sequence[str]) -> None:
    if attributes:
        raise unsupported(f"the attribute {', '.join(attributes)} is not supported")


@contextmanager
def blaming_node(operator: str, inputs: Iterable[str], settings: str = "attributes") -> Iterator[None]:
    """Importers trip over a node that makes no sense with Python's own errors. Report those as a malformed node.

    `inputs` describes each input, and is read only then. `settings` is the format's word for attributes.
    """
    try:
        yield
    except _SYMPTOMS as error:
        given = ", ".join(inputs) or "no inputs"
        raise malformed(f"{operator} with these {settings} cannot take {given} ({error})") from error
