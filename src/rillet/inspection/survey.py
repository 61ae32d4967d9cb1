"""All that `rillet info` tells of a model. Each part is worked out only if it is asked for."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from string import Template

from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.printer import program_lines
from rillet.driver import pipeline
from rillet.driver.compiler import executable_of
from rillet.driver.programs import host_options, sizes_among
from rillet.driver.recipes.recipe import Recipe
from rillet.driver.recipes.refusals import streamed
from rillet.estimate.cost import ModelCost, cost_of
from rillet.estimate.sizes import TRIPS, Values
from rillet.graph import Array, Error, Graph, dims
from rillet.inspection import stages
from rillet.inspection.listing import Listing, list_graph, share_out_times
from rillet.inspection.profile import profile
from rillet.model import Model
from rillet.support.text import printable

_SCRIPTS = "graph.js", "layout.js", "canvas.js", "panel.js", "main.js"
_JSON_FORMAT = 1
_PROFILED_SECONDS = 0.5


@dataclass(frozen=True)
class Streaming:
    """What `Model.pulse` makes of one symbol, with the smallest pulse."""

    pulse: int | None
    delays: Mapping[str, int]
    refusal: str | None


class Survey:
    """`model` is `loaded`, perhaps with state added. Without `feeds`, it may have no graph to show."""

    def __init__(
        self, loaded: Model, model: Model, stage: str, feeds: Mapping[str, Array] | None, sizes: Mapping[str, int]
    ) -> None:
        self._loaded, self.model, self.stage, self._feeds, self._given = loaded, model, stage, feeds, sizes
        self._options = host_options(sizes=sizes_among(model.recipe, sizes))
        self._is_general = stages.is_general(model.recipe, feeds)
        self.has_graph = self._is_general or feeds is not None

    @cached_property
    def _decluttered(self) -> Graph:
        recipe = self.model.recipe
        return recipe.require_graph(Error, "show") if self._is_general else recipe.graph_for(self._feeds or {})[0]

    @cached_property
    def _core(self) -> Graph:
        return (self._is_general and self.model.recipe.core_graph) or pipeline.EXPAND.run(self._decluttered)

    @cached_property
    def graph(self) -> Graph:
        if self.stage == "imported":
            return stages.imported(self._loaded.recipe, self._feeds)
        return self._decluttered if self.stage in ("decluttered", "pulsed") else self._prepared

    @cached_property
    def _prepared(self) -> Graph:
        return pipeline.run(pipeline.preparing(self._options), self._core)

    def program_lines(self) -> list[str]:
        """For the stages that are past the graph."""
        if self.stage == "llvm":
            return str(pipeline.generate(self._core, self._options).module).splitlines()
        program = pipeline.lowered(self._prepared, self._options)
        if self.stage == "scheduled":
            program = pipeline.scheduled(pipeline.interleaved(program, self._options))
        return program_lines(program)

    @cached_property
    def _values(self) -> dict[str, int]:
        """Of every symbol: as given, or else a guess."""
        graph, guess = self.graph, SizeHints(self.graph)
        shapes = [fact.shape or () for fact in self.model.inputs.values()] + [wire.shape for wire in graph.inputs]
        own = dims.symbols_of(*(dim for shape in shapes for dim in shape))
        symbols = own.union(*(node.op.binds for node in graph.walk()))
        guessed = {name: guess(dims.symbol(name)) for name in symbols} | {TRIPS: 1}
        fed = graph.sizes_of(self._feeds) if self._feeds else {}
        return guessed | self._sizes_in_data() | Values(self._given, own, graph).known | fed

    def _sizes_in_data(self) -> dict[str, int]:
        """Those that the feeds lead to. Only the nodes that decide them are evaluated."""
        graph = self.graph
        if self._feeds is None or graph.states or not graph.binders:
            return {}
        wires = [wire for node in graph.binders for wire in node.outputs]
        values = dict(
            zip(wires, stages.cut_at(graph, wires).evaluate([*map(self._feeds.__getitem__, graph.fed)]), strict=True)
        )
        found = (
            (node.op.binds, node.op.bound_sizes([values[wire] for wire in node.outputs])) for node in graph.binders
        )
        return {name: size for names, sizes in found for name, size in zip(names, sizes, strict=True)}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The values behind the costs, spelled as `--size` takes them."""
        mentioned = dims.symbols_of(*(entry.formula or 0 for entry in self.listing.walk()))
        mentioned |= dims.symbols_of(*(dim for wire in self.graph.inputs for dim in wire.shape))
        named_first = sorted(mentioned, key=lambda symbol: (symbol.startswith("#"), symbol))
        return {"trips" if name == TRIPS else name: self._values[name] for name in named_first}

    @cached_property
    def listing(self) -> Listing:
        return list_graph(self.graph, self._values, fused=self.stage == "fused")

    @cached_property
    def cost(self) -> ModelCost:
        return cost_of(self.graph, self._values)

    def measure_times(self) -> None:
        assert self._feeds is not None
        arrays = [self._feeds[name] for name in self._core.fed]
        share_out_times(self.listing, profile(self._core, self._options, arrays, _PROFILED_SECONDS))

    @cached_property
    def streaming(self) -> dict[str, Streaming]:
        """For each symbol of the inputs. A model that has state is streamed already."""
        graph = self.model.recipe.core_graph
        if graph is None or graph.states:
            return {}
        symbols = (name for wire in graph.inputs for dim in wire.shape for name in sorted(dims.symbols_of(dim)))
        return {symbol: _streaming(self.model.recipe, symbol) for symbol in dict.fromkeys(symbols)}

    @cached_property
    def host_ops(self) -> list[str]:
        return (self.model.compile() if self._is_general else executable_of(self._core, self._options)).host_ops

    @property
    def states(self) -> dict[str, str]:
        return {state.name: str(wire.fact) for state, wire, _ in self.graph.carried}

    def as_json(self) -> dict[str, object]:
        model, pulsing = self.model, self.model.recipe.signature.pulsing
        outputs = {name: wire.fact for name, wire in self.graph.results.items()} if self.has_graph else model.outputs
        report: dict[str, object] = {
            "format": _JSON_FORMAT,
            "inputs": {name: str(fact) for name, fact in model.inputs.items()},
            "outputs": {name: str(fact) for name, fact in outputs.items()},
            "pulsed": pulsing and {"symbol": pulsing.symbol, "pulse": pulsing.size, "delays": model.delays},
            "streaming": {symbol: vars(found) for symbol, found in self.streaming.items()},
            "stage": self.stage,
        }
        if not self.has_graph:
            return report | dict.fromkeys(("states", "sizes", "cost", "host_ops", "graph"))
        cost = {"flops": self.cost.known.flops, "bytes": self.cost.known.bytes, "unknown": self.cost.unknown}
        cost |= {name: getattr(self.cost, name) for name in ("parameters", "peak_activation_bytes", "state_bytes")}
        report |= {"states": self.states, "sizes": self.sizes, "cost": cost, "host_ops": self.host_ops}
        return report | {"graph": self.listing.as_json()}


def _streaming(recipe: Recipe, symbol: str) -> Streaming:
    try:
        pulsing = streamed(recipe, pipeline.streaming(symbol, None)).pulsing
    except Error as error:
        return Streaming(None, {}, str(error))
    assert pulsing
    return Streaming(pulsing.size, {name: line.delay for name, line in pulsing.outputs.items()}, None)


def page(report: Mapping[str, object], title: str) -> str:
    """A survey as one HTML file, which fetches nothing and runs only its own script.

    The model's text is only ever data: the script draws it on a canvas, or sets it as `textContent`.
    """
    script = "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        title=html.escape(printable(title)),
        style=_asset("page.css"),
        report=json.dumps(report, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return resources.files("rillet.inspection").joinpath("assets", name).read_text("utf-8")
