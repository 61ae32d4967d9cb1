"""The processor that this process runs on."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from rillet.graph import CompileError
from rillet.support.interrupts import shielded
from rillet.target.processors import LEVELS, X86_64, Target


@cache
def runnable_targets() -> dict[str, Target]:
    """The levels that this machine can execute, best first. The best uses all that the processor has."""
    return {level.name: level for level in shielded(_runnable_levels)}


def _runnable_levels() -> list[Target]:
    triple = llvm.get_process_triple()
    architecture = triple.split("-")[0].replace("arm64", "aarch64")
    levels = [replace(level, triple=triple) for level in LEVELS if level.architecture.name == architecture]
    if not levels:
        raise CompileError(f"cannot generate code for {architecture}: rillet runs on x86-64 and 64-bit Arm.")
    if levels[0].architecture == X86_64:
        features = llvm.get_host_cpu_features()
        best, *others = (level for level in levels if all(map(features.get, level.needs)))
        return [replace(best, cpu=llvm.get_host_cpu_name(), features=features.flatten()), *others]
    with suppress(RuntimeError):  # LLVM cannot read them on every system
        if llvm.get_host_cpu_features().get("dotprod"):
            return [levels[0].with_extensions("dotprod")]
    return levels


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
    levels = [replace(level, triple=host.triple) for level in LEVELS if level.architecture == host.architecture]
    extended = ((level.with_extensions(*(dot.extension for dot in level.possible_dots)), level) for level in levels)
    return list(dict.fromkeys(target for pair in extended for target in pair))


def stand_ins(target: Target) -> list[Target]:
    """The portable targets that this host can run in place of its `target`. `RILLET_CPU` allows only its own level."""
    levels = [target.name] if os.environ.get("RILLET_CPU", "").strip() else list(runnable_targets())
    features = set(target.features.split(","))
    return [
        x for x in portable_targets() if x.name in levels and features.issuperset(filter(None, x.features.split(",")))
    ]
