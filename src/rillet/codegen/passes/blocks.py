"""Products with 4-bit weights, in the form that their kernel takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rillet.codegen.passes.rounding import rounded
from rillet.graph import F32, I32, Array, Dim, DType, Fact, Node, dtype_named
from rillet.ops import Contraction, Wire, constant, emit, rint
from rillet.ops.blocks import BlockProduct, unpack
from rillet.ops.layers.blocks import block_steps, in_blocks, spelled_out
from rillet.target.dots import DotInstruction
from rillet.target.processors import Target

_I8, _I16, _F16 = map(dtype_named, ("i8", "i16", "f16"))


@dataclass(frozen=True)
class SumInBlocks(Contraction):
    """A `BlockProduct` of (x, packed, scales, zeros), with `x` as `[..., blocks, size]`.

    With a `dot`, `x` holds integers, and two more operands are `[..., blocks]`: the size of a unit of `x`, and what a
    zero point of 1 adds to the sum of a block.
    """

    dot: DotInstruction | None = field(repr=False)

    def dtype_of(self, left: DType, right: DType) -> DType:
        return F32

    def label_sizes(self, inputs: Sequence[Fact]) -> dict[int, Dim]:
        return dict(zip(self.right + self.left, inputs[1].shape + inputs[0].shape, strict=True))

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        x, packed, scales, zeros, *others = (value.astype(F32) if i != 1 else value for i, value in enumerate(inputs))
        if not others:
            return super().eval([x, (unpack(packed) - zeros[..., None]) * scales[..., None]])
        units, offsets = (value[..., None, :] for value in others)
        sums = np.einsum("...bk,nbk->...nb", x, unpack(packed).astype(F32), optimize=True)
        return [((sums + offsets * zeros) * (units * scales)).sum(-1)]


def sum_in_blocks(node: Node[BlockProduct], target: Target | None = None) -> Wire:
    """Without a target, the sums are in floats."""
    x, packed, scales, zeros = node.inputs
    if packed.value is None or scales.value is None or zeros.value is None or packed.shape[0] == 1:
        return spelled_out(node)
    dot = _dot_for(target) if target and node.op.rounds_input else None
    *rows, block, place, filters = range(x.rank + 2)
    op = SumInBlocks((*rows, block, place), (filters, block, place), (*rows, filters), dot)
    x, scales = in_blocks(x, packed), _narrowest(scales) if target and target.converts_float16 else scales
    if not node.op.rounds_input:
        return emit(op, x, packed, scales, zeros)
    steps, units = block_steps(x)
    if not dot:
        return emit(op, rint(steps) * units, packed, scales, zeros)
    x = rounded(steps, _I16 if dot.activations == _I16 else _I8)
    totals = x.astype(I32).sum(-1)
    if zeros.size == 1 and zeros.dtype != F32:  # then the sums can start from their offsets, at no cost
        offsets, zeros = totals * -int(zeros.value.item()), constant([[1]], I32)
    else:
        offsets = -totals.astype(F32)
    return emit(op, x, packed, scales, zeros, units.squeeze(-1), offsets)


def _dot_for(target: Target) -> DotInstruction | None:
    """Steps from 0 to 15 pass for any kind of integer, and are too small to saturate an instruction."""
    on_bytes = [dot for dot in target.dots_for(_I8) if dot.activations != _I16]
    return next(iter(on_bytes + target.dots_for(_I16)), None)


def _narrowest(scales: Wire) -> Wire:
    """As float16 if that loses nothing, since they are a fifth of what a product reads."""
    assert scales.value is not None
    with np.errstate(over="ignore"):
        if not np.array_equal(scales.value[0].astype(_F16), scales.value[0]):
            return scales
        halves = scales.value.astype(_F16)
    return constant(halves) if np.array_equal(halves, scales.value) else scales
