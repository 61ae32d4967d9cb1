"""Where the time of a run goes, kernel by kernel, and what one core of this machine can do at best."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rillet.codegen.cpu.processor import clock
from rillet.codegen.ir.kernel import Apply, Reduction
from rillet.codegen.ir.steps import Call, walk
from rillet.codegen.llvm.builder import POINTER, Builder, Index, Module
from rillet.codegen.llvm.objects import compile_object
from rillet.codegen.options import Options
from rillet.driver.compiler import Compiled
from rillet.driver.kernels import machine_code
from rillet.driver.pipeline import generate
from rillet.graph import F32, I64, Array, Dim, Graph, dims
from rillet.runtime.executable import Context
from rillet.runtime.linking import Library
from rillet.support.memory import aligned_empty
from rillet.target.abi import timer_of
from rillet.target.processors import Target

_CHAINS = 12
_CACHED_BYTES = 128 << 10


@dataclass(frozen=True)
class KernelTime:
    """One kernel's share of one run, over all its calls."""

    nodes: tuple[str, ...]
    sizes: tuple[int, ...]
    calls: float
    seconds: float
    operations: float
    bytes: float
    call: Call


@dataclass(frozen=True)
class Peak:
    operations: float
    """Float32 multiplications and additions a second."""
    bytes: float
    """Read from the second-level cache a second."""

    def share(self, kernel: KernelTime) -> float:
        """Of whichever limit the kernel is nearer to."""
        return max(kernel.operations / self.operations, kernel.bytes / self.bytes) / max(kernel.seconds, 1e-12)


def profile(graph: Graph, options: Options, inputs: Sequence[Array], seconds: float) -> list[KernelTime]:
    """In the order in which they run. Each time is the median of its runs."""
    generated = generate(graph, replace(options, timed=True))
    executable = Compiled(machine_code(generated.module), generated.weights, generated.interface).load(options)
    timed = [step for step in walk(generated.program.steps) if isinstance(step, Call)]
    sizing, tables = executable.sizing(tuple(x.shape for x in inputs)), executable.interface.tables
    context, outputs = Context(executable), [np.empty(shape, dtype) for shape, dtype in sizing.outputs]
    slots = np.array([[tables.symbols[name] for name in timer_of(i)] for i in range(len(timed))], int)
    context.start(sizing)
    inputs = context.without_settings(inputs, sizing)
    context.call(sizing, *inputs, *outputs)
    readings: list[Array] = []
    deadline = time.perf_counter() + seconds
    while len(readings) < 3 or (time.perf_counter() < deadline and len(readings) < 2000):
        context.frame[slots] = 0
        context.call(sizing, *inputs, *outputs)
        readings.append(context.frame[slots])
    values = {name: int(context.frame[slot]) for name, slot in tables.symbols.items()}
    tick, overhead = _clock(options.target)
    return [
        _kernel_time(call, values, calls, max(ticks - calls * overhead, 0) * tick)
        for call, (ticks, calls) in zip(timed, np.median(readings, 0), strict=True)
        if calls
    ]


def _kernel_time(call: Call, symbols: Mapping[str, int], calls: float, seconds: float) -> KernelTime:
    kernel = call.kernel
    values = {
        name: dims.value_of(size, dict.fromkeys(dims.symbols_of(size), 0) | dict(symbols))
        for name, size in zip(kernel.parameters, call.sizes, strict=True)
    }
    sizes = tuple(dims.value_of(size, values) for size in kernel.sizes)

    def touched(strides: Sequence[Dim]) -> int:
        """Windows overlap, so an operand holds no more elements than it spans."""
        steps = [abs(dims.value_of(stride, values)) for stride in strides]
        span = 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
        return max(0, min(span, math.prod(size for size, step in zip(sizes, steps, strict=True) if step)))

    operations = sum(
        math.prod(sizes) * len(term.operands)
        if isinstance(term, Reduction)
        else math.prod(sizes[axis] for axis in varies)
        for term, varies in zip(kernel.terms, kernel.varies, strict=True)
        if isinstance(term, Reduction | Apply)
    )
    moved = sum(touched(access.strides) * access.dtype.itemsize for access in kernel.accesses)
    return KernelTime(call.origins, sizes, calls, seconds, operations * calls, moved * calls, call)


def _native(target: Target, body: Callable[[Builder], Index]) -> Callable[[Array, int], int]:
    """A function of some memory and a count."""
    module = Module(target)
    with module.function("probe", [POINTER, I64], I64, public=True) as k:
        k.finish(k.value(body(k)))
    library = Library(compile_object(module), target)
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    return lambda memory, count: int(prototype(library.address("probe"))(memory.ctypes.data, count))


def _clock(target: Target) -> tuple[float, float]:
    """The seconds in a tick, and the ticks that timing adds to a call."""

    def spin(k: Builder) -> Index:
        start = clock(k)
        with k.loop(k.arguments[1]):
            clock(k)
        return clock(k) - start

    probe, memory, count = _native(target, spin), aligned_empty(0), 20_000
    trials = []
    for _ in range(5):
        start = time.perf_counter()
        ticks = probe(memory, count)
        trials.append(((time.perf_counter() - start) / max(ticks, 1), ticks / count))
    return min(tick for tick, _ in trials), min(overhead for _, overhead in trials)


def measure_peak(target: Target) -> Peak:
    lanes = target.lanes(F32)
    memory = aligned_empty(_CACHED_BYTES)
    memory.fill(0)

    def chains(k: Builder, reads: bool) -> Index:
        base, count = k.arguments
        factor = k.load(base, F32, lanes)
        totals = [
            k.variable(k.load(k.offset(base, i * lanes, F32), F32, lanes)) for i in range(8 if reads else _CHAINS)
        ]
        with k.loop(count), k.loop(_CACHED_BYTES // 4 if reads else 1, step=8 * lanes) as at:
            for i, total in enumerate(totals):
                term = k.load(k.offset(base, at + i * lanes, F32), F32, lanes) if reads else factor
                total.set(k.multiply_add(term, total.get(), factor))
        for i, total in enumerate(totals):
            k.store(k.offset(base, i * lanes, F32), total.get())
        return 0

    def best_rate(reads: bool, count: int) -> float:
        probe, times = _native(target, lambda k: chains(k, reads)), []
        for _ in range(20):
            start = time.perf_counter()
            probe(memory, count)
            times.append(time.perf_counter() - start)
        return count / min(times)

    return Peak(best_rate(False, 400_000) * _CHAINS * lanes * 2, best_rate(True, 400) * _CACHED_BYTES)
