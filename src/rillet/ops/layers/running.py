"""Running sums, products and the like along an axis."""

from __future__ import annotations

import numpy as np

from rillet.graph import F32, F64, Node, dims, scope
from rillet.ops import Broadcast, Constant, Scan, Scatter, emit, pad, scan
from rillet.ops.bodies import running
from rillet.ops.layers.pointwise import widened
from rillet.ops.reductions import COMBINERS, Combiner, identity_of
from rillet.ops.wire import Wire, constant, from_sizes

_COMBINE = {"add": Wire.__add__, "mul": Wire.__mul__}
_FEW_SLOTS, _FEW_TERMS = 1 << 10, 1 << 12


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
    elements = elements.astype(F64) if elements.dtype == F32 and scope.widens() else elements
    totals = np.flip(COMBINERS[combiner].accumulate(np.flip(elements, flipped), axis), flipped)
    return from_sizes(totals, x.dtype) if wide.value is None else constant(totals.astype(x.dtype))


def summed_in_float64(node: Node[Scan]) -> list[Wire] | None:
    """A float32 total of a million terms would round away most of the next."""
    if not node.op.is_running_sum or node.inputs[0].dtype != F32:
        return None

    def step(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        total = carried[0] + items[0].astype(F64)
        return [total], [total.astype(F32)]

    initial, terms = node.inputs
    (last,), (totals,) = scan(step, [initial.astype(F64)], [terms], length=node.op.length, reverse=node.op.reverse)
    return [last.astype(F32), totals]


def scattered_in_float64(node: Node[Scatter]) -> Wire | None:
    """The same for a few totals that may each take many terms, as in a histogram or a sum by segments."""
    (x, indices, terms), axis = node.inputs, node.op.axis
    slots, count = dims.upper_bound(x.shape[axis]), dims.upper_bound(terms.shape[axis])
    is_fresh = isinstance(x.producer.op, Broadcast | Constant)  # a state would no longer be updated in place
    is_crowded = slots <= _FEW_SLOTS and count > _FEW_TERMS
    if (node.op.combine, x.dtype) != ("add", F32) or not (is_fresh and is_crowded):
        return None
    return emit(node.op, x.astype(F64), indices, terms.astype(F64)).astype(F32)
