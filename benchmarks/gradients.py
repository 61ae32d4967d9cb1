"""Time a gradient run beside the forward run, and check it against float64 central differences."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import rillet
from benchmarks import report
from benchmarks.cases import Case, Tensors, find_cases
from benchmarks.rounds import ROUNDS, interleaved
from rillet.graph import Fact, Graph, Node
from rillet.graph.facts import F32, F64
from rillet.ops import Constant, Elementwise, If, Wire, constant, placeholder

_STEP = 1e-8
"""Relative to the tensor's RMS. It is small so that few of a network's kinks lie within it."""
_TOLERANCE = 1e-3


def in_float64(graph: Graph) -> Graph:
    def widened(fact: Fact) -> Fact:
        return Fact(F64, fact.shape) if fact.dtype == F32 else fact

    def build(node: Node[Any], inputs: list[Wire]) -> Sequence[Wire]:
        op = node.op
        if isinstance(op, Constant):
            return [constant(op.value, widened(node.output.fact).dtype)]
        changes: dict[str, Any] = {label: in_float64(body) for label, body in op.nested_graphs.items()}
        if isinstance(op, Elementwise) and op.to is not None and op.to == F32:
            changes["to"] = F64
        if isinstance(op, If):
            changes["results"] = tuple(map(widened, op.results))
        return node.rebuilt(inputs, replace(op, **changes)).outputs

    with graph.scope(nested=True):
        inputs = [placeholder(n, widened(x.fact)) for n, x in zip(graph.input_names, graph.inputs, strict=True)]
        return replace(Graph.close(inputs, graph.replay(inputs, build)), output_names=graph.output_names)


def directional_error(model: rillet.Model, feeds: Tensors, seeds: Tensors, grads: Tensors) -> float:
    """The error of `grads` along a random direction, over the RMS of the slopes along such directions."""
    fed = model.weights_as_inputs([name for name in grads if name not in feeds])
    graph = in_float64(fed.recipe.require_graph(rillet.Error, "check"))
    point = {name: x.astype(F64) if x.dtype == F32 else x for name, x in {**model.weights, **feeds}.items()}
    scales = {name: np.sqrt(np.mean(point[name] ** 2)) or 1.0 for name in grads}
    random = np.random.default_rng(1)
    direction = {name: random.standard_normal(point[name].shape) * scale for name, scale in scales.items()}

    def loss(step: float) -> float:
        moved = point | {name: point[name] + step * towards for name, towards in direction.items()}
        outputs = dict(zip(graph.output_names, graph.evaluate([moved[n] for n in graph.input_names]), strict=True))
        return sum(float(np.vdot(outputs[name], seed)) for name, seed in seeds.items())

    slope = sum(float(np.vdot(grads[name], towards)) for name, towards in direction.items())
    typical = np.linalg.norm([np.linalg.norm(grads[name].astype(F64)) * scale for name, scale in scales.items()])
    return float(abs((loss(_STEP) - loss(-_STEP)) / (2 * _STEP) - slope) / (typical or 1))


def choices(case: Case, model: rillet.Model) -> Mapping[str, list[str]]:
    """What to differentiate by. For a model of tokens, the largest weight stands in for the inputs."""
    weights = model.weights
    if floats := [name for name, x in case.feeds.items() if x.dtype == F32]:
        return {"the inputs": floats, "all weights": list(weights)}
    largest = max(weights, key=lambda name: weights[name].size)
    return {largest: [largest], "all weights": list(weights)}


def measured(case: Case, model: rillet.Model, wrt: list[str], threads: int, rounds: int) -> tuple[list[str], bool]:
    forward, backward = model.compile(threads=threads), model.vjp(wrt).compile(threads=threads)
    random = np.random.default_rng(0)
    seeds = {n: random.standard_normal(y.shape, F32) for n, y in forward.run(case.feeds).items() if y.dtype == F32}
    feeds = {**case.feeds, **{f"grad.{name}": seed for name, seed in seeds.items()}}
    results = backward.run(feeds)
    error = directional_error(model, case.feeds, seeds, {name: results[f"grad.{name}"] for name in wrt})
    complaint = case.mismatch(results) or (backward.host_ops and f"{backward.host_ops} run in NumPy")
    if complaint:
        report.note(f"{case.name}: {complaint}")
    times = interleaved({"forward": partial(forward.run, case.feeds), "both": partial(backward.run, feeds)}, rounds)
    cells = [*(f"{seconds * 1e6:,.0f}" for seconds in times.values()), f"{times['both'] / times['forward']:.1f}"]
    return [*cells, f"{error:.0e}"], error <= _TOLERANCE and not complaint


def main(arguments: Sequence[str] | None = None) -> int:
    parser = report.command_line(__doc__)
    parser.add_argument("--rounds", type=report.positive, default=ROUNDS, help=f"(default: {ROUNDS})")
    parser.add_argument("--wrt", action="append", help="an input or a weight to differentiate by; repeatable")
    options = parser.parse_args(arguments)
    rows, all_right = [], True
    for case in find_cases(options.folders):
        report.note(case.name)
        model = case.load()
        for label, wrt in ({", ".join(options.wrt): options.wrt} if options.wrt else choices(case, model)).items():
            try:
                cells, is_right = measured(case, model, wrt, options.threads, options.rounds)
            except rillet.Error as error:
                report.note(str(error))
                cells, is_right = ["refused", "", "", ""], False
            rows.append([case.name, label, *cells])
            all_right &= is_right
    report.print_table(["case", "gradient by", "forward", "with gradient", "ratio", "error"], rows)
    report.print_conditions(f"Microseconds, medians of {options.rounds} interleaved rounds.", options.threads)
    return int(not all_right)


if __name__ == "__main__":
    sys.exit(main())
