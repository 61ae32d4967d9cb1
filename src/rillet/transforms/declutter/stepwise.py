"""What a scan computes from its sequences alone is better done for all steps at once, before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from rillet.graph import Dim, Graph, Node, dims, scope
from rillet.graph.graph import ancestry
from rillet.ops import Concat, Constant, Einsum, Elementwise, Gather, Iota, Reshape, Scan, Sizes, Transpose, Wire
from rillet.ops.functions import contract
from rillet.ops.wire import emit, emit_all, placeholder
from rillet.transforms.declutter.patterns import made_by
from rillet.transforms.declutter.table import rewrite

_STEP = "step"


class _Body:
    """Sorts a body's wires into those that never change, and those that follow from this step's items."""

    def __init__(self, node: Node[Scan]) -> None:
        op = node.op
        pairs = list(zip(op.body.inputs, node.inputs, strict=True))
        self.length, self.graph = op.length, op.body
        self.fixed = dict(pairs[op.carried + op.scanned :])
        self.sequences = dict(pairs[op.carried : op.carried + op.scanned])
        self.invariant, self.stepwise = set(self.fixed), set(self.sequences)
        for step in op.body.nodes:
            if not op.body.bound_symbols.isdisjoint(step.symbols):
                continue
            if isinstance(step.op, Constant | Sizes | Reshape | Transpose) and self.invariant.issuperset(step.inputs):
                self.invariant.add(step.output)
            elif _can_batch(step, self.invariant) and all(map(self.is_foreseen, step.inputs)):
                self.stepwise.add(step.output)

    def is_foreseen(self, wire: Wire) -> bool:
        return wire in self.stepwise or wire in self.invariant

    def all_steps(self, wanted: Sequence[Wire]) -> list[Wire]:
        """Outside the scan, with the steps along a new first axis."""
        outside = self.fixed | self.sequences
        for step in ancestry(wanted, lambda step: step.outputs[0] not in outside):
            operands = [outside[wire] for wire in step.inputs]
            if step.output in self.invariant:
                outside[step.output] = step.rebuilt(operands).output
                continue
            with scope.origin(step.origin):
                outside[step.output] = self._batched(step, operands)
        return [outside[wire] for wire in wanted]

    def _batched(self, step: Node[Any], operands: Sequence[Wire]) -> Wire:
        moves, shape = [wire in self.stepwise for wire in step.inputs], (self.length, *step.output.shape)
        match step.op:
            case Einsum(left, right, result):
                a, b = ([_STEP] * moved + list(labels) for moved, labels in zip(moves, (left, right), strict=True))
                return contract(operands[0], a, operands[1], b, [_STEP, *result])
            case Reshape():
                return operands[0].reshape(shape)
            case Transpose(order):
                return operands[0].transpose([0, *(axis + 1 for axis in order)])
            case Gather(axis):
                return _rows(operands[0], operands[1].reshape([self.length]), axis).reshape(shape)
        return emit(step.op, *(x if moved else x[None] for x, moved in zip(operands, moves, strict=True)))


def _can_batch(step: Node[Any], invariant: set[Wire]) -> bool:
    if invariant.issuperset(step.inputs):
        return False
    if isinstance(step.op, Gather):
        return step.inputs[0] in invariant and step.inputs[1].size == 1
    if isinstance(step.op, Einsum):  # reading the weights once must save more than keeping the results costs
        return any(x in invariant and _roughly(x.size) > _roughly(step.output.size) for x in step.inputs)
    return isinstance(step.op, Elementwise | Reshape | Transpose)


def _roughly(size: Dim) -> int:
    return dims.value_of(size, dict.fromkeys(dims.symbols_of(size), 1))


def _rows(table: Wire, indices: Wire, axis: int) -> Wire:
    source = indices
    while reshape := made_by(source, Reshape):
        (source,) = reshape.inputs
    if not made_by(source, Iota):
        return table.take(indices, axis).moveaxis(axis, 0)
    scope.require(table.shape[axis], at_least=indices.size, reason="the loop runs past the end of its sequence")
    return table.narrow(axis, 0, indices.size).moveaxis(axis, 0)


@rewrite(Scan)
def scan_what_can_be_foreseen(node: Node[Scan]) -> Sequence[Wire] | None:
    """A row chosen by the step's number becomes a scanned input, and so does a product of such with weights."""
    op, body = node.op, _Body(node)
    work = [n.output for n in op.body.nodes if isinstance(n.op, Gather | Einsum) and n.output in body.stepwise]
    if not work:
        return None
    entries = {wire: placeholder(wire.producer.origin, wire.fact) for wire in work}

    def build(step: Node[Any], inputs: list[Wire]) -> Sequence[Wire]:
        return [entries[step.output]] if step.outputs[0] in entries else step.rebuilt(inputs).outputs

    end, sequences = op.carried + op.scanned, body.all_steps(work)
    with op.body.scope(nested=True):
        inputs = [*op.body.inputs[:end], *entries.values(), *op.body.inputs[end:]]
        lighter = Graph.close(inputs, op.body.replay(op.body.inputs, build))
    scan = replace(op, body=lighter, scanned=op.scanned + len(work))
    return emit_all(scan, *node.inputs[:end], *sequences, *node.inputs[end:])


@rewrite(Scan)
def split_joined_products(node: Node[Scan]) -> Sequence[Wire] | None:
    """A cell that multiplies its input and its state, side by side, by one matrix needs only a part of it."""
    op, body = node.op, _Body(node)
    splits = {n for n in op.body.nodes if isinstance(n.op, Einsum) and _joins_item_and_state(n, body)}
    if not splits:
        return None

    def build(step: Node[Any], inputs: list[Wire]) -> Sequence[Wire]:
        if step not in splits:
            return step.rebuilt(inputs).outputs
        joined, weights = inputs[0].producer, inputs[1]
        assert isinstance(joined.op, Concat)
        along, starts = joined.op.axis, joined.op.starts(joined.input_facts)
        axis = step.op.right.index(step.op.left[along])
        with scope.origin(step.origin):
            parts = zip(joined.inputs, starts, strict=True)
            return [
                reduce(Wire.__add__, (emit(step.op, x, weights.narrow(axis, at, x.shape[along])) for x, at in parts))
            ]

    with op.body.scope(nested=True):
        split = Graph.close(op.body.inputs, op.body.replay(op.body.inputs, build))
    return emit_all(replace(op, body=split), *node.inputs)


def _joins_item_and_state(product: Node[Einsum], body: _Body) -> bool:
    joined = made_by(product.inputs[0], Concat)
    if not joined or product.inputs[1].value is None or product.op.left[joined.op.axis] not in product.op.summed:
        return False
    return len(joined.inputs) <= 3 and {wire in body.stepwise for wire in joined.inputs} == {True, False}
