"""The fused operators that onnxruntime's optimiser writes, taken apart again. Attention has its own file."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rillet.formats.common.refusals import choose, require_rank
from rillet.formats.onnx.operators.convolution import Convolution, convolution
from rillet.formats.onnx.operators.normalization import layer_normalization, root_mean_square_normalization
from rillet.formats.onnx.operators.products import general_product
from rillet.formats.onnx.registry import importer
from rillet.graph import F32, I32
from rillet.ops import Wire, arange, full, matmul, sigmoid, tanh
from rillet.ops.layers import activations as named
from rillet.ops.layers.pointwise import clip, softplus, widened

_ACTIVATIONS: dict[str, Callable[..., Wire]] = {
    "": lambda x: x,
    "Clip": lambda x, alpha, beta: clip(x, alpha, beta),
    "Elu": named.elu,
    "HardSigmoid": named.hard_sigmoid,
    "HardSwish": lambda x, **_: named.hard_swish(x),
    "LeakyRelu": named.leaky_relu,
    "ParametricSoftplus": lambda x, alpha, beta: softplus(x * beta) * alpha,
    "Relu": named.relu,
    "ScaledTanh": lambda x, alpha, beta: tanh(x * beta) * alpha,
    "Selu": named.selu,
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Softsign": named.softsign,
    "Tanh": tanh,
    "ThresholdedRelu": named.thresholded_relu,
}


def _activated(x: Wire, activation: str, **parameters: float | None) -> Wire:
    given = {name: value for name, value in parameters.items() if value is not None}
    return choose("activation", activation, _ACTIVATIONS)(widened(x), **given).astype(x.dtype)


@importer("com.microsoft.FusedConv")
def fused_convolution(
    x: Wire,
    weights: Wire,
    bias: Wire | None,
    addend: Wire | None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    shared: Convolution,
) -> Wire:
    y = convolution(x, weights, bias, shared=shared)
    parameters = dict(zip(("alpha", "beta")[: len(activation_params)], activation_params, strict=True))
    return _activated(y + addend if addend else y, activation, **parameters)


@importer("com.microsoft.FusedGemm")
def fused_general_product(
    a: Wire,
    b: Wire,
    c: Wire | None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Wire:
    y = general_product(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


@importer("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_product(
    a: Wire,
    b: Wire,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Wire:
    def arranged(x: Wire, transposed: int, rows_first: int) -> Wire:
        x = x.moveaxis(0, -2) if rows_first else x
        return widened(x.moveaxis(-1, -2) if transposed and x.rank > 1 else x)

    return (matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha).astype(a.dtype)


@importer("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def biased_gelu(x: Wire, bias: Wire | None) -> Wire:
    return named.gelu(x + bias if bias else x)


@importer("com.microsoft.FastGelu")
def fast_gelu(x: Wire, bias: Wire | None) -> Wire:
    return named.gelu(x + bias if bias else x, approximate=True)


@importer("com.microsoft.QuickGelu")
def quick_gelu(x: Wire, *, alpha: float = 1.702) -> Wire:
    return (widened(x) * sigmoid(widened(x) * alpha)).astype(x.dtype)


def _with_skip(x: Wire, skip: Wire, bias: Wire | None) -> Wire:
    total = widened(x) + widened(skip)
    return total + widened(bias) if bias else total


@importer("com.microsoft.SkipLayerNormalization")
def skip_normalization(
    x: Wire, skip: Wire, gamma: Wire, beta: Wire | None, bias: Wire | None, *, epsilon: float = 1e-12
) -> list[Wire]:
    total = _with_skip(x, skip, bias)
    y, *statistics = layer_normalization(total, widened(gamma), beta and widened(beta), epsilon=epsilon)
    return [y.astype(x.dtype), *statistics, total.astype(x.dtype)]


@importer("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_normalization(
    x: Wire, skip: Wire, gamma: Wire, bias: Wire | None, *, epsilon: float = 1e-12
) -> list[Wire]:
    total = _with_skip(x, skip, bias)
    y, inverse = root_mean_square_normalization(total, gamma, epsilon=epsilon)
    return [y, full(inverse.shape, 0, F32), inverse, total.astype(x.dtype)]


@importer("com.microsoft.EmbedLayerNormalization")
def embed_and_normalize(
    tokens: Wire,
    segments: Wire | None,
    word_table: Wire,
    position_table: Wire,
    segment_table: Wire | None,
    gamma: Wire,
    beta: Wire,
    mask: Wire | None,
    positions: Wire | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Wire]:
    require_rank(tokens, 2, "input_ids")
    total = widened(word_table.take(tokens, 0)) + widened(position_table.take(positions or arange(tokens.shape[1]), 0))
    if segments and segment_table:
        total = total + widened(segment_table.take(segments, 0))
    y = layer_normalization(total, widened(gamma), widened(beta), epsilon=epsilon)[0]
    lengths = mask.equal(1).astype(I32).sum(1) if mask else full(tokens.shape[:1], 0, I32)
    return [y.astype(gamma.dtype), lengths, total.astype(gamma.dtype)]
