"""The table of ONNX importers, and the values that they take and give.

An operator of another domain has that before its name: `com.microsoft.Gelu`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rillet.formats.common.importers import Importer, ImporterTable
from rillet.graph import DType
from rillet.ops import Wire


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


class OnnxImporter(Importer):
    """It may ask for `opset`, the version in force, and `outputs`, the number of outputs that the node has."""

    CONTEXT = ("opset", "outputs")


IMPORTERS = ImporterTable(OnnxImporter)
importer = IMPORTERS.register


def qualified(domain: str, operator: str) -> str:
    return f"{domain}.{operator}" if domain else operator
