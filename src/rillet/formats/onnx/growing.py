"""The core `Loop` for a loop whose tensors change their sizes, or that carries lists."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rillet.formats.common.loops.induction import Irregular, Variable
from rillet.formats.onnx.lists import Packing, TryAgain
from rillet.formats.onnx.registry import Value
from rillet.graph import I64, Dim, Node, dims, scope
from rillet.ops import Loop, Measure, Wire, concatenate, constant, emit, emit_all, while_loop
from rillet.ops.bodies import joins_onto

_MISCOUNTED = "the bound in its condition changes from trip to trip. Give the loop a bound that stays the same"


@dataclass
class GrowingLoop:
    step: Callable[[Dim, Sequence[Value]], tuple[Wire, Sequence[Value]]]
    """From the trip's number and the values, whether to go on and the next values."""
    packing: Packing
    most: Dim | None
    """A limit on the trips, with which a body can prove that `x[t : t + 1]` is one row."""
    is_counted: bool
    """Whether the trips always go on to that limit."""
    counters: dict[int, Variable]
    """The values that seem to follow from the trip's number. The body gets that formula, while it proves true."""

    @property
    def _count(self) -> Dim | None:
        return self.most if self.is_counted else None

    @property
    def _may_assume_count(self) -> bool:
        return self._count is not None and scope.may_assume(self._count)

    def results(self, starts: Wire, initial: Sequence[Value]) -> list[Value]:
        """A first trip that stretches a size of 1 goes before the `Loop`, in which that size is a symbol."""
        node = self.packing.attempt(lambda: self._loop(0, starts, initial))
        if _suits_first_trip(node) or not (starts.value or self._may_assume_count):
            return self._last_values(0, node)
        if not starts.value and self._count is not None:
            scope.require(self._count, at_least=1, reason="the loop has too few trips")
        goes_on, following = self.step(0, initial)
        node = self.packing.attempt(lambda: self._loop(1, goes_on, following))
        if not _suits_first_trip(node) and self._may_assume_count:
            raise Irregular
        return self._last_values(1, node)

    def _loop(self, first: int, starts: Wire, initial: Sequence[Value]) -> Node[Any]:
        def advance(state: list[Wire]) -> list[Wire]:
            emit(Measure(name := scope.current_scope().fresh_name()), state[1])
            trip = dims.symbol(name) + first
            if self.most is not None:
                scope.require(self.most, at_least=trip + 1, reason=_MISCOUNTED)
            goes_on, following = self._trip(trip, self.packing.unpack(state[2:]))
            wires = [goes_on, state[1] + 1, *self.packing.pack(following)]
            if [(x.dtype, x.rank) for x in wires] != [(x.dtype, x.rank) for x in state]:
                raise Irregular
            return wires

        return while_loop(advance, [starts, constant(0, I64), *self.packing.pack(initial)])[0].producer

    def _trip(self, trip: Dim, values: list[Value]) -> tuple[Wire, Sequence[Value]]:
        for i, counter in self.counters.items():
            values[i] = counter.counted(trip) or values[i]
        goes_on, following = self.step(trip, values)
        for i, counter in self.counters.items():
            if _formula(following[i]) != _formula(counter.counted(trip + 1)):
                del self.counters[i]
                raise TryAgain
        return goes_on, following

    def _last_values(self, first: int, node: Node[Loop]) -> list[Value]:
        """A size to which each of a known number of trips adds the same is given as that formula."""
        wires, body = _from_empty(node) if scope.current_scope().depth else list(node.outputs), node.op.body
        for i, (initial, old, new) in enumerate(zip(node.inputs, body.inputs, body.outputs, strict=False)):
            for axis, (before, after) in enumerate(zip(old.shape, new.shape, strict=True)):
                is_steady = before != after and not self.packing.changes(after - before)
                if self._count is not None and is_steady:
                    size = initial.shape[axis] + (after - before) * (self._count - first)
                    scope.require_equal(
                        wires[i].shape[axis], size, "a size after the loop does not suit its number of trips"
                    )
                    wires[i] = wires[i].narrow(axis, 0, size)
        return self.packing.unpack(wires[2:])


def _formula(value: Value | None) -> object:
    return value.symbolic_value.tolist() if isinstance(value, Wire) and value.symbolic_value is not None else None


def _from_empty(node: Node[Loop]) -> list[Wire]:
    """The same results. What the loop only appends to starts empty, so that a loop around it can append in place."""
    body, inputs, axes = node.op.body, list(node.inputs), dict[int, int]()
    for i, old in enumerate(body.inputs[: len(node.outputs)]):
        if not (joins := joins_onto(body, i)):
            continue
        axis, made = joins[0].op.axis, {old, *(join.output for join in joins)}
        length, others = dims.symbols_of(old.shape[axis]), [x for x in body.nodes if made.isdisjoint(x.outputs)]
        read = [x for reader in others for x in reader.inputs] + [x for join in joins for x in join.inputs[1:]]
        is_read = not made.isdisjoint([*read, *body.outputs[:i], *body.outputs[i + 1 :]])
        is_measured = any(length & x.symbols for x in others) or any(length & x.symbols for x in body.guards)
        if length and length <= {*node.op.varying} and not is_read and not is_measured:
            inputs[i], axes[i] = inputs[i].narrow(axis, 0, 0), axis
    if not axes:
        return list(node.outputs)
    scope.current_scope().binders.remove(node)
    results = enumerate(emit_all(node.op, *inputs))
    return [concatenate([node.inputs[i], x], axes[i]) if i in axes else x for i, x in results]


def _suits_first_trip(node: Node[Loop]) -> bool:
    """False if the body takes two sizes for equal, of which one starts as a 1 that the file means to stretch."""
    shapes = (zip(old.shape, x.shape, strict=True) for x, old in zip(node.inputs, node.op.body.inputs, strict=True))
    sizes = {str(inner): size for pairs in shapes for inner, size in pairs if str(inner) in node.op.varying}
    guards = (guard for guard in node.op.body.guards if guard.exact and guard.symbols & sizes.keys())
    sides = ({dims.substitute(side, sizes) for side in (guard.left, guard.right)} for guard in guards)
    return not any(len(each) > 1 and 1 in each for each in sides)
