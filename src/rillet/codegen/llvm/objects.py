"""LLVM IR to an object file."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from rillet.codegen.llvm.builder import Module
from rillet.support.interrupts import shielded, shielded_map
from rillet.target.machines import target_machine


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
    with target_machine(module.target) as machine, llvm.create_context() as context:  # noqa: SIM117
        with _optimised(module, machine, context) as parsed:
            return emit(machine, parsed)


def _object_of(machine: Any, parsed: Any) -> bytes:
    """`machine.emit_object(parsed)`, but outside the one lock that llvmlite holds during every call.

    LLVM lets threads work at once if each has its own context and target machine, as these do.
    """
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with ffi.OutputString() as error:
        buffer = getattr(locked, "_cfn", locked)(machine, parsed, True, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def compile_object(module: Module) -> bytes:
    return compile_objects([module], threads=1)[0]


def compile_objects(
    modules: Sequence[Module], threads: int, meanwhile: Callable[[], None] = lambda: None
) -> list[bytes]:
    return shielded_map(partial(_emitted, emit=_object_of), modules, threads, meanwhile)


def compile_assembly(module: Module) -> str:
    return str(shielded(lambda: _emitted(module, llvm.TargetMachine.emit_assembly)))
