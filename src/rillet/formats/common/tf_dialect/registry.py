"""The table of TensorFlow's importers."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rillet.formats.common.importers import Importer, ImporterTable
from rillet.formats.common.refusals import unsupported
from rillet.formats.common.tf_dialect.values import Complex, Value, current, describe
from rillet.ops import Wire
from rillet.ops.functions import full

# Attributes that repeat the inputs' dtypes and number, and then those that cannot change a result.
_IMPLIED = re.compile(r"T([a-z_]*|I)|[NSU]|Index|SrcT|(index|shape|len)_type|Toutput_types|(element_)?dtype|_.*")
_HINTS = re.compile(
    "use_cudnn_on_gpu|use_locking|parallel_iterations|output_shapes|config(_proto)?|executor_type|grad_[abxy]|message|"
    "summarize|validate_(indices|shape)|tensor_array_name|clear_after_read|identical_element_shapes"
)


def is_implied(attribute: str, value: object) -> bool:
    """For an operator that rillet does not know, whose attributes may have any names."""
    is_type = isinstance(value[0] if isinstance(value, tuple) and value else value, np.dtype)
    return bool(attribute == "N" or _HINTS.fullmatch(attribute) or (is_type and _IMPLIED.fullmatch(attribute)))


@dataclass(frozen=True)
class TensorFlowImporter(Importer):
    outputs: str = ""
    """The names of its outputs, between spaces, if it has several kinds. Nodes in functions refer to them so."""
    linear: slice | None = None
    """The inputs in which it is linear. If they are complex, it is applied to the real and imaginary parts in turn."""

    needs_graph: bool = False
    """Whether it takes functions or variables, which only TensorFlow's own files have."""

    def may_ignore(self, attribute: str) -> bool:
        return bool(_HINTS.fullmatch(attribute) or _IMPLIED.fullmatch(attribute))

    def apply(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        if self.linear and any(isinstance(x, Complex) for x in arguments[self.linear]):
            parts = [self.apply(_parts(arguments, self.linear, part), keywords) for part in (0, 1)]
            return [Complex(*pair) for pair in zip(*parts, strict=True)]
        return super().apply([None if x is None else self._checked(i, x) for i, x in enumerate(arguments)], keywords)

    def _checked(self, position: int, value: Value) -> Value:
        """The input, if it is of a kind that the parameter's annotation names."""
        kind = self.input_annotation(position)
        if kind != "Value" and "Variable" not in kind:
            value = current(value)
        if kind != "Value" and not any(base.__name__ in kind.split(" | ") for base in type(value).__mro__):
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


IMPORTERS = ImporterTable(TensorFlowImporter)
importer = IMPORTERS.register
FIRST, ALL = slice(1), slice(None)
"""For `linear=`."""
graph_importer = partial(importer, needs_graph=True)
