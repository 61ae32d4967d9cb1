"""NumPy-like functions on wires."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import partial

import numpy as np

from rillet.graph import I64, Dim, DType, dims, scope
from rillet.ops import elementwise as mini
from rillet.ops.assembly import Concat, Pad, PadMode, Scatter
from rillet.ops.reductions import Combiner, Einsum, Softmax
from rillet.ops.sources import Iota, Measure
from rillet.ops.views import with_dim
from rillet.ops.wire import Operand, Wire, as_wire, constant, emit, from_sizes, pointwise

maximum = partial(pointwise, mini.MAX)
minimum = partial(pointwise, mini.MIN)
fmod = partial(pointwise, mini.FMOD)
where = partial(pointwise, mini.WHERE)
floor = partial(pointwise, mini.FLOOR)
ceil = partial(pointwise, mini.CEIL)
rint = partial(pointwise, mini.ROUND)
sqrt = partial(pointwise, mini.SQRT)
exp = partial(pointwise, mini.EXP)
log = partial(pointwise, mini.LOG)
tanh = partial(pointwise, mini.TANH)
sigmoid = partial(pointwise, mini.SIGMOID)
erf = partial(pointwise, mini.ERF)
sin = partial(pointwise, mini.SIN)
cos = partial(pointwise, mini.COS)


def full(shape: Iterable[Dim], value: Operand, dtype: DType) -> Wire:
    return as_wire(value, dtype).broadcast_to(shape)


def arange(count: Dim) -> Wire:
    return emit(Iota(count))


def shape_of(x: Wire) -> Wire:
    for dim in x.shape:
        if not isinstance(dim, int):
            scope.current_scope().note_non_negative(dim)
    return from_sizes(x.shape)


def measure(scalar: Wire, *, signed: bool = True) -> Dim:
    """An integer tensor of one element as a dim. If only data decide it, it is a new symbol bound while running.

    With `signed=False` the result is clamped at 0.
    """
    scalar = scalar.reshape(()).astype(I64)
    if not signed:
        scalar = maximum(scalar, 0)
    if (value := scalar.symbolic_value) is not None:
        dim: Dim = value.item()
        return dim
    name = scope.current_scope().fresh_name()
    emit(Measure(name), scalar)
    return dims.symbol(name, signed=signed)


def concatenate(parts: Sequence[Wire], axis: int) -> Wire:
    return parts[0] if len(parts) == 1 else emit(Concat(parts[0].axis(axis)), *parts)


def stack(parts: Sequence[Wire], axis: int) -> Wire:
    return concatenate([part.unsqueeze(axis) for part in parts], axis)


def pad(x: Wire, axis: int, before: Dim, after: Dim, mode: PadMode = "constant", value: float = 0) -> Wire:
    """Pad one axis. A negative amount crops instead, before the other end is padded."""
    axis = x.axis(axis)
    cut_before, cut_after = scope.larger(-before, 0), scope.larger(-after, 0)
    before, after, length = before + cut_before, after + cut_after, x.shape[axis] - cut_before - cut_after
    scope.require(length, at_least=0, reason="negative padding removes more than the axis holds")
    x = x.narrow(axis, cut_before, length)
    if before == after == 0:
        return x
    if mode in ("reflect", "wrap") and isinstance(length, int) and isinstance(before, int) and isinstance(after, int):
        goes_round_again = max(before, after) > length - (mode == "reflect")
        if goes_round_again and length:
            return x.take(constant(np.pad(np.arange(length), (before, after), mode)), axis)
    return emit(Pad(axis, before, after, mode, value), x)


def put_along_axis(x: Wire, indices: Wire, updates: Wire, axis: int, combine: Combiner | None = None) -> Wire:
    axis = x.axis(axis)
    updates = updates.broadcast_to(with_dim(x.shape, axis, indices.shape[axis]))
    return emit(Scatter(axis, combine), x, indices.astype(I64), updates)


def softmax(x: Wire, axis: int) -> Wire:
    return emit(Softmax(x.axis(axis)), x)


def contract(
    a: Wire, a_labels: Iterable[Hashable], b: Wire, b_labels: Iterable[Hashable], result: Iterable[Hashable]
) -> Wire:
    """`np.einsum` of two operands that repeat no label. Labels are any keys; an axis of size 1 broadcasts."""
    a_labels, b_labels, result = list(a_labels), list(b_labels), list(result)
    a, a_labels = _drop_lone_axes(a, a_labels, dict(zip(b_labels, b.shape, strict=True)), result)
    b, b_labels = _drop_lone_axes(b, b_labels, dict(zip(a_labels, a.shape, strict=True)), result)
    a, a_labels = _drop_lone_axes(a, a_labels, dict(zip(b_labels, b.shape, strict=True)), result)
    # Numbering in a fixed order makes equal contractions equal operators.
    number = {label: i for i, label in enumerate(dict.fromkeys(a_labels + b_labels))}
    return emit(Einsum(*(tuple(number[label] for label in ls) for ls in (a_labels, b_labels, result))), a, b)


def _drop_lone_axes(
    x: Wire, labels: list[Hashable], other: dict[Hashable, Dim], result: list[Hashable]
) -> tuple[Wire, list[Hashable]]:
    """Sum away the axes that only `x` has, or that it merely broadcasts."""
    lone = [
        axis
        for axis, (label, dim) in enumerate(zip(labels, x.shape, strict=True))
        if (dim == 1 and other[label] != 1 if label in other else label not in result)
    ]
    return x.sum(lone), [label for axis, label in enumerate(labels) if axis not in lone]


def matmul(a: Wire, b: Wire) -> Wire:
    if not a.rank or not b.rank:
        raise scope.refuse("cannot take the matrix product of a scalar")
    rows, columns = ["m"] * (a.rank > 1), ["n"] * (b.rank > 1)
    a_batch, b_batch = (list(range(2 - x.rank, 0)) for x in (a, b))
    reason = f"cannot multiply {list(a.shape)} by {list(b.shape)}"
    depth = scope.require_equal(a.shape[-1], b.shape[-1 - len(columns)], reason)
    if depth == 1:  # both sides must then spell it 1, or one of them would broadcast
        a, b = a.reshape((*a.shape[:-1], 1)), b.reshape(with_dim(b.shape, b.rank - 1 - len(columns), 1))
    result = [*max(a_batch, b_batch, key=len), *rows, *columns]
    return contract(a, [*a_batch, *rows, "k"], b, [*b_batch, "k", *columns], result)


def convolve(
    x: Wire,
    weights: Wire,
    *,
    pads: Sequence[tuple[Dim, Dim]] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
) -> Wire:
    """Correlate `[batch, channels, *space]` with `[filters, channels / groups, *taps]`."""
    reason = f"cannot convolve {list(x.shape)} with weights {list(weights.shape)} in {groups} group(s)"
    if x.rank != weights.rank or x.rank < 2 or groups < 1:
        raise scope.refuse(reason)
    filters, depth, *kernel = weights.shape
    scope.require_equal(x.shape[1], depth * groups, reason)
    scope.require_equal(filters, filters // groups * groups, reason)
    space = list(range(len(kernel)))
    for i, (before, after) in enumerate(pads or ()):
        x = pad(x, 2 + i, before, after)
    for i, size, stride, dilation in zip(
        space, kernel, strides or [1] * len(space), dilations or [1] * len(space), strict=True
    ):
        x = x.slice(2 + i, step=stride) if size == 1 else x.windows(2 + i, size, stride, dilation)

    # Axes of size 1 are left out, so that plain, pointwise and depthwise filters each get their simplest form.
    taps = {f"tap{i}": size for i, size in enumerate(kernel) if size != 1}
    group = {"group": groups} if groups > 1 else {}
    inner = {"channel": depth} if depth != 1 or not group else {}
    outer = {"filter": filters // groups} if filters != groups or not group else {}
    x = x.reshape((x.shape[0], *group.values(), *inner.values(), *x.shape[2:]))
    filter_axes = group | outer | inner | taps
    x_labels, result = ["batch", *group, *inner, *space, *taps], ["batch", *group, *outer, *space]
    y = contract(x, x_labels, weights.reshape(filter_axes.values()), filter_axes, result)
    return y.reshape((y.shape[0], filters, *y.shape[y.rank - len(space) :]))
