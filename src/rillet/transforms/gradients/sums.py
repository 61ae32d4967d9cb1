"""Adding up the gradients that reach one wire, and those of a scan's steps, which are best summed outside the loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

from rillet.graph import Graph, Node, ancestry, dims, scope
from rillet.ops import Concat, Einsum, Elementwise, Pad, ViewOp, Window, Wire, concatenate, contract, pad, working_dtype
from rillet.ops import elementwise as mini


def fitted(grad: Wire, wire: Wire) -> Wire:
    """With the dtype and shape of `wire`: summed over the axes that `wire` was broadcast along."""
    if grad.rank > wire.rank:
        grad = grad.sum(range(grad.rank - wire.rank))
    grad = grad.with_rank(wire.rank)
    stretched = [axis for axis, dim in enumerate(wire.shape) if dim == 1]
    return grad.sum(stretched, keepdims=True).astype(wire.dtype).broadcast_to(wire.shape)


def total(parts: Sequence[Wire]) -> Wire:
    """The gradients of slices that do not overlap are joined, which spares adding their zeros."""
    if len(parts) == 1:
        return parts[0]
    terms = [part for part in parts if _padding(part) is None]
    runs: list[list[tuple[Pad, Wire]]] = []
    padded = [(op, part.producer.inputs[0]) for part in parts if (op := _padding(part))]
    for op, piece in sorted(padded, key=lambda entry: dims.lower_bound(entry[0].before)):
        run = next((run for run in runs if _follows(op, *run[-1])), None)
        if run is None:
            runs.append(run := [])
        run.append((op, piece))
    terms += [_joined(run).broadcast_to(parts[0].shape) for run in runs]
    dtype = parts[0].dtype
    return reduce(Wire.__add__, (term.astype(working_dtype(dtype)) for term in terms)).astype(dtype)


def is_zero_padding(op: object) -> bool:
    return isinstance(op, Pad) and (op.mode, op.value) == ("constant", 0)


def _padding(wire: Wire) -> Pad | None:
    op = wire.producer.op
    return op if isinstance(op, Pad) and is_zero_padding(op) and isinstance(op.before, int) else None


def _follows(op: Pad, earlier: Pad, piece: Wire) -> bool:
    return op.axis == earlier.axis and scope.proves(op.before, at_least=earlier.before + piece.shape[op.axis])


def _joined(run: Sequence[tuple[Pad, Wire]]) -> Wire:
    axis, pieces = run[0][0].axis, []
    end = run[0][0].before
    for op, piece in run:
        pieces.append(pad(piece, axis, op.before - end, 0))
        end = op.before + piece.shape[axis]
    return pad(concatenate(pieces, axis), axis, run[0][0].before, run[-1][0].after)


@dataclass
class SumsOverSteps:
    """Plans how to sum wires of a body over all steps. A contraction is done once, after the loop, on stacks."""

    body: Graph
    history: Mapping[Wire, Wire]
    """The stacks that the loop reads."""
    changing: Set[Wire]
    accumulated: list[Wire] = field(default_factory=list)
    stacked: list[Wire] = field(default_factory=list)
    totals: dict[Wire, Wire] = field(default_factory=dict)
    stacks: dict[Wire, Wire] = field(default_factory=dict)

    def plan(self, wire: Wire) -> Callable[[], Wire]:
        """What gives the sum, once `totals` and `stacks` hold the loop's results."""
        node = wire.producer
        if self._keeps_its_shapes(node) and _is_linear(node):
            parts = [self.plan(operand) for operand in node.inputs]
            return lambda: node.rebuilt([part() for part in parts]).output
        if self._keeps_its_shapes(node) and isinstance(node.op, Einsum) and all(map(self._stacks_well, node.inputs)):
            self.stacked += [x for x in dict.fromkeys(node.inputs) if x not in self.history and x not in self.stacked]
            return partial(self._contracted, node)
        if wire not in self.accumulated:
            self.accumulated.append(wire)
        return lambda: self.totals[wire]

    def _keeps_its_shapes(self, node: Node[Any]) -> bool:
        mentioned = node.symbols | dims.symbols_of(*(dim for wire in node.inputs for dim in wire.shape))
        return all(mentioned.isdisjoint(binder.op.binds) for binder in self.body.binders)

    def _stacks_well(self, wire: Wire) -> bool:
        """A stack of one tensor, or of overlapping windows, would be mostly copies."""
        views = ancestry([wire], lambda node: isinstance(node.op, ViewOp))
        return wire in self.changing and not any(isinstance(node.op, Window) for node in views)

    def _contracted(self, node: Node[Any]) -> Wire:
        a, b = (self.history.get(wire) or self.stacks[wire] for wire in node.inputs)
        return contract(a, ["step", *node.op.left], b, ["step", *node.op.right], node.op.result)


def _is_linear(node: Node[Any]) -> bool:
    op = node.op
    is_sum = isinstance(op, Elementwise) and op.function is mini.ADD
    return is_sum or isinstance(op, ViewOp | Concat) or is_zero_padding(op)
