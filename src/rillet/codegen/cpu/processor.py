"""The few things that each architecture spells its own way."""

from __future__ import annotations

from rillet.codegen.llvm.builder import Builder, Value
from rillet.graph import I32, I64


def enter_float_mode(k: Builder) -> Value:
    """Flush denormals or keep them, as the target says and whatever the caller does. Gives the mode to restore."""
    mode, flush = float_mode(k), k.target.architecture.flush_bits
    set_float_mode(k, mode | flush if k.target.flushes_denormals else mode & ~flush)
    return mode


def float_mode(k: Builder) -> Value:
    match k.target.architecture.name:
        case "x86_64":
            slot = k.scratch(1, I32)
            k.call("llvm.x86.sse.stmxcsr", slot)
            return k.load(slot, I32)
        case "aarch64":
            return k.call_for(I64, "llvm.aarch64.get.fpcr")
        case "arm":
            return k.call_for(I32, "llvm.arm.get.fpscr")
    return k.value(0)  # WebAssembly has no modes


def set_float_mode(k: Builder, mode: Value) -> None:
    match k.target.architecture.name:
        case "x86_64":
            slot = k.scratch(1, I32)
            k.store(slot, mode)
            k.call("llvm.x86.sse.ldmxcsr", slot)
        case "aarch64":
            k.call("llvm.aarch64.set.fpcr", mode)
        case "arm":
            k.call("llvm.arm.set.fpscr", mode)


def pause(k: Builder) -> None:
    """One turn of a spin loop."""
    if k.target.architecture.name == "x86_64":
        k.call("llvm.x86.sse2.pause")
    else:
        k.call("llvm.aarch64.isb", k.value(15, I32))


def clock(k: Builder) -> Value:
    """A counter that ticks at a steady rate. It stands still on the targets that are only exported to."""
    counter = k.target.architecture.clock
    return k.call_for(I64, counter) if counter else k.value(0)
