"""Operators that make tensors: constants, ranges, mel filters and noise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rillet.formats.common.operands import integer, known, scalar, sizes
from rillet.formats.common.operators.shapes import progression
from rillet.formats.common.refusals import malformed, require_rank
from rillet.formats.onnx.registry import importer
from rillet.formats.onnx.tensors import element_type, stored
from rillet.graph import F32, F64, I64, Array, DType, Shape, is_float, limits, scope
from rillet.ops import Wire, arange, constant, exp, working_dtype
from rillet.ops.bodies import cumulative_sum
from rillet.ops.layers.noise import normal, uniform
from rillet.ops.layers.pointwise import widened


@importer("Constant")
def literal(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Wire:
    forms = [(value, None), (sparse_value, None), (value_string, None), (value_strings, None)]
    numbers = [(value_float, F32), (value_floats, F32), (value_int, I64), (value_ints, I64)]
    given = [np.asarray(content, dtype) for content, dtype in (*forms, *numbers) if content is not None]
    if len(given) != 1:
        raise malformed(f"it has {len(given)} values, not one")
    return stored(given[0])


@importer("ConstantOfShape")
def filled(shape: Wire, *, value: Array | None = None) -> Wire:
    return scalar(stored(np.zeros((), F32) if value is None else value)).broadcast_to(sizes(shape, "its shape"))


@importer("EyeLike")
def eye(like: Wire, *, dtype: int = 0, k: int = 0) -> Wire:
    require_rank(like, 2, "the input")
    return (arange(like.shape[0])[:, None] + k).equal(arange(like.shape[1])).astype(_chosen(dtype, like))


@importer("Range")
def evenly_spaced(start: Wire, limit: Wire, delta: Wire, *, stash_type: int = 1) -> Wire:
    return progression(start, limit, delta, in_doubles=element_type(stash_type) == F64)


@importer("MelWeightMatrix")
def mel_filters(bands: Wire, length: Wire, rate: Wire, low: Wire, high: Wire, *, output_datatype: int = 1) -> Wire:
    """Triangles whose corners are on whole bins."""
    count, size, hertz = (integer(operand, "its sizes") for operand in (bands, length, rate))
    limits.check_table(f'"{scope.current_origin()}"', max(count, 1) * max(size // 2 + 1, 1))
    first, last = (np.log1p(known(scalar(edge).astype(F64), "its edges") / 700) for edge in (low, high))
    corners = np.expm1(np.linspace(first, last, count + 2, endpoint=False)) * 700 * (size + 1) // hertz
    if not 0 <= corners.min() <= corners[-2] <= size // 2:
        raise scope.refuse("its edges lie outside the spectrum")
    bins, left, peak, right = np.arange(size // 2 + 1)[:, None], corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(
        bins < peak, (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    )
    return constant(np.where(bins == peak, 1, slopes.clip(0))).astype(element_type(output_datatype))


def _chosen(code: int, like: Wire) -> DType:
    return element_type(code) if code else like.dtype


def _real(dtype: DType) -> DType:
    if not is_float(dtype):
        raise malformed(f"random numbers must be floats, not {dtype}")
    return dtype


def _normal(shape: Shape, dtype: DType, mean: float, scale: float, seed: float | None) -> Wire:
    x = normal(shape, working_dtype(_real(dtype)), seed)
    return (x if (mean, scale) == (0, 1) else x * scale + mean).astype(dtype)


def _uniform(shape: Shape, dtype: DType, low: float, high: float, seed: float | None) -> Wire:
    x = uniform(shape, _real(dtype), seed)
    return x if (low, high) == (0, 1) else (widened(x) * (high - low) + low).astype(dtype)


@importer("RandomNormal")
def random_normal(
    *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Wire:
    return _normal(tuple(shape), element_type(dtype), mean, scale, seed)


@importer("RandomNormalLike")
def random_normal_like(
    like: Wire, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Wire:
    return _normal(like.shape, _chosen(dtype, like), mean, scale, seed)


@importer("RandomUniform")
def random_uniform(
    *, shape: Sequence[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Wire:
    return _uniform(tuple(shape), element_type(dtype), low, high, seed)


@importer("RandomUniformLike")
def random_uniform_like(
    like: Wire, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Wire:
    return _uniform(like.shape, _chosen(dtype, like), low, high, seed)


@importer("Bernoulli")
def bernoulli(chance: Wire, *, dtype: int = 0, seed: float | None = None) -> Wire:
    wide = widened(chance)
    return (uniform(wide.shape, _real(wide.dtype), seed) < wide).astype(_chosen(dtype, chance))


@importer("Multinomial")
def multinomial(logits: Wire, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Wire:
    require_rank(logits, 2, "the input")
    scope.require(logits.shape[1], at_least=1, reason="there must be some class to draw")
    wide = logits.astype(F64)
    bounds = cumulative_sum(exp(wide - wide.max(1, keepdims=True)), 1)
    draws = uniform((logits.shape[0], sample_size), F64, seed) * bounds[:, -1:]
    return (bounds[:, None, :-1] <= draws[..., None]).astype(element_type(dtype)).sum(2)
