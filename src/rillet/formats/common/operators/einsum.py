"""Einstein sums, as contractions of two operands at a time."""

from __future__ import annotations

import re
from collections import Counter

from rillet.formats.common.refusals import malformed
from rillet.graph import scope
from rillet.ops import Wire, contract
from rillet.ops.layers.indexing import positions_along

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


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
