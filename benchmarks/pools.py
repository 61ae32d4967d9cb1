"""Pools of streams: python -m benchmarks.pools check|speed FOLDER...

`check` has streams join and leave a pool at random, and compares each with its whole clip. `speed` times one pulse of
each of many streams: in a pool, and as separate streams by `step` and by `push`.
"""

import argparse
import statistics
import sys
import time
import timeit
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import rillet
from benchmarks.cases import Case, Tensors, find_cases
from rillet.graph import Array, Pulsing
from rillet.runtime.tables import StateTables

_ROUNDS, _PULSES_IN_A_ROUND = 8, 20


@dataclass
class Caller:
    clip: Tensors
    steps: int
    sent: int = 0
    pieces: list[dict[str, Array]] = field(default_factory=list)


def cut(clip: Tensors, pulsing: Pulsing, start: int, stop: int | None) -> dict[str, Array]:
    """By steps of the pulsed symbol. The inputs without time come with the first piece only."""
    piece = {name: x for name, x in clip.items() if name not in pulsing.inputs and not start}
    for name, line in pulsing.inputs.items():
        ends = (None if at is None else at * line.frames // pulsing.size for at in (start, stop))
        piece[name] = np.ascontiguousarray(clip[name][(*[slice(None)] * line.axis, slice(*ends))])
    return piece


def steps_in(clip: Tensors, pulsing: Pulsing) -> int:
    return min(clip[name].shape[line.axis] * pulsing.size // line.frames for name, line in pulsing.inputs.items())


def variants(case: Case, pulsing: Pulsing, rng: np.random.Generator) -> Iterator[Tensors]:
    """The case's own clip, and then that clip turned round in time and scaled, so that no two streams are alike."""
    yield case.feeds
    while True:
        clip = {
            name: x * x.dtype.type(rng.uniform(0.7, 1)) if x.dtype.kind == "f" else x for name, x in case.feeds.items()
        }
        yield clip | {name: np.roll(clip[name], rng.integers(1000), line.axis) for name, line in pulsing.inputs.items()}


def check(case: Case, size: int = 4, clips: int = 7) -> str | None:
    """What went wrong, if anything. The first clip is held to the case's known answers, and the rest to `run`."""
    model, rng = case.load(), np.random.default_rng(0)
    whole, pulsed = model.compile(), model.pulse(case.spec["stream"]["symbol"])
    pool, pulsing = pulsed.compile().pool(size), pulsed.recipe.signature.pulsing
    if pool.why_unbatched:
        return f"not batched: {pool.why_unbatched}"
    supply, callers, finished = variants(case, pulsing, rng), dict[rillet.PooledStream, Caller](), 0
    while finished < clips:
        if pool.free and finished + len(callers) < clips and rng.random() < 0.4:
            callers[pool.stream()] = Caller(clip := next(supply), steps_in(clip, pulsing))
        feeds, is_even = {}, rng.random() < 0.3
        for stream, caller in callers.items():
            if rng.random() < 0.8:
                count = pulsing.size if is_even else int(rng.integers(caller.steps // 8 + 2))
                start, caller.sent = caller.sent, caller.sent + count
                feeds[stream] = cut(caller.clip, pulsing, start, caller.sent if caller.sent < caller.steps else None)
        for stream, outputs in pool.push(feeds).items():
            (caller := callers[stream]).pieces.append(outputs)
            if caller.sent >= caller.steps:
                pieces = [*caller.pieces, stream.flush()]
                got = {name: np.concatenate([x[name] for x in pieces], y.axis) for name, y in pulsing.outputs.items()}
                if complaint := case.mismatch(got, None if caller.clip is case.feeds else whole.run(caller.clip)):
                    return complaint
                stream.close()
                del callers[stream]
                finished += 1
            elif rng.random() < 0.05:
                stream.restore(stream.snapshot())
    return None


def check_in_batches(case: Case) -> str | None:
    """A pool runs its streams alone after a batch has failed, which would hide a fault in the batched code."""
    outcomes, run = list[bool](), StateTables.run

    def recorded(*arguments: Any) -> list[dict[str, Array]]:
        outcomes.append(False)
        results = run(*arguments)
        outcomes[-1] = True
        return results

    with mock.patch.object(StateTables, "run", recorded):
        return check(case) or (None if outcomes and all(outcomes) else "a batch failed, or none ran")


def speed(case: Case, count: int, active: int, pulse: int | None) -> list[float]:
    """CPU microseconds for one stream's pulse: pooled, by `step` and by `push`. Each has its best of several turns."""
    pulsed = case.load().pulse(case.spec["stream"]["symbol"], pulse)
    program, pulsing = pulsed.compile(), pulsed.recipe.signature.pulsing
    pool, first = program.pool(count), cut(case.feeds, pulsing, 0, pulsing.size)
    pooled = {pool.stream(): {name: x.copy() for name, x in first.items()} for _ in range(active)}
    stepped, pushed = ([program.stream() for _ in pooled] for _ in range(2))
    ways: list[Callable[[], object]] = [
        lambda: pool.push(pooled),
        lambda: deque(map(rillet.Stream.step, stepped, pooled.values()), 0),  # each result is dropped at once
        lambda: deque(map(rillet.Stream.push, pushed, pooled.values()), 0),
    ]
    times: list[list[float]] = [[] for _ in ways]
    for _ in range(_ROUNDS):
        for way, taken in zip(ways, times, strict=True):
            taken.append(statistics.median(timeit.repeat(way, "gc.enable()", time.thread_time, _PULSES_IN_A_ROUND, 1)))
    return [min(taken) / active * 1e6 for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["check", "speed"])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--streams", type=int, default=64, help="the size of the pool that is timed")
    parser.add_argument("--active", type=int, help="how many of its rows are in use; all by default")
    parser.add_argument("--pulse", type=int, help="the pulse that is timed; the smallest by default")
    options = parser.parse_args()
    cases = [case for case in find_cases(options.folders) if "output_axes" in case.spec.get("stream", {})]
    if options.command == "check":
        failures = 0
        for case in cases:
            failures += bool(complaint := check_in_batches(case))
            print(f"{case.name}: {complaint or 'ok'}", flush=True)
        sys.exit(f"{failures} of {len(cases)} failed." if failures else 0)
    print("| model | pooled, us | `step`, us | `push`, us | `step` / pooled | `push` / pooled |\n|---|" + "--:|" * 5)
    gains = []
    for case in cases:
        pooled, stepped, pushed = speed(case, options.streams, options.active or options.streams, options.pulse)
        gains.append((stepped / pooled, pushed / pooled))
        print(
            f"| {case.name} | {pooled:.1f} | {stepped:.1f} | {pushed:.1f} | {gains[-1][0]:.2f}x | {gains[-1][1]:.2f}x |"
        )
    means = [statistics.geometric_mean(column) for column in zip(*gains, strict=True)]
    print(f"| geometric mean | | | | {means[0]:.2f}x | {means[1]:.2f}x |")


if __name__ == "__main__":
    main()
