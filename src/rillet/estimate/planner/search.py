"""The fastest plan for a chip whose elements work from SRAM.

A plan is made for a *budget*: so many elements of one of the chip's teams, bytes of SRAM and memories. Budgets come
from fixed ladders, so the plans for a chip include those for every smaller one. The one that simulates fastest is kept.
That is why more hardware does not make an estimate worse, whatever the prices that steer each plan get wrong.
A large model has too many plans for that, so of those with many tasks only the likeliest are simulated.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple

from rillet.codegen.ir.buffers import Weights
from rillet.estimate.hardware import Element
from rillet.estimate.planner.chips import Chip
from rillet.estimate.planner.cuts import Choice, Cuts, speeds
from rillet.estimate.planner.dataflow import Job, Value, connect
from rillet.estimate.planner.drafts import Draft, shard_count
from rillet.estimate.planner.placing import Writer, place
from rillet.estimate.simulator.engine import Run
from rillet.estimate.simulator.timetable import Timetable
from rillet.estimate.work import Work
from rillet.graph import Error

_GAIN = 1.01  # what a plan must gain on one with a lower price, which is plainer
_DEARER, _FINER = 2, 5  # a plan with so many times the price or the tasks of the cheapest is not likely
_SHORT = 200  # tasks. A plan with no more is simulated even so, since a price can be far off
_EFFORT = 5000  # tasks that are simulated of likely plans, and as many again of short ones
_MOST_EFFORT = 30_000  # and in all, for a model too large for that
_HALVINGS = 3
_BRANCHES = 4  # elements that kernels too small to cut may spread over


class Outcome(NamedTuple):
    draft: Draft
    timetable: Timetable
    run: Run


class _Plan(NamedTuple):
    choices: tuple[Choice, ...]
    pool: int
    channels: int
    team: int

    @property
    def tasks(self) -> int:
        return sum(math.prod(choice.counts) for choice in self.choices)


class _Budget(NamedTuple):
    channels: int
    elements: int
    room: int
    team: int


class Search:
    def __init__(
        self,
        works: Sequence[Work],
        chip: Chip,
        pins: Mapping[Work, Sequence[Element]],
        simulated: Callable[[Draft], Outcome],
        *,
        is_warm: bool,
    ) -> None:
        self._chip, self._simulated, self._is_warm = chip, simulated, is_warm
        self._jobs = jobs = connect(works, keeps_writes_apart=True)
        self._cuts: list[list[Cuts]] = []
        self._plans, self._prices = dict[_Budget, _Plan](), dict[_Budget, float]()
        for team in chip.teams:
            with suppress(Error) if self._cuts else nullcontext():  # only the whole chip must be able to run it all
                cuts = _cuts(jobs, chip, [pins.get(work, team) for work in works], is_warm=is_warm)
                for budget, plan, price in _plans(jobs, cuts, chip, len(self._cuts)):
                    self._plans[budget], self._prices[budget] = plan, price
                self._cuts.append(cuts)
        self._best: tuple[_Budget, Outcome] | None = None
        self._tried: set[Hashable] = set()
        self._effort = 0

    def fastest(self) -> Outcome:
        """Likely plans are tried from the cheapest on, and then all short ones.

        If too many are likely, each resource in turn is cut by halves.
        """
        widest = max((shard_count(v, self._chip.channels[-1]) for job in self._jobs for v in job.values), default=1)

        def likelihood(budget: _Budget) -> tuple[float, ...]:
            return self._prices[budget], -self._plans[budget].pool, abs(budget.channels - widest), *budget

        budgets = sorted(self._plans, key=likelihood)
        first = self._first_that_fits(budgets)
        most_tasks, is_complete = _FINER * self._plans[first].tasks, True
        # Prices overrate what more memories gain, so they are compared only for the same number.
        cheapest = {budget.channels: self._prices[budget] for budget in reversed(budgets)}

        def is_likely(budget: _Budget) -> bool:
            plan = self._plans[budget]
            is_cheap = self._prices[budget] <= _DEARER * cheapest[budget.channels]
            return is_cheap and plan.tasks <= most_tasks and plan not in self._tried

        for budget in filter(is_likely, budgets):
            if not (is_complete := self._effort + self._plans[budget].tasks <= _EFFORT):
                break
            self._try_if_it_fits(budget)
        for resource in () if is_complete else ("channels", "elements", "room"):
            for budget in self._halvings(resource):
                if is_likely(budget) and self._effort + self._plans[budget].tasks <= _MOST_EFFORT:
                    self._try_if_it_fits(budget)
        most_effort = self._effort + _EFFORT
        for budget in sorted(budgets, key=lambda budget: self._plans[budget].tasks):
            if (plan := self._plans[budget]).tasks > _SHORT or self._effort > most_effort:
                break
            if plan not in self._tried:
                self._try_if_it_fits(budget)
        assert self._best
        return self._best[1]

    def _first_that_fits(self, budgets: Sequence[_Budget]) -> _Budget:
        """More memories may hold what fewer cannot, and a single element needs no copies."""
        refusals: dict[tuple[int, bool], Error] = {}
        for budget in budgets:
            if (kind := (budget.channels, budget.elements > 1)) not in refusals:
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
        plan, jobs, cuts = self._plans[budget], self._jobs, self._cuts[budget.team]
        least = self._best[1].run.ticks if self._best else math.inf
        self._tried.add(plan)
        if _least_ticks(jobs, cuts, plan.choices) * _GAIN >= least:
            return
        places = place(jobs, cuts, plan.choices, plan.pool)
        elements = [[cut.elements[i] for i in found] for cut, found in zip(cuts, places, strict=True)]
        if (key := (plan.choices, plan.channels, *(e.name for found in elements for e in found))) in self._tried:
            return
        self._tried.add(key)
        self._effort += plan.tasks
        writer = Writer(self._chip, plan.channels, is_warm=self._is_warm)
        for job, choice, found in zip(jobs, plan.choices, elements, strict=True):
            writer.add(job, choice.counts, found)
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
        looks = [
            (operands.index((v, x)), v.shape, v.width, v.is_passed_on, v in weights, x.strides, x.shape)
            for v, x in operands
        ]
        key = work.sizes, work.parallel, work.operation, len(work.reads), *work.reductions, *looks, *ticks.items()
        if key not in made:
            made[key] = Cuts(job, chip, ticks, kept_bytes)
        found.append(made[key])
    return found


def _plans(jobs: Sequence[Job], cuts: Sequence[Cuts], chip: Chip, team: int) -> Iterator[tuple[_Budget, _Plan, float]]:
    """The plan of each budget, and its price."""
    trips = defaultdict[Cuts, int](int)
    for job, cut in zip(jobs, cuts, strict=True):
        trips[cut] += job.work.repeat
    budgets = itertools.product(chip.channels, enumerate(chip.counts), enumerate(chip.rooms))
    for channels, (i, count), (j, room) in budgets:
        chosen = {cut: cut.choose(i, j, channels) for cut in trips}
        pool = max([min(count, _BRANCHES), *(choice.elements for choice, _ in chosen.values())])
        plan = _Plan(tuple(chosen[cut][0] for cut in cuts), pool, channels, team)
        yield _Budget(channels, count, room, team), plan, sum(price * trips[cut] for cut, (_, price) in chosen.items())


def _least_ticks(jobs: Sequence[Job], cuts: Sequence[Cuts], choices: Sequence[Choice]) -> float:
    """A bound that no simulation beats: the computing along the longest chain of kernels."""
    ends = defaultdict[Value, float](float)
    for job, cut, choice in zip(jobs, cuts, choices, strict=True):
        reads, fastest = len(job.work.reads), next(iter(cut.ticks.values()))
        start = max((ends[value] for value in job.values[:reads]), default=0)
        for value in job.values[reads:]:
            ends[value] = max(ends[value], start + fastest * job.work.repeat / choice.elements)
    return max(ends.values(), default=0)
