"""Operators that look categories up."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.onnx.operators.ml.words import codes
from rillet.formats.onnx.registry import importer
from rillet.graph import F32, I64, Array, is_float, scope
from rillet.ops import Wire, arange, constant, full, measure, minimum, where
from rillet.ops.layers.pointwise import is_nan


def _positions(x: Wire, keys: Array) -> Wire:
    """Where each element first is among the keys, or their number if it is not there. NaN finds NaN."""
    ordered, places = np.unique(keys[keys == keys], return_index=True)
    places = np.flatnonzero(keys == keys)[places]
    found = full(x.shape, len(keys), I64)
    if len(ordered):
        low, table = full(x.shape, 0, I64), constant(ordered)
        for bit in reversed(range((len(ordered) - 1).bit_length())):  # a binary search for the last key up to x
            probe = minimum(low + (1 << bit), len(ordered) - 1)
            low = where(table.take(probe, 0) <= x, probe, low)
        found = where(table.take(low, 0).equal(x), constant(places, I64).take(low, 0), found)
    nans = np.flatnonzero(keys != keys)
    return where(is_nan(x), int(nans[0]), found) if len(nans) else found


def _listed(tensor: Array | None, strings: Sequence[str], integers: Sequence[int], floats: Sequence[float]) -> Array:
    if tensor is not None and tensor.dtype.hasobject:
        raise unsupported("strings are supported only in the main graph")
    if tensor is not None:
        return tensor.ravel()
    return codes(strings) if strings else np.array(floats, F32) if floats else np.array(integers, I64)


@importer("ai.onnx.ml.LabelEncoder")
def label_encoder(
    x: Wire,
    *,
    keys_tensor: Array | None = None,
    keys_strings: Sequence[str] = (),
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    values_tensor: Array | None = None,
    values_strings: Sequence[str] = (),
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    default_tensor: Array | None = None,
    default_string: str = "",
    default_int64: int = -1,
    default_float: float = -0.0,
) -> Wire:
    keys = _listed(keys_tensor, keys_strings, keys_int64s, keys_floats)
    values = _listed(values_tensor, values_strings, values_int64s, values_floats)
    if len(keys) != len(values) or keys.dtype != x.dtype:
        raise malformed(f"it has {len(keys)} keys of {keys.dtype} and {len(values)} values, for an input of {x.dtype}")
    stated = codes([default_string]) if values_strings else [default_float if is_float(values.dtype) else default_int64]
    default = np.asarray(stated if default_tensor is None else default_tensor.ravel(), values.dtype)
    return constant(np.concatenate([values, default])).take(_positions(x, keys), 0)


@importer("ai.onnx.ml.CategoryMapper")
def category_mapper(
    x: Wire,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_int64: int = -1,
    default_string: str = "",
) -> Wire:
    """`formats/onnx/edges.py` makes it a LabelEncoder, wherever strings can be."""
    raise unsupported("strings are supported only in the main graph")


@importer("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    x: Wire, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Wire:
    """Of two equal categories the last counts."""
    categories = _listed(None, cats_strings, cats_int64s, ())
    place = len(categories) - 1 - _positions(x.astype(I64), categories[::-1])
    if not zeros:
        unknown = measure((place < 0).astype(I64).sum(), signed=False)
        scope.require(0, at_least=unknown, reason="it was given a category that it does not know")
        place = place + unknown  # which is 0, but keeps the check alive
    return place[..., None].equal(arange(len(categories))).astype(F32)
