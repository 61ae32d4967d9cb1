"""Matrix products, Einstein sums and determinants."""

from __future__ import annotations

import re
from collections import Counter

from rillet.formats.common.refusals import malformed, require_rank
from rillet.formats.onnx.registry import importer
from rillet.graph import scope
from rillet.graph.facts import F64, is_float
from rillet.ops import Wire
from rillet.ops.bodies import scan
from rillet.ops.functions import arange, contract, full, matmul, where
from rillet.ops.layers.indexing import arg_extreme, positions_along

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@importer("MatMul")
def matrix_product(a: Wire, b: Wire) -> Wire:
    return matmul(a, b)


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


@importer("Einsum")
def einstein_sum(first: Wire, *others: Wire, equation: str) -> Wire:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, wires = left.split(","), (first, *others)
    if len(terms) != len(wires):
        raise malformed(f'its equation "{equation}" has {len(terms)} terms for {len(wires)} inputs')
    labelled = [_labels(term, x.rank) for term, x in zip(terms, wires, strict=True)]
    counts = Counter(label for labels in labelled for label in labels)
    batch_rank = sum(not label.isalpha() for label in counts)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    result = _labels(right, len(right.replace("...", "")) + batch_rank * ("..." in right))
    if len(counts.keys() & result) < len(result):
        raise malformed(f'the result of its equation "{equation}" repeats a label or has a new one')

    (x, labels), *pending = map(_diagonal, wires, labelled)
    while pending:
        (other, other_labels), *pending = pending
        needed = {*result, *(label for _, later in pending for label in later)}
        kept = [label for label in dict.fromkeys(labels + other_labels) if label in needed] if pending else result
        x, labels = contract(x, labels, other, other_labels, kept), kept
    x = x.sum(axis for axis, label in enumerate(labels) if label not in result)
    labels = [label for label in labels if label in result]
    return x.transpose(labels.index(label) for label in result)


def _labels(term: str, rank: int) -> list[str]:
    """An ellipsis becomes numbers that count from its right end, as broadcasting does."""
    if not (parts := _TERM.fullmatch(term)):
        raise malformed(f'"{term}" is not a term of an equation')
    head, ellipsis, tail = parts.groups()
    hidden = rank - len(head) - len(tail)
    if hidden < 0 or (hidden and not ellipsis):
        raise scope.refuse(f'"{term}" cannot label {rank} axes')
    return [*head, *map(str, range(-hidden, 0)), *tail]


def _diagonal(x: Wire, labels: list[str]) -> tuple[Wire, list[str]]:
    """Keep only the elements whose positions agree on axes of one label."""
    for axis in reversed(range(x.rank)):
        if (first := labels.index(labels[axis])) != axis:
            scope.require_equal(x.shape[first], x.shape[axis], f'the axes labelled "{labels[axis]}" differ in size')
            x = x.take_along_axis(positions_along(first, x.shape), axis).squeeze(axis)
    return x, list(dict.fromkeys(labels))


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
