"""Operators that read shapes, or rearrange elements without looking at them."""

from __future__ import annotations

from collections.abc import Sequence

from rillet.formats.common.operands import (
    FARTHEST,
    Unsettled,
    follows_small_inputs,
    integer,
    integers,
    measured,
    partial_sizes,
    scalar,
    size,
    sizes,
)
from rillet.formats.common.refusals import choose, malformed, require_rank
from rillet.formats.common.size_tracing import Unknown
from rillet.formats.onnx.registry import Value, importer
from rillet.graph import Dim, dims, scope
from rillet.graph.facts import BOOL, I64
from rillet.ops import Wire, from_sizes
from rillet.ops.assembly import PadMode
from rillet.ops.functions import concatenate, full, maximum, measure, pad, shape_of, stack, where
from rillet.ops.views import broadcast_shape

_PAD_MODES: dict[str, PadMode] = {"constant": "constant", "edge": "edge", "reflect": "reflect", "wrap": "wrap"}


@importer("Identity")
def identity(x: Value) -> Value:
    return x


@importer("Shape")
def shape(x: Wire, *, start: int = 0, end: int | None = None) -> Wire:
    return shape_of(x)[start:end]


@importer("Size")
def element_count(x: Wire) -> Wire:
    return from_sizes(x.size)


@importer("Reshape")
def reshape(x: Wire, target: Wire | None, *, shape: Sequence[int] = (), allowzero: int = 0) -> Wire:
    if target and follows_small_inputs(target):
        shape, target = integers(target, "its shape"), None
    items = partial_sizes(target, "its shape") if target else shape
    items = [x.shape[i] if item == 0 and not allowzero else item for i, item in enumerate(items)]
    if items.count(-1) > 1:
        raise malformed("its shape holds -1 more than once")
    settled = [item for item in items if not isinstance(item, Unknown)]
    return x.reshape(settled if len(settled) == len(items) else _measured_shape(x, items, allowzero))


def _measured_shape(x: Wire, items: Sequence[Dim | Unknown], allowzero: int) -> list[Dim]:
    """Any unknown size may be a 0 or a -1, so those are resolved in the graph, before they are measured."""
    wires = [item.scalar.astype(I64) if isinstance(item, Unknown) else from_sizes(item) for item in items]
    for i, item in enumerate(items[: 0 if allowzero else x.rank]):
        if isinstance(item, Unknown):
            wires[i] = where(wires[i].equal(0), x.shape[i], wires[i])
    fitting = x.size / maximum(abs(stack(wires, 0)).reduce("mul"), 1)
    return [
        measure(wire if -1 in items else where(wire.equal(-1), fitting, wire)) if isinstance(item, Unknown) else item
        for item, wire in zip(items, wires, strict=True)
    ]


@importer("Flatten")
def flatten(x: Wire, *, axis: int = 1) -> Wire:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape((dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@importer("Squeeze")
def squeeze(x: Wire, chosen: Wire | None, *, axes: Sequence[int] = ()) -> Wire:
    if chosen or axes:
        return x.squeeze(integers(chosen or axes, "its axes"))
    doubtful = [dim for dim in x.shape if not isinstance(dim, int) and not scope.proves(dim, at_least=2)]
    if doubtful:
        raise Unsettled("which axes have size 1", from_sizes(doubtful))
    return x.reshape(dim for dim in x.shape if dim != 1)


@importer("Unsqueeze")
def unsqueeze(x: Wire, chosen: Wire | None, *, axes: Sequence[int] | None = None) -> Wire:
    if (given := chosen or axes) is None:
        raise malformed("it names no axes")
    return x.unsqueeze(integers(given, "its axes"))


@importer("Transpose")
def transpose(x: Wire, *, perm: Sequence[int] | None = None) -> Wire:
    return x.transpose(reversed(range(x.rank)) if perm is None else perm)


@importer("Expand")
def expand(x: Wire, shape: Wire) -> Wire:
    items = partial_sizes(shape, "its shape")
    x = x.with_rank(max(x.rank, len(items)))
    # A size that is 1 unless the input is empty, as that of `x[:1]` is, stretches like a 1.
    for axis, item in enumerate(items, x.rank - len(items)):
        if item not in (1, x.shape[axis]) and dims.upper_bound(x.shape[axis]) == 1:
            x = x.squeeze(axis).unsqueeze(axis)
    target: list[Dim] = []
    for dim, item in zip(x.shape, [1] * (x.rank - len(items)) + list(items), strict=True):
        if not isinstance(item, Unknown):
            target += broadcast_shape([(dim,), (item,)])
        else:
            wanted = item.scalar.astype(I64)
            target.append(measured(item) if dim == 1 else measure(where(wanted.equal(1), dim, wanted)))
    return x.broadcast_to(target)


@importer("Tile")
def tile_one_axis(x: Wire, tiles: Wire, axis: Wire) -> Wire:
    chosen, count = x.axis(integer(axis.astype(I64), "its axis")), size(tiles.astype(I64), "its repeats")
    return _tiled(x, [count if i == chosen else 1 for i in range(x.rank)])


@importer("Tile", since=6)
def tile(x: Wire, repeats: Wire) -> Wire:
    return _tiled(x, sizes(repeats, "its repeats"))


def _tiled(x: Wire, repeats: Sequence[Dim]) -> Wire:
    scope.require_equal(len(repeats), x.rank, "each axis needs one number of repeats")
    pairs = [(count, dim) if count != 1 else (dim,) for count, dim in zip(repeats, x.shape, strict=True)]
    spread = x.reshape(dim for pair in pairs for dim in (1, pair[-1])[-len(pair) :])
    return spread.broadcast_to(dim for pair in pairs for dim in pair).reshape(map(dims.product, pairs))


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
        parts = sizes(lengths.astype(I64), "the lengths of its parts")
    elif split or num_outputs is None:
        parts = list(split) or [length // outputs] * outputs
    elif num_outputs != outputs:
        raise malformed(f"it has {outputs} outputs for {num_outputs} parts")
    else:
        most = dims.ceil_divide(length, num_outputs)
        parts = [scope.smaller(most, scope.larger(length - most * i, 0)) for i in range(num_outputs)]
    if len(parts) != outputs:
        raise malformed(f"it has {outputs} outputs for {len(parts)} parts")
    return split_into(x, axis, parts)


def split_into(x: Wire, axis: int, lengths: Sequence[Dim]) -> list[Wire]:
    reason = f"cannot split axis {axis} of {list(x.shape)} into {list(lengths)}"
    scope.require_equal(dims.total(lengths), x.shape[x.axis(axis)], reason)
    parts = []
    start: Dim = 0
    for length in lengths:
        scope.require(length, at_least=0, reason=reason)
        scope.require(x.shape[x.axis(axis)], at_least=start + length, reason=reason)  # if the rest goes unused
        parts.append(x.narrow(axis, start, length))
        start += length
    return parts


@importer("Slice")
def slice_by_attributes(x: Wire, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()) -> Wire:
    return _sliced(x, starts, ends, axes, ())


@importer("Slice", since=10)
def slice_by_inputs(x: Wire, starts: Wire, ends: Wire, axes: Wire | None, steps: Wire | None) -> Wire:
    chosen, strides = integers(axes or (), "its axes"), integers(steps or (), "its steps")
    return _sliced(x, sizes(starts, "its starts"), sizes(ends, "its ends"), chosen, strides)


def _sliced(x: Wire, starts: Sequence[Dim], ends: Sequence[Dim], axes: Sequence[int], steps: Sequence[int]) -> Wire:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(steps) == len(x.axes(axes)):
        raise malformed("its starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and start != -1:  # unlike Python, ONNX moves a start before the axis onto its first position
            start = scope.larger(max(start, -FARTHEST) if isinstance(start, int) else start, -x.shape[axis])
        x = x.slice(axis, start, end, max(-FARTHEST, min(step, FARTHEST)))
    return x


@importer("Pad")
def pad_by_attributes(
    x: Wire, *, pads: Sequence[int] = (), paddings: Sequence[int] = (), mode: str = "constant", value: float = 0.0
) -> Wire:
    return _padded(x, range(x.rank), pads or paddings, mode, value)


@importer("Pad", since=11)
def pad_by_inputs(x: Wire, pads: Wire, fill: Wire | None, axes: Wire | None, *, mode: str = "constant") -> Wire:
    read = (
        integers if mode != "constant" and follows_small_inputs(pads) else sizes
    )  # only known pads can go round twice
    chosen, amounts = integers(axes or range(x.rank), "its axes"), read(pads, "its pads")
    if fill is None or fill.size == 0 or mode != "constant":
        return _padded(x, chosen, amounts, mode, 0)
    if fill.value is not None:
        return _padded(x, chosen, amounts, mode, fill.value.item())
    is_inside = _padded(full(x.shape, True, BOOL), chosen, amounts, mode, False)
    return where(is_inside, _padded(x, chosen, amounts, mode, 0), scalar(fill))


def _padded(x: Wire, axes: Sequence[int], pads: Sequence[Dim], mode: str, value: float) -> Wire:
    scope.require_equal(len(pads), 2 * len(x.axes(axes)), "each axis needs two pads")
    how = choose("mode", mode, _PAD_MODES)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        length = x.shape[x.axis(axis)]
        if how != "constant" or scope.proves(length, at_least=scope.larger(-before, 0) + scope.larger(-after, 0)):
            x = pad(x, axis, before, after, how, value)
        else:  # one end may crop into the other's padding
            scope.require(length + before + after, at_least=0, reason="negative padding removes more than there is")
            x = pad(x, axis, scope.larger(before, 0), scope.larger(after, 0), how, value)
            x = x.narrow(axis, scope.larger(-before, 0), length + before + after)
    return x


@importer("DepthToSpace")
def depth_to_space(x: Wire, *, blocksize: int, mode: str = "DCR") -> Wire:
    require_rank(x, 4, "the input")
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        blocks = x.reshape((batch, blocksize, blocksize, channels, height, width)).transpose([0, 3, 4, 1, 5, 2])
    else:
        blocks = x.reshape((batch, channels, blocksize, blocksize, height, width)).transpose([0, 1, 4, 2, 5, 3])
    return blocks.reshape((batch, channels, height * blocksize, width * blocksize))


@importer("SpaceToDepth")
def space_to_depth(x: Wire, *, blocksize: int, mode: str = "DCR") -> Wire:
    require_rank(x, 4, "the input")
    batch, channels = x.shape[:2]
    height, width = (dim // blocksize for dim in x.shape[2:])
    blocks = x.reshape((batch, channels, height, blocksize, width, blocksize))
    order = choose("mode", mode, {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]})
    return blocks.transpose(order).reshape((batch, channels * blocksize**2, height, width))
