"""Sequences and optionals. They resolve to tensors while importing."""

from __future__ import annotations

from dataclasses import replace

from rillet.formats.common.operands import integer, scalar, size, sizes
from rillet.formats.common.operators.shapes import split_into
from rillet.formats.common.refusals import malformed
from rillet.formats.onnx.registry import Absent, AnySequence, SplitSequence, Subgraph, Value, WireSequence, importer
from rillet.formats.onnx.tensors import element_type
from rillet.graph import F32, scope
from rillet.ops import Wire, concatenate, constant, from_sizes, stack, with_dim


def _position(sequence: AnySequence, position: Wire, last: int) -> int:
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
def length(sequence: AnySequence) -> Wire:
    if isinstance(sequence, SplitSequence):
        return from_sizes(len(sequence.front) + sequence.parts + len(sequence.back))
    return from_sizes(len(sequence.items))


@importer("SequenceAt")
def item_at(sequence: AnySequence, position: Wire) -> Wire:
    if isinstance(sequence, SplitSequence) and not sequence.front and not sequence.back:
        if sequence.size is None:
            return sequence.whole.take(scalar(position), sequence.axis)
        return sequence.part(size(position, "its position"))
    items = sequence.items
    if position.value is None and len({item.fact for item in items}) == 1:
        return stack(items, 0).take(scalar(position), 0)
    return items[_position(sequence, position, len(items) - 1)]


@importer("SequenceInsert")
def insert(sequence: AnySequence, item: Wire, position: Wire | None) -> AnySequence:
    if isinstance(sequence, SplitSequence):
        end = length(sequence)
        index = scalar(position or end).symbolic_value
        if index == end.symbolic_value:
            return _appended(sequence, item)
        if index == 0:
            return replace(sequence, front=(item, *sequence.front))
    items = sequence.items
    place = _position(sequence, position, len(items)) if position else len(items)
    return WireSequence((*items[:place], item, *items[place:]), item.dtype)


def _appended(sequence: SplitSequence, item: Wire) -> SplitSequence:
    """The item becomes a part if it has their shape, or is a short one after whole ones."""
    whole, axis, most = sequence.whole, sequence.axis, sequence.size or 1
    if not sequence.back and item.dtype == whole.dtype and item.rank == whole.rank - (sequence.size is None):
        part = item if sequence.size else item.unsqueeze(axis)
        fits = scope.proves(part.shape[axis], at_least=1) and scope.proves(most, at_least=part.shape[axis])
        if fits and whole.shape[axis] % most == 0 and with_dim(part.shape, axis, 0) == with_dim(whole.shape, axis, 0):
            return replace(sequence, whole=concatenate([whole, part], axis))
    return replace(sequence, back=(*sequence.back, item))


@importer("SequenceErase")
def erase(sequence: AnySequence, position: Wire | None) -> WireSequence:
    items = sequence.items
    index = _position(sequence, position or from_sizes(-1), len(items) - 1)
    return WireSequence(items[:index] + items[index + 1 :], sequence.dtype)


@importer("SplitToSequence")
def split_to_sequence(x: Wire, split: Wire | None, *, axis: int = 0, keepdims: int = 1) -> AnySequence:
    if split and split.rank:
        return WireSequence(tuple(split_into(x, axis, sizes(split, "the lengths of its parts"))), x.dtype)
    if (most := integer(split, "the length of its parts") if split else 1) < 1:
        raise scope.refuse(f"cannot split into parts of length {most}")
    # The standard ignores `keepdims` beside a `split`. PyTorch's `unbind` gives both, and means the axis to go.
    return SplitSequence(x, x.axis(axis), most if keepdims or most > 1 else None)


@importer("ConcatFromSequence")
def join(sequence: AnySequence, *, axis: int, new_axis: int = 0) -> Wire:
    if isinstance(sequence, SplitSequence) and not (isinstance(sequence.parts, int) and sequence.parts == 0):
        front, back = ([x.unsqueeze(axis) if new_axis else x for x in xs] for xs in (sequence.front, sequence.back))
        return concatenate([*front, _joined_parts(sequence, axis, new_axis), *back], axis)
    if not sequence.items:
        raise scope.refuse("cannot join an empty sequence")
    return (stack if new_axis else concatenate)(sequence.items, axis)


def _joined_parts(sequence: SplitSequence, axis: int, new_axis: int) -> Wire:
    x, cut = sequence.whole, sequence.axis
    if sequence.size:
        if not new_axis and x.axis(axis) == cut:
            return x
        x = x.reshape((*x.shape[:cut], sequence.parts, sequence.size, *x.shape[cut + 1 :]))
    if new_axis:
        return x.moveaxis(cut, axis)
    if not 1 - x.rank <= axis < x.rank - 1:
        raise scope.refuse(f"there is no axis {axis} in a tensor of rank {x.rank - 1}")
    axis %= x.rank - 1
    x = x.moveaxis(cut, axis)
    return x.reshape((*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


@importer("SequenceMap")
def map_over(first: AnySequence, *others: Value, body: Subgraph, outputs: int) -> list[WireSequence]:
    inputs: list[Value] = [first, *others]
    columns = [x.items if isinstance(x, AnySequence) else [x] * len(first.items) for x in inputs]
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
