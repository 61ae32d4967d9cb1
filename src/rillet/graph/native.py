"""An operator's body in C."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rillet.graph.dims import Expr
from rillet.graph.errors import CompileError

_LOADED = "ucrtbase" if sys.platform == "win32" else None
"""Where a function with no library is looked for. Windows has no handle for the whole process."""
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_POINTER: Any = ctypes.CFUNCTYPE(None).__base__  # of every ctypes function, and has no public name
_SCALARS = np.float32, np.float64, np.int32, np.uint32, np.int64, np.uint64


@dataclass(frozen=True, eq=False)
class CFunction:
    """`void function(inputs..., outputs..., arguments...)`, with a pointer to each dense, row-major tensor.

    `function` is a symbol in `library` or else in this process, an address, or a ctypes function.
    An int or a size among the `arguments` is an int64_t, a float is a double, and a NumPy scalar keeps its type.
    """

    function: Any
    arguments: Sequence[Any] = ()
    library: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        function = self.function
        is_symbol = isinstance(function, str) and _IDENTIFIER.fullmatch(function)
        if not (is_symbol or isinstance(function, _POINTER) or (type(function) is int and function > 0)):
            raise CompileError(f"a CFunction is a C identifier, an address or a ctypes function, not {function!r}.")
        object.__setattr__(self, "arguments", tuple(map(_scalar, self.arguments)))

    @property
    def symbol(self) -> str | None:
        name = self.function if isinstance(self.function, str) else getattr(self.function, "__name__", "")
        return name if _IDENTIFIER.fullmatch(name) else None

    def address(self, node: str) -> int:
        function = self.function
        if isinstance(function, str):
            try:
                function = ctypes.CDLL(_LOADED if self.library is None else os.fspath(self.library))[function]
            except (OSError, AttributeError) as error:
                raise CompileError(
                    f'"{node}": cannot find the C function {function} ({error}). '
                    "Give CFunction the path of its shared library in library=."
                ) from None
        if not (address := ctypes.cast(function, ctypes.c_void_p).value):
            raise CompileError(f'"{node}": its C function is a null pointer.')
        return address


def _scalar(argument: Any) -> Any:
    if isinstance(argument, (Expr, *_SCALARS)):
        return argument
    if isinstance(argument, int | float):
        return np.float64(argument) if isinstance(argument, float) else int(argument)
    raise CompileError(
        f"a CFunction's arguments are sizes, Python numbers, and NumPy scalars of 32 or 64 bits, not {argument!r}."
    )
