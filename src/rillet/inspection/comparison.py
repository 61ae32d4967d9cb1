"""One model on one set of feeds: its compiled outputs beside a reference's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from rillet.codegen.options import Options
from rillet.driver import pipeline
from rillet.driver.pipeline import Pass
from rillet.driver.programs import compile_recipe
from rillet.driver.recipes import Pulsed
from rillet.graph import Graph
from rillet.inspection import engines
from rillet.inspection.diagnosis import Finding, Symptom, blame_import, diagnose, wrong_kernel
from rillet.inspection.engines import Tensors
from rillet.inspection.probes import observe_kernels
from rillet.inspection.stages import PulseArguments, imported, passes, seeded
from rillet.inspection.tolerances import ROUNDING, Gap, leeways, measure_gap
from rillet.model import Model
from rillet.runtime.program import Program

_REPEATS = 3


@dataclass(frozen=True)
class Foreign:
    """Answers from outside rillet."""

    name: str
    outputs: Tensors
    """The model's outputs, or as many of them as it has."""
    tensors: Callable[[], Tensors]
    """Gives the outputs and any inner tensors, by the file's names."""


@dataclass(frozen=True)
class Verdict:
    gaps: Mapping[str, Gap | None]
    """For each output that the reference has. None if it is random."""
    explain: Callable[[], Finding] | None
    """None if all agree. It may take many runs."""

    @property
    def differs(self) -> bool:
        """Whether an output differs. If none does, `explain` is about a wrong kernel behind a random output."""
        return any(gap and gap.beyond for gap in self.gaps.values())


class Comparison:
    """With `pulsed`, the arguments of `pulse`, what is compared is the stream."""

    def __init__(
        self,
        model: Model,
        feeds: Tensors,
        options: Options,
        pulsed: PulseArguments | None = None,
        tolerance: float | None = None,
    ) -> None:
        self._model, self._feeds, self._options = model, feeds, options
        self._pulsed, self._tolerance = pulsed, tolerance

    def against_numpy(self) -> Verdict:
        """The reference is the graph as it was imported, so that rewrites are checked as well as kernels."""
        route = self._route(seeding=True)
        return self._verdict(route, engines.evaluate(route.imported, self._feeds), route.diagnose)

    def against_whole_clip(self) -> Verdict:
        route = self._route(seeding=True)
        whole = _Route(route.whole, route.whole, route.imported, self._feeds, self._options, None)

        def explain(symptom: Symptom) -> Finding:
            """NumPy says which side is wrong."""
            answers = engines.evaluate(route.imported, self._feeds)
            truth = Symptom(self._feeds, {name: answers[name] for name in symptom.expected}, symptom.tolerances)
            return (whole if truth.shows_in(whole.outputs) else route).diagnose(truth)

        return self._verdict(route, whole.outputs, explain)

    def against(self, foreign: Foreign, cut: Callable[[list[str]], Model]) -> Verdict:
        """`cut` loads the model again, with these outputs."""
        route = self._route(seeding=False)

        def explain(symptom: Symptom) -> Finding:
            if not symptom.shows_in_numpy(route.imported):
                return route.diagnose(symptom)
            theirs = foreign.tensors()
            exposed = route.imported if theirs.keys() <= route.imported.results.keys() else None
            exposed = exposed or imported(cut(list(theirs)).recipe, self._feeds)
            return blame_import(exposed, self._feeds, theirs, foreign.name)

        return self._verdict(route, foreign.outputs, explain)

    def _route(self, *, seeding: bool) -> _Route:
        whole, graph = self._model, imported(self._model.recipe, None if self._pulsed else self._feeds)
        if seeding and (fixed := seeded(graph)) is not graph:
            from rillet.driver.recipes.traced import FromGraph  # for start-up time: it imports the tracer

            whole, graph = Model(FromGraph(fixed)), fixed
        model = Model(Pulsed(whole.recipe, *self._pulsed)) if self._pulsed else whole
        return _Route(model, whole, graph, self._feeds, self._options, self._pulsed)

    def _verdict(self, route: _Route, expected: Tensors, explain: Callable[[Symptom], Finding]) -> Verdict:
        allowed, gaps = leeways(route.imported, rewritten=True), dict[str, Gap | None]()
        for name, wire in route.imported.results.items():
            if name in expected:
                tolerance = allowed[wire].tolerance(wire)
                is_narrow = (self._options.weights, self._options.precision) != ("f32", "f32")
                tolerance = max(tolerance, ROUNDING[2]) if tolerance and is_narrow else tolerance
                tolerance = tolerance if self._tolerance is None else self._tolerance
                is_random = allowed[wire].is_random and route.varies(name)
                gaps[name] = None if is_random else measure_gap(route.outputs[name], expected[name], tolerance)
        if differing := {name: gap.tolerance for name, gap in gaps.items() if gap and gap.beyond}:
            symptom = Symptom(self._feeds, {name: expected[name] for name in differing}, differing)
            return Verdict(gaps, partial(explain, symptom))
        if None in gaps.values() and (finding := self._check_kernels(route)):
            return Verdict(gaps, lambda: finding)
        return Verdict(gaps, None)

    def _check_kernels(self, route: _Route) -> Finding | None:
        """Check each kernel against NumPy, which is all that can be done for a random output."""
        graph = pipeline.run(route.passes, route.imported)
        return wrong_kernel(graph, self._feeds, observe_kernels(graph, self._feeds, self._options)[0])


@dataclass(frozen=True)
class _Route:
    """From an imported graph to the outputs of the very program that a user would get."""

    model: Model
    whole: Model
    imported: Graph
    feeds: Tensors
    options: Options
    pulsed: PulseArguments | None

    @property
    def passes(self) -> list[Pass]:
        return passes(self.options, self.pulsed)

    @cached_property
    def _program(self) -> Program:
        recipe, options = self.model.recipe, self.options
        return compile_recipe(recipe, options.threads, options.weights, options.sizes, options.precision)

    def _run(self) -> Tensors:
        return engines.run(self._program, self.model.recipe.signature.pulsing, self.feeds)

    @cached_property
    def outputs(self) -> Tensors:
        return self._run()

    @cached_property
    def _repeats(self) -> list[Tensors]:
        return [self._run() for _ in range(_REPEATS)]

    def diagnose(self, symptom: Symptom) -> Finding:
        return diagnose(self.imported, self.passes, self.options, symptom)

    def varies(self, name: str) -> bool:
        """An operator that may be random often is not: noise may be scaled by zero, and most functions are pure."""
        return any(measure_gap(again[name], self.outputs[name], 0).beyond for again in self._repeats)
