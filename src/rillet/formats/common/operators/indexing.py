"""Checking indices, and finding and reversing positions."""

from __future__ import annotations

from rillet.formats.common.operands import fixed, remembered
from rillet.formats.common.refusals import malformed
from rillet.graph.facts import I64
from rillet.ops import Wire
from rillet.ops.functions import where
from rillet.ops.layers import indexing
from rillet.ops.layers.indexing import positions_along


def int64_indices(indices: Wire) -> Wire:
    if indices.dtype.kind not in "iu":
        raise malformed(f"its indices must be integers, not {indices.dtype}")
    return indices.astype(I64)


def fixed_coordinates(coordinates: Wire) -> Wire:
    depth = fixed(coordinates.shape[-1:], "how many axes it indexes")
    return int64_indices(coordinates).reshape((*coordinates.shape[:-1], *depth))


def nonzero(x: Wire) -> Wire:
    return remembered((nonzero, x), lambda: indexing.nonzero(x))


def reverse_sequence(x: Wire, lengths: Wire, *, batch_axis: int = 1, time_axis: int = 0) -> Wire:
    steps = positions_along(x.axis(time_axis), x.shape)
    lengths = lengths.unsqueeze(range(1, x.rank - x.axis(batch_axis)))
    return x.take_along_axis(where(steps < lengths, lengths - 1 - steps, steps), time_axis)
