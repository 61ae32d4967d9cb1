"""LLVM IR to an object file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from rillet.codegen.llvm.builder import Module
from rillet.support.interrupts import shielded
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


def compile_object(module: Module) -> bytes:
    return bytes(shielded(lambda: _emitted(module, llvm.TargetMachine.emit_object)))


def compile_assembly(module: Module) -> str:
    return str(shielded(lambda: _emitted(module, llvm.TargetMachine.emit_assembly)))
