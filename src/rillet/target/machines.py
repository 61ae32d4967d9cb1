"""A target as LLVM's `TargetMachine`. Call this only inside `shielded`."""

from __future__ import annotations

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from rillet.target.processors import Target


def target_machine(target: Target) -> Any:
    _initialise(is_foreign=target.triple.partition("-")[0] != llvm.get_process_triple().partition("-")[0])
    relocation = "pic" if target.conventions.is_position_independent else "static"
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
