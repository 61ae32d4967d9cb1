"""Sweep SRAM against processing elements for one network, and plot the estimates. It needs matplotlib.

python examples/sweep.py sweep.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import rillet


def network():
    rng = np.random.default_rng(0)
    up, down = rng.standard_normal((256, 1024), np.float32), rng.standard_normal((1024, 256), np.float32)
    return rillet.trace(lambda x: x + np.maximum(x @ up, 0) @ down, {"x": "T,256"})


def chip(elements, sram_kib):
    """A mesh four nodes wide, with one channel of DDR at its corner."""
    config = {"adds_per_tick": 512, "muls_per_tick": 512, "sram_bytes": f"{sram_kib}KiB", "num_active_requests": 64}
    ports = ["mem.ddr", *(f"pe.pe{i}" for i in range(elements))]
    return {
        "memory_maps": [{"name": "map", "devices": [{"name": "ddr"}]}],
        "processing_elements": [{"name": f"pe{i}", "memory_map": "map", "config": config} for i in range(elements)],
        "fabrics": [{"name": "mesh", "kind": "routed", "columns": 4, "rows": 5, "port_bits_per_tick": 1024}],
        "memories": [{"name": "ddr", "kind": "ddr", "base_address": 0, "capacity_bytes": "1GiB"}],
        "connections": [{"connect": [port, f"fabric.mesh@({i % 4},{i // 4})"]} for i, port in enumerate(ports)],
    }


def main(path, counts=(1, 2, 4, 8), sizes=(128, 256, 512, 1024)):
    model, figure = network(), Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="SRAM of each element (KiB)", ylabel="time (µs)")
    for count in counts:
        times = [model.estimate(chip(count, size), T=128).seconds * 1e6 for size in sizes]
        print(f"{count:2} elements:", *(f"{time:6.0f}" for time in times), "µs")
        axes.loglog(sizes, times, "o-", base=2, label=str(count))
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.yaxis.set_major_formatter("{x:.0f}")
    axes.legend(title="elements")
    figure.savefig(path)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "sweep.png")
