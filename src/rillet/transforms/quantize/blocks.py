"""Float weights rounded to 4 bits, with a scale for each block of them."""

from __future__ import annotations

import math

import numpy as np

from rillet.graph import F32, Array, dims
from rillet.ops import Einsum, Gather, Wire, constant, emit
from rillet.ops.blocks import MIDDLE, pack
from rillet.ops.layers.blocks import product_of_steps, unpacked
from rillet.ops.layers.quantization import LEAST_RANGE


def rounded_blocks(weights: Array, size: int) -> tuple[Array, Array]:
    """Steps from 0 to 15, `[..., blocks, size]`, and the scales that go with a zero point of 8, `[..., blocks]`.

    The extreme of a block gets the step -8, whatever its sign, so that all 16 are used. The scale is then fitted to the
    steps by least squares, and rounded to float16 where that holds it, which halves its storage.
    """
    padded = np.pad(weights, [*[(0, 0)] * (weights.ndim - 1), (0, -weights.shape[-1] % size)])
    blocks = padded.reshape((*weights.shape[:-1], -1, size))
    low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
    first = np.where(high - LEAST_RANGE > -low, high, np.minimum(low, -LEAST_RANGE)) / -MIDDLE
    units = blocks / first
    steps = np.minimum(np.rint(units), MIDDLE - 1)
    fits = np.einsum("...k,...k", units, steps) / np.maximum(np.einsum("...k,...k", steps, steps), 1)
    scales, half = (first[..., 0] * fits).astype(F32), np.finfo(np.float16)
    is_held = (np.abs(scales) >= half.tiny) & (np.abs(scales) <= half.max)
    return (steps + MIDDLE).astype(np.uint8), np.where(is_held, np.where(is_held, scales, 0).astype(half.dtype), scales)


def product_in_blocks(op: Einsum, side: int, weights: Array, x: Wire, size: int, *, rounds_input: bool) -> Wire:
    """For weights, the operand on this `side`, whose only axes in common with `x` are summed."""
    own, others = op.operands[side], op.operands[1 - side]
    summed = [label for label in others if label in op.summed]
    filters, rows = ([label for label in labels if label not in summed] for labels in (own, others))
    table = weights.transpose([*map(own.index, filters + summed)])
    x = x.transpose(map(others.index, rows + summed))
    depth, lengths = math.prod(table.shape[len(filters) :]), x.shape[: len(rows)]
    steps, scales = rounded_blocks(table.reshape(-1, depth), size)
    y = product_of_steps(x.reshape((*lengths, depth)), steps, scales, np.array(MIDDLE), rounds_input=rounds_input)
    return y.reshape((*lengths, *table.shape[: len(filters)])).transpose(map((rows + filters).index, op.result))


def rows_in_blocks(op: Gather, table: Array, indices: Wire, size: int) -> Wire:
    """For a look-up that takes the table's last axis whole."""
    steps, scales = rounded_blocks(table, size)
    packed, units = (emit(op, constant(x), indices) for x in (pack(steps).reshape((*table.shape[:-1], -1)), scales))
    blocks = (unpacked(packed).astype(F32) - MIDDLE).reshape((*units.shape, size)) * units[..., None]
    return blocks.reshape((*units.shape[:-1], dims.product(blocks.shape[-2:]))).narrow(-1, 0, table.shape[-1])
