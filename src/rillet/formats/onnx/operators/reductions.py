"""Operators that combine the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from rillet.formats.common.operands import integers
from rillet.formats.common.operators.indexing import cumulative
from rillet.formats.onnx.registry import importer
from rillet.graph import F64, is_float, scope
from rillet.ops import Combiner, Wire, exp, log, maximum, sqrt, where
from rillet.ops.bodies import running
from rillet.ops.layers.indexing import arg_extreme
from rillet.ops.layers.pointwise import log1p, widened


def reduction(name: str, function: Callable[[Wire, tuple[int, ...]], Wire]) -> None:
    """`function` keeps the axes that it reduces."""

    @importer(name)
    def apply(
        x: Wire, chosen: Wire | None, *, axes: Sequence[int] = (), keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Wire:
        listed = {x.axis(axis) for axis in integers(chosen or axes, "its axes")}
        over = x.axes(listed if listed or noop_with_empty_axes else None)
        y = function(widened(x), over).astype(x.dtype)
        return y if keepdims else y.squeeze(over)


def _real(x: Wire) -> Wire:
    return x if is_float(x.dtype) else x.astype(F64)


def log_sum_exp(x: Wire, axes: tuple[int, ...]) -> Wire:
    largest = _real(x).max(axes, keepdims=True)
    shift = where(abs(largest) < math.inf, largest, 0)
    return log(exp(_real(x) - shift).sum(axes, keepdims=True)) + shift


reduction("ReduceSum", lambda x, axes: x.sum(axes, keepdims=True))
reduction("ReduceMean", lambda x, axes: x.mean(axes, keepdims=True))
reduction("ReduceMax", lambda x, axes: x.max(axes, keepdims=True))
reduction("ReduceMin", lambda x, axes: x.min(axes, keepdims=True))
reduction("ReduceProd", lambda x, axes: x.reduce("mul", axes, keepdims=True))
reduction("ReduceSumSquare", lambda x, axes: (x * x).sum(axes, keepdims=True))
reduction("ReduceL1", lambda x, axes: abs(x).sum(axes, keepdims=True))
reduction("ReduceL2", lambda x, axes: sqrt((_real(x) * _real(x)).sum(axes, keepdims=True)))
reduction("ReduceLogSum", lambda x, axes: log(_real(x).sum(axes, keepdims=True)))
reduction("ReduceLogSumExp", log_sum_exp)


def _position_of(combiner: Combiner, x: Wire, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Wire:
    found = arg_extreme(x, combiner, axis, last=bool(select_last_index))
    return found if keepdims else found.squeeze(axis)


importer("ArgMax")(partial(_position_of, "max"))
importer("ArgMin")(partial(_position_of, "min"))
importer("CumSum")(partial(cumulative, "add"))
importer("CumProd")(partial(cumulative, "mul"))


@importer("LogCumSumExp")
def running_log_sum_exp(x: Wire, *, axis: int = 0) -> Wire:
    def log_add_exp(a: Wire, b: Wire) -> Wire:
        return maximum(a, b) + log1p(exp(where(a.equal(b), 0, -abs(a - b))))

    wide = x.astype(F64) if scope.widens() else widened(x)  # as for any running sum
    return running(wide, log_add_exp, -math.inf, x.axis(axis)).astype(x.dtype)
