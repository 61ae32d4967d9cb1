"""A branch on sizes that only pads or crops, as `if T % 4: x = pad(x, 4 - T % 4)` does, needs no branch.

Both arms run, one after the other, each by amounts that are 0 unless it is taken. The sizes of the results then stay
formulas, where those of an `If` are known only while running.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rillet.graph import Dim, Graph, Guard, Node, dims, periodic, scope
from rillet.graph.graph import ancestry
from rillet.ops import Concat, If, Pad, Slice, Transpose, ViewOp, Wire, emit, from_sizes
from rillet.ops.functions import concatenate, where


def without_branch(results: Sequence[Wire]) -> Sequence[Wire]:
    """The same values as these outputs of an `If`, with no `If` where that can be."""
    node = results[0].producer if results else None
    if node is None or not isinstance(node.op, If) or (flag := node.inputs[0].symbolic_value) is None:
        return results
    taken: Dim = flag.item()
    arms = [_Arm(node.op.then, node.inputs[1:], taken), _Arm(node.op.otherwise, node.inputs[1:], 1 - taken)]
    if not scope.simplifies() or not all(arm.can_always_run for arm in arms):
        return results
    pairs = list(zip(node.op.then.outputs, node.op.otherwise.outputs, strict=True))
    for a, b in pairs:
        if not _are_sizes(a, b) and (arms[0].source(a) is None or arms[0].source(a) != arms[1].source(b)):
            return results
    for arm in arms:
        arm.add_guards()

    def merged(a: Wire, b: Wire) -> Wire:
        if _are_sizes(a, b):
            return where(from_sizes(taken) > 0, a, b)
        source = arms[0].source(a)
        assert source
        return arms[1].applied(b, arms[0].applied(a, source[0].transpose(source[1])))

    return [merged(a, b) for a, b in pairs]


def _are_sizes(a: Wire, b: Wire) -> bool:
    return a.symbolic_value is not None and b.symbolic_value is not None and a.fact == b.fact


class _Arm:
    """`taken` is 1 where this body runs, and 0 elsewhere."""

    def __init__(self, body: Graph, inputs: Sequence[Wire], taken: Dim) -> None:
        self._body, self._taken = body, taken
        self._outside = dict(zip(body.inputs, inputs, strict=True))

    @property
    def can_always_run(self) -> bool:
        """What a Concat joins on is computed even if none of it is wanted, so it must be free, and be in range.

        A Pad that copies frames needs one even to copy none, which the branch does not.
        """
        ops = [node.op for node in self._body.nodes if node.inputs]
        if self._body.binders or not all(isinstance(op, ViewOp | Pad | Concat) for op in ops):
            return False
        if any(isinstance(op, Pad) and op.mode != "constant" for op in ops) and not scope.may_assume(self._taken):
            return False
        return not any(isinstance(op, Concat) for op in ops) or all(map(_holds_unless_empty, self._body.guards))

    def add_guards(self) -> None:
        for guard in self._body.guards:
            slack = scope.plain((guard.left - guard.right) * self._taken)
            scope.current_scope().add_guard(
                guard if _holds_unless_empty(guard) else replace(guard, left=slack, right=0)
            )

    def _steps(self, result: Wire) -> list[Node[Any]]:
        """The nodes that pad, crop or transpose on the way to `result`, first to last."""
        steps: list[Node[Any]] = []
        while isinstance(op := result.producer.op, Pad | Concat | Transpose) or (
            isinstance(op, Slice) and op.step == 1
        ):
            steps.insert(0, result.producer)
            result = result.producer.inputs[0]
        return steps

    def source(self, result: Wire) -> tuple[Wire, list[int]] | None:
        """The tensor outside the body, and the order of its axes, of which `result` is a longer or shorter version."""
        steps = self._steps(result)
        resizing = [step.op for step in steps if not isinstance(step.op, Transpose)]
        x = self._outside.get(steps[0].inputs[0] if steps else result)
        if x is None or any(isinstance(op, Concat) for op in resizing[1:]):
            return None
        while isinstance(x.producer.op, Transpose):  # exporters move these out of one arm
            steps.insert(0, x.producer)
            (x,) = x.producer.inputs
        return x, _order(steps, x.rank)

    def applied(self, result: Wire, x: Wire) -> Wire:
        """`x` has its axes in the order of `result`'s."""
        steps = self._steps(result)
        x = x.transpose(Transpose(tuple(_order(steps, x.rank))).inverse)
        for step in steps:
            match step.op:
                case Pad(_, before, after) as op:
                    x = emit(replace(op, before=self._if_taken(before), after=self._if_taken(after)), x)
                case Slice(axis, start, count):
                    x = x.narrow(axis, self._if_taken(start), self._if_taken(count, x.shape[axis]))
                case Transpose(order):
                    x = x.transpose(order)
                case Concat(axis):
                    ends = map(self._hoisted, step.inputs[1:])
                    x = concatenate([x, *(end.narrow(axis, 0, self._if_taken(end.shape[axis])) for end in ends)], axis)
        return x

    def _if_taken(self, dim: Dim, otherwise: Dim = 0) -> Dim:
        """A bounded difference is clamped rather than multiplied, which keeps later formulas linear."""
        change = dim - otherwise
        low, high = periodic.extent(change)
        if isinstance(low, int) and isinstance(high, int):
            return scope.plain(otherwise + scope.smaller(scope.larger(change, low * self._taken), high * self._taken))
        return scope.plain(otherwise + change * self._taken)

    def _hoisted(self, wire: Wire) -> Wire:
        wires = dict(self._outside)
        for node in ancestry([wire], lambda node: node.output not in self._outside):
            wires[node.output] = node.rebuilt([wires[x] for x in node.inputs]).output
        return wires[wire]


def _order(steps: Sequence[Node[Any]], rank: int) -> list[int]:
    """The one transposition that these nodes amount to."""
    axes = list(range(rank))
    for step in steps:
        axes = [axes[i] for i in step.op.order] if isinstance(step.op, Transpose) else axes
    return axes


def _holds_unless_empty(guard: Guard) -> bool:
    if len(guard.symbols) != 1 or not scope.may_assume(slack := guard.left - guard.right):
        return False
    (name,) = guard.symbols
    low, high = periodic.extent(slack, scope.current_scope().conditions_on(name) | {dims.symbol(name) - 1})
    return low == high == 0 if guard.exact else low >= 0
