"""The rows that a trip reads and writes, where they move along an axis by the same stride in every trip."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from rillet.formats.common.loops.induction import Body
from rillet.formats.common.loops.trips import Trips
from rillet.graph import BOOL, Dim, Expr, Node, dims, scope
from rillet.ops import (
    Concat,
    Gather,
    Reshape,
    Scatter,
    Slice,
    Transpose,
    Wire,
    arange,
    concatenate,
    full,
    pad,
    put_along_axis,
    reshape_groups,
    where,
    with_dim,
)
from rillet.ops.positions import positions_in_scope
from rillet.ops.positions.analysis import is_exact


@dataclass(frozen=True)
class Rows:
    """In trip `i`, the `count` positions of `axis` from `first + stride * i`. All but the last trip have `most`."""

    axis: int
    first: Dim
    stride: int
    count: Dim
    most: int

    @classmethod
    def of(cls, node: Node[Any], trips: Trips) -> Rows | None:
        """What a node reads of its first input, writes into it, or appends to it."""
        if not (span := span_of(node)):
            return None
        start, count = span
        stride, most = trips.stride(start), trips.whole(count)
        if not stride or not isinstance(most, int) or not 0 < most == dims.upper_bound(count):
            return None
        with trips:
            is_from_front = scope.proves(start, at_least=0) or isinstance(node.op, Slice)
        return cls(node.op.axis, trips.at(start, 0), stride, count, most) if is_from_front else None

    def of_all_trips(self, x: Wire, count: Dim) -> Wire:
        """With the trips on a new first axis, and zeros for what the last one lacks."""
        axis, first, stride, most = self.axis, self.first, self.stride, self.most
        if self.count == 1:
            return x.narrow(axis, first, count, stride).moveaxis(axis, 0).unsqueeze(axis + 1)
        length = count * stride + max(most - stride, 0)
        if (self.count, most) != (stride, stride):
            x = pad(x, axis, 0, scope.larger(first + length - x.shape[axis], 0))
        x = x.narrow(axis, first, length)
        if most > stride:
            return x.windows(axis, most, stride).moveaxis(axis, 0).moveaxis(-1, axis + 1)
        blocks = x.reshape((*x.shape[:axis], count, stride, *x.shape[axis + 1 :]))
        return blocks.narrow(axis + 1, 0, most).moveaxis(axis, 0)


def span_of(node: Node[Any]) -> tuple[Dim, Dim] | None:
    """The start and the count of the neighbouring positions that a node takes from its first input, or puts there."""
    match node.op:
        case Slice(_, start, count, 1):
            return start, count
        case Concat(axis):
            return node.inputs[0].shape[axis], node.output.shape[axis] - node.inputs[0].shape[axis]
        case Gather(axis) | Scatter(axis) if positions_in_scope().is_positional(node.inputs[1]):
            formula, count = positions_in_scope().formula(node.inputs[1]), node.inputs[-1].shape[axis]
            if isinstance(formula.tree, int | Expr) and is_exact(formula.tree) and node.inputs[1].shape[axis] == count:
                first = formula.tree - formula.position[axis]
                if dims.symbols_of(first).isdisjoint(dims.symbols_of(*formula.position)):
                    is_from_end = dims.upper_bound(first + count) <= 0
                    return first + node.inputs[0].shape[axis] * is_from_end, count
    return None


@dataclass(frozen=True)
class Log:
    """A carried tensor that trips fill from front to back, by writing into it or by appending.

    Trip `i` is the last to change its own `stride` rows, from `first + stride * i`. It uses only those, the `depth`
    rows before them, which it reads, and the `ahead` rows after them, as overlap-add does. So it can work on a window
    of just these. For `y[t] = a * y[t - 2] + y[t]` in `range(2, T)`, `first` is 2, `stride` 1 and `depth` 2: the window
    is two carried rows and one scanned row, and its last row is stacked.
    """

    axis: int
    first: Dim
    stride: int
    depth: int
    ahead: int
    axes: dict[Wire, int]
    """The tensor, its views and its later versions, each with its axis of rows."""
    accesses: dict[Node[Any], Rows]

    @classmethod
    def of(cls, body: Body, index: int, axis: int) -> Log | None:
        if not (found := _follow(body, index, axis)):
            return None
        axes, accesses = found
        writes = [rows for node, rows in accesses.items() if node.output in axes]
        if not writes or writes[0].stride < 0:
            return None
        stride, origin = writes[0].stride, writes[0].first
        offsets = {rows: offset for rows in accesses.values() if isinstance(offset := rows.first - origin, int)}
        if any(rows not in offsets or rows.stride != stride for rows in accesses.values()):
            return None
        own = min(offsets[rows] for rows in writes)
        ahead = max(0, *(offset + rows.most - own - stride for rows, offset in offsets.items()))
        if ahead and (body.variables[index].grows or not scope.may_assume(body.trips.count)):
            return None
        log = cls(axis, origin + own, stride, own - min(offsets.values()), ahead, axes, accesses)
        return log if scope.proves(log.first, at_least=log.depth) else None

    def on_window(self, node: Node[Any], inputs: Sequence[Wire]) -> Wire:
        """The result of a node whose first input is one of `axes`, for which `inputs` has the window."""
        x, axis = inputs[0], self.axes[node.inputs[0]]
        if isinstance(node.op, Reshape):
            return x.reshape(with_dim(node.op.shape, self.axes[node.output], x.shape[axis]))
        if (
            isinstance(node.op, Gather | Scatter)
            and span_of(node) == (0, x.shape[node.op.axis])
            and node.op.axis != axis
        ):
            return inputs[2] if isinstance(node.op, Scatter) else x  # as the batch is in `y[:, t] = h`
        if node not in self.accesses or isinstance(node.op, Concat):
            return node.rebuilt(inputs).output
        rows = self.accesses[node]
        start = rows.first - self.first + self.depth
        if not isinstance(node.op, Scatter):
            return x.narrow(axis, start, rows.count).broadcast_to(node.output.shape)
        if node.op.combine:
            return put_along_axis(x, _positions(x, axis, start, rows.count), inputs[2], axis, node.op.combine)
        end = start + rows.count
        pieces = x.narrow(axis, 0, start), inputs[2], x.narrow(axis, end, x.shape[axis] - end)
        return concatenate([piece for piece in pieces if piece.shape[axis] != 0], axis)

    def joined(self, stacked: Wire) -> Wire:
        """The rows of all trips, one after another, and then those ahead of the last."""

        def merged(x: Wire) -> Wire:
            return x.reshape((*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))

        x, axis = stacked.moveaxis(0, self.axis), self.axis
        if not self.ahead:
            return merged(x)
        scope.require(x.shape[axis], at_least=1, reason="the loop has too few trips")
        rest = (every := merged(x)).narrow(axis, every.shape[axis] - self.ahead, self.ahead)
        return concatenate([merged(x.narrow(axis + 1, 0, self.stride)), rest], axis)

    def written_into(self, initial: Wire, rows: Wire) -> Wire:
        """Rows past the end are padding, which no trip has written."""
        axis, length = self.axis, initial.shape[self.axis]
        if not isinstance(self.first, int):  # as one write, which a loop around this one can follow in turn
            rows = rows.narrow(axis, 0, scope.smaller(rows.shape[axis], length - self.first))
            return put_along_axis(initial, _positions(rows, axis, self.first, rows.shape[axis]), rows, axis)
        x = concatenate([initial.narrow(axis, 0, self.first), rows], axis) if self.first else rows
        if (rest := scope.larger(length - x.shape[axis], 0)) == 0:
            return x.narrow(axis, 0, length)
        is_written = full(with_dim((1,) * x.rank, axis, x.shape[axis]), True, BOOL)
        return where(*(pad(part, axis, 0, rest).narrow(axis, 0, length) for part in (is_written, x)), initial)


def _positions(x: Wire, axis: int, start: Dim, count: Dim) -> Wire:
    return (arange(count) + start).reshape(with_dim((1,) * x.rank, axis, count))


def _follow(body: Body, index: int, axis: int) -> tuple[dict[Wire, int], dict[Node[Any], Rows]] | None:
    """A carried tensor's way through the body, if all that happens to it is views, and reads and writes of rows."""
    graph = body.graph
    axes, accesses = {graph.inputs[index]: axis}, {}
    views: dict[Wire, tuple[Hashable, ...]] = {graph.inputs[index]: ()}  # equal views differ only in written rows
    for node in graph.nodes:
        if axes.keys().isdisjoint(node.inputs):
            continue
        op, (x, *others) = node.op, node.inputs
        if x not in axes or not isinstance(op, Slice | Gather | Scatter | Concat | Transpose | Reshape):
            return None
        along, view = axes[x], views[x]
        if isinstance(op, Scatter) and op.axis != along:
            # An assignment through several axes takes some lines out, changes rows of them, and puts them back.
            if op.combine or views.get(others.pop()) != (*view, (Gather(op.axis), others[0])):
                return None
        elif isinstance(op, Transpose | Reshape) or op.axis != along:
            if (moved := _axis_after(node, along)) is None:
                return None
            undoing = Transpose(op.inverse) if isinstance(op, Transpose) else Reshape(x.shape)
            step = (undoing,) if isinstance(op, Transpose | Reshape) else (op, *others)
            along, view = moved, view[:-1] if view[-1:] == ((op,),) and not isinstance(op, Slice) else (*view, step)
        elif rows := Rows.of(node, body.trips):
            accesses[node] = rows
        else:
            return None
        if not axes.keys().isdisjoint(others) or (isinstance(op, Concat) and not body.variables[index].grows):
            return None
        if node not in accesses or isinstance(op, Scatter | Concat):
            axes[node.output], views[node.output] = along, view
    leaving = [position for position, wire in enumerate(graph.outputs) if wire in axes]
    return (axes, accesses) if leaving == [index] and not views[graph.outputs[index]] else None


def _axis_after(node: Node[Any], axis: int) -> int | None:
    """Where an axis is in the result of a node that treats all its positions alike."""
    match node.op:
        case Transpose(order):
            return order.index(axis)
        case Reshape(shape):
            groups = reshape_groups(node.inputs[0].shape, shape)
            return next((new[0] for old, new in groups if old == [axis] and len(new) == 1), None)
        case Gather():
            return axis if node.inputs[1].shape[axis] == 1 else None
    return axis if isinstance(node.op, Slice) else None
