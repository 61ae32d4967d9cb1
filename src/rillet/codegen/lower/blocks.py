"""The loop nest of a product with 4-bit weights. Its reduced axes are those of a `BlockSum`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from rillet.codegen.ir.buffers import View, Weights
from rillet.codegen.ir.kernel import Apply, BlockSum
from rillet.codegen.ir.nests import KernelBuilder
from rillet.codegen.lower.layout import as_words
from rillet.codegen.passes.blocks import SumInBlocks
from rillet.graph import F32, I32, Array, Fact
from rillet.ops import known

_PER_WORD = 8  # weights


def lies_in_words(x: View) -> bool:
    """Whether the activations, `[..., blocks, size]`, can be read where they are."""
    is_dense = x.shape[-2] == 1 or x.strides[-2] == x.shape[-1]
    return is_dense and not isinstance(x.buffer, Weights) and _as_words(x) is not None


def _as_words(x: View) -> View | None:
    words = as_words(x, len(x.shape) - 1, I32.itemsize // x.dtype.itemsize)
    return words and replace(words, dtype=F32 if x.dtype == F32 else I32)


def block_factors(operands: Sequence[View]) -> list[View]:
    """The operands of a `SumInBlocks`, laid over (rows..., filters, blocks, words, parts)."""
    x, packed, scales, zeros, *of_rows = operands
    rows, (filters, blocks, half) = range(len(x.shape) - 2), known(packed.shape)
    words, parts = half // I32.itemsize, _PER_WORD * x.dtype.itemsize // I32.itemsize
    activations = _as_words(x)
    activations = activations and activations.reshape((*x.shape[:-2], 1, blocks, words, parts))
    assert activations
    weights = View.dense(_Dealt.of(packed, parts), Fact(I32, (filters, blocks, words)))
    no_rows = [None] * len(rows)
    return [
        activations,
        weights.rearranged([*no_rows, 0, 1, 2, None]),
        *(view.rearranged([*no_rows, 0, 1, None, None]) for view in (scales, zeros)),
        *(view.rearranged([*rows, None, len(rows), None, None]) for view in of_rows),
    ]


def block_sum(builder: KernelBuilder, op: SumInBlocks, factors: Sequence[View]) -> int:
    x, weights, scales, zeros, *of_rows = factors
    operands, scale, zero = (builder.load(x), builder.load(weights)), builder.load(scales), builder.read(zeros)
    if op.dot:
        units, offsets = of_rows
        scale = builder.add(Apply("mul", (scale, builder.load(units)), F32, 1))
        zero = builder.cast(zero, offsets.dtype)
        offset = builder.add(Apply("mul", (zero, builder.load(offsets)), offsets.dtype, 1))
    else:
        dtype = F32 if zeros.dtype == F32 else I32
        offset = builder.add(Apply("neg", (builder.cast(zero, dtype),), dtype, 1))
    return builder.add(BlockSum("add", operands, F32, op.dot, scale, offset=offset))


@dataclass(frozen=True, eq=False)
class _Dealt(Weights):
    """Words of eight weights, dealt out so that one shift and one mask leave those of a part, each in its element.

    For bytes, the weights `01234567` are stored as `04 15 26 37`, from the lowest bits up.
    """

    source: tuple[View, int]

    @classmethod
    def of(cls, packed: View, parts: int) -> _Dealt:
        def content() -> Array:
            words = np.ascontiguousarray(packed.elements()).view(np.uint32)
            if parts == _PER_WORD:
                return words
            halves, (low, high) = words.view(np.uint16), _dealing_tables(parts)
            dealt: Array = low.take(halves[..., ::2]) | high.take(halves[..., 1::2])
            return dealt

        return cls(known([packed.fact.size])[0], content, (packed, parts))

    def __eq__(self, other: object) -> bool:
        """So that products which read one constant share its packed form."""
        return isinstance(other, _Dealt) and self.source == other.source

    def __hash__(self) -> int:
        return hash(self.source)


@cache
def _dealing_tables(parts: int) -> Array:
    """For the low and the high half of a word, where its four weights go."""
    halves, tables = np.arange(1 << 16, dtype=np.uint32), np.zeros((2, 1 << 16), np.uint32)
    for weight in range(_PER_WORD):
        part, element = divmod(weight, _PER_WORD // parts)
        tables[weight // 4] |= (halves >> weight % 4 * 4 & 15) << (element * parts + part) * 4
    return tables
