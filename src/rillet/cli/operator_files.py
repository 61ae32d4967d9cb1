"""The Python files that `--ops` names."""

import linecache
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

from rillet.graph import Error, LoadError
from rillet.tracing.operators import Operator


def read_operators(paths: Sequence[str]) -> list[Operator]:
    """Those that the files have at top level, whether defined there or imported."""
    operators = []
    for number, path in enumerate(dict.fromkeys(map(os.path.expanduser, paths))):
        names = vars(_run(path, f"_operator_file_{number}"))
        found = [value for value in names.values() if isinstance(value, Operator)]
        if not found:
            raise LoadError(f'"{path}" has no operator at top level. Put @rillet.op("domain::Type") on a function.')
        operators += found
    return operators


def _run(path: str, name: str) -> ModuleType:
    """It can import its neighbours, like a script, but it is not `__main__`."""
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise LoadError(f'cannot read "{path}": {error.strerror}. --ops takes a Python file.') from None
    module = sys.modules[name] = ModuleType(name)  # dataclasses look for it there
    module.__file__ = path
    sys.path.append(str(Path(path).resolve().parent))  # last, so that no neighbour hides a library
    linecache.checkcache(path)
    try:
        with redirect_stdout(sys.stderr):  # stdout may carry JSON or PCM
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise LoadError(_located(error, path)) from None
    return module


def _located(error: BaseException, path: str) -> str:
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == path]
    cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and not lines:
        lines, cause = [error.lineno] if error.lineno else [], f"{type(error).__name__}: {error.msg}"
    if not lines:
        return f"{path}: {cause}"
    source = linecache.getline(path, lines[-1]).strip()
    return f"{path}:{lines[-1]}: {cause}" + f"\n    {source}" * bool(source)
