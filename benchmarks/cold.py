"""Time load, compile and first run with an empty cache, in this checkout and in another: new processes, by turns."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks import report
from benchmarks.cases import find_cases
from benchmarks.fresh import ROOT, Visit, visit_checkout

_REPEATS = 3


def main(arguments: Sequence[str] | None = None) -> None:
    parser = report.command_line(__doc__)
    parser.add_argument("--against", type=Path, required=True, metavar="CHECKOUT")
    parser.add_argument("--repeats", type=report.positive, default=_REPEATS, help=f"(default: {_REPEATS})")
    options = parser.parse_args(arguments)
    cases, checkouts = find_cases(options.folders), (options.against, ROOT)
    for checkout in checkouts:
        visit_checkout(cases[0], options.threads, checkout)  # writes the bytecode
    rows, ratios = [], []
    for case in cases:
        rounds = [[visit_checkout(case, options.threads, x) for x in checkouts] for _ in range(options.repeats)]
        (other, other_cpu), (own, own_cpu) = map(_medians, zip(*rounds, strict=True))
        ratios.append((other / own, other_cpu / own_cpu))
        rows.append((case.name, f"{own:.2f}", f"{other:.2f}", *(f"{ratio:.2f}x" for ratio in ratios[-1])))
        report.note(" ".join(rows[-1]))
    means = (f"**{geometric_mean(column):.2f}x**" for column in zip(*ratios, strict=True))
    rows.append((f"geometric mean of {len(ratios)}", "", "", *means))
    report.print_table(("case", "this checkout", "the other", "other / this", "the whole process's CPU time"), rows)
    report.print_conditions(f"Seconds after `import rillet`, medians of {options.repeats}.", options.threads)


def _medians(visits: Sequence[Visit]) -> tuple[float, float]:
    return median(sum(visit.stages[1:]) for visit in visits), median(visit.cpu_seconds for visit in visits)


if __name__ == "__main__":
    main()
