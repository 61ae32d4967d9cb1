"""Operators that choose elements by index or by position."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.operands import (
    integer,
    integers,
    measured,
    partial_sizes,
    scalar,
    size,
    sizes,
)
from rillet.formats.common.operators import indexing as common
from rillet.formats.common.refusals import choose, malformed, unsupported
from rillet.formats.common.size_tracing import Unknown, trace_sizes
from rillet.formats.common.tf_dialect.operators.arithmetic import unary
from rillet.formats.common.tf_dialect.registry import FIRST, importer
from rillet.formats.common.tf_dialect.values import as_index
from rillet.graph import I32, Dim, DType, dims, is_float, scope
from rillet.ops import Elementwise, Wire, arange, concatenate, full, maximum, measure, pad, put_along_axis, where
from rillet.ops.elementwise import ADD
from rillet.ops.layers import indexing
from rillet.ops.reductions import Combiner, identity_of


@dataclass(frozen=True, kw_only=True)
class Masks(AttributeGroup):
    """Bit i of each is about item i of a strided slice."""

    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0


@importer("StridedSlice", linear=FIRST)
def strided_slice(x: Wire, begin: Wire, end: Wire, strides: Wire, *, masks: Masks) -> Wire:
    items = partial_sizes(begin, "its starts"), partial_sizes(end, "its ends"), integers(strides, "its strides")
    count = len(items[0])
    if masks.ellipsis_mask.bit_count() > 1:
        raise malformed("it has more than one ellipsis")
    axis, named = 0, count - ((masks.ellipsis_mask | masks.new_axis_mask) % (1 << count)).bit_count()
    if (skipped := x.rank - named) < 0:
        raise scope.refuse(f"cannot take {named} indices of a tensor of shape {list(x.shape)}")
    for position, (start, stop, step) in enumerate(zip(*items, strict=True)):
        bit = 1 << position
        if masks.ellipsis_mask & bit:
            axis += skipped
        elif masks.new_axis_mask & bit:
            x, axis = x.unsqueeze(axis), axis + 1
        elif masks.shrink_axis_mask & bit:
            x = x.take(as_index(scalar_of(start)), axis) if isinstance(start, Unknown) else x.pick(axis, start)
        else:
            bounds = None if masks.begin_mask & bit else start, None if masks.end_mask & bit else stop
            x, axis = _sliced(x, axis, *bounds, step), axis + 1
    return x


def scalar_of(item: Unknown) -> Wire:
    return item.wire if item.wire.rank == 0 else item.scalar


def terms_of(item: Unknown) -> set[Dim | Unknown]:
    node = item.wire.producer
    is_sum = isinstance(node.op, Elementwise) and node.op.function is ADD and item.wire.size == 1
    return {term for operand in node.inputs for term in trace_sizes(operand)} if is_sum else {item}


def _sliced(x: Wire, axis: int, start: Dim | Unknown | None, stop: Dim | Unknown | None, step: int) -> Wire:
    """`x[i : i + 1]` is gathered, so that its length is 1 even if only the run tells `i`."""
    if isinstance(start, Unknown) and isinstance(stop, Unknown) and step == 1 and terms_of(stop) == {start, 1}:
        return x.take(as_index(scalar_of(start))[None], axis)
    first, last = (measured(bound) if isinstance(bound, Unknown) else bound for bound in (start, stop))
    return x.slice(axis, first, last, step)


@importer("TensorStridedSliceUpdate")
def update_slice(x: Wire, begin: Wire, end: Wire, strides: Wire, value: Wire, *, masks: Masks) -> Wire:
    places = strided_slice(arange(x.size).reshape(x.shape), begin, end, strides, masks=masks)
    updates = value.broadcast_to(places.shape).reshape([places.size])
    return put_along_axis(x.reshape([x.size]), places.reshape([places.size]), updates, 0).reshape(x.shape)


@importer("Slice", linear=FIRST)
def box(x: Wire, begin: Wire, lengths: Wire) -> Wire:
    """A length of -1 reaches the end."""
    starts, counts = sizes(begin, "its starts"), sizes(lengths, "its sizes")
    for axis, (length, start, given) in enumerate(zip(x.shape, starts, counts, strict=True)):
        reason = f"its slice lies outside axis {axis} of {list(x.shape)}"
        is_open = 0 if scope.proves(given, at_least=0) else scope.smaller(scope.larger(-given, 0), 1)
        count = given + is_open * (length - start + 1)
        for larger, smaller in ((start, 0), (count, 0), (length, start + count)):
            scope.require(larger, at_least=smaller, reason=reason)
        x = x.narrow(axis, start, count)
    return x


@importer("Gather", "GatherV2", linear=FIRST)
def gather(x: Wire, indices: Wire, chosen: Wire | None = None, *, batch_dims: int = 0) -> Wire:
    axis = x.axis(integer(chosen, "its axis") if chosen else 0)
    batch_rank = batch_dims + indices.rank * (batch_dims < 0)
    if not batch_rank:
        return x.take(as_index(indices), axis)
    batch, own = indices.shape[:batch_rank], indices.shape[batch_rank:]
    places = as_index(indices).reshape(
        (*batch, *[1] * (axis - batch_rank), dims.product(own), *[1] * (x.rank - axis - 1))
    )
    found = x.take_along_axis(places, axis)
    return found.reshape((*found.shape[:axis], *own, *found.shape[axis + 1 :]))


def require_strict(bad_indices_policy: str) -> None:
    choose("bad_indices_policy", bad_indices_policy or "DEFAULT", {"DEFAULT": None, "ERROR": None})


@importer("GatherNd", linear=FIRST)
def gather_nd(x: Wire, indices: Wire, *, bad_indices_policy: str = "") -> Wire:
    require_strict(bad_indices_policy)
    return indexing.gather_nd(x, common.fixed_coordinates(indices))


def scattered(x: Wire, indices: Wire, updates: Wire, combine: Combiner | None) -> Wire:
    indices = indices.unsqueeze(1) if indices.rank == 1 and x.rank == updates.rank else indices
    return indexing.scatter_nd(x, common.fixed_coordinates(as_index(indices)), updates, combine)


@importer("ScatterNd")
def scatter_nd(indices: Wire, updates: Wire, shape: Wire, *, bad_indices_policy: str = "") -> Wire:
    require_strict(bad_indices_policy)
    return scattered(full(sizes(shape, "its shape"), 0, updates.dtype), indices, updates, "add")


def _tensor_scatter(how: str, combine: Combiner | None) -> None:
    @importer(f"TensorScatter{how}")
    def scatter(x: Wire, indices: Wire, updates: Wire, *, bad_indices_policy: str = "") -> Wire:
        require_strict(bad_indices_policy)
        return scattered(x, indices, -updates if how == "Sub" else updates, combine)


_tensor_scatter("Update", None)
_tensor_scatter("Add", "add")
_tensor_scatter("Sub", "add")
_tensor_scatter("Max", "max")
_tensor_scatter("Min", "min")


def reduce_segments(combiner: Combiner, x: Wire, segments: Wire, count: Wire) -> Wire:
    """Negative segments are dropped, here into a spare row. An empty segment's extreme is finite."""
    rows, places = size(count, "its number of segments"), as_index(segments)
    places = where(places < 0, rows, where(places < rows, places, rows + 1)).unsqueeze(-1)
    start = identity_of(combiner, x.dtype)
    if is_float(x.dtype):
        start = float(np.nan_to_num(x.dtype.type(start)))
    return indexing.scatter_nd(full((rows + 1, *x.shape[segments.rank :]), start, x.dtype), places, x, combiner)[:rows]


unary("Where", lambda x: common.nonzero(x).transpose([1, 0]))
importer("UnsortedSegmentSum")(partial(reduce_segments, "add"))


@importer("SparseToDense")
def to_dense(indices: Wire, shape: Wire, values: Wire, default: Wire) -> Wire:
    places = indices if indices.rank == 2 else indices.reshape((indices.size, 1))
    dense = default.broadcast_to(sizes(shape, "its shape"))
    return scattered(dense, places, values.broadcast_to(places.shape[:1]), None)


@importer("DynamicPartition")
def partition(x: Wire, parts: Wire, *, num_partitions: int) -> list[Wire]:
    rows = x.reshape((parts.size, *x.shape[parts.rank :]))
    return [rows.take(indexing.flat_nonzero(parts.equal(part)), 0) for part in range(num_partitions)]


@importer("DynamicStitch", "ParallelDynamicStitch")
def stitch(*inputs: Wire) -> Wire:
    """The indices come first, and then as many tensors of data."""
    pairs = list(zip(inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :], strict=True))
    places = concatenate([as_index(indices).reshape((indices.size, 1)) for indices, _ in pairs], 0)
    rows = concatenate([x.reshape((indices.size, *x.shape[indices.rank :])) for indices, x in pairs], 0)
    length = measure(maximum(places.max(), -1) + 1, signed=False)
    return scattered(full((length, *rows.shape[1:]), 0, rows.dtype), places, rows, None)


@importer("ListDiff", outputs="out idx")
def difference(x: Wire, removed: Wire, *, out_idx: DType = I32) -> list[Wire]:
    kept = indexing.flat_nonzero(~x[:, None].equal(removed).max(1))
    return [x.take(kept, 0), kept.astype(out_idx)]


@importer("OneHot")
def one_hot(indices: Wire, depth: Wire, on: Wire, off: Wire, *, axis: int = -1) -> Wire:
    indices = as_index(indices).unsqueeze(axis)
    positions = arange(size(depth, "its depth")).unsqueeze(range(1, indices.rank - indices.axis(axis)))
    return where(indices.equal(positions), on, off)


@importer("ReverseSequence")
def reverse_sequence(x: Wire, lengths: Wire, *, seq_dim: int, batch_dim: int = 0) -> Wire:
    return common.reverse_sequence(x, as_index(lengths), batch_axis=batch_dim, time_axis=seq_dim)


def _offsets(x: Wire) -> Wire:
    """How far each element of a matrix lies to the right of the diagonal."""
    return arange(x.shape[x.axis(-1)]) - arange(x.shape[x.axis(-2)])[:, None]


@importer("MatrixBandPart")
def band(x: Wire, below: Wire, above: Wire) -> Wire:
    """A negative width keeps that whole triangle."""
    for sign, width in ((-1, as_index(scalar(below))), (1, as_index(scalar(above)))):
        if width.value is None or width.value >= 0:
            inside = _offsets(x) <= width if sign > 0 else _offsets(x) >= -width
            x = where(inside if width.value is not None else inside | (width < 0), x, 0)
    return x


def _require_main(diagonal: Wire | None) -> None:
    if diagonal and set(integers(diagonal, "its diagonals")) != {0}:
        raise unsupported("only the main diagonal is supported")


@importer("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def diagonal_matrix(x: Wire, diagonal: Wire | None = None, *rest: Wire, align: str = "RIGHT_LEFT") -> Wire:
    _require_main(diagonal)
    if any(size(length, "its size") not in (-1, x.shape[-1]) for length in rest[:2]):
        raise unsupported("only square matrices are supported")
    square = x.unsqueeze(-1).broadcast_to((*x.shape, x.shape[-1]))
    return where(_offsets(square).equal(0), square, rest[2] if rest else 0)


@importer("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diagonal(x: Wire, values: Wire, diagonal: Wire | None = None, *, align: str = "RIGHT_LEFT") -> Wire:
    _require_main(diagonal)
    return where(_offsets(x).equal(0), pad(values, -1, 0, x.shape[-1] - values.shape[-1]).unsqueeze(-2), x)


@importer("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diagonal_part(
    x: Wire, diagonal: Wire | None = None, fill: Wire | None = None, *, align: str = "RIGHT_LEFT"
) -> Wire:
    _require_main(diagonal)
    rows, columns = x.shape[-2:]
    return x.reshape((*x.shape[:-2], rows * columns)).take(arange(scope.smaller(rows, columns)) * (columns + 1), -1)
