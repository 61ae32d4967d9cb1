"""TensorArray and TensorList. An array's `flow` stands for its contents here, and its handle for nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rillet.formats.common.operands import partial_sizes, scalar, sizes
from rillet.formats.common.size_tracing import Unknown
from rillet.formats.common.tf_dialect.registry import importer
from rillet.formats.common.tf_dialect.values import Opaque, TensorList, Value, as_index
from rillet.graph import I32, I64, Dim, DType, Shape, dims, scope
from rillet.ops import Elementwise, Iota, Wire, constant, from_sizes, full, maximum, measure, pad, put_along_axis
from rillet.ops.elementwise import CAST


def _whole(shape: Sequence[Dim | Unknown] | None) -> Shape | None:
    known = [dim for dim in shape or () if not isinstance(dim, Unknown) and dim != -1]
    return tuple(known) if shape is not None and len(known) == len(shape) else None


def _stated(shape: Wire) -> Shape | None:
    """A scalar stands for an unknown rank."""
    return _whole(partial_sizes(shape, "the shape of its items")) if shape.rank else None


def _rows(items: TensorList, item_shape: Shape | None = None) -> Wire:
    return items.settled().allocated(item_shape)


def _first_positions(indices: Wire) -> Dim | None:
    """How many there are, if the indices count up from 0."""
    op = indices.producer.op
    if isinstance(op, Elementwise) and op.function is CAST:
        return _first_positions(indices.producer.inputs[0])
    counts = isinstance(op, Iota) or (
        indices.value is not None and (indices.value == np.arange(indices.value.size)).all()
    )
    return indices.shape[0] if counts else None


def _gathered(rows: Wire, indices: Wire) -> Wire:
    if (count := _first_positions(indices)) is None:
        return rows.take(as_index(indices), 0)
    scope.require(rows.shape[0], at_least=count, reason="it reads past the end of a list")
    return rows.narrow(0, 0, count)


def _scattered(items: TensorList, indices: Wire, rows: Wire) -> TensorList:
    items = items.settled()
    if _first_positions(indices) is not None:
        scope.require_equal(indices.shape[0], rows.shape[0], "each item needs one index")
        return items.overwritten(0, rows)
    whole = items.allocated(rows.shape[1:])
    if items.grows:
        whole = pad(whole, 0, 0, measure(maximum(indices.max(), -1) + 1 - items.length, signed=False))
    return items.holding(put_along_axis(whole, as_index(indices).unsqueeze(range(1, rows.rank)), rows, 0))


def _joined(rows: Wire) -> list[Wire]:
    return [rows.reshape((dims.product(rows.shape[:2]), *rows.shape[2:])), full(rows.shape[:1], rows.shape[1], I64)]


@importer("TensorArrayV3", outputs="handle flow")
def array(
    length: Wire, *, dtype: DType, element_shape: Sequence[int] | None = None, dynamic_size: bool = False
) -> list[Value]:
    count = measure(length, signed=False)
    return [Opaque("a handle"), TensorList(dtype, count, item_shape=_whole(element_shape), grows=dynamic_size)]


@importer("TensorArrayWriteV3")
def write(handle: Opaque, index: Wire, item: Wire, items: TensorList) -> TensorList:
    return items.written(scalar(index), item)


@importer("TensorArrayReadV3")
def read(handle: Opaque, index: Wire, items: TensorList) -> Wire:
    return _rows(items).take(as_index(scalar(index)), 0)


@importer("TensorArrayScatterV3")
def scatter_array(handle: Opaque, indices: Wire, rows: Wire, items: TensorList) -> TensorList:
    return _scattered(items, indices, rows)


@importer("TensorArrayGatherV3")
def gather_array(
    handle: Opaque, indices: Wire, items: TensorList, *, element_shape: Sequence[int] | None = None
) -> Wire:
    return _gathered(_rows(items, _whole(element_shape)), indices)


@importer("TensorArrayConcatV3", outputs="value lengths")
def join_array(handle: Opaque, items: TensorList, *, element_shape_except0: Sequence[int] | None = None) -> list[Wire]:
    return _joined(_rows(items))


def _split(x: Wire, lengths: Wire) -> Wire:
    parts = sizes(lengths, "the lengths of its parts")
    for part in parts:
        scope.require_equal(part, parts[0], "the items of a list must have one shape")
    return x.reshape((len(parts), parts[0] if parts else 0, *x.shape[1:]))


@importer("TensorArraySplitV3")
def split_into_array(handle: Opaque, x: Wire, lengths: Wire, items: TensorList) -> TensorList:
    return items.settled().overwritten(0, _split(x, lengths))


@importer("TensorListSplit")
def split(x: Wire, item_shape: Wire, lengths: Wire) -> TensorList:
    return from_tensor(_split(x, lengths), item_shape)


@importer("TensorArraySizeV3")
def array_length(handle: Opaque, items: TensorList) -> Wire:
    return length(items)


@importer("TensorArrayCloseV3")
def close(handle: Opaque) -> list[Value]:
    return []


@importer("TensorListReserve")
def reserve(item_shape: Wire, length: Wire, *, element_dtype: DType) -> TensorList:
    return TensorList(element_dtype, measure(length, signed=False), item_shape=_stated(item_shape))


@importer("EmptyTensorList")
def empty(item_shape: Wire, most: Wire, *, element_dtype: DType) -> TensorList:
    return TensorList(element_dtype, 0, item_shape=_stated(item_shape))


@importer("TensorListFromTensor")
def from_tensor(rows: Wire, item_shape: Wire) -> TensorList:
    return TensorList(rows.dtype, 0).holding(rows)


@importer("TensorListLength")
def length(items: TensorList) -> Wire:
    return from_sizes(items.settled().length, I32)


@importer("TensorListElementShape")
def shape_of_items(items: TensorList, *, shape_type: DType) -> Wire:
    shape = items.settled().item_shape
    return constant(-1, shape_type) if shape is None else from_sizes(shape, shape_type)


@importer("TensorListGetItem")
def get_item(items: TensorList, index: Wire, item_shape: Wire) -> Wire:
    return _rows(items, _stated(item_shape)).take(as_index(scalar(index)), 0)


@importer("TensorListSetItem")
def set_item(items: TensorList, index: Wire, item: Wire, *, resize_if_index_out_of_bounds: bool = False) -> TensorList:
    return replace(items.written(scalar(index), item), grows=resize_if_index_out_of_bounds)


@importer("TensorListPushBack")
def push_back(items: TensorList, item: Wire) -> TensorList:
    return items.written(None, item)


@importer("TensorListPopBack", outputs="output_handle tensor")
def pop_back(items: TensorList, item_shape: Wire) -> list[Value]:
    rows = _rows(items, _stated(item_shape))
    last = rows[-1]
    return [items.holding(rows[:-1]), last]


@importer("TensorListResize")
def resize(items: TensorList, length: Wire) -> TensorList:
    items, count = items.settled(), measure(length, signed=False)
    return items.holding(pad(items.rows, 0, 0, count - items.length)) if items.rows else replace(items, length=count)


@importer("TensorListStack")
def stack(items: TensorList, item_shape: Wire, *, num_elements: int = -1) -> Wire:
    rows = _rows(items, _stated(item_shape))
    return rows if num_elements < 0 else rows.reshape((num_elements, *rows.shape[1:]))


@importer("TensorListGather")
def gather(items: TensorList, indices: Wire, item_shape: Wire) -> Wire:
    return _gathered(_rows(items, _stated(item_shape)), indices)


@importer("TensorListScatterIntoExistingList")
def scatter_into(items: TensorList, rows: Wire, indices: Wire) -> TensorList:
    return replace(_scattered(replace(items.settled(), grows=True), indices, rows), grows=False)


@importer("TensorListScatter", "TensorListScatterV2")
def scatter(rows: Wire, indices: Wire, item_shape: Wire, length: Wire | None = None) -> TensorList:
    return scatter_into(TensorList(rows.dtype, measure(length, signed=False) if length else 0), rows, indices)


@importer("TensorListConcatV2", outputs="tensor lengths")
def join(items: TensorList, item_shape: Wire, leading: Wire) -> list[Wire]:
    return _joined(_rows(items, _stated(item_shape)))
