"""Quantization, and the products of quantized tensors. All are put in QDQ form, which runs on integers."""

from __future__ import annotations

from rillet.formats.common.operands import scalar
from rillet.formats.common.refusals import malformed
from rillet.formats.onnx.messages import TensorProto
from rillet.formats.onnx.operators.conversion import converted, integer_limits
from rillet.formats.onnx.operators.convolution import Convolution, convolution
from rillet.formats.onnx.registry import importer
from rillet.formats.onnx.tensors import element_type
from rillet.graph import F32, F64, DType, dims, is_float, scope
from rillet.ops import Wire, matmul, maximum, minimum, pad, rint, where, working_dtype
from rillet.ops.layers import quantization
from rillet.ops.layers.pointwise import clip, widened
from rillet.ops.layers.resampling import repeat
from rillet.ops.quantization import BYTES, I8

_UNDER_A_BYTE = "int4", "uint4", "int2", "uint2"


def _spread(parameter: Wire, x: Wire, axis: int, block_size: int) -> Wire:
    """A scale or zero point for the whole tensor, each position of an axis, or each block, made to broadcast."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = x.axis(axis)
    if block_size > 0 and parameter.rank == x.rank:
        blocks = dims.ceil_divide(x.shape[axis], block_size)
        scope.require_equal(parameter.shape[axis], blocks, f"each block of {block_size} needs one scale")
        return repeat(parameter, axis, block_size).narrow(axis, 0, x.shape[axis])
    if parameter.rank != 1:
        raise malformed(f"a scale of shape {list(parameter.shape)} needs a block_size and the rank of the input")
    scope.require_equal(parameter.shape[0], x.shape[axis], f"each position of axis {axis} needs one scale")
    return parameter.unsqueeze(range(1, x.rank - axis))


def _stored(steps: Wire, zero_point: Wire | None, dtype: DType, saturate: int = 1) -> Wire:
    """A real number of steps from the zero point, as the nearest value of `dtype`."""
    steps = steps if is_float(dtype) else rint(steps)
    if zero_point:
        steps = steps + zero_point.astype(steps.dtype)
    if not is_float(dtype):
        limits = integer_limits(dtype)
        steps = clip(steps, limits.min, limits.max)
    return converted(steps, dtype, saturate)


@importer("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Wire,
    scale: Wire,
    zero_point: Wire | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Wire:
    dtype = zero_point.dtype if zero_point else element_type(output_dtype or TensorProto.UINT8)
    if output_dtype and dtype != element_type(output_dtype):
        raise malformed(f"its zero point is {dtype}, unlike its output_dtype")
    exact = element_type(precision) if precision else scale.dtype if scale.dtype.itemsize > 1 else F32
    exact = F64 if dtype.itemsize > 2 and not precision else exact  # float32 counts only up to 2^24
    x, scale = x.astype(exact), _spread(scale.astype(exact), x, axis, block_size)
    zero_point = zero_point and _spread(zero_point, x, axis, block_size)
    if exact == F32 and dtype in BYTES:
        return quantization.quantize(x, scale, zero_point or 0, dtype)
    return _stored(widened(x / scale) if is_float(exact) else (x / scale).astype(F64), zero_point, dtype, saturate)


@importer("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Wire, scale: Wire, zero_point: Wire | None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Wire:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    is_blocked = block_size > 1 and scale.rank == x.rank == 2 and x.value is not None
    if is_blocked and x.dtype.name in _UNDER_A_BYTE and working_dtype(dtype) == F32:
        return _in_blocks(x, scale, zero_point, x.axis(axis), block_size).astype(dtype)
    if dtype == F32 and (x.dtype in BYTES or x.dtype.name in _UNDER_A_BYTE):
        stored = x.dtype if x.dtype in BYTES else I8
        scale, zero_point = scale.astype(F32), zero_point and zero_point.astype(stored)
        zero = _spread(zero_point, x, axis, block_size) if zero_point else 0
        return quantization.dequantize(x.astype(stored), _spread(scale, x, axis, block_size), zero)
    steps = x.astype(working_dtype(dtype))
    if zero_point:
        steps = steps - _spread(zero_point.astype(steps.dtype), x, axis, block_size)
    return (steps * _spread(scale.astype(steps.dtype), x, axis, block_size)).astype(dtype)


def _in_blocks(x: Wire, scale: Wire, zero_point: Wire | None, axis: int, block_size: int) -> Wire:
    """A matrix of weights. The blocks get an axis of their own, so that no scale is repeated."""
    length = x.shape[axis]
    size = dims.minimum(block_size, length)
    blocks = dims.ceil_divide(length, block_size)
    scope.require_equal(scale.shape[axis], blocks, f"each block of {block_size} needs one scale")
    steps = pad(x.astype(I8), axis, 0, blocks * size - length)
    split = steps.reshape((*x.shape[:axis], blocks, size, *x.shape[axis + 1 :]))
    zero = zero_point.astype(I8).reshape(scale.shape).unsqueeze(axis + 1) if zero_point else 0
    weights = quantization.dequantize(split, scale.astype(F32).unsqueeze(axis + 1), zero)
    return weights.reshape(steps.shape).narrow(axis, 0, length)


@importer("DynamicQuantizeLinear")
def quantize_to_own_range(x: Wire) -> list[Wire]:
    low, high = minimum(x.min(), 0), maximum(x.max(), 0)
    scale = where(high.equal(low), 1, (high - low) / 255)
    zero_point = _stored(-low / scale, None, element_type(TensorProto.UINT8))
    return [quantization.quantize(x, scale, zero_point, zero_point.dtype), scale, zero_point]


def _along(parameter: Wire, axis: int) -> Wire:
    """A vector goes along `axis`, counted from the end. Anything else broadcasts as it is."""
    if parameter.size == 1:
        return scalar(parameter)
    return parameter.unsqueeze(range(1, -axis)) if parameter.rank == 1 else parameter


def _centred(x: Wire, zero_point: Wire | None, axis: int) -> Wire:
    if x.dtype not in BYTES or (zero_point and zero_point.dtype != x.dtype):
        raise malformed(f"it needs 8-bit integers and a zero point of their type, not {x.dtype}")
    return quantization.centred(x, _along(zero_point, axis) if zero_point else 0).reshape(x.shape)


def real(x: Wire, scale: Wire, zero_point: Wire | None, axis: int = -1) -> Wire:
    """An operand of a QLinear operator, in float32."""
    zero = _along(zero_point, axis) if zero_point else 0
    return quantization.dequantize(x, _along(scale, axis).astype(F32), zero).reshape(x.shape)


def requantized(y: Wire, scale: Wire, zero_point: Wire, axis: int = -1) -> Wire:
    scale, zero_point = _along(scale, axis).astype(F32), _along(zero_point, axis)
    if zero_point.dtype in BYTES:
        return quantization.quantize(y, scale, zero_point, zero_point.dtype)
    return _stored(y / scale, zero_point, zero_point.dtype)


@importer("MatMulInteger")
def integer_product(a: Wire, b: Wire, a_zero_point: Wire | None, b_zero_point: Wire | None) -> Wire:
    return matmul(_centred(a, a_zero_point, -2), _centred(b, b_zero_point, -1))


@importer("QLinearMatMul")
def quantized_product(
    a: Wire,
    a_scale: Wire,
    a_zero_point: Wire,
    b: Wire,
    b_scale: Wire,
    b_zero_point: Wire,
    y_scale: Wire,
    y_zero_point: Wire,
) -> Wire:
    y = matmul(real(a, a_scale, a_zero_point, -2), real(b, b_scale, b_zero_point))
    return requantized(y, y_scale, y_zero_point, -2 if b.rank > 1 else -1)


@importer("ConvInteger")
def integer_convolution(
    x: Wire, w: Wire, x_zero_point: Wire | None, w_zero_point: Wire | None, *, shared: Convolution
) -> Wire:
    x, w = _centred(x, x_zero_point and scalar(x_zero_point), -1), _centred(w, w_zero_point, -w.rank)
    return convolution(x, w, None, shared=shared)


@importer("QLinearConv")
def quantized_convolution(
    x: Wire,
    x_scale: Wire,
    x_zero_point: Wire,
    w: Wire,
    w_scale: Wire,
    w_zero_point: Wire,
    y_scale: Wire,
    y_zero_point: Wire,
    bias: Wire | None,
    *,
    shared: Convolution,
) -> Wire:
    x, w = real(x, scalar(x_scale), scalar(x_zero_point)), real(w, w_scale, w_zero_point, -w.rank)
    bias = bias and real(bias, scalar(x_scale) * w_scale, None)
    return requantized(convolution(x, w, bias, shared=shared), y_scale, y_zero_point, 1 - x.rank)
