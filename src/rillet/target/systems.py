"""The systems that a library can be exported for, by the names that users give them."""

from __future__ import annotations

from dataclasses import replace

from rillet.graph import CompileError
from rillet.target.host import host_target
from rillet.target.processors import AVX2, AVX512, CORTEX_M7, LEVELS, NEON, SSE2, WASM, Target

_X86_LINUX, _ARM_LINUX = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_NEON_WITH_DOTS = NEON.with_extensions("dotprod")

TARGETS = {
    "x86_64-linux-gnu": replace(SSE2, triple=_X86_LINUX),
    "x86_64-linux-gnu+avx2": replace(AVX2, triple=_X86_LINUX),
    "x86_64-linux-gnu+avx512": replace(AVX512, triple=_X86_LINUX),
    "aarch64-linux-gnu": replace(NEON, triple=_ARM_LINUX),
    "aarch64-linux-gnu+dotprod": replace(_NEON_WITH_DOTS, triple=_ARM_LINUX),
    "aarch64-apple-darwin": replace(
        _NEON_WITH_DOTS, triple="arm64-apple-macosx11.0.0", cpu="apple-m1", description="Apple M1 or later"
    ),
    "wasm32": replace(WASM, triple="wasm32-unknown-unknown"),
    "cortex-m7": replace(CORTEX_M7, triple="thumbv7em-unknown-none-eabihf"),
}


def target_named(name: str) -> Target:
    if name == "host":  # of all that this processor has, only what a header can state: its level and its dot products
        host = host_target()
        level = next(level for level in LEVELS if level.name == host.name)
        return replace(level.with_extensions(*host.extensions), triple=host.triple)
    if not isinstance(name, str) or name not in TARGETS:
        raise CompileError(f"cannot export for {name!r}. The targets are host, {', '.join(TARGETS)}.")
    return TARGETS[name]
