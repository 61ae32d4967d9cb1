"""Times the micro-benchmarks that describe one core of this machine."""

from __future__ import annotations

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from rillet.codegen.llvm.objects import compile_object
from rillet.driver.programs import compile_recipe
from rillet.driver.recipes.traced import FromGraph
from rillet.estimate.cpu.fitting import describe
from rillet.estimate.cpu.probes import build_probes
from rillet.estimate.hardware import Hardware
from rillet.graph import F32, Array
from rillet.runtime.linking import Library
from rillet.support.memory import aligned_empty
from rillet.target.host import host_target
from rillet.tracing.functions import trace_graph

_Prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

QUANTILE = 0.25
"""The quantile that is taken of each probe's times. It is low, since whatever else runs only adds to them."""

_SIZES = [round(2 ** (half / 2)) << 10 for half in range(6, 35)]  # 8 KiB to 128 MiB
_SWEEPS = {"stream": _SIZES, "stream_out": _SIZES[::2], "stream_and_compute": _SIZES[10::4]}
_SAMPLE_NANOSECONDS = 500_000
_SMALL_BYTES, _WRITTEN_BYTES = 128 << 10, 16 << 10
_OWN_BYTES = 4 << 20
_CALLS = 100
_SECONDS = 8


class Calibration:
    """Each `sample` times every probe once, so that a change in the machine's pace touches them all alike."""

    def __init__(self) -> None:
        self._target = host_target()
        module, self._units = build_probes(self._target)
        self._library = Library(compile_object(module), self._target)
        # Small arrays lie in scattered pages, which fill a cache less evenly than a part of a large one would.
        largest = _ones(_SIZES[-1])
        self._memory = {size: _ones(size) if size < _OWN_BYTES else largest for size in _SIZES}
        self._calls = {f"{kind}_{count}": _trivial_call(kind, count) for kind in ("run", "step") for count in (2, 8)}
        self._trips: dict[Hashable, int] = {}
        self._samples: dict[Hashable, list[float]] = defaultdict(list)

    def sample(self) -> None:
        for name, units in self._units.items():
            if name not in _SWEEPS:
                self._samples[name].append(self._time(name, self._memory[_SMALL_BYTES], 2) / units)
        for name, sizes in _SWEEPS.items():
            for size in sizes:
                vectors = size // self._target.vector_bytes
                self._samples[name, size].append(self._time(name, self._memory[size], vectors) / size)
        for name, call in self._calls.items():
            self._samples[name].append(float(np.median([_nanoseconds(call) for _ in range(_CALLS)])))

    def hardware(self, cores: int = 1) -> Hardware:
        times = {key: float(np.quantile(samples, QUANTILE)) for key, samples in self._samples.items()}
        sweeps = {name: {size: times[name, size] for size in sizes} for name, sizes in _SWEEPS.items()}
        return describe(self._target, {key: t for key, t in times.items() if isinstance(key, str)}, sweeps, cores)

    def _time(self, name: str, memory: Array, size: int) -> float:
        """The nanoseconds of one trip of a probe's loop, after a run that warms the caches."""
        probe = partial(_Prototype(self._library.address(f"probe_{name}")), memory.ctypes.data)
        memory[: _WRITTEN_BYTES // F32.itemsize] = 1
        if (name, size) not in self._trips:
            trips = 1
            while min(_nanoseconds(partial(probe, trips, size)) for _ in range(2)) < _SAMPLE_NANOSECONDS:
                trips *= 2
            self._trips[name, size] = trips
        trips = self._trips[name, size]
        probe(max(trips, 2), size)
        return _nanoseconds(partial(probe, trips, size)) / trips


def calibrate(cores: int = 1) -> Hardware:
    calibration = Calibration()
    deadline = time.perf_counter() + _SECONDS
    calibration.sample()
    while time.perf_counter() < deadline:
        calibration.sample()
    return calibration.hardware(cores)


def _ones(size: int) -> Array:
    memory = aligned_empty(max(size, _WRITTEN_BYTES)).view(F32)
    memory.fill(1)
    return memory


def _nanoseconds(call: Callable[[], object]) -> int:
    start = time.perf_counter_ns()
    call()
    return time.perf_counter_ns() - start


def _trivial_call(kind: str, arrays: int) -> Callable[[], object]:
    """A call of a model that does next to nothing, with this many inputs and outputs in all."""
    feeds = {f"x{i}": np.ones(4, F32) for i in range(arrays // 2)}
    graph = trace_graph(lambda **xs: {f"y{name}": -x for name, x in xs.items()}, dict.fromkeys(feeds, "4,f32"))
    program = compile_recipe(FromGraph(graph))
    return partial(program.run, feeds) if kind == "run" else partial(program.stream().step, feeds, program.run(feeds))
