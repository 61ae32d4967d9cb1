"""Running samples through a float graph, in NumPy, to choose scales and to measure what they cost."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from rillet.graph import F64, Array, Error, Fact, Graph, InputError, Node, Op, Rules, Scope
from rillet.ops import Einsum, Gather, Wire, emit, placeholder
from rillet.ops.layers.quantization import LEAST_RANGE
from rillet.ops.spectra import is_spectrum
from rillet.transforms.expansion import expanded, for_quantizing
from rillet.transforms.quantize.layers import Layer, Plan, quantize_layers

_RANKING_SAMPLES = 4

_Watcher = Callable[[Layer, Array, Array], None]
"""Is shown a layer, its activations and its result."""


class LayerReport(NamedTuple):
    name: str
    weights: str
    activations: str
    error: float
    """Of the layer's own result if it is quantized, whether it was or not, given exact inputs."""


@dataclass(frozen=True)
class Report:
    """An error is the RMS of the difference from float32, over the RMS of float32, on the samples."""

    layers: tuple[LayerReport, ...]
    errors: Mapping[str, float]
    """Of each output."""

    def __str__(self) -> str:
        rows = [("layer", *LayerReport._fields[1:]), *((*layer[:3], f"{layer.error:.2g}") for layer in self.layers)]
        width = max(len(row[0]) for row in rows)
        lines = [f"{name:{width}}  {weights:7}  {kind:11}  {error}" for name, weights, kind, error in rows]
        return "\n".join([*lines, *(f'Output "{name}": error {error:.2g}' for name, error in self.errors.items())])


class Calibration:
    """Each of `samples` holds the graph's inputs, in order. With a `block_size`, the layers that can take 4 bits do."""

    def __init__(
        self,
        graph: Graph,
        samples: Sequence[Sequence[Array]],
        activations: str,
        tolerance: float | None,
        block_size: int = 0,
        *,
        spares_spectra: bool = True,
    ):
        self._block_size, graph = block_size, for_quantizing(graph)
        self._graph, self._samples, self._wanted, self._tolerance = graph, samples, activations, tolerance
        self._nodes: dict[Layer, list[Node[Any]]] = {}
        for node in graph.walk():
            if layer := Layer.of(node):
                self._nodes.setdefault(layer, []).append(node)
        if not self._nodes:
            raise Error(
                "cannot quantize this model: it has no matrix product or convolution with float32 weights. "
                "If it is quantized already, compile it as it is."
            )
        self._spectra = set(_spectra(graph) if spares_spectra else ())
        self._ranges = dict.fromkeys(self._nodes, (0.0, 0.0))
        self._expected = self._watch(self._widen_range)

    @cached_property
    def graph(self) -> Graph:
        return quantize_layers(self._graph, self._chosen)

    def report(self) -> Report:
        alone = {layer: _evaluated_alone(layer, plan) for layer, plan in self._plans.items()}
        errors = {layer: _Deviation() for layer in alone}
        self._watch(lambda layer, x, y: errors[layer].add(alone[layer](x), y))
        layers = tuple(
            LayerReport(
                self._nodes[layer][0].origin,
                ("int4" if plan.block_size else "int8") if layer in self._chosen else "float",
                plan.activations if layer in self._chosen else "float",
                errors[layer].relative,
            )
            for layer, plan in self._plans.items()
        )
        return Report(layers, dict(zip(self._graph.output_names, self._errors(expanded(self.graph)), strict=True)))

    def _widen_range(self, layer: Layer, x: Array, y: Array) -> None:
        low, high = self._ranges[layer]
        least, most = float(x.min(initial=0)), float(x.max(initial=0))
        if not math.isfinite(most - least):
            raise InputError(
                f'NaN or infinity reaches "{self._nodes[layer][0].origin}", and no scale can hold it. '
                "Leave that sample out."
            )
        self._ranges[layer] = min(low, least), max(high, most)

    @cached_property
    def _plans(self) -> dict[Layer, Plan]:
        """Where the samples show no range, or a layer's nodes disagree, its activations stay in float."""
        plans = {}
        for layer, (low, high) in self._ranges.items():
            nodes, size = self._nodes[layer], self._block_size
            size = size if size and all(layer.fills_blocks(node, size) for node in nodes) else 0
            wanted = "dynamic" if size and self._wanted == "auto" else self._wanted
            kind, *others = {layer.activations(node, wanted) for node in nodes}
            is_unknown = others or (kind == "static" and high - low < LEAST_RANGE)
            plans[layer] = Plan("float" if is_unknown else kind, low, high, size)
        return plans

    @cached_property
    def _chosen(self) -> dict[Layer, Plan]:
        """All but spectra and the most sensitive, of which a bisection finds how many must stay in float."""
        plans, tolerance = {x: plan for x, plan in self._plans.items() if x not in self._spectra}, self._tolerance

        def is_tolerable(layers: Iterable[Layer]) -> bool:
            graph = quantize_layers(self._graph, {layer: plans[layer] for layer in layers})
            return tolerance is None or max(self._errors(expanded(graph))) <= tolerance

        def harm(layer: Layer) -> float:
            return max(self._errors(quantize_layers(self._graph, {layer: plans[layer]}), _RANKING_SAMPLES))

        if tolerance is None or is_tolerable(plans):
            return plans
        ranked = sorted(plans, key=harm, reverse=True)
        kept = bisect.bisect_left(range(len(ranked)), True, lo=1, key=lambda count: is_tolerable(ranked[count:]))
        return {layer: plans[layer] for layer in ranked[kept:]}

    def _errors(self, graph: Graph, count: int | None = None) -> list[float]:
        errors = [_Deviation() for _ in graph.outputs]
        for results, expected in zip(_evaluated(graph, self._samples[:count]), self._expected, strict=False):
            for error, result, wanted in zip(errors, results, expected, strict=True):
                error.add(result, wanted)
        return [error.relative for error in errors]

    def _watch(self, watcher: _Watcher) -> list[list[Array]]:
        rules = Rules()

        @rules(Einsum, Gather)
        def watch_layer(node: Node[Any]) -> Wire | None:
            layer = Layer.of(node)
            return emit(_Watched(layer, watcher), *node.inputs) if layer else None

        return list(_evaluated(rules.apply(self._graph), self._samples))


def _spectra(graph: Graph) -> Iterator[Layer]:
    for body in graph, *(body for node in graph.walk() for body in node.op.nested_graphs.values()):
        for node in body.nodes:
            if (layer := Layer.of(node)) and is_spectrum(node.output, body.readers.__getitem__):
                yield layer


def _evaluated(graph: Graph, samples: Iterable[Sequence[Array]]) -> Iterator[list[Array]]:
    for number, sample in enumerate(samples):
        try:
            yield graph.evaluate(sample)
        except InputError as error:
            raise InputError(f"cannot calibrate on sample {number}: {error}") from None


@dataclass(frozen=True)
class _Watched(Op):
    """As an operator, it sees every step of a loop too."""

    layer: Layer
    watcher: _Watcher = field(compare=False)

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return self.layer.op.facts(inputs)

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        results = self.layer.op.eval(inputs)
        self.watcher(self.layer, inputs[1 - self.layer.side], results[0])
        return results


def _evaluated_alone(layer: Layer, plan: Plan) -> Callable[[Array], Array]:
    """The quantized layer, as a function of its activations."""

    @lru_cache(1)
    def graph(fact: Fact) -> Graph:
        with Scope():
            x = placeholder("x", fact)
            return Graph.close([x], [layer.quantized(x, plan)])

    return lambda x: graph(Fact(x.dtype, x.shape)).evaluate([x])[0]


@dataclass
class _Deviation:
    """The RMS error over the RMS of what was expected, where that is finite."""

    noise: float = 0
    signal: float = 0

    def add(self, actual: Array, expected: Array) -> None:
        if actual.shape != expected.shape:
            self.noise = math.inf
            return
        finite = np.isfinite(expected)
        a, b = actual[finite].astype(F64), expected[finite].astype(F64)
        self.noise += float(np.square(a - b).sum()) if np.isfinite(a).all() else math.inf
        self.signal += float(np.square(b).sum())

    @property
    def relative(self) -> float:
        return math.sqrt(self.noise / (self.signal or 1))
