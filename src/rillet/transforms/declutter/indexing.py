"""Gathers and scatters whose indices are regular are views and Concats. Indices that may be out of range stay."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rillet.graph import Array, Dim, Expr, Node, Shape, dims, readers_of, scope
from rillet.graph.facts import BOOL, I64
from rillet.ops import Elementwise, Gather, Reshape, Scatter, Slice, Window, Wire, emit, pointwise
from rillet.ops import elementwise as mini
from rillet.ops.functions import concatenate, full, pad
from rillet.ops.positions import positions_in_scope
from rillet.ops.positions.analysis import is_exact
from rillet.ops.positions.regions import linear_in
from rillet.ops.views import known, with_dim
from rillet.transforms.declutter.axes import arrange
from rillet.transforms.declutter.table import rewrite

_MOST_RUNS = 4
_LEAST_ELEMENTS_PER_RUN = 16  # under this, a copy kernel costs more than gathering does
_COMBINERS = {"add": mini.ADD, "mul": mini.MUL, "max": mini.MAX, "min": mini.MIN}


class _Grid(NamedTuple):
    """The integers `start + sum(position[axis] * steps[axis])`. An axis of size 1 has step 0."""

    start: Dim
    steps: tuple[int, ...]


@rewrite(Elementwise)
def compare_ranges(node: Node[Elementwise]) -> Wire | None:
    """A padding mask made from the clip's own length, `arange(T) < T`, is the same everywhere."""
    if node.op.function not in (mini.LESS, mini.LESS_EQUAL) or node.inputs[0].dtype != I64:
        return None
    positions = positions_in_scope()
    always = positions.formula(node.output).tree if positions.is_positional(node.output) else None
    return full(node.output.shape, always, BOOL) if isinstance(always, int) else None


@rewrite(Gather)
def gather_as_view(node: Node[Gather]) -> Wire | None:
    """A row of indices is a Slice, and a table of them, as `unfold` makes, is a Window."""
    (data, indices), axis = node.inputs, node.op.axis
    grid = _grid_in_range(indices, data.shape[axis])
    if not grid:
        return None
    moving = [a for a, step in enumerate(grid.steps) if step]
    if any(a != axis and data.shape[a] != 1 for a in moving):
        return None
    axes = [None if a == axis or dim == 1 else a for a, dim in enumerate(data.shape)]
    match sorted(moving, key=lambda a: dims.upper_bound(indices.shape[a])):
        case [] if scope.proves(data.shape[axis], at_least=grid.start + 1):
            view = data.narrow(axis, grid.start, 1)
        case [along]:
            view, axes[along] = data.narrow(axis, grid.start, indices.shape[along], grid.steps[along]), axis
        case [taps, along] if min(grid.steps) >= 0:
            window = Window(axis, indices.shape[taps], grid.steps[along], grid.steps[taps])
            if not (covered := _stretch_under(window, indices.shape[along], data, grid.start)):
                return None
            view, axes[along], axes[taps] = emit(window, covered), axis, data.rank
        case _:
            return None
    return arrange(view, axes).broadcast_to(node.output.shape)


def _stretch_under(window: Window, count: Dim, data: Wire, start: Dim) -> Wire | None:
    """What `count` windows from `start` cover. They are in range, but where there are none `data` may be too short."""
    length = (count - 1) * window.stride + window.span
    if not scope.proves(length, at_least=0):
        length += scope.larger(window.stride - window.span, 0)
    fits = scope.proves(data.shape[window.axis], at_least=start + length)
    missing = 0 if fits else dims.upper_bound(start + length - data.shape[window.axis])
    if missing == math.inf or not scope.proves(window.size, at_least=1):
        return None
    return pad(data, window.axis, 0, int(missing)).narrow(window.axis, start, length)


@rewrite(Gather)
def gather_as_concat(node: Node[Gather]) -> Wire | None:
    (data, indices), axis = node.inputs, node.op.axis
    positions = _positions(indices, axis, data.shape[axis])
    runs = None if positions is None else _runs(positions.tolist(), axis)
    elements = dims.substitute(node.output.size, dict.fromkeys(dims.symbols_of(node.output.size), 1 << 10))
    if not runs or len(runs) < 2 or dims.upper_bound(elements) < len(runs) * _LEAST_ELEMENTS_PER_RUN:
        return None
    return concatenate([data.narrow(axis, run.start, run.count, run.step) for run in runs], axis)


def _runs(positions: Sequence[int], axis: int) -> list[Slice] | None:
    runs: list[Slice] = []
    first = 0
    while first < len(positions) and len(runs) < _MOST_RUNS:
        step = positions[first + 1] - positions[first] if first + 1 < len(positions) else 0
        end = first + 1
        while step and end < len(positions) and positions[end] - positions[end - 1] == step:
            end += 1
        runs.append(Slice(axis, positions[first], end - first, step or 1))
        first = end
    return runs if first == len(positions) else None


@rewrite(Scatter)
def scatter_as_concat(node: Node[Scatter]) -> Wire | None:
    """Updating a box is joining the update to the slices around it."""
    (data, _, updates), axis = node.inputs, node.op.axis
    for lengths, box in _boxes(node):
        before, after = data.shape[:axis], data.shape[axis + 1 :]
        whole = data.reshape((*before, *lengths, *after))
        update = updates.reshape((*before, *(count for _, count in box), *after))
        return _updated(whole, axis, box, update, node.op).reshape(data.shape)
    return None


def _updated(x: Wire, axis: int, box: Sequence[tuple[Dim, Dim]], update: Wire, op: Scatter) -> Wire:
    if not box:
        return pointwise(_COMBINERS[op.combine], x, update) if op.combine else update
    start, count = box[0]
    middle = _updated(x.narrow(axis, start, count), axis + 1, box[1:], update, op)
    end = start + count
    pieces = x.narrow(axis, 0, start), middle, x.narrow(axis, end, x.shape[axis] - end)
    return concatenate([piece for piece in pieces if piece is middle or piece.shape[axis] != 0], axis)


def _boxes(node: Node[Scatter]) -> Iterator[tuple[Shape, list[tuple[Dim, Dim]]]]:
    """Ways to unflatten the axis in which the indices fill a box, with its (start, count) along each part."""
    (data, indices, updates), axis = node.inputs, node.op.axis
    length, count = data.shape[axis], updates.shape[axis]
    if node.op.combine and data.dtype.kind == "b":
        return
    if (positions := _positions(indices, axis, length)) is not None and len(positions) == count:
        for lengths in _unflattenings(node, positions):
            places = np.unravel_index(positions, lengths)
            starts, counts = [int(p[0]) for p in places], [int(p[-1] - p[0]) + 1 for p in places]
            if min(counts) > 0 and math.prod(counts) == count:
                filled = np.indices(counts).reshape(len(counts), -1) + np.array(starts)[:, None]
                if np.array_equal(filled, places):
                    yield lengths, list(zip(starts, counts, strict=True))
    elif grid := _grid_in_range(indices, length):
        fits = scope.proves(length, at_least=grid.start + count)  # an empty range may start anywhere
        if fits and grid.steps == with_dim((0,) * data.rank, axis, int(count != 1)):
            yield (length,), [(grid.start, count)]


def _unflattenings(node: Node[Scatter], positions: Array) -> Iterator[tuple[int, ...]]:
    """The shapes around the node come first: in those, successive updates of one tensor meet and cancel."""
    data, axis = node.inputs[0], node.op.axis
    (length,) = known([data.shape[axis]])
    readers = sorted(filter(None, readers_of(node.output)), key=lambda reader: reader.serial)
    shapes = [reader.op.shape for reader in readers if isinstance(reader.op, Reshape)]
    if isinstance(data.producer.op, Reshape):
        shapes.append(data.producer.inputs[0].shape)
    for shape in shapes:
        lengths = shape[axis : len(shape) - (data.rank - axis - 1)]
        if lengths and not dims.symbols_of(*lengths) and dims.product(lengths) == length:
            yield known(lengths)
    yield (length,)
    # Otherwise the first gap between indices tells how long a row is.
    gaps = np.flatnonzero(np.diff(positions) != 1)
    if gaps.size and (row := int(positions[gaps[0] + 1] - positions[0])) > 1 and length % row == 0:
        yield length // row, row


def _positions(indices: Wire, axis: int, length: Dim) -> Array | None:
    """Constant indices that vary only along `axis` and are in range, counted from the front."""
    value = indices.value
    if value is None or not isinstance(length, int) or not 0 < value.size == value.shape[axis]:
        return None
    return value.ravel() % length if -length <= value.min() and value.max() < length else None


def _grid_in_range(indices: Wire, length: Dim) -> _Grid | None:
    """The indices counted from the front, if they are regular and sure to be in range."""
    positions = positions_in_scope()
    if not positions.is_positional(indices):
        return None
    formula = positions.formula(indices)
    index, region = formula.tree, formula.region
    if not (isinstance(index, int | Expr) and is_exact(index)):
        return None
    start, steps = index, []
    for coordinate in formula.position:
        if (line := linear_in(start, str(coordinate))) is None:
            return None
        steps.append(line[0])
        start = line[1]
    for offset in (0, length):
        if region.proves(index + offset) and region.proves(length - 1 - index - offset):
            return _Grid(start + offset, tuple(steps))
    return None
