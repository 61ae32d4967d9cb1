"""DequantizePacked: GGUF's blocks of quantized weights. Each format is a function from `[blocks, bytes]` to values."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from rillet.formats.common.refusals import choose, malformed, require_rank
from rillet.formats.onnx.registry import importer
from rillet.formats.onnx.tensors import element_type
from rillet.graph import F32, I32, dims, scope
from rillet.ops import Wire, concatenate, constant
from rillet.ops.layers.pointwise import reinterpreted

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALVED_E8M0 = tuple(2.0 ** (code - 128) for code in range(256))
_HALVED_E4M3 = tuple(
    (code % 8 + 8 * (code % 128 >= 8)) * 2.0 ** (max(code % 128 // 8, 1) - 11) * (code != 127) for code in range(256)
)


def _float(b: Wire, at: int, size: int = 2) -> Wire:
    word = np.dtype(f"u{size}")
    bits = (b[:, at : at + size].astype(word) << np.arange(size) * 8).sum(1, keepdims=True)
    return reinterpreted(bits, np.dtype(f"f{size}")).astype(F32)


def _fields(b: Wire, bits: int, run: int) -> Wire:
    """Each run of bytes gives all its lowest fields, then all the next."""
    blocks, count = b.shape
    runs = b.astype(I32).reshape((blocks, count // run, 1, run))
    return (runs >> np.arange(0, 8, bits)[:, None] & (1 << bits) - 1).reshape((blocks, count * 8 // bits))


def _looked_up(table: Sequence[float], codes: Wire) -> Wire:
    return constant(table, F32).take(codes, 0)


def _signed(b: Wire) -> Wire:
    return b.astype(np.int8).astype(F32)


def _scaled(codes: Wire, scales: Wire, minima: Wire | None = None) -> Wire:
    """The scales and minima are for equal parts of a block."""
    y = codes.astype(F32).reshape((*scales.shape, codes.shape[1] // scales.shape[1])) * scales[..., None]
    return y - minima[..., None] if minima else y


def _five_bits(b: Wire) -> Wire:
    return _fields(b[:, 4:], 4, 16) | _fields(b[:, :4], 1, 1) << 4


def _q2_k(b: Wire) -> Wire:
    scales, minima = (b[:, :16] & 15).astype(F32), (b[:, :16] >> 4).astype(F32)
    return _scaled(_fields(b[:, 16:80], 2, 32), _float(b, 80) * scales, _float(b, 82) * minima)


def _q3_k(b: Wire) -> Wire:
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32
    codes = (_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2) - 4
    return _scaled(codes, _float(b, 108) * scales.astype(F32))


def _with_six_bit_scales(b: Wire, codes: Wire) -> Wire:
    def six_bits(first: Wire, low: Wire) -> Wire:
        return concatenate([first & 63, low | first >> 6 << 4], 1).astype(F32)

    scales, minima = six_bits(b[:, 4:8], b[:, 12:16] & 15), six_bits(b[:, 8:12], b[:, 12:16] >> 4)
    return _scaled(codes, _float(b, 0) * scales, _float(b, 2) * minima)


def _q6_k(b: Wire) -> Wire:
    codes = (_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4) - 32
    return _scaled(codes, _float(b, 208) * _signed(b[:, 192:208]))


def _iq4_xs(b: Wire) -> Wire:
    scales = (_fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4) - 32
    return _scaled(_looked_up(_NONLINEAR, _fields(b[:, 8:], 4, 16)), _float(b, 0) * scales.astype(F32))


def _tq1_0(b: Wire) -> Wire:
    """A byte is a fraction whose digits in base 3 are the codes."""
    runs = (b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4)
    digits = [((run.astype(I32) * 3**place & 255) * 3 >> 8) - 1 for run, places in runs for place in range(places)]
    return _scaled(concatenate(digits, 1), _float(b, 52))


_FORMATS: dict[str, tuple[int, int, Callable[[Wire], Wire]]] = {
    "q4_0": (32, 18, lambda b: _scaled(_fields(b[:, 2:], 4, 16) - 8, _float(b, 0))),
    "q4_1": (32, 20, lambda b: _scaled(_fields(b[:, 4:], 4, 16), _float(b, 0), -_float(b, 2))),
    "q5_0": (32, 22, lambda b: _scaled(_five_bits(b[:, 2:]) - 16, _float(b, 0))),
    "q5_1": (32, 24, lambda b: _scaled(_five_bits(b[:, 4:]), _float(b, 0), -_float(b, 2))),
    "q8_0": (32, 34, lambda b: _signed(b[:, 2:]) * _float(b, 0)),
    "q8_1": (32, 36, lambda b: _signed(b[:, 4:]) * _float(b, 0)),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
    "q5_k": (256, 176, lambda b: _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _signed(b[:, 4:260]) * _float(b, 0, 4)),
    "iq4_nl": (32, 18, lambda b: _looked_up(_NONLINEAR, _fields(b[:, 2:], 4, 16)) * _float(b, 0)),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _scaled(_fields(b[:, :64], 2, 32) - 1, _float(b, 64))),
    "mxfp4": (
        32,
        17,
        lambda b: _looked_up(_DOUBLED_E2M1, _fields(b[:, 1:], 4, 16)) * _looked_up(_HALVED_E8M0, b[:, :1]),
    ),
    "nvfp4": (
        64,
        36,
        lambda b: _scaled(_looked_up(_DOUBLED_E2M1, _fields(b[:, 4:], 4, 8)), _looked_up(_HALVED_E4M3, b[:, :4])),
    ),
    "q1_0": (128, 18, lambda b: _scaled(_fields(b[:, 2:], 1, 1) * 2 - 1, _float(b, 0))),
    "q2_0": (64, 18, lambda b: _scaled(_fields(b[:, 2:], 2, 1) - 1, _float(b, 0))),
}
"""The values and the bytes in a block, and how to decode it."""


@importer("DequantizePacked")
def dequantize_packed(x: Wire, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Wire:
    values, size, decode = choose("format", format, {f"gguf:{name}": entry for name, entry in _FORMATS.items()})
    require_rank(x, 1, "the packed tensor")
    if x.dtype != np.uint8 or not shape or shape[-1] % values:
        raise malformed(f"it needs uint8, and a last axis of whole blocks of {values}")
    blocks = dims.product(shape) // values
    scope.require_equal(x.size, blocks * size, f"a tensor of shape {list(shape)} has other than {x.size} bytes")
    return decode(x.reshape((blocks, size))).reshape(shape).astype(element_type(output_dtype))
