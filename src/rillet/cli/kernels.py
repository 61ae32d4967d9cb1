"""The report of `rillet bench --profile`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from rillet.cli import terminal
from rillet.codegen.options import Options
from rillet.graph import Array
from rillet.inspection.profile import KernelTime, Peak, measure_peak, profile
from rillet.model import Model
from rillet.runtime.program import Program

_GIGA = 1e9


@dataclass(frozen=True)
class Profile:
    kernels: list[KernelTime]
    """The slowest first."""
    peak: Peak
    host_ops: list[str]

    @classmethod
    def measure(
        cls, model: Model, program: Program, feeds: Mapping[str, Array], options: Options, seconds: float
    ) -> Profile:
        """Profile the code that `program` runs for these feeds, compiled again with a timer around each kernel."""
        arrays = list(feeds.values())
        executable, _ = program.executable_for(arrays)
        graph = (executable is program.general and model.recipe.core_graph) or model.recipe.core_graph_for(feeds)[0]
        kernels = profile(graph, options, arrays, seconds)
        core = measure_peak(options.target)
        peak = Peak(core.operations * executable.interface.threads, core.bytes * executable.interface.threads)
        return cls(sorted(kernels, key=lambda kernel: -kernel.seconds), peak, executable.host_ops)

    def as_json(self) -> dict[str, object]:
        def entry(kernel: KernelTime) -> dict[str, object]:
            timing = {"calls": round(kernel.calls), "time_us": round(kernel.seconds * 1e6, 3)}
            return {"nodes": kernel.nodes, "loops": kernel.sizes, **timing, **self._rates(kernel)}

        peak = {"gflop_s": round(self.peak.operations / _GIGA, 3), "gb_s": round(self.peak.bytes / _GIGA, 3)}
        return {"peak": peak, "kernels": [*map(entry, self.kernels)], "host_ops": self.host_ops}

    def show(self) -> None:
        total = sum(kernel.seconds for kernel in self.kernels)

        def row(kernel: KernelTime) -> tuple[object, ...]:
            forms = zip(self._rates(kernel).values(), (".1f", ".1f", ".0%"), strict=True)
            rates = ("-" if rate is None else format(rate, form) for rate, form in forms)
            share, loops = f"{kernel.seconds / (total or 1):.1%}", "x".join(map(str, kernel.sizes)) or "1"
            return terminal.duration(kernel.seconds), share, round(kernel.calls), *rates, loops, " ".join(kernel.nodes)

        headings = "time", "share", "calls", "GFLOP/s", "GB/s", "peak", "loops", "nodes"
        terminal.table(headings, map(row, self.kernels), folded=("loops", "nodes"))
        terminal.say()
        terminal.say(
            f"{len(self.kernels)} kernels take {terminal.duration(total)}. The measured peak is "
            f"{self.peak.operations / _GIGA:.0f} GFLOP/s, and {self.peak.bytes / _GIGA:.0f} GB/s from cache."
        )
        if self.host_ops:
            terminal.say(f"Not counted, since they run in NumPy: {' '.join(self.host_ops)}")

    def _rates(self, kernel: KernelTime) -> dict[str, float | None]:
        """None if the kernel is too quick for the clock."""
        if not kernel.seconds:
            return dict.fromkeys(("gflop_s", "gb_s", "peak_share"))
        return {
            "gflop_s": round(kernel.operations / kernel.seconds / _GIGA, 3),
            "gb_s": round(kernel.bytes / kernel.seconds / _GIGA, 3),
            "peak_share": round(self.peak.share(kernel), 4),
        }
