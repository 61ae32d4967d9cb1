"""TensorFlow's protobuf messages, by way of the classes that TensorBoard ships."""

from __future__ import annotations

import codecs
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rillet.formats.detection import Format
from rillet.graph import Array, DType, Fact, LoadError, dtype_named, limits, missing_extra

try:
    import google_crc32c
    from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format
    from tensorboard.compat.proto import meta_graph_pb2, types_pb2
except ImportError:
    raise LoadError(f"reading a TensorFlow model needs {missing_extra('tensorflow')}") from None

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


def _message_class(name: str, *fields: tuple[str, int, str]) -> Any:
    """For a message that TensorBoard lacks. A field's type is a scalar's or a message's name, then `*` if repeated."""
    kind, imported = descriptor_pb2.FieldDescriptorProto, meta_graph_pb2.DESCRIPTOR
    file = descriptor_pb2.FileDescriptorProto(name=f"rillet/{name}.proto", package="rillet", syntax="proto3")
    file.dependency.extend([imported.name, *(other.name for other in imported.dependencies)])
    described = file.message_type.add(name=name)
    for label, number, spelled in fields:
        repeats = kind.LABEL_REPEATED if spelled.endswith("*") else kind.LABEL_OPTIONAL
        field = described.field.add(name=label, number=number, label=repeats)
        if spelled[0].isupper():
            field.type, field.type_name = kind.TYPE_MESSAGE, f".{imported.package}.{spelled.rstrip('*')}"
        else:
            field.type = kind.Type.Value(f"TYPE_{spelled.rstrip('*').upper()}")
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(added.message_types_by_name[name])


DecodeError = message.DecodeError
SavedModel = _message_class(
    "SavedModel", ("saved_model_schema_version", 1, "int64"), ("meta_graphs", 2, "MetaGraphDef*")
)
BundleHeader = _message_class("BundleHeader", ("num_shards", 1, "int32"), ("endianness", 2, "int32"))
BundleEntry = _message_class(
    "BundleEntry",
    ("dtype", 1, "int32"),
    ("shape", 2, "TensorShapeProto"),
    ("shard_id", 3, "int32"),
    ("offset", 4, "int64"),
    ("size", 5, "int64"),
    ("crc32c", 6, "fixed32"),
    ("slices", 7, "bytes*"),
)
TensorSlice = _message_class("TensorSlice", ("extent", 1, "bytes*"))
Extent = _message_class("Extent", ("start", 1, "int64"), ("length", 2, "int64*"))
"""With no length, it is the whole axis. The field is repeated here so that none differs from 0."""


def masked_crc32c(content: bytes) -> int:
    """The checksum as LevelDB and TensorFlow store it: rotated and offset."""
    checksum = int(google_crc32c.value(content))
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def parse(content: bytes, form: Format, what: str) -> Message:
    """A MetaGraphDef: the one for serving, or one that holds nothing but the graph."""
    meta = meta_graph_pb2.MetaGraphDef()
    whole = SavedModel() if form in (Format.SAVED_MODEL, Format.SAVED_MODEL_TEXT) else meta.graph_def
    try:
        if form in (Format.GRAPH, Format.SAVED_MODEL):
            whole.ParseFromString(content)
        else:
            is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text_format.Parse(content.decode("utf-16" if is_wide else "utf-8-sig"), whole, allow_unknown_field=True)
    except (DecodeError, text_format.ParseError, UnicodeError) as error:
        cause = str(error)[:200].rstrip(".")
        raise LoadError(f"{what} is a damaged TensorFlow model: {cause}. Download or export it again.") from None
    graphs = whole.meta_graphs if isinstance(whole, SavedModel) else [meta]
    chosen = min(graphs, key=lambda graph: list(graph.meta_info_def.tags) != ["serve"], default=meta)
    if not chosen.graph_def.node:
        raise LoadError(f"{what} is a TensorFlow model with no nodes. Download or export it again.")
    return chosen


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
