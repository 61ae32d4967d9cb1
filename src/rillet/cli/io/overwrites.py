"""Keeps a command from writing over what it reads. Files are told apart by identity, so no path or link hides one."""

import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from rillet.graph import InputError


class StandardStream:
    """Stands for the file, if any, that the shell has redirected to stdin or stdout."""

    def __init__(self, name: str) -> None:
        self.name = name


STDIN, STDOUT = StandardStream("stdin"), StandardStream("stdout")

File: TypeAlias = str | Path | StandardStream | None
"""None is an option that was not given."""


def refuse(outputs: Iterable[File], inputs: Iterable[File]) -> None:
    """Raise if one of `outputs` is among `inputs`, or if two of them are one file."""
    written: dict[object, File] = {}
    for output in filter(None, outputs):
        place = _identity(output) or (output if isinstance(output, StandardStream) else os.path.realpath(output))
        if place in written:
            raise InputError(f"cannot write both {_named(written[place])} and {_named(output)}: they are one file.")
        written[place] = output
    for source in filter(None, inputs if written else ()):
        if victim := written.get(_identity(source)):
            raise InputError(
                f"cannot write {_named(victim)}: that would overwrite {_named(source)}, an input of this command. "
                "Choose another path."
            )


def saved_model(path: Path) -> list[File]:
    """What `Model.save` may write."""
    return [path, f"{os.path.realpath(path)}.data"]


def _identity(file: str | Path | StandardStream) -> tuple[int, int] | None:
    """Of a regular file. A path is resolved as `files.replacing` does it, which passes through missing folders."""
    try:
        if isinstance(file, StandardStream):
            status = os.fstat(getattr(sys, file.name).fileno())
        else:
            status = Path(os.path.realpath(file)).stat()
    except (OSError, ValueError, AttributeError):  # the last if the stream is closed
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _named(file: File) -> str:
    return f"the file on {file.name}" if isinstance(file, StandardStream) else f'"{file}"'
