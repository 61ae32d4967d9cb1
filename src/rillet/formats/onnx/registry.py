"""The table of ONNX importers, and the values that they take and give.

An operator of another domain has that before its name: `com.microsoft.Gelu`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rillet.formats.common.importers import Importer, ImporterTable
from rillet.formats.common.operands import fixed
from rillet.graph import Dim, DType, dims, scope
from rillet.ops import Wire, from_sizes, measure


@dataclass(frozen=True)
class WireSequence:
    """An ONNX sequence, as a wire for each item. No sequence reaches the graph."""

    items: tuple[Wire, ...]
    dtype: DType


@dataclass(frozen=True)
class SplitSequence:
    """An ONNX sequence whose length may be symbolic, as one tensor that is cut along `axis`.

    The parts have `size` positions, but for the last, which may have fewer. With no `size`, each is one position,
    without the axis. Items of other shapes may come before and after them.
    """

    whole: Wire
    axis: int = 0
    size: int | None = None
    front: tuple[Wire, ...] = ()
    back: tuple[Wire, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.whole.dtype

    @property
    def parts(self) -> Dim:
        return dims.ceil_divide(self.whole.shape[self.axis], self.size or 1)

    @property
    def items(self) -> tuple[Wire, ...]:
        """For the operators that must know how many there are."""
        (count,) = fixed([self.parts], "the length of its sequence")
        return (*self.front, *map(self.part, range(count)), *self.back)

    def part(self, index: Dim) -> Wire:
        if self.size is None or self.size == 1:
            row = self.whole.pick(self.axis, index)
            return row.unsqueeze(self.axis) if self.size else row
        reason = f"position {index} is outside a sequence of {self.parts} tensors"
        index += self.parts * scope.smaller(scope.larger(-index, 0), 1)
        scope.require(index, at_least=0, reason=reason)
        scope.require(self.parts, at_least=index + 1, reason=reason)
        start = index * self.size
        return self.whole.narrow(
            self.axis, start, scope.smaller(start + self.size, self.whole.shape[self.axis]) - start
        )


@dataclass(frozen=True)
class RaggedSequence:
    """An ONNX sequence whose length may be symbolic, and whose items may differ in size along `axes`.

    Each item has those axes flattened into a first one, and `rows` joins all items along that. `index` has a line for
    each item: its first row, then its sizes along `axes`. So items of [2, 5] and [2, 3] with `axes=(1,)` are `rows` of
    [8, 2], and an `index` of `[[0, 5], [5, 3]]`. With no `axes`, each item is one row.
    """

    rows: Wire
    index: Wire
    axes: tuple[int, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.rows.dtype

    @property
    def parts(self) -> Dim:
        return self.index.shape[0] if self.axes else self.rows.shape[0]

    @property
    def sizes(self) -> dict[int, Dim]:
        """Along the other axes."""
        others = (axis for axis in range(self.rank) if axis not in self.axes)
        return dict(zip(others, self.rows.shape[1:], strict=True))

    @property
    def rank(self) -> int:
        return len(self.axes) + self.rows.rank - 1

    @property
    def items(self) -> tuple[Wire, ...]:
        (count,) = fixed([self.parts], "the length of its sequence")
        return tuple(self.at(from_sizes(position)) for position in range(count))

    def at(self, position: Wire) -> Wire:
        line, order = self.index.take(position, 0), [*self.axes, *self.sizes]
        start, *sizes = (measure(line[column], signed=False) for column in range(1 + len(self.axes)))
        item = self.rows.narrow(0, start, dims.product(sizes)).reshape((*sizes, *self.sizes.values()))
        return item.transpose(map(order.index, range(self.rank)))


@dataclass(frozen=True)
class Absent:
    """An ONNX optional that is empty. One that holds a value is just that value."""


@dataclass(frozen=True)
class MaybeSqueezed:
    """A tensor that lacks `axis` whenever that has size 1. It can only be an output."""

    wire: Wire
    axis: int
    doubt: Exception
    """What to raise anywhere else."""


AnySequence: TypeAlias = WireSequence | SplitSequence | RaggedSequence
Value: TypeAlias = Wire | AnySequence | Absent | MaybeSqueezed
Subgraph: TypeAlias = Callable[[Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class FileSubgraph:
    """A `Subgraph` as a node's attribute gives it."""

    build: Subgraph
    passes_on: Mapping[int, int]
    """For each output that is just an input, or a chain of `Identity` nodes from one, that input's position."""

    def __call__(self, inputs: Sequence[Value]) -> list[Value]:
        return self.build(inputs)


class OnnxImporter(Importer):
    """It may ask for `opset`, the version in force, and `outputs`, the number of outputs that the node has."""

    CONTEXT = ("opset", "outputs")


IMPORTERS = ImporterTable(OnnxImporter)
importer = IMPORTERS.register


def qualified(domain: str, operator: str) -> str:
    return f"{domain}.{operator}" if domain else operator
