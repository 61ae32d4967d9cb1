"""How a reader says that a tensor is quantized.

Dequantize each operand, apply the float layer, and quantize its result: `transforms/integers` turns that into integer
arithmetic. Scales and zero points broadcast as in NumPy, and may be computed while the model runs.
"""

from __future__ import annotations

from numpy.typing import DTypeLike

from rillet.graph import F32, F64, I32
from rillet.ops import maximum, rint
from rillet.ops.quantization import BYTES, I8, NEAREST, Dequantize, Quantize
from rillet.ops.wire import Operand, Wire, as_wire, constant, emit

LEAST_RANGE = 1e-30
"""A smaller range has a scale whose reciprocal may overflow."""


def quantize(x: Wire, scale: Operand, zero: Operand, dtype: DTypeLike) -> Wire:
    """Floats as the nearest integers of `dtype`. Ties go to even, and what is out of range saturates."""
    scale, zero = as_wire(scale, F32), as_wire(zero, I32).astype(dtype)
    if zero.dtype not in BYTES:
        exact = F64 if zero.dtype.itemsize > 2 else F32  # float32 counts only up to 2^24
        return rounded(x.astype(exact) / scale.astype(exact), zero)
    return emit(Quantize(), x, scale.with_rank(x.rank), zero.with_rank(x.rank))


def dequantize(steps: Wire, scale: Operand, zero: Operand = 0) -> Wire:
    """Integers as float32. A constant of 8 bits and several axes stays as it is; any other becomes a float constant."""
    scale, zero = as_wire(scale, F32), as_wire(zero, steps.dtype)
    if steps.dtype not in BYTES or (steps.value is not None and (steps.rank < 2 or steps.size == 1)):
        return restored(steps, scale, zero)
    return emit(Dequantize(), steps, scale.with_rank(steps.rank), zero.with_rank(steps.rank))


def centred(steps: Wire, zero: Operand = 0) -> Wire:
    """`steps - zero` in int32, for a product whose sums are wanted as they are."""
    return dequantize(steps, constant(1, I32), zero)


def on_own_scale(x: Wire, axes: tuple[int, ...]) -> Wire:
    """`x` rounded to int8, with a scale for each row along `axes` that is found while running."""
    scale = maximum(abs(x).max(axes, keepdims=True), LEAST_RANGE) * (1 / 127)
    return dequantize(quantize(x * (1 / scale), 1, 0, I8), 1) * scale


def rounded(steps: Wire, zero: Wire) -> Wire:
    """A real number of steps from `zero`, in its dtype."""
    wide = zero.astype(steps.dtype)
    return (NEAREST[zero.dtype](steps, wide) if zero.dtype in BYTES else rint(steps) + wide).astype(zero.dtype)


def restored(steps: Wire, scale: Wire, zero: Wire) -> Wire:
    """`Dequantize`, spelled out."""
    exact = I32 if steps.dtype == zero.dtype == I32 else scale.dtype
    return (steps.astype(exact) - zero.astype(exact)).astype(scale.dtype) * scale
