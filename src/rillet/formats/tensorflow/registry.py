"""The table of importers: one function for each TensorFlow operator.

Inputs are its positional parameters and attributes its keyword parameters, with TensorFlow's names and defaults.
Attributes that several operators share come as one keyword parameter, a dataclass.
An attribute that it does not name is refused, unless the inputs imply it or it cannot change a result.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any, TypeVar, get_type_hints

from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.tensorflow.calls import Function
from rillet.formats.tensorflow.values import Complex, Value, current, describe
from rillet.ops import Wire
from rillet.ops.functions import full

F = TypeVar("F", bound=Callable[..., Any])

_IMPLIED = re.compile(r"T([a-z_]*|I)|[NSU]|Index|SrcT|(index|shape|len)_type|Toutput_types|(element_)?dtype|_.*")
_HINTS = re.compile(
    "use_cudnn_on_gpu|use_locking|parallel_iterations|output_shapes|config(_proto)?|executor_type|grad_[abxy]|message|"
    "summarize|validate_(indices|shape)|tensor_array_name|clear_after_read|identical_element_shapes"
)


@dataclass(frozen=True)
class Importer:
    function: Callable[..., Any]
    outputs: tuple[str, ...]
    """The names of its outputs, if it has several kinds. Nodes in functions refer to them so."""
    linear: slice | None
    """The inputs in which it is linear, so that it can take their real and imaginary parts in turn."""

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def keywords(self) -> dict[str, inspect.Parameter]:
        return {name: p for name, p in self.signature.parameters.items() if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def _kinds(self) -> list[str]:
        return [str(p.annotation) for p in self.signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]

    @cached_property
    def bundles(self) -> dict[str, Any]:
        """The keyword parameters that are dataclasses of attributes."""
        kinds = get_type_hints(self.function)
        return {
            name: kinds[name] for name in self.keywords if is_dataclass(kinds[name]) and kinds[name] is not Function
        }

    @cached_property
    def attributes(self) -> set[str]:
        bundled = {field.name for bundle in self.bundles.values() for field in fields(bundle)}
        return bundled | self.keywords.keys() - self.bundles.keys()

    def reads(self, attribute: str) -> bool:
        return attribute in self.attributes or bool(_HINTS.fullmatch(attribute) or _IMPLIED.fullmatch(attribute))

    def __call__(self, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Sequence[Value]:
        if unread := [name for name in attributes if not self.reads(name)]:
            raise unsupported(f"the attribute {', '.join(unread)} is not supported")
        keywords = {name: value for name, value in attributes.items() if name in self.keywords}
        for name, bundle in self.bundles.items():
            keywords[name] = bundle(**{f.name: attributes[f.name] for f in fields(bundle) if f.name in attributes})
        if self.linear and any(isinstance(x, Complex) for x in inputs[self.linear]):
            parts = [self._call(_parts(inputs, self.linear, part), keywords) for part in (0, 1)]
            return [Complex(*pair) for pair in zip(*parts, strict=True)]
        return self._call(inputs, keywords)

    def _call(self, inputs: Sequence[Value], keywords: Mapping[str, Any]) -> Sequence[Any]:
        try:
            self.signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise malformed(f"its {len(inputs)} inputs and its attributes do not suit it ({error})") from None
        arguments = [self._argument(position, value) for position, value in enumerate(inputs)]
        results = self.function(*arguments, **keywords)
        return results if isinstance(results, list | tuple) else [results]

    def _argument(self, position: int, value: Value) -> Value:
        kind = self._kinds[min(position, len(self._kinds) - 1)]
        if kind != "Value" and "Variable" not in kind:
            value = current(value)
        if kind != "Value" and type(value).__name__ not in kind.split(" | "):
            raise unsupported(f"its input {position} is {describe(value)}, which rillet cannot take there")
        return value


def _parts(inputs: Sequence[Value], linear: slice, part: int) -> list[Value]:
    def part_of(x: Value) -> Value:
        if isinstance(x, Wire):
            return full(x.shape, 0, x.dtype) if part else x
        return (x.real, x.imaginary)[part] if isinstance(x, Complex) else x

    parts = list(inputs)
    parts[linear] = map(part_of, inputs[linear])
    return parts


IMPORTERS: dict[str, Importer] = {}
FIRST, ALL = slice(1), slice(None)


def importer(*operators: str, outputs: str = "", linear: slice | None = None) -> Callable[[F], F]:
    def register(function: F) -> F:
        IMPORTERS.update(dict.fromkeys(operators, Importer(function, tuple(outputs.split()), linear)))
        return function

    return register
