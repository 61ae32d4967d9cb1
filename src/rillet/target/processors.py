"""The processors that code is generated for, as far as the generators care."""

from __future__ import annotations

import dataclasses
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from rillet.graph import CompileError, DType
from rillet.graph.facts import dtype_named
from rillet.support.interrupts import shielded


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    cpu: str
    """LLVM's name for the processor."""
    needs: tuple[str, ...]
    """LLVM's names for the extensions that define this level."""
    vector_bytes: int
    registers: int
    has_fma: bool
    triple: str = ""
    features: str = ""
    flushes_denormals: bool = True
    """Whether generated code runs in the processor's mode that counts them as zero."""

    @property
    def pointer_bytes(self) -> int:
        """Frames, records and tables of arrays give every pointer 8 bytes even so."""
        return 4 if self.architecture in ("wasm32", "arm") else 8

    def alignment(self, dtype: DType) -> int:
        """What loads and stores count on. Only 32-bit Arm cannot move a float at any address."""
        return dtype.itemsize if self.architecture == "arm" and dtype.kind == "f" else 1

    @property
    def has_rounding(self) -> bool:
        """Whether floor, ceil and round are instructions."""
        return self.name != "sse2"

    @property
    def converts_float16(self) -> bool:
        return self.name in ("avx512", "avx2", "neon")

    @property
    def dot_operand(self) -> DType | None:
        """What the best exact dot instruction multiplies int8 weights by, if there is one."""
        extensions = self.features.split(",")
        if self.architecture == "x86_64":
            has_vnni = ("+avx512vnni" if self.name == "avx512" else "+avxvnni") in extensions
            return dtype_named("u8" if has_vnni else "i16")
        return dtype_named("i8") if "+dotprod" in extensions else None

    def lanes(self, dtype: DType) -> int:
        """Elements narrower than 32 bits are given 32-bit lanes, since kernels mix them with floats."""
        return max(1, self.vector_bytes // max(4, dtype.itemsize))


LEVELS = (
    Target("avx512", "x86_64", "x86-64-v4", ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"), 64, 32, True),
    Target("avx2", "x86_64", "x86-64-v3", ("avx2", "fma", "f16c", "bmi2"), 32, 16, True),
    Target("sse2", "x86_64", "x86-64", (), 16, 16, False),
    Target("neon", "aarch64", "generic", (), 16, 32, True),
)
"""Those that rillet itself runs on."""
WASM = Target(
    "wasm",
    "wasm32",
    "mvp",
    (),
    16,
    16,
    False,
    features="+simd128,+sign-ext,+nontrapping-fptoint",
    flushes_denormals=False,
)
CORTEX_M7 = Target("cortex-m7", "arm", "cortex-m7", (), 4, 32, True)


@cache
def runnable_targets() -> dict[str, Target]:
    """The levels that this machine can execute, best first. The best uses all that the processor has."""
    return shielded(_detect_targets)


def _detect_targets() -> dict[str, Target]:
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    architecture = triple.split("-")[0].replace("arm64", "aarch64")
    features = llvm.get_host_cpu_features() if architecture == "x86_64" else None
    levels = [
        dataclasses.replace(level, triple=triple)
        for level in LEVELS
        if level.architecture == architecture and (features is None or all(map(features.get, level.needs)))
    ]
    if not levels:
        raise CompileError(f"cannot generate code for {architecture}: rillet runs on x86-64 and 64-bit Arm.")
    if features is not None:
        levels[0] = dataclasses.replace(levels[0], cpu=llvm.get_host_cpu_name(), features=features.flatten())
    else:
        with suppress(RuntimeError):  # LLVM cannot read them on every system
            if llvm.get_host_cpu_features().get("dotprod"):
                levels[0] = dataclasses.replace(levels[0], features="+dotprod")
    return {level.name: level for level in levels}


def host_target() -> Target:
    """The best level, or the one that `RILLET_CPU` names."""
    runnable = runnable_targets()
    name = os.environ.get("RILLET_CPU", "").strip().lower() or next(iter(runnable))
    if name not in runnable:
        raise CompileError(f"RILLET_CPU is {name!r}, but this machine runs only {', '.join(runnable)}.")
    return runnable[name]
