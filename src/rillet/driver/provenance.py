"""The code that makes cache entries. An entry is of use only to the very same code."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path

import llvmlite
import numpy as np

_PACKAGE = Path(__file__).parents[1]


def _stamps() -> list[tuple[int, int]] | None:
    try:
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, _SOURCES)]
    except OSError:
        return None


_SOURCES = sorted(_PACKAGE.rglob("*.py"))
_STAMPS_AT_IMPORT = _stamps()


def sources_are_as_imported() -> bool:
    """After an upgrade or an edit, the files no longer say what this process runs."""
    return bool(_STAMPS_AT_IMPORT) and _stamps() == _STAMPS_AT_IMPORT


@cache
def provenance() -> str | None:
    """A digest of rillet's source and of the versions of its libraries. None if that cannot be told."""
    from importlib import metadata  # slow to import, but onnx is slower

    try:
        # The standard defines some operators by others, and onnx holds those definitions.
        digest = hashlib.sha256(repr((llvmlite.__version__, np.__version__, metadata.version("onnx"))).encode())
        for path in _SOURCES:
            digest.update(repr(path.parts[len(_PACKAGE.parts) :]).encode() + path.read_bytes())
    except (OSError, metadata.PackageNotFoundError):
        return None
    return digest.hexdigest() if sources_are_as_imported() else None
