"""Where an element of a view, a Pad, a Concat or a Gather comes from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rillet.graph import Dim, Node, Shape
from rillet.ops.assembly import Concat, Pad
from rillet.ops.positions.regions import Region, flattened
from rillet.ops.positions.trees import Tree, bind_all, choose, mapped, select, unflattened
from rillet.ops.views import Broadcast, Reshape, Slice, Transpose, Window, reshape_groups, with_dim
from rillet.ops.wire import Wire, constant

MOVES = Reshape | Transpose | Slice | Broadcast | Window | Pad | Concat
"""The operators that `source_of` knows."""


class Element(NamedTuple):
    wire: Wire
    position: Shape


def broadcast_from(wire: Wire, position: Shape) -> Element:
    return Element(wire, tuple(0 if size == 1 else at for size, at in zip(wire.shape, position, strict=True)))


def source_of(node: Node[Any], position: Shape, region: Region) -> Tree[Element]:
    op, x = node.op, node.inputs[0]
    match op:
        case Broadcast():
            return broadcast_from(x, position)
        case Transpose():
            return Element(x, tuple(position[axis] for axis in op.inverse))
        case Slice(axis, start, _, step):
            return Element(x, with_dim(position, axis, region.simplified(start) + position[axis] * step))
        case Window(axis, _, stride, dilation):
            return Element(x, with_dim(position[:-1], axis, position[axis] * stride + position[-1] * dilation))
        case Concat(axis):
            starts = list(map(region.simplified, op.starts(node.input_facts)))
            return _joined(list(zip(node.inputs, starts, strict=True)), axis, position, region)
        case Pad():
            return _padded(op, x, position, region)
    return _reshaped(x, node.output.shape, position, region)


def gathered(data: Wire, axis: int, index: Dim, position: Shape, region: Region) -> Tree[Element | None]:
    """What a Gather takes with this index. None where it may be out of range, which is an error to be kept."""
    length = region.simplified(data.shape[axis])

    def taken(at: Dim, part: Region) -> Element | None:
        is_in_range = part.proves(at) and part.proves(length - 1 - at)
        return broadcast_from(data, with_dim(position, axis, at)) if is_in_range else None

    return select(region, index, lambda r: taken(index, r), lambda r: taken(index + length, r))


def _joined(parts: Sequence[tuple[Wire, Dim]], axis: int, position: Shape, region: Region) -> Tree[Element]:
    if len(parts) == 1:
        wire, start = parts[0]
        return broadcast_from(wire, with_dim(position, axis, position[axis] - start))
    half = len(parts) // 2
    return select(
        region,
        position[axis] - parts[half][1],
        lambda r: _joined(parts[half:], axis, position, r),
        lambda r: _joined(parts[:half], axis, position, r),
    )


def _padded(op: Pad, x: Wire, position: Shape, region: Region) -> Tree[Element]:
    at, last = position[op.axis] - region.simplified(op.before), region.simplified(x.shape[op.axis]) - 1

    def element(index: Dim) -> Element:
        return Element(x, with_dim(position, op.axis, index))

    if op.mode == "constant":
        front = back = Element(constant(op.value, x.dtype), ())
    else:
        ends = {"edge": (0, last), "reflect": (-at, 2 * last - at), "wrap": (at + last + 1, at - last - 1)}
        front, back = map(element, ends[op.mode])
    return select(region, at, lambda r: choose(r, last - at, element(at), back), lambda _: front)


def _reshaped(x: Wire, shape: Shape, position: Shape, region: Region) -> Tree[Element]:
    def placed(axes: Sequence[int], part: Tree[Shape]) -> Tree[dict[int, Dim]]:
        return mapped(part, lambda coordinates: dict(zip(axes, coordinates, strict=True)))

    groups = []
    for old, new in reshape_groups(x.shape, shape):
        flat = flattened((position[axis] for axis in new), (region.simplified(shape[axis]) for axis in new))
        groups.append(placed(old, unflattened(region, flat, tuple(region.simplified(x.shape[axis]) for axis in old))))

    def element(parts: list[dict[int, Dim]], _: Region) -> Element:
        found = {axis: at for part in parts for axis, at in part.items()}
        return Element(x, tuple(found.get(axis, 0) for axis in range(x.rank)))

    return bind_all(groups, region, element)
