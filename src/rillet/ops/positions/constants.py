"""Constant tensors that are regular: uniform ones, ranges and grids, short lists, and tables of a mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from rillet.graph import Array, Dim, Shape, dims
from rillet.graph.facts import I64, is_float
from rillet.ops.positions.arithmetic import Value, number
from rillet.ops.positions.reals import Real
from rillet.ops.positions.regions import Region, flattened
from rillet.ops.positions.trees import Tree, choose, select

Pattern: TypeAlias = Callable[[Shape, Region], Tree[Value]]
"""Gives the element at a position."""

_LONGEST_LIST = 8
_LARGEST_STEP = 1 << 32
_SAMPLE = 64  # elements that are looked at first, so that weights are turned away at once


def pattern_of(value: Array) -> Pattern | None:
    if not value.size:
        return None
    sample = value.flat[:_SAMPLE]
    if (sample == sample[0]).all() and (value == sample[0]).all():
        return lambda position, region: number(sample[0])
    if value.size <= _LONGEST_LIST and not _grid(value):
        return lambda position, region: listed(list(map(number, sample)), flattened(position, value.shape), region)
    return _grid(value) or (_mask(value) if len(set(sample.tolist())) <= 2 else None)


def listed(items: Sequence[Value], index: Dim, region: Region) -> Tree[Value]:
    half = len(items) // 2
    if isinstance(index, int) or not half:
        return items[index if isinstance(index, int) else 0]
    return select(
        region, index - half, lambda r: listed(items[half:], index - half, r), lambda r: listed(items[:half], index, r)
    )


def of_sizes(values: Array, position: Shape, region: Region) -> Tree[Value]:
    """An element of an array of dims. Offsets such as `arange(4) * T` have one formula."""
    start, units = values.flat[0], np.eye(values.ndim, dtype=int)
    steps = [values[tuple(unit)] - start if n > 1 else 0 for unit, n in zip(units, values.shape, strict=True)]

    def at(place: Shape) -> Dim:
        return dims.total([start, *(i * step for i, step in zip(place, steps, strict=True))])

    if all(at(place) == value for place, value in np.ndenumerate(values)):
        return region.simplified(at(position))
    return listed(list(map(region.simplified, values.flat)), flattened(position, values.shape), region)


def _grid(value: Array) -> Pattern | None:
    """Whole numbers `start + sum(position * steps)`."""
    sample = value.flat[:_SAMPLE].astype(float)
    if value.dtype.kind == "b" or not ((abs(sample) < _LARGEST_STEP).all() and (sample == sample.round()).all()):
        return None
    start, units = int(sample[0]), np.eye(value.ndim, dtype=int)
    neighbours = [float(value[tuple(unit)]) if n > 1 else start for unit, n in zip(units, value.shape, strict=True)]
    if not all(abs(x) < _LARGEST_STEP for x in neighbours):
        return None
    steps = [int(x) - start for x in neighbours]
    if (value != start + sum(map(np.multiply, np.indices(value.shape, I64, sparse=True), steps))).any():
        return None

    def element(position: Shape, region: Region) -> Value:
        found = start + dims.total(at * step for at, step in zip(position, steps, strict=True))
        return Real(found) if is_float(value.dtype) else found

    return element


def _mask(value: Array) -> Pattern | None:
    """A matrix of two values, with one of them from a regular start to a regular end in each row."""
    axes = [axis for axis, size in enumerate(value.shape) if size > 1]
    if len(axes) != 2:
        return None
    matrix = value.squeeze()
    is_open = matrix == matrix[0, 0]
    others, width = matrix[~is_open], matrix.shape[1]
    starts, ends = is_open.argmax(1), width - is_open[:, ::-1].argmax(1)
    if (others != others[0]).any() or (is_open.sum(1) != ends - starts).any():
        return None
    start, end = _staircase(starts, width), _staircase(ends, width)
    if start is None or end is None:
        return None
    inside, outside = number(matrix[0, 0]), number(others[0])

    def element(position: Shape, region: Region) -> Tree[Value]:
        row, column = (position[axis] for axis in axes)
        return select(
            region, column - start(row), lambda r: choose(r, end(row) - 1 - column, inside, outside), lambda _: outside
        )

    return element


def _staircase(edges: Array, width: int) -> Callable[[Dim], Dim] | None:
    """The function of the row, in equal steps, that gives these edges once it is clamped to the matrix."""
    (rises,) = np.nonzero(np.diff(edges))
    if not rises.size:
        return lambda row: int(edges[0])
    unclamped = [int(row) + 1 for row in rises if 0 < edges[row + 1] < width] or [int(rises[0]) + 1]
    first, height = unclamped[0], int(edges[unclamped[0]])
    tread = int(np.diff(rises).max(initial=1)) if rises.size > 1 else len(edges)
    rise = int(np.diff(edges).max())
    rows = np.arange(len(edges))
    if (np.clip((rows - first) // tread * rise + height, 0, width) != edges).any():
        return None
    return lambda row: (row - first) // tread * rise + height
