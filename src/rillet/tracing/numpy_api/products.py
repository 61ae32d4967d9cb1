"""Sums of products. `matmul` is a ufunc."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rillet.graph import scope
from rillet.ops import Wire, contract, convolve
from rillet.tracing.conversions import cast, common_dtype, lift
from rillet.tracing.locations import untraceable
from rillet.tracing.numpy_api.formulas import complex_product, counting
from rillet.tracing.numpy_api.table import implements, integers
from rillet.tracing.tracer import Operand, Tracer

_Labelled = tuple[Tracer, list[Hashable]]


def _product(function: Callable[[Wire, Wire], Wire], a: Tracer, b: Tracer) -> Tracer:
    dtype = np.result_type(a.dtype, b.dtype)
    parts = *cast(a, dtype).parts, *cast(b, dtype).parts
    return Tracer(*complex_product(function, *parts)) if dtype.kind == "c" else Tracer(counting(function, *parts))


def _contracted(left: _Labelled, right: _Labelled, result: Sequence[Hashable]) -> Tracer:
    return _product(lambda a, b: contract(a, left[1], b, right[1], result), left[0], right[0])


@implements(np.einsum)
def einsum(subscripts: Any, *operands: Operand, dtype: Any = None, optimize: Any = False) -> Any:
    """`optimize` chooses only an order, which the compiler does."""
    if not isinstance(subscripts, str):
        raise untraceable("np.einsum with lists of axes", 'Write the subscripts as a string: "ij,jk->ik".')
    arrays = [Tracer(*lift(x).parts) for x in operands]
    np.einsum(subscripts, *(np.zeros((1,) * x.ndim) for x in arrays))  # NumPy says what is wrong with them
    dtype = common_dtype(*arrays) if dtype is None else np.dtype(dtype)
    terms, arrow, output = subscripts.replace(" ", "").partition("->")
    labelled = [_labels(term, x.ndim) for term, x in zip(terms.split(","), arrays, strict=True)]
    counts = Counter(label for labels in labelled for label in labels)
    if not arrow:
        output = "..." + "".join(letter for letter in sorted(string.ascii_letters) if counts[letter] == 1)
    result = _labels(output, len(output.replace("...", "")) + sum(isinstance(label, int) for label in counts))
    (x, labels), *pending = (_diagonal(cast(x, dtype), own) for x, own in zip(arrays, labelled, strict=True))
    for done, other in enumerate(pending, 1):
        needed = {*result, *(label for _, later in pending[done:] for label in later)}
        kept = [label for label in dict.fromkeys(labels + other[1]) if label in needed]
        x, labels = _contracted((x, labels), other, kept), kept
    summed = [axis for axis, label in enumerate(labels) if label not in result]
    y: Any = x
    y = y.transpose([*map(labels.index, result), *summed]).sum(range(len(result), x.ndim), dtype)
    return y if pending or summed else y.viewing(lift(operands[0]))


def _labels(term: str, rank: int) -> list[Hashable]:
    """The axes of an ellipsis are numbered from the right, as they broadcast."""
    head, _, tail = term.partition("...")
    return [*head, *range(len(head) + len(tail) - rank, 0), *tail]


def _diagonal(x: Any, labels: list[Hashable]) -> _Labelled:
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first = labels.index(label)
            second = labels.index(label, first + 1)
            scope.require_equal(x.dims[first], x.dims[second], f'the axes labelled "{label}" differ in size')
            x = x.diagonal(0, first, second)
            labels = [*(own for axis, own in enumerate(labels) if axis not in (first, second)), label]
    return x, labels


@implements(np.tensordot)
def tensordot(a: Operand, b: Operand, axes: Any = 2) -> Tracer:
    x, y = lift(a), lift(b)
    own, other = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left: list[Hashable] = [*range(x.ndim)]
    right: list[Hashable] = [*range(x.ndim, x.ndim + y.ndim)]
    for i, j in zip(integers(own), integers(other), strict=True):
        scope.require_equal(x.dims[i], y.dims[j], f"cannot multiply {list(x.dims)} by {list(y.dims)}")
        right[j] = left[i]
    return _contracted((x, left), (y, right), [label for label in left + right if (left + right).count(label) == 1])


@implements(np.dot)
def dot(a: Operand, b: Operand) -> Tracer:
    return tensordot(a, b, (-1, -min(np.ndim(b), 2)) if np.ndim(a) and np.ndim(b) else 0)


@implements(np.inner)
def inner(a: Operand, b: Operand) -> Tracer:
    return tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0)


implements(np.outer)(lambda a, b: np.ravel(a)[:, None] * np.ravel(b))


def _slid(x: Wire, taps: Wire, before: Any, after: Any) -> Wire:
    return convolve(x[None, None], taps[None, None, ::-1], pads=[(before, after)])[0, 0]


@implements(np.convolve)
def convolve_vectors(a: Operand, v: Operand, mode: str = "full") -> Tracer:
    """NumPy slides the shorter along the longer. Where a symbol hides which that is, the fixed one must be shorter."""
    x, taps = lift(a), lift(v)
    if (x.ndim, taps.ndim) != (1, 1) or mode not in ("full", "same", "valid"):
        raise scope.refuse('np.convolve takes two vectors, and the mode "full", "same" or "valid"')
    if isinstance(x.dims[0], int) and not scope.proves(x.dims[0], at_least=taps.dims[0]):
        x, taps = taps, x
    (count,) = taps.dims
    scope.require(x.dims[0], at_least=1 if mode == "full" else count, reason="the signal is too short for the filter")
    before, after = {"full": (count - 1, count - 1), "same": (count // 2, (count - 1) // 2), "valid": (0, 0)}[mode]
    return _product(partial(_slid, before=before, after=after), x, taps)
