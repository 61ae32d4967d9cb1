"""Executables for one model and one set of options: from the disk cache, or else compiled and put there."""

from __future__ import annotations

import gc
import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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
from rillet.target.host import runnable_targets, stand_ins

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

    def meanwhile() -> None:
        bridge()  # which loading will need
        stored.append(weight_store.store(unstored))
        unstored.clear()
        if is_heavy:
            gc.collect()  # nodes form cycles, which would keep their weights
            return_freed_memory()

    objects = machine_code(module, meanwhile)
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
            if executable := self._fetch(["general"]):
                return executable
            self._check_miss("this model")
            return self._keep(["general"], compile_graph(build(), self.options))

        return building(CompileError, find)

    def specialised(
        self, feeds: Mapping[str, Array], build: Callable[[Mapping[str, Array]], tuple[Graph, frozenset[str]]]
    ) -> tuple[Executable, frozenset[str]]:
        """For just these shapes, and for the values of the inputs that `build` names."""
        values = cache.fetch(self._hint(feeds)) or frozenset()
        if executable := self._fetch(_key_for(feeds, values)):
            return executable, values
        self._check_miss(f"the feeds { {name: list(x.shape) for name, x in feeds.items()} }")
        graph, values = build(feeds)
        cache.store(self._hint(feeds), values)
        return self._keep(_key_for(feeds, values), compile_graph(graph, self.options)), values

    def deploy(
        self, graph: Graph, feeds: Mapping[str, Array] | None = None, values: frozenset[str] = frozenset()
    ) -> None:
        """Store the code for any host that can run it, without loading it. It is general, or just for these feeds."""
        key = "portable code", self, *(["general"] if feeds is None else _key_for(feeds, values))
        objects, weights, interface, shared, _ = building(CompileError, lambda: compile_graph(graph, self.options))
        for node in interface.host_nodes:
            raise CompileError(f'cannot store this model\'s code: "{node.origin}" runs in NumPy. Cut the model there.')
        if feeds is not None:
            cache.store(self._hint(feeds), values)
        if shared.extents is not None:
            cache.store(key, (objects, weights, interface, shared.extents), _CLASSES)
        if cache.fetch(key, _CLASSES) is None:
            raise CompileError(
                "the cache did not keep the code. Set RILLET_CACHE to a folder that you can write, with room."
            )

    def _hint(self, feeds: Mapping[str, Array]) -> Sequence[object]:
        """The key to the inputs whose values matter. Those can depend on the values, but a wrong guess is a miss."""
        return "values", self.model, _key_for(feeds, frozenset())

    def _fetch(self, key: Sequence[object]) -> Executable | None:
        for kind, maker in self._makers():
            found = cache.fetch((kind, maker, *key), _CLASSES)
            if found and (shared := weight_store.fetch(found[-1])) is not None:
                objects, weights, interface, extents = found
                return Compiled(objects, weights, interface, Stored(shared, extents)).load(maker.options)
        return None

    def _makers(self) -> Iterator[tuple[str, Compiler]]:
        """Whose entries will do, best first. Code for fewer threads does only where nothing may be compiled."""
        yield "code", self
        most, targets = self.options.threads, stand_ins(self.options.target)
        for threads in range(most, 0, -1) if _forbids_misses() else [most]:
            for target in targets:
                yield "portable code", replace(self, options=replace(self.options, target=target, threads=threads))

    def _check_miss(self, what: str) -> None:
        if _forbids_misses():
            options = self.options
            raise CompileError(
                f"the cache has no code for {what} on {options.target.name} with threads={options.threads}, and "
                "RILLET_CACHE_MISS is error. Fill it with `rillet compile`, giving the same model and options."
            )

    def _keep(self, key: Sequence[object], compiled: Compiled) -> Executable:
        objects, weights, interface, shared, warning = compiled
        if warning:
            warnings.warn(warning, RuntimeWarning, stacklevel=1)
        if shared.extents is not None:
            cache.store(("code", self, *key), (objects, weights, interface, shared.extents), _CLASSES)
        return compiled.load(self.options)


def _key_for(feeds: Mapping[str, Array], values: frozenset[str]) -> list[object]:
    shapes = [(name, x.dtype.name, x.shape) for name, x in feeds.items()]
    return [shapes, *((name, hashlib.sha256(feeds[name].tobytes()).digest()) for name in sorted(values))]


def _forbids_misses() -> bool:
    setting = os.environ.get("RILLET_CACHE_MISS", "").strip().lower() or "compile"
    if setting not in ("compile", "error"):
        raise CompileError(f"RILLET_CACHE_MISS is {setting!r}, but must be compile or error.")
    return setting == "error"
