"""Operators that are not built in: their names in the table of importers, and their options."""

from __future__ import annotations

import struct
from typing import Any

from flatbuffers import flexbuffers

from rillet.formats.common.tf_dialect import operators  # noqa: F401  (fills the table below)
from rillet.formats.common.tf_dialect.registry import IMPORTERS as TENSORFLOW

FLEX = "a Flex operator"
"""Stands for each one that the TensorFlow dialect has. Its options are that `operator` and its `attributes`."""

_POOL = "padding stride_w stride_h filter_width filter_height fused_activation_function"
_STRUCTS = {
    "Convolution2DTransposeBias": "padding stride_w stride_h",
    "MaxPoolingWithArgmax2D": _POOL,
    "MaxUnpooling2D": _POOL,
}
"""MediaPipe stores these operators' options as C structs, which start with these integers."""
_ENUMS = {
    "padding": {1: "SAME", 2: "VALID"},
    "fused_activation_function": dict(enumerate(["NONE", "RELU", "RELU_N1_TO_1", "RELU6"])),
}
_DAMAGE = struct.error, ValueError, TypeError, LookupError, ArithmeticError, AssertionError, MemoryError


def custom(name: str) -> str:
    return f"the {'Flex' if name.startswith('Flex') else 'custom'} operator {name}"


def decoded(name: str, raw: bytes) -> tuple[str, dict[str, Any] | None]:
    """The operator, and its options. Those are None if they cannot be read."""
    try:
        if name in _STRUCTS:
            return custom(name), _from_struct(_STRUCTS[name].split(), raw)
        if not name.startswith("Flex"):
            return custom(name), _from_map(raw) if raw else {}
        importer = TENSORFLOW.find(operator := name.removeprefix("Flex"))
        if importer is None or importer.needs_graph:
            return custom(name), {}
        return FLEX, {"operator": operator, "attributes": _from_node(raw)}
    except _DAMAGE:
        return custom(name), None


def attributes(name: str, raw: bytes) -> dict[str, Any]:
    """For an operator from `ops=`. The format allows any bytes, which are then its `custom_options`."""
    try:
        if name in _STRUCTS:
            return _from_struct(_STRUCTS[name].split(), raw)
        return {} if not raw else _from_node(raw) if name.startswith("Flex") else _from_map(raw)
    except _DAMAGE:
        return {"custom_options": raw}


def _from_struct(fields: list[str], raw: bytes) -> dict[str, Any]:
    values = zip(fields, struct.unpack_from(f"<{len(fields)}i", raw), strict=True)
    return {field: _ENUMS[field][value] if field in _ENUMS else value for field, value in values}


def _from_map(raw: bytes) -> dict[str, Any]:
    """Names that start with an underscore are the converter's notes to itself."""
    table = flexbuffers.GetRoot(raw).AsMap
    keys = (key.AsKey for key in table.Keys)
    return {key: _flat(table[position]) for position, key in enumerate(keys) if not key.startswith("_")}


def _flat(item: Any) -> Any:
    """Nothing nested is read, since a damaged file could nest without end."""
    if item.IsMap or (item.IsVector and any(inner.IsVector for inner in item.AsVector)):
        raise ValueError("an option holds others")
    return item.Value


def _from_node(raw: bytes) -> dict[str, Any]:
    """A Flex operator's options are its name and its NodeDef."""
    from rillet.formats.common.tf_dialect.attributes import attributes_in  # an extra

    return attributes_in(bytes(flexbuffers.GetRoot(raw).AsVector[1].AsStringBytes))
