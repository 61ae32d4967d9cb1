"""The table of importers for TFLite's built-in operators, whose attributes the schema calls options.

A fused activation that an importer does not name is applied to its result, and a quantized output is quantized for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

from rillet.formats.common.importers import Importer, ImporterTable
from rillet.formats.common.tf_dialect import operators  # noqa: F401  (fills the table below)
from rillet.formats.common.tf_dialect.registry import IMPORTERS as TENSORFLOW
from rillet.formats.common.tf_dialect.values import Value
from rillet.graph import DType

ACTIVATION = "fused_activation_function"
# The first row repeats what the tensors say. The second only chooses among kernels, or how they round.
_IMPLIED = frozenset(
    ["values_count", "depth_multiplier", "in_data_type", "out_data_type", "out_type", "output_type", "idx_out_type"]
) | {"quantized_bias_type", "pot_scale_int16", "validate_indices"}


class Takes(Enum):
    """The form in which an importer gets quantized inputs."""

    REALS = auto()
    STEPS = auto()
    """The integers themselves."""
    EITHER = auto()
    """It only moves or chooses elements: steps if they mean the same in all its inputs and outputs, else reals."""
    LISTS = auto()
    """As `STEPS`, and a list that a loop fills stays a list."""
    STORED = auto()
    """Every input comes as a `Stored`, which has both."""


@dataclass(frozen=True)
class TFLiteImporter(Importer):
    """It may ask for the `operation`, its output's `dtype`, and the `translation` under way."""

    CONTEXT = ("operation", "dtype", "translation")

    takes: Takes = Takes.REALS
    forwarded: tuple[str, ...] = ()
    """Options that the function takes without naming them, to pass them on."""

    @cached_property
    def keywords(self) -> frozenset[str]:
        return super().keywords.union(self.forwarded)

    def may_ignore(self, attribute: str) -> bool:
        return attribute in _IMPLIED or attribute == ACTIVATION


IMPORTERS = ImporterTable(TFLiteImporter)
importer = IMPORTERS.register


def as_tensorflow(operator: str, /, *inputs: Value, **attributes: Any) -> Sequence[Value]:
    return TENSORFLOW[operator](inputs, attributes)


def alike(name: str, operator: str, takes: Takes = Takes.REALS, **defaults: Any) -> None:
    """It is this operator of TensorFlow's, with the same inputs, and these options as attributes."""
    importer(name, takes=takes, forwarded=tuple(defaults))(partial(as_tensorflow, operator, **defaults))


def namesakes(names: str, takes: Takes = Takes.REALS, **defaults: Any) -> None:
    """As `alike`, for those whose names differ only in case: FLOOR_DIV is FloorDiv."""
    for name in names.split():
        alike(name, name.title().replace("_", ""), takes, **defaults)


def typed(name: str, operator: str, attribute: str, takes: Takes = Takes.STEPS, **defaults: Any) -> None:
    """As `alike`, for an operator that TensorFlow gives its output's dtype in this attribute."""

    @importer(name, takes=takes, forwarded=tuple(defaults))
    def apply(*inputs: Value, dtype: DType, **options: Any) -> Sequence[Value]:
        return as_tensorflow(operator, *inputs, **{**defaults, **options, attribute: dtype})
