"""The kernel of a forest."""

from __future__ import annotations

from collections.abc import Sequence

from rillet.codegen.ir.buffers import View
from rillet.codegen.ir.kernel import Descent
from rillet.codegen.ir.nests import KernelBuilder
from rillet.codegen.passes.forests import Descend
from rillet.ops import known

_STEP_COST = 4  # vector instructions that take as long as one step down one tree


def descent(op: Descend, inputs: Sequence[View], result: View, origin: str) -> KernelBuilder:
    """Each table counts as looked up, so that nothing cuts it or lays it out anew. The emitter finds the positions."""
    keys, nodes, groups, values = inputs
    fields, width = known([groups.shape[1], values.shape[1]])
    builder = KernelBuilder((keys.shape[0], groups.shape[0]), [1], [origin])
    group = builder.load(View.counting(groups.shape[:1]).rearranged([None, 0]))
    nodes, values = nodes.rearranged([None, 0]), values.narrow(1, 0, 1).rearranged([1, 0])
    tables = (keys, 1), (nodes, 1), (groups.rearranged([1, 0]), 0), (values, 1)
    loads = tuple(builder.look_up(table, axis, group, origin) for table, axis in tables)
    cost = fields // 2 * (op.depth + 1) * _STEP_COST
    votes = builder.add(Descent("descend", loads, result.dtype, cost, fields // 2, width, op.depth))
    builder.scatter(result, 1, group, votes, op.combiner)
    return builder
