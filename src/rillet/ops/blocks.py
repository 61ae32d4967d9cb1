"""Products with 4-bit weights, which have a scale and a zero point for each block of inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rillet.graph import F32, Array, Axes, Cost, Fact, scope
from rillet.ops.quantization import U8
from rillet.ops.reductions import Reduction
from rillet.ops.views import known, same_positions

BLOCK_SIZES = 16, 32, 64, 128, 256
MIDDLE = 8
"""The zero point of symmetric weights."""
LARGEST_STEP = 127
"""Of activations that are rounded to int8."""
LEAST_PEAK = 1e-30
"""A block of activations that are all smaller is rounded on this scale, since its own may have no reciprocal."""


def pack(steps: Array) -> Array:
    """Numbers from 0 to 15, two to a byte along the last axis. The first is in the low bits."""
    packed = steps[..., ::2].astype(U8, order="C")
    packed[..., : steps.shape[-1] // 2] |= steps[..., 1::2].astype(U8) << 4
    return packed


def unpack(packed: Array, bits: int = 4) -> Array:
    parts = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape((*packed.shape[:-1], packed.shape[-1] * len(parts)))


@dataclass(frozen=True)
class BlockProduct(Reduction):
    """`x @ weights.T` in float32, of (x, packed, scales, zeros), where a weight is `(step - zero) * scale`.

    `x` is `[..., blocks * size]`, and `packed` is `[filters, blocks, size / 2]`. `scales` and `zeros` are
    `[filters, blocks]`, or `[1, 1]`. Zero points are bytes from 0 to 15, or any floats.
    """

    rounds_input: bool
    """Whether each block of `x` is first rounded to int8, on the scale that makes its largest magnitude 127."""

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        x, packed, scales, zeros = inputs
        filters, blocks, half = known(packed.shape)
        assert (x.dtype, packed.dtype, scales.dtype) == (F32, U8, F32) and 2 * half in BLOCK_SIZES
        assert {scales.shape, zeros.shape} <= {(filters, blocks), (1, 1)}
        scope.require_equal(x.shape[-1], blocks * 2 * half, f"cannot multiply [{x}] by {blocks} blocks of {2 * half}")
        return [Fact(F32, (*x.shape[:-1], filters))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        x, packed, scales, zeros = inputs
        weights = (unpack(packed).astype(F32) - zeros[..., None]) * scales[..., None]
        if self.rounds_input:
            blocks = x.reshape((*x.shape[:-1], *weights.shape[1:]))
            peaks = np.maximum(np.abs(blocks).max(-1, keepdims=True), LEAST_PEAK)
            x = (np.rint(blocks * (LARGEST_STEP / peaks)) * (peaks / LARGEST_STEP)).reshape(x.shape)
        return [x @ weights.reshape(len(weights), -1).T]

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        return [same_positions(inputs[0].rank, inputs[0].rank - 1)]

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        (result,), depth = self.facts(inputs), inputs[0].shape[-1]
        return Cost(adds=depth - 1, muls=depth) * result.size + Cost.moving(*inputs, result)
