"""Changes of element type."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillet.formats.common.refusals import choose, malformed
from rillet.formats.common.size_tracing import Unknown, trace_sizes
from rillet.formats.common.widening import file_cast
from rillet.formats.onnx.messages import TensorProto
from rillet.formats.onnx.registry import importer
from rillet.formats.onnx.tensors import element_type
from rillet.graph import BOOL, F32, F64, I32, I64, DType, is_float
from rillet.ops import Wire, from_sizes, where
from rillet.ops.layers.pointwise import clip, reinterpreted, widened


def _float_limits(dtype: DType) -> Any:
    return np.finfo(dtype) if np.issubdtype(dtype, np.floating) else _narrow_types().finfo(dtype)


def integer_limits(dtype: DType) -> Any:
    return np.iinfo(dtype) if np.issubdtype(dtype, np.integer) else _narrow_types().iinfo(dtype)


def _narrow_types() -> Any:
    import ml_dtypes  # for start-up time

    return ml_dtypes


@importer("Cast")
def cast(x: Wire, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Wire:
    code = TensorProto.DataType.Value(to.upper()) if isinstance(to, str) else to
    return converted(x, element_type(code), saturate, round_mode)


@importer("CastLike")
def cast_like(x: Wire, like: Wire, *, saturate: int = 1, round_mode: str = "up") -> Wire:
    return converted(x, like.dtype, saturate, round_mode)


def converted(x: Wire, dtype: DType, saturate: int, round_mode: str = "up") -> Wire:
    if dtype == x.dtype:
        return x
    if dtype.name == "float8_e8m0fnu":
        return _power_of_two(x.astype(F64), dtype, saturate, round_mode)
    if saturate and dtype.name.startswith("float8"):
        largest = float(_float_limits(dtype).max)
        return clip(x.astype(F64 if x.dtype == F64 else F32), -largest, largest).astype(dtype)
    if is_float(x.dtype) and _is_sub_byte(dtype):  # out of range is undefined, and 0 in the standard's tests
        whole, limits = widened(x).astype(I32), integer_limits(dtype)
        return where((whole >= limits.min) & (whole <= limits.max), whole, 0).astype(dtype)
    if _is_sub_byte(x.dtype) or _is_sub_byte(dtype):
        return x.astype(I32).astype(dtype)  # the narrow types do not all convert to each other
    y = file_cast(x, dtype)
    if is_float(x.dtype) and dtype in (I32, I64) and y.value is None:
        traced = trace_sizes(y)
        found = [dim for dim in traced if not isinstance(dim, Unknown)]
        if found and len(found) == len(traced):
            return from_sizes(found, dtype).reshape(y.shape)
    return y


def _is_sub_byte(dtype: DType) -> bool:
    return not is_float(dtype) and _width(dtype) < 8


def _power_of_two(x: Wire, dtype: DType, saturate: int, round_mode: str) -> Wire:
    """By way of the bits of a float64, since the least such power is subnormal in float32."""
    limits, fraction = _float_limits(dtype), 1 << 52
    inside = clip(x, 2.0**limits.minexp, float(limits.max))
    carry = choose("round_mode", round_mode, {"up": fraction - 1, "down": 0, "nearest": fraction // 2})
    code = (reinterpreted(inside, I64) + carry >> 52) - (1023 + limits.minexp)
    return reinterpreted(where((inside if saturate else x).equal(inside), code, 0xFF).astype(np.uint8), dtype)


def _width(dtype: DType) -> int:
    return 8 if dtype == BOOL else int((_float_limits if is_float(dtype) else integer_limits)(dtype).bits)


@importer("BitCast")
def reinterpret(x: Wire, *, to: int) -> Wire:
    if _width(dtype := element_type(to)) != _width(x.dtype):
        raise malformed(f"{x.dtype} and {dtype} differ in width")
    return reinterpreted(x, dtype)
