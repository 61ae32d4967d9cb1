"""The sums of one tile of a product with 4-bit weights, which are unpacked in registers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from rillet.codegen.cpu.cells import Cell, Cells, Known
from rillet.codegen.cpu.dots import add_dots, add_pairs, add_small_dots
from rillet.codegen.ir.tiling import Schedule
from rillet.codegen.llvm.builder import Value
from rillet.graph import F32, I32

_AHEAD = 8192  # bytes of weights between a prefetch and its use, which is time enough to come from memory
_WHOLE_FLOATS, _WHOLE_FLOAT_BITS = 2.0**23, 0x4B000000  # from here on, a float's lowest bit counts ones


class BlockSums:
    """Each block is summed on its own, as integers if there is a dot instruction, then scaled and added to a total.

    For a dot of four bytes, a word holds the weights `04 15 26 37`. `word & 0x0F0F0F0F` meets the activations `0123`,
    and `word >> 4 & 0x0F0F0F0F` meets `4567`. Each lane has a word of another filter, and all rows share that work.
    """

    def __init__(self, cells: Cells, schedule: Schedule, tile: Sequence[Cell]) -> None:
        self.k, self.cells, self.kernel, self.unroll, self.tile = cells.k, cells, cells.kernel, schedule.unroll, tile
        assert cells.kernel.block_sum
        self.term = cells.kernel.block_sum
        *self.block_axes, self.word_axis, self.part_axis = self.kernel.reduced_axes  # one block has no axis

    def emit(self, known: Known) -> None:
        k, cells, kernel, scale = self.k, self.cells, self.kernel, self.term.scale
        assert scale is not None
        totals = [k.variable(0, F32, cell.lanes) for cell in self.tile]
        with k.loop(cells.size(kernel.sizes[self.block_axes[0]]) if self.block_axes else 1) as block:
            for axis in self.block_axes:
                cells.counters[axis] = block
            inner: Known = {}
            for total, part, cell in zip(totals, self._block(inner), self.tile, strict=True):
                total.set(k.multiply_add(part, cells.value(scale, cell, inner), total.get()))
        number = kernel.terms.index(self.term)
        known.update((cells.key(number, cell), total.get()) for cell, total in zip(self.tile, totals, strict=True))

    def _block(self, known: Known) -> list[Value]:
        """The sums of one block, before they are scaled."""
        k, cells, dot = self.k, self.cells, self.term.dot
        offsets = [cells.value(self.term.offset, cell, known) for cell in self.tile]
        starts_from_offsets = dot and dot.gives == "total" and offsets[0].dtype == I32
        turns = max(1, k.target.costs.chains // 2 // len(self.tile))  # a small tile would wait for its own sums
        sums = [[k.variable(0, I32 if dot else F32, cell.lanes) for _ in range(turns)] for cell in self.tile]
        if starts_from_offsets:
            for (first, *_), offset in zip(sums, offsets, strict=True):
                first.set(offset)
        with k.loop(cells.size(self.kernel.sizes[self.word_axis]), 0, self.unroll) as cells.counters[self.word_axis]:
            self._prefetch()
            running = [[partial.get() for partial in partials] for partials in sums]
            self._trip(running, offsets, dict(known))
            for partials, values in zip(sums, running, strict=True):
                for partial, value in zip(partials, values, strict=True):
                    partial.set(value)
        results = [reduce(Value.__add__, (partial.get() for partial in partials)) for partials in sums]
        if dot and not starts_from_offsets:
            results = [result.to(offset.dtype) + offset for result, offset in zip(results, offsets, strict=True)]
        return [result.to(F32) for result in results]

    def _trip(self, sums: list[list[Value]], offsets: Sequence[Value], known: Known) -> None:
        """Adds the products of a few words of weights to each cell's sums."""
        dot, parts = self.term.dot, self.kernel.size_hints[self.part_axis]
        mask = sum(15 << 4 * place for place in range(0, 8, parts))
        pairs: dict[int, Value] = {}
        for step in range(self.unroll * parts):
            word, part = divmod(step, parts)
            for i, first in enumerate(self.tile):
                cell, turn = first.moved(self.word_axis, word).moved(self.part_axis, part), step % len(sums[i])
                x, words = (self.cells.value(operand, cell, known) for operand in self.term.operands)
                weights = (words >> 4 * part if part else words) & mask
                # The weights take the unsigned side of an instruction, if it has one, since only they have no sign.
                if not dot:
                    sums[i][turn] = self.k.multiply_add(x, _as_floats(weights, offsets[i]), sums[i][turn])
                elif dot.gives == "int16 pairs":
                    pairs[i] = add_small_dots(dot, pairs.get(i), weights, x)
                else:
                    sums[i][turn] = add_dots(dot, sums[i][turn], weights, x)
        for i, narrow in pairs.items():
            sums[i][0] = add_pairs(sums[i][0], narrow)

    def _prefetch(self) -> None:
        """Weights, scales and zero points each lie in the order of their use, from one panel to the next."""
        k, words = self.k, self.kernel.size_hints[self.word_axis]
        for number, access in enumerate(self.kernel.accesses):
            if access.panel:
                size, start = access.dtype.itemsize, self.cells.address(number, self.tile[0])
                is_weights = access.strides[self.word_axis] != 0
                steps, ahead = (self.unroll, _AHEAD) if is_weights else (1, _AHEAD * size // (words * I32.itemsize))
                for line in range(0, steps * access.panel * size, k.target.caches.line):
                    k.prefetch(k.offset(start, ahead + line))


def _as_floats(steps: Value, offset: Value) -> Value:
    """`steps + offset`. Setting a few bits makes a float with no conversion, and a whole offset also undoes those."""
    if offset.dtype == F32:
        return steps.to(F32) + offset
    return (steps | _WHOLE_FLOAT_BITS).bits_as(F32) + (offset.to(F32) - _WHOLE_FLOATS)
