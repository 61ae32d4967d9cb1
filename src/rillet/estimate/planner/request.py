"""From a model, a platform and the user's choices to an estimate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rillet.codegen.options import Options
from rillet.estimate.cpu.core import target_of
from rillet.estimate.hardware import Element, Hardware
from rillet.estimate.planner.chips import Chip
from rillet.estimate.planner.drafts import Draft
from rillet.estimate.planner.search import Outcome, Search
from rillet.estimate.planner.threads import on_cores, threads_of
from rillet.estimate.simulator.engine import simulate
from rillet.estimate.simulator.results import Estimate
from rillet.estimate.sizes import Values
from rillet.estimate.work import Work, lower
from rillet.graph import Error, Graph, InputError


@dataclass(frozen=True)
class Request:
    """The user's choices. See `Model.estimate`."""

    weights: str = "f32"
    precision: str = "f32"
    warm: bool | None = None
    placement: Mapping[str, str | Sequence[str]] | None = None


def estimate(graph: Graph, hardware: Hardware, values: Values, request: Request) -> Estimate:
    if not hardware.processing_elements or not hardware.memories_of(hardware.processing_elements[0]):
        raise Error("the platform has no processing element, or its first has no memory. Add one.")
    core = hardware.processing_elements[0].config.core
    options = Options(target_of(core), weights=request.weights, precision=request.precision)
    is_warm = bool(core or graph.states) if request.warm is None else request.warm
    lowered = lower(graph, options, values, is_cpu=core is not None)
    call = {"kind": "step" if graph.states else "run", "arrays": len(graph.fed) + len(graph.results)}

    def simulated(draft: Draft) -> Outcome:
        timetable = draft.timetable(call if hardware.call_overheads else None)
        return Outcome(draft, timetable, simulate(timetable, hardware))

    if core:
        pins = _pins(lowered.works, threads_of(hardware), request.placement)
        best = simulated(on_cores(lowered, hardware, options.target, pins, is_warm=is_warm))
    else:
        chip = Chip(hardware)
        pins = _pins(lowered.works, chip.elements, request.placement)
        best = Search(lowered.works, chip, pins, simulated, is_warm=is_warm).fastest()
    unknown = tuple(dict.fromkeys(work.origins[0] for work in lowered.works if not work.is_known))
    is_pulse = graph.pulsing is not None
    return Estimate(best.timetable, hardware, best.draft.kernels, unknown, is_pulse=is_pulse, run=best.run)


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
