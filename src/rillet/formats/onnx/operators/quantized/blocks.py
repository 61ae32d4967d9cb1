"""onnxruntime's operators on weights of a few bits, with a scale for each block of them."""

from __future__ import annotations

from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.onnx.registry import importer
from rillet.graph import F32, I64, Dim, dims, scope
from rillet.ops import Wire, constant, full, matmul, pad, pointwise, where, with_dim
from rillet.ops import elementwise as mini
from rillet.ops.blocks import MIDDLE, pack, unpack
from rillet.ops.layers.blocks import block_product, product_of_steps, sum_over_blocks, unpacked, weights_of
from rillet.ops.layers.resampling import repeat
from rillet.ops.quantization import I8, U8

_INT8_ACCURACY = 4
_FP4 = [twelfths / 12 for twelfths in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
]  # fmt: skip
_CODEBOOKS = {0: [*_FP4, *(-x for x in _FP4)], 1: _NF4}


@importer("com.microsoft.MatMulNBits")
def product_in_blocks(
    a: Wire,
    packed: Wire,
    scales: Wire,
    zeros: Wire | None,
    groups: Wire | None,
    bias: Wire | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Wire:
    """`accuracy_level` is the least precision that the activations may have."""
    if groups or weight_prepacked or bits not in (2, 4, 8):
        raise unsupported("only plain blocks of 2, 4 or 8 bits are read, without g_idx or prepacking")
    if block_size < 1 or block_size * bits % 8 or packed.dtype != U8 or not a.rank:
        raise malformed("it needs blocks of whole bytes, weights packed in uint8, and an input with an axis")
    depth = scope.require_equal(a.shape[-1], K, f"its input has shape {list(a.shape)}, but K is {K}")
    x, blocks = a.astype(F32).reshape((*a.shape[:-1], depth)), dims.ceil_divide(K, block_size)
    if packed.size == 0:  # a projection that is left out
        y = full((*a.shape[:-1], N), 0, F32)
    else:
        packed, scales = packed.reshape((N, blocks, block_size * bits // 8)), scales.astype(F32).reshape((N, blocks))
        if not zeros:
            zeros = constant([[1 << bits - 1]], U8)
        elif zeros.dtype == U8:
            zeros = unpacked(zeros.reshape((N, -1)), bits).narrow(1, 0, blocks)
        else:
            zeros = zeros.astype(F32).reshape(scales.shape)
        y = _product(x, packed, scales, zeros, bits, rounds_input=accuracy_level == _INT8_ACCURACY)
    return (y + bias.astype(F32) if bias else y).astype(a.dtype)


def _product(x: Wire, packed: Wire, scales: Wire, zeros: Wire, bits: int, *, rounds_input: bool) -> Wire:
    if bits == 8 or packed.value is None or scales.value is None or zeros.value is None:
        weights = weights_of(packed, scales, zeros, bits)
        x = pad(x, -1, 0, dims.product(weights.shape[1:]) - x.shape[-1])
        return sum_over_blocks(x.reshape((*x.shape[:-1], *weights.shape[1:])), weights)
    if bits == 2:
        return product_of_steps(x, unpack(packed.value, 2), scales.value, zeros.value, rounds_input=rounds_input)
    size = 2 * packed.value.shape[-1]
    return block_product(x, packed.value, size, scales.value, zeros.value, rounds_input=rounds_input)


@importer("com.microsoft.MatMulBnb4")
def product_with_codebook(
    a: Wire,
    packed: Wire,
    peaks: Wire,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Wire:
    """The FP4 and NF4 of bitsandbytes, whose blocks run on from row to row. Constant weights become floats."""
    codes = unpacked(packed.reshape([packed.size])).reshape((-1, 2))[:, ::-1].reshape([-1])  # the high bits first
    codes = pad(codes, 0, 0, peaks.size * block_size - codes.size).reshape((peaks.size, block_size))
    weights = constant(_CODEBOOKS[quant_type], F32).take(codes, 0) * peaks.astype(F32).reshape((-1, 1))
    weights = weights.reshape([-1]).narrow(0, 0, N * K).reshape((N, K))
    return matmul(a.astype(F32), weights.transpose((1, 0)) if transB else weights).astype(a.dtype)


@importer("com.microsoft.GatherBlockQuantized")
def gather_in_blocks(
    data: Wire,
    indices: Wire,
    scales: Wire,
    zeros: Wire | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Wire:
    """Only what is looked up is unpacked. An index that is out of range gives zeros."""
    axis, blocked, last = data.axis(gather_axis), data.axis(quantize_axis), data.rank - 1
    is_packed = data.dtype == U8
    if is_packed and (bits not in (2, 4, 8) or axis != 0 or blocked != last or not last):
        raise malformed("a uint8 table has 2, 4 or 8 bits, rows along its first axis, and blocks along its last")
    if block_size < 0 or scales.rank != data.rank or (zeros and (zeros.rank, zeros.dtype) != (data.rank, data.dtype)):
        raise malformed("its scales and zero points need the rank of the table, and the zero points its type")
    data, scales, zeros = data.moveaxis(axis, 0), scales.moveaxis(axis, 0), zeros and zeros.moveaxis(axis, 0)
    blocked = 0 if blocked == axis else blocked + (blocked < axis)
    shape = with_dim(data.shape, last, data.shape[last] * (8 // bits if is_packed else 1))
    size = block_size or shape[blocked]
    blocks = dims.ceil_divide(shape[blocked], size)
    scope.require_equal(scales.shape[blocked], blocks, f"each block of {size} needs one scale")
    indices = indices.astype(I64)
    is_inside = (indices >= -shape[0]) & (indices < shape[0])
    rows = where(is_inside, where(indices < 0, indices + shape[0], indices), 0)

    def parameter(table: Wire) -> Wire:
        """For each element that is looked up."""
        at = rows * 0 if table.shape[0] == 1 else rows if blocked else pointwise(mini.DIV, rows, size)
        found, along = _rows(table, at, scales.shape[last], bits), blocked + rows.rank - 1
        return repeat(found, along, size).narrow(along, 0, shape[blocked]) if blocked else found

    steps = _rows(data, rows, shape[last], bits)
    steps = steps - parameter(zeros) if zeros else steps - (1 << bits - 1) if is_packed else steps
    y = where(is_inside.reshape((*rows.shape, *[1] * last)), steps * parameter(scales), 0).astype(scales.dtype)
    before = range(rows.rank, rows.rank + axis)
    return y.transpose([*before, *range(rows.rank), *range(before.stop, y.rank)])


def _rows(table: Wire, rows: Wire, length: Dim, bits: int) -> Wire:
    """As floats, with this `length` along the last axis. Bytes hold numbers of so many `bits`."""
    if table.dtype == U8:
        return unpacked(table.take(rows, 0), bits).narrow(-1, 0, length).astype(F32)
    if table.value is None or table.dtype.name not in ("int4", "uint4") or table.rank == 1:
        return table.take(rows, 0).astype(F32)
    middle = MIDDLE if table.dtype.name == "int4" else 0  # they were read as a byte each
    return _rows(constant(pack(table.value.astype(I8) + middle)), rows, length, 4) - middle
