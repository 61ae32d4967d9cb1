"""From a model to its fastest timetable.

A plan is made for a *budget*: so many of the chip's elements, bytes of SRAM and memories. Budgets come from fixed
ladders, so the plans for a chip include those for every smaller one. They are simulated, and the fastest is kept.
That is why more hardware does not make an estimate worse, whatever the prices that steer each plan get wrong.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rillet.codegen.options import Options
from rillet.estimate.cpu.core import target_of
from rillet.estimate.hardware import Element, Hardware
from rillet.estimate.planner.chips import Chip
from rillet.estimate.planner.cuts import Choice, Cuts, speeds
from rillet.estimate.planner.dataflow import Job, Value, connect
from rillet.estimate.planner.drafts import Draft, shard_count
from rillet.estimate.planner.placing import Writer, place
from rillet.estimate.planner.threads import on_cores, threads_of
from rillet.estimate.simulator.engine import Run, simulate
from rillet.estimate.simulator.results import Estimate
from rillet.estimate.simulator.timetable import Timetable
from rillet.estimate.sizes import Values
from rillet.estimate.work import Work, lower
from rillet.graph import Error, Graph, InputError

_GAIN = 1.01  # what a plan must gain on one with a lower price, which is plainer
_DEARER, _FINER = 2, 5  # a plan with so many times the price or the tasks of the cheapest is not simulated
_EFFORT = 6000  # tasks that are simulated, after which the best plan so far is kept
_BRANCHES = 4  # elements that kernels too small to cut may spread over


@dataclass(frozen=True)
class Request:
    """The user's choices. See `Model.estimate`."""

    weights: str = "f32"
    precision: str = "f32"
    warm: bool | None = None
    placement: Mapping[str, str | Sequence[str]] | None = None


class _Outcome(NamedTuple):
    draft: Draft
    timetable: Timetable
    run: Run


class _Plan(NamedTuple):
    choices: tuple[Choice, ...]
    pool: int
    channels: int

    @property
    def tasks(self) -> int:
        return sum(math.prod(choice.counts) for choice in self.choices)


def estimate(graph: Graph, hardware: Hardware, values: Values, request: Request) -> Estimate:
    if not hardware.processing_elements or not hardware.memories_of(hardware.processing_elements[0]):
        raise Error("the platform has no processing element, or its first has no memory. Add one.")
    core = hardware.processing_elements[0].config.core
    options = Options(target_of(core), weights=request.weights, precision=request.precision)
    is_warm = bool(core or graph.states) if request.warm is None else request.warm
    lowered = lower(graph, options, values, is_cpu=core is not None)
    call = {"kind": "step" if graph.states else "run", "arrays": len(graph.fed) + len(graph.results)}
    search = _Search(hardware, call if hardware.call_overheads else None, is_warm=is_warm)
    if core:
        pins = _pins(lowered.works, threads_of(hardware), request.placement)
        best = search.simulated(on_cores(lowered, hardware, options.target, pins, is_warm=is_warm))
    else:
        chip = Chip(hardware)
        best = search.fastest(lowered.works, chip, _pins(lowered.works, chip.elements, request.placement))
    unknown = tuple(dict.fromkeys(work.origins[0] for work in lowered.works if not work.is_known))
    is_pulse = graph.pulsing is not None
    return Estimate(best.timetable, hardware, best.draft.kernels, unknown, is_pulse=is_pulse, run=best.run)


class _Search:
    def __init__(self, hardware: Hardware, call: Mapping[str, Any] | None, *, is_warm: bool) -> None:
        self._hardware, self._call, self._is_warm = hardware, call, is_warm

    def simulated(self, draft: Draft) -> _Outcome:
        timetable = draft.timetable(self._call)
        return _Outcome(draft, timetable, simulate(timetable, self._hardware))

    def fastest(self, works: Sequence[Work], chip: Chip, pins: Mapping[Work, Sequence[Element]]) -> _Outcome:
        jobs = connect(works, keeps_writes_apart=True)
        cuts = _cuts(jobs, chip, [pins.get(work, chip.elements) for work in works])
        best, tried, effort = None, set[Hashable](), 0
        refusals: dict[tuple[int, bool], Error] = {}
        for plan, is_hopeless in _plans(jobs, cuts, chip):
            # More memories may hold what these cannot, and a single element needs no copies.
            if (kind := (plan.channels, plan.pool > 1)) in refusals and not best:
                continue
            if best and (is_hopeless or effort + plan.tasks > _EFFORT):
                continue
            if best and _least_ticks(jobs, cuts, plan.choices) * _GAIN >= best.run.ticks:
                continue
            try:
                places = place(jobs, cuts, plan.choices, plan.pool)
                if (key := (plan.choices, plan.channels, *places)) in tried:
                    continue
                tried.add(key)
                effort += plan.tasks
                writer = Writer(chip, plan.channels, is_warm=self._is_warm)
                for job, cut, choice, found in zip(jobs, cuts, plan.choices, places, strict=True):
                    writer.add(job, choice.counts, [cut.elements[i] for i in found])
                outcome = self.simulated(writer.draft)
            except Error as error:
                refusals[kind] = error
                continue
            if best is None or outcome.run.ticks * _GAIN < best.run.ticks:
                best = outcome
        if best is None:
            raise next(iter(refusals.values()))
        return best


def _cuts(jobs: Sequence[Job], chip: Chip, allowed: Sequence[Sequence[Element]]) -> list[Cuts]:
    """Layers repeat, and equal ones share their cuts."""
    made: dict[Hashable, Cuts] = {}
    found = []
    for job, elements in zip(jobs, allowed, strict=True):
        work = job.work
        if not (able := [element for element in elements if chip.can_run(element, job)]):
            raise Error(f'"{work.origins[0]}" is pinned to "{elements[0].name}", which cannot reach its tensors.')
        ticks, operands = speeds(job, able), [*zip(job.values, job.operands, strict=True)]
        looks = [(operands.index((v, x)), v.shape, v.width, v.is_passed_on, x.strides, x.shape) for v, x in operands]
        key = work.sizes, work.parallel, work.operation, len(work.reads), *work.reductions, *looks, *ticks.items()
        if key not in made:
            made[key] = Cuts(job, chip, ticks)
        found.append(made[key])
    return found


def _plans(jobs: Sequence[Job], cuts: Sequence[Cuts], chip: Chip) -> Iterator[tuple[_Plan, bool]]:
    """The distinct plans of all budgets, cheapest first, each with whether it is too unlike the first to beat it."""
    trips = defaultdict[Cuts, int](int)
    for job, cut in zip(jobs, cuts, strict=True):
        trips[cut] += job.work.repeat
    widest = max((shard_count(value, chip.channels[-1]) for job in jobs for value in job.values), default=1)
    prices: dict[_Plan, float] = {}
    for channels, count, room in itertools.product(chip.channels, *map(range, map(len, (chip.counts, chip.rooms)))):
        chosen = {cut: cut.choose(count, room, channels) for cut in trips}
        choices = tuple(chosen[cut][0] for cut in cuts)
        pool = max([min(chip.counts[count], _BRANCHES), *(choice.elements for choice, _ in chosen.values())])
        price, plan = sum(price * trips[cut] for cut, (_, price) in chosen.items()), _Plan(choices, pool, channels)
        prices[plan] = min(price, prices.get(plan, math.inf))
    first, *_ = plans = sorted(prices, key=lambda plan: (prices[plan], -plan.pool, abs(plan.channels - widest)))
    most = _FINER * max(first.tasks, 8)
    for plan in plans:
        yield plan, prices[plan] > _DEARER * prices[first] or plan.tasks > most


def _least_ticks(jobs: Sequence[Job], cuts: Sequence[Cuts], choices: Sequence[Choice]) -> float:
    """A bound that no simulation beats: the computing along the longest chain of kernels."""
    ends = defaultdict[Value, float](float)
    for job, cut, choice in zip(jobs, cuts, choices, strict=True):
        reads, fastest = len(job.work.reads), next(iter(cut.ticks.values()))
        start = max((ends[value] for value in job.values[:reads]), default=0)
        for value in job.values[reads:]:
            ends[value] = max(ends[value], start + fastest * job.work.repeat / choice.elements)
    return max(ends.values(), default=0)


def _pins(
    works: Sequence[Work], elements: Sequence[Element], placement: Mapping[str, str | Sequence[str]] | None
) -> dict[Work, list[Element]]:
    """The elements that each pinned kernel may use."""
    if not isinstance(placement, Mapping | None):
        raise InputError(f'placement must be a dict such as {{"node": "pe0"}}, not {placement!r}.')
    by_name, pins = {element.name: element for element in elements}, dict[Work, list[Element]]()
    for node, given in (placement or {}).items():
        names = list(given) if isinstance(given, list | tuple) else [given]
        if not names or not all(isinstance(name, str) and name in by_name for name in names):
            raise InputError(f'"{node}" is pinned to {given!r}, but the elements to use are: {", ".join(by_name)}.')
        if not (found := [work for work in works if node in work.origins]):
            raise InputError(f'no kernel computes a node "{node}". The origins of an estimate\'s nodes are the names.')
        for work in found:
            pins[work] = [element for element in pins.get(work, elements) if element.name in names]
            if not pins[work]:
                raise InputError(f'"{" + ".join(work.origins)}" is one kernel, but its nodes are pinned apart.')
    return pins
