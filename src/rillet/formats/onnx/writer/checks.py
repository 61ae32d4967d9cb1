"""Nodes that stop a run whose sizes break what the graph assumes. ONNX has no assertion, but an index can be wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rillet.formats.onnx.saved_sizes import solve
from rillet.formats.onnx.writer.table import standard, vector
from rillet.graph import I64, LENGTH, Fact, Graph, Guard, dims, scope
from rillet.ops import Wire, constant, where

_ONE_SIZE = Fact(I64, (1,))


def failing_unless_zero(excess: Wire, reason: str) -> Wire:
    """`excess` is never negative. The reason becomes the node's name, which is all that a runtime reports."""
    with scope.origin(reason):
        return standard("Gather", excess.fact, constant([0], I64), excess)


def _check(guard: Guard, applies: Wire | None = None) -> Wire:
    with scope.origin("check"):
        lack = vector([guard.right - guard.left])
        excess = standard("Abs", _ONE_SIZE, lack) if guard.exact else standard("Max", _ONE_SIZE, lack, vector([0]))
        excess = excess if applies is None else where(applies, excess, 0)
    return failing_unless_zero(excess, f"check of {guard.origin}: {guard.reason}")


def guard_checks(graph: Graph) -> list[Wire]:
    return [_check(guard) for guard in graph.guards if guard.symbols]


def clip_checks(graph: Graph, define: Callable[[str, Wire], None]) -> list[Wire]:
    """Of a pulsed graph's whole clip, once its state tells the length. `define` gives a symbol its value."""
    if not graph.pulsing:
        return []
    with scope.origin("check"):
        steps = next(wire for state, wire, _ in graph.carried if state.name == LENGTH).reshape([1]) - 1
        define(graph.pulsing.symbol, steps)
        return [_check(guard, steps > 0) for guard in graph.pulsing.guards]


def shape_checks(inputs: Sequence[tuple[str, Wire]]) -> list[Wire]:
    """A symbol is read from one axis. To a runtime, its name on the others is only a label."""
    shapes = [wire.shape for _, wire in inputs]
    solutions = solve(shapes, dims.symbols_of(*(dim for shape in shapes for dim in shape)))
    sources = {(found.tensor, found.axis) for found in solutions if found.factor == 1}
    checks = []
    for tensor, (name, wire) in enumerate(inputs):
        for axis, dim in enumerate(wire.shape):
            if not isinstance(dim, int) and (tensor, axis) not in sources:
                with scope.origin("check"):
                    length = standard("Shape", _ONE_SIZE, wire, start=axis, end=axis + 1)
                    excess = standard("Abs", _ONE_SIZE, standard("Sub", _ONE_SIZE, length, vector([dim])))
                checks.append(failing_unless_zero(excess, f"check of {name}: its axis {axis} must have the size {dim}"))
    return checks
