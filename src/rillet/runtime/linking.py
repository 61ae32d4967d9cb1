"""LLVM IR to an object file, and an object file to functions in this process."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import Empty
from typing import Any

import llvmlite.binding as llvm

from rillet.codegen.llvm.builder import Module
from rillet.graph import CompileError
from rillet.support.interrupts import shielded
from rillet.target.processors import Target


def _machine(target: Target) -> Any:
    _initialise(is_foreign=target.triple.partition("-")[0] != llvm.get_process_triple().partition("-")[0])
    relocation = "pic" if target.pointer_bytes == 8 else "static"  # the others have no shared libraries
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc=relocation, codemodel="small", jit=True
    )


@cache
def _initialise(*, is_foreign: bool) -> None:
    """Registering every back end touches 10 MB of LLVM."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if is_foreign:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


def _optimised(module: Module, machine: Any, context: Any) -> Any:
    parsed = llvm.parse_assembly(str(module), context)
    parsed.triple, parsed.data_layout = module.target.triple, str(machine.target_data)
    parsed.verify()
    # The builder has already shared and hoisted, so variables only need to become registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return parsed


def _emitted(module: Module, emit: Callable[[Any, Any], Any]) -> Any:
    # A context of its own frees the module's types and constants with it.
    with _machine(module.target) as machine, llvm.create_context() as context:  # noqa: SIM117
        with _optimised(module, machine, context) as parsed:
            return emit(machine, parsed)


def compile_object(module: Module) -> bytes:
    return bytes(shielded(lambda: _emitted(module, llvm.TargetMachine.emit_object)))


def compile_assembly(module: Module) -> str:
    return str(shielded(lambda: _emitted(module, llvm.TargetMachine.emit_assembly)))


class Library:
    """An object file loaded into this process. Its code is freed when the library is."""

    def __init__(self, code: bytes, target: Target) -> None:
        self._addresses: dict[str, int] = {}
        shielded(lambda: self._load(code, target))

    def _load(self, code: bytes, target: Target) -> None:
        _require_executable_memory()
        # Code reaches its constants by 32-bit offsets. llvmlite's memory manager maps all of an object's sections as
        # one block, while LLVM's maps each apart, at any distance.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target), use_lmm=True)
        weakref.finalize(self, _unload, self._engine).atexit = False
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
