"""Look for speed cliffs: small blocks with symbolic sizes, each compiled once and timed beside onnxruntime."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import rillet
from benchmarks import report
from benchmarks.families import FAMILIES, Block, Random
from benchmarks.peers import onnxruntime_session
from rillet.graph import Array

_SIZES = 3  # draws for each block
_TURNS, _TURN_SECONDS = 4, 0.002
_TOLERANCES = {"float16": 1e-2, "float32": 1e-3}  # of an output's largest magnitude


class Row(NamedTuple):
    block: str
    shapes: str
    seconds: float
    ratio: float | None
    """onnxruntime's time over rillet's. None if their outputs differ."""

    def cells(self) -> list[str]:
        return [self.block, self.shapes, f"{self.seconds * 1e6:,.1f}", f"{self.ratio:.2f}x" if self.ratio else "wrong"]


def fastest(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The quickest single run of each, in alternating turns. Blocks are brief, so some runs escape all interference."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_TURNS):
        for call, own in zip(calls, times, strict=True):
            end = (start := time.perf_counter()) + _TURN_SECONDS
            while start < end:
                call()
                own.append((now := time.perf_counter()) - start)
                start = now
    return list(map(min, times))


def agree(ours: Array, theirs: Array) -> bool:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    margin = _TOLERANCES.get(theirs.dtype.name, 0) * float(np.abs(theirs).max(initial=0))
    return bool(np.allclose(ours, theirs, rtol=0, atol=margin))


def time_block(block: Block, random: Random) -> Iterator[Row]:
    file = block.model().SerializeToString()
    program, session = rillet.load(file).compile(), onnxruntime_session(file, 1)
    for _ in range(_SIZES):
        feeds = block.feeds(random)
        is_right = all(map(agree, program.run(feeds).values(), session.run(None, feeds)))
        ours, theirs = fastest([partial(program.run, feeds), partial(session.run, None, feeds)])
        shapes = ", ".join("x".join(map(str, x.shape)) for x in feeds.values())
        yield Row(block.title, shapes, ours, theirs / ours if is_right else None)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)} (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument("--below", type=float, default=0.9, help="list the rows under this ratio (default: 0.9)")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.families if name not in FAMILIES]:
        parser.error(f"there is no family {unknown[0]}. Choose from {', '.join(FAMILIES)}.")

    summary, listed = [], []
    for name in options.families or FAMILIES:
        report.note(name)
        random = np.random.default_rng([abs(options.seed), *name.encode()])
        rows = [row for block in FAMILIES[name](random) for row in time_block(block, random)]
        slow = [row for row in rows if (row.ratio or 0) < options.below or not row.ratio]
        ratios = [row.ratio for row in rows if row.ratio] or [float("nan")]
        figures = f"{statistics.geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x"
        summary.append([name, str(len(rows)), str(len(slow)), *figures])
        listed += [(name, row) for row in slow]
    report.print_table(["family", "rows", f"under {options.below}x", "geometric mean", "least"], summary)
    print()
    headings = ["family", "block", "feeds", "rillet", "onnxruntime / rillet"]
    report.print_table(headings, ([name, *row.cells()] for name, row in listed))
    report.print_conditions("Microseconds, minima of alternating turns.", 1, ["onnxruntime"])
    return int(any(not row.ratio for _, row in listed))


if __name__ == "__main__":
    sys.exit(main())
