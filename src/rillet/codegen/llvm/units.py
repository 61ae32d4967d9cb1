"""A module cut into units that compile apart: one for each kernel, and a root that calls them.

A unit is named by a digest of its IR, so equal kernels have one name in any model. A kernel's unit is complete in
itself, with its own copy of whatever it calls. So an object of several kernels loads beside any root.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rillet.codegen.llvm.builder import Module
from rillet.target.processors import Target

_GLOBAL = re.compile(r"@([\w.]+)")


@dataclass(frozen=True)
class Unit:
    name: str
    parts: Mapping[str, str]
    """The IR of each function and datum that it defines or declares."""

    @property
    def size(self) -> int:
        return sum(map(len, self.parts.values()))


def split(module: Module) -> tuple[Unit, list[Unit]]:
    """The root, and the distinct kernels."""
    parts = module.definitions | module.declarations
    kernels = {name: _kernel(name, parts) for name in module.kernels}
    root: dict[str, str] = {}
    for name, text in module.definitions.items():
        if name not in kernels:
            root[name] = _calling_from_afar(text, kernels)
    distinct = {kernel.name: kernel for kernel in kernels.values()}
    for name in distinct:
        root[name] = f"declare void @{name}()\n@{name}.address = internal global ptr @{name}"
    root |= module.declarations
    return Unit(_digest(root.values()), root), list(distinct.values())


def joined(units: Sequence[Unit], target: Target) -> Module:
    module = Module(target)
    module.definitions = {name: text for unit in units for name, text in unit.parts.items()}
    return module


def include(module: Module, other: Module, prefix: str = "") -> None:
    """Add the functions of `other`, as code for its own processor. With a prefix to their names, none is public."""
    parts = other.definitions | other.declarations
    own = {name for name, text in parts.items() if not text.startswith("declare ")}
    attributes = f'{other.attributes} "target-cpu"="{other.target.cpu}" "target-features"="{other.target.features}"'
    for name, text in parts.items():
        text = _GLOBAL.sub(lambda found: f"@{prefix * (found[1] in own)}{found[1]}", text)
        if prefix and name in other.public:
            text = text.replace("define ", "define internal ", 1)
        if name in other.definitions:
            module.definitions[prefix + name] = text.replace(") #0 {", f") {attributes} {{", 1)
        else:
            module.declarations[prefix * (name in own) + name] = text


def _kernel(name: str, parts: Mapping[str, str]) -> Unit:
    head, rest = parts[name].split(f"@{name}(", 1)
    needed, pending = dict[str, str](), [rest]
    while pending:
        for other in dict.fromkeys(_GLOBAL.findall(pending.pop())):
            if other in parts and other not in needed:
                needed[other] = parts[other]
                pending.append(parts[other])
    symbol = _digest([head, rest, *needed.values()])
    return Unit(symbol, {symbol: f"{head.replace('internal ', '')}@{symbol}({rest}", **needed})


def _calling_from_afar(function: str, kernels: Mapping[str, Unit]) -> str:
    """Objects are mapped at any distance from each other, so a kernel is reached through a pointer that holds it."""
    lines, numbers = [], itertools.count()

    def loaded(found: re.Match[str]) -> str:
        if found[1] not in kernels:
            return found[0]
        pointer = f"%far{next(numbers)}"
        lines.append(f"{pointer} = load ptr, ptr @{kernels[found[1]].name}.address")
        return pointer

    for line in function.split("\n"):
        lines.append(_GLOBAL.sub(loaded, line) if "@" in line else line)
    return "\n".join(lines)


def _digest(texts: Iterable[str]) -> str:
    return "k" + hashlib.sha256("\n".join(texts).encode()).hexdigest()[:32]
