"""Quantized tensors, said as dequantize, the float operator, and quantize."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from rillet.formats.common.tf_dialect.values import Variable
from rillet.formats.tflite.contents import Blocks, Quantization
from rillet.graph import F32, DType, is_float
from rillet.ops import Wire, constant, maximum, minimum, rint
from rillet.ops.layers.quantization import dequantize, on_own_scale, quantize, restored
from rillet.ops.quantization import I8, U8

_LEAST_RANGE = 1e-30


@dataclass(frozen=True)
class Stored:
    """A tensor's elements as the file has them, and what they mean."""

    wire: Wire
    quantization: Quantization | None = None
    variable: Variable | None = None
    blocks: Blocks | None = None

    @property
    def real(self) -> Wire:
        if self.blocks:
            return in_blocks(self.wire, constant(self.blocks.scales), constant(self.blocks.zeros))
        if self.quantization is None:
            return self.wire
        return dequantize(self.wire, self.quantization.scale, self.quantization.zero)

    def real_in(self, dtype: DType) -> Wire:
        if self.quantization is None:
            return self.wire.astype(dtype)
        return restored(self.wire, constant(self.quantization.scale, dtype), constant(self.quantization.zero))

    def holding(self, real: Wire) -> Stored:
        """A tensor of the same kind, with the nearest to these values that it can hold."""
        if self.quantization is None:
            return replace(self, wire=real)
        return replace(self, wire=quantize(real, self.quantization.scale, self.quantization.zero, self.wire.dtype))

    def assign(self, wire: Wire) -> None:
        """Leave this for the next call, if the tensor is a variable."""
        if self.variable:
            self.variable.assign(wire)


def in_blocks(steps: Wire, scales: Wire, zeros: Wire) -> Wire:
    """Rows as reals, from a scale and a zero point for each of their blocks."""
    split = steps.reshape((*scales.shape, steps.shape[-1] // scales.shape[-1]))
    return dequantize(split, scales[..., None], zeros[..., None]).reshape(steps.shape)


def is_hybrid(x: Stored, weights: Stored) -> bool:
    """Dynamic-range quantization: integer weights, and activations that are floats between layers."""
    return weights.quantization is not None and is_float(x.wire.dtype)


def weights_for(x: Stored, weights: Stored) -> Stored:
    """Hybrid weights are symmetric, and older converters labelled their signed bytes as unsigned."""
    if weights.quantization and is_hybrid(x, weights) and weights.wire.dtype == U8:
        return Stored(weights.wire.astype(I8), Quantization(weights.quantization.scale, np.zeros((), I8)))
    return weights if weights.quantization or x.quantization else Stored(weights.wire.astype(x.wire.dtype))


def layer_operands(x: Stored, weights: Stored, axes: tuple[int, ...], *, asymmetric: bool) -> tuple[Wire, Wire]:
    """As reals. A hybrid layer first rounds its input to bytes, with one scale for all that lies along `axes`."""
    seen = rounded_rows(x.wire, axes, asymmetric=asymmetric) if is_hybrid(x, weights) else x.real
    return seen, weights_for(x, weights).real


def rounded_rows(x: Wire, axes: tuple[int, ...], *, asymmetric: bool) -> Wire:
    if not asymmetric:
        return on_own_scale(x, axes)
    low, high = minimum(x.min(axes, keepdims=True), 0), maximum(x.max(axes, keepdims=True), 0)
    scale = maximum(high - low, _LEAST_RANGE) * (1 / 255)
    zero = rint(-128 - low / scale).astype(I8)
    return dequantize(quantize(x, scale, zero, I8), scale, zero)


def biased(y: Wire, bias: Stored | None, x: Stored, weights: Stored) -> Wire:
    """An integer bias is added to the integer sums, so it has their scale whatever the file says."""
    if bias is None or bias.wire.size == 0:
        return y
    if x.quantization and weights.quantization and not is_float(bias.wire.dtype):
        scale = (x.quantization.scale * weights.quantization.scale).astype(F32)
        return y + dequantize(bias.wire.reshape([-1]), scale.reshape(-1))
    return y + bias.real.astype(y.dtype).reshape([-1])
