"""From a model to its fastest timetable.

A plan is made for a *budget*: so many of the chip's elements, bytes of SRAM and memories. Budgets come from fixed
ladders, so the plans for a chip include those for every smaller one. They are simulated, and the fastest is kept.
That is why more hardware does not make an estimate worse, whatever the prices that steer each plan get wrong.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rillet.codegen.ir.buffers import Weights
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
_EFFORT = 3000  # tasks that are simulated in the order of their plans' prices
_MOST_EFFORT = 30_000  # and in all, for a model too large for that to try every plan
_HALVINGS = 3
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


class _Budget(NamedTuple):
    channels: int
    count: int
    room: int


def estimate(graph: Graph, hardware: Hardware, values: Values, request: Request) -> Estimate:
    if not hardware.processing_elements or not hardware.memories_of(hardware.processing_elements[0]):
        raise Error("the platform has no processing element, or its first has no memory. Add one.")
    core = hardware.processing_elements[0].config.core
    options = Options(target_of(core), weights=request.weights, precision=request.precision)
    is_warm = bool(core or graph.states) if request.warm is None else request.warm
    lowered = lower(graph, options, values, is_cpu=core is not None)
    call = {"kind": "step" if graph.states else "run", "arrays": len(graph.fed) + len(graph.results)}

    def simulated(draft: Draft) -> _Outcome:
        timetable = draft.timetable(call if hardware.call_overheads else None)
        return _Outcome(draft, timetable, simulate(timetable, hardware))

    if core:
        pins = _pins(lowered.works, threads_of(hardware), request.placement)
        best = simulated(on_cores(lowered, hardware, options.target, pins, is_warm=is_warm))
    else:
        chip = Chip(hardware)
        pins = _pins(lowered.works, chip.elements, request.placement)
        best = _Search(lowered.works, chip, pins, simulated, is_warm=is_warm).fastest()
    unknown = tuple(dict.fromkeys(work.origins[0] for work in lowered.works if not work.is_known))
    is_pulse = graph.pulsing is not None
    return Estimate(best.timetable, hardware, best.draft.kernels, unknown, is_pulse=is_pulse, run=best.run)


class _Search:
    def __init__(
        self,
        works: Sequence[Work],
        chip: Chip,
        pins: Mapping[Work, Sequence[Element]],
        simulated: Callable[[Draft], _Outcome],
        *,
        is_warm: bool,
    ) -> None:
        self._chip, self._simulated, self._is_warm = chip, simulated, is_warm
        self._jobs = jobs = connect(works, keeps_writes_apart=True)
        self._cuts = _cuts(jobs, chip, [pins.get(work, chip.elements) for work in works], is_warm=is_warm)
        self._plans, self._prices = _plans(jobs, self._cuts, chip)
        self._best: tuple[_Budget, _Outcome] | None = None
        self._tried: set[Hashable] = set()
        self._effort = 0

    def fastest(self) -> _Outcome:
        """Plans are tried from the cheapest on. If there are too many, then each resource in turn is cut by halves."""
        widest = max((shard_count(v, self._chip.channels[-1]) for job in self._jobs for v in job.values), default=1)

        def likelihood(budget: _Budget) -> tuple[float, ...]:
            return self._prices[budget], -self._plans[budget].pool, abs(budget.channels - widest), *budget

        budgets = sorted(self._plans, key=likelihood)
        first = self._first_that_fits(budgets)
        most_tasks, is_complete = _FINER * max(self._plans[first].tasks, 8), True

        def is_likely(budget: _Budget) -> bool:
            plan = self._plans[budget]
            is_cheap = self._prices[budget] <= _DEARER * self._prices[first]
            return is_cheap and plan.tasks <= most_tasks and plan not in self._tried

        for budget in filter(is_likely, budgets):
            if not (is_complete := self._effort + self._plans[budget].tasks <= _EFFORT):
                break
            self._try_if_it_fits(budget)
        for resource in () if is_complete else _Budget._fields:
            for budget in self._halvings(resource):
                if is_likely(budget) and self._effort + self._plans[budget].tasks <= _MOST_EFFORT:
                    self._try_if_it_fits(budget)
        assert self._best
        return self._best[1]

    def _first_that_fits(self, budgets: Sequence[_Budget]) -> _Budget:
        """More memories may hold what fewer cannot, and a single element needs no copies."""
        refusals: dict[tuple[int, bool], Error] = {}
        for budget in budgets:
            if (kind := (budget.channels, budget.count > 1)) not in refusals:
                try:
                    self._try(budget)
                except Error as error:
                    refusals[kind] = error
                if self._best:
                    return budget
        raise next(iter(refusals.values()))

    def _halvings(self, resource: str) -> list[_Budget]:
        """The best budget so far, with each lower power of two of one resource."""
        assert self._best
        best, amount = self._best[0], getattr(self._best[0], resource)
        fewer = (best._replace(**{resource: 1 << shift}) for shift in reversed(range((amount - 1).bit_length())))
        return [budget for budget in fewer if budget in self._plans][:_HALVINGS]

    def _try_if_it_fits(self, budget: _Budget) -> None:
        with suppress(Error):
            self._try(budget)

    def _try(self, budget: _Budget) -> None:
        plan, jobs, cuts = self._plans[budget], self._jobs, self._cuts
        least = self._best[1].run.ticks if self._best else math.inf
        self._tried.add(plan)
        if _least_ticks(jobs, cuts, plan.choices) * _GAIN >= least:
            return
        places = place(jobs, cuts, plan.choices, plan.pool)
        if (key := (plan.choices, plan.channels, *places)) in self._tried:
            return
        self._tried.add(key)
        self._effort += plan.tasks
        writer = Writer(self._chip, plan.channels, is_warm=self._is_warm)
        for job, cut, choice, found in zip(jobs, cuts, plan.choices, places, strict=True):
            writer.add(job, choice.counts, [cut.elements[i] for i in found])
        outcome = self._simulated(writer.draft)
        if outcome.run.ticks * _GAIN < least:
            self._best = budget, outcome


def _cuts(jobs: Sequence[Job], chip: Chip, allowed: Sequence[Sequence[Element]], *, is_warm: bool) -> list[Cuts]:
    """Layers repeat, and equal ones share their cuts."""
    made: dict[Hashable, Cuts] = {}
    found, weights = [], {value for job in jobs for value in job.values if isinstance(value.buffer, Weights)}
    kept_bytes = 1.5 * sum(value.bytes for value in weights) if is_warm else math.inf  # with room for the rest
    for job, elements in zip(jobs, allowed, strict=True):
        work = job.work
        if not (able := [element for element in elements if chip.can_run(element, job)]):
            raise Error(f'"{work.origins[0]}" is pinned to "{elements[0].name}", which cannot reach its tensors.')
        ticks, operands = speeds(job, able), [*zip(job.values, job.operands, strict=True)]
        looks = [(operands.index((v, x)), v.shape, v.width, v.is_passed_on, v in weights, x.strides, x.shape) for v, x in operands]
        key = work.sizes, work.parallel, work.operation, len(work.reads), *work.reductions, *looks, *ticks.items()
        if key not in made:
            made[key] = Cuts(job, chip, ticks, kept_bytes)
        found.append(made[key])
    return found


def _plans(jobs: Sequence[Job], cuts: Sequence[Cuts], chip: Chip) -> tuple[dict[_Budget, _Plan], dict[_Budget, float]]:
    """The plan of each budget, and its price."""
    trips = defaultdict[Cuts, int](int)
    for job, cut in zip(jobs, cuts, strict=True):
        trips[cut] += job.work.repeat
    plans, prices = {}, {}
    for channels, (i, count), (j, room) in itertools.product(chip.channels, *map(enumerate, (chip.counts, chip.rooms))):
        budget, chosen = _Budget(channels, count, room), {cut: cut.choose(i, j, channels) for cut in trips}
        pool = max([min(count, _BRANCHES), *(choice.elements for choice, _ in chosen.values())])
        plans[budget] = _Plan(tuple(chosen[cut][0] for cut in cuts), pool, channels)
        prices[budget] = sum(price * trips[cut] for cut, (_, price) in chosen.items())
    return plans, prices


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
