"""Looking ahead to a filter that treats each channel apart, and so would like a channel in each lane."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rillet.graph import Graph, Node, Op
from rillet.ops import Concat, Contraction, If, Reduce, Reshape, Window, Wire, known

_MOST_FILTERS = 8  # for each channel. More of them fill the lanes themselves.


def filtered_channels(graph: Graph, wire: Wire, windows: Sequence[Window] = (), rank: int | None = None) -> int | None:
    """The channel axis of `wire`, if its one reader is a depthwise filter, a pool or Winograd's transform.

    None if that reader's positions fill the lanes just as well, which they do along one axis with no stride.
    Otherwise lines may be short, or lanes need shuffling. Windows add their taps as axes past the first `rank`.
    """
    rank = wire.rank if rank is None else rank
    if len(graph.readers[wire]) != 1:
        return None
    (reader,) = graph.readers[wire]
    match op := reader.op:
        case If():
            return filtered_channels(op.then, op.then.inputs[reader.inputs.index(wire) - 1], windows, rank)
        case Window():
            return filtered_channels(graph, reader.output, [*windows, op], rank)
        case Concat() | Reshape() if isinstance(op, Concat) or op.shape[:rank] == wire.shape[:rank]:
            return filtered_channels(graph, reader.output, windows, rank)
    summed = _summed_axes(reader, wire)
    if summed is None or [window.stride for window in windows] in ([], [1]) or min(summed, default=0) < rank:
        return None
    still = set(range(rank)) - {window.axis for window in windows}
    sizes = {axis: size for axis in sorted(still) if isinstance(size := wire.shape[axis], int)}
    return max(sizes, key=sizes.__getitem__, default=None)


def _summed_axes(reader: Node[Op], wire: Wire) -> Sequence[int] | None:
    """None unless the reader is a reduction, or a contraction with a few filters."""
    op = reader.op
    if not isinstance(op, Contraction):
        return op.over if isinstance(op, Reduce) else None
    side = reader.inputs.index(wire)
    if side > 1 or (weights := reader.inputs[1 - side]).value is None:
        return None
    own, other = op.operands[side], op.operands[1 - side]
    filters = math.prod(size for label, size in zip(other, known(weights.shape), strict=True) if label not in own)
    return [axis for axis, label in enumerate(own) if label in op.summed] if filters <= _MOST_FILTERS else None
