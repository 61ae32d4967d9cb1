"""The files of a loaded model, which must stay readable after they are deleted or replaced."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from rillet.graph import LoadError

Memo: TypeAlias = Callable[[tuple[int, ...], Callable[[], str]], str]
"""Gives the digest that it knows for a file's stamp, or else the one that it computes."""

OWN_FILE = "\0"
"""The location of data that lies in the model's own file. No path is spelled so."""

_CHUNK = 1 << 20
_MOST_OPEN = 128  # a model may have a file for each tensor, and macOS gives a process 256 descriptors

_open_files: weakref.WeakSet[OpenFile] = weakref.WeakSet()


class MemoryFile:
    def __init__(self, content: bytes) -> None:
        self._content, self.size = content, len(content)
        self.digest = hashlib.sha256(content).hexdigest()

    def read(self, offset: int, length: int) -> bytes:
        return self._content[offset : offset + length]

    def whole(self) -> bytes:
        return self._content

    def verify(self) -> None:
        """Nothing can change it."""


class OpenFile:
    """Several threads or forked processes may read it at once. It pickles as a `MemoryFile`."""

    def __init__(self, path: Path, memo: Memo) -> None:
        self._path, self._lock = path, threading.Lock()
        self._descriptor, status = _opened(path)
        weakref.finalize(self, os.close, self._descriptor)
        _open_files.add(self)
        self.size = os.fstat(self._descriptor).st_size
        # SHA-256 can take longer than all the rest of a warm start. The checksum backs up the stamp's coarse clock.
        self._checksum = self._crc32()
        stamp = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        self.digest = memo((*stamp, self._checksum), self._sha256)

    def __reduce__(self) -> tuple[type[MemoryFile], tuple[bytes]]:
        return MemoryFile, (self.whole(),)

    def read(self, offset: int, length: int) -> bytes:
        """Call `verify` after the last read."""
        return b"".join(self._chunks(offset, offset + length, length))

    def whole(self) -> bytes:
        content = self.read(0, self.size)
        self._require(zlib.crc32(content))
        return content

    def verify(self) -> None:
        """Refuse a file that has been overwritten in place."""
        self._require(self._crc32())

    def _require(self, checksum: int) -> None:
        if checksum != self._checksum:
            raise LoadError(f'"{self._path}" has changed since it was loaded. Load the model again.')

    def _crc32(self) -> int:
        checksum = 0
        for chunk in self._chunks(0, self.size, _CHUNK):
            checksum = zlib.crc32(chunk, checksum)
        return checksum

    def _sha256(self) -> str:
        digest, checksum = hashlib.sha256(), 0
        for chunk in self._chunks(0, self.size, _CHUNK):
            digest.update(chunk)
            checksum = zlib.crc32(chunk, checksum)
        if checksum != self._checksum:
            raise LoadError(f'"{self._path}" is being written. Load it again when it is whole.')
        return digest.hexdigest()

    def _chunks(self, start: int, stop: int, most: int) -> Iterator[bytes]:
        with _reporting(self._path):
            while chunk := self._read_at(start, min(most, stop - start)):
                start += len(chunk)
                yield chunk

    def _read_at(self, offset: int, length: int) -> bytes:
        """Forked processes share the position, so it must not move. Windows has neither `pread` nor `fork`."""
        if hasattr(os, "pread"):
            return os.pread(self._descriptor, length, offset)
        with self._lock:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.read(self._descriptor, length)


def _opened(path: Path) -> tuple[int, os.stat_result]:
    """Windows lets nobody replace a file that is open, so there it is a copy, which goes when it is closed."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if sys.platform != "win32":
            return os.dup(file.fileno()), status
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            return os.dup(copy.fileno()), status


HeldFile: TypeAlias = MemoryFile | OpenFile
Locate: TypeAlias = Callable[[str], HeldFile | None]
"""Gives a file that a model names, or None if it is missing."""


def hold(path: Path, room: int, memo: Memo) -> HeldFile | None:
    """In memory if it fits in `room` bytes, and else open. None if it is no regular file: opening a pipe would hang."""
    with _reporting(path):
        if not path.is_file():
            return None
        if path.stat().st_size <= room or len(_open_files) >= _MOST_OPEN:
            return MemoryFile(path.read_bytes())
        return OpenFile(path, memo)


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f'cannot read "{path}": {error.strerror}.') from None
