"""Estimates for this machine against real times. Calibration and measurement take turns, in one process."""

import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import rillet
from benchmarks import report
from benchmarks.cases import Case, Tensors, find_cases
from benchmarks.streaming import Clip, stepper
from rillet.cli.timing import measure
from rillet.estimate.cpu.calibration import QUANTILE, Calibration
from rillet.estimate.platforms import Platform
from rillet.graph.facts import solve_sizes
from rillet.runtime.executable import Context

_TURN_SECONDS = 0.02


@dataclass
class Subject:
    name: str
    model: rillet.Model
    sizes: dict[str, int]
    call: Callable[[], object]
    times: list[float] = field(default_factory=list)


def sizes_from_data(model: rillet.Model, program: rillet.Program, feeds: Tensors) -> dict[str, int]:
    """Those that only a run can tell, which an estimate must be given."""
    graph, arrays = model.recipe.core_graph, [feeds[name] for name in model.inputs]
    if not graph or not (names := {name for node in graph.walk() for name in node.op.binds}):
        return {}
    executable, sizing = program.executable_for(arrays)
    context, slots = Context(executable), executable.interface.tables.symbols
    context.start(sizing)
    context.call(sizing, *arrays, *(np.empty(shape, dtype) for shape, dtype in sizing.outputs))
    return {name: int(context.frame[slots[name]]) for name in names & slots.keys()}


def subject_of(case: Case, threads: int = 1) -> Subject:
    """One pulse of a case that streams, and one run of any other."""
    if "stream" in case.spec:
        clip = Clip(case)
        model, feeds = clip.model, clip.pulses[0]
        call, found = stepper(model.compile(threads=threads).stream(), feeds), {}
    else:
        model, feeds = case.load(), case.feeds
        program = model.compile(threads=threads)
        call, found = partial(program.run, feeds), sizes_from_data(model, program, feeds)
    call()
    sizes = solve_sizes((name, fact.shape, feeds[name].shape) for name, fact in model.inputs.items())
    return Subject(case.name, model, sizes | found, call)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = report.command_line(__doc__)
    parser.add_argument("--rounds", type=report.positive, default=20, help="(default: 20)")
    options = parser.parse_args(arguments)
    subjects = []
    for case in find_cases(options.folders):
        if "stream" not in case.spec or "output_axes" in case.spec["stream"]:  # the others are there to be refused
            report.note(case.name)
            subjects.append(subject_of(case, options.threads))

    calibration = Calibration()
    for _ in range(options.rounds):
        calibration.sample()
        for subject in subjects:
            subject.times.append(measure(subject.call, _TURN_SECONDS).p50)
    platform = Platform(calibration.hardware(options.threads))

    rows, errors = [], []
    for subject in subjects:
        try:
            predicted = subject.model.estimate(platform, sizes=subject.sizes).seconds
        except rillet.InputError as error:
            report.note(f"{subject.name} is left out: {error}")
            continue
        real = float(np.quantile(subject.times, QUANTILE))
        errors.append(abs(predicted / real - 1))
        rows.append((subject.name, f"{predicted * 1e6:,.1f}", f"{real * 1e6:,.1f}", f"{predicted / real - 1:+.0%}"))
    report.print_table(("case", "predicted", "measured", "error"), rows or sys.exit("no case could be estimated."))
    print(f"\nMean absolute error {statistics.mean(errors):.0%}, worst {max(errors):.0%}.")
    report.print_conditions(f"Microseconds; lower quartiles of {options.rounds} interleaved rounds.", options.threads)
    return 0


if __name__ == "__main__":
    sys.exit(main())
