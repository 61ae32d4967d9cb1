"""A file's float16 and bfloat16 arithmetic is done in float32, and rounded only where the file casts or ends.

onnxruntime's CPU provider does the same, and models rely on it: the squares in a norm soon pass 65,504.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rillet.graph import F32, DType, Fact, Graph, Node, scope
from rillet.ops import Elementwise, If, Loop, Reduction, Scan, Scatter, ViewOp, Wire, emit, emit_all, placeholder
from rillet.ops import elementwise as mini
from rillet.ops.assembly import Assembly

_FILE_CAST = replace(mini.CAST)
"""A cast that the file asks for. Any other cast to a half only ends an importer's formula in the operator's dtype."""


def file_cast(x: Wire, dtype: DType) -> Wire:
    """For the importer of a Cast node."""
    return emit(Elementwise(_FILE_CAST, dtype), x) if _is_half(dtype) and dtype != x.dtype else x.astype(dtype)


def widen_halves(graph: Graph) -> Graph:
    """For a graph as it is read. Its inputs and outputs keep their dtypes, and so do halves that are only moved."""
    if not (scope.widens() and any(map(_has_halves, graph.nodes))):
        return graph
    with graph.scope():
        closed = Graph.close(graph.inputs, _like(graph.replay(graph.inputs, _widened_node), graph.outputs))
    return replace(graph, outputs=closed.outputs, guards=closed.guards, binders=closed.binders)


def _widened_node(node: Node[Any], inputs: list[Wire]) -> Sequence[Wire]:
    """An input that was a half may have become float32, and so may an output."""
    if not _has_halves(node):
        return node.rebuilt(inputs).outputs
    op, is_widened = node.op, any(new.dtype != old.dtype for new, old in zip(inputs, node.inputs, strict=True))
    with scope.origin(node.origin):
        match op:
            case Elementwise(function, to) if to is not None and function in (mini.CAST, _FILE_CAST):
                return [inputs[0].astype(F32 if function is mini.CAST and _is_half(to) else to)]
            case Scan() | Loop() | If():
                bodies: dict[str, Any] = {label: _widened_body(body) for label, body in op.nested_graphs.items()}
                bodies |= {"results": tuple(map(_wide_fact, op.results))} if isinstance(op, If) else {}
                return emit_all(replace(op, **bodies), *map(_wide, inputs))
            case Elementwise(to=None) | Reduction() | Scatter(combine=str()):
                return emit_all(op, *map(_wide, inputs))
            case ViewOp() | Assembly() if is_widened:
                return emit_all(op, *map(_wide, inputs))
        return node.rebuilt(_like(inputs, node.inputs)).outputs


def _widened_body(body: Graph) -> Graph:
    """A body takes and gives float32, so that what a loop carries is not rounded at each step."""
    with body.scope(nested=True):
        inputs = [placeholder(name, _wide_fact(x.fact)) for name, x in zip(body.input_names, body.inputs, strict=True)]
        return Graph.close(inputs, [*map(_wide, body.replay(inputs, _widened_node))])


def _is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def _has_halves(node: Node[Any]) -> bool:
    inner = (inner for body in node.op.nested_graphs.values() for inner in body.nodes)
    return any(_is_half(wire.dtype) for wire in node.inputs + node.outputs) or any(map(_has_halves, inner))


def _wide(x: Wire) -> Wire:
    return x.astype(F32) if _is_half(x.dtype) else x


def _wide_fact(fact: Fact) -> Fact:
    return Fact(F32, fact.shape) if _is_half(fact.dtype) else fact


def _like(wires: Sequence[Wire], originals: Sequence[Wire]) -> list[Wire]:
    return [new.astype(old.dtype) for new, old in zip(wires, originals, strict=True)]
