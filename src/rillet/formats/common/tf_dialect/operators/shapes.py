"""Operators that make tensors, read shapes, or rearrange elements without looking at them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from rillet.formats.common.operands import integer, integers, scalar, size, sizes
from rillet.formats.common.operators import shapes
from rillet.formats.common.operators.shapes import progression
from rillet.formats.common.refusals import choose, unsupported
from rillet.formats.common.tf_dialect.operators.arithmetic import binary, unary
from rillet.formats.common.tf_dialect.registry import ALL, FIRST, importer
from rillet.formats.common.tf_dialect.values import Complex, Value, stored
from rillet.graph import I32, Array, Dim, DType, Shape, dims, is_float, scope
from rillet.ops import Wire, arange, broadcast_shape, concatenate, constant, from_sizes, full, pad, shape_of, stack
from rillet.ops.layers.noise import normal, uniform


@importer("Const", "HostConst")
def literal(*, value: Array) -> Value:
    return stored(value)


@importer("Fill", linear=slice(1, 2))
def fill(shape: Wire, value: Wire) -> Wire:
    return scalar(value).broadcast_to(sizes(shape, "its shape"))


@importer("Range")
def stepped(start: Wire, limit: Wire, delta: Wire) -> Wire:
    return progression(start, limit, delta)


@importer("LinSpace")
def evenly_spaced(start: Wire, stop: Wire, count: Wire) -> Wire:
    steps = size(count, "its length")
    return start + arange(steps).astype(start.dtype) * ((stop - start) / scope.larger(steps - 1, 1))


def _random(draw: Callable[[Shape, DType], Wire], shape: Wire, *, dtype: DType, seed: int = 0, seed2: int = 0) -> Wire:
    """Seeds are not followed: each run draws anew."""
    if not is_float(dtype):
        raise unsupported(f"random {dtype} numbers are not supported")
    return draw(tuple(sizes(shape, "its shape")), dtype)


importer("RandomUniform")(partial(_random, uniform))
importer("RandomStandardNormal")(partial(_random, normal))


def _real(x: Wire | Complex) -> Wire:
    return x if isinstance(x, Wire) else x.real


@importer("Shape")
def shape(x: Wire | Complex, *, out_type: DType = I32) -> Wire:
    return shape_of(_real(x)).astype(out_type)


@importer("ShapeN")
def shapes_of(*tensors: Wire | Complex, out_type: DType = I32) -> list[Wire]:
    return [shape(x, out_type=out_type) for x in tensors]


@importer("Size")
def element_count(x: Wire | Complex, *, out_type: DType = I32) -> Wire:
    return from_sizes(_real(x).size, out_type)


@importer("Rank")
def rank(x: Wire | Complex) -> Wire:
    return constant(_real(x).rank, I32)


@importer("BroadcastArgs")
def common_shape(a: Wire, b: Wire) -> Wire:
    both = [tuple(sizes(x, "its shapes")) for x in (a, b)]
    return from_sizes(broadcast_shape([(1,) * (max(map(len, both)) - len(x)) + x for x in both]), a.dtype)


unary("ZerosLike", lambda x: full(x.shape, 0, x.dtype), FIRST)
unary("OnesLike", lambda x: full(x.shape, 1, x.dtype))
binary("Reshape", partial(shapes.reshape, allowzero=1), FIRST)
binary("ExpandDims", lambda x, axis: x.unsqueeze(integer(axis, "its axis")), FIRST)
binary("Transpose", lambda x, order: x.transpose(integers(order, "its order of axes")), FIRST)
binary("BroadcastTo", lambda x, shape: x.broadcast_to(sizes(shape, "its shape")), FIRST)
binary("Tile", shapes.tile, FIRST)


@importer("Squeeze", linear=FIRST)
def squeeze(x: Wire, *, squeeze_dims: Sequence[int] = ()) -> Wire:
    return shapes.squeeze(x, None, axes=squeeze_dims)


@importer("InvertPermutation")
def invert_permutation(order: Wire) -> Wire:
    listed = integers(order, "its permutation")
    return constant([listed.index(position) for position in range(len(listed))], order.dtype)


@importer("ConcatV2", linear=slice(-1))
def concat(*inputs: Wire) -> Wire:
    *parts, axis = inputs
    return concatenate([part for part in parts if part.shape != (0,)] or parts, integer(axis, "its axis"))


@importer("Concat", linear=slice(1, None))
def concat_axis_first(axis: Wire, *parts: Wire) -> Wire:
    return concat(*parts, axis)


@importer("Pack", linear=ALL)
def pack(*parts: Wire, axis: int = 0) -> Wire:
    return stack(parts, axis)


@importer("Unpack", linear=FIRST)
def unpack(x: Wire, *, num: int, axis: int = 0) -> list[Wire]:
    return [part.squeeze(axis) for part in shapes.split_into(x, axis, [1] * num)]


@importer("Split", linear=slice(1, 2))
def split_evenly(axis: Wire, x: Wire, *, num_split: int) -> list[Wire]:
    chosen = x.axis(integer(axis, "its axis"))
    return shapes.split_into(x, chosen, [x.shape[chosen] // num_split] * num_split)


@importer("SplitV", linear=FIRST)
def split(x: Wire, lengths: Wire, axis: Wire, *, num_split: int) -> list[Wire]:
    chosen, parts = x.axis(integer(axis, "its axis")), sizes(lengths, "the lengths of its parts")
    rest = x.shape[chosen] - dims.total(part for part in parts if part != -1)
    return shapes.split_into(x, chosen, [rest if part == -1 else part for part in parts])


def pairs_of(amounts: Wire, what: str) -> list[tuple[Dim, Dim]]:
    flat = sizes(amounts, what)
    return list(zip(flat[::2], flat[1::2], strict=True))


def _paddings(x: Wire, amounts: Wire) -> list[tuple[Dim, Dim]]:
    pairs = pairs_of(amounts, "its paddings")
    scope.require_equal(len(pairs), x.rank, "each axis needs two paddings")
    for amount in itertools.chain(*pairs):
        scope.require(amount, at_least=0, reason="padding cannot be negative")
    return pairs


@importer("Pad", linear=FIRST)
def pad_with_zeros(x: Wire, amounts: Wire) -> Wire:
    for axis, (before, after) in enumerate(_paddings(x, amounts)):
        x = pad(x, axis, before, after)
    return x


@importer("PadV2")
def pad_with(x: Wire, amounts: Wire, fill: Wire) -> Wire:
    befores, afters = zip(*_paddings(x, amounts), strict=True) if x.rank else ((), ())
    return shapes.pad_by_inputs(x, from_sizes(befores + afters), fill, None)


@importer("MirrorPad", linear=FIRST)
def mirror_pad(x: Wire, amounts: Wire, *, mode: str) -> Wire:
    repeats_edge = choose("mode", mode, {"REFLECT": False, "SYMMETRIC": True})
    for axis, (before, after) in enumerate(_paddings(x, amounts)):
        length = x.shape[axis]
        if not repeats_edge:
            x = pad(x, axis, before, after, "reflect")
        elif (before, after) != (0, 0):
            scope.require(length, at_least=scope.larger(before, after), reason="the axis is too short to mirror")
            x = concatenate([x.narrow(axis, before - 1, before, -1), x, x.narrow(axis, length - 1, after, -1)], axis)
    return x


@importer("ReverseV2", linear=FIRST)
def reverse(x: Wire, axes: Wire) -> Wire:
    for axis in x.axes(integers(axes, "its axes")):
        x = x.slice(axis, step=-1)
    return x


@importer("Roll", linear=FIRST)
def roll(x: Wire, shifts: Wire, axes: Wire) -> Wire:
    for position, axis in enumerate(integers(axes, "its axes")):
        length, shift = x.shape[x.axis(axis)], shifts.reshape([-1])[position]
        if shift.value is not None and isinstance(length, int):
            kept = length - int(shift.value) % max(length, 1)
            x = concatenate([x.slice(axis, kept), x.slice(axis, 0, kept)], axis)
        else:
            x = x.take((arange(length) - shift.astype("i8")) % scope.larger(length, 1), axis)
    return x


@importer("SpaceToBatchND")
def space_to_batch(x: Wire, block_shape: Wire, amounts: Wire) -> Wire:
    blocks = integers(block_shape, "its blocks")
    for axis, (before, after) in enumerate(pairs_of(amounts, "its paddings"), 1):
        x = pad(x, axis, before, after)
    batch, end = x.shape[0], 1 + len(blocks)
    coarse, rest = [length // block for length, block in zip(x.shape[1:end], blocks, strict=True)], x.shape[end:]
    x = x.reshape((batch, *itertools.chain(*zip(coarse, blocks, strict=True)), *rest))
    x = x.transpose([*range(2, 2 * end, 2), 0, *range(1, 2 * end - 1, 2), *range(2 * end - 1, x.rank)])
    return x.reshape((batch * dims.product(blocks), *coarse, *rest))


@importer("BatchToSpaceND")
def batch_to_space(x: Wire, block_shape: Wire, crops: Wire) -> Wire:
    blocks = integers(block_shape, "its blocks")
    count, batch = len(blocks), x.shape[0] // dims.product(blocks)
    fine = [length * block for length, block in zip(x.shape[1:], blocks, strict=False)]
    split = x.reshape((*blocks, batch, *x.shape[1:]))
    interleaved = itertools.chain(*((count + 1 + i, i) for i in range(count)))
    y = split.transpose([count, *interleaved, *range(2 * count + 1, split.rank)])
    y = y.reshape((batch, *fine, *x.shape[1 + count :]))
    for axis, (before, after) in enumerate(pairs_of(crops, "its crops"), 1):
        y = pad(y, axis, -before, -after)
    return y


@importer("SpaceToBatch")
def square_space_to_batch(x: Wire, amounts: Wire, *, block_size: int) -> Wire:
    return space_to_batch(x, constant([block_size] * 2), amounts)


@importer("BatchToSpace")
def batch_to_square_space(x: Wire, crops: Wire, *, block_size: int) -> Wire:
    return batch_to_space(x, constant([block_size] * 2), crops)
