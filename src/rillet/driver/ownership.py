"""Who can change the cache's files. They hold machine code, so that must be only this user and the administrator."""

from __future__ import annotations

import os
import stat
import struct
import sys
from io import BufferedReader
from pathlib import Path

_SYSTEM, _ADMINISTRATORS, _CREATOR_OWNER, _OWNER_RIGHTS = (5, 18), (5, 32, 544), (3, 0), (3, 4)
_DESCRIPTOR, _LIST, _ENTRY = struct.Struct("<2xHI8xI"), struct.Struct("<4xH2x"), struct.Struct("<BxHI")
_HAS_LIST = 0x4
_ALLOWS, _DENYING = 0x0, (0x1, 0x6, 0xA, 0xC)
_CHANGING = 0x2 | 0x4 | 0x40 | 0x1_0000 | 0x4_0000 | 0x8_0000 | 0x1000_0000 | 0x4000_0000
"""The rights to write, append, delete a child, delete, change the list and take ownership; generic all and write."""


def is_private(descriptor: bytes, user: bytes) -> bool:
    """Of a Windows security descriptor. Entries that only new files inherit count too, and denials excuse nothing."""
    control, owner, start = _DESCRIPTOR.unpack_from(descriptor)
    trusted = _sid(user, 0), _SYSTEM, _ADMINISTRATORS
    if not (owner and start and control & _HAS_LIST) or _sid(descriptor, owner) not in trusted:
        return False  # with no list, everyone may do anything
    (count,), offset = _LIST.unpack_from(descriptor, start), start + _LIST.size
    for _ in range(count):
        kind, size, rights = _ENTRY.unpack_from(descriptor, offset)
        if rights & _CHANGING and kind not in _DENYING:
            grantee = _sid(descriptor, offset + _ENTRY.size) if kind == _ALLOWS else None
            if grantee not in (*trusted, _CREATOR_OWNER, _OWNER_RIGHTS):
                return False
        offset += size
    return True


def _sid(data: bytes, start: int) -> tuple[int, ...]:
    """The numbers after "S-1-"."""
    return int.from_bytes(data[start + 2 : start + 8]), *struct.unpack_from(f"<{data[start + 1]}I", data, start + 8)


if sys.platform == "win32":
    from rillet.support import windows

    WAY_TO_OWN = "Choose one under %LOCALAPPDATA%"
    UNCHANGING = 0o666
    """A read-only file could not be evicted. `open_stored` keeps writers out instead."""

    def open_stored(path: Path) -> BufferedReader:
        return windows.open_unchanging(path)

    def is_trusted(file: Path | int) -> bool:
        return is_private(windows.security_descriptor(file), windows.user_sid())

    def is_root() -> bool:
        return False

else:
    WAY_TO_OWN = "Make it yours alone (chmod go-w)"
    UNCHANGING = 0o444
    """The mode of a file that programs map: a write in place would reach them."""

    def open_stored(path: Path) -> BufferedReader:
        return path.open("rb")

    def is_trusted(file: Path | int) -> bool:
        """Of a folder, or of an open file's descriptor."""
        status = file.stat() if isinstance(file, Path) else os.fstat(file)
        return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)

    def is_root() -> bool:
        return os.geteuid() == 0
