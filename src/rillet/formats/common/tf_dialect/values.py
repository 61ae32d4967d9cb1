"""What a TensorFlow tensor can be besides a wire. None of these reaches the graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from rillet.formats.common.operands import size
from rillet.formats.common.refusals import unsupported
from rillet.graph import I64, Array, Dim, DType, Shape, scope
from rillet.ops import Elementwise, Wire, concatenate, constant, full, pad, put_along_axis
from rillet.ops.elementwise import CAST


@dataclass(frozen=True)
class Opaque:
    """A value that may be passed around but not computed with, such as a string."""

    kind: str


@dataclass(frozen=True)
class Complex:
    real: Wire
    imaginary: Wire


@dataclass(eq=False)
class Variable:
    """Its value changes as the calls are translated, in the order in which they run."""

    name: str
    value: Wire
    is_reference: bool
    """TensorFlow 1's kind, which any operator can read as if it were a tensor."""
    is_state: bool
    is_assigned: bool = False

    def assign(self, value: Wire) -> Wire:
        """Until it is known to be state, this only notes that it must be."""
        reason = f'it assigns [{value.fact}] to "{self.name}", which is [{self.value.fact}]'
        if (value.dtype, value.rank) != (self.value.dtype, self.value.rank):
            raise scope.refuse(reason)
        for old, new in zip(self.value.shape, value.shape, strict=True):
            scope.require_equal(old, new, reason)
        self.is_assigned = True
        if self.is_state:
            self.value = value.reshape(self.value.shape)
        return value


@dataclass(frozen=True)
class Write:
    index: Wire | None
    """None appends."""
    item: Wire
    origin: str


@dataclass(frozen=True)
class TensorList:
    """A TensorArray or TensorList, as one tensor of rows. Those never written are zeros.

    The last write stays pending, so that a loop can see one write a step and stack the items instead.
    """

    dtype: DType
    length: Dim
    rows: Wire | None = None
    """None until something tells the shape of the items."""
    item_shape: Shape | None = None
    grows: bool = False
    pending: Write | None = None
    readers: list[str] = field(default_factory=list, compare=False)

    def holding(self, rows: Wire) -> TensorList:
        return TensorList(self.dtype, rows.shape[0], rows, rows.shape[1:], self.grows)

    def allocated(self, item_shape: Shape | None = None) -> Wire:
        """The rows, but for the pending write."""
        shape = self.item_shape if item_shape is None else item_shape
        if self.rows is not None:
            return self.rows
        if shape is None:
            raise unsupported("it reads a list that nothing has written, and whose items have no known shape")
        return full((self.length, *shape), 0, self.dtype)

    def written(self, index: Wire | None, item: Wire) -> TensorList:
        return replace(self.settled() if self.pending else self, pending=Write(index, item, scope.current_origin()))

    def settled(self) -> TensorList:
        """With no write pending. Whoever looks at a list calls this first."""
        self.readers.append(scope.current_origin())
        if self.pending is None:
            return self
        index, item = self.pending.index, self.pending.item
        with scope.origin(self.pending.origin):
            if index is None:
                return self.extended(item[None])
            if index.symbolic_value is not None:
                return self.overwritten(size(index, "its index"), item[None])
            rows = self.allocated(item.shape)
            if self.grows:
                rows = pad(rows, 0, 0, scope.larger(size(index, "its index") + 1 - self.length, 0))
            place = as_index(index).reshape((1,) * rows.rank)
            return self.holding(put_along_axis(rows, place, item[None], 0))

    def extended(self, items: Wire) -> TensorList:
        return self.holding(items if self.length == 0 else concatenate([self.allocated(items.shape[1:]), items], 0))

    def overwritten(self, start: Dim, items: Wire) -> TensorList:
        rows, end = self.allocated(items.shape[1:]), start + items.shape[0]
        reason = f"it writes outside a list of {self.length} items"
        scope.require(start, at_least=0, reason=reason)
        if self.grows:
            rows = pad(rows, 0, 0, scope.larger(start - self.length, 0))
        else:
            scope.require(self.length, at_least=end, reason=reason)
        rest = scope.larger(rows.shape[0] - end, 0)
        parts = [rows.narrow(0, 0, start), items, rows.narrow(0, rows.shape[0] - rest, rest)]
        return self.holding(concatenate([part for part in parts if part is items or part.shape[0] != 0], 0))


Value: TypeAlias = Wire | Complex | TensorList | Variable | Opaque


def describe(value: Value) -> str:
    if isinstance(value, Wire | Opaque):
        return f"[{value.fact}]" if isinstance(value, Wire) else value.kind
    return {Complex: "a complex tensor", TensorList: "a list of tensors", Variable: "a variable"}[type(value)]


def stored(array: Array) -> Value:
    if array.dtype.kind == "c":
        return Complex(constant(array.real.copy()), constant(array.imag.copy()))
    return Opaque("a string") if array.dtype.hasobject else constant(array)


def current(value: Value) -> Value:
    return value.value if isinstance(value, Variable) and value.is_reference else value


def settled(value: Value) -> Value:
    return value.settled() if isinstance(value, TensorList) else value


def as_index(index: Wire) -> Wire:
    """As int64. A loop's counter was that to begin with, and is recognised only without the round trip."""
    if index.dtype.kind not in "iu":
        raise scope.refuse(f"indices must be integers, not {index.dtype}")
    op, sources = index.producer.op, index.producer.inputs
    was_narrowed = isinstance(op, Elementwise) and op.function is CAST and index.dtype.itemsize == 4
    return (
        sources[0] if was_narrowed and sources[0].dtype == I64 and not sources[0].producer.inputs else index.astype(I64)
    )


def wires_of(values: Sequence[Value]) -> list[Wire]:
    """What a loop must carry, or a branch give, for these values."""
    wires: list[Wire] = []
    for value in values:
        match settled(value):
            case Wire() as wire:
                wires.append(wire)
            case Complex(real, imaginary):
                wires += [real, imaginary]
            case TensorList(rows=Wire() as rows):
                wires.append(rows)
    return wires


def with_wires(value: Value, wires: Iterator[Wire]) -> Value:
    """The reverse of `wires_of`, for a value with no write pending."""
    match value:
        case Wire():
            return next(wires)
        case Complex():
            return Complex(next(wires), next(wires))
        case TensorList():
            return replace(value, readers=[]) if value.rows is None else value.holding(next(wires))
    return value
