"""Pointwise operators, reductions and conversions."""

from __future__ import annotations

from rillet.formats.common.refusals import malformed
from rillet.formats.common.tf_dialect.operators import ordering
from rillet.formats.common.tf_dialect.operators.normalization import fake_quantize_fixed, local_response
from rillet.formats.tflite.quantized import Stored
from rillet.formats.tflite.registry import Takes, alike, importer, namesakes, typed
from rillet.graph import F64, I32, DType
from rillet.ops import Wire, from_sizes, maximum, measure, pad, softmax, sqrt, where
from rillet.ops.layers import activations
from rillet.ops.layers.pointwise import clip

_LEAST_NORM = 1e-6

namesakes("ABS NEG SIGN CEIL FLOOR ROUND SQRT RSQRT SQUARE EXP LOG SIN COS TANH RELU RELU6 ELU LOG_SOFTMAX")
namesakes("ADD ADD_N SUB MUL DIV POW ATAN2 FLOOR_DIV FLOOR_MOD SQUARED_DIFFERENCE BITWISE_XOR RIGHT_SHIFT")
namesakes("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR LOGICAL_NOT")
namesakes("REAL IMAG COMPLEX_ABS")
namesakes("MAXIMUM MINIMUM", Takes.EITHER)
namesakes("LEAKY_RELU", alpha=0.0)
namesakes("MEAN SUM", keep_dims=False)
namesakes("CUMSUM", exclusive=False, reverse=False)
namesakes("BUCKETIZE", boundaries=())
alike("LOGISTIC", "Sigmoid")
alike("RFFT2D", "RFFT2D")
alike("REDUCE_PROD", "Prod", keep_dims=False)
alike("REDUCE_ANY", "Any", keep_dims=False)
alike("REDUCE_ALL", "All", keep_dims=False)
alike("REDUCE_MAX", "Max", Takes.EITHER, keep_dims=False)
alike("REDUCE_MIN", "Min", Takes.EITHER, keep_dims=False)
alike("TOPK_V2", "TopKV2", Takes.EITHER)
typed("CAST", "Cast", "DstT")
typed("BITCAST", "Bitcast", "type")
typed("ARG_MAX", "ArgMax", "output_type")
typed("ARG_MIN", "ArgMin", "output_type")
typed("RANDOM_UNIFORM", "RandomUniform", "dtype", Takes.REALS, seed=0, seed2=0)
typed("RANDOM_STANDARD_NORMAL", "RandomStandardNormal", "dtype", Takes.REALS, seed=0, seed2=0)
importer("HARD_SWISH")(activations.hard_swish)
importer("RELU_N1_TO_1")(lambda x: clip(x, -1, 1))
importer("RELU_0_TO_1")(lambda x: clip(x, 0, 1))
importer("PRELU")(lambda x, slope: where(x < 0, x * slope, x))
importer("L2_NORMALIZATION")(lambda x: x / maximum(sqrt((x * x).sum(-1, keepdims=True)), _LEAST_NORM))


@importer("QUANTIZE", takes=Takes.STORED)
def quantized(x: Stored, *, dtype: DType) -> Wire:
    """Any operator's outputs are quantized for it, which leaves only the choice of a float that holds their steps."""
    return x.real_in(F64) if dtype.itemsize > 2 else x.real


@importer("DEQUANTIZE")
def dequantized(x: Wire, *, dtype: DType) -> Wire:
    """It also widens float16 weights."""
    return x.astype(dtype)


@importer("DENSIFY", takes=Takes.STEPS)
def densified(x: Wire) -> Wire:
    """Sparse tensors are filled in as they are read."""
    return x


@importer("FAKE_QUANT")
def fake_quantize(x: Wire, *, min: float = 0.0, max: float = 0.0, num_bits: int = 0) -> Wire:
    if not 2 <= num_bits <= 16:
        raise malformed(f"it rounds to {num_bits} bits")
    return fake_quantize_fixed(x, min=min, max=max, num_bits=num_bits)


@importer("GELU")
def gelu(x: Wire, *, approximate: bool = False) -> Wire:
    return activations.gelu(x, approximate=bool(approximate))


@importer("SOFTMAX")
def normalised(x: Wire, *, beta: float = 0.0) -> Wire:
    return softmax(x if beta == 1 else x * beta, -1)


@importer("LOCAL_RESPONSE_NORMALIZATION")
def response(x: Wire, *, radius: int = 0, bias: float = 0.0, alpha: float = 0.0, beta: float = 0.0) -> Wire:
    return local_response(x, depth_radius=radius, bias=bias, alpha=alpha, beta=beta)


def _padded(x: Wire, most: Wire) -> Wire:
    room = measure(most, signed=False)
    return pad(x, 0, 0, room).narrow(0, 0, room)


@importer("NON_MAX_SUPPRESSION_V4")
def suppress_and_count(boxes: Wire, scores: Wire, most: Wire, overlap: Wire, least: Wire) -> list[Wire]:
    chosen = ordering.suppress_overlaps(boxes, scores, most, overlap, least)
    return [_padded(chosen, most), from_sizes(chosen.shape[0], I32)]


@importer("NON_MAX_SUPPRESSION_V5")
def suppress_and_score(boxes: Wire, scores: Wire, most: Wire, overlap: Wire, least: Wire, softness: Wire) -> list[Wire]:
    chosen, best, count = ordering.suppress_and_score(boxes, scores, most, overlap, least, softness)
    return [_padded(chosen, most), _padded(best, most), count]
