"""Loops and branches: inlined when they are trivial, and otherwise left with as little inside as possible."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rillet.graph import Graph, Node, Validation, readers_of, scope
from rillet.graph.graph import ancestry
from rillet.ops import Constant, Gather, If, Loop, Measure, Scan, Scatter, Sizes, ViewOp, Wire, emit_all, placeholder
from rillet.ops.functions import full
from rillet.ops.quantization import Dequantize
from rillet.ops.wire import emit, from_sizes
from rillet.transforms.declutter.table import rewrite


@rewrite(If)
def inline_known_branch(node: Node[If]) -> Sequence[Wire] | None:
    condition, *inputs = node.inputs
    if condition.value is None:
        return None
    outputs = (node.op.then if condition.value else node.op.otherwise).replay(inputs)
    shapes = (zip(old.shape, wire.shape, strict=True) for wire, old in zip(outputs, node.outputs, strict=True))
    sizes = {str(dim): size for pairs in shapes for dim, size in pairs}
    for name in node.op.varying:
        emit(Measure(name), from_sizes(sizes[name]))
    return [wire.reshape(old.shape) for wire, old in zip(outputs, node.outputs, strict=True)]


@rewrite(Scan)
def inline_short_scan(node: Node[Scan]) -> Sequence[Wire] | None:
    op = node.op
    if op.length == 0:
        return [*node.inputs[: op.carried], *(full(wire.shape, 0, wire.dtype) for wire in node.outputs[op.carried :])]
    if op.length != 1:
        return None
    inputs = (wire.reshape(inner.shape) for wire, inner in zip(node.inputs, op.body.inputs, strict=True))
    return [wire.reshape(old.shape) for wire, old in zip(op.body.replay(list(inputs)), node.outputs, strict=True)]


@rewrite(Scan, Loop, If)
def simplify_shared_inputs(node: Node[Scan | Loop | If]) -> Sequence[Wire] | None:
    """Of the inputs that bodies read whole, constants move inside, and repeated or unread ones go."""
    op = node.op
    fixed = _first_shared_input(op)
    shared, bodies = node.inputs[fixed:], op.nested_graphs
    inside = {label: body.inputs[len(body.inputs) - len(shared) :] for label, body in bodies.items()}
    read = [any(_is_read(bodies[label], wires[i]) for label, wires in inside.items()) for i in range(len(shared))]
    kept = list(dict.fromkeys(w for w, is_read in zip(shared, read, strict=True) if is_read and not _is_source(w)))
    if len(kept) == len(shared):
        return None
    rebuilt = {}
    for label, body in bodies.items():
        own = body.inputs[: len(body.inputs) - len(shared)]
        entries = {wire: inside[label][shared.index(wire)] for wire in kept}
        with body.scope(nested=True):
            given = [entries.get(w, w if _is_source(w) else old) for w, old in zip(shared, inside[label], strict=True)]
            given = [wire.reshape(old.shape) for wire, old in zip(given, inside[label], strict=True)]
            rebuilt[label] = Graph.close([*own, *entries.values()], body.replay([*own, *given]))
    changes: dict[str, Any] = rebuilt
    return emit_all(replace(op, **changes), *node.inputs[:fixed], *kept)


@rewrite(Scan)
def drop_unread_results(node: Node[Scan]) -> Sequence[Wire] | None:
    """With them go the states and the sequences that only they needed."""
    op, body = node.op, node.op.body
    wanted = {i for i, wire in enumerate(node.outputs) if readers_of(wire)}
    while True:
        roots = [body.outputs[i] for i in wanted] + [binder.outputs[0] for binder in body.binders]
        needed = set(ancestry(roots))
        read = {i for i, wire in enumerate(body.inputs) if wire.producer in needed}
        if not (states := {i for i in read if i < op.carried} - wanted):
            break
        wanted |= states
    taken = [
        i for i in range(len(body.inputs)) if (i in wanted if i < op.carried else i in read or not op.is_scanned(i))
    ]
    if not wanted or (len(wanted), len(taken)) == (len(node.outputs), len(node.inputs)):
        return None
    with body.scope(nested=True) as inner:
        inner.binders += body.binders
        smaller = Graph.close([body.inputs[i] for i in taken], [body.outputs[i] for i in sorted(wanted)])
    carried, scanned = sum(i < op.carried for i in taken), sum(map(op.is_scanned, taken))
    outputs = emit_all(replace(op, body=smaller, carried=carried, scanned=scanned), *(node.inputs[i] for i in taken))
    results = dict(zip(sorted(wanted), outputs, strict=True))
    return [results.get(i) or full(wire.shape, 0, wire.dtype) for i, wire in enumerate(node.outputs)]


@rewrite(Scan, Loop)
def hoist_invariants(node: Node[Scan | Loop]) -> Sequence[Wire] | None:
    op, body = node.op, node.op.body
    surely_runs = isinstance(op, Scan) and scope.proves(op.length, at_least=1)
    if body.guards and not surely_runs:
        return None
    fixed = _first_shared_input(op)
    outside = dict(zip(body.inputs[fixed:], node.inputs[fixed:], strict=True))
    work = _invariant_work(body, outside, op.binds, may_raise=surely_runs)
    if not work:
        return None
    for step in ancestry(work, lambda step: step.outputs[0] not in outside):
        outside.update(zip(step.outputs, step.rebuilt([outside[wire] for wire in step.inputs]).outputs, strict=True))
    entries = {wire: placeholder(wire.producer.origin, wire.fact) for wire in work}

    def build(step: Node[Any], inputs: list[Wire]) -> Sequence[Wire]:
        return [entries[w] for w in step.outputs] if step.outputs[0] in entries else step.rebuilt(inputs).outputs

    with body.scope(nested=True):
        lighter = Graph.close([*body.inputs, *entries.values()], body.replay(body.inputs, build))
    return emit_all(replace(op, body=lighter), *node.inputs, *(outside[wire] for wire in work))


def _invariant_work(body: Graph, shared: Mapping[Wire, Wire], varying: Sequence[str], *, may_raise: bool) -> list[Wire]:
    """The results that are the same at every step and cost something. Views are free, so they stay inside."""
    own_symbols = body.bound_symbols.union(varying)
    invariant = set(shared)
    work: list[Wire] = []
    for step in body.nodes:
        op = step.op
        if step.outputs[0] in body.inputs or not invariant.issuperset(step.inputs):
            continue
        if op.binds or op.validation is Validation.RANDOM or not own_symbols.isdisjoint(step.symbols):
            continue
        if may_raise or not (op.nested_graphs or isinstance(op, Gather | Scatter)):
            invariant.update(step.outputs)
            if step.inputs and not isinstance(op, ViewOp) and not _is_quantized_weights(step.outputs[0]):
                work += step.outputs
    return work


def _first_shared_input(op: Scan | Loop | If) -> int:
    """Inputs from this one on reach the bodies whole and unchanged, as their last inputs."""
    return 1 if isinstance(op, If) else op.carried + op.scanned if isinstance(op, Scan) else len(op.body.outputs)


def _is_read(body: Graph, wire: Wire) -> bool:
    return bool(body.readers[wire]) or wire in body.outputs


def _is_source(wire: Wire) -> bool:
    return isinstance(wire.producer.op, Constant | Sizes) or _is_quantized_weights(wire)


def _is_quantized_weights(wire: Wire) -> bool:
    """These stay beside the products that read them, which then take them as bytes."""
    while isinstance(wire.producer.op, ViewOp):
        (wire,) = wire.producer.inputs
    return isinstance(wire.producer.op, Dequantize) and all(x.value is not None for x in wire.producer.inputs)
