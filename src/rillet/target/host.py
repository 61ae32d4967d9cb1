"""The processor that this process runs on."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from rillet.graph import CompileError
from rillet.support.interrupts import shielded
from rillet.target.conventions import X86_WINDOWS, conventions_of
from rillet.target.cores import arm_core
from rillet.target.processors import LEVELS, X86_64, Target

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_PF_ARM_V82_DP = 43


@cache
def runnable_targets() -> dict[str, Target]:
    """The levels that this machine can execute, best first. The best uses all that the processor has."""
    return {level.name: level for level in shielded(_runnable_levels)}


def _runnable_levels() -> list[Target]:
    triple = llvm.get_process_triple()
    architecture = triple.split("-")[0].replace("arm64", "aarch64")
    if triple.startswith(X86_WINDOWS):
        triple = f"{X86_WINDOWS}-elf"  # LLVM's loader cannot be relied on for COFF
    conventions = replace(conventions_of(triple), has_unwind_tables=False)  # nothing unwinds through loaded code
    own = (level for level in LEVELS if level.architecture.name == architecture)
    levels = [replace(level, triple=triple, conventions=conventions) for level in own]
    if not levels:
        raise CompileError(f"cannot generate code for {architecture}: rillet runs on x86-64 and 64-bit Arm.")
    if levels[0].architecture == X86_64:
        features = llvm.get_host_cpu_features()
        best, *others = (level for level in levels if all(map(features.get, level.needs)))
        return [replace(best, cpu=llvm.get_host_cpu_name(), features=features.flatten()), *others]
    return [arm_core(levels[0], llvm.get_host_cpu_name(), has_dots=_has_dot_products())]


def _has_dot_products() -> bool:
    """LLVM does not report them, so the system is asked. Every Mac with an Arm processor has them."""
    if sys.platform == "darwin":
        return True
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_PF_ARM_V82_DP))
    getauxval = getattr(ctypes.CDLL(None), "getauxval", None)  # the BSDs have none
    return bool(getauxval and getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)


def host_target() -> Target:
    """The best level, or the one that `RILLET_CPU` names."""
    runnable = runnable_targets()
    name = os.environ.get("RILLET_CPU", "").strip().lower() or next(iter(runnable))
    if name not in runnable:
        raise CompileError(f"RILLET_CPU is {name!r}, but this machine runs only {', '.join(runnable)}.")
    return runnable[name]


def portable_targets() -> list[Target]:
    """Every level of this machine's architecture, best first: with the extensions that code can use, and then bare."""
    host = next(iter(runnable_targets().values()))
    own = (level for level in LEVELS if level.architecture == host.architecture)
    levels = [replace(level, triple=host.triple, conventions=host.conventions) for level in own]
    extended = ((level.with_extensions(*(dot.extension for dot in level.possible_dots)), level) for level in levels)
    return list(dict.fromkeys(target for pair in extended for target in pair))


def stand_ins(target: Target) -> list[Target]:
    """The portable targets that this host can run in place of its `target`. `RILLET_CPU` allows only its own level."""
    levels = [target.name] if os.environ.get("RILLET_CPU", "").strip() else list(runnable_targets())
    features = set(target.features.split(","))
    return [
        x for x in portable_targets() if x.name in levels and features.issuperset(filter(None, x.features.split(",")))
    ]
