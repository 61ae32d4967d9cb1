"""Preparing and choosing features."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from rillet.formats.common.refusals import choose, malformed
from rillet.formats.onnx.operators.ml.scores import as_rows
from rillet.formats.onnx.registry import importer
from rillet.graph import F32, F64, dims, is_float, scope
from rillet.ops import Wire, concatenate, constant, pad, sqrt, where
from rillet.ops.layers.pointwise import is_nan


def _by_feature(values: Sequence[float], x: Wire) -> Wire:
    """One value, or one for each position of the second axis. Either way they repeat in the order of memory."""
    if len(values) == 1:
        return constant(values[0], x.dtype)
    features = x.shape[min(x.rank - 1, 1)]
    scope.require_equal(features, len(values), f"it has values for {len(values)} features, not {features}")
    if x.rank <= 2:
        return constant(values, x.dtype)
    repeats = dims.product(x.shape[2:])
    return constant(values, x.dtype).broadcast_to((repeats, len(values))).reshape(x.shape[1:])


@importer("ai.onnx.ml.Scaler")
def scaler(x: Wire, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Wire:
    x = x.astype(F64 if x.dtype == F64 else F32)
    return ((x - _by_feature(offset, x)) * _by_feature(scale, x)).astype(F32)


@importer("ai.onnx.ml.Normalizer")
def normalizer(x: Wire, *, norm: str = "MAX") -> Wire:
    """MAX divides by the largest element that is a number, whatever its sign."""
    x, axis = x.astype(F32), min(x.rank - 1, 1)
    sizes: dict[str, Callable[[], Wire]] = {
        "MAX": lambda: where(is_nan(x), -math.inf, x).max(axis, keepdims=True),
        "L1": lambda: abs(x).sum(axis, keepdims=True),
        "L2": lambda: sqrt((x * x).sum(axis, keepdims=True)),
    }
    size = choose("norm", norm, sizes)()
    return x / where(size.equal(0), 1, size)


@importer("ai.onnx.ml.Binarizer")
def binarizer(x: Wire, *, threshold: float = 0.0) -> Wire:
    return (x > (threshold if is_float(x.dtype) else math.floor(threshold))).astype(x.dtype)


@importer("ai.onnx.ml.Imputer")
def imputer(
    x: Wire,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Wire:
    values, replaced = (
        (imputed_value_floats, replaced_value_float)
        if is_float(x.dtype)
        else (imputed_value_int64s, replaced_value_int64)
    )
    if not values:
        raise malformed(f"it has no values to impute for {x.dtype}")
    return where(is_nan(x) if math.isnan(replaced) else x.equal(replaced), _by_feature(values, x), x)


@importer("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*inputs: Wire, inputdimensions: Sequence[int]) -> Wire:
    """Each input is cut, or padded with zeros, to its stated width."""
    rows = [x.reshape((x.shape[0], dims.product(x.shape[1:]))) if x.rank > 1 else x.with_rank(2) for x in inputs]
    pairs = zip(rows, inputdimensions, strict=True)
    return concatenate([pad(x.astype(F32), 1, 0, width - x.shape[1]) for x, width in pairs], 1)


@importer("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Wire, indices: Wire) -> Wire:
    return x.with_rank(2).take(indices.reshape([indices.size]), -1)


@importer("ai.onnx.ml.ZipMap")
def zip_map(x: Wire, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()) -> Wire:
    """Just the matrix. `formats/onnx/edges.py` notes the keys, and the program makes the dicts."""
    x, count = as_rows(x), len(classlabels_strings or classlabels_int64s)
    scope.require_equal(x.shape[1], count, f"it has {count} labels for {x.shape[1]} columns")
    return x
