"""From the times of the micro-benchmarks, in nanoseconds, to a platform with a tick of 1 ns."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rillet.estimate.caches import hit_rate
from rillet.estimate.cpu.probes import FUNCTIONS, LONG_KERNEL, STREAMED_OPERATIONS, tile_shape
from rillet.estimate.documents import FORMAT
from rillet.estimate.hardware import ElementConfig, Hardware, overlapped
from rillet.graph import F32, Array
from rillet.target.processors import Target

_WAYS, _LEVELS = 8, 3

Sweep: TypeAlias = Mapping[int, float]
"""The time for a byte, by how many are gone through again and again."""


def fit_capacities(sweep: Sweep) -> Sequence[int]:
    """Of the caches that explain it best, nearest first."""
    choices = itertools.combinations(list(sweep)[1:-2], _LEVELS)
    apart = (found for found in choices if all(outer >= 2 * inner for inner, outer in itertools.pairwise(found)))
    rough = min(apart, key=lambda capacities: fit_paces(sweep, capacities)[1])
    around = itertools.product(*([round(size * 2 ** (i / 8)) for i in range(-2, 3)] for size in rough))
    return min(around, key=lambda capacities: fit_paces(sweep, capacities)[1])


def fit_paces(sweep: Sweep, capacities: Sequence[int]) -> tuple[Array, float]:
    """The time for a byte from each cache and then from memory, and the squared relative error."""
    sizes, times = np.array(list(sweep), float), np.array(list(sweep.values()))
    missed = np.cumprod([np.ones_like(sizes), *(1 - hit_rate(sizes / capacity) for capacity in capacities)], 0)
    served = (missed - [*missed[1:], np.zeros_like(sizes)]).T / times[:, None]
    paces = np.maximum.accumulate(np.linalg.lstsq(served, np.ones_like(times), rcond=None)[0].clip(times.min()))
    return paces, float(np.square(served @ paces - 1).sum())


def describe(target: Target, times: Mapping[str, float], sweeps: Mapping[str, Sweep], cores: int = 1) -> Hardware:
    """Both are by the names of the probes."""
    reading, mixed, line = sweeps["stream"], sweeps["stream_and_compute"], target.caches.line
    operation, lanes, (rows, vectors) = times["operation"], target.lanes(F32), tile_shape(target)
    per_instruction = operation / (1 if target.has_fma else 2)
    computing = STREAMED_OPERATIONS * operation / target.vector_bytes
    tile = rows * vectors * operation, (rows + vectors) * times["load"]
    core: dict[str, Any] = {"isa": target.name, "dot_product": bool(target.extensions)}
    for name in ("load", "store", "unaligned_load", "unaligned_store", "lane_load", "lane_store", "latency", "loop"):
        core[f"{name}_ticks"] = times[name]
    core |= {
        "fetch_ticks": max(0, (times["long_kernels"] - times["kernels"]) / LONG_KERNEL),
        "handover_ticks": times["kernels"],
        "exposed_loads": _exposed([(times["tile"], *tile)]),
        "exposed_far_loads": _exposed([(times["far_tile"], *tile)], most=4),
        "exposed_transfers": _exposed([(both, computing, reading[size]) for size, both in mixed.items()]),
        "functions": {
            name: {
                "ticks": times[f"{name}_ticks"],
                "latency_ticks": max(0, times[f"{name}_latency"] - times["latency"]),
            }
            for name in FUNCTIONS
        },
    }
    config = dict.fromkeys(["adds_per_tick", "muls_per_tick", "compares_per_tick"], lanes / per_instruction) | {
        "lsu_access_bytes": line,
        "fused_multiply_add": target.has_fma,
        "kernel_overhead_ticks": times["calls"],
        "core": core,
    }
    capacities = fit_capacities(reading)
    # A measured bandwidth has paid for the latency already.
    *levels, last = (
        {"bw_bytes_per_cycle": 1 / read, "write_bytes_per_cycle": 1 / written, "delay_ticks": 0}
        for read, written in zip(*(fit_paces(s, capacities)[0] for s in (reading, sweeps["stream_out"])), strict=True)
    )
    caches = [
        {"line_size_bytes": line, "num_ways": _WAYS, "num_sets": capacity // line // _WAYS} | level
        for capacity, level in zip(capacities, levels, strict=True)
    ]
    ports = ["pe.core", *(f"cache.l{i}.{side}" for i in range(1, _LEVELS + 1) for side in ("dev", "mem")), "mem.dram"]
    memory = {"name": "dram", "kind": "ddr", "base_address": 0, "capacity_bytes": 1 << 48} | last
    platform = {
        "rillet_format": FORMAT,
        "description": f"One core of a {target.cpu}, as rillet calibrate measured it.",
        "call_overheads": {kind: _overhead(times[f"{kind}_2"], times[f"{kind}_8"]) for kind in ("run", "step")},
        "memory_maps": [{"name": "map", "devices": [{"name": "dram"}]}],
        "processing_elements": [{"name": "core", "memory_map": "map", "config": config}],
        "caches": [{"name": f"l{i}", "config": cache} for i, cache in enumerate(caches, 1)],
        "memories": [memory],
        "connections": [{"connect": ports[i : i + 2]} for i in range(0, len(ports), 2)],
    }
    if cores > 1:
        platform |= {"description": f"{cores} cores of a {target.cpu}, of which rillet calibrate measured one."}
        platform |= _side_by_side(cores, config, caches, memory)
    return Hardware.model_validate(_rounded(platform))


def _side_by_side(
    cores: int, config: dict[str, Any], caches: list[dict[str, Any]], memory: dict[str, Any]
) -> dict[str, Any]:
    """Cores that share the last cache and the memory.

    One core draws from those what their latency lets it. It is assumed that they can serve all cores at that pace.
    """
    *own, last = caches
    in_flight = config["lsu_access_bytes"] * ElementConfig().num_active_requests
    near, far = (in_flight / level["bw_bytes_per_cycle"] for level in (last, memory))

    def shared(level: dict[str, Any], delay: float) -> dict[str, Any]:
        rates = {key: level[key] * cores for key in ("bw_bytes_per_cycle", "write_bytes_per_cycle")}
        return level | rates | {"delay_ticks": delay}

    chains = [[f"fabric.ring@(0,0).{cores}", "cache.shared.dev", "cache.shared.mem", "mem.dram"]]
    for core in range(cores):
        sides = (f"cache.l{i + 1}_{core}.{side}" for i in range(len(own)) for side in ("dev", "mem"))
        chains.append([f"pe.core{core}", *sides, f"fabric.ring@(0,0).{core}"])
    ring = {"name": "ring", "kind": "functional", "columns": 1, "rows": 1, "fabric_ports_per_node": cores + 1}
    return {
        "processing_elements": [{"name": f"core{i}", "memory_map": "map", "config": config} for i in range(cores)],
        "caches": [
            *({"name": f"l{i}_{core}", "config": cache} for core in range(cores) for i, cache in enumerate(own, 1)),
            {"name": "shared", "config": shared(last, near)},
        ],
        "fabrics": [ring | {"ticks_overhead": 0, "port_bits_per_tick": 1 << 20}],
        "memories": [shared(memory, max(0, far - 2 * near))],  # a miss has paid the cache's delay twice
        "connections": [{"connect": ports[i : i + 2]} for ports in chains for i in range(0, len(ports), 2)],
    }


def _exposed(trials: Sequence[tuple[float, float, float]], most: float = 1) -> float:
    """From the times of two things together and of each alone, by least squares."""
    lost, scale = np.array([(both / max(a, b) - 1, overlapped(a, b, 1) / max(a, b) - 1) for both, a, b in trials]).T
    return float(np.clip(lost @ scale / (scale @ scale), 0, most))


def _overhead(with_two: float, with_eight: float) -> dict[str, float]:
    each = max(0, (with_eight - with_two) / 6)
    return {"ticks": max(0, with_two - 2 * each), "ticks_per_array": each}


def _rounded(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _rounded(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(_rounded, tree))
    return float(f"{tree:.4g}") if isinstance(tree, float) else tree
