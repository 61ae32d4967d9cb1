"""The systems that a library can be exported for, by the names that users give them."""

from __future__ import annotations

from dataclasses import replace

from rillet.graph import CompileError
from rillet.target.conventions import X86_WINDOWS, conventions_of
from rillet.target.host import host_target
from rillet.target.processors import ARMV7, AVX2, AVX512, CORTEX_M4, CORTEX_M7, LEVELS, NEON, SSE2, WASM, Target

_X86_SYSTEMS = {
    "x86_64-linux-gnu": "x86_64-unknown-linux-gnu",
    # MinGW's flavour has MSVC's calling convention and file format, but does not refer to MSVC's `_fltused`.
    "x86_64-pc-windows-msvc": f"{X86_WINDOWS}-gnu",
    "x86_64-apple-darwin": "x86_64-apple-macosx10.13.0",
}
_X86_LEVELS = {"": SSE2, "+avx2": AVX2, "+avx512": AVX512}
_ARM_SYSTEMS = {
    "aarch64-linux-gnu": "aarch64-unknown-linux-gnu",
    "aarch64-linux-android": "aarch64-unknown-linux-android21",
}
_ARM_LEVELS = {"": NEON, "+dotprod": NEON.with_extensions("dotprod")}
_CORTEX_M = "thumbv7em-unknown-none-eabihf"


def _on(triple: str, level: Target) -> Target:
    return replace(level, triple=triple, conventions=conventions_of(triple))


TARGETS = {
    **{
        system + suffix: _on(triple, level)
        for systems, levels in ((_X86_SYSTEMS, _X86_LEVELS), (_ARM_SYSTEMS, _ARM_LEVELS))
        for system, triple in systems.items()
        for suffix, level in levels.items()
    },
    "aarch64-apple-darwin": _on(
        "arm64-apple-macosx11.0.0", replace(_ARM_LEVELS["+dotprod"], cpu="apple-m1", description="Apple M1 or later")
    ),
    "aarch64-apple-ios": _on("arm64-apple-ios12.0.0", replace(NEON, cpu="apple-a7")),
    "armv7-linux-gnueabihf": replace(ARMV7, triple="armv7-unknown-linux-gnueabihf"),
    "wasm32": replace(WASM, triple="wasm32-unknown-unknown"),
    "cortex-m4": replace(CORTEX_M4, triple=_CORTEX_M),
    "cortex-m7": replace(CORTEX_M7, triple=_CORTEX_M),
}
DISPATCHING = {f"{system}+dispatch": [system + suffix for suffix in reversed(_X86_LEVELS)] for system in _X86_SYSTEMS}
"""The targets that each of these holds code for, best first."""
NAMES = sorted([*TARGETS, *DISPATCHING], key=lambda name: (not name.startswith("x86_64-linux"), name))


def levels_of(name: str) -> list[str]:
    return DISPATCHING.get(name, [name]) if isinstance(name, str) else [name]


def target_named(name: str) -> Target:
    if name == "host":  # of all that this processor has, only what a header can state: its level and its dot products
        host = host_target()
        level = next(level for level in LEVELS if level.name == host.name)
        triple = f"{X86_WINDOWS}-gnu" if host.triple.startswith(X86_WINDOWS) else host.triple
        return _on(triple, level.with_extensions(*host.extensions))
    if not isinstance(name, str) or name not in TARGETS:
        raise CompileError(f"cannot export for {name!r}. The targets are host, {', '.join(NAMES)}.")
    return TARGETS[name]
