"""Reductions and pools, softmax, sorts and Fourier transforms."""

from __future__ import annotations

import numpy as np

from rillet.formats.onnx.writer.movement import arranged
from rillet.formats.onnx.writer.sliding import unwindowed, with_attributes
from rillet.formats.onnx.writer.table import Standard, kernel_dtype, standard, vector, with_kernels, writer
from rillet.graph import F32, I64, U64, Fact, Node, dims, is_float
from rillet.ops import (
    Argsort,
    Elementwise,
    Fourier,
    Pad,
    Reduce,
    Softmax,
    Wire,
    constant,
    emit,
    identity_of,
    known,
    with_dim,
)
from rillet.ops import elementwise as mini
from rillet.ops.bodies import scan
from rillet.ops.functions import concatenate, full, maximum, minimum, pad

_OPERATORS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_MOST_POOLED_AXES = 3


@writer(Reduce)
def reduce(node: Node[Reduce]) -> Wire:
    (x,), op = node.inputs, node.op
    if not op.over:
        return x
    if pooled := _pool(x, op):
        return pooled
    compares = op.combiner in ("max", "min")
    if x.dtype == U64 and compares:  # with the top bit flipped, they are in order as int64
        return emit(op, (x ^ (1 << 63)).astype(I64)).astype(U64) ^ (1 << 63)
    wide = with_kernels(x)
    if x.dtype.kind in "iu" and not compares:
        for axis in op.over:
            wide = (_integer_sum if op.combiner == "add" else _integer_product)(wide, axis)
        return wide.astype(x.dtype)
    y = standard(_OPERATORS[op.combiner], Fact(wide.dtype, node.output.shape), wide, vector(op.over))
    if compares and wide is not x and not is_float(x.dtype):  # of no elements, that would be the wider type's limit
        y = (maximum if op.combiner == "max" else minimum)(y, identity_of(op.combiner, x.dtype))
    return y.astype(x.dtype)


def _integer_sum(x: Wire, axis: int) -> Wire:
    """onnxruntime reduces integers in float64, which neither wraps nor holds 64 bits. Its MatMul is exact."""
    rows = x.moveaxis(axis, -1)
    sums = standard("MatMul", Fact(x.dtype, (*rows.shape[:-1], 1)), rows, full((x.shape[axis], 1), 1, x.dtype))
    return sums.reshape(with_dim(x.shape, axis, 1))


def _integer_product(x: Wire, axis: int) -> Wire:
    factors = pad(x, axis, 1, 0, value=1).moveaxis(axis, 0)  # onnxruntime cannot scan nothing
    ones = full(factors.shape[1:], 1, x.dtype)
    (product,), _ = scan(lambda carried, items: ([carried[0] * items[0]], []), [ones], [factors])
    return product.unsqueeze(axis)


def _pool(x: Wire, op: Reduce) -> Wire | None:
    if op.combiner not in ("add", "max") or kernel_dtype(x.dtype) != F32:
        return None
    source, found = unwindowed(x)
    slidings, taps = {sliding.axis: sliding for sliding in found}, {sliding.taps for sliding in found}
    if not found or not taps <= set(op.over) or (op.combiner == "add" and any(s.dilation > 1 for s in found)):
        return None
    still = [axis for axis in range(x.rank) if axis not in slidings and axis not in taps]
    space = sorted([*slidings, *(axis for axis in still[2:] if x.shape[axis] != 1 or len(slidings) < 2)])
    if len(space) > _MOST_POOLED_AXES:
        return None
    groups = [still[:2][:-1], still[:2][-1:], *([axis] for axis in space)]
    source = arranged(source, range(x.rank), groups)
    fill = identity_of(op.combiner, x.dtype)
    source, attributes = with_attributes(source, [slidings.get(axis) for axis in space], fill, pools=True)
    fact = Fact(F32, tuple(dims.product(x.shape[axis] for axis in group) for group in groups))
    if op.combiner == "max":
        y = standard("MaxPool", fact, _with_padding_joined(source.astype(F32)), **attributes)
    else:
        mean = standard("AveragePool", fact, source.astype(F32), count_include_pad=1, **attributes)
        y = mean * dims.product(sliding.size for sliding in found)
    labels = [group[0] if group else object() for group in groups]
    y = arranged(y, labels, [[axis] for axis in range(x.rank)])
    return y.reduce(op.combiner, set(op.over) - taps, keepdims=True).astype(x.dtype)


def _with_padding_joined(x: Wire) -> Wire:
    """onnxruntime folds a Pad of zeros into a MaxPool, which then ignores them. It leaves a Concat alone."""
    match x.producer.op, x.producer.inputs:
        case Pad(axis, before, after, "constant", 0), [source]:
            ends = [full(with_dim(x.shape, axis, amount), 0, x.dtype) for amount in (before, after)]
            return concatenate([ends[0], source, ends[1]], axis)
    return x


@writer(Softmax)
def softmax(node: Node[Softmax]) -> Wire:
    x = with_kernels(node.inputs[0])
    return standard("Softmax", x.fact, x, axis=node.op.axis).astype(node.output.dtype)


@writer(Argsort)
def argsort(node: Node[Argsort]) -> Wire:
    (x,), op, positions = node.inputs, node.op, node.output.fact
    top = Standard("TopK", (Fact(x.dtype, positions.shape), positions), {"largest": int(op.descending)})
    return top.on(x, vector([op.count]))[1]


@writer(Fourier)
def fourier(node: Node[Fourier]) -> Wire:
    x, op = with_kernels(node.inputs[0]), node.op
    length, parts = known(x.shape[-2:])
    is_onesided = parts == 1 and not op.inverse and op.bins <= length // 2 + 1
    fact = Fact(x.dtype, (*x.shape[:-2], length // 2 + 1 if is_onesided else length, 2))
    y = None if op.inverse else _short_time_transform(x, fact, is_onesided)
    if y is None:
        x = x.with_rank(max(x.rank, 3))
        attributes = {"axis": x.rank - 2, "inverse": int(op.inverse), "onesided": int(is_onesided)}
        y = standard("DFT", Fact(x.dtype, (*x.shape[:-2], *fact.shape[-2:])), x, **attributes).reshape(fact.shape)
    y = y.narrow(-2, 0, op.bins)
    return (y * length if op.inverse else y).astype(node.output.dtype)


def _short_time_transform(frames: Wire, result: Fact, is_onesided: bool) -> Wire | None:
    """For windows of a real signal, perhaps weighted."""
    length, parts = known(frames.shape[-2:])
    weights = np.ones(length, frames.dtype)
    if frames.producer.op == Elementwise(mini.MUL):
        unweighted, factor = frames.producer.inputs
        if factor.value is not None and factor.size == factor.shape[-2] == length and unweighted.fact == frames.fact:
            frames, weights = unweighted, factor.value.reshape(length)
    signal, found = unwindowed(frames)
    match found:
        case [sliding] if (sliding.taps, sliding.dilation, parts) == (frames.rank - 2, 1, 1):
            batch = [axis for axis in range(frames.rank - 2) if axis != sliding.axis]
        case _:
            return None
    if len(batch) > 1 and dims.symbols_of(*(frames.shape[axis] for axis in batch)):
        return None
    signal = arranged(signal, range(frames.rank), [batch, [sliding.axis], []])
    fact = Fact(frames.dtype, (signal.shape[0], frames.shape[sliding.axis], *result.shape[-2:]))
    operands = signal, constant(sliding.stride, I64), constant(weights), constant(length, I64)
    y = standard("STFT", fact, *operands, onesided=int(is_onesided))
    labels = [*batch, sliding.axis, frames.rank - 2, frames.rank - 1]
    return arranged(y.reshape(result.shape[axis] for axis in labels), labels, [[axis] for axis in range(frames.rank)])
