"""Why a program's outputs differ from a reference: the first stage that breaks them, and then the place within it."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rillet.codegen.options import Options
from rillet.driver.pipeline import Pass
from rillet.graph import Error, Graph, Input, Journal, Node, StreamError, ancestry
from rillet.graph.patches import Patch, journalling
from rillet.inspection import engines
from rillet.inspection.engines import Tensors
from rillet.inspection.probes import Difference, Observed, first_difference, observe_kernels
from rillet.inspection.stages import cut_at
from rillet.inspection.tolerances import Gap, leeways, measure_gap
from rillet.ops import Wire

_MOST_NAMED = 3
_REPORT = "This is a fault in rillet: please report it."
_ACCEPT = "If the outputs are close enough, raise --tolerance."


@dataclass(frozen=True)
class Finding:
    node: str | None
    """The first that differs, as the file names it."""
    evidence: str
    cause: str


@dataclass(frozen=True)
class Symptom:
    """The outputs that differ: what they should be, and how nearly."""

    feeds: Tensors
    expected: Tensors
    tolerances: Mapping[str, float]

    def shows_in(self, outputs: Tensors) -> bool:
        return any(measure_gap(outputs[name], y, self.tolerances[name]).beyond for name, y in self.expected.items())

    def shows_in_numpy(self, graph: Graph) -> bool:
        try:
            return self.shows_in(engines.evaluate(graph, self.feeds))
        except Error:  # such as an index that a wrong rewrite has put out of range
            return True


def diagnose(graph: Graph, passes: Sequence[Pass], options: Options, symptom: Symptom) -> Finding:
    """`graph` is right in NumPy, but the code that `passes` lead to is not."""
    for step in passes:
        before, graph = graph, step.run(graph)
        if graph is not before and symptom.shows_in_numpy(graph):
            return _blame_patch(before, step, symptom) if step.has_patches else _blame_pulsing(before, step, symptom)
    return _blame_kernel(graph, options, symptom)


def blame_import(graph: Graph, feeds: Tensors, theirs: Tensors, other: str) -> Finding:
    """`graph` is as imported, with an output for each tensor that the `other` side has given."""
    observed = [{wire: theirs[name] for name, wire in graph.results.items() if name in theirs}]
    if difference := first_difference(graph, feeds, observed, rewritten=True):
        name = next(name for name, wire in graph.results.items() if wire is difference.wire)
        evidence = f'In {other}, given the same inputs, the tensor "{name}" is not what rillet makes it: '
        cause = f"It differs before any rewrite or kernel, so rillet and {other} read the model differently"
        cause += (
            ", or rounding adds up in those nodes. More inner tensors would tell." if difference.origins[1:] else "."
        )
        return Finding(difference.wire.producer.origin, evidence + _described(difference), cause)
    return _blame_drift(graph, feeds, observed, rewritten=True)


def _blame_patch(graph: Graph, step: Pass, symptom: Symptom) -> Finding:
    def replay(limit: int | None) -> tuple[Graph, Journal]:
        with journalling(Journal(limit)) as journal:
            return step.run(graph), journal

    count = len(replay(None)[1].entries)
    fewest = bisect.bisect_left(range(count), True, key=lambda limit: symptom.shows_in_numpy(replay(limit)[0]))
    if (patch := replay(fewest)[1].last_patch) is None:
        return Finding(None, f"The outputs change in {step.activity}, even with no rewrite.", _REPORT)
    culprit = f"the rewrite {patch.rule}, patch {patch.number} of {count} in {step.activity}"
    evidence = "The outputs agree until this node is rewritten"
    verdict = _check_alone(patch, graph, symptom.feeds)
    if verdict is True:
        cause = f"Rounding, which the model amplifies. What tips it over is {culprit}. {_ACCEPT}"
        return Finding(patch.node.origin, f"{evidence}, though its own values stay within rounding.", cause)
    evidence += f": {verdict}." if verdict else "."
    return Finding(patch.node.origin, evidence, f"{culprit[0].upper()}{culprit[1:]}. {_REPORT}")


def _check_alone(patch: Patch, graph: Graph, feeds: Tensors) -> Gap | bool:
    """The patch against the node that it replaces: True if they agree, and False if they cannot be run alone."""
    old, new = patch.node.outputs, patch.wires
    sides = set(ancestry(old)), set(ancestry(new))
    if any(isinstance(node.op, Input) and node.output not in graph.inputs for node in sides[0] | sides[1]):
        return False  # inside a loop or a branch
    both = cut_at(graph, old + new)
    allowed = leeways(both, rewritten=True, shared={w for node in sides[0] & sides[1] for w in node.outputs})
    try:
        for inputs, _ in engines.calls(graph, feeds):
            values = dict(zip(both.outputs, both.evaluate(inputs), strict=True))
            for before, after in zip(old, new, strict=True):
                leeway = allowed[before] | allowed[after]
                gap = measure_gap(values[after], values[before], leeway.tolerance(before))
                if not leeway.excuses(gap):
                    return gap
    except Error:
        return False
    return True


def _blame_pulsing(graph: Graph, step: Pass, symptom: Symptom) -> Finding:
    """Stream ever smaller parts of the model. Each trial leaves the suspect's ancestors, or all the others."""
    allowed = leeways(graph, rewritten=True)

    def gap_at(wire: Wire) -> Gap | None:
        part = cut_at(graph, {"": wire})
        try:
            streamed = engines.evaluate(step.run(part), symptom.feeds)[""]
        except StreamError:  # it has no time axis of its own
            return None
        return measure_gap(streamed, engines.evaluate(part, symptom.feeds)[""], allowed[wire].tolerance(wire))

    def above(wires: Sequence[Wire]) -> set[Node[Any]]:
        return set(ancestry(wires))

    reached = above([graph.results[name] for name in symptom.expected])
    suspects = [wire for node in graph.nodes if node.inputs and node in reached for wire in node.outputs]
    found = Finding(None, "Only the pulsed graph differs, but none of its parts does alone.", f"Rounding. {_ACCEPT}")
    while suspects:
        wire = suspects.pop(len(suspects) // 2)
        if gap := gap_at(wire):
            earlier = above(wire.producer.inputs)
            suspects = [other for other in suspects if (other.producer in earlier) == bool(gap.beyond)]
            if gap.beyond:
                evidence = f"Streamed, it differs from the whole clip, while what it reads does not: {gap}."
                found = Finding(wire.producer.origin, evidence, f"The pulsing of {wire.producer.op.name}. {_REPORT}")
    return found


def _blame_kernel(graph: Graph, options: Options, symptom: Symptom) -> Finding:
    observed, outputs = observe_kernels(graph, symptom.feeds, options)
    if finding := wrong_kernel(graph, symptom.feeds, observed):
        return finding
    if symptom.shows_in(outputs):
        return _blame_drift(graph, symptom.feeds, observed, rewritten=False)
    evidence = "The difference goes away when the model is compiled anew with its kernels' results copied out."
    return Finding(None, evidence, f"The memory plan, a race between threads, or the cache. {_REPORT}")


def wrong_kernel(graph: Graph, feeds: Tensors, observed: Observed) -> Finding | None:
    if (difference := first_difference(graph, feeds, observed, rewritten=False)) is None:
        return None
    when = f" in pulse {difference.call}" if graph.pulsing else ""
    evidence = f"Given the same inputs, its kernel and NumPy differ{when}: {_described(difference)}"
    return Finding(difference.wire.producer.origin, evidence, f"The generated code. {_REPORT}")


def _blame_drift(graph: Graph, feeds: Tensors, observed: Observed, *, rewritten: bool) -> Finding:
    cause = f"Rounding, which accumulates or tips a value over a threshold. {_ACCEPT}"
    evidence = "Given the same inputs, no node differs by more than rounding."
    if difference := first_difference(graph, feeds, observed, rewritten=rewritten, accumulating=True):
        evidence += f" Here the two sides have drifted too far: {difference.gap}."
    return Finding(difference.wire.producer.origin if difference else None, evidence, cause)


def _described(difference: Difference) -> str:
    others = [f'"{name}"' for name in difference.origins if name != difference.wire.producer.origin]
    named = ", ".join(others[-_MOST_NAMED:]) + (
        f" and {len(others) - _MOST_NAMED} more" if others[_MOST_NAMED:] else ""
    )
    return f"{difference.gap}." + (f" It was checked together with {named}." if others else "")
