"""Large packed weights, each stored once under a digest of its bytes, and mapped by all programs that have it.

They lie in *packs*: files of the cache's folder, written whole and never changed. A compile writes one pack of the
weights that no other pack has. A file for each weight would be simpler, but every mapping takes a file descriptor.

    weight, padding, weight, padding, ..., a record of each weight, the number of records

The records only say where to look. A weight is used once its bytes in the file match their checksum.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import struct
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from rillet.driver import cache
from rillet.driver.ownership import UNCHANGING, is_trusted, open_stored
from rillet.graph import Array
from rillet.support.memory import ALIGNMENT, aligned_empty
from rillet.target.abi import SLACK

if TYPE_CHECKING:  # a warm start does without it
    from rillet.codegen.ir.buffers import Weights

_RECORD, _COUNT = struct.Struct("<32sQ"), struct.Struct("<Q")  # a record is a digest and an offset
_CHUNK = 1 << 20
_MOST_MAPPED = 64  # packs, of the 256 descriptors that macOS gives a process

Extent: TypeAlias = tuple[str, int, int, int]
"""Where a weight is stored: its pack's name, its offset and its size, and then its checksum."""

_mappings: weakref.WeakValueDictionary[tuple[int, ...], mmap.mmap] = weakref.WeakValueDictionary()
_in_memory: weakref.WeakValueDictionary[bytes, Array] = weakref.WeakValueDictionary()


class Stored(NamedTuple):
    arrays: list[Array]
    """The bytes of each weight, aligned, and with `SLACK` after them."""
    extents: list[Extent] | None
    """None if the cache did not take the weights. Then only this process's programs share them."""


def store(weights: Sequence[Weights]) -> Stored:
    if not weights:
        return Stored([], [])
    if (folder := cache.trusted_folder()) and cache.can_hold(sum(weight.bytes for weight in weights)):
        with suppress(OSError):
            extents = _written(folder, weights)
            if arrays := fetch(extents):
                return Stored(arrays, extents)
    return Stored(_kept_in_memory(weights), None)


def fetch(extents: Sequence[Extent]) -> list[Array] | None:
    """None if a pack is missing or damaged."""
    if not extents:
        return []
    if (folder := cache.trusted_folder()) is None:
        return None
    arrays: dict[Extent, Array] = {}
    try:
        for name in dict.fromkeys(extent[0] for extent in extents):
            arrays |= _mapped(folder / name, sorted({extent for extent in extents if extent[0] == name}))
    except (OSError, ValueError):
        return None
    return [arrays[extent] for extent in extents]


def _mapped(path: Path, extents: Sequence[Extent]) -> dict[Extent, Array]:
    """A process maps a pack once. The mapping outlives the file's name, so eviction takes nothing from a program."""
    with open_stored(path) as file:
        if not _holds(file, extents):
            raise ValueError("the pack is damaged")
        status = os.fstat(file.fileno())
        identity = status.st_dev, status.st_ino, status.st_size
        mapping = _mappings.get(identity) or mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    cache.note_use(path)
    arrays = [np.frombuffer(mapping, np.uint8, size, offset) for _, offset, size, _ in extents]
    if identity in _mappings or len(_mappings) < _MOST_MAPPED:
        _mappings[identity] = mapping
    else:
        arrays = list(map(_copier(array.size for array in arrays), arrays))
    return dict(zip(extents, arrays, strict=True))


def _holds(file: BufferedReader, extents: Iterable[Extent]) -> bool:
    """It reads the file, not a mapping, so that what no run touches, such as most of an embedding, stays on disk."""
    status, chunk = os.fstat(file.fileno()), np.empty(_CHUNK, np.uint8).data
    for _, offset, size, checksum in extents:
        if offset % ALIGNMENT or offset + size + SLACK > status.st_size:
            return False
        file.seek(offset)
        found = 0
        for start in range(0, size, _CHUNK):
            found = zlib.crc32(chunk[: file.readinto(chunk[: size - start])], found)
        if found != checksum:
            return False
    return is_trusted(file.fileno())


def _is_stored(folder: Path, extents: Sequence[Extent]) -> bool:
    """The extents are of one pack. If it has them, it counts as used, or making room for the rest could evict it."""
    with suppress(OSError), open_stored(path := folder / extents[0][0]) as file:
        if _holds(file, extents):
            cache.note_use(path)
            return True
    return False


def _written(folder: Path, weights: Sequence[Weights]) -> list[Extent]:
    """Only one weight is in memory at a time. A folder that has them all is not written to."""
    known, digests = _records(folder), []
    found: dict[bytes, Extent] = {}
    new: dict[bytes, tuple[int, int, int]] = {}
    with cache.part_file(folder, UNCHANGING) as part:
        end = 0
        for digest, content in _contents(weights):
            digests.append(digest)
            if digest in found or digest in new:
                continue
            checksum = zlib.crc32(content.data)
            copies = ((name, offset, content.size, checksum) for name, offset in known[digest])
            if intact := next((extent for extent in copies if _is_stored(folder, [extent])), None):
                found[digest] = intact
            else:
                new[digest], room = (end, content.size, checksum), _room_for(content.size)
                cache.make_room(folder, room)
                part.write(content.data, bytes(room - content.size))
                end += room
        if new:
            records = b"".join(_RECORD.pack(digest, offset) for digest, (offset, _, _) in new.items())
            part.write(records, _COUNT.pack(len(new)))
            name = f"{hashlib.sha256(records).hexdigest()}.weights"
            found |= {digest: (name, *place) for digest, place in new.items()}
            # Another process may have written the same pack meanwhile, and mapped it. Windows would not replace that.
            if not _is_stored(folder, [found[digest] for digest in new]):
                part.publish(folder / name)
    return [found[digest] for digest in digests]


def _records(folder: Path) -> dict[bytes, list[tuple[str, int]]]:
    """The packs and offsets that each digest is said to have."""
    places = defaultdict(list)
    for path in sorted(folder.glob("*.weights")):
        with suppress(OSError, struct.error), open_stored(path) as file:
            end = file.seek(-_COUNT.size, os.SEEK_END)
            length = _COUNT.unpack(file.read(_COUNT.size))[0] * _RECORD.size
            if length <= end:
                file.seek(end - length)
                for digest, offset in _RECORD.iter_unpack(file.read(length)):
                    places[digest].append((path.name, offset))
    return places


def _contents(weights: Iterable[Weights]) -> Iterator[tuple[bytes, Array]]:
    """The digest and the bytes of each."""
    for weight in weights:
        content = weight.content().ravel().view(np.uint8)
        yield hashlib.sha256(content.data).digest(), content


def _kept_in_memory(weights: Sequence[Weights]) -> list[Array]:
    copy, arrays = _copier(weight.bytes for weight in weights), []
    for digest, content in _contents(weights):
        array = _in_memory.get(digest)
        arrays.append(_in_memory.setdefault(digest, copy(content)) if array is None else array)
    return arrays


def _copier(sizes: Iterable[int]) -> Callable[[Array], Array]:
    """It copies arrays of up to these sizes into one block, which gets huge pages. Unused room takes no memory."""
    rest = aligned_empty(sum(map(_room_for, sizes)))

    def copy(content: Array) -> Array:
        nonlocal rest
        room, rest = np.split(rest, [_room_for(content.size)])
        room[: content.size], room[content.size :] = content, 0
        return room[: content.size]

    return copy


def _room_for(size: int) -> int:
    return size + SLACK + -(size + SLACK) % ALIGNMENT
