"""The attributes of TensorFlow's nodes, by way of the protobuf classes that TensorBoard ships."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rillet.graph import Array, DType, Fact, LoadError, dtype_named, limits, missing_extra

try:
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto import node_def_pb2, types_pb2
except ImportError:
    raise LoadError(f"reading TensorFlow's operators needs {missing_extra('tensorflow')}") from None

Message: TypeAlias = Any
StatedShape: TypeAlias = tuple[int, ...] | None
"""With -1 for an unknown size. None if the rank is unknown."""

OPAQUE: DType = np.dtype(object)
"""Stands for strings, handles, variants and quantized types."""

_REFERENCE = 100  # added to a type's number for a reference to it
_NAMES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"} | {
    f"DT_{name.upper()}": name
    for name in ["bool", "bfloat16", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
}
_VALUE_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "float16": "half_val",
    "bfloat16": "half_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    "object": "string_val",
}


@dataclass(frozen=True)
class FunctionName:
    name: str


def attributes_in(content: bytes) -> dict[str, Any]:
    """Those of a serialised NodeDef. The ones that start with an underscore are TensorFlow's notes to itself."""
    try:
        node = node_def_pb2.NodeDef.FromString(content)
    except DecodeError as error:
        raise ValueError(str(error)) from None
    return {name: attribute_of(value) for name, value in node.attr.items() if not name.startswith("_")}


def element_type(code: int) -> DType:
    code = code - _REFERENCE if code > _REFERENCE else code
    name = _NAMES.get(types_pb2.DataType.Name(code)) if code in types_pb2.DataType.values() else None
    return dtype_named(name) if name else OPAQUE


def stated_shape(shape: Message) -> StatedShape:
    return None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)


def array_of(tensor: Message) -> Array:
    dtype, shape = element_type(tensor.dtype), [dim.size for dim in tensor.tensor_shape.dim]
    if min(shape, default=0) < 0:
        raise ValueError(f"a tensor has the shape {shape}")
    if dtype != OPAQUE and (content := tensor.tensor_content):
        return np.frombuffer(content, dtype).reshape(shape)
    limits.check_stored("a constant", Fact(dtype, tuple(shape)))
    listed = list(getattr(tensor, _VALUE_FIELDS.get(dtype.name, "int_val")))
    if _VALUE_FIELDS.get(dtype.name) == "half_val":
        values = np.array(listed).astype(np.uint16).view(dtype)
    else:
        values = (
            np.array(listed, f"f{dtype.itemsize // 2}").view(dtype) if dtype.kind == "c" else np.array(listed, dtype)
        )
    if not values.size:
        return np.zeros(shape, dtype)
    return np.pad(values, (0, math.prod(shape) - values.size), "edge").reshape(shape)  # the last value repeats


def attribute_of(value: Message) -> Any:
    if (kind := value.WhichOneof("value")) == "list":
        return tuple(_items(value.list))
    return kind and _decoded(kind, getattr(value, kind))


def _items(listed: Message) -> Iterator[Any]:
    for field, items in listed.ListFields():
        yield from (_decoded(field.name, item) for item in items)


def _decoded(kind: str, value: Any) -> Any:
    match kind:
        case "s":
            return value.decode(errors="replace")
        case "type":
            return element_type(value)
        case "shape":
            return stated_shape(value)
        case "tensor":
            return array_of(value)
        case "func":
            return FunctionName(value.name)
        case "placeholder":
            raise ValueError(f'an attribute is left to the caller, as "{value}"')
    return value
