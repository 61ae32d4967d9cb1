"""Rules for any operator: results that are known without running."""

from __future__ import annotations

from collections.abc import Sequence

from rillet.graph import Node, Op, ShapeError
from rillet.graph.graph import Replacement
from rillet.ops import Broadcast, Gather, Scatter, Wire
from rillet.ops.control import Control
from rillet.ops.functions import full
from rillet.ops.wire import fold
from rillet.transforms.declutter.table import rewrite


@rewrite(Op)
def fold_constants(node: Node[Op]) -> Sequence[Wire] | None:
    try:
        return fold(node)
    except ShapeError:  # an index out of range is an error only if this node runs
        return None


@rewrite(Op)
def ask_operator(node: Node[Op]) -> Replacement:
    return node.op.declutter(node)


@rewrite(Op)
def fold_empty_results(node: Node[Op]) -> Sequence[Wire] | None:
    if not node.inputs or any(0 not in wire.shape for wire in node.outputs):
        return None
    may_raise = isinstance(node.op, Gather | Scatter | Control)
    is_folded = isinstance(node.op, Broadcast) and node.inputs[0].value is not None
    if may_raise or is_folded or node.op.binds:
        return None
    return [full(wire.shape, 0, wire.dtype) for wire in node.outputs]
