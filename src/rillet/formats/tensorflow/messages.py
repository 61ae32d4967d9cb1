"""TensorFlow's protobuf messages, by way of the classes that TensorBoard ships."""

from __future__ import annotations

import codecs
from typing import Any, TypeAlias

from rillet.formats.detection import Format
from rillet.graph import LoadError, missing_extra

try:
    import google_crc32c
    from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format
    from tensorboard.compat.proto import meta_graph_pb2
except ImportError:
    raise LoadError(f"reading a TensorFlow model needs {missing_extra('tensorflow')}") from None

Message: TypeAlias = Any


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
