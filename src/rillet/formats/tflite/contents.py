"""What a TFLite file holds, as plain objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rillet.graph import Array, DType


@dataclass(frozen=True)
class Quantization:
    """A step `q` stands for `(q - zero) * scale`. Both arrays broadcast against the tensor."""

    scale: Array
    zero: Array

    def matches(self, other: Quantization | None) -> bool:
        """Whether steps can move from one tensor to the other as they are."""
        if other is None or self.scale.size != 1 or other.scale.size != 1:
            return False
        return bool(self.scale.item() == other.scale.item() and self.zero.item() == other.zero.item())


@dataclass(frozen=True)
class Blocks:
    """Each row of a matrix is cut into blocks of `size` steps. Both arrays are `[rows, blocks]`."""

    size: int
    scales: Array
    zeros: Array


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    """No other tensor of its subgraph has it."""
    dtype: DType
    shape: tuple[int, ...]
    """-1 is a size that may vary."""
    data: Array | None = None
    quantization: Quantization | None = None
    is_variable: bool = False
    """Operators change it in place. `data` is what it holds at first."""
    obstacle: str = ""
    """What about it is not supported. That matters only if it is used."""
    blocks: Blocks | None = None
    """In place of a `quantization`."""


def on_one_scale(tensors: Sequence[Tensor]) -> bool:
    """Whether elements can move among them as they are."""
    first = tensors[0]
    return all(
        tensor.dtype == first.dtype
        and (tensor.quantization.matches(first.quantization) if tensor.quantization else not first.quantization)
        for tensor in tensors
    )


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    operator: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    """Only those that differ from the schema's defaults, under its names. An `x_subgraph_index` is `x_subgraph`."""
    obstacle: str = ""
    intermediates: tuple[Tensor, ...] = ()
    """They hold nothing, but give the scales of values inside an integer kernel."""

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor]

    @property
    def subgraphs(self) -> list[Subgraph]:
        return [value for value in self.options.values() if isinstance(value, Subgraph)]


@dataclass(frozen=True, eq=False)
class Subgraph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operations: Sequence[Operation]
    """In the order in which they run."""
    tensors: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Signature:
    subgraph: Subgraph
    keys: Mapping[str, Mapping[str, Tensor]]
    """Those of each role: "input" and "output"."""


@dataclass(frozen=True)
class Contents:
    main: Subgraph
    signatures: Mapping[str, Signature]
