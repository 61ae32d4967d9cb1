"""Finds the windows behind a wire, so that a convolution or a pool can be written without making them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rillet.graph import Node, scope
from rillet.ops import Pad, Reshape, Slice, Transpose, Window, Wire, emit, reshape_groups

_REACH = 16  # views and pads to look through


@dataclass(frozen=True)
class Sliding:
    """Windows along `axis`, whose taps are the axis `taps`."""

    axis: int
    taps: int
    size: int
    stride: int
    dilation: int


def unwindowed(x: Wire, reach: int = _REACH) -> tuple[Wire, list[Sliding]]:
    """A tensor with the axes of `x`, but whole along each sliding `axis` and of size 1 along its `taps`."""
    node = x.producer
    if not reach or not isinstance(node.op, Window | Transpose | Reshape | Slice | Pad):
        return x, []
    source, found = unwindowed(node.inputs[0], reach - 1)
    involved = {axis for sliding in found for axis in (sliding.axis, sliding.taps)}
    match node.op:
        case Window(axis, int(size), stride, dilation):
            if axis in involved:
                source, found = node.inputs[0], []
            if x.shape[axis] == 1 or size == 1:  # only a slice
                return (emit(node.op, source), found) if found else (x, [])
            return source.unsqueeze(-1), [*found, Sliding(axis, source.rank, size, stride, dilation)]
        case _ if not found:
            pass
        case Transpose(order):
            return source.transpose(order), _moved(found, order.index)
        case Reshape(shape) if involved <= (places := _kept_axes(node)).keys():
            lengths = {places[axis]: source.shape[axis] for axis in involved}
            return source.reshape(lengths.get(a, dim) for a, dim in enumerate(shape)), _moved(found, places.__getitem__)
        case Slice(axis=axis) | Pad(axis=axis) if axis not in involved:
            return emit(node.op, source), found
        case Slice(axis, start, count, step) if step > 0 and scope.proves(count, at_least=0):
            for sliding in (s for s in found if s.axis == axis):
                length = ((count - 1) * step * sliding.stride) + (sliding.size - 1) * sliding.dilation + 1
                source = source.narrow(axis, start * sliding.stride, scope.larger(length, 0))
                return source, [replace(s, stride=s.stride * step) if s is sliding else s for s in found]
    return x, []


def _moved(found: Sequence[Sliding], place: Callable[[int], int]) -> list[Sliding]:
    return [replace(sliding, axis=place(sliding.axis), taps=place(sliding.taps)) for sliding in found]


def _kept_axes(node: Node[Any]) -> dict[int, int]:
    """Where a Reshape puts the axes that it neither splits nor merges."""
    before, after = node.inputs[0].shape, node.output.shape
    pairs = ((old[0], new[0]) for old, new in reshape_groups(before, after) if len(old) == len(new) == 1)
    return {old: new for old, new in pairs if before[old] == after[new]}


def unpadded(x: Wire, axis: int, fill: float, most: float, reach: int = _REACH) -> tuple[Wire, int, int]:
    """`x` without its padding of `fill` on an axis, and the two amounts, which are fixed and at most `most`."""
    node = x.producer
    match node.op if reach else None:
        case Pad(padded, int(before), int(after), "constant", value) if padded == axis:
            if value == fill and max(before, after) <= most:
                return node.inputs[0], before, after
        case Pad(axis=other) | Slice(axis=other) if other != axis and _commutes(node.op, fill):
            source, before, after = unpadded(node.inputs[0], axis, fill, most, reach - 1)
            if before or after:
                return emit(node.op, source), before, after
        case Transpose(order):
            source, before, after = unpadded(node.inputs[0], order[axis], fill, most, reach - 1)
            if before or after:
                return source.transpose(order), before, after
        case Reshape(shape):
            for old in (old for old, new in _kept_axes(node).items() if new == axis):
                source, before, after = unpadded(node.inputs[0], old, fill, most, reach - 1)
                if before or after:
                    return source.reshape((*shape[:axis], source.shape[old], *shape[axis + 1 :])), before, after
    return x, 0, 0


def _commutes(op: object, fill: float) -> bool:
    return not isinstance(op, Pad) or op.mode != "constant" or op.value == fill


def with_attributes(
    x: Wire, slidings: Sequence[Sliding | None], fill: float, *, pools: bool = False
) -> tuple[Wire, dict[str, Any]]:
    """The input and attributes of a Conv or a pool over `[batch, channels, *space]`. None is a kernel of 1."""
    befores, afters = [], []
    for axis, sliding in enumerate(slidings, 2):
        most = float("inf") if not pools else sliding.size - 1 if sliding else 0
        x, before, after = unpadded(x, axis, fill, most)
        befores.append(before)
        afters.append(after)
    attributes = {
        "kernel_shape": [sliding.size if sliding else 1 for sliding in slidings],
        "strides": [sliding.stride if sliding else 1 for sliding in slidings],
        "pads": befores + afters,
    }
    dilations = [sliding.dilation if sliding else 1 for sliding in slidings]
    return x, attributes | ({"dilations": dilations} if max(dilations) > 1 else {})
