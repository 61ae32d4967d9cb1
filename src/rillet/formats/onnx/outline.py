"""A large ONNX file less its weights, which stay where they are and are read as external data is.

Protobuf would copy the whole file into a message, and each weight out of that again. Faulting in those copies is most
of the time that such a model takes to load.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from rillet.formats.common.held import OWN_FILE, HeldFile
from rillet.formats.onnx.messages import GraphProto, ModelProto, TensorProto

_LEAST_LEFT = 1 << 14  # bytes of a tensor. Shape inference may need the values of small ones
_TO_WEIGHTS = ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_LONGEST_VARINT = 10


class _Field(NamedTuple):
    """Offsets in the file. Only a delimited field has content."""

    number: int
    start: int
    content: int
    stop: int


def outline_of(file: HeldFile) -> bytes:
    """A serialised `ModelProto`. What is not well formed is given whole, for the parser to refuse."""
    try:
        return _message(file, 0, file.size, _TO_WEIGHTS)
    except (LookupError, ValueError, DecodeError):
        return file.whole()


def _message(file: HeldFile, start: int, stop: int, path: tuple[int, ...]) -> bytes:
    """`path` has the numbers of the fields that lead from this message to a tensor."""
    if not path:
        return _tensor(file, start, stop)
    pieces: list[bytes] = []
    for field in _fields(file, start, stop):
        if field.number == path[0] and field.stop - field.content >= _LEAST_LEFT:
            inner = _message(file, field.content, field.stop, path[1:])
            tag = _encoded(field.number << 3 | _DELIMITED)
            pieces += file.read(start, field.start - start), tag, _encoded(len(inner)), inner
            start = field.stop
    return b"".join([*pieces, file.read(start, stop - start)])


def _tensor(file: HeldFile, start: int, stop: int) -> bytes:
    for field in _fields(file, start, stop):
        if field.number == TensorProto.RAW_DATA_FIELD_NUMBER and field.stop - field.content >= _LEAST_LEFT:
            rest = file.read(start, field.start - start) + file.read(field.stop, stop - field.stop)
            tensor = TensorProto.FromString(rest)
            if tensor.data_location != TensorProto.EXTERNAL and not tensor.HasField("raw_data"):
                tensor.data_location = TensorProto.EXTERNAL
                place = {"location": OWN_FILE, "offset": field.content, "length": field.stop - field.content}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                return bytes(tensor.SerializeToString())
    return file.read(start, stop - start)


def _fields(file: HeldFile, start: int, stop: int) -> Iterator[_Field]:
    while start < stop:
        head = file.read(start, 2 * _LONGEST_VARINT)
        tag, used = _decoded(head, 0)
        kind = tag & 7
        value, used = _decoded(head, used) if kind in (_VARINT, _DELIMITED) else (0, used + _FIXED_BYTES[kind])
        field = _Field(tag >> 3, start, start + used, start + used + value * (kind == _DELIMITED))
        if (start := field.stop) > stop:
            raise ValueError("a field runs past the end of its message")
        yield field


def _decoded(data: bytes, start: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    stop = start + 1
    while data[stop - 1] & 0x80:
        stop += 1
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(data[start:stop])), stop


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
