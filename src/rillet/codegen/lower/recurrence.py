"""A scan whose steps are pointwise, such as a running sum or a one-pole filter, as one kernel."""

from __future__ import annotations

from collections.abc import Sequence

from rillet.codegen.ir.buffers import View
from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.kernel import Apply, storage_dtype
from rillet.codegen.ir.nests import KernelBuilder
from rillet.graph import Input, Node, dims
from rillet.ops import Constant, Elementwise, Scan, Wire

_MOST_NODES = 64
_WIDEST = 256  # elements. A wider step pays for its calls, and reads memory in order.


def is_recurrence(op: Scan, inputs: Sequence[View], hint: SizeHints) -> bool:
    """It must stack something, so that memory bounds its length: a kernel cannot be interrupted."""
    body, shapes = op.body, {wire.shape for wire in op.body.outputs}
    if not 0 < op.carried < len(body.outputs) or op.length in (0, 1) or body.guards or len(body.nodes) > _MOST_NODES:
        return False
    is_pointwise = all(isinstance(node.op, Input | Constant | Elementwise) for node in body.nodes)
    if not is_pointwise or len(shapes) > 1 or any(storage_dtype(n.output.dtype) is None for n in body.nodes):
        return False
    is_time_innermost = any(view.strides[0] == 1 for i, view in enumerate(inputs) if op.is_scanned(i))
    return is_time_innermost or hint(dims.product(*shapes)) <= _WIDEST


def recurrence(node: Node[Scan], inputs: Sequence[View], outputs: Sequence[View], hint: SizeHints) -> KernelBuilder:
    """Its first axis is that of the steps."""
    op, body = node.op, node.op.body
    shape = body.outputs[0].shape
    builder = KernelBuilder((op.length, *shape), [0], [node.origin])

    def spanning(view: View, *, has_steps: bool) -> View:
        if not has_steps:
            return view.rearranged([None, *range(len(shape))])
        return view.narrow(0, op.length - 1, op.length, -1) if op.reverse else view

    terms: dict[Wire, int] = {}

    def term_of(wire: Wire) -> int:
        if wire not in terms:
            match wire.producer.op:
                case Elementwise(function):
                    cost = hint(function.cost.operations + 4 * function.cost.divides)
                    operands = tuple(map(term_of, wire.producer.inputs))
                    terms[wire] = builder.add(Apply(function.name, operands, wire.dtype, cost, counts=function.cost))
                case Constant(value):
                    terms[wire] = builder.read(spanning(View.constant(value), has_steps=False))
                case _:
                    i = body.inputs.index(wire)
                    first = builder.read(spanning(inputs[i], has_steps=op.is_scanned(i)))
                    terms[wire] = builder.carry(first, wire.dtype) if i < op.carried else first
        return terms[wire]

    for old, new, last in zip(body.inputs[: op.carried], body.outputs, outputs, strict=False):
        builder.hand_on(term_of(old), term_of(new))
        builder.store(spanning(last, has_steps=False), term_of(old))
    for wire, stack in zip(body.outputs[op.carried :], outputs[op.carried :], strict=True):
        builder.store(spanning(stack, has_steps=True), term_of(wire))
    return builder
