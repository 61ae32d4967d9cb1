"""Float products on int16 operands, with no calibration.

The channels of each position are scaled to a Euclidean norm just under 2**15, and those of each filter to one just
under 2**16. By Cauchy and Schwarz, no partial sum of their products can then overflow int32. A convolution scales each
tap's sum by the norm of the position that it read, so a quiet passage is as exact as a loud one, and NaN and infinity
reach just the results that they reach in float32.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rillet.codegen.passes.layers import Layer, ScaledSum
from rillet.codegen.passes.rounding import rounded
from rillet.graph import F32, F64, Array, Node, dtype_named
from rillet.ops import (
    MixedEinsum,
    Pad,
    Reshape,
    ViewOp,
    Window,
    Wire,
    constant,
    emit,
    maximum,
    minimum,
    pad,
    sqrt,
    with_dim,
)
from rillet.target.dots import DotInstruction
from rillet.target.processors import Target

_I16 = dtype_named("i16")
_LARGEST = (1 << 15) - 1
_MOST_CHANNELS = 2048  # under one scale. The error grows with their square root
_FEWEST_FILTERS = 8
_SMALLEST, _GREATEST = float(np.finfo(F32).tiny), float(np.finfo(F32).max)
_UNEVEN = 16  # the ratio of a channel's weights to the usual ones

# In multiply-adds of whole vectors.
_PER_POSITION, _PER_VECTOR, _PER_TAP, _PER_LAYER = 30, 14, 4, 400
_LEAST_GAIN = 1.1


@dataclass(frozen=True)
class Narrowing:
    layer: Layer
    dot: DotInstruction
    label: int
    """Of the channels: the summed axis that shares a scale."""
    source: Wire
    """What is converted, before any windows repeat its elements."""
    axis: int
    views: tuple[tuple[Node[Any], int], ...]
    """From the source to the layer, each with the channels' axis after it."""

    @classmethod
    def of(cls, layer: Layer, target: Target) -> Narrowing | None:
        """None unless it is possible, and pays."""
        dots, label = target.dots_for(_I16), layer.longest
        if not dots or label is None or layer.dtype != F32 or layer.filters < _FEWEST_FILTERS:
            return None
        found = cls(layer, dots[0], label, *_before_windows(layer.x, layer.labels[0].index(label)))
        return found if found._gain(target) > _LEAST_GAIN and layer.tolerates_error else None

    @property
    def stages(self) -> int:
        return -(-self.layer.sizes[self.label] // _MOST_CHANNELS)

    def _gain(self, target: Target) -> float:
        layer, lanes, channels = self.layer, target.lanes(F32), self.layer.sizes[self.label]
        vectors = layer.rows * layer.weights.size / layer.filters * -(-layer.filters // lanes)
        positions = layer.hint(self.source.size) / channels
        converting = _PER_LAYER + positions * (_PER_POSITION + _PER_VECTOR * channels / lanes)
        return vectors / (vectors * (1 / speed_of(self.dot, target) + _PER_TAP / channels) + converting)

    def wire(self) -> Wire:
        layer, channels = self.layer, self.layer.sizes[self.label]
        own, room = layer.labels[1].index(self.label), math.sqrt(channels) / 2 + 1  # for rounding each element
        gains = _gains_of_channels(layer.weights, own)
        weights = layer.weights if gains is None else layer.weights / gains
        steps = _steps_of_filters(weights, layer, own, room)
        whole = constant(np.rint(weights / np.where(steps > 0, steps, 1)), _I16)
        words, scales = _narrowed(self.source, self.axis, _LARGEST - room, gains)
        words, whole = pad(words, self.axis, 0, channels % 2), pad(whole, own, 0, channels % 2)
        operands = self._viewed(words), whole, self._viewed(scales)
        return emit(ScaledSum(*layer.labels, F32, self.label, self.dot), *operands) * layer.for_results(steps)

    def _viewed(self, x: Wire) -> Wire:
        count = x.shape[self.axis]
        for node, axis in self.views:
            op = node.op
            x = x.reshape(with_dim(op.shape, axis, count)) if isinstance(op, Reshape) else emit(op, x)
        return x


def speed_of(dot: DotInstruction, target: Target) -> float:
    """Over float32. A dot that needs an addition after it shares its ports with that, the more so the wider it is."""
    return 2 if dot.gives == "total" or not target.has_fma else 1.5 if target.vector_bytes < 64 else 1.2


def _narrowed(x: Wire, axis: int, norm: float, gains: Array | None) -> tuple[Wire, Wire]:
    """`x * gains` as int16 with this norm along the axis, and the step that each unit stands for."""
    labels = tuple(range(x.rank))
    if gains is None:  # the squares are float64, in which they can neither overflow nor vanish
        squares = emit(MixedEinsum(labels, labels, labels[:axis] + labels[axis + 1 :], F64), x, x)
    else:
        gains = gains.reshape([-1 if i == axis else 1 for i in labels])
        wide, x = x.astype(F64) * gains, x * gains
        squares = (wide * wide).sum(axis)
    step = (sqrt(squares.unsqueeze(axis)) * (1 / norm)).astype(F32)
    # Where the norm is infinite, the infinite elements keep their signs and the others vanish.
    units = x * minimum(maximum(1 / step, _SMALLEST), _GREATEST)
    return rounded(minimum(maximum(units, -_LARGEST), _LARGEST), _I16), step


def _gains_of_channels(weights: Array, axis: int) -> Array | None:
    """What to move from each channel's weights to its inputs, if some are far from the rest.

    Tiny weights often go with a huge input, as with features in different units. That input would take the whole norm.
    """
    largest = np.abs(weights).max(tuple(i for i in range(weights.ndim) if i != axis), keepdims=True)
    usual = np.median(largest[largest > 0]) if largest.any() else 1
    gains: Array = np.maximum(largest / np.clip(largest, usual / _UNEVEN, usual * _UNEVEN), _SMALLEST)
    return gains.astype(F32) if (gains < 1 / 2).any() or (gains > 2).any() else None


def _steps_of_filters(weights: Array, layer: Layer, axis: int, room: float) -> Array:
    """For each filter, the finest at which no tap's norm passes 2**16, and no weight int16."""
    norms = np.linalg.norm(weights.astype(F64), axis=axis, keepdims=True)
    steps = np.maximum(norms / (2 * _LARGEST - room), np.abs(weights).max(axis, keepdims=True) / (_LARGEST - 1))
    summed = tuple(layer.labels[1].index(label) for label in layer.op.summed)
    finest: Array = steps.max(summed, keepdims=True).astype(F32)
    return np.where(finest < _SMALLEST, 0, finest)


def _before_windows(x: Wire, axis: int) -> tuple[Wire, int, tuple[tuple[Node[Any], int], ...]]:
    """Back through the views and padding that leave the axis alone, as far as the first Window or Pad of them."""
    views: list[tuple[Node[Any], int]] = []
    found = x, axis, tuple(views)
    while isinstance(op := (node := x.producer).op, ViewOp | Pad) and not (isinstance(op, Pad) and op.value):
        reads = op.axes(node.input_facts)[0][axis]
        if len(reads) != 1 or not reads[0].is_same_position or node.inputs[0].shape[reads[0].axis] != x.shape[axis]:
            break
        views.insert(0, (node, axis))
        x, axis = node.inputs[0], reads[0].axis
        found = (x, axis, tuple(views)) if isinstance(op, Window | Pad) else found
    return found
