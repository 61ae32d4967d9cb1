"""A SavedModel's variables: an index, which is a LevelDB table, and shards of raw bytes."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rillet.formats.common.held import HeldFile, Locate
from rillet.formats.common.tf_dialect import attributes
from rillet.formats.tensorflow import messages
from rillet.formats.tensorflow.calls import Calls, Tensor, needed, source_of
from rillet.formats.tensorflow.decoding import CALLS, attributes_of, outline
from rillet.graph import Array, LoadError

_PREFIX = "variables/variables"
_FOOTER_BYTES = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_WHOLE_AXIS = -1


class Key(NamedTuple):
    """Where a variable is in a checkpoint."""

    tensor: bytes
    part: bytes
    """Empty for all of the tensor. Else its shape and a slice, as `8 3 4,2:-` is rows 4 and 5 of an 8 x 3 matrix."""


class Checkpoint:
    """`locate` finds a file beside the model. A model in memory has none."""

    def __init__(self, locate: Locate | None) -> None:
        self._locate = locate
        self._tensors: dict[bytes, Array] = {}

    def read(self, key: Key, variable: str) -> Array:
        try:
            if self._header.endianness:
                raise LoadError(f'the variable "{variable}" is stored big-endian. Freeze the graph.')
            if key.tensor not in self._tensors:
                self._tensors[key.tensor] = self._tensor(key.tensor)
            return _part_of(self._tensors[key.tensor], key.part)
        except (ValueError, LookupError, OverflowError, messages.DecodeError) as error:
            raise LoadError(
                f'cannot read the variable "{variable}": the variables folder is damaged, cut short or of another '
                f"model ({error}). Download or export the model again."
            ) from None

    def _file(self, location: str) -> HeldFile:
        if self._locate is None:
            raise LoadError("a SavedModel in memory cannot reach its variables. Load it by the path of its folder.")
        if (file := self._locate(location)) is None:
            raise LoadError(f'"{location}" is missing. Keep the variables folder beside saved_model.pb.')
        return file

    @cached_property
    def _index(self) -> dict[bytes, bytes]:
        return dict(_table(self._file(f"{_PREFIX}.index").whole()))

    @cached_property
    def _header(self) -> messages.Message:
        return messages.BundleHeader.FromString(self._index[b""])

    def _tensor(self, name: bytes) -> Array:
        """One that is saved in slices lists them, and each has an entry of its own."""
        entry = messages.BundleEntry.FromString(self._index[name])
        if not entry.slices:
            return self._stored(entry)
        shape, parts = [dim.size for dim in entry.shape.dim], []
        for listed in entry.slices:
            extents = map(messages.Extent.FromString, messages.TensorSlice.FromString(listed).extent)
            spans = [(extent.start, extent.length[-1] if extent.length else _WHOLE_AXIS) for extent in extents]
            parts.append((spans, self._stored(messages.BundleEntry.FromString(self._index[_slice_key(name, spans)]))))
        if sum(part.size for _, part in parts) != math.prod(shape):
            raise ValueError("its slices do not add up to it")
        whole, is_filled = np.empty(shape, attributes.element_type(entry.dtype)), np.zeros(shape, bool)
        for spans, part in parts:
            region = _region(spans, shape)
            if (part.dtype, part.shape) != (whole.dtype, whole[region].shape) or is_filled[region].any():
                raise ValueError("its slices do not fit together")
            whole[region], is_filled[region] = part, True
        return whole

    def _stored(self, entry: messages.Message) -> Array:
        location = f"{_PREFIX}.data-{entry.shard_id:05}-of-{self._header.num_shards:05}"
        file = self._file(location)
        if not 0 <= entry.offset <= entry.offset + entry.size <= file.size:
            raise ValueError(f'"{location}" ends too soon')
        content = file.read(entry.offset, entry.size)
        array = np.frombuffer(content, attributes.element_type(entry.dtype)).reshape(
            [dim.size for dim in entry.shape.dim]
        )
        if messages.masked_crc32c(content) != entry.crc32c:
            raise ValueError(f'its bytes in "{location}" do not match their checksum')
        return array


def _region(spans: Sequence[tuple[int, int]], shape: Sequence[int]) -> tuple[slice, ...]:
    """A span is a start and a length."""
    pairs = list(zip(spans, shape, strict=True))
    region = tuple(slice(start, size if length == _WHOLE_AXIS else start + length) for (start, length), size in pairs)
    if not all(0 <= axis.start <= axis.stop <= size for axis, size in zip(region, shape, strict=True)):
        raise ValueError("a slice lies outside it")
    return region


def _part_of(tensor: Array, part: bytes) -> Array:
    if not part:
        return tensor
    *shape, axes = part.split()
    if tuple(map(int, shape)) != tensor.shape:
        raise ValueError(f"its shape is {list(tensor.shape)}")
    texts = (axis.split(b",") if axis != b"-" else (0, _WHOLE_AXIS) for axis in axes.split(b":"))
    return np.ascontiguousarray(tensor[_region([(int(start), int(length)) for start, length in texts], tensor.shape)])


def _slice_key(name: bytes, spans: Sequence[tuple[int, int]]) -> bytes:
    """A zero, the name, the rank and the spans, in TensorFlow's OrderedCode, whose bytes sort as their values do."""
    escaped = b"".join({0: b"\0\xff", 0xFF: b"\xff\0"}.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(spans)]) if spans else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(_ordered(number) for span in spans for number in span)


def _ordered(number: int) -> bytes:
    """Two's complement with one leading bit flipped for each of its bytes."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")


def _number(stream: io.BytesIO) -> int:
    """A varint."""
    number, shift = 0, 0
    while (byte := stream.read(1)[0]) & 0x80:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
    return number | byte << shift


def _table(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The footer locates a block that locates the blocks of entries."""
    if not content.endswith(_MAGIC):
        raise ValueError("its index is not a table")
    footer = io.BytesIO(content[-_FOOTER_BYTES:])
    _block(content, footer)  # of filters, which only speed up a search
    for _, handle in _entries(_block(content, footer)):
        yield from _entries(_block(content, io.BytesIO(handle)))


def _block(content: bytes, handle: io.BytesIO) -> bytes:
    """It is followed by a byte that tells its compression, and the checksum of both."""
    start = _number(handle)
    end = start + _number(handle)
    if content[end + 1 : end + 5] != messages.masked_crc32c(content[start : end + 1]).to_bytes(4, "little"):
        raise ValueError("its index does not match its checksum")
    if content[end]:
        raise ValueError("its index is compressed")
    return content[start:end]


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key keeps a part of the one before. The block ends with offsets to search by, and their number."""
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    stream, key = io.BytesIO(block[:end]), b""
    while stream.tell() < end:
        shared, fresh, length = _number(stream), _number(stream), _number(stream)
        key = key[:shared] + stream.read(fresh)
        yield key, stream.read(length)


def restored_keys(calls: Calls, root: str, functions: Mapping[str, messages.Message]) -> dict[str, Key]:
    """The checkpoint's key for each variable that the restore operation `root` assigns."""
    return _keys(needed(calls, [root.partition(":")[0]]), dict(functions))


def _keys(calls: Calls, functions: dict[str, messages.Message]) -> dict[str, Key]:
    keys = {}
    for call in calls.values():
        sources = [source_of(tensor, calls) for tensor in call.inputs]
        if call.operator in ("Assign", "AssignVariableOp") and (key := _key_of(sources[-1], calls)):
            keys[sources[0].node] = key
        elif call.operator in CALLS and (function := functions.pop(attributes_of(call)["f"].name, None)):
            inner = _keys(outline(function.node_def), functions)
            pairs = zip(function.signature.input_arg, sources, strict=False)
            keys |= {source.node: inner[parameter.name] for parameter, source in pairs if parameter.name in inner}
    return keys


def _key_of(tensor: Tensor, calls: Calls) -> Key | None:
    restore = calls.get(tensor.node)
    if restore is None or restore.operator != "RestoreV2":
        return None
    names, parts = (attributes_of(calls[source_of(restore.inputs[i], calls).node])["value"] for i in (1, 2))
    return Key(bytes(names.flat[tensor.slot]), bytes(parts.flat[tensor.slot]))
