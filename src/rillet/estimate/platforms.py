"""The public face of estimating. What needs the extra `estimate` is imported where it is used."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rillet.driver.recipes import Recipe
from rillet.estimate import sizes
from rillet.estimate.cost import ModelCost, cost_of
from rillet.graph import Error, Fact, Graph, InputError, LoadError, Node, Rules, dims, missing_extra
from rillet.graph.graph import is_outside
from rillet.ops import Elementwise, Wire, emit
from rillet.ops.layers.trigonometry import ARCTAN
from rillet.ops.quantization import NEAREST
from rillet.runtime.building import building
from rillet.transforms import expansion

if TYPE_CHECKING:
    from rillet.estimate.hardware import Element, Hardware
    from rillet.estimate.simulator.results import Estimate

PlatformSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_OWN_FORMULAS = {ARCTAN, *NEAREST.values()}
_PRESETS = Path(__file__).parent / "presets"


class Platform:
    """A machine to estimate for. Make one with `Platform.load` or `Platform.host`."""

    def __init__(self, hardware: Hardware) -> None:
        if isinstance(hardware, str | os.PathLike):
            raise LoadError("a Platform is made by Platform.load or Platform.host, not by calling its class.")
        self.hardware = hardware

    @classmethod
    def load(cls, source: PlatformSource) -> Platform:
        """Read a YAML file in GWR's platform format, or a mapping of the same form, or take the preset of that name."""
        require_extra()
        from rillet.estimate.hardware import Hardware  # needs the extra

        if isinstance(source, Mapping):
            return cls(Hardware.of(source))
        if not isinstance(source, str | os.PathLike):
            raise LoadError(f"a platform is a YAML file's path, a mapping or the name of a preset, not {source!r}.")
        presets = {path.stem: path for path in sorted(_PRESETS.glob("*.yaml"))}
        if not os.path.exists(source) and source not in presets:  # noqa: PTH110  (which raises for a long name)
            raise LoadError(f'there is no platform file "{source}". The presets are: {", ".join(presets)}.')
        return cls(Hardware.load(source if Path(source).is_file() else presets.get(str(source), source)))

    @classmethod
    def host(cls, threads: int = 1) -> Platform:
        """So many cores of this machine, of which one is measured now by micro-benchmarks. Keep it with `save`."""
        require_extra()
        from rillet.estimate.cpu.calibration import calibrate  # needs the extra

        if not isinstance(threads, int) or not 1 <= threads <= 1024:
            raise InputError(f"threads must be a whole number from 1 to 1024, not {threads!r}.")
        return cls(calibrate(threads))

    @property
    def elements(self) -> dict[str, Element]:
        """Its processing elements, by name."""
        return {element.name: element for element in self.hardware.processing_elements}

    def save(self, path: str | os.PathLike[str]) -> None:
        self.hardware.save(path)

    def simulate(self, timetable: str | os.PathLike[str]) -> Estimate:
        """Run a YAML file in GWR's timetable format."""
        from rillet.estimate.simulator.results import Estimate  # these need the extra
        from rillet.estimate.simulator.timetable import Timetable

        return Estimate(Timetable.load(timetable), self.hardware)

    def __repr__(self) -> str:
        return f"<rillet.Platform of {', '.join(self.elements)}>"


def require_extra() -> None:
    if not all(map(find_spec, ("pydantic", "simpy", "yaml"))):
        raise Error(f"platforms need {missing_extra('estimate')}")


def cost(recipe: Recipe, given: Mapping[str, int]) -> ModelCost:
    graph, values = _graph_at(recipe, given, expanded=False)
    return cost_of(graph, values.known)


def estimate(recipe: Recipe, platform: Platform | PlatformSource, given: Mapping[str, int], **choices: Any) -> Estimate:
    hardware = (platform if isinstance(platform, Platform) else Platform.load(platform)).hardware
    from rillet.estimate.planner import request  # needs the extra

    graph, values = _graph_at(recipe, given, expanded=True)
    for wire in graph.inputs:
        for dim in wire.shape:
            values(dim)
    return building(Error, lambda: request.estimate(graph, hardware, values, request.Request(**choices)))


def _graph_at(recipe: Recipe, given: Mapping[str, int], *, expanded: bool) -> tuple[Graph, sizes.Values]:
    """As for a run: the general graph if there is one and it admits these sizes, or else one made for just them."""
    facts = {name: fact for name, fact in recipe.inputs.items() if isinstance(fact, Fact)}
    symbols = dims.symbols_of(*(dim for fact in facts.values() for dim in fact.shape))
    if graph := recipe.graph:
        is_plain = expanded and not any(is_outside(node.op) or _is_users_mini_op(node) for node in graph.walk())
        graph = recipe.require_core_graph(Error, "cost") if is_plain else _as_counted(graph, expanded)
        values = sizes.Values(given, symbols, graph)
        if (complaint := values.broken_guard(graph)) is None:
            return graph, values
        of_inputs = sizes.Values({name: given[name] for name in symbols & given.keys()}, symbols)
        if graph.pulsing or not symbols <= given.keys() or not of_inputs.broken_guard(graph):
            raise InputError(complaint)
    elif len(facts) < len(recipe.inputs):
        recipe.require_graph(Error, "cost")
    fed = sizes.Values({name: value for name, value in given.items() if name in symbols}, symbols)
    feeds = {name: np.broadcast_to(np.zeros((), f.dtype), tuple(map(fed, f.shape))) for name, f in facts.items()}
    graph, needed = recipe.graph_for(feeds)
    if needed:
        raise InputError(f'the value of "{min(needed)}" decides this model\'s shapes. Fix it with with_weights.')
    graph = _as_counted(graph, expanded)
    return graph, sizes.Values(given, symbols, graph)


def _as_counted(graph: Graph, expanded: bool) -> Graph:
    """An outside operator counts as its expansion, unless it states its cost."""
    if not expanded:
        return expansion.for_counting(graph)
    graph = expansion.expanded(graph, expansion.states_its_cost)
    return _as_stated.apply(graph) if any(map(_is_users_mini_op, graph.walk())) else graph


def _is_users_mini_op(node: Node[Any]) -> bool:
    op = node.op
    return isinstance(op, Elementwise) and op.function.formula is not None and op.function not in _OWN_FORMULAS


_as_stated = Rules()


@_as_stated(Elementwise)
def price_as_stated(node: Node[Elementwise]) -> Wire | None:
    """Without its formula, a user's mini-op is one term of a kernel, with the counts that it states."""
    if not _is_users_mini_op(node):
        return None
    stated = replace(node.op.function, name=f"{node.op.name} as stated", formula=None, declutter=None)
    return emit(Elementwise(stated), *node.inputs)
