"""Scan, Loop and If. An ONNX body reads the tensors around it by name, so only what changes is passed in."""

from __future__ import annotations

from collections.abc import Sequence

from rillet.formats.onnx.metadata import Binding
from rillet.formats.onnx.saved_sizes import solve
from rillet.formats.onnx.writer.checks import failing_unless_zero
from rillet.formats.onnx.writer.movement import with_stated_shape
from rillet.formats.onnx.writer.table import Body, Standard, standard, with_kernels, writer
from rillet.graph import BOOL, I64, Fact, Graph, Node
from rillet.ops import Broadcast, If, Loop, Scan, Wire, constant, from_sizes, placeholder


def _facts(wires: Sequence[Wire]) -> tuple[Fact, ...]:
    return tuple(wire.fact for wire in wires)


def _counters() -> list[Wire]:
    """The first two inputs of the body of an ONNX Loop."""
    return [placeholder("trip", Fact(I64, ())), placeholder("condition", Fact(BOOL, ()))]


def _binding(wires: Sequence[Wire], symbols: Sequence[str]) -> list[Wire]:
    """The same values, noted in the metadata as those whose shapes bind `symbols`."""
    found, noted = list(solve([wire.shape for wire in wires], symbols)), []
    for index, wire in enumerate(wires):
        bindings = tuple(Binding(solution.symbol, solution.axis) for solution in found if solution.tensor == index)
        noted.append(Standard("Identity", (wire.fact,), bindings=bindings).on(wire)[0] if bindings else wire)
    return noted


@writer(Scan)
def scan(node: Node[Scan]) -> Sequence[Wire]:
    op, graph = node.op, node.op.body
    if sums := _running_sum(node):
        return sums
    passed, stacked = op.carried + op.scanned, len(graph.outputs) - op.carried
    inputs, captured = graph.inputs[:passed], node.inputs[passed:]
    given = dict(zip(graph.inputs[passed:], captured, strict=True))
    if op.scanned:
        attributes = {"body": Body(graph, inputs, graph.outputs, given), "num_scan_inputs": op.scanned}
        if op.reverse:
            attributes["scan_input_directions"] = [1] * op.scanned
        if op.reverse and stacked:
            attributes["scan_output_directions"] = [1] * stacked
        return Standard("Scan", _facts(node.outputs), attributes, captured=captured).on(*node.inputs[:passed])
    body = Body(graph, [*_counters(), *inputs], [constant(True), *graph.outputs], given)
    loop = Standard("Loop", _facts(node.outputs), {"body": body}, captured=captured)
    outputs = loop.on(from_sizes(op.length), constant(True), *node.inputs[:passed])
    stacks = [with_stated_shape(stack) for stack in outputs[op.carried :]]  # no step may run to tell their shapes
    return [*outputs[: op.carried], *(stack[::-1] if op.reverse else stack for stack in stacks)]


def _running_sum(node: Node[Scan]) -> list[Wire] | None:
    if not (op := node.op).is_running_sum:
        return None
    initial, items = node.inputs
    start = initial.producer.inputs[0] if isinstance(initial.producer.op, Broadcast) else initial
    if start.value is None or start.value.any() or items.shape[1:] != initial.shape or with_kernels(items) is not items:
        return None
    return [items.sum(0), standard("CumSum", items.fact, items, constant(0, I64), reverse=int(op.reverse))]


@writer(Loop)
def loop(node: Node[Loop]) -> Sequence[Wire]:
    graph, varying, count = node.op.body, node.op.varying, len(node.outputs)
    carried, captured = [placeholder("carried", wire.fact) for wire in graph.inputs[:count]], node.inputs[count:]
    given = dict(zip(graph.inputs, [*_binding(carried, varying), *captured], strict=True))
    body = Body(graph, [*_counters(), *carried], [graph.outputs[0], *graph.outputs], given, varying)
    repeated = Standard("Loop", _facts(node.outputs), {"body": body}, blanks=(0,), captured=captured)
    return _binding(repeated.on(node.inputs[0], *node.inputs[:count]), varying)


@writer(If)
def conditional(node: Node[If]) -> Sequence[Wire]:
    condition, *captured = node.inputs

    def branch(graph: Graph) -> Body:
        given = dict(zip(graph.inputs, captured, strict=True))
        return Body(graph, [], graph.outputs, given, checks=_failures(graph, condition))

    bodies = {"then_branch": branch(node.op.then), "else_branch": branch(node.op.otherwise)}
    outputs = Standard("If", node.op.results, bodies, captured=tuple(captured)).on(condition)
    return _binding(outputs, node.op.varying)


def _failures(graph: Graph, condition: Wire) -> list[Wire]:
    """A branch that could not be typed must fail when it is taken."""
    failures = []
    for guard in graph.guards:
        if not guard.symbols and not guard.holds({}):
            failures.append(failing_unless_zero(condition.astype(I64) + 1, guard.reason))
    return failures
