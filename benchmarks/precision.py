"""Time precision="fast" against rillet in float32, and against OpenVINO at its default precision."""

import statistics
import sys
from collections.abc import Sequence

import numpy as np

from benchmarks import report
from benchmarks.cases import Case, find_cases
from benchmarks.peers import Runner, openvino_runner
from benchmarks.rounds import ROUNDS, interleaved
from benchmarks.speed import rillet_runner

LARGEST_ERROR = 5e-3


def error_of(runner: Runner, case: Case) -> float:
    """The relative RMS error of the worst output."""
    outputs = runner.outputs()
    return max(float(np.linalg.norm(outputs[name] - x) / np.linalg.norm(x)) for name, x in case.expected.items())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = report.command_line(__doc__)
    parser.add_argument("--rounds", type=report.positive, default=ROUNDS, help=f"(default: {ROUNDS})")
    options = parser.parse_args(arguments)
    rows, ratios, errors = [], [], []
    for case in find_cases(options.folders):
        report.note(case.name)
        runners = {precision: rillet_runner(case, options.threads, precision) for precision in ("f32", "fast")}
        runners["OpenVINO"] = openvino_runner(case, options.threads, is_float32=False)
        times = interleaved({name: runner.call for name, runner in runners.items()}, options.rounds)
        ours, theirs = (error_of(runners[name], case) for name in ("fast", "OpenVINO"))
        ratios.append(times["OpenVINO"] / times["fast"])
        errors.append(ours)
        microseconds = (f"{times[name] * 1e6:,.0f}" for name in runners)
        rows.append((case.name, *microseconds, f"{ratios[-1]:.2f}x", f"{ours:.0e}", f"{theirs:.0e}"))
    rows.append(
        (f"geometric mean of {len(ratios)}", "", "", "", f"**{statistics.geometric_mean(ratios):.2f}x**", "", "")
    )
    report.print_table(("case", "float32", "fast", "OpenVINO", "OpenVINO / fast", "error", "OpenVINO's error"), rows)
    report.print_conditions(
        f"Microseconds, medians of {options.rounds} interleaved rounds.", options.threads, ["openvino"]
    )
    return int(max(errors) > LARGEST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
