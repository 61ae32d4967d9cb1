"""Sizes that a file computes in floats, such as `ceil(T / 160.0)`, as the formulas that a stream needs.

A whole clip computes them while it runs, and so rounds as the file does at any length. A stream takes the exact ratio,
and its flush refuses a length at which rounding could give another number.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from rillet.graph import Dim, Graph, Guard, Op, Scope, scope
from rillet.graph.attributes import substituted
from rillet.ops import Measure, Wire, emit_all, from_sizes, placeholder
from rillet.ops.positions import Positions
from rillet.ops.positions.analysis import as_size


def with_measures_resolved(graph: Graph, positions: Positions) -> Graph:
    """The very same graph if it measures no size that follows from the others."""
    if not graph.binders:
        return graph
    with Scope():
        values: dict[str, Dim] = {}
        outputs = _replayed(graph, graph.inputs, values, positions)
        return Graph.close(graph.inputs, dict(zip(graph.output_names, outputs, strict=True))) if values else graph


def _replayed(graph: Graph, inputs: Sequence[Wire], values: dict[str, Dim], positions: Positions) -> list[Wire]:
    """Into the current scope, with `values` for symbols. It adds the values that it finds."""
    unbound = {name for node in graph.binders for name in node.op.binds}
    waiting = _add_guards(graph.guards, values, unbound)
    wires = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        if node.outputs[0] in wires:
            continue
        operands = [wires[wire] for wire in node.inputs]
        with scope.origin(node.origin):
            if isinstance(node.op, Measure) and (size := as_size(positions.formula(operands[0]).tree)) is not None:
                values[node.op.symbol] = size
                wires[node.output] = from_sizes(size)
            else:
                wires.update(
                    zip(node.outputs, emit_all(_with_values(node.op, values, positions), *operands), strict=True)
                )
        if node.op.binds:
            unbound -= set(node.op.binds)
            waiting = _add_guards(waiting, values, unbound)
    return [wires[wire] for wire in graph.outputs]


def _add_guards(guards: Sequence[Guard], values: dict[str, Dim], unbound: set[str]) -> list[Guard]:
    """Gives those that must wait for a symbol."""
    for guard in guards:
        if unbound.isdisjoint(guard.symbols):
            left, right = substituted((guard.left, guard.right), values)
            if not (scope.proves(left, at_least=right) and (not guard.exact or scope.proves(right, at_least=left))):
                scope.current_scope().add_guard(dataclasses.replace(guard, left=left, right=right))
    return [guard for guard in guards if not unbound.isdisjoint(guard.symbols)]


def _with_values(op: Op, values: dict[str, Dim], positions: Positions) -> Op:
    if op.free_symbols().isdisjoint(values):
        return op
    changes = {field.name: substituted(getattr(op, field.name), values) for field in dataclasses.fields(op)}
    for label, body in op.nested_graphs.items():
        with Scope(nested=True):
            entries = [placeholder("", substituted(wire.fact, values)) for wire in body.inputs]
            changes[label] = Graph.close(entries, _replayed(body, entries, values, positions))
    return dataclasses.replace(op, **changes)
