"""Layers with weights, pools and resizing. Channels come last, and a filter's outputs first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.operands import fixed
from rillet.formats.common.refusals import require_rank
from rillet.formats.common.tf_dialect.operators import convolution, images, indexing
from rillet.formats.common.tf_dialect.operators.convolution import Geometry
from rillet.formats.tflite.contents import Blocks, Operation, Quantization
from rillet.formats.tflite.quantized import Stored, biased, in_blocks, layer_operands
from rillet.formats.tflite.registry import Takes, alike, importer
from rillet.graph import F32, DType, is_float, scope
from rillet.ops import Wire, constant, contract, matmul, sqrt, where
from rillet.ops.blocks import MIDDLE
from rillet.ops.layers.blocks import product_of_steps
from rillet.ops.layers.quantization import dequantize

_WHOLE_IMAGE = (1, 2, 3)


@dataclass(frozen=True, kw_only=True)
class Window(AttributeGroup):
    """The options of convolutions and pools. Each operator's schema has only some of them."""

    padding: str = "SAME"
    stride_d: int = 0
    stride_h: int = 0
    stride_w: int = 0
    dilation_d_factor: int = 1
    dilation_h_factor: int = 1
    dilation_w_factor: int = 1

    def geometry(self, rank: int = 2) -> Geometry:
        strides = self.stride_d, self.stride_h, self.stride_w
        dilations = self.dilation_d_factor, self.dilation_h_factor, self.dilation_w_factor
        return Geometry(padding=self.padding, strides=(1, *strides[-rank:], 1), dilations=(1, *dilations[-rank:], 1))


def _is_per_channel(weights: Stored) -> bool:
    return weights.quantization is not None and weights.quantization.scale.size > 1


def _convolution(is_depthwise: bool, x: Stored, weights: Stored, bias: Stored | None, *, window: Window) -> Wire:
    """Depthwise filters are `[1, *taps, outputs]`: a group for each channel."""
    require_rank(x.wire, 4, "the images")
    fixed(x.wire.shape[3:], "its number of channels")
    pixels, filters = layer_operands(x, weights, _WHOLE_IMAGE, asymmetric=is_depthwise or _is_per_channel(weights))
    filters = filters.transpose([1, 2, 0, 3] if is_depthwise else [1, 2, 3, 0])
    return biased(convolution.convolution(pixels, filters, geometry=window.geometry()), bias, x, weights)


importer("CONV_2D", takes=Takes.STORED)(partial(_convolution, False))
importer("DEPTHWISE_CONV_2D", takes=Takes.STORED)(partial(_convolution, True))


@importer("TRANSPOSE_CONV", takes=Takes.STORED)
def transposed_convolution(shape: Stored, weights: Stored, x: Stored, bias: Stored | None, *, window: Window) -> Wire:
    pixels, filters = layer_operands(x, weights, _WHOLE_IMAGE, asymmetric=True)
    geometry = window.geometry()
    y = convolution.transposed_convolution(shape.wire, filters.transpose([1, 2, 0, 3]), pixels, geometry=geometry)
    return biased(y, bias, x, weights)


def _volumetric(layer: Callable[..., Wire], count: int, *inputs: Wire | None, window: Window) -> Wire:
    """These keep TensorFlow's `count` inputs and its layout of filters. A bias may follow."""
    y = layer(*inputs[:count], geometry=window.geometry(3))
    return sum(filter(None, inputs[count:]), y)


importer("CONV_3D")(partial(_volumetric, convolution.convolution, 2))
importer("CONV_3D_TRANSPOSE")(partial(_volumetric, convolution.transposed_convolution, 3))


@importer("FULLY_CONNECTED", takes=Takes.STORED)
def fully_connected(
    x: Stored,
    weights: Stored,
    bias: Stored | None = None,
    *,
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Wire:
    """The input is read as rows as long as those of the weights, whatever its shape."""
    require_rank(weights.wire, 2, "the weights")
    width, depth = weights.wire.shape
    if not keep_num_dims and x.wire.shape[-1:] != (depth,):
        x = Stored(x.wire.reshape((-1, depth)), x.quantization)
    if weights.blocks:
        y = biased(_block_product(x.real, weights, weights.blocks), bias, x, weights)
        return y if keep_num_dims else y.reshape((-1, width))
    rows, matrix = layer_operands(x, weights, (-1,), asymmetric=asymmetric_quantize_inputs)
    scope.require_equal(rows.shape[-1], depth, f"cannot multiply {list(rows.shape)} by rows of {depth}")
    outer = range(rows.rank - 1)
    y = biased(contract(rows, [*outer, "depth"], matrix, ["width", "depth"], [*outer, "width"]), bias, x, weights)
    return y if keep_num_dims else y.reshape((-1, width))


def _block_product(x: Wire, weights: Stored, blocks: Blocks) -> Wire:
    """The input is rounded to bytes, as in other hybrid layers, but block by block."""
    steps = weights.wire.value
    scope.require_equal(x.shape[-1], weights.wire.shape[1], f"cannot multiply {list(x.shape)} by those weights")
    if steps is None or steps.min(initial=0) < -MIDDLE or steps.max(initial=0) >= MIDDLE or x.dtype != F32:
        return matmul(x, weights.real.astype(x.dtype).transpose((1, 0)))
    steps, zeros = steps.reshape((*blocks.scales.shape, blocks.size)) + MIDDLE, blocks.zeros.astype(int) + MIDDLE
    return product_of_steps(x, steps, blocks.scales, zeros, rounds_input=True)


@importer("BATCH_MATMUL", takes=Takes.STORED)
def batched_product(
    a: Stored,
    b: Stored,
    *,
    dtype: DType,
    operation: Operation,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Wire:
    if not (is_float(dtype) or operation.outputs[0].quantization):  # the integer sums themselves
        left, right = (x.wire.astype(dtype) - (x.quantization.zero if x.quantization else 0) for x in (a, b))
    else:
        left, right = layer_operands(a, b, (-2 if adj_x else -1,), asymmetric=asymmetric_quantize_inputs)
    return matmul(left.moveaxis(-1, -2) if adj_x else left, right.moveaxis(-1, -2) if adj_y else right)


@importer("GATHER", "EMBEDDING_LOOKUP", takes=Takes.STORED)
def gather(first: Stored, second: Stored, *, operation: Operation, axis: int = 0, batch_dims: int = 0) -> Wire:
    """Only the rows that are looked up are dequantized."""
    table, indices = (first, second.wire) if operation.operator == "GATHER" else (second, first.wire)

    def chosen(x: Wire) -> Wire:
        return indexing.gather(x, indices, constant(axis), batch_dims=batch_dims)

    if blocks := table.blocks:
        if table.wire.axis(axis) or batch_dims:
            return chosen(table.real)
        return in_blocks(chosen(table.wire), chosen(constant(blocks.scales)), chosen(constant(blocks.zeros)))
    output, steps = operation.outputs[0], table.quantization
    if steps is None or (
        not is_float(output.dtype) and (not output.quantization or steps.matches(output.quantization))
    ):
        return chosen(table.wire).astype(output.dtype)
    if steps.scale.size == 1:
        return Stored(chosen(table.wire), steps).real
    if _varies_only_along(steps, table.wire.axis(axis)) and not batch_dims:
        return dequantize(chosen(table.wire), chosen(constant(steps.scale)), steps.zero)
    return chosen(table.real)


def _varies_only_along(quantization: Quantization, axis: int) -> bool:
    return quantization.scale.shape[axis] > 1 and quantization.zero.size == 1


def _pool(
    layer: Callable[..., Wire], x: Wire, *, window: Window, filter_height: int = 0, filter_width: int = 0
) -> Wire:
    return layer(x, ksize=(1, filter_height, filter_width, 1), geometry=window.geometry())


def _mean_pool(x: Wire, *, ksize: Sequence[int], geometry: Geometry) -> Wire:
    """A mean of steps often lies halfway between two, and TFLite then rounds away from zero."""
    if is_float(x.dtype):
        return convolution.mean_pool(x, ksize=ksize, geometry=geometry)
    mean = convolution.mean_pool(x.astype(F32), ksize=ksize, geometry=geometry)
    half = 0.5 + 0.25 / (ksize[1] * ksize[2])  # more than the division's error, less than any other mean's distance
    return where(mean < 0, mean - half, mean + half).astype(x.dtype)


def _l2_pool(x: Wire, *, ksize: Sequence[int], geometry: Geometry) -> Wire:
    return sqrt(convolution.mean_pool(x * x, ksize=ksize, geometry=geometry))


importer("MAX_POOL_2D", takes=Takes.EITHER)(partial(_pool, convolution.max_pool))
importer("AVERAGE_POOL_2D", takes=Takes.EITHER)(partial(_pool, _mean_pool))
importer("L2_POOL_2D")(partial(_pool, _l2_pool))
alike("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", Takes.EITHER, align_corners=False, half_pixel_centers=False)


@importer("RESIZE_BILINEAR", takes=Takes.EITHER)
def resize_bilinear(x: Wire, shape: Wire, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Wire:
    y = images.resize_bilinear(x, shape, align_corners=align_corners, half_pixel_centers=half_pixel_centers)
    return (y if is_float(x.dtype) else where(y < 0, y - 0.5, y + 0.5)).astype(x.dtype)
