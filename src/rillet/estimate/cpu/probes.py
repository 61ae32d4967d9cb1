"""Micro-benchmarks of one core. Each is a function of some memory, a count of trips and a size."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from rillet.codegen.cpu import primitives
from rillet.codegen.llvm.builder import POINTER, Builder, Index, Module, Value, type_text
from rillet.graph import F32, I64
from rillet.target.processors import Target

FUNCTIONS = {"div": 2, "max": 2, "min": 2, "pow": 2} | dict.fromkeys(
    ["sqrt", "exp", "log", "tanh", "sigmoid", "erf", "sin", "cos"], 1
)
"""Those that are not one plain instruction, with how many operands each takes."""
STREAMED_OPERATIONS = 8
"""Multiply-adds for each vector that the probe "stream_and_compute" reads."""
LONG_KERNEL = 200
"""The further instructions in each of the probe "long_kernels", which together overflow the first-level cache."""

_VECTORS = 64  # of a loop that stays in the first-level cache
_WRITTEN = 6144 + 256  # bytes from what is read to what is written, clear of a multiple of the page


class Probes(NamedTuple):
    module: Module
    units: dict[str, int]
    """How many of what it measures each function does in one trip."""


def build_probes(target: Target) -> Probes:
    bodies: dict[str, Callable[[_Probe], int]] = {
        "operation": partial(_Probe.chains, count=12),
        "latency": partial(_Probe.chains, count=1),
        "load": partial(_Probe.loads, skew=0),
        "unaligned_load": partial(_Probe.loads, skew=1),
        "store": partial(_Probe.stores, skew=0),
        "unaligned_store": partial(_Probe.stores, skew=1),
        "lane_load": _Probe.lane_loads,
        "lane_store": _Probe.lane_stores,
        "loop": _Probe.short_loops,
        "tile": partial(_Probe.tile, panel=12 << 10),
        "far_tile": partial(_Probe.tile, panel=96 << 10),
        "stream": partial(_Probe.stream, operations=0),
        "stream_and_compute": partial(_Probe.stream, operations=STREAMED_OPERATIONS),
        "stream_out": _Probe.stream_out,
        "kernels": partial(_Probe.kernels, count=8, extra=0),
        "calls": partial(_Probe.kernels, count=8, extra=0, is_chain=False),
        "long_kernels": partial(_Probe.kernels, count=100, extra=LONG_KERNEL),
    }
    for name in FUNCTIONS:
        bodies[f"{name}_ticks"] = partial(_Probe.function, name=name)
        bodies[f"{name}_latency"] = partial(_Probe.function_chain, name=name)
    module, units = Module(target), {}
    for name, body in bodies.items():
        with module.function(f"probe_{name}", [POINTER, I64, I64], public=True) as k:
            units[name] = body(_Probe(k))
    return Probes(module, units)


def tile_shape(target: Target) -> tuple[int, int]:
    """The rows and vectors of the probe "tile", which fill the registers as a matrix product does."""
    return (6, 4) if target.registers >= 32 else (5, 2)


class _Probe:
    """The memory starts as ones, and every probe leaves normal numbers in it."""

    def __init__(self, k: Builder) -> None:
        self.k, self.lanes = k, k.target.lanes(F32)
        self.memory, self.trips, self.size = k.arguments

    def _at(self, vector: Index, skew: Index = 0, *, written: bool = False) -> Value:
        k = self.k
        return k.offset(k.offset(self.memory, _WRITTEN * written), vector * self.lanes + skew, F32)

    def _read(self, address: Value, lanes: int | None = None) -> Value:
        """LLVM neither drops nor hoists a volatile access."""
        lanes = lanes or self.lanes
        return self.k.effect(f"load volatile {type_text(F32, lanes)}, {address}, align 1", F32, lanes)

    def _write(self, address: Value, value: Value) -> None:
        self.k.statement(f"store volatile {value}, {address}, align 1")

    def _each_vector(self, unroll: int) -> Iterator[Index]:
        with self.k.loop(self.trips), self.k.loop(_VECTORS, step=unroll) as first:
            yield from (first + i for i in range(unroll))

    def chains(self, count: int) -> int:
        k, one = self.k, self._read(self.memory)
        totals = [k.variable(self._read(self.memory)) for _ in range(count)]
        with k.loop(self.trips):
            for total in totals * 4:
                total.set(k.multiply_add(total.get(), one, one))
        for total in totals:
            self._write(self._at(0, written=True), total.get())
        return 4 * count

    def loads(self, skew: int) -> int:
        for vector in self._each_vector(16):
            self._read(self._at(vector, skew))
        return _VECTORS

    def stores(self, skew: int) -> int:
        one = self._read(self.memory)
        for vector in self._each_vector(16):
            self._write(self._at(vector, skew, written=True), one)
        return _VECTORS

    def lane_loads(self) -> int:
        k = self.k
        for i in self._each_vector(1):
            lanes = [k.load(self._at(2 * lane, i), F32) for lane in range(self.lanes)]
            self._write(self._at(i, written=True), k.vector(lanes, F32))
        return _VECTORS * self.lanes

    def lane_stores(self) -> int:
        for i in self._each_vector(1):
            value = self._read(self._at(i))
            for lane in range(self.lanes):
                self.k.store(self._at(2 * lane, i, written=True), value.lane(lane))
        return _VECTORS * self.lanes

    def short_loops(self) -> int:
        """The size is 2."""
        with self.k.loop(self.trips), self.k.loop(self.size) as i:
            self._read(self._at(i))
        return 1

    def tile(self, panel: int) -> int:
        k, (rows, vectors) = self.k, tile_shape(self.k.target)
        totals = [k.variable(0.0, F32, self.lanes) for _ in range(rows * vectors)]
        steps = panel // (vectors * k.target.vector_bytes)
        with k.loop(self.trips), k.loop(steps) as step:
            columns = [self._read(self._at(step * vectors + i)) for i in range(vectors)]
            for row in range(rows):
                factor = k.load(self._at(5 * row, step), F32)
                for total, column in zip(totals[row * vectors :], columns, strict=False):
                    total.set(k.multiply_add(factor, column, total.get()))
        for total in totals:
            self._write(self._at(0, written=True), total.get())
        return steps

    def stream_out(self) -> int:
        k, one = self.k, self._read(self.memory)
        with k.loop(self.trips), k.loop(self.size, step=8) as first:
            for i in range(8):
                self._write(self._at(first + i), one)
        return 1

    def stream(self, operations: int) -> int:
        """The size counts vectors."""
        k = self.k
        totals = [k.variable(self._read(self.memory)) for _ in range(8)]
        with k.loop(self.trips), k.loop(self.size, step=8) as first:
            for i in range(8):
                value = self._read(self._at(first + i))
                for total in totals[:operations] if operations else totals[i : i + 1]:
                    total.set(k.multiply_add(value, value, total.get()) if operations else total.get() + value)
        for total in totals:
            self._write(self._at(0, written=True), total.get())
        return 1

    def _apply(self, name: str, x: Value, other: Value) -> Value:
        return primitives.apply(name, [x, other][: FUNCTIONS[name]])

    def function(self, name: str) -> int:
        other = self._read(self.memory) * 1.5
        for i in self._each_vector(2):
            self._write(self._at(i, written=True), self._apply(name, self._read(self._at(i)), other))
        return _VECTORS

    def function_chain(self, name: str) -> int:
        """A multiply-add brings each result back into range."""
        k, one = self.k, self._read(self.memory)
        x, zero, other = k.variable(one), one - self._read(self.memory), one * 1.5
        with k.loop(self.trips):
            x.set(k.multiply_add(self._apply(name, x.get(), other), zero, one))
        self._write(self._at(0, written=True), x.get())
        return 1

    def kernels(self, count: int, extra: int, is_chain: bool = True) -> int:
        """Functions of which, in a chain, each reads what the last one wrote."""
        module, names = self.k.module, []
        for number in range(count):
            names.append(f"kernel_{count}_{extra}_{is_chain}_{number}")
            with module.function(names[-1], [POINTER] * 3) as k:
                inner, (_, source, target) = _Probe(k), k.arguments
                for vector in range(extra):
                    inner._read(inner._at(8 + vector % 32))
                k.store(target, inner._read(source))
        k, places = self.k, itertools.cycle([self._at(0, written=True), self._at(8, written=True)])
        with k.loop(self.trips):
            for name, pair in zip(names, itertools.pairwise(places), strict=False):
                k.call(k.address_of(name), self.memory, *(pair if is_chain else (self.memory, pair[1])))
        return count
