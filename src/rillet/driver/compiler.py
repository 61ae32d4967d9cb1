"""Executables for one model and one set of options: from the disk cache, or else compiled and put there."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from rillet.codegen.cpu.entry import Options, Tables
from rillet.codegen.generate import Interface
from rillet.codegen.ir.buffers import Persistent, Positions, View
from rillet.codegen.lower.state import StateBlock
from rillet.driver import cache
from rillet.graph import Array, CompileError, Graph
from rillet.runtime.building import building
from rillet.runtime.executable import Executable

_CLASSES = Interface, Tables, StateBlock, View, Persistent, Positions
"""What an interface is made of. One that holds anything else, such as a host operator, is not stored."""


@dataclass(frozen=True)
class Compiler:
    model: str
    """A digest of all that decides the model's graphs."""
    options: Options

    def general(self, build: Callable[[], Graph]) -> Executable:
        def find() -> Executable:
            return self._fetch(["general"]) or self._keep(["general"], Executable.compile(build(), self.options))

        return building(CompileError, find)

    def specialised(
        self, feeds: Mapping[str, Array], build: Callable[[Mapping[str, Array]], tuple[Graph, frozenset[str]]]
    ) -> tuple[Executable, frozenset[str]]:
        """For just these shapes, and for the values of the inputs that `build` names."""
        shapes = [(name, x.dtype.name, x.shape) for name, x in feeds.items()]

        def key(values: frozenset[str]) -> list[object]:
            return [shapes, *((name, hashlib.sha256(feeds[name].tobytes()).digest()) for name in sorted(values))]

        # Which values matter can depend on the values themselves. A wrong guess is only a miss.
        hint = "values", self.model, shapes
        values = cache.fetch(hint) or frozenset()
        if executable := self._fetch(key(values)):
            return executable, values
        graph, values = build(feeds)
        cache.store(hint, values)
        return self._keep(key(values), Executable.compile(graph, self.options)), values

    def _fetch(self, key: Sequence[object]) -> Executable | None:
        found = cache.fetch(("code", self, *key), _CLASSES)
        if found is None:
            return None
        code, weights, interface = found
        return Executable(code, weights, interface, self.options)

    def _keep(self, key: Sequence[object], executable: Executable) -> Executable:
        if not self.options.timed:
            # A run tells the address of a late output, so its buffer is of no interest.
            late = {i: replace(view, buffer=Positions()) for i, view in executable.interface.late.items()}
            parts = executable.code, executable.weights, replace(executable.interface, late=late)
            cache.store(("code", self, *key), parts, _CLASSES)
        return executable
