"""Between real numbers and 8-bit integers. Both operators stay whole until a graph is streamed or compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rillet.graph import F32, I32, Array, Axes, Cost, DType, Fact, Op, dtype_named, scope
from rillet.ops.elementwise import MiniOp
from rillet.ops.functions import rint, where
from rillet.ops.views import broadcast_positions, broadcast_shape
from rillet.ops.wire import Wire

I8, U8 = BYTES = dtype_named("i8"), dtype_named("u8")

FEWEST_DOTTED = 16
"""A shallower sum of bytes is faster in floats."""


def pair_sums(weights: Array, axis: int) -> Array:
    """The most that each two neighbours along `axis` can give together, for factors between 0 and 1."""
    even, odd = (np.moveaxis(weights, axis, 0)[start::2].astype(F32) for start in (0, 1))
    sums: Array = np.abs(even)
    sums[: len(odd)] = np.maximum(np.maximum(sums[: len(odd)], np.abs(odd)), np.abs(even[: len(odd)] + odd))
    return np.asarray(np.moveaxis(sums, 0, axis))


def within_steps(steps: Wire, zero: Wire, dtype: DType) -> Wire:
    """Clipped so that `steps + zero` fits `dtype`. Spelled so, each bound is one instruction, and takes NaN too."""
    low, high = np.iinfo(dtype).min - zero, np.iinfo(dtype).max - zero
    steps = where(steps > low, steps, low)
    return where(steps < high, steps, high)


def _nearest(dtype: DType, steps: Array, zero: Array) -> Array:
    return np.asarray(np.fmin(np.fmax(np.rint(steps) + zero, np.iinfo(dtype).min), np.iinfo(dtype).max))


def _nearest_of_wires(dtype: DType, steps: Wire, zero: Wire) -> Wire:
    return rint(within_steps(steps, zero, dtype)) + zero


NEAREST = {
    dtype: MiniOp(
        f"nearest_{dtype}",
        partial(_nearest, dtype),
        Cost(adds=2, compares=2),
        "f",
        formula=partial(_nearest_of_wires, dtype),
    )
    for dtype in BYTES
}
"""From a real number of steps and a zero point to the nearest byte, all in float32."""


@dataclass(frozen=True)
class Conversion(Op):
    """Takes a tensor, a scale and a zero point. They have one rank, and broadcast."""

    families = ("elementwise", "quantization")

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        return [broadcast_positions(inputs, self.facts(inputs)[0].shape)]

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        (result,) = self.facts(inputs)
        return Cost(adds=1, muls=1) * result.size + Cost.moving(*inputs, result)


@dataclass(frozen=True)
class Quantize(Conversion):
    """`rint(x / scale) + zero`, saturated to the dtype of `zero`. NaN gives the lowest step."""

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        x, scale, zero = inputs
        if x.dtype != F32 or scale.dtype != F32 or zero.dtype not in BYTES:
            raise scope.refuse(f"cannot quantize {x.dtype} to {zero.dtype} with a scale of {scale.dtype}")
        return [Fact(zero.dtype, broadcast_shape([fact.shape for fact in inputs]))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        x, scale, zero = inputs
        return [_nearest(zero.dtype, x / scale, zero).astype(zero.dtype)]


@dataclass(frozen=True)
class Dequantize(Conversion):
    """`(steps - zero) * scale`, in the dtype of `scale`: float32, or int32 for sums that must be exact.

    The steps are bytes, or int32 sums. The zero of sums may be a float.
    """

    is_foldable = False  # so that weights stay small

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        steps, scale, zero = inputs
        is_sound = (
            zero.dtype == steps.dtype if steps.dtype in BYTES else steps.dtype == I32 and zero.dtype in (I32, F32)
        )
        if not is_sound or scale.dtype not in (F32, I32):
            raise scope.refuse(f"cannot dequantize {steps.dtype} from {zero.dtype} with a scale of {scale.dtype}")
        return [Fact(scale.dtype, broadcast_shape([fact.shape for fact in inputs]))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        steps, scale, zero = inputs
        exact = I32 if zero.dtype == I32 else scale.dtype
        return [np.asarray(steps.astype(exact) - zero, scale.dtype) * scale]
