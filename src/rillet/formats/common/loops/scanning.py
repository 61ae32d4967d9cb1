"""Builds the `Scan` for a loop of a known number of trips."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rillet.formats.common.loops.growth import Appends
from rillet.formats.common.loops.induction import Body, Irregular, Step, trace_body
from rillet.formats.common.loops.rows import Log, Rows, span_of
from rillet.formats.common.loops.trips import least_sizes, settled
from rillet.graph import Dim, Fact, Guard, Input, Node, Validation, ancestry, dims, scope
from rillet.ops import Concat, Gather, If, Measure, Scan, Scatter, Slice, Wire, arange, concatenate, emit, emit_all, pad
from rillet.ops.bodies import closure

_MOST_PEELED = 4


def counted_loop(step: Step, initial: Sequence[Wire], count: Dim) -> tuple[list[Wire], list[Wire]]:
    """The last carried values and the stacked items. Raises `Irregular` if no one graph serves the trips.

    The first few trips may differ from the rest, and then go before the `Scan`.
    """
    carried = [settled(x, count) for x in initial]
    try:
        body = trace_body(step, carried, count)
        peeled = _odd_trips(body)
    except Irregular:
        body, peeled = None, 1
    may_peel = scope.may_assume(count) or scope.proves(count, at_least=peeled)
    if not (peeled and may_peel and dims.upper_bound(count) > peeled):
        if not body:
            raise Irregular
        return _Scanner(body).results()

    reason = "the loop has too few trips"
    for name, least in least_sizes(count - peeled + 1).items():
        scope.require(dims.symbol(name), at_least=least, reason=reason)
    scope.require(count, at_least=peeled, reason=reason)
    rows = []
    for trip in range(peeled):
        following, items = step(trip, carried)
        carried = list(following)
        rows.append([item[None] for item in items])
    body = trace_body(lambda trip, values: step(trip + peeled, values), carried, count - peeled)
    if any([x.shape[1:] for x in row] != [item.shape for item in body.items] for row in rows):
        raise Irregular
    last, stacks = _Scanner(body).results()
    return last, [concatenate(column, 0) for column in zip(*rows, stacks, strict=True)]


def _odd_trips(body: Body) -> int:
    """The trips at the start in which an index is clamped or negative, as `t - 1` is, or a branch goes another way."""
    trips = body.trips

    def is_steady(dim: Dim, since: int) -> bool:
        later = trips.at(dim, trips.number + since)
        return trips.stride(later) is not None and dims.upper_bound(trips.at(later, 0)) >= 0

    spans = (span_of(node) for node in body.graph.walk() if isinstance(node.op, Slice | Gather | Scatter))
    conditions = (node.inputs[0].symbolic_value for node in body.graph.nodes if isinstance(node.op, If))
    sizes = [dim for span in spans if span for dim in span] + [x.item() for x in conditions if x is not None]
    return max((next((n for n in range(_MOST_PEELED + 1) if is_steady(dim, n)), 0) for dim in sizes), default=0)


class _Scanner:
    """Rebuilds a body so that it takes the rows that it reads, and gives the rows that it writes.

    A counter is not carried, since it follows from the trip's number. A `Log` carries its latest rows. Any other
    tensor that grows is carried at its final size, and each trip takes the part that is in use.
    """

    def __init__(self, body: Body) -> None:
        self.body, self.trips, self.count = body, body.trips, body.trips.count
        self.varying = self.trips.own_symbols | body.graph.bound_symbols
        if any(self.varying & dims.symbols_of(*item.shape) for item in body.items):
            raise Irregular
        self.guards = tuple(
            g for g in body.graph.guards if g.symbols & body.graph.bound_symbols or not self.trips.require_in_each(g)
        )
        self.carried = [i for i, x in enumerate(body.variables) if x.start is None]
        self.logs = {i: log for i in self.carried if (log := self._log(i))}
        self.outside = dict(zip(body.graph.inputs[len(body.variables) :], body.captured, strict=True))
        self.reads = self._reads()

    def _log(self, index: int) -> Log | None:
        x = self.body.variables[index]
        logs = (Log.of(self.body, index, axis) for axis in ([x.axis] if x.grows else range(x.initial.rank)))
        log = next(filter(None, logs), None)
        if not log or self.varying & dims.symbols_of(log.first):
            return None
        length, start = x.initial.shape[log.axis], log.first + log.ahead
        if (x.grows and log.first != length) or (
            not scope.may_assume(length - start) and not scope.proves(length, at_least=start)
        ):
            return None
        scope.require(length, at_least=start, reason="the loop starts past the end of the tensor that it fills")
        for node, rows in log.accesses.items():
            self._require_in_range(node, rows)
        return log

    def _reads(self) -> dict[Node[Any], Rows]:
        """The nodes that take rows of a tensor which is the same in every trip."""
        invariant, reads = set(self.outside), {}
        for node in self.body.graph.nodes:
            op = node.op
            if isinstance(op, Slice | Gather) and node.inputs[0] in invariant:
                rows = Rows.of(node, self.trips)
                if rows and (rows.stride > 0 or rows.count == 1) and not self.varying & dims.symbols_of(rows.first):
                    self._require_in_range(node, rows)
                    reads[node] = rows
            is_fixed = not (isinstance(op, Input) or op.binds or op.validation is Validation.RANDOM)
            may_fail = op.nested_graphs or isinstance(op, Gather | Scatter) or not scope.may_assume(self.count)
            may_move = is_fixed and (not may_fail or scope.proves(self.count, at_least=1))
            if may_move and invariant.issuperset(node.inputs) and not self.varying & node.symbols:
                invariant.update(node.outputs)
        return reads

    def _require_in_range(self, node: Node[Any], rows: Rows) -> None:
        """Indices were checked as they were used. The rows that replace them are checked beforehand."""
        if isinstance(node.op, Slice | Concat):
            return
        trips, length = self.trips, node.inputs[0].shape[rows.axis]
        end = rows.first + rows.stride * trips.number + rows.count
        with trips:
            if scope.proves(length, at_least=end):
                return
        guard = Guard(length, end, False, node.origin, "an index of the loop is out of range")
        if not trips.require_in_each(guard):
            raise Irregular

    def _before_loop(self, wire: Wire) -> Wire:
        outside = self.outside
        for node in ancestry([wire], lambda node: node.outputs[0] not in outside):
            outside.update(zip(node.outputs, node.rebuilt([outside[x] for x in node.inputs]).outputs, strict=True))
        return outside[wire]

    def _sequences(self) -> dict[object, Wire]:
        """What the `Scan` runs along: by symbol, by reading node, and by the index of a log that has rows already."""
        trips, variables = self.trips, self.body.variables
        found: dict[object, Wire] = {trips.name: arange(self.count)}
        found |= {name: trips.overshoot_of_each(excess) for excess, name in trips.overshoots.items()}
        for node, rows in self.reads.items():
            with scope.origin(node.origin):
                found[node] = rows.of_all_trips(self._before_loop(node.inputs[0]), self.count)
        for i, log in self.logs.items():
            if not variables[i].grows:
                x, start = variables[i].initial, log.first + log.ahead
                if log.stride > 1:
                    x = pad(x, log.axis, 0, scope.larger(start + log.stride * self.count - x.shape[log.axis], 0))
                found[i] = Rows(log.axis, start, log.stride, log.stride, log.stride).of_all_trips(x, self.count)
        return found

    def _at_capacity(self, index: int, x: Wire) -> Wire:
        variable = self.body.variables[index]
        if not variable.grows:
            return x
        capacity = variable.fact(self.count).shape[variable.axis]
        return pad(x, variable.axis, 0, capacity - x.shape[variable.axis])

    def _first_state(self, index: int) -> Wire:
        x, log = self.body.variables[index].initial, self.logs.get(index)
        return x.narrow(log.axis, log.first - log.depth, log.depth + log.ahead) if log else self._at_capacity(index, x)

    def _trip(self, states: dict[int, Wire], items: dict[object, Wire]) -> list[Wire]:
        """The next states, then the rows of each log, then the body's own items."""
        body, logs = self.body, self.logs
        for name in (self.trips.name, *self.trips.overshoots.values()):
            emit(Measure(name), items[name])

        appends = Appends(body.graph, self.trips.number, items[self.trips.name])
        for i, x in enumerate(body.variables):
            if x.grows and i not in logs:
                appends.follow(i, states[i], x.rate)

        def entering(index: int) -> Wire:
            x = body.variables[index]
            if index in logs:
                parts = [part for part in (states.get(index), items.get(index)) if part]
                return concatenate(parts or [self._first_state(index)], logs[index].axis)
            if x.grows:
                return states[index].narrow(x.axis, 0, x.fact(self.trips.number).shape[x.axis])
            return states.get(index, x.initial)

        def build(node: Node[Any], inputs: list[Wire]) -> Sequence[Wire]:
            with scope.origin(node.origin):
                if joined := appends.rebuilt(node, inputs):
                    return [joined]
                if rows := self.reads.get(node):
                    return [items[node].narrow(rows.axis, 0, rows.count).broadcast_to(node.output.shape)]
                log = next((log for log in logs.values() if node.inputs and node.inputs[0] in log.axes), None)
                # Always a new node: one that depends only on the trip's number would else count as an outer wire.
                return [log.on_window(node, inputs)] if log else node.rebuilt(inputs, node.op).outputs

        inputs = [*map(entering, range(len(body.variables))), *body.captured]
        outputs = replace(body.graph, guards=self.guards).replay(inputs, build)
        following = {i: appends.buffers.get(i) or self._at_capacity(i, outputs[i]) for i in states if i not in logs}
        written = []
        for i, log in logs.items():
            window = pad(outputs[i], log.axis, 0, log.depth + log.stride + log.ahead - outputs[i].shape[log.axis])
            following[i] = window.narrow(log.axis, log.stride, log.depth + log.ahead)
            written.append(window.narrow(log.axis, log.depth, log.stride + log.ahead))
        return [*(following[i] for i in states), *written, *outputs[len(body.variables) :]]

    def results(self) -> tuple[list[Wire], list[Wire]]:
        states = {
            i: self._first_state(i) for i in self.carried if not (log := self.logs.get(i)) or log.depth + log.ahead
        }
        sequences, carried = self._sequences(), len(states)

        def trip(wires: list[Wire]) -> list[Wire]:
            return self._trip(
                dict(zip(states, wires, strict=False)), dict(zip(sequences, wires[carried:], strict=True))
            )

        facts = [x.fact for x in states.values()] + [Fact(x.dtype, x.shape[1:]) for x in sequences.values()]
        with self.trips:
            graph, captured = closure(trip, facts)
        # These always hold. They tell exported code how much memory to set aside.
        reason = "a chunk is shorter than the last can be"
        limits = [(name, most) for name, most in self.trips.limits.items() if name in graph.bound_symbols]
        guards = (Guard(most, dims.symbol(name), False, scope.current_origin(), reason) for name, most in limits)
        op = Scan(replace(graph, guards=(*graph.guards, *guards)), self.count, carried, len(sequences))
        outputs = emit_all(op, *states.values(), *sequences.values(), *captured)
        last = dict(zip(states, outputs, strict=False)) | dict(zip(self.logs, outputs[carried:], strict=False))
        finals = [x.counted(self.count) or self._final(i, last[i]) for i, x in enumerate(self.body.variables)]
        return finals, list(outputs[carried + len(self.logs) :])

    def _final(self, index: int, x: Wire) -> Wire:
        """A variable after the loop, from its last state or from the stacked rows of its log."""
        variable, log = self.body.variables[index], self.logs.get(index)
        if not variable.grows:
            return log.written_into(variable.initial, log.joined(x)) if log else x
        axis, start = variable.axis, variable.initial.shape[variable.axis]
        added = scope.larger(self.trips.in_last_trip(self.body.graph.outputs[index].shape[axis]) - start, 0)
        if not log:
            return x.narrow(axis, 0, start + added)
        rows = log.joined(x).narrow(axis, 0, added)
        return rows if start == 0 else concatenate([variable.initial, rows], axis)
