"""Operators that combine the elements along some axes, products of matrices among them."""

from __future__ import annotations

from collections.abc import Callable

from rillet.formats.common.operands import integer, integers
from rillet.formats.common.operators import einsum
from rillet.formats.common.refusals import require_rank
from rillet.formats.common.tf_dialect.registry import FIRST, importer
from rillet.graph import DType
from rillet.graph.facts import I64
from rillet.ops import Wire
from rillet.ops.functions import matmul, softmax, sqrt
from rillet.ops.layers import activations
from rillet.ops.layers.indexing import arg_extreme
from rillet.ops.layers.pointwise import widened
from rillet.ops.layers.running import running_total
from rillet.ops.reductions import Combiner


def reduction(name: str, function: Callable[[Wire, tuple[int, ...]], Wire], linear: slice | None = None) -> None:
    """`function` keeps the axes that it reduces."""

    @importer(name, linear=linear)
    def apply(x: Wire, axes: Wire, *, keep_dims: bool = False) -> Wire:
        over = x.axes({x.axis(axis) for axis in integers(axes, "its axes")})
        y = function(widened(x), over).astype(x.dtype)
        return y if keep_dims else y.squeeze(over)


reduction("Sum", lambda x, axes: x.sum(axes, keepdims=True), FIRST)
reduction("Mean", lambda x, axes: x.mean(axes, keepdims=True), FIRST)
reduction("Prod", lambda x, axes: x.reduce("mul", axes, keepdims=True))
reduction("Max", lambda x, axes: x.max(axes, keepdims=True))
reduction("Min", lambda x, axes: x.min(axes, keepdims=True))
reduction("Any", lambda x, axes: x.max(axes, keepdims=True))
reduction("All", lambda x, axes: x.min(axes, keepdims=True))
reduction("EuclideanNorm", lambda x, axes: sqrt((x * x).sum(axes, keepdims=True)))


@importer("L2Loss")
def half_squared_norm(x: Wire) -> Wire:
    return ((widened(x) * widened(x)).sum() * 0.5).astype(x.dtype)


def _position_of(name: str, combiner: Combiner) -> None:
    @importer(name)
    def apply(x: Wire, chosen: Wire, *, output_type: DType = I64) -> Wire:
        axis = integer(chosen, "its axis")
        return arg_extreme(x, combiner, axis).squeeze(axis).astype(output_type)


_position_of("ArgMax", "max")
_position_of("ArgMin", "min")


def _running(name: str, combiner: Combiner) -> None:
    @importer(name)
    def apply(x: Wire, axis: Wire, *, exclusive: bool = False, reverse: bool = False) -> Wire:
        return running_total(x, combiner, integer(axis, "its axis"), exclusive=bool(exclusive), reverse=bool(reverse))


_running("Cumsum", "add")
_running("Cumprod", "mul")


@importer("Softmax")
def normalised(x: Wire) -> Wire:
    return softmax(x, -1)


@importer("LogSoftmax")
def log_normalised(x: Wire) -> Wire:
    return activations.log_softmax(x, -1)


@importer("MatMul")
def matrix_product(a: Wire, b: Wire, *, transpose_a: bool = False, transpose_b: bool = False) -> Wire:
    require_rank(a, 2, "the first matrix")
    require_rank(b, 2, "the second matrix")
    return batched_product(a, b, adj_x=transpose_a, adj_y=transpose_b)


@importer("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batched_product(a: Wire, b: Wire, *, adj_x: bool = False, adj_y: bool = False, Tout: DType | None = None) -> Wire:
    a, b = (x if Tout is None else x.astype(Tout) for x in (a, b))
    return matmul(a.moveaxis(-1, -2) if adj_x else a, b.moveaxis(-1, -2) if adj_y else b)


@importer("Einsum")
def einstein_sum(*operands: Wire, equation: str) -> Wire:
    return einsum.einstein_sum(*operands, equation=equation)
