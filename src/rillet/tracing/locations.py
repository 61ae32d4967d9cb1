"""Where in the user's own code something happened."""

from __future__ import annotations

import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from rillet.graph import Error, LoadError, scope


def untraceable(what: str, instead: str) -> LoadError:
    return LoadError(f"cannot trace {what}. {instead}")


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("rillet", "numpy", "contextlib")


def users_line() -> str:
    callers = traceback.walk_stack(sys._getframe())
    return next((f"{Path(f.f_code.co_filename).name}:{line}" for f, line in callers if _is_users(f)), "")


@contextmanager
def at_users_line() -> Iterator[None]:
    """Nodes made inside are named after the calling line, unless they are part of something that has a name."""
    with scope.origin(scope.current_origin() or users_line()):
        yield


@contextmanager
def blaming_user(otherwise: type[Error] = LoadError) -> Iterator[None]:
    """An exception from inside becomes a `rillet.Error` that gives the node, and the user's file and line."""
    try:
        yield
    except Exception as error:
        lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__) if _is_users(f)]
        if hasattr(error, "is_located") or (isinstance(error, Error) and not lines):
            raise
        message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        if lines:
            file, line = lines[-1]
            source = linecache.getline(file, line).strip()
            message = message.removeprefix(f'"{Path(file).name}:{line}": ')
            message = f"{file}:{line}: {message}" + f"\n    {source}" * bool(source)
        if (node := scope.current_origin()) and f'"{node}"' not in message:
            message = f'in "{node}", {message}'
        located = (type(error) if isinstance(error, Error) else otherwise)(message)
        vars(located)["is_located"] = True
        raise located from error
