"""Quantized tensors as QuantizeLinear and DequantizeLinear, around layers that stay in float."""

from __future__ import annotations

import numpy as np

from rillet.formats.onnx.writer.sources import element_code
from rillet.formats.onnx.writer.table import Standard, standard, writer
from rillet.graph import F32, DType, Fact, Node
from rillet.ops import Einsum, MixedEinsum, Wire, constant, emit, known
from rillet.ops.blocks import MIDDLE, BlockProduct, pack
from rillet.ops.layers.blocks import spelled_out
from rillet.ops.layers.quantization import dequantize, restored, rounded
from rillet.ops.quantization import BYTES, U8, Conversion, Dequantize, Quantize


def _linear(operator: str, node: Node[Conversion]) -> Wire | None:
    """ONNX has one scale for a tensor, or one for each position of one axis."""
    x, *parameters = node.inputs
    varying = [axis for axis in range(x.rank) if any(wire.shape[axis] != 1 for wire in parameters)]
    if len(varying) > 1 or x.shape != node.output.shape:
        return None
    shape = [x.shape[axis] for axis in varying]
    scale, zero = (wire.reshape([wire.size] if varying else []).broadcast_to(shape) for wire in parameters)
    return standard(operator, node.output.fact, x, scale, zero, axis=varying[0] if varying else None)


@writer(Quantize)
def quantize_linear(node: Node[Quantize]) -> Wire:
    x, scale, zero = node.inputs
    if written := _linear("QuantizeLinear", node):
        return written
    steps = rounded(x / scale, zero.astype(F32))
    return standard("QuantizeLinear", node.output.fact, steps, constant(1, F32), constant(0, zero.dtype))


@writer(Dequantize)
def dequantize_linear(node: Node[Dequantize]) -> Wire:
    steps, scale, zero = node.inputs
    if scale.dtype != F32:
        return _whole(dequantize(steps, scale.astype(F32), zero), scale.dtype)
    if written := _linear("DequantizeLinear", node):
        return written
    return restored(dequantize(steps, 1), scale, zero) if steps.size != 1 else restored(steps, scale, zero)


@writer(MixedEinsum)
def mixed_einsum(node: Node[MixedEinsum]) -> Wire:
    """A pulsed model has these. DequantizeLinear, unlike a cast, keeps the weights in bytes when they are loaded."""
    op = node.op
    operands = (_whole(dequantize(x, 1), op.dtype) if x.dtype in BYTES else x.astype(op.dtype) for x in node.inputs)
    return emit(Einsum(*op.operands, op.result), *operands)


@writer(BlockProduct)
def product_in_blocks(node: Node[BlockProduct]) -> Wire:
    """onnxruntime's own operator, since the standard's have no 4-bit tensors at this opset."""
    x, packed, scales, zeros = node.inputs
    filters, blocks, half = known(packed.shape)
    if zeros.value is None or 0 in x.shape:
        return spelled_out(node)
    points = np.broadcast_to(zeros.value, (filters, blocks))
    given = [] if (points == MIDDLE).all() else [constant(pack(points) if zeros.dtype == U8 else points)]
    attributes = {"K": blocks * 2 * half, "N": filters, "bits": 4, "block_size": 2 * half}
    attributes["accuracy_level"] = 4 if node.op.rounds_input else 1
    op = Standard("MatMulNBits", (node.output.fact,), attributes, domain="com.microsoft")
    return op.on(x, packed, scales.broadcast_to((filters, blocks)), *given)[0]


def _whole(x: Wire, dtype: DType) -> Wire:
    """A bare Cast, since these numbers need no saturating."""
    return x if x.dtype == dtype else standard("Cast", Fact(dtype, x.shape), x, to=element_code(dtype))
