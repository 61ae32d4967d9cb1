"""Where each result is written: in what axis order, and straight into which larger buffer."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rillet.codegen.ir.buffers import Argument, Order, Positions, View, Weights
from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.lower.filters import filtered_channels
from rillet.codegen.lower.overwriting import Overwriting
from rillet.codegen.lower.rings import Ring
from rillet.codegen.lower.state import StateAccess
from rillet.graph import Dim, Fact, Graph, Node, Shape, dims
from rillet.ops import Concat, Delay, Gather, Reshape, Scatter, Transpose, Wire, known, reshape_groups, with_dim

_FEWEST_LANES = 4  # a shorter axis is not worth making the innermost
_LARGEST_MIX = 64  # elements of a matrix that is better broadcast than loaded as vectors
_MANY_ROWS = 192  # enough to pay for copying an operand that they all read
_MANY_TAPS = 4  # enough to pay for copying the table that they all read
_FURTHEST_LOOK = 12  # views and joins between a result and its final place


def order_of(view: View, hint: SizeHints) -> Order:
    """Axes along which it does not move come first."""
    steps = [abs(hint(stride)) for stride in view.strides]
    return tuple(sorted(range(len(steps)), key=lambda axis: (steps[axis] != 0, -steps[axis])))


def innermost(order: Order, shape: Shape) -> int | None:
    return next((axis for axis in reversed(order) if shape[axis] != 1), None)


def pointwise_order(shape: Shape, operands: Iterable[View], hint: SizeHints) -> Order:
    """Follow the operands that vary along the most axes, and among those the majority, then rillet's own buffers."""
    views = [view for view in operands if not isinstance(view.buffer, Weights | Positions)]
    most = max((sum(stride != 0 for stride in view.strides) for view in views), default=0)
    leaders = [view for view in views if sum(stride != 0 for stride in view.strides) == most]
    if not leaders:
        return tuple(range(len(shape)))
    orders = [order_of(view, hint) for view in leaders]
    votes = Counter(order[-1:] for order in orders)
    best = max(range(len(orders)), key=lambda i: (votes[orders[i][-1:]], not isinstance(leaders[i].buffer, Argument)))
    # Axes that the leader broadcasts along keep their places.
    moving = iter(axis for axis in orders[best] if leaders[best].strides[axis] != 0)
    return tuple(next(moving) if stride != 0 else axis for axis, stride in enumerate(leaders[best].strides))


def join_order(graph: Graph, whole: Wire, pieces: Sequence[View], hint: SizeHints, lanes: int) -> Order:
    """That of the pieces. But an input that is copied anyway, to be padded, takes the order that its reader likes."""
    order = pointwise_order(whole.shape, pieces, hint)
    is_copied = all(isinstance(piece.buffer, Argument | Weights) for piece in pieces)
    channels = filtered_channels(graph, whole) if is_copied else None
    if channels is None or hint(whole.shape[channels]) < lanes:
        return order
    return (*(axis for axis in order if axis != channels), channels)


def own_axes(view: View, other: View, results: int) -> list[int]:
    """The result axes that only this operand of a contraction varies along."""
    return [axis for axis in range(results) if view.strides[axis] != 0 and other.strides[axis] == 0]


def contraction_order(a: View, b: View, results: int, hint: SizeHints, lanes: int) -> Order:
    """The operands span the result's axes, then the summed ones. The lanes go to the weights' own axes if any."""
    if a.is_known or (not b.is_known and _feeds_lanes(a, b, results) and not _feeds_lanes(b, a, results)):
        a, b = b, a
    order = [axis for axis in order_of(a, hint) if axis < results]
    own = own_axes(b, a, results)
    filters = hint(dims.product(b.shape[axis] for axis in own))
    # Filters that fill one vector at most take a load for each multiply-add, where a tile along time shares them.
    length = _signal_length(a, b, results)
    filled = length / -(-length // lanes) if isinstance(length, int) and length else lanes  # of a vector along time
    stays = _mixes_vectors(a, b, results) or (b.is_known and filters <= filled and hint(length) >= 2 * lanes)
    if filters >= _FEWEST_LANES and not stays:
        last = [axis for axis in range(results) if b.strides[axis] != 0] if b.is_known else []
        last = [axis for axis in last if axis not in own] + [axis for axis in order_of(b, hint) if axis in own]
        batches = [axis for axis in order if a.strides[axis] != 0 != b.strides[axis] and axis not in last]
        order = [*batches, *(axis for axis in order if axis not in batches + last), *last]
    summed = order_of(b if a.is_known else a, hint)
    return (*order, *(axis for axis in summed if axis >= results))


def _signal_length(a: View, b: View, results: int) -> Dim:
    """If `a` is a signal, with only a batch beside its time axis, whose samples lie side by side. Otherwise 0."""
    own = own_axes(a, b, results)
    return next((a.shape[axis] for axis in own if a.strides[axis] == 1 and set(own) <= {0, axis}), 0)


def _mixes_vectors(a: View, b: View, results: int) -> bool:
    """Whether `b` is a small matrix that only combines whole runs of channels, which had better stay innermost."""
    is_small = b.is_known and math.prod(known(b.shape)) <= _LARGEST_MIX and 1 not in a.strides[results:]
    runs = (a.shape[axis] for axis in own_axes(a, b, results) if a.strides[axis] == 1)
    return is_small and any(isinstance(run, int) and run >= 4 * _FEWEST_LANES for run in runs)


def _feeds_lanes(view: View, other: View, results: int) -> bool:
    return any(view.strides[axis] == 1 for axis in own_axes(view, other, results))


def order_for_copy(a: View, b: View, results: int, hint: SizeHints) -> Order | None:
    """If a contraction of two computed tensors would do better on a dense copy of `b`, with its own axes innermost."""
    if a.is_known or b.is_known:
        return None
    own, summed = own_axes(b, a, results), range(results, len(b.shape))
    rows, columns, depth = (
        hint(dims.product(x.shape[i] for i in axes))
        for x, axes in ((a, own_axes(a, b, results)), (b, own), (b, summed))
    )
    if _feeds_lanes(b, a, results):  # a tall strip of a wider matrix would crowd into few sets of the cache
        is_strip = all(hint(b.strides[axis]) > 2 * columns for axis in summed)
        pays = is_strip and min(rows, depth) >= _MANY_ROWS
    else:
        pays = not _feeds_lanes(a, b, results) and min(rows, columns) >= 2 * _FEWEST_LANES
    return (*(axis for axis in range(len(b.shape)) if axis not in own), *own) if pays else None


def order_for_table(table: View, node: Node[Gather], gathers: int, hint: SizeHints) -> Order | None:
    """If gathers that blend many taps would do better on a copy in which each index finds a run of channels."""
    axis, last, indices = node.op.axis, len(table.shape) - 1, node.inputs[1].shape
    has_channels = last != axis and indices[last] == 1 and hint(table.shape[last]) >= 2 * _FEWEST_LANES
    is_reread = gathers >= _MANY_TAPS and gathers * hint(indices[axis]) >= 2 * hint(table.shape[axis])
    return tuple(range(last + 1)) if has_channels and is_reread and table.strides[axis] == 1 else None


def with_odd_pitch(fact: Fact, order: Order, hint: SizeHints, line: int) -> View:
    """Long rows take an odd number of cache lines each, so that they are aligned and spread over the cache."""
    axis, per_line = order[-1], max(1, line // fact.dtype.itemsize)
    length = fact.shape[axis]
    pitch = (dims.ceil_divide(length, per_line) // 2 * 2 + 1) * per_line if hint(length) > 4 * per_line else length
    return View.temporary(Fact(fact.dtype, with_dim(fact.shape, axis, pitch)), order).narrow(axis, 0, length)


def order_after_reshape(order: Order, before: Shape, after: Shape) -> Order:
    """Each run of axes that the reshape regroups stands where its innermost member stood."""
    groups = sorted(reshape_groups(before, after), key=lambda group: max(map(order.index, group[0]), default=-1))
    moving = [axis for _, new in groups for axis in new]
    return (*(axis for axis in range(len(after)) if axis not in moving), *moving)


class Placement:
    """Chooses buffers, looking ahead so that joins, padding, reshapes, updates and outputs need no copy."""

    def __init__(
        self,
        graph: Graph,
        destinations: Mapping[Wire, View],
        unbound: set[str],
        hint: SizeHints,
        state: StateAccess | None,
        overwriting: Overwriting,
    ) -> None:
        self._overwriting = overwriting
        self._readers, self._destinations, self._hint, self._state = graph.readers, dict(destinations), hint, state
        self._unbound = unbound
        """Symbols that have no value yet at this point of the program."""

    def allocate(self, wire: Wire, order: Order, reach: int = _FURTHEST_LOOK) -> View:
        if wire not in self._destinations:
            self._destinations[wire] = self._claim(wire, order, reach) or View.temporary(wire.fact, order)
        return self._destinations[wire]

    def ring(self, node: Node[Delay], order: Order) -> Ring | None:
        return self._state.ring(node, _with_unit_axes_outermost(order, node.inputs[1].shape)) if self._state else None

    def allocate_reshaped(self, node: Node[Reshape], order: Order) -> View:
        """Room for a copy of the node's input, from which its output is a view."""
        before, after = node.inputs[0].shape, node.output.shape
        order = order_after_reshape(order, before, after)
        view = self.allocate(node.output, order).reshape(before)
        view = view or View.temporary(node.output.fact, order).reshape(before)
        return view or View.temporary(Fact(node.output.dtype, before))

    def _claim(self, wire: Wire, order: Order, reach: int) -> View | None:
        """A place that a later node would like `wire` to be in."""
        if wire in self._destinations:
            return self._destinations[wire]
        readers: Sequence[Node[Any]] = self._readers[wire] if reach else ()
        for reader in readers:
            view = self._claim_for(reader, wire, order, reach - 1)
            if view and (len(readers) == 1 or self._keeps_lanes(view, order)):
                return view
        return None

    def _keeps_lanes(self, view: View, order: Order) -> bool:
        axis = innermost(order, view.shape)
        return axis is None or view.strides[axis] == 1

    def _claim_for(self, reader: Node[Any], wire: Wire, order: Order, reach: int) -> View | None:
        op = reader.op
        if isinstance(op, Delay) and (ring := self.ring(reader, order)):
            return ring.chunk
        if not isinstance(op, Concat | Transpose | Reshape | Scatter) or reader.symbols & self._unbound:
            return None
        if isinstance(op, Scatter):
            is_overwritten = wire is reader.inputs[0] and self._overwriting.is_last_use(reader)
            return self.allocate(reader.output, order, reach) if is_overwritten else None
        if isinstance(op, Concat):
            order = _with_unit_axes_outermost(order, wire.shape)
            start = op.starts(reader.input_facts)[reader.inputs.index(wire)]
            return self.allocate(reader.output, order, reach).narrow(op.axis, start, wire.shape[op.axis])
        if isinstance(op, Transpose):
            far = self._claim(reader.output, tuple(op.inverse[axis] for axis in order), reach)
            return far and far.rearranged(op.inverse)
        far_order = order_after_reshape(order, wire.shape, op.shape)
        far = self._claim(reader.output, far_order, reach)
        if view := far and far.reshape(wire.shape):
            return view
        merges = any(len(old) > 1 for old, _ in reshape_groups(wire.shape, op.shape))
        view = View.temporary(reader.output.fact, far_order).reshape(wire.shape) if merges else None
        return view if view and self._keeps_lanes(view, order) else None


def _with_unit_axes_outermost(order: Order, shape: Shape) -> Order:
    return tuple(sorted(order, key=lambda axis: shape[axis] != 1))


def as_words(view: View, axis: int, count: int) -> View | None:
    """Each `count` neighbours along `axis` as one dot operand. None unless they lie together, in whole words."""
    steps = [*view.strides[:axis], *view.strides[axis + 1 :], view.offset]
    if view.strides[axis] != 1 or any(step % count != 0 for step in steps):
        return None
    return replace(
        view,
        dtype=np.dtype(f"i{view.dtype.itemsize * count}"),
        shape=with_dim(view.shape, axis, view.shape[axis] // count),
        strides=with_dim(tuple(stride // count for stride in view.strides), axis, 1),
        offset=view.offset // count,
    )


def weights_as_words(view: View, axis: int, count: int) -> View:
    together = np.ascontiguousarray(np.moveaxis(view.elements(), axis, -1))
    return View.constant(np.moveaxis(together.view(f"i{count * view.dtype.itemsize}"), -1, axis))
