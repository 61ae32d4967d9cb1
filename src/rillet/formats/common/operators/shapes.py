"""Reshaping, splitting, tiling, padding and counting, by sizes that may come from other tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rillet.formats.common import operands
from rillet.formats.common.operands import scalar
from rillet.formats.common.refusals import choose, malformed, require_rank
from rillet.formats.common.size_tracing import Unknown, trace_sizes
from rillet.graph import BOOL, F64, I64, U64, Dim, dims, is_float, scope
from rillet.ops import Wire, arange, ceil, from_sizes, full, maximum, measure, minimum, pad, stack, where
from rillet.ops.assembly import PadMode
from rillet.ops.layers.pointwise import widened

_PAST_ANY_MEMORY = 1 << 62
_PAD_MODES: dict[str, PadMode] = {"constant": "constant", "edge": "edge", "reflect": "reflect", "wrap": "wrap"}


def reshape(x: Wire, target: Wire | None, *, shape: Sequence[int] = (), allowzero: int = 0) -> Wire:
    if target and operands.follows_small_inputs(target):
        shape, target = operands.integers(target, "its shape"), None
    items = operands.partial_sizes(target, "its shape") if target else shape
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


class RankInDoubt(operands.Unsettled):
    """The data decide the rank of a node's results. A reader may go on both ways, in the arms of an `If`."""

    def __init__(self, what: str, condition: Wire, *ways: Callable[[], Sequence[Any]], size: Dim | None = None) -> None:
        """`ways` give the results if `condition` holds, and if not. For a Squeeze, it holds unless `size` is 1."""
        super().__init__(what, condition)
        self.condition, self.ways, self.size = condition, ways, size
        self.may_fork = True


def squeeze(x: Wire, chosen: Wire | None, *, axes: Sequence[int] = ()) -> Wire:
    if chosen or axes:
        return x.squeeze(operands.integers(chosen or axes, "its axes"))
    doubtful = [dim for dim in x.shape if not isinstance(dim, int) and not scope.proves(dim, at_least=2)]
    if len(doubtful) == 1:
        (size,), kept = doubtful, x.reshape(dim for dim in x.shape if dim != 1)
        ways = lambda: [kept], lambda: [kept.pick(kept.shape.index(size), 0)]
        doubt = RankInDoubt("which axes have size 1", ~from_sizes(size).equal(1), *ways, size=size)
        doubt.may_fork = bool(doubt.sources) and not operands.follows_small_inputs(doubt.condition)
        raise doubt
    if doubtful:
        raise operands.Unsettled("which axes have size 1", from_sizes(doubtful))
    return x.reshape(dim for dim in x.shape if dim != 1)


def tile(x: Wire, repeats: Wire) -> Wire:
    return tiled(x, operands.sizes(repeats, "its repeats"))


def tiled(x: Wire, repeats: Sequence[Dim]) -> Wire:
    scope.require_equal(len(repeats), x.rank, "each axis needs one number of repeats")
    pairs = [(count, dim) if count != 1 else (dim,) for count, dim in zip(repeats, x.shape, strict=True)]
    spread = x.reshape(dim for pair in pairs for dim in (1, pair[-1])[-len(pair) :])
    return spread.broadcast_to(dim for pair in pairs for dim in pair).reshape(map(dims.product, pairs))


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


def pad_by_inputs(x: Wire, pads: Wire, fill: Wire | None, axes: Wire | None, *, mode: str = "constant") -> Wire:
    read = (
        operands.integers if mode != "constant" and operands.follows_small_inputs(pads) else operands.sizes
    )  # only known pads can go round twice
    chosen, amounts = operands.integers(axes or range(x.rank), "its axes"), read(pads, "its pads")
    if fill is None or fill.size == 0 or mode != "constant":
        return padded(x, chosen, amounts, mode, 0)
    if fill.value is not None:
        return padded(x, chosen, amounts, mode, fill.value.item())
    is_inside = padded(full(x.shape, True, BOOL), chosen, amounts, mode, False)
    return where(is_inside, padded(x, chosen, amounts, mode, 0), operands.scalar(fill))


def padded(x: Wire, axes: Sequence[int], pads: Sequence[Dim], mode: str, value: float) -> Wire:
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


def depth_to_space(x: Wire, *, blocksize: int, mode: str = "DCR") -> Wire:
    require_rank(x, 4, "the input")
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        blocks = x.reshape((batch, blocksize, blocksize, channels, height, width)).transpose([0, 3, 4, 1, 5, 2])
    else:
        blocks = x.reshape((batch, channels, blocksize, blocksize, height, width)).transpose([0, 1, 4, 2, 5, 3])
    return blocks.reshape((batch, channels, height * blocksize, width * blocksize))


def space_to_depth(x: Wire, *, blocksize: int, mode: str = "DCR") -> Wire:
    require_rank(x, 4, "the input")
    batch, channels = x.shape[:2]
    height, width = (dim // blocksize for dim in x.shape[2:])
    blocks = x.reshape((batch, channels, height, blocksize, width, blocksize))
    order = choose("mode", mode, {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]})
    return blocks.transpose(order).reshape((batch, channels * blocksize**2, height, width))


def progression(start: Wire, limit: Wire, delta: Wire, *, in_doubles: bool = False) -> Wire:
    """Evenly spaced numbers. Narrow floats are counted in float32, or `in_doubles`."""
    dtype = start.dtype
    start, limit, delta = (widened(scalar(operand)) for operand in (start, limit, delta))
    if in_doubles and dtype != start.dtype:
        start, limit, delta = (operand.astype(F64) for operand in (start, limit, delta))
    if delta.value == 0:
        raise scope.refuse("a range cannot have a step of 0")
    steps = arange(_count(start, limit, delta)).astype(start.dtype)
    steps = steps if delta.value == 1 else steps * delta
    return (steps if start.value == 0 else steps + start).astype(dtype)


def _count(start: Wire, limit: Wire, delta: Wire) -> Dim:
    """A dim where shapes decide it, and measured where data do."""
    (first,), (last,), (step,) = map(trace_sizes, (start, limit, delta))
    if isinstance(step, int) and not isinstance(first, Unknown) and not isinstance(last, Unknown):
        return scope.larger(dims.ceil_divide(scope.as_size(last - first if step > 0 else first - last), abs(step)), 0)
    if is_float(start.dtype):
        return measure(ceil((limit - start) / delta), signed=False)
    if first == 0 and step == 1:
        return measure(limit, signed=False)
    start, limit, delta = (operand.astype(I64) for operand in (start, limit, delta))
    low, high = where(delta < 0, limit, start), where(delta < 0, start, limit)
    steps = (high - low - 1).astype(U64) / abs(delta).astype(U64)  # unsigned, since either may be 2**63 or more
    count = minimum(steps, _PAST_ANY_MEMORY).astype(I64) + 1
    return measure(where((low < high) & ~delta.equal(0), count, 0), signed=False)
