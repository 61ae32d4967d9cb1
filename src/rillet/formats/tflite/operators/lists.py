"""The lists that a loop fills, such as a recurrent layer's outputs.

The converter spells "set row i" as the rows before it, the new row and the rows after it, concatenated. Read literally,
that copies the whole list at every step, in sizes that depend on data. As a write to a list, it stacks and streams.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from rillet.formats.common.size_tracing import Unknown, trace_sizes
from rillet.formats.common.tf_dialect.operators.indexing import box, scalar_of, terms_of
from rillet.formats.common.tf_dialect.values import TensorList
from rillet.formats.tflite.contents import Operation, Subgraph, on_one_scale
from rillet.formats.tflite.registry import Takes, importer
from rillet.ops import Wire, concatenate, from_sizes


def with_lists(body: Subgraph) -> tuple[Subgraph, set[int]]:
    """The body with each such concatenation as one operation, and the positions of the lists among its values."""
    makers = {tensor: operation for operation in body.operations for tensor in operation.outputs}
    reads = Counter([*body.outputs, *(tensor for operation in body.operations for tensor in operation.operands)])
    changed: dict[Operation, Operation | None] = {}
    positions = set()
    for position, (old, new) in enumerate(zip(body.inputs, body.outputs, strict=False)):
        join = makers.get(new)
        if not join or join.operator != "CONCATENATION" or join.options or len(join.operands) != 3:
            continue
        head, row, tail = join.operands
        slices = [x for part in (head, tail) if (x := makers.get(part)) and x.operator == "SLICE" and reads[part] == 1]
        if [x.inputs[:1] for x in slices] == [(old,)] * 2 and on_one_scale([old, head, row, tail, new]):
            inputs = (old, row, *slices[0].inputs[1:], *slices[1].inputs[1:])
            changed |= {**dict.fromkeys(slices), join: replace(join, operator="_SPLICE", inputs=inputs)}
            positions.add(position)
    operations = [kept for operation in body.operations if (kept := changed.get(operation, operation))]
    return replace(body, operations=operations), positions


@importer("_SPLICE", takes=Takes.LISTS)
def splice(
    items: TensorList, row: Wire, head_start: Wire, head_size: Wire, tail_start: Wire, tail_size: Wire
) -> TensorList:
    starts, (index, *sizes), (following, *later_starts), later_sizes = map(
        trace_sizes, (head_start, head_size, tail_start, tail_size)
    )
    is_whole = {*starts, *later_starts} == {0} and {*sizes, *later_sizes} == {-1} and row.shape[0] == 1
    if is_whole and isinstance(index, Unknown) and isinstance(following, Unknown) and terms_of(following) == {index, 1}:
        return items.written(scalar_of(index), row[0])
    if is_whole and not isinstance(index, Unknown) and following == index + 1:
        return items.written(from_sizes(index), row[0])
    rows = items.settled().allocated()
    return items.holding(concatenate([box(rows, head_start, head_size), row, box(rows, tail_start, tail_size)], 0))
