"""The calls to Windows that Python's library lacks. Each raises `OSError`. Only Windows imports this."""

from __future__ import annotations

import ctypes
import msvcrt
import os
import sys
from ctypes import byref, wintypes
from functools import cache
from io import BufferedReader
from pathlib import Path
from typing import Any

assert sys.platform == "win32"

_GENERIC_READ, _SHARE_READ_AND_DELETE, _OPEN_EXISTING = 0x8000_0000, 0x5, 3
_OWNER_AND_DACL = 0x5
_PROCESS_TOKEN, _TOKEN_USER = wintypes.HANDLE(-4), 1
_SID_OFFSET = 16  # in a TOKEN_USER, after the pointer to it and the attributes

_kernel, _security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
_kernel.CreateFileW.restype = wintypes.HANDLE


def open_unchanging(path: Path) -> BufferedReader:
    """While it is open or mapped, nobody can write to the file. But it may be deleted or renamed."""
    access = wintypes.DWORD(_GENERIC_READ)
    handle = _kernel.CreateFileW(str(path), access, _SHARE_READ_AND_DELETE, None, _OPEN_EXISTING, 0, None)
    if handle == wintypes.HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return os.fdopen(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT), "rb")


def security_descriptor(file: Path | int) -> bytes:
    """The owner and the access list of a folder or an open file, in the self-relative format."""
    if isinstance(file, Path):
        return _answer(_security.GetFileSecurityW, str(file), _OWNER_AND_DACL)
    return _answer(_security.GetKernelObjectSecurity, wintypes.HANDLE(msvcrt.get_osfhandle(file)), _OWNER_AND_DACL)


@cache
def user_sid() -> bytes:
    return _answer(_security.GetTokenInformation, _PROCESS_TOKEN, _TOKEN_USER)[_SID_OFFSET:]


def _answer(function: Any, *arguments: object) -> bytes:
    """Of a function that fills a buffer, and first says how large that must be."""
    size = wintypes.DWORD()
    function(*arguments, None, 0, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    if not function(*arguments, buffer, size, byref(size)):
        raise ctypes.WinError(ctypes.get_last_error())
    return buffer.raw
