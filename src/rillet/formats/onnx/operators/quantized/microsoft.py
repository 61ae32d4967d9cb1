"""The operators that onnxruntime's quantizer writes. Each is a float layer between quantized tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.refusals import malformed
from rillet.formats.onnx.operators.activations import along_axis, from_axis_on
from rillet.formats.onnx.operators.convolution import Convolution, Pooling, global_mean_pool, max_pool, mean_pool
from rillet.formats.onnx.operators.products import general_product
from rillet.formats.onnx.operators.quantized.standard import (
    quantize_to_own_range,
    quantized_convolution,
    real,
    requantized,
)
from rillet.formats.onnx.operators.shapes import concat
from rillet.formats.onnx.registry import importer
from rillet.graph import F32
from rillet.ops import Wire, constant, matmul, sigmoid, softmax, where
from rillet.ops.layers.activations import leaky_relu


def _like(x: Wire, y: Wire, scale: Wire, zero: Wire | None) -> Wire:
    """`y`, quantized to the dtype of `x`."""
    return requantized(y, scale, zero or constant(0, x.dtype))


def _binary(
    function: Callable[[Wire, Wire], Wire],
    a: Wire,
    a_scale: Wire,
    a_zero: Wire | None,
    b: Wire,
    b_scale: Wire,
    b_zero: Wire | None,
    y_scale: Wire,
    y_zero: Wire | None,
) -> Wire:
    return _like(a, function(real(a, a_scale, a_zero), real(b, b_scale, b_zero)), y_scale, y_zero)


importer("com.microsoft.QLinearAdd")(partial(_binary, operator.add))
importer("com.microsoft.QLinearMul")(partial(_binary, operator.mul))


@importer("com.microsoft.QLinearWhere")
def quantized_where(condition: Wire, *operands: Wire) -> Wire:
    return _binary(partial(where, condition), *operands)


@importer("com.microsoft.QLinearSigmoid")
def quantized_sigmoid(x: Wire, scale: Wire, zero: Wire | None, y_scale: Wire, y_zero: Wire | None) -> Wire:
    return _like(x, sigmoid(real(x, scale, zero)), y_scale, y_zero)


@importer("com.microsoft.QLinearLeakyRelu")
def quantized_leaky_relu(
    x: Wire, scale: Wire, zero: Wire | None, y_scale: Wire, y_zero: Wire | None, *, alpha: float = 0.01
) -> Wire:
    return _like(x, leaky_relu(real(x, scale, zero), alpha=alpha), y_scale, y_zero)


@dataclass(frozen=True)
class _Version(AttributeGroup):
    """An attribute, where an importer's own `opset` is the file's."""

    opset: int = 13


@importer("com.microsoft.QLinearSoftmax")
def quantized_softmax(
    x: Wire, scale: Wire, zero: Wire | None, y_scale: Wire, y_zero: Wire, *, shared: _Version, axis: int = -1
) -> Wire:
    over = along_axis if shared.opset >= 13 else from_axis_on
    return requantized(over(softmax, real(x, scale, zero), axis=axis), y_scale, y_zero)


@importer("com.microsoft.QLinearConcat")
def quantized_concat(y_scale: Wire, y_zero: Wire, *triples: Wire, axis: int) -> Wire:
    if not triples or len(triples) % 3:
        raise malformed("each of its tensors needs a scale and a zero point")
    return requantized(concat(*map(real, triples[::3], triples[1::3], triples[2::3]), axis=axis), y_scale, y_zero)


def _in_layout(layer: Callable[[Wire], Wire], x: Wire, channels_last: int) -> Wire:
    return layer(x.moveaxis(-1, 1)).moveaxis(1, -1) if channels_last else layer(x)


@importer("com.microsoft.NhwcMaxPool")
def channels_last_max_pool(x: Wire, *, shared: Pooling) -> Wire:
    return _in_layout(lambda x: max_pool(x, shared=shared, outputs=1)[0], x, channels_last=1)


@importer("com.microsoft.QLinearConv")
def convolution_in_either_layout(x: Wire, *operands: Wire | None, channels_last: int = 0, shared: Convolution) -> Wire:
    arguments: list[Any] = [*operands, None][:8]
    return _in_layout(lambda x: quantized_convolution(x, *arguments, shared=shared), x, channels_last)


@importer("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_pool(
    x: Wire, scale: Wire, zero: Wire, y_scale: Wire, y_zero: Wire, *, channels_last: int = 0
) -> Wire:
    return requantized(_in_layout(global_mean_pool, real(x, scale, zero), channels_last), y_scale, y_zero)


@importer("com.microsoft.QLinearAveragePool")
def quantized_pool(
    x: Wire,
    scale: Wire,
    zero: Wire | None,
    y_scale: Wire,
    y_zero: Wire | None,
    *,
    shared: Pooling,
    channels_last: int = 0,
    count_include_pad: int = 0,
) -> Wire:
    pool = partial(mean_pool, shared=shared, count_include_pad=count_include_pad)
    return _like(x, _in_layout(pool, real(x, scale, zero), channels_last), y_scale, y_zero)


@importer("com.microsoft.QGemm")
def quantized_general_product(
    a: Wire,
    a_scale: Wire,
    a_zero: Wire,
    b: Wire,
    b_scale: Wire,
    b_zero: Wire | None,
    c: Wire | None,
    y_scale: Wire | None,
    y_zero: Wire | None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Wire:
    operands = real(a, a_scale, a_zero), real(b, b_scale, b_zero, -2 if transB else -1)
    bias = c and c.astype(F32) * (a_scale * b_scale)
    y = general_product(*operands, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _like(a, y, y_scale, y_zero) if y_scale else y


@importer("com.microsoft.MatMulIntegerToFloat")
def integer_product_as_floats(
    a: Wire, b: Wire, a_scale: Wire, b_scale: Wire, a_zero: Wire | None, b_zero: Wire | None, bias: Wire | None
) -> Wire:
    y = matmul(real(a, a_scale, a_zero), real(b, b_scale, b_zero)).astype(a_scale.dtype)
    return y + bias if bias else y


@importer("com.microsoft.DynamicQuantizeMatMul")
def dynamic_product(a: Wire, b: Wire, b_scale: Wire, b_zero: Wire | None, bias: Wire | None) -> Wire:
    steps, scale, zero = quantize_to_own_range(a)
    return integer_product_as_floats(steps, b, scale, b_scale, zero, b_zero, bias)
