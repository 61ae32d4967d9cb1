"""Matrix products, Einstein sums and determinants."""

from __future__ import annotations

from rillet.formats.common.operators.einsum import einstein_sum
from rillet.formats.common.refusals import require_rank
from rillet.formats.onnx.registry import importer
from rillet.graph import F64, is_float, scope
from rillet.ops import Wire, arange, full, matmul, scan, where
from rillet.ops.layers.indexing import arg_extreme


@importer("Gemm")
def general_product(
    a: Wire,
    b: Wire,
    c: Wire | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Wire:
    """Without `broadcast`, which old opsets have, `c` already has the result's shape."""
    require_rank(b, 2, "the second matrix")
    y = matmul(a.moveaxis(-1, -2) if transA and a.rank > 1 else a, b.transpose([1, 0]) if transB else b)
    is_exact = is_float(y.dtype) or (alpha.is_integer() and beta.is_integer())
    y = _scaled(y if is_exact else y.astype(F64), alpha)
    if c and beta:
        y = (y + _scaled(c if is_exact else c.astype(F64), beta)).reshape(y.shape)
    return y.astype(a.dtype)


def _scaled(x: Wire, factor: float) -> Wire:
    return x if factor == 1 else x * factor


@importer("Det")
def determinant(x: Wire) -> Wire:
    """By elimination, with the largest pivot of each column."""
    order = scope.require_equal(x.shape[x.axis(-2)], x.shape[-1], "the matrices must be square")
    rows = arange(order)[:, None].with_rank(x.rank)

    def eliminate(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        (matrix, product), turn = carried, items[0].with_rank(x.rank)
        chosen = arg_extreme(where(rows >= turn, abs(matrix.take_along_axis(turn, -1)), -1), "max", -2)
        row = matrix.take_along_axis(chosen, -2)
        matrix = where(rows.equal(chosen), matrix.take_along_axis(turn, -2), matrix)
        pivot = row.take_along_axis(turn, -1)
        factors = matrix.take_along_axis(turn, -1) / where(pivot.equal(0), 1, pivot)
        return [matrix - factors * row, product * where(chosen.equal(turn), pivot, -pivot)], []

    start = full((*x.shape[:-2], 1, 1), 1, F64)
    return (
        (scan(eliminate, [x.astype(F64), start], [arange(order)])[0][1] if order != 0 else start)
        .squeeze((-2, -1))
        .astype(x.dtype)
    )


importer("MatMul")(matmul)
importer("Einsum")(einstein_sum)
