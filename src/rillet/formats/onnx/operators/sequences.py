"""Sequences and optionals. What they hold must be known, so they resolve while importing."""

from __future__ import annotations

from rillet.formats.common.operands import fixed, integer, scalar, sizes
from rillet.formats.common.operators.shapes import split_into
from rillet.formats.common.refusals import malformed
from rillet.formats.onnx.registry import Absent, Subgraph, Value, WireSequence, importer
from rillet.formats.onnx.tensors import element_type
from rillet.graph import F32, scope
from rillet.ops import Wire, concatenate, constant, from_sizes, stack


def _position(sequence: WireSequence, position: Wire, last: int) -> int:
    index, length = integer(position, "its position"), len(sequence.items)
    if not -length <= index <= last:
        raise scope.refuse(f"position {index} is outside a sequence of {length} tensors")
    return index + length if index < 0 else index


@importer("SequenceEmpty")
def empty(*, dtype: int = 1) -> WireSequence:
    return WireSequence((), element_type(dtype))


@importer("SequenceConstruct")
def construct(first: Wire, *others: Wire) -> WireSequence:
    return WireSequence((first, *others), first.dtype)


@importer("SequenceLength")
def length(sequence: WireSequence) -> Wire:
    return from_sizes(len(sequence.items))


@importer("SequenceAt")
def item_at(sequence: WireSequence, position: Wire) -> Wire:
    if position.value is None and len({item.fact for item in sequence.items}) == 1:
        return stack(sequence.items, 0).take(scalar(position), 0)
    return sequence.items[_position(sequence, position, len(sequence.items) - 1)]


@importer("SequenceInsert")
def insert(sequence: WireSequence, item: Wire, position: Wire | None) -> WireSequence:
    items = sequence.items
    index = _position(sequence, position, len(items)) if position else len(items)
    return WireSequence((*items[:index], item, *items[index:]), item.dtype)


@importer("SequenceErase")
def erase(sequence: WireSequence, position: Wire | None) -> WireSequence:
    index = _position(sequence, position or from_sizes(-1), len(sequence.items) - 1)
    return WireSequence(sequence.items[:index] + sequence.items[index + 1 :], sequence.dtype)


@importer("SplitToSequence")
def split_to_sequence(x: Wire, split: Wire | None, *, axis: int = 0, keepdims: int = 1) -> WireSequence:
    if split and split.rank:
        return WireSequence(tuple(split_into(x, axis, sizes(split, "the lengths of its parts"))), x.dtype)
    (total,) = fixed([x.shape[x.axis(axis)]], "the number of its parts")
    if (most := integer(split, "the length of its parts") if split else 1) < 1:
        raise scope.refuse(f"cannot split into parts of length {most}")
    parts = split_into(x, axis, [min(most, total - start) for start in range(0, total, most)])
    return WireSequence(tuple(part if split or keepdims else part.squeeze(axis) for part in parts), x.dtype)


@importer("ConcatFromSequence")
def join(sequence: WireSequence, *, axis: int, new_axis: int = 0) -> Wire:
    if not sequence.items:
        raise scope.refuse("cannot join an empty sequence")
    return (stack if new_axis else concatenate)(sequence.items, axis)


@importer("SequenceMap")
def map_over(first: WireSequence, *others: Value, body: Subgraph, outputs: int) -> list[WireSequence]:
    inputs: list[Value] = [first, *others]
    columns = [x.items if isinstance(x, WireSequence) else [x] * len(first.items) for x in inputs]
    rows = [tensors(body(row)) for row in zip(*columns, strict=True)]
    return [WireSequence(tuple(row[i] for row in rows), rows[0][i].dtype if rows else F32) for i in range(outputs)]


@importer("Optional")
def optional(x: Value | None, *, type: object = None) -> Value:
    return x or Absent()


@importer("OptionalHasElement")
def has_element(x: Value | None) -> Wire:
    return constant(x is not None and not isinstance(x, Absent))


@importer("OptionalGetElement")
def get_element(x: Value) -> Value:
    if isinstance(x, Absent):
        raise scope.refuse("the optional is empty")
    return x


def tensors(values: list[Value]) -> list[Wire]:
    wires = [value for value in values if isinstance(value, Wire)]
    if len(wires) < len(values):
        raise malformed("its body gives a sequence or an empty optional where a tensor is needed")
    return wires
