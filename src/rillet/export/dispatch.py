"""One library that holds code for several x86-64 levels. `NAME_init` chooses, and notes its choice in the memory."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

from rillet.codegen.llvm.builder import Builder, Module, Value
from rillet.codegen.llvm.units import include
from rillet.export import cpuid
from rillet.export.calls import Library
from rillet.graph import I32, DType

_DESCRIPTION = "any x86-64 processor. It uses AVX2 or AVX-512 where it finds them"


def dispatching(levels: Sequence[Library]) -> Library:
    """The levels come best first, and the last runs anywhere. They have one signature and one `Constants`."""
    modules, name = [level.generated.module for level in levels], levels[0].signature.name
    module = Module(replace(cpuid.baseline(modules[-1].target), description=_DESCRIPTION))
    memory = copy.copy(max((level.memory for level in levels), key=lambda memory: memory.size))
    choice = memory.reserve(I32.itemsize)
    for level in modules:
        assert level.public == modules[0].public
        include(module, level, _prefix(level))
    for function, (parameters, result) in modules[0].public.items():
        with module.function(function, parameters, result, public=True) as k:
            if function == f"{name}_memory_size":
                assert result
                k.finish(k.value(memory.size, result))
                continue
            slot = k.offset(k.arguments[0], choice)
            if function == f"{name}_init":
                k.store(slot, _best(k, modules))
            chosen = k.load(slot, I32)
            for number, level in enumerate(modules[:-1]):
                with k.when(chosen.equal(number)):
                    _forward(k, _prefix(level) + function, result)
            _forward(k, _prefix(modules[-1]) + function, result)
    return levels[0]._replace(generated=replace(levels[0].generated, module=module), memory=memory)


def _prefix(level: Module) -> str:
    return f"{level.target.name}."


def _best(k: Builder, levels: Sequence[Module]) -> Value:
    best = k.variable(len(levels) - 1, I32)
    for number, level in enumerate(levels[:-1]):
        with k.when(best.get() > number), k.when(cpuid.runs(k, level.target) > 0):
            best.set(number)
    return best.get()


def _forward(k: Builder, function: str, result: DType | None) -> None:
    if result is None:
        k.call(k.address_of(function), *k.arguments)
        k.finish()
    else:
        k.finish(k.call_for(result, k.address_of(function), *k.arguments))
