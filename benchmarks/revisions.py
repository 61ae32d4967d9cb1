"""Time this checkout against another, such as a release: a process for each, taking turns."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.cases import Case, find_cases
from benchmarks.rounds import ROUNDS, TURN_SECONDS

# It uses only the public interface, which every revision has.
_SERVER = """
import json, statistics, sys, time
import numpy as np
import rillet

job = json.loads(sys.argv[1])
sample = np.load(job["sample"])
feeds = {key[3:]: sample[key] for key in sample if key.startswith("in:")}
model = rillet.load(job["model"], inputs=job["inputs"], outputs=job["outputs"])
if job["pulse"]:
    model = model.pulse("T", job["pulse"])
    feeds = {name: np.resize(feeds[name], fact.shape) for name, fact in model.inputs.items()}
program = model.compile(threads=job["threads"])
call = program.stream().step if job["pulse"] else program.run
for _ in sys.stdin:
    times, end = [], time.perf_counter() + job["seconds"]
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call(feeds)
        times.append(time.perf_counter() - start)
    print(statistics.median(times[1:]), flush=True)
"""


def contest(case: Case, checkouts: Sequence[Path], threads: int, pulse: int | None) -> list[float]:
    """The seconds that a call takes in each checkout."""
    job = {"model": str(case.model_path), "sample": str(case.sample_path), "seconds": TURN_SECONDS}
    job |= {"threads": threads, "pulse": pulse, **{key: case.spec.get(key) for key in ("inputs", "outputs")}}
    command, pipes = [sys.executable, "-c", _SERVER, json.dumps(job)], {"stdin": -1, "stdout": -1, "text": True}
    servers = [subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(x / "src")}, **pipes) for x in checkouts]

    def turn(server: subprocess.Popen) -> float:
        print(file=server.stdin, flush=True)
        return float(server.stdout.readline())

    rounds = [[turn(server) for server in servers] for _ in range(1 + ROUNDS)][1:]
    for server in servers:
        server.communicate()
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = report.command_line(__doc__)
    parser.add_argument("--against", type=Path, required=True, metavar="CHECKOUT")
    parser.add_argument("--pulse", type=report.positive, help="time one step of this size along T")
    options, rows, ratios = parser.parse_args(), [], []
    for case in find_cases(options.folders):
        other, own = contest(case, [options.against, Path.cwd()], options.threads, options.pulse)
        ratios.append(other / own)
        rows.append((case.name, f"{own * 1e6:,.1f}", f"{other * 1e6:,.1f}", f"{ratios[-1]:.2f}x"))
        report.note(" ".join(rows[-1]))
    rows.append((f"geometric mean of {len(ratios)}", "", "", f"**{statistics.geometric_mean(ratios):.2f}x**"))
    report.print_table(("case", "this checkout", "the other", "other / this"), rows)
    report.print_conditions(f"Microseconds, medians of {ROUNDS} interleaved rounds.", options.threads)


if __name__ == "__main__":
    main()
