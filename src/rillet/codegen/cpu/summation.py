"""Long float sums, taken in blocks so that their error does not grow with their length.

An accumulator that holds a million terms rounds away most of the next. So every so often it is emptied into a
second one, and keeps only what that addition lost (Kahan's compensation). The inner loop is that of a short sum.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from rillet.codegen.cpu.mathlib.floats import magnitude
from rillet.codegen.ir.kernel import Kernel, Reduction
from rillet.codegen.ir.tiling import Schedule
from rillet.codegen.llvm.builder import Builder, Index, Variable
from rillet.graph import dims, is_float

_BLOCK = 64
"""Terms that one accumulator takes before it is emptied."""
_LONGEST_PLAIN_PRODUCT = 2048
"""A product's tile has no registers to spare, and the rounding errors of its terms seldom share a sign."""


class LongSums:
    """The float sums of one pass of one tile."""

    def __init__(self, k: Builder, sums: Sequence[list[Variable]], trips_per_block: int) -> None:
        self._k, self._sums, self._trips_per_block = k, sums, trips_per_block
        self._totals = [k.variable(0, first.dtype, first.lanes) for first in (partials[0].get() for partials in sums)]
        self._trips = k.variable(0)
        """Of the innermost loop, since the accumulators were last emptied."""

    @classmethod
    def of(
        cls, k: Builder, kernel: Kernel, schedule: Schedule, accumulators: Mapping[tuple[int, int], list[Variable]]
    ) -> LongSums | None:
        """None if no sum can be long. `accumulators` are by term and cell."""
        lanes = 1 if schedule.vector_axis < kernel.parallel else schedule.lanes
        *outer, last = map(dims.upper_bound, kernel.sizes[kernel.parallel :])
        terms_each = math.prod(outer) * max(1, last / lanes / schedule.partials)
        sums = [partials for (term, _), partials in accumulators.items() if _is_float_sum(kernel.terms[term])]
        if not sums or not terms_each > (_LONGEST_PLAIN_PRODUCT if kernel.factors else _BLOCK):
            return None
        return cls(k, sums, _BLOCK * (8 if kernel.factors else 1) * schedule.partials // schedule.unroll)

    @contextmanager
    def blocks(self, length: Index, step: int) -> Iterator[tuple[Index, Index]]:
        """The stop and start of each block of the innermost loop. Short rows share a block."""
        k, block = self._k, self._trips_per_block * step
        with k.loop(k.larger(length, 1), 0, block) as start:
            stop = k.smaller(start + block, length)
            with k.when(self._trips.get() >= self._trips_per_block):
                self._empty()
            self._trips.set(self._trips.get() + (stop - start) // step + 1)  # a row may end with a shorter step
            yield stop, start

    def finish(self) -> None:
        """Put all back in the accumulators."""
        for total, (first, *_) in zip(self._totals, self._sums, strict=True):
            first.set(first.get() + total.get())

    def _empty(self) -> None:
        for total, (first, *others) in zip(self._totals, self._sums, strict=True):
            before, block = total.get(), sum((other.get() for other in others), first.get())
            total.set(after := before + block)
            lost = block - (after - before)
            first.set(self._k.select(magnitude(lost) < math.inf, lost, 0))
            for other in others:
                other.set(0)
        self._trips.set(0)


def _is_float_sum(term: object) -> bool:
    return isinstance(term, Reduction) and term.combiner == "add" and is_float(term.dtype) and not term.dot
