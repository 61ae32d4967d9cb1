"""Loops and branches, written as Python functions on wires. A body may use outer wires freely."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rillet.graph import Dim, Fact, Graph, Guard, Input, Node, Scope, ShapeError, Validation, dims, scope
from rillet.graph.graph import ancestry, next_serial
from rillet.ops.assembly import Concat
from rillet.ops.control import If, Loop, Scan
from rillet.ops.functions import concatenate, full
from rillet.ops.views import with_dim
from rillet.ops.wire import Wire, emit_all, placeholder


class BranchesDiffer(ShapeError):
    """The branches of a condition give different ranks or dtypes, so the condition must be known first."""


@dataclass
class _Body:
    """A traced function that still reads wires of the enclosing graph. `closed` turns those into inputs."""

    inputs: list[Wire]
    outputs: list[Wire]
    scope: Scope
    first_serial: int

    @classmethod
    def trace(cls, function: Callable[[list[Wire]], Sequence[Wire]], facts: Sequence[Fact]) -> _Body:
        first_serial = next_serial()
        with Scope(nested=True) as inner:
            inputs = [placeholder(f"body input {i}", fact) for i, fact in enumerate(facts)]
            return cls(inputs, list(function(inputs)), inner, first_serial)

    def owns(self, node: Node[Any]) -> bool:
        is_plain_source = not (node.inputs or isinstance(node.op, Input) or node.op.validation is Validation.RANDOM)
        return node.serial > self.first_serial or is_plain_source

    def pieces_of(self, wire: Wire, axis: int) -> list[Wire]:
        """What the body joins along `axis` to make `wire`. The first piece is no such join itself."""
        pieces = [wire]
        while pieces[0].producer.op == Concat(axis) and self.owns(pieces[0].producer):
            pieces[:1] = pieces[0].producer.inputs
        return pieces

    def _roots(self) -> list[Wire]:
        return self.outputs + [node.outputs[0] for node in self.scope.binders]

    def captured(self) -> list[Wire]:
        read = [wire for node in ancestry(self._roots(), self.owns) for wire in node.inputs] + self.outputs
        return [wire for wire in dict.fromkeys(read) if not self.owns(wire.producer)]

    def closed(self, captured: Sequence[Wire]) -> Graph:
        with Scope(self.scope.guards.values(), nested=True) as inner:
            wires = {wire: placeholder(wire.producer.origin, wire.fact) for wire in captured}
            inputs = self.inputs + list(wires.values())
            for node in ancestry(self._roots(), self.owns):
                rebuilt = node.rebuilt([wires[wire] for wire in node.inputs])
                wires.update(zip(node.outputs, rebuilt.outputs, strict=True))
                if node.op.binds:
                    inner.binders.append(rebuilt)
            return Graph.close(inputs, [wires[wire] for wire in self.outputs])

    @property
    def own_symbols(self) -> set[str]:
        return {name for node in self.scope.binders for name in node.op.binds}


def closure(function: Callable[[list[Wire]], Sequence[Wire]], facts: Sequence[Fact]) -> tuple[Graph, list[Wire]]:
    """The function as a graph, and the outer wires that it reads, which are that graph's last inputs."""
    body = _Body.trace(function, facts)
    captured = body.captured()
    return body.closed(captured), captured


def scan(
    step: Callable[[list[Wire], list[Wire]], tuple[Sequence[Wire], Sequence[Wire]]],
    initial: Sequence[Wire],
    sequences: Sequence[Wire],
    *,
    length: Dim | None = None,
    reverse: bool = False,
) -> tuple[list[Wire], list[Wire]]:
    """Run `step(carried, items) -> (carried, results)` along axis 0. Gives the last carried and stacked results."""
    count = len(initial)
    facts = [wire.fact for wire in initial] + [Fact(wire.dtype, wire.shape[1:]) for wire in sequences]
    body = _Body.trace(lambda wires: [w for part in step(wires[:count], wires[count:]) for w in part], facts)
    if any(body.own_symbols & dims.symbols_of(*wire.shape) for wire in body.outputs):
        raise scope.refuse("the shape of a loop's output depends on the data of each step")
    captured = body.captured()
    op = Scan(
        body.closed(captured), sequences[0].shape[0] if length is None else length, count, len(sequences), reverse
    )
    outputs = list(emit_all(op, *initial, *sequences, *captured))
    return outputs[:count], outputs[count:]


def running(x: Wire, combine: Callable[[Wire, Wire], Wire], start: float, axis: int, reverse: bool = False) -> Wire:
    """Each position combined with all before it."""

    def step(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        total = combine(carried[0], items[0])
        return [total], [total]

    steps = x.moveaxis(axis, 0)
    return scan(step, [full(steps.shape[1:], start, x.dtype)], [steps], reverse=reverse)[1][0].moveaxis(0, axis)


def cumulative_sum(x: Wire, axis: int, *, reverse: bool = False) -> Wire:
    return running(x, Wire.__add__, 0, axis, reverse)


def while_loop(step: Callable[[list[Wire]], Sequence[Wire]], initial: Sequence[Wire]) -> list[Wire]:
    """Repeat `carried = step(carried)` while `carried[0]`. Sizes may change from step to step, ranks may not."""
    facts = [wire.fact for wire in initial]
    varying: dict[tuple[int, int], str] = {}
    filled: set[tuple[int, int]] = set()  # those of them that no step empties, so that `x[-1:]` is one row

    def traced(wires: list[Wire]) -> Sequence[Wire]:
        for i, axis in sorted(filled):
            scope.current_scope().note_non_negative(wires[i].shape[axis] - 1)
        return step(wires)

    while True:
        body = _Body.trace(traced, facts)
        changed = [
            (i, axis)
            for i, (fact, wire) in enumerate(zip(facts, body.outputs, strict=True))
            for axis, (before, after) in enumerate(zip(fact.shape, wire.shape, strict=False))
            if before != after and (i, axis) not in varying
        ]
        with body.scope:
            sizes = {(i, axis): size for i, wire in enumerate(body.outputs) for axis, size in enumerate(wire.shape)}
            emptied = {key for key in filled if not scope.proves(sizes.get(key, 0), at_least=1)}
        if not changed and not emptied:
            captured = body.captured()
            return list(emit_all(Loop(body.closed(captured), tuple(varying.values())), *initial, *captured))
        filled -= emptied
        for i, axis in changed:
            varying[i, axis] = name = scope.current_scope().fresh_name()
            facts[i] = Fact(facts[i].dtype, with_dim(facts[i].shape, axis, dims.symbol(name)))
            if scope.simplifies() and scope.proves(initial[i].shape[axis], at_least=1):
                filled.add((i, axis))


def joins_onto(body: Graph, position: int) -> list[Node[Concat]]:
    """The nodes by which a loop's body appends to a carried value, in order. Empty if it changes in another way."""
    joins, wire = list[Node[Any]](), body.outputs[position]
    while isinstance(wire.producer.op, Concat) and wire.producer.op == body.outputs[position].producer.op:
        joins.insert(0, wire.producer)
        wire = wire.producer.inputs[0]
    return joins if wire is body.inputs[position] else []


def branch(condition: Wire, then: Callable[[], Sequence[Wire]], otherwise: Callable[[], Sequence[Wire]]) -> list[Wire]:
    """A constant condition builds one branch only. A branch that cannot be typed fails only if it is taken."""
    condition = condition.reshape(())
    if condition.value is not None:
        return list((then if condition.value else otherwise)())
    first, second = _try_branch(then), _try_branch(otherwise)
    if isinstance(first, ShapeError):
        if isinstance(second, ShapeError):
            raise first
        first = _failing_branch(first, second)
    elif isinstance(second, ShapeError):
        second = _failing_branch(second, first)
    bases = _split_off_bases(first, second) if scope.simplifies() and _is_on_data_in_a_body(condition) else {}

    results, varying = [], dict[object, str]()
    for a, b in zip(first.outputs, second.outputs, strict=True):
        if (a.dtype, a.rank) != (b.dtype, b.rank):
            raise BranchesDiffer(*scope.refuse(f"one branch gives [{a.fact}] and the other [{b.fact}]").args)
        shape = list(a.shape)
        for axis in range(a.rank):
            if a.shape[axis] != b.shape[axis]:
                key = (a.shape[axis], b.shape[axis]) if scope.simplifies() else len(varying)
                if key not in varying:
                    varying[key] = scope.current_scope().fresh_name()
                shape[axis] = dims.symbol(varying[key])
        results.append(dataclasses.replace(a.fact, shape=tuple(shape)))
    captured = list(dict.fromkeys(first.captured() + second.captured()))
    op = If(first.closed(captured), second.closed(captured), tuple(results), tuple(varying.values()))
    outputs = emit_all(op, condition, *captured)
    return [concatenate([bases[i][0], x], bases[i][1]) if i in bases else x for i, x in enumerate(outputs)]


def _is_on_data_in_a_body(condition: Wire) -> bool:
    return scope.current_scope().depth > 0 and condition.symbolic_value is None


def _split_off_bases(first: _Body, second: _Body) -> dict[int, tuple[Wire, int]]:
    """Where the arms at most append to one outer tensor, they come to give only what they add to it.

    A loop can then append in place. This gives that tensor and the axis, for each such output.
    """
    bases = {}
    for i, outputs in enumerate(zip(first.outputs, second.outputs, strict=True)):
        made = (x.producer.op for arm, x in zip((first, second), outputs, strict=True) if arm.owns(x.producer))
        if (axis := next((op.axis for op in made if isinstance(op, Concat)), None)) is None:
            continue
        (base, *added), (other, *others) = first.pieces_of(outputs[0], axis), second.pieces_of(outputs[1], axis)
        if base is other and not first.owns(base.producer):
            bases[i] = base, axis
            for arm, pieces in (first, added), (second, others):
                with arm.scope:
                    arm.outputs[i] = concatenate(pieces or [full(with_dim(base.shape, axis, 0), 0, base.dtype)], axis)
    return bases


def _try_branch(build: Callable[[], Sequence[Wire]]) -> _Body | ShapeError:
    try:
        return _Body.trace(lambda _: build(), [])
    except BranchesDiffer:
        raise
    except ShapeError as error:
        return error


def _failing_branch(error: ShapeError, other: _Body) -> _Body:
    def fail(_: list[Wire]) -> list[Wire]:
        reason = f"the branch taken does not suit these shapes: {str(error).rstrip('.')}"
        scope.current_scope().add_guard(Guard(0, 1, True, scope.current_origin(), reason))
        unknown = dict.fromkeys(other.own_symbols, 0)
        return [full((dims.substitute(dim, unknown) for dim in w.shape), 0, w.dtype) for w in other.outputs]

    return _Body.trace(fail, [])
