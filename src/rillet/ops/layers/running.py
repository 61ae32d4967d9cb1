"""Running sums, products and the like along an axis."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rillet.ops import full, pad, scan
from rillet.ops.layers.pointwise import widened
from rillet.ops.reductions import COMBINERS, Combiner, identity_of
from rillet.ops.wire import Wire, constant, from_sizes

_COMBINE = {"add": Wire.__add__, "mul": Wire.__mul__}


def running(x: Wire, combine: Callable[[Wire, Wire], Wire], start: float, axis: int, reverse: bool = False) -> Wire:
    def step(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        total = combine(carried[0], items[0])
        return [total], [total]

    steps = x.moveaxis(axis, 0)
    return scan(step, [full(steps.shape[1:], start, x.dtype)], [steps], reverse=reverse)[1][0].moveaxis(0, axis)


def running_total(x: Wire, combiner: Combiner, axis: int, *, exclusive: bool, reverse: bool) -> Wire:
    """A sum or a product. An `exclusive` one leaves each position's own element out."""
    axis, wide = x.axis(axis), widened(x)
    start = identity_of(combiner, wide.dtype)
    if exclusive:
        wide = pad(wide, axis, int(not reverse), int(reverse), value=start)
        wide = wide.narrow(axis, int(reverse), x.shape[axis])
    # A scan never folds, but totals of constants and of sizes must: they become shapes.
    elements = wide.symbolic_value if wide.value is None else wide.value
    if elements is None:
        return running(wide, _COMBINE[combiner], start, axis, reverse).astype(x.dtype)
    flipped = (axis,) * reverse
    totals = np.flip(COMBINERS[combiner].accumulate(np.flip(elements, flipped), axis), flipped)
    return from_sizes(totals, x.dtype) if wide.value is None else constant(totals.astype(x.dtype))
