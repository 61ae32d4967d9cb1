"""Scans and branches are batched inside, if all rows take the same way through them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from rillet.graph import Fact, Graph, Node, Scope
from rillet.ops import If, Scan, Wire, branch, placeholder, scan
from rillet.transforms.batching.batcher import Batcher, Unbatchable, batches, has_rows, with_rows


@batches(If)
def same_branch(batcher: Batcher, node: Node[If], operands: list[Wire]) -> Sequence[Wire] | None:
    condition, *inputs = operands

    def arm(body: Graph) -> list[Wire]:
        outputs = map(with_rows, batcher.run_body(body, inputs), body.outputs)
        return [y.reshape((y.shape[0], *result.shape)) for y, result in zip(outputs, node.outputs, strict=True)]

    if not has_rows(condition, node.inputs[0]):
        with suppress(Unbatchable):
            return branch(condition, partial(arm, node.op.then), partial(arm, node.op.otherwise))
    return None


@batches(Scan)
def same_steps(batcher: Batcher, node: Node[Scan], operands: list[Wire]) -> Sequence[Wire] | None:
    op, count = node.op, node.op.carried
    if batcher.differs(op.length):
        return None
    given = zip(operands, node.inputs, strict=True)
    inputs = [x.moveaxis(0, 1) if op.is_scanned(i) and has_rows(x, old) else x for i, (x, old) in enumerate(given)]
    try:
        initial = _settled(batcher, op, inputs)
    except Unbatchable:
        return None
    sequences, shared = inputs[count : count + op.scanned], inputs[count + op.scanned :]

    def step(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        outputs = batcher.run_body(op.body, [*carried, *items, *shared])
        return [y.broadcast_to(x.shape) for y, x in zip(outputs, carried, strict=False)], outputs[count:]

    last, stacked = scan(step, initial, sequences, length=op.length, reverse=op.reverse)
    return last + [
        y.moveaxis(1, 0) if has_rows(y, old) else y for y, old in zip(stacked, node.outputs[count:], strict=True)
    ]


def _settled(batcher: Batcher, op: Scan, inputs: Sequence[Wire]) -> list[Wire]:
    """The initial values, with rows for each that some step gives rows. A counter stays shared."""
    initial, carried = list(inputs[: op.carried]), op.body.inputs[: op.carried]
    while True:
        facts = (Fact(x.dtype, x.shape[op.is_scanned(i) :]) for i, x in enumerate([*initial, *inputs[op.carried :]]))
        with Scope(nested=True):
            outputs = batcher.run_body(op.body, [placeholder("", fact) for fact in facts])
        gaining = [i for i, x in enumerate(initial) if outputs[i].rank > x.rank]
        if not gaining:
            return initial
        for i in gaining:
            initial[i] = with_rows(initial[i], carried[i])
