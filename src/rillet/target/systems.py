"""The systems that a library can be exported for, by the names that users give them."""

from __future__ import annotations

from dataclasses import replace

from rillet.graph import CompileError
from rillet.target.processors import CORTEX_M7, LEVELS, WASM, Target, host_target

_LEVELS = {level.name: level for level in LEVELS}
_X86_LINUX, _ARM_LINUX = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

TARGETS = {
    "x86_64-linux-gnu": replace(_LEVELS["sse2"], triple=_X86_LINUX),
    "x86_64-linux-gnu+avx2": replace(_LEVELS["avx2"], triple=_X86_LINUX),
    "x86_64-linux-gnu+avx512": replace(_LEVELS["avx512"], triple=_X86_LINUX),
    "aarch64-linux-gnu": replace(_LEVELS["neon"], triple=_ARM_LINUX),
    "aarch64-linux-gnu+dotprod": replace(_LEVELS["neon"], triple=_ARM_LINUX, features="+dotprod"),
    "aarch64-apple-darwin": replace(
        _LEVELS["neon"], triple="arm64-apple-macosx11.0.0", cpu="apple-m1", features="+dotprod"
    ),
    "wasm32": replace(WASM, triple="wasm32-unknown-unknown"),
    "cortex-m7": replace(CORTEX_M7, triple="thumbv7em-unknown-none-eabihf"),
}

_NEEDS = {
    "sse2": "any x86-64 processor",
    "avx2": "x86-64-v3 (AVX2, FMA, F16C, BMI1 and BMI2)",
    "avx512": "x86-64-v4 (AVX2, and AVX-512 F, BW, CD, DQ and VL)",
    "neon": "64-bit Arm",
    "wasm": "WebAssembly with 128-bit SIMD",
    "cortex-m7": "Cortex-M7 with the double-precision FPU (FPv5-D16) turned on, and the hard-float ABI",
}
_DOT_EXTENSIONS = {"avx512": "avx512vnni", "avx2": "avxvnni", "neon": "dotprod"}


def target_named(name: str) -> Target:
    if name == "host":
        return _like_host()
    if not isinstance(name, str) or name not in TARGETS:
        raise CompileError(f"cannot export for {name!r}. The targets are host, {', '.join(TARGETS)}.")
    return TARGETS[name]


def _like_host() -> Target:
    """Of all that this processor has, only what a header can state: its level, and its dot products."""
    host = host_target()
    features = ",".join(f"+{extension}" for extension in extensions_of(host))
    return replace(_LEVELS[host.name], triple=host.triple, features=features)


def extensions_of(target: Target) -> list[str]:
    """Those that it uses beyond its level."""
    extension = _DOT_EXTENSIONS.get(target.name)
    return [extension] if extension and f"+{extension}" in target.features.split(",") else []


def needs_of(target: Target) -> str:
    """In words."""
    level = "Apple M1 or later" if target.cpu == "apple-m1" else _NEEDS[target.name]
    return " with ".join([level, *extensions_of(target)])
