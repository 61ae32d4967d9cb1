"""Sequences and optionals. They resolve to tensors while importing."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from rillet.formats.common.loops.induction import Irregular
from rillet.formats.common.operands import integer, scalar, size, sizes
from rillet.formats.common.operators.shapes import split_into
from rillet.formats.common.refusals import malformed
from rillet.formats.onnx.lists import FEW_ITEMS, between, chained, cut
from rillet.formats.onnx.registry import (
    Absent,
    AnySequence,
    RaggedSequence,
    SplitSequence,
    Subgraph,
    Value,
    WireSequence,
    importer,
)
from rillet.formats.onnx.tensors import element_type
from rillet.graph import F32, I64, Dim, scope
from rillet.ops import (
    ViewOp,
    Wire,
    concatenate,
    constant,
    from_sizes,
    full,
    measure,
    stack,
    where,
    while_loop,
    with_dim,
)


def _position(sequence: AnySequence, position: Wire, last: int) -> int:
    if not sequence.items and last < 0:
        raise scope.refuse("the sequence is empty")
    index, length = integer(position, "its position"), len(sequence.items)
    if not -length <= index <= last:
        raise scope.refuse(f"position {index} is outside a sequence of {length} tensors")
    return index + length if index < 0 else index


def _count(sequence: AnySequence) -> Dim:
    if isinstance(sequence, SplitSequence):
        return len(sequence.front) + sequence.parts + len(sequence.back)
    return len(sequence.items) if isinstance(sequence, WireSequence) else sequence.parts


def _is_itemized(sequence: AnySequence, position: Wire | None) -> bool:
    """Whether to work on a wire for each item, for which the position must be known."""
    count = _count(sequence)
    has_few = not isinstance(sequence, RaggedSequence) and isinstance(count, int) and count <= FEW_ITEMS
    if position is None or position.value is not None:
        return has_few or isinstance(sequence, WireSequence)
    return has_few and len({item.fact for item in sequence.items}) > 1


def _spliced(sequence: AnySequence, position: Wire, erased: int, *items: Wire) -> AnySequence:
    """With `items` in place of so many `erased` ones. Raises `Irregular` if its items differ in rank."""
    added, count, start = WireSequence(items, sequence.dtype), _count(sequence), size(position, "its position")
    whole = chained(sequence) if count != 0 else between(chained(added), 0, 0)
    reason = f"position {start} is outside a sequence of {count} tensors"
    start += count * scope.smaller(scope.larger(-start, 0), 1)
    scope.require(start, at_least=0, reason=reason)
    scope.require(count, at_least=start + erased, reason=reason)
    tail = [between(whole, start + erased, count)] if start + erased != count else []
    return chained(between(whole, 0, start), added, *tail)


@importer("SequenceEmpty")
def empty(*, dtype: int = 1) -> WireSequence:
    return WireSequence((), element_type(dtype))


@importer("SequenceConstruct")
def construct(first: Wire, *others: Wire) -> WireSequence:
    return WireSequence((first, *others), first.dtype)


@importer("SequenceLength")
def length(sequence: AnySequence) -> Wire:
    return from_sizes(_count(sequence))


@importer("SequenceAt")
def item_at(sequence: AnySequence, position: Wire) -> Wire:
    if isinstance(sequence, SplitSequence) and not sequence.front and not sequence.back:
        if sequence.size is None:
            return sequence.whole.take(scalar(position), sequence.axis)
        return sequence.part(size(position, "its position"))
    if isinstance(sequence, RaggedSequence):
        return sequence.at(scalar(position))
    if isinstance(sequence, SplitSequence) and position.value is not None:
        index = int(position.value.item())
        if -len(sequence.back) <= index < len(sequence.front):
            return (sequence.back if index < 0 else sequence.front)[index]
    if not _is_itemized(sequence, position):
        with suppress(Irregular):
            return item_at(chained(sequence), position)
    items = sequence.items
    return items[_position(sequence, position, len(items) - 1)]


@importer("SequenceInsert")
def insert(sequence: AnySequence, item: Wire, position: Wire | None) -> AnySequence:
    end = length(sequence)
    index = scalar(position or end).symbolic_value
    if isinstance(sequence, SplitSequence):
        if index == end.symbolic_value:
            return _appended(sequence, item)
        if index == 0:
            return replace(sequence, front=(item, *sequence.front))
    if not _is_itemized(sequence, position):
        with suppress(Irregular):
            if index == end.symbolic_value:
                return chained(sequence, WireSequence((item,), item.dtype))
            return _spliced(sequence, position or end, 0, item)
    items = sequence.items
    place = _position(sequence, position, len(items)) if position else len(items)
    return WireSequence((*items[:place], item, *items[place:]), item.dtype)


def append(sequence: AnySequence, item: Wire) -> AnySequence:
    return insert(sequence, item, None)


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
def erase(sequence: AnySequence, position: Wire | None) -> AnySequence:
    position = position or from_sizes(-1)
    if not _is_itemized(sequence, position):
        with suppress(Irregular):
            return _spliced(sequence, position, 1)
    items = sequence.items
    index = _position(sequence, position, len(items) - 1)
    return WireSequence(items[:index] + items[index + 1 :], sequence.dtype)


def _split_by_lengths(x: Wire, axis: int, lengths: Wire) -> AnySequence:
    """For lengths that are many, or whose number is not known."""
    reason, source = f"the lengths of its parts do not add up to axis {axis} of {list(x.shape)}", lengths
    while isinstance(source.producer.op, ViewOp):
        (source,) = source.producer.inputs
    if source.value is not None and len(found := np.unique(source.value)) == 1 and found[0] > 0:
        scope.require_equal(lengths.size * int(found[0]), x.shape[axis], reason)
        return SplitSequence(x, axis, int(found[0]))
    lengths = lengths.reshape([lengths.size]).astype(I64)
    # The check is a size of the result, since one that nothing uses is never made.
    is_outside = (lengths < 0) | (lengths > x.shape[axis])
    total = measure(where(is_outside, x.shape[axis] + 1, lengths).sum(), signed=False)
    scope.require_equal(total, x.shape[axis], reason)
    return cut(x, axis, lengths + (from_sizes(total) - x.shape[axis]))


@importer("SplitToSequence")
def split_to_sequence(x: Wire, split: Wire | None, *, axis: int = 0, keepdims: int = 1) -> AnySequence:
    if split and split.rank:
        is_few = isinstance(split.size, int) and split.size <= FEW_ITEMS
        if not is_few and (split.value is None or len(np.unique(split.value)) == 1):
            return _split_by_lengths(x, x.axis(axis), split)
        return WireSequence(tuple(split_into(x, axis, sizes(split, "the lengths of its parts"))), x.dtype)
    if (most := integer(split, "the length of its parts") if split else 1) < 1:
        raise scope.refuse(f"cannot split into parts of length {most}")
    # The standard ignores `keepdims` beside a `split`. PyTorch's `unbind` gives both, and means the axis to go.
    return SplitSequence(x, x.axis(axis), most if keepdims or most > 1 else None)


@importer("ConcatFromSequence")
def join(sequence: AnySequence, *, axis: int, new_axis: int = 0) -> Wire:
    if isinstance(sequence, RaggedSequence):
        return _joined_rows(sequence, axis, new_axis)
    if isinstance(sequence, SplitSequence) and not (isinstance(sequence.parts, int) and sequence.parts == 0):
        front, back = ([x.unsqueeze(axis) if new_axis else x for x in xs] for xs in (sequence.front, sequence.back))
        return concatenate([*front, _joined_parts(sequence, axis, new_axis), *back], axis)
    if not sequence.items:
        raise scope.refuse("cannot join an empty sequence")
    return (stack if new_axis else concatenate)(sequence.items, axis)


def _joined_rows(sequence: RaggedSequence, axis: int, new_axis: int) -> Wire:
    rank = sequence.rank + bool(new_axis)
    if not -rank <= axis < rank:
        raise scope.refuse(f"there is no axis {axis} in a tensor of rank {rank}")
    axis %= rank
    if sequence.axes == (axis,) and not new_axis:
        return sequence.rows.moveaxis(0, axis)
    # The items must turn out to agree along the other axes. A loop checks each, and joins it to those before.
    largest = concatenate([sequence.index, full((1, sequence.index.shape[1]), 0, I64)], 0).max(0)
    found = {ragged: measure(largest[1 + i], signed=False) for i, ragged in enumerate(sequence.axes)}
    shape = [dim for _, dim in sorted((sequence.sizes | found).items())]
    shape[axis : axis + (not new_axis)] = [0]

    def append(state: list[Wire]) -> list[Wire]:
        _, position, joined = state
        item = sequence.at(position).unsqueeze([axis] if new_axis else [])
        wanted = with_dim(joined.shape, axis, item.shape[axis])
        for given, needed in zip(item.shape, wanted, strict=True):
            scope.require_equal(given, needed, "the tensors that it joins differ in shape")
        return [position + 1 < sequence.parts, position + 1, concatenate([joined, item.reshape(wanted)], axis)]

    return while_loop(append, [from_sizes(sequence.parts) > 0, constant(0, I64), full(shape, 0, sequence.dtype)])[2]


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
