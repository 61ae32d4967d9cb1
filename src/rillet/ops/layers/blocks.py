"""Layers whose weights are 4 bits each, with a scale for each block of them."""

from __future__ import annotations

import math

import numpy as np

from rillet.graph import F32, Array, Node
from rillet.ops import contract, maximum, pad, rint, with_dim
from rillet.ops.blocks import BLOCK_SIZES, LARGEST_STEP, LEAST_PEAK, BlockProduct, pack, unpack
from rillet.ops.layers.quantization import dequantize
from rillet.ops.quantization import U8
from rillet.ops.views import known
from rillet.ops.wire import Wire, constant, emit


def block_product(x: Wire, packed: Array, size: int, scales: Array, zeros: Array, *, rounds_input: bool) -> Wire:
    """`BlockProduct`, for blocks of any `size` and an `x` that may end inside the last of them.

    `packed` is `[filters, blocks, bytes]`, and `scales` and `zeros` broadcast to `[filters, blocks]`.
    """
    (filters, blocks, _), (depth,) = packed.shape, known(x.shape[-1:])
    scales, zeros = (np.broadcast_to(values, (filters, blocks)) for values in (scales, zeros))
    x = pad(x, -1, 0, blocks * size - depth)
    if size not in BLOCK_SIZES:  # each block is cut into several, after padding that meets inputs of zero
        longer = size + -size % BLOCK_SIZES[0]
        short, rows = math.gcd(longer, BLOCK_SIZES[-1]), x.shape[:-1]
        x = pad(x.reshape((*rows, blocks, size)), -1, 0, longer - size).reshape((*rows, blocks * longer))
        packed = np.pad(packed, [(0, 0), (0, 0), (0, longer // 2 - packed.shape[2])]).reshape(filters, -1, short // 2)
        scales, zeros = (values.repeat(longer // short, 1) for values in (scales, zeros))
    zeros = zeros[:1, :1] if (zeros == zeros[0, 0]).all() else zeros
    are_steps = zeros.min() >= 0 and zeros.max() < 16 and (zeros.dtype.kind in "iu" or not (zeros % 1).any())
    weights = packed, np.ascontiguousarray(scales, F32), np.ascontiguousarray(zeros, U8 if are_steps else F32)
    return emit(BlockProduct(rounds_input), x, *map(constant, weights))


def product_of_steps(x: Wire, steps: Array, scales: Array, zeros: Array, *, rounds_input: bool) -> Wire:
    """`block_product` for `steps` of `[filters, blocks, size]`, from 0 to 15."""
    return block_product(x, pack(steps), steps.shape[-1], scales, zeros, rounds_input=rounds_input)


def unpacked(packed: Wire, bits: int = 4) -> Wire:
    """Each byte along the last axis as several numbers. The lowest bits come first."""
    if packed.value is not None:
        return constant(unpack(packed.value, bits))
    parts = (packed[..., None] >> constant(range(0, 8, bits), U8)) & (1 << bits) - 1
    return parts.reshape(with_dim(packed.shape, packed.rank - 1, packed.shape[-1] * (8 // bits)))


def in_blocks(x: Wire, packed: Wire) -> Wire:
    """The input of a `BlockProduct`, as `[..., blocks, size]`."""
    return x.reshape((*x.shape[:-1], packed.shape[1], 2 * packed.shape[2]))


def block_steps(blocks: Wire) -> tuple[Wire, Wire]:
    """Activations in units that round to int8, and for each block the size of its unit."""
    peaks = maximum(abs(blocks).max(-1, keepdims=True), LEAST_PEAK)
    return blocks * (LARGEST_STEP / peaks), peaks / LARGEST_STEP


def weights_of(packed: Wire, scales: Wire, zeros: Wire, bits: int = 4) -> Wire:
    """As floats, `[filters, blocks, size]`. Products read them as a byte each, if the zero points are bytes."""
    steps, scales, zeros = unpacked(packed, bits), scales[..., None], zeros[..., None]
    return dequantize(steps, scales, zeros) if zeros.dtype == U8 else (steps.astype(F32) - zeros) * scales


def sum_over_blocks(blocks: Wire, weights: Wire) -> Wire:
    rows = range(blocks.rank - 2)
    return contract(blocks, [*rows, "block", "k"], weights, ["n", "block", "k"], [*rows, "n"])


def spelled_out(node: Node[BlockProduct]) -> Wire:
    """In core operators, and with float weights."""
    x, packed, scales, zeros = node.inputs
    blocks = in_blocks(x, packed)
    if node.op.rounds_input:
        steps, units = block_steps(blocks)
        blocks = rint(steps) * units
    return sum_over_blocks(blocks, (unpacked(packed).astype(F32) - zeros[..., None].astype(F32)) * scales[..., None])
