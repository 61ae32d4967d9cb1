"""Operators that make tensors, read shapes, or rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rillet.formats.common.operands import scalar
from rillet.formats.common.tf_dialect.operators.indexing import Masks, reduce_segments, to_dense
from rillet.formats.common.tf_dialect.values import Value, as_index
from rillet.formats.tflite.contents import Operation
from rillet.formats.tflite.registry import Takes, alike, as_tensorflow, importer, namesakes, typed
from rillet.graph import I32, is_float, scope
from rillet.ops import Wire, arange, concatenate, constant, put_along_axis
from rillet.ops.layers.pointwise import clip

namesakes("TRANSPOSE EXPAND_DIMS SLICE TILE BROADCAST_TO REVERSE_V2 GATHER_ND SELECT SELECT_V2 FILL", Takes.EITHER)
namesakes("RANK ZEROS_LIKE", Takes.STEPS)
namesakes("RANGE BROADCAST_ARGS WHERE SCATTER_ND MATRIX_DIAG MATRIX_SET_DIAG UNSORTED_SEGMENT_SUM")
namesakes("SQUEEZE", Takes.EITHER, squeeze_dims=())
namesakes("PACK", Takes.EITHER, axis=0)
namesakes("UNPACK", Takes.EITHER, num=0, axis=0)
namesakes("ONE_HOT", axis=0)
namesakes("MIRROR_PAD", Takes.EITHER, mode="REFLECT")
namesakes("REVERSE_SEQUENCE", Takes.EITHER, seq_dim=0, batch_dim=0)
namesakes("DEPTH_TO_SPACE SPACE_TO_DEPTH", Takes.EITHER, block_size=0)
alike("BATCH_TO_SPACE_ND", "BatchToSpaceND", Takes.EITHER)
alike("SPACE_TO_BATCH_ND", "SpaceToBatchND")
typed("SHAPE", "Shape", "out_type")


@importer("RESHAPE", takes=Takes.EITHER)
def reshape(x: Value, target: Wire | None = None, *, new_shape: Sequence[int] = ()) -> Sequence[Value]:
    """The option counts only if the input is not a vector. In it, old converters wrote a scalar's shape as [0]."""
    if target is None or target.rank != 1:
        target = constant(() if new_shape == (0,) else new_shape, I32)
    return as_tensorflow("Reshape", x, target)


@importer("CONCATENATION", takes=Takes.EITHER)
def concatenation(*parts: Value, axis: int = 0) -> Sequence[Value]:
    return as_tensorflow("ConcatV2", *parts, constant(axis))


@importer("SPLIT", takes=Takes.EITHER)
def split_evenly(axis: Wire, x: Value, *, operation: Operation, num_splits: int = 0) -> Sequence[Value]:
    count = scope.require_equal(num_splits, len(operation.outputs), "it needs an output for each part")
    return as_tensorflow("Split", axis, x, num_split=count)


@importer("SPLIT_V", takes=Takes.EITHER)
def split(x: Value, lengths: Wire, axis: Wire, *, num_splits: int = 0) -> Sequence[Value]:
    return as_tensorflow("SplitV", x, lengths, axis, num_split=num_splits)


@importer("STRIDED_SLICE", takes=Takes.EITHER)
def strided_slice(
    x: Value, begin: Wire, end: Wire, strides: Wire, *, masks: Masks, offset: bool = False
) -> Sequence[Value]:
    """With `offset`, the ends count from the starts."""
    return as_tensorflow("StridedSlice", x, begin, begin + end if offset else end, strides, **vars(masks))


@importer("PAD", "PADV2", takes=Takes.EITHER)
def padded(x: Wire, amounts: Wire, fill: Wire | None = None, *, operation: Operation) -> Sequence[Value]:
    if fill is None and (quantization := operation.outputs[0].quantization) and not is_float(x.dtype):
        fill = constant(quantization.zero, x.dtype)
    return as_tensorflow("Pad", x, amounts) if fill is None else as_tensorflow("PadV2", x, amounts, scalar(fill))


@importer("UNIQUE")
def unique(x: Wire, *, operation: Operation) -> Sequence[Value]:
    return as_tensorflow("Unique", x, out_idx=operation.outputs[1].dtype)


@importer("SPARSE_TO_DENSE")
def sparse_to_dense(indices: Wire, shape: Wire, values: Wire, default: Wire) -> Wire:
    return to_dense(indices, shape, values, scalar(default))


@importer("SEGMENT_SUM")
def segment_sum(x: Wire, segments: Wire) -> Sequence[Value]:
    count = concatenate([segments, constant([-1], segments.dtype)], 0).max() + 1
    return as_tensorflow("UnsortedSegmentSum", x, segments, count)


importer("UNSORTED_SEGMENT_PROD")(partial(reduce_segments, "mul"))
importer("UNSORTED_SEGMENT_MAX")(partial(reduce_segments, "max"))
importer("UNSORTED_SEGMENT_MIN")(partial(reduce_segments, "min"))


@importer("DYNAMIC_UPDATE_SLICE", takes=Takes.EITHER)
def update_slice(x: Wire, update: Wire, starts: Wire) -> Wire:
    """The starts move as far as they must for the update to fit."""
    scope.require_equal(update.rank, x.rank, "the update and the tensor differ in rank")
    partial_axes = [axis for axis in range(x.rank) if update.shape[axis] != x.shape[axis]]
    if not partial_axes:
        return update
    axis, *others = partial_axes
    scope.require(x.shape[axis], at_least=update.shape[axis], reason="the update is larger than the tensor")
    positions = arange(update.shape[axis]) + clip(as_index(starts[axis]), 0, x.shape[axis] - update.shape[axis])
    slab = update_slice(x.take(positions, axis), update, starts) if others else update
    places = positions.reshape(-1 if other == axis else 1 for other in range(x.rank))
    return put_along_axis(x, places.broadcast_to(slab.shape), slab, axis)
