"""The layers of a float graph that have weights, and how each is put in QDQ form."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from rillet.graph import F32, Graph, Node, Rules, dims
from rillet.ops import Constant, Einsum, Gather, Pad, ViewOp, Window, Wire, constant, emit
from rillet.ops.layers.quantization import LEAST_RANGE, dequantize, on_own_scale, quantize
from rillet.ops.quantization import FEWEST_DOTTED, I8, U8, pair_sums
from rillet.transforms.quantize.blocks import product_in_blocks, rows_in_blocks

Activations: TypeAlias = Literal["static", "dynamic", "float"]

_LEAST_TABLE = 1 << 16
_WIDE = 64


@dataclass(frozen=True)
class Layer:
    """A product with constant weights, or a look-up in a large table. Nodes that share both are one layer."""

    op: Einsum | Gather
    side: int
    """Which operand the weights are."""
    weights: Constant

    @classmethod
    def of(cls, node: Node[Any]) -> Layer | None:
        op, stored = node.op, [(i, x.producer.op) for i, x in enumerate(node.inputs) if x.value is not None]
        if not isinstance(op, Einsum | Gather) or len(stored) != 1 or node.output.dtype != F32:
            return None
        ((side, weights),) = stored
        assert isinstance(weights, Constant)
        value = weights.value
        if isinstance(op, Gather) and (value.size < _LEAST_TABLE or value.size == value.shape[op.axis]):
            return None
        is_sound = value.dtype == F32 and value.ndim > 1 and value.size > 1 and np.isfinite(value).all()
        return cls(op, side, weights) if is_sound else None

    def _summed_axes(self, side: int) -> tuple[int, ...]:
        """Those along which one scale serves. A table has a scale for each row."""
        op = self.op
        if isinstance(op, Gather):
            return tuple(axis for axis in range(self.weights.value.ndim) if axis != op.axis)
        return tuple(sorted(map(op.operands[side].index, op.summed)))

    def activations(self, node: Node[Any], wanted: str) -> Activations:
        """A row of windows has no scale of its own that its neighbours would share, so convolutions are static."""
        if isinstance(self.op, Gather) or wanted == "float":
            return "float"
        x, axes = node.inputs[1 - self.side], self._summed_axes(1 - self.side)
        if wanted == "static" or _has_windows(x):
            return "static"
        depth = dims.product(x.shape[axis] for axis in axes)
        is_wide = isinstance(depth, int) and min(depth, self.weights.value.size // depth) >= _WIDE
        return "dynamic" if wanted == "dynamic" or (is_wide and x.rank - 1 in axes) else "static"

    def fills_blocks(self, node: Node[Any], size: int) -> bool:
        """Whether it is a plain matrix product or takes whole rows of a table, and is at least one block deep."""
        op, x, shape = self.op, node.inputs[1 - self.side], self.weights.value.shape
        if isinstance(op, Gather):
            return op.axis != x.rank - 1 and x.shape[-1] == 1 and shape[-1] >= size
        is_plain = set(op.left) & set(op.right) == set(op.summed) and not _has_windows(x)
        return is_plain and math.prod(shape[axis] for axis in self._summed_axes(self.side)) >= size

    def quantized(self, x: Wire, plan: Plan) -> Wire:
        op, size = self.op, plan.block_size
        if size and isinstance(op, Gather):
            return rows_in_blocks(op, self.weights.value, x, size)
        if size and isinstance(op, Einsum):
            rounds_input = plan.activations == "dynamic"
            return product_in_blocks(op, self.side, self.weights.value, x, size, rounds_input=rounds_input)
        if plan.activations == "static":
            x = _on_fixed_scale(x, plan.low, plan.high)
        elif plan.activations == "dynamic":
            x = on_own_scale(x, self._summed_axes(1 - self.side))
        weights = self._in_bytes(in_pairs=plan.activations != "float")
        return emit(self.op, *((x, weights) if self.side else (weights, x)))

    def _in_bytes(self, *, in_pairs: bool) -> Wire:
        """A slightly coarser scale lets x86 multiply neighbours in pairs, with an instruction that would saturate."""
        weights, axes = self.weights.value, self._summed_axes(self.side)
        depth = max(axes, key=weights.shape.__getitem__, default=None)
        is_paired = in_pairs and depth is not None and weights.shape[depth] >= FEWEST_DOTTED
        largest = (pair_sums(weights, depth or 0) if is_paired else np.abs(weights)).max(axes, keepdims=True)
        scale = np.where(largest > LEAST_RANGE, largest / 127, 1).astype(F32)
        return dequantize(constant(np.rint(weights / scale), I8), scale)


@dataclass(frozen=True)
class Plan:
    """What is done to the activations of a layer, and the range that calibration found for them."""

    activations: Activations
    low: float = 0
    high: float = 0
    block_size: int = 0
    """If set, the weights are 4 bits each, in blocks of so many."""


def quantize_layers(graph: Graph, plans: Mapping[Layer, Plan]) -> Graph:
    rules = Rules()

    @rules(Einsum, Gather)
    def quantize_layer(node: Node[Any]) -> Wire | None:
        layer = Layer.of(node)
        return layer.quantized(node.inputs[1 - layer.side], plans[layer]) if layer and layer in plans else None

    return rules.apply(graph)


def _on_fixed_scale(x: Wire, low: float, high: float) -> Wire:
    """Before any padding and windows, so that each element is rounded once."""
    views = _views_behind(x)
    scale = (high - low) / 255
    zero = math.floor(0.5 - low / scale)
    x = dequantize(quantize(views[0].inputs[0] if views else x, scale, zero, U8), scale, zero)
    for view in views:
        x = emit(view.op, x)
    return x


def _has_windows(x: Wire) -> bool:
    return any(isinstance(view.op, Window) for view in _views_behind(x))


def _views_behind(x: Wire) -> list[Node[Any]]:
    """From the earliest Pad or Window that `x` is a view of."""
    views: list[Node[Any]] = []
    while isinstance(op := x.producer.op, ViewOp) or (isinstance(op, Pad) and op.value == 0):
        views.insert(0, x.producer)
        (x,) = x.producer.inputs
    return next((views[i:] for i, view in enumerate(views) if isinstance(view.op, Pad | Window)), [])
