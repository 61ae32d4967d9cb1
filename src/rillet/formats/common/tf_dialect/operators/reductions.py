"""Operators that combine the elements along some axes, products of matrices among them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from rillet.formats.common.operands import integer, integers
from rillet.formats.common.operators import einsum
from rillet.formats.common.operators.indexing import cumulative
from rillet.formats.common.refusals import require_rank
from rillet.formats.common.tf_dialect.operators.arithmetic import unary
from rillet.formats.common.tf_dialect.registry import FIRST, importer
from rillet.graph import I64, DType
from rillet.ops import Combiner, Wire, matmul, softmax, sqrt
from rillet.ops.layers import activations
from rillet.ops.layers.indexing import arg_extreme
from rillet.ops.layers.pointwise import widened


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


def _position_of(combiner: Combiner, x: Wire, chosen: Wire, *, output_type: DType = I64) -> Wire:
    axis = integer(chosen, "its axis")
    return arg_extreme(x, combiner, axis).squeeze(axis).astype(output_type)


importer("ArgMax")(partial(_position_of, "max"))
importer("ArgMin")(partial(_position_of, "min"))
importer("Cumsum")(partial(cumulative, "add"))
importer("Cumprod")(partial(cumulative, "mul"))
importer("Einsum")(einsum.einstein_sum)
unary("Softmax", lambda x: softmax(x, -1))
unary("LogSoftmax", lambda x: activations.log_softmax(x, -1))
unary("L2Loss", lambda x: ((widened(x) * widened(x)).sum() * 0.5).astype(x.dtype))


@importer("MatMul")
def matrix_product(a: Wire, b: Wire, *, transpose_a: bool = False, transpose_b: bool = False) -> Wire:
    require_rank(a, 2, "the first matrix")
    require_rank(b, 2, "the second matrix")
    return batched_product(a, b, adj_x=transpose_a, adj_y=transpose_b)


@importer("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batched_product(a: Wire, b: Wire, *, adj_x: bool = False, adj_y: bool = False, Tout: DType | None = None) -> Wire:
    a, b = (x if Tout is None else x.astype(Tout) for x in (a, b))
    return matmul(a.moveaxis(-1, -2) if adj_x else a, b.moveaxis(-1, -2) if adj_y else b)
