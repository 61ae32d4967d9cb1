"""Evenly spaced numbers. How many is a dim where shapes decide it, and is measured where data do."""

from __future__ import annotations

from rillet.formats.common.operands import scalar
from rillet.formats.common.size_tracing import Unknown, trace_sizes
from rillet.graph import Dim, dims, scope
from rillet.graph.facts import F64, I64, U64, is_float
from rillet.ops import Wire
from rillet.ops.functions import arange, ceil, measure, minimum, where
from rillet.ops.layers.pointwise import widened

_PAST_ANY_MEMORY = 1 << 62


def progression(start: Wire, limit: Wire, delta: Wire, *, in_doubles: bool = False) -> Wire:
    """Narrow floats are counted in float32, or `in_doubles`."""
    dtype = start.dtype
    start, limit, delta = (widened(scalar(operand)) for operand in (start, limit, delta))
    if in_doubles and dtype != start.dtype:
        start, limit, delta = (operand.astype(F64) for operand in (start, limit, delta))
    if delta.value == 0:
        raise scope.refuse("a range cannot have a step of 0")
    steps = arange(_count(start, limit, delta)).astype(start.dtype)
    steps = steps if delta.value == 1 else steps * delta
    return (steps if start.value == 0 else steps + start).astype(dtype)


def _count(start: Wire, limit: Wire, delta: Wire) -> Dim:
    (first,), (last,), (step,) = map(trace_sizes, (start, limit, delta))
    if isinstance(step, int) and not isinstance(first, Unknown) and not isinstance(last, Unknown):
        return scope.larger(dims.ceil_divide(last - first if step > 0 else first - last, abs(step)), 0)
    if is_float(start.dtype):
        return measure(ceil((limit - start) / delta), signed=False)
    if first == 0 and step == 1:
        return measure(limit, signed=False)
    start, limit, delta = (operand.astype(I64) for operand in (start, limit, delta))
    low, high = where(delta < 0, limit, start), where(delta < 0, start, limit)
    steps = (high - low - 1).astype(U64) / abs(delta).astype(U64)  # unsigned, since either may be 2**63 or more
    count = minimum(steps, _PAST_ANY_MEMORY).astype(I64) + 1
    return measure(where((low < high) & ~delta.equal(0), count, 0), signed=False)
