"""An object file as functions in this process."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty
from typing import Any

import llvmlite.binding as llvm

from rillet.graph import CompileError
from rillet.support.interrupts import shielded
from rillet.target.machines import target_machine
from rillet.target.processors import Target


class Library:
    """An object file, or several that refer to each other, loaded into this process. The code is freed with it."""

    def __init__(self, code: bytes | Sequence[bytes], target: Target) -> None:
        self._addresses: dict[str, int] = {}
        shielded(lambda: self._load([code] if isinstance(code, bytes) else code, target))

    def _load(self, objects: Sequence[bytes], target: Target) -> None:
        _require_executable_memory()
        # Code reaches its constants by 32-bit offsets. llvmlite's memory manager maps all of an object's sections as
        # one block, while LLVM's maps each apart, at any distance.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target), use_lmm=True)
        weakref.finalize(self, _unload, self._engine).atexit = False
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        if function not in self._addresses:
            self._addresses[function] = shielded(lambda: int(self._engine.get_function_address(function)))
        assert self._addresses[function], f"{function} is not in the library"
        return self._addresses[function]


def _require_executable_memory() -> None:
    """LLVM ignores a failure to make its code executable, and the first call would crash."""
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise CompileError(
            f"this process may not make memory executable ({os.strerror(error.errno or 0)}), so it cannot run "
            "compiled code. Allow that (systemd: MemoryDenyWriteExecute=no; SELinux: execmem), or build the model "
            "ahead of time with model.export() and link it."
        ) from None


def _unload(engine: Any) -> None:
    """The wait is short, since the collector may call this in a thread that holds llvmlite's lock."""
    with suppress(Empty):
        shielded(engine.close, timeout=1)
