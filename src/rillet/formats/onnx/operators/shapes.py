"""Operators that read shapes, or rearrange elements without looking at them."""

from __future__ import annotations

from collections.abc import Sequence

from rillet.formats.common import operands
from rillet.formats.common.operators import shapes as common
from rillet.formats.common.refusals import malformed
from rillet.formats.common.size_tracing import Unknown
from rillet.formats.onnx.registry import Value, importer
from rillet.graph import I64, Dim, dims, periodic, scope
from rillet.ops import Wire, broadcast_shape, concatenate, from_sizes, measure, shape_of, where


@importer("Identity")
def identity(x: Value) -> Value:
    return x


@importer("Shape")
def shape(x: Wire, *, start: int = 0, end: int | None = None) -> Wire:
    return shape_of(x)[start:end]


@importer("Size")
def element_count(x: Wire) -> Wire:
    return from_sizes(x.size)


@importer("Flatten")
def flatten(x: Wire, *, axis: int = 1) -> Wire:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape((dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@importer("Unsqueeze")
def unsqueeze(x: Wire, chosen: Wire | None, *, axes: Sequence[int] | None = None) -> Wire:
    if (given := chosen or axes) is None:
        raise malformed("it names no axes")
    return x.unsqueeze(operands.integers(given, "its axes"))


@importer("Transpose")
def transpose(x: Wire, *, perm: Sequence[int] | None = None) -> Wire:
    return x.transpose(reversed(range(x.rank)) if perm is None else perm)


@importer("Expand")
def expand(x: Wire, shape: Wire) -> Wire:
    items = operands.partial_sizes(shape, "its shape")
    x = x.with_rank(max(x.rank, len(items)))
    # A size that is 1 unless the input is empty, as that of `x[:1]` is, stretches like a 1.
    for axis, item in enumerate(items, x.rank - len(items)):
        size = x.shape[axis]
        if item not in (1, size) and 1 in (dims.upper_bound(size), periodic.extent(size)[1]):
            x = x.squeeze(axis).unsqueeze(axis)
    target: list[Dim] = []
    for dim, item in zip(x.shape, [1] * (x.rank - len(items)) + list(items), strict=True):
        if not isinstance(item, Unknown):
            target += broadcast_shape([(dim,), (item,)])
        else:
            wanted = item.scalar.astype(I64)
            target.append(operands.measured(item) if dim == 1 else measure(where(wanted.equal(1), dim, wanted)))
    return x.broadcast_to(target)


@importer("Tile")
def tile_one_axis(x: Wire, tiles: Wire, axis: Wire) -> Wire:
    chosen, count = (
        x.axis(operands.integer(axis.astype(I64), "its axis")),
        operands.size(tiles.astype(I64), "its repeats"),
    )
    return common.tiled(x, [count if i == chosen else 1 for i in range(x.rank)])


@importer("Concat")
def concat(first: Wire, *others: Wire, axis: int = 1) -> Wire:
    # Exporters write an empty operand with any shape at all.
    parts = [part for part in (first, *others) if part.shape != (0,) and part.shape[part.axis(axis)] != 0]
    return concatenate(parts or [max((first, *others), key=lambda part: part.rank)], axis)


@importer("Split")
def split_evenly_or_by_lengths(
    x: Wire,
    lengths: Wire | None,
    *,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int | None = None,
    outputs: int,
) -> list[Wire]:
    length = x.shape[x.axis(axis)]
    if lengths and lengths.size != 0:
        parts = operands.sizes(lengths.astype(I64), "the lengths of its parts")
    elif split or num_outputs is None:
        parts = list(split) or [length // outputs] * outputs
    elif num_outputs != outputs:
        raise malformed(f"it has {outputs} outputs for {num_outputs} parts")
    else:
        most = dims.ceil_divide(length, num_outputs)
        parts = [scope.smaller(most, scope.larger(length - most * i, 0)) for i in range(num_outputs)]
    if len(parts) != outputs:
        raise malformed(f"it has {outputs} outputs for {len(parts)} parts")
    return common.split_into(x, axis, parts)


@importer("Slice")
def slice_by_attributes(x: Wire, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()) -> Wire:
    return _sliced(x, starts, ends, axes, ())


@importer("Slice", since=10)
def slice_by_inputs(x: Wire, starts: Wire, ends: Wire, axes: Wire | None, steps: Wire | None) -> Wire:
    chosen, strides = operands.integers(axes or (), "its axes"), operands.integers(steps or (), "its steps")
    return _sliced(x, operands.sizes(starts, "its starts"), operands.sizes(ends, "its ends"), chosen, strides)


def _sliced(x: Wire, starts: Sequence[Dim], ends: Sequence[Dim], axes: Sequence[int], steps: Sequence[int]) -> Wire:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(steps) == len(x.axes(axes)):
        raise malformed("its starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and start != -1:  # unlike Python, ONNX moves a start before the axis onto its first position
            start = scope.larger(max(start, -operands.FARTHEST) if isinstance(start, int) else start, -x.shape[axis])
        x = x.slice(axis, start, end, max(-operands.FARTHEST, min(step, operands.FARTHEST)))
    return x


@importer("Pad")
def pad_by_attributes(
    x: Wire, *, pads: Sequence[int] = (), paddings: Sequence[int] = (), mode: str = "constant", value: float = 0.0
) -> Wire:
    return common.padded(x, range(x.rank), pads or paddings, mode, value)


importer("Reshape")(common.reshape)
importer("Squeeze")(common.squeeze)
importer("Tile", since=6)(common.tile)
importer("Pad", since=11)(common.pad_by_inputs)
importer("DepthToSpace")(common.depth_to_space)
importer("SpaceToDepth")(common.space_to_depth)
