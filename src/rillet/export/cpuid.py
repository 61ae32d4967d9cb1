"""Code that asks an x86-64 processor, and its system, whether they run a target's instructions."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from rillet.codegen.llvm.assembly import machine_function
from rillet.codegen.llvm.builder import Builder, Module, Value
from rillet.codegen.llvm.units import include
from rillet.graph import I32, I64
from rillet.target.processors import SSE2, Target

_EAX, _ECX, _EBX = 0, 1, 3  # as instructions number them


class _Word(NamedTuple):
    """One register of an answer of `cpuid`."""

    leaf: int
    subleaf: int
    register: int


_LAST_LEAF, _BASIC = _Word(0, 0, _EAX), _Word(1, 0, _ECX)
_LATER, _EXTENDED = _Word(7, 0, _EBX), _Word(0x8000_0001, 0, _ECX)
_V3: dict[_Word, tuple[int, ...]] = {
    _BASIC: (0, 9, 12, 13, 19, 20, 22, 23, 27, 28, 29),  # SSE3 to SSE4.2, FMA, CX16, MOVBE, POPCNT, OSXSAVE, AVX, F16C
    _LATER: (3, 5, 8),  # BMI1, AVX2, BMI2
    _EXTENDED: (0, 5),  # LAHF, LZCNT
}
_BITS: dict[str, dict[_Word, tuple[int, ...]]] = {
    "avx2": _V3,
    "avx512": _V3 | {_LATER: (*_V3[_LATER], 16, 17, 28, 30, 31)},  # F, DQ, CD, BW, VL
    "avx512vnni": {_Word(7, 0, _ECX): (11,)},
    "avxvnni": {_Word(7, 1, _EAX): (4,)},
}
"""By level and by extension. The levels are the psABI's x86-64-v3 and v4."""
_SAVED_STATE = {"avx2": 0b110, "avx512": 0b1110_0110}
"""The bits of XCR0 by which the system says that it saves a level's registers."""


def baseline(target: Target) -> Target:
    """The same system, on any x86-64 processor."""
    return replace(SSE2, triple=target.triple, conventions=target.conventions)


def define_is_supported(module: Module, name: str) -> None:
    plain = Module(baseline(module.target))
    with plain.function(f"{name}_is_supported", [], I32, public=True) as k:
        k.finish(runs(k, module.target))
    include(module, plain)


def runs(k: Builder, target: Target) -> Value:
    """An int32: 1 if this machine runs code for `target`, and else 0."""
    if target.name not in _SAVED_STATE:
        return k.value(1, I32)
    name = f"rillet.runs_{target.name}"
    with k.module.function(name, [], I32) as asking:
        for condition in _conditions(asking, target):
            with asking.when(~condition):
                asking.finish(asking.value(0, I32))
        asking.finish(asking.value(1, I32))
    return k.call_for(I32, k.address_of(name))


def _conditions(k: Builder, target: Target) -> Iterator[Value]:
    """Each may be asked only once those before it hold: `xgetbv` traps without OSXSAVE."""
    yield _ask(k, _LAST_LEAF) >= _LATER.leaf
    for feature in (target.name, *target.extensions):
        for word, bits in _BITS[feature].items():
            mask = sum(1 << bit for bit in bits)
            yield (_ask(k, word) & mask).equal(mask)
    state = _SAVED_STATE[target.name]
    yield (k.call_for(I64, "llvm.x86.xgetbv", k.value(0, I32)) & state).equal(state)


def _ask(k: Builder, word: _Word) -> Value:
    """The function changes only registers that both System V and Windows let it."""
    name = "rillet.cpuid_{:x}_{}_{}".format(*word)
    code = [
        b"\x49\x89\xd8",  # mov r8, rbx
        struct.pack("<BIBI", 0xB8, word.leaf, 0xB9, word.subleaf),  # mov eax, leaf; mov ecx, subleaf
        b"\x0f\xa2",  # cpuid
        bytes([0x89, 0xC0 | word.register << 3]),  # mov eax, register
        b"\x4c\x89\xc3\xc3",  # mov rbx, r8; ret
    ]
    k.module.definitions[name] = machine_function(name, "i32", b"".join(code))
    return k.call_for(I32, k.address_of(name))
