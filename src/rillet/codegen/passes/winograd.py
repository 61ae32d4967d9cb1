"""Convolutions with fewer multiplications, by the method of Toom, Cook and Winograd.

A tile of `m` results of a filter with `k` taps is a product of polynomials, which `m + k - 1` points settle. So the
inputs and the weights are each taken to those points, multiplied there, and the products are taken back. All three
stages are contractions.

A result then takes on the rounding errors of its whole tile, and any NaN in it. Silence beside a sound would become
noise. So in float32, tiles run only on an input whose neighbouring positions are found to be alike in magnitude.
"""

from __future__ import annotations

import itertools
import math
import operator
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.passes.int16 import speed_of
from rillet.codegen.passes.layers import Layer
from rillet.graph import F32, Array, Dim, Graph, Node, Rules, dims, dtype_named, has_one_reader
from rillet.ops import Einsum, Pad, Window, Wire, constant, contract, emit, pad
from rillet.ops.bodies import branch
from rillet.target.processors import Target

_POINTS = 0, 1, -1, 2, -1 / 2, -2, 1 / 2  # and infinity. The first few are those that round the least.
_MOST_POINTS_IN_ALL = 36  # errors multiply from axis to axis
_LANES = 16  # or fewer

# What moving one float costs, in multiply-adds.
_CACHED, _UNCACHED, _WEIGHT = 8, 20, 32
_CACHED_FLOATS = 1 << 18
_LEAST_GAIN, _LEAST_CHECKED_GAIN = 1.15, 1.6  # checked tiles need the plain convolution beside them, and its weights

_MOST_UNEVEN = 256  # the ratio between the energies of neighbouring positions
_LEAST_ENERGY, _MOST_ENERGY = 1e-30, 1e30


@dataclass(frozen=True)
class _Sliding:
    """One of a convolution's windows, and the labels that its axes have there."""

    window: Window
    position: int
    tap: int
    taps: int
    count: Dim

    def tiles(self, results: int) -> Dim:
        return dims.ceil_divide(self.count, results * self.window.dilation)

    def covered(self, results: int) -> Dim:
        return self.tiles(results) * results * self.window.dilation


_Plan: TypeAlias = dict[_Sliding, int]
"""How many results a tile has along each window. With 1, the window stays as it is."""


def convolve_by_tiles(graph: Graph, hint: SizeHints, target: Target, *, is_fast: bool) -> Graph:
    """The convolutions for which it pays. With `is_fast` they need no check, and their products will be narrowed."""
    rules, dots = Rules(), target.dots_for(dtype_named("i16")) if is_fast else []
    given = {x for node in graph.nodes for x in node.inputs if x.value is not None}  # so that tiles are not tiled again

    @rules(Einsum)
    def convolution_by_tiles(node: Node[Einsum]) -> Wire | None:
        weights = [x for x in node.inputs if x.value is not None]
        if node.output.dtype != F32 or len(weights) != 1 or weights[0] not in given:
            return None
        conv = _Convolution(Layer(node, hint), speed_of(dots[0], target) if dots else 1)
        plan = conv.best_plan(_LEAST_GAIN if is_fast else _LEAST_CHECKED_GAIN)
        if not plan or not conv.layer.tolerates_error:
            return None
        return conv.by_tiles(plan, list(node.op.result)) if is_fast else conv.checked(plan)

    return rules.apply(graph) if any(isinstance(node.op, Window) for node in graph.nodes) else graph


class _Convolution:
    def __init__(self, layer: Layer, speed: float) -> None:
        """`speed` is that of its products, over float32."""
        self.layer, self._speed, self._slidings = layer, speed, list[_Sliding]()
        x, (labels, own, _), summed = layer.x, layer.labels, layer.op.summed
        sizes = dict(zip(labels, x.shape, strict=True)) | layer.sizes
        while isinstance(window := x.producer.op, Window) and has_one_reader(x):
            position, tap = labels[window.axis], labels[-1]
            if position in own or tap not in summed or not isinstance(window.size, int):
                break
            self._slidings.append(_Sliding(window, position, tap, window.size, sizes[position]))
            x, labels = x.producer.inputs[0], labels[:-1]
        self._x, self._labels = x, labels

        def size_of(chosen: set[int]) -> int:
            return layer.hint(dims.product(sizes[label] for label in chosen))

        self._channels, self._filters = size_of(set(labels) & set(summed)), layer.filters
        self._batch = size_of(set(labels) - {*own, *(s.position for s in self._slidings)})

    def best_plan(self, least_gain: float) -> _Plan | None:
        slidings = self._slidings
        if min(self._channels, self._filters) < _LANES or len({s.position for s in slidings}) < len(slidings):
            return None
        # Tiles take more weights, which is a loss on a short clip. So a length that is not known must pay if short too.
        shares = (1, 1 / 8) if sum(not isinstance(s.count, int) for s in slidings) == 1 else (1,)  # images vary less
        plain, *plans = _plans(slidings)

        def cost(plan: _Plan) -> float:
            return statistics.geometric_mean(self._cost(plan, self._batch * share) for share in shares)

        best = min(plans, key=cost, default=plain)
        return best if cost(best) * least_gain < cost(plain) else None

    def _cost(self, plan: _Plan, batch: float) -> float:
        channels, filters, hint = self._channels, self._filters, self.layer.hint
        positions = batch * math.prod(hint(s.covered(m) if m > 1 else s.count) for s, m in plan.items())
        weights = channels * (filters + -filters % _LANES) * math.prod(m + s.taps - 1 for s, m in plan.items())
        tiled = [(s, m) for s, m in plan.items() if m > 1]
        growths = list(itertools.accumulate(((m + s.taps - 1) / m for s, m in tiled), operator.mul))
        floats = positions * (channels + filters)
        move = _CACHED if floats * max(growths, default=1) < _CACHED_FLOATS else _UNCACHED
        stages = sum(growth * (2 * move + m + s.taps - 1) for growth, (s, m) in zip(growths, tiled, strict=True))
        trimming = 2 * move * positions * filters * any(s.covered(m) != s.count for s, m in tiled)
        narrowing = 3 * move * positions * channels * max(growths, default=1) * (self._speed > 1)
        products = weights * max(positions / math.prod(plan.values()), _WEIGHT) / self._speed
        return max(products + floats * stages + trimming + narrowing, 1)

    def by_tiles(self, plan: _Plan, result: list[Hashable]) -> Wire:
        return _convolve(self._x, list(self._labels), self.layer.weights, self.layer.labels[1], result, plan)

    def checked(self, plan: _Plan) -> Wire | None:
        """None if some weights are zero, since a result could then be zero though no input is."""
        layer = self.layer
        labels, own, result = layer.labels
        if not layer.weights.all():
            return None
        order = sorted(result, key=own.__contains__)  # a branch's result lies in this order, so filters go last
        (y,) = branch(
            self._is_even(plan),
            lambda: [self.by_tiles(plan, list(order))],
            lambda: [contract(self._windows(), labels, constant(layer.weights), own, order)],
        )
        return y.transpose(map(order.index, result))

    def _windows(self) -> Wire:
        return reduce(lambda x, s: emit(s.window, x), reversed(self._slidings), self._x)

    def _is_even(self, plan: _Plan) -> Wire:
        """Whether no position is far quieter than another in its tile, and none is silent or not finite."""
        x = self._x
        while isinstance(op := x.producer.op, Pad) and op.axis in (s.window.axis for s in plan) and not op.value:
            (x,) = x.producer.inputs
        kept = [label for label in self._labels if label not in self.layer.op.summed]
        energy = loudest = contract(x, self._labels, x, self._labels, kept)
        for s, results in plan.items():
            axis, reach = kept.index(s.position), (results + s.taps - 1) * s.window.dilation
            loudest = pad(loudest, axis, reach, reach).windows(axis, 2 * reach + 1).max(-1)
        is_even = (loudest <= energy * _MOST_UNEVEN) & (energy > _LEAST_ENERGY) & (energy < _MOST_ENERGY)
        return is_even.min()


def _plans(slidings: Sequence[_Sliding]) -> list[_Plan]:
    """The first is the plain convolution."""
    choices = [[1, *range(2, len(_POINTS) + 3 - s.taps if s.window.stride == 1 else 0)] for s in slidings]
    plans = (dict(zip(slidings, chosen, strict=True)) for chosen in itertools.product(*choices))
    return [p for p in plans if math.prod(m + s.taps - 1 for s, m in p.items() if m > 1) <= _MOST_POINTS_IN_ALL]


def _matrices(results: int, taps: int) -> tuple[Array, Array, Array]:
    """From inputs to points, from taps to points, and from results to points. The first and last are exact."""
    points = np.array(_POINTS[: results + taps - 2], float)

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [np.delete(points, i) for i in range(len(points))]
    inputs = np.vstack([*(np.append(np.poly(roots)[::-1], 0) for roots in others), np.poly(points)[::-1]])
    scales = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
    return inputs, powers(taps) / np.array(scales)[:, None], powers(results)


def _convolve(
    x: Wire,
    labels: list[Hashable],
    weights: Array,
    weight_labels: Sequence[int],
    result: list[Hashable],
    plan: _Plan,
) -> Wire:
    """A tiled window's tap label comes to count its points, and its position label its tiles."""
    tiled = {s: _matrices(m, s.taps) for s, m in plan.items() if m > 1}
    for s in tiled:
        x = pad(x, s.window.axis, 0, s.covered(plan[s]) - s.count)
    for s, (from_inputs, from_taps, _) in tiled.items():
        points, dilation, axis = len(from_inputs), s.window.dilation, weight_labels.index(s.tap)
        x = x.windows(s.window.axis, points * dilation, plan[s] * dilation)
        x, labels = x.reshape((*x.shape[:-1], points, dilation)), [*labels, s.tap, (s, "phase")]
        read = [*labels[:-2], "input", labels[-1]]
        x = contract(x, read, constant(from_inputs, F32), [s.tap, "input"], labels)
        weights = np.moveaxis(np.tensordot(from_taps, weights, (1, axis)), 0, axis)
    for s in (s for s in plan if s not in tiled):
        x, labels = x.windows(s.window.axis, s.taps, s.window.stride, s.window.dilation), [*labels, s.tap]

    order = [*result, *itertools.chain(*((s.tap, (s, "phase")) for s in tiled))]
    y = contract(x, labels, constant(weights, F32), weight_labels, order)
    for s, (_, _, from_results) in reversed(tiled.items()):
        axis, rest = order.index(s.position), order[:-2]
        spread = [*rest[: axis + 1], "result", (s, "phase"), *rest[axis + 1 :]]
        y, order = contract(y, order, constant(from_results, F32), [s.tap, "result"], spread), rest
        y = y.reshape((*y.shape[:axis], s.covered(plan[s]), *y.shape[axis + 3 :]))
    for s in tiled:
        y = y.narrow(result.index(s.position), 0, s.count)
    return y
