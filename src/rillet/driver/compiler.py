"""Executables for one model and one set of options: from the disk cache, or else compiled and put there."""

from __future__ import annotations

import gc
import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache as once
from typing import NamedTuple

from rillet.codegen.cpu.bridge import bridge_module
from rillet.codegen.llvm.objects import compile_object
from rillet.codegen.options import Options
from rillet.driver import cache, weight_store
from rillet.driver.weight_store import Stored
from rillet.graph import Array, CompileError, Graph
from rillet.runtime.bridge import Bridge
from rillet.runtime.building import building
from rillet.runtime.executable import Executable
from rillet.runtime.linking import Library
from rillet.support.memory import return_freed_memory
from rillet.target.abi import Interface, Layout, StateBlock, Tables
from rillet.target.host import runnable_targets

MANY_BYTES = 16 << 20
"""Of weights: enough for a second copy to matter."""

_CLASSES = Interface, Tables, StateBlock, Layout
"""What an interface is made of. One that holds anything else, such as a host operator, is not stored."""


class Compiled(NamedTuple):
    """One graph's code and weights."""

    objects: list[bytes]
    weights: Array
    interface: Interface
    shared: Stored = Stored([], [])
    warning: str | None = None
    """Only a program with host operators has one, and those are never stored."""

    def load(self, options: Options) -> Executable:
        return Executable(
            Library(self.objects, options.target), self.weights, self.interface, bridge(), self.shared.arrays
        )


def compile_graph(graph: Graph, options: Options) -> Compiled:
    from rillet.driver.host_work import complaint_about_host  # a warm start does without these
    from rillet.driver.kernels import machine_code
    from rillet.driver.pipeline import generate

    generated = generate(graph, options)
    module, weights, unstored, interface = generated.module, generated.weights, generated.shared, generated.interface
    warning = complaint_about_host(generated.program) if interface.host_nodes else None
    del graph, generated
    stored: list[Stored] = []
    is_heavy = weights.nbytes + sum(weight.bytes for weight in unstored) > MANY_BYTES

    def store_weights() -> None:
        stored.append(weight_store.store(unstored))
        unstored.clear()
        if is_heavy:
            gc.collect()  # nodes form cycles, which would keep their weights
            return_freed_memory()

    objects = machine_code(module, meanwhile=store_weights)
    return Compiled(objects, weights, interface, stored[0], warning)


def executable_of(graph: Graph, options: Options) -> Executable:
    """Compiled anew. Only kernels with the very same IR may come from the cache."""
    return compile_graph(graph, options).load(options)


@once
def bridge() -> Bridge:
    """It is compiled in every process, since it holds that process's addresses."""
    target = list(runnable_targets().values())[-1]
    return building(CompileError, lambda: Bridge.load(Library(compile_object(bridge_module(target)), target)))


@dataclass(frozen=True)
class Compiler:
    model: str
    """A digest of all that decides the model's graphs."""
    options: Options

    def general(self, build: Callable[[], Graph]) -> Executable:
        def find() -> Executable:
            return self._fetch(["general"]) or self._keep(["general"], compile_graph(build(), self.options))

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
        return self._keep(key(values), compile_graph(graph, self.options)), values

    def _fetch(self, key: Sequence[object]) -> Executable | None:
        if (found := cache.fetch(("code", self, *key), _CLASSES)) is None:
            return None
        objects, weights, interface, extents = found
        if (shared := weight_store.fetch(extents)) is None:
            return None
        return Compiled(objects, weights, interface, Stored(shared, extents)).load(self.options)

    def _keep(self, key: Sequence[object], compiled: Compiled) -> Executable:
        objects, weights, interface, shared, warning = compiled
        if warning:
            warnings.warn(warning, RuntimeWarning, stacklevel=1)
        if shared.extents is not None:
            cache.store(("code", self, *key), (objects, weights, interface, shared.extents), _CLASSES)
        return compiled.load(self.options)
