"""Where the stored elements of a sparse tensor belong. It is a tree, with a level for each axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rillet.graph import I64, Array


class Compressed(NamedTuple):
    """A level that keeps some positions: for its parent `i`, the `indices` from `segments[i]` to `segments[i + 1]`."""

    segments: Array
    indices: Array


def flat_positions(
    shape: Sequence[int], order: Sequence[int], blocked: Sequence[int], levels: Sequence[int | Compressed], most: int
) -> Array:
    """It raises a ValueError if the arguments do not fit together, or would need more than `most` elements.

    A dense level is its size. `order` gives each level's axis, and `len(shape) + i` is that in blocks of `blocked[i]`.
    """
    rank = len(shape)
    if sorted(order) != list(range(rank + len(blocked))) or len(set(blocked) & set(range(rank))) != len(blocked):
        raise ValueError("its levels are not its axes")
    by_axis = dict(zip(order, levels, strict=True))
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for i, axis in enumerate(blocked):
        if not isinstance(block := by_axis[rank + i], int) or block < 1 or shape[axis] % block:
            raise ValueError("its blocks do not tile it")
        sizes, strides = [*sizes, block], [*strides, strides[axis]]
        sizes[axis], strides[axis] = shape[axis] // block, strides[axis] * block

    positions = np.zeros(1, I64)
    for axis, level in by_axis.items():
        if isinstance(level, int):
            if level != sizes[axis] or level * positions.size > most:
                raise ValueError("a dense level has the wrong size")
            positions = np.add.outer(positions, np.arange(level) * strides[axis]).ravel()
        else:
            segments, indices = level.segments.astype(I64), level.indices.astype(I64)
            ends = segments[[0, -1]].tolist() if segments.size == positions.size + 1 else None
            if ends != [0, indices.size] or (np.diff(segments) < 0).any():
                raise ValueError("its segments do not divide its indices")
            if ((indices < 0) | (indices >= sizes[axis])).any():
                raise ValueError("an index is out of range")
            positions = np.repeat(positions, np.diff(segments)) + indices * strides[axis]
    return positions
