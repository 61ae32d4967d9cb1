"""The disk cache: a file for each entry, written whole and never changed. Whatever goes wrong is only a miss."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import struct
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedReader, BufferedWriter, FileIO
from pathlib import Path
from typing import Any

from rillet.driver.ownership import WAY_TO_OWN, is_root, is_trusted, open_stored
from rillet.driver.provenance import provenance, sources_are_as_imported
from rillet.driver.records import Records, Unencodable
from rillet.graph import Array
from rillet.support.memory import aligned_empty

MOST_BYTES = 4 << 30

_OFF = ("off", "0", "no", "false", "none")
_MAGIC = b"rillet\0\1"
_HEADER = struct.Struct("<8sQI")  # the magic, the length of the JSON, and the checksum
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(entry|weights|\w+\.part)")
_LEAST_CHARGE = 1 << 18  # for an entry, however small, so that their number is bounded too
_SURVEYS_PER_FILL = 16
_HUGE_PAGE = 2 << 20

_allowances: dict[Path, int] = {}
"""What this process may still write to each folder before it looks at the total again."""


def fetch(key: Sequence[object], classes: Iterable[type[Any]] = ()) -> Any:
    """What was stored under `key`, or None. The parts of a key are told apart by their `repr`."""
    path = _path_of(key)
    if path is None:
        return None
    try:
        with open_stored(path) as file:
            data, blobs = _read(file, path.name)
        value = Records(classes, blobs).decode(data)
    except PermissionError:
        _warn_unreadable(path.parent)
        return None
    except (OSError, ValueError, TypeError, LookupError, RecursionError, struct.error):
        return None
    note_use(path)
    return value


def store(key: Sequence[object], value: object, classes: Iterable[type[Any]] = ()) -> None:
    """Keep `value`, if it is plain data and instances of these dataclasses, and if the folder takes it."""
    path = _path_of(key)
    if path is None or not sources_are_as_imported():
        return
    records = Records(classes)
    with suppress(OSError, Unencodable, RecursionError):
        data = records.encode(value)
        text = json.dumps([data, [blob.size for blob in records.blobs]]).encode()
        size = _HEADER.size + len(text) + sum(blob.size for blob in records.blobs)
        if size <= MOST_BYTES:
            make_room(path.parent, max(size, _LEAST_CHARGE))
            _write(path, text, records.blobs)


def note_use(path: Path) -> None:
    """Eviction goes by this."""
    with suppress(OSError):
        os.utime(path)


def can_hold(size: int) -> bool:
    """Whether files of this many bytes would outlast the making of room for what is stored next."""
    return size <= MOST_BYTES - 2 * MOST_BYTES // _SURVEYS_PER_FILL


def _path_of(key: Sequence[object]) -> Path | None:
    folder = trusted_folder()
    if folder is None or (maker := provenance()) is None:
        return None
    return folder / f"{hashlib.sha256(ascii((maker, *key)).encode()).hexdigest()}.entry"


def trusted_folder() -> Path | None:
    setting = os.environ.get("RILLET_CACHE", "")
    if setting.strip().lower() in _OFF:
        return None
    import platformdirs  # a system that has no cache does without it

    try:
        folder = Path(setting).expanduser() if setting else platformdirs.user_cache_path("rillet")
    except RuntimeError:  # there is no home
        return None
    with suppress(OSError):
        folder.mkdir(_permissions(), parents=True, exist_ok=True)
    try:
        if is_trusted(folder):
            return folder
    except OSError as error:
        if setting and isinstance(error, PermissionError):
            _warn_unreadable(folder)
        return None
    _warn(folder, f"it would hold machine code, and other users can write there. {WAY_TO_OWN}")
    return None


def _permissions() -> int:
    """Entries hold weights, so they are private. But root fills a folder that it names for all, as its umask allows."""
    return 0o755 if is_root() and os.environ.get("RILLET_CACHE") else 0o700


def _warn_unreadable(folder: Path) -> None:
    _warn(folder, "this user has no permission to read it. Let its owner grant that (chmod -R a+rX)")


def _warn(folder: Path, cause: str) -> None:
    message = f'rillet does not use the cache in "{folder}": {cause}, or set RILLET_CACHE to another folder or to off.'
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _checksum(name: str, text: bytes, blobs: Sequence[Array]) -> int:
    """It covers the name, so that no entry passes for another."""
    checksum = zlib.crc32(name.encode() + text)
    for blob in blobs:
        checksum = zlib.crc32(blob.data, checksum)
    return checksum


def _read(file: BufferedReader, name: str) -> tuple[Any, list[Array]]:
    """An entry is copied, not mapped, so nothing done to the file can reach a program."""
    status = os.fstat(file.fileno())
    magic, length, checksum = _HEADER.unpack(file.read(_HEADER.size))
    if not is_trusted(file.fileno()) or magic != _MAGIC or length > status.st_size:
        raise ValueError("this is not an entry of ours")
    text = file.read(length)
    data, sizes = json.loads(text)
    if _HEADER.size + length + sum(map(abs, sizes)) != status.st_size:
        raise ValueError("the entry has the wrong length")
    blobs = [aligned_empty(size) for size in sizes]
    if [file.readinto(blob.data) for blob in blobs] != sizes or _checksum(name, text, blobs) != checksum:
        raise ValueError("the entry is damaged")
    return data, blobs


def _write(path: Path, text: bytes, blobs: Sequence[Array]) -> None:
    with part_file(path.parent) as part:
        part.write(_HEADER.pack(_MAGIC, len(text), _checksum(path.name, text, blobs)), text, *(x.data for x in blobs))
        part.publish(path)


class PartFile:
    """A file that no reader looks at until it is published. It is made by the first write."""

    def __init__(self, folder: Path, mode: int) -> None:
        self._path, self._mode = folder / f"{secrets.token_hex(32)}.new.part", mode
        self._file: BufferedWriter | None = None

    def write(self, *pieces: bytes | memoryview) -> None:
        """The system is given whole huge pages. Linux then caches and maps them as such, which speeds up every run."""
        if self._file is None:
            opener = partial(os.open, mode=_permissions() & self._mode)
            self._file = BufferedWriter(FileIO(self._path, "xb", opener=opener), _HUGE_PAGE)
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                rest = rest[self._file.write(rest[: _HUGE_PAGE - self._file.tell() % _HUGE_PAGE]) :]

    def publish(self, path: Path) -> None:
        """There is no fsync, since checksums catch what a power cut leaves."""
        assert self._file
        self._file.close()
        self._path.replace(path)

    def discard(self) -> None:
        if self._file:
            with suppress(OSError):  # a full disk fails the last flush too
                self._file.close()
        with suppress(OSError):
            self._path.unlink()


@contextmanager
def part_file(folder: Path, mode: int = 0o666) -> Iterator[PartFile]:
    part = PartFile(folder, mode)
    try:
        yield part
    finally:
        part.discard()


def make_room(folder: Path, size: int) -> None:
    """Evict the entries least recently used. What a killed writer left behind ages out with them."""
    allowance = _allowances.get(folder, 0)
    if allowance < size:
        allowance = max(size, MOST_BYTES // _SURVEYS_PER_FILL)
        total = allowance
        for _, charge, path in sorted(_survey(folder), reverse=True):
            total += charge
            if total > MOST_BYTES:
                with suppress(FileNotFoundError, PermissionError):  # Windows keeps a file for as long as it is mapped
                    path.unlink()
    _allowances[folder] = allowance - size


def _survey(folder: Path) -> Iterable[tuple[int, int, Path]]:
    """When each file was last used, and what it counts for. The folder may hold other things too."""
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # another process has evicted it
            if _OWN_FILE.fullmatch(path.name):
                status = path.stat()
                yield status.st_mtime_ns, max(status.st_size, _LEAST_CHARGE), path
