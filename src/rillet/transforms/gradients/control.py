"""Loops and branches: the gradient of the body, run the other way or under the same condition."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from rillet.graph import I64, Dim, Fact, Graph, Node, Validation, dims
from rillet.ops import (
    If,
    Loop,
    Scan,
    ViewOp,
    Wire,
    arange,
    branch,
    concatenate,
    constant,
    from_sizes,
    full,
    measure,
    placeholder,
    scan,
    while_loop,
    with_dim,
)
from rillet.ops.bodies import joins_onto
from rillet.transforms.gradients.backward import dependent_on, pull_back
from rillet.transforms.gradients.sums import SumsOverSteps
from rillet.transforms.gradients.table import Flow, Gradients, gradient, no_gradient

_CHANGING_SHAPE = "the shape of what it carries changes from step to step, and it does more than append to that"


def _adjoint(body: Graph, seeded: Sequence[int], wanted: Sequence[int]) -> Graph:
    """From the body's inputs and the gradients of the `seeded` outputs to the gradients of the `wanted` inputs."""
    outputs = [body.outputs[i] for i in seeded]
    with body.scope(nested=True) as inner:
        inner.binders += body.binders
        seeds = [placeholder(f"gradient {i}", wire.fact) for i, wire in enumerate(outputs)]
        return Graph.close([*body.inputs, *seeds], pull_back(outputs, seeds, [body.inputs[i] for i in wanted]))


def _copied(graph: Graph, inputs: Sequence[Wire], known: Mapping[Wire, Wire] = MappingProxyType({})) -> list[Wire]:
    """Replay it in a body, but for what is `known`. Every node is made anew, since older ones lie outside the body."""

    def build(node: Node[Any], operands: list[Wire]) -> Sequence[Wire]:
        is_known = all(wire in known for wire in node.outputs) and not node.op.binds
        return [known[wire] for wire in node.outputs] if is_known else node.rebuilt(operands, node.op).outputs

    return graph.replay(inputs, build)


def _placed(grads: Mapping[int, Wire], node: Node[Any]) -> Gradients:
    return [grads.get(i) for i in range(len(node.inputs))]


def _refuse_random(node: Node[Any]) -> None:
    if node.op.validation is Validation.RANDOM:
        raise no_gradient(node, "its body is run again for the gradient, and would draw other random numbers")


@gradient(If)
def conditional(node: Node[If], flow: Flow) -> Gradients:
    _refuse_random(node)
    condition, *inputs = node.inputs
    grads = {i: grad for i, grad in enumerate(flow.grads) if grad is not None}
    wanted = [i for i, is_wanted in enumerate(flow.wanted[1:]) if is_wanted]

    def backward(body: Graph) -> Callable[[], list[Wire]]:
        adjoint = _adjoint(with_recording_scans(body), list(grads), wanted)
        return partial(_applied, adjoint, [*inputs, *grads.values()], [inputs[i] for i in wanted])

    results = branch(condition, backward(node.op.then), backward(node.op.otherwise))
    return _placed({i + 1: grad for i, grad in zip(wanted, results, strict=True)}, node)


def _applied(adjoint: Graph, arguments: Sequence[Wire], sources: Sequence[Wire]) -> list[Wire]:
    """Sizes that depend on the branch are spelled otherwise inside it."""
    inputs = [wire.broadcast_to(inner.shape) for wire, inner in zip(arguments, adjoint.inputs, strict=True)]
    return [grad.broadcast_to(x.shape) for grad, x in zip(_copied(adjoint, inputs), sources, strict=True)]


@gradient(Loop)
def loop(node: Node[Loop], flow: Flow) -> Gradients:
    """Once its steps have been counted, a loop is a scan."""
    _refuse_random(node)
    if node.op.varying:
        return _appending_loop(node, flow)
    body, count = node.op.body, len(node.outputs)
    return scan_back(node.rebuilt(node.inputs, Scan(body, _steps(body, node.inputs), count, 0)), flow)


def _steps(body: Graph, inputs: Sequence[Wire]) -> Dim:
    count = len(body.outputs)
    *_, steps = while_loop(
        lambda carried: [*_copied(body, [*carried[:-1], *inputs[count:]]), carried[-1] + 1],
        [*inputs[:count], constant(0, I64)],
    )
    return measure(steps, signed=False)


def _appending_loop(node: Node[Loop], flow: Flow) -> Gradients:
    """For a loop that appends to some tensors, and never reads them.

    Its gradient is that of a loop which instead sums each piece times the part of the gradient that falls on it.
    """
    body, count, varying = node.op.body, len(node.outputs), set(node.op.varying)
    logs = [i for i in range(count) if varying & dims.symbols_of(*body.inputs[i].shape)]
    steady, shared = [i for i in range(count) if i not in logs], range(count, len(node.inputs))
    grads = {i: grad.broadcast_to(node.outputs[i].shape) for i in logs if (grad := flow.grads[i])}
    joins = {i: joins_onto(body, i) for i in grads}
    if not all(joins.values()):
        raise no_gradient(node, _CHANGING_SHAPE)
    appended = {i: (own[0].op.axis, [x for join in own for x in join.inputs[1:]]) for i, own in joins.items()}

    def without_logs(inputs: Sequence[Wire], outputs: Sequence[Wire]) -> Graph:
        graph = Graph.close(inputs, outputs)
        made = (step for step in graph.nodes if step.outputs[0] not in inputs)
        if any(varying & step.symbols for step in made):
            raise no_gradient(node, _CHANGING_SHAPE)
        return replace(graph, guards=tuple(guard for guard in graph.guards if varying.isdisjoint(guard.symbols)))

    states, others = ([body.inputs[i] for i in some] for some in (steady, shared))
    following = [body.outputs[i] for i in steady]
    with body.scope(nested=True) as inner:
        inner.binders += body.binders
        counting = without_logs([*states, *others], following)
        starts, totals, wholes = (
            [placeholder("log", fact(grad)) for grad in grads.values()]
            for fact in (lambda _: Fact(I64, ()), lambda grad: Fact(grad.dtype, ()), lambda grad: grad.fact)
        )
        ends, sums = [], []
        for (axis, pieces), start, total, whole in zip(appended.values(), starts, totals, wholes, strict=True):
            piece = concatenate(pieces, axis)
            places = (arange(piece.shape[axis]) + start).reshape(with_dim((1,) * piece.rank, axis, piece.shape[axis]))
            ends.append(start + piece.shape[axis])
            sums.append(total + (piece * whole.take_along_axis(places, axis)).sum())
        summing = without_logs([*states, *starts, *totals, *others, *wholes], [*following, *ends, *sums])

    first, fixed = ([node.inputs[i] for i in some] for some in (steady, shared))
    lengths = [from_sizes(node.inputs[i].shape[axis]) for i, (axis, _) in appended.items()]
    zeros, ones = ([constant(value, grad.dtype) for grad in grads.values()] for value in (0, 1))
    op = Scan(summing, _steps(counting, [*first, *fixed]), len(summing.outputs), 0)
    places_of = [*steady, *[None] * (2 * len(grads)), *shared, *[None] * len(grads)]
    wanted = [i is not None and flow.wanted[i] for i in places_of]
    seeds = [*(flow.grads[i] for i in steady), *[None] * len(grads), *ones]
    scanned = node.rebuilt([*first, *lengths, *zeros, *fixed, *grads.values()], op)
    found = dict(zip(places_of, scan_back(scanned, replace(flow, grads=seeds, wanted=wanted)), strict=True))
    found |= {i: grads[i].narrow(axis, 0, node.inputs[i].shape[axis]) for i, (axis, _) in appended.items()}
    return [found.get(i) for i in range(len(node.inputs))]


@gradient(Scan)
def scan_back(node: Node[Scan], flow: Flow) -> Gradients:
    op = recording(node.op)
    if op is not node.op:
        _refuse_random(node)
    body, first_shared = op.body, op.carried + op.scanned
    results = (node if op is node.op else node.rebuilt(node.inputs, op)).outputs
    history = dict(zip(body.outputs[op.carried :], results[op.carried :], strict=True))
    history.update(zip(body.inputs[op.carried : first_shared], node.inputs[op.carried :], strict=False))

    wanted = _varying_inputs(op, flow.wanted)
    states, items = [i for i in wanted if i < op.carried], [i for i in wanted if op.is_scanned(i)]
    stacked_grads = {i: grad for i, grad in enumerate(flow.grads) if i >= op.carried and grad is not None}
    adjoint = _adjoint(body, [*states, *stacked_grads], wanted)
    of_states, of_items = adjoint.outputs[: len(states)], adjoint.outputs[len(states) : len(states) + len(items)]
    of_shared = adjoint.outputs[len(states) + len(items) :]
    sums = SumsOverSteps(adjoint, history, dependent_on([*history, *adjoint.inputs[len(body.inputs) :]], of_shared))
    finishers = [sums.plan(wire) for wire in of_shared]
    outputs = (*of_states, *sums.accumulated, *of_items, *sums.stacked)
    step_graph = Graph(adjoint.inputs, outputs, guards=adjoint.guards, binders=adjoint.binders)

    def step(carried: list[Wire], current: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        known = dict(zip(history, current, strict=False))
        forward = [*(known[wire] for wire in body.inputs[:first_shared]), *node.inputs[first_shared:]]
        made = _copied(step_graph, [*forward, *carried[: len(states)], *current[len(history) :]], known)
        totals = [total + part for total, part in zip(carried[len(states) :], made[len(states) :], strict=False)]
        return made[: len(states)] + totals, made[len(carried) :]

    initial = [flow.grads[i] or _zeros(node.outputs[i]) for i in states] + list(map(_zeros, sums.accumulated))
    sequences = [*history.values(), *stacked_grads.values()]
    last, stacks = scan(step, initial, sequences, length=op.length, reverse=not op.reverse)
    sums.totals.update(zip(sums.accumulated, last[len(states) :], strict=True))
    sums.stacks.update(zip(sums.stacked, stacks[len(items) :], strict=True))
    grads = [*last[: len(states)], *stacks[: len(items)], *(finish() for finish in finishers)]
    return _placed(dict(zip(wanted, grads, strict=True)), node)


def _zeros(like: Wire) -> Wire:
    return full(like.shape, 0, like.dtype)


def _varying_inputs(op: Scan, wanted: Sequence[bool]) -> list[int]:
    """Those that are wanted, and the states that come to depend on them."""
    found = {i for i, is_wanted in enumerate(wanted) if is_wanted}
    while True:
        active = dependent_on((op.body.inputs[i] for i in found), op.body.outputs)
        if not (states := {i for i in range(op.carried) if op.body.outputs[i] in active} - found):
            return sorted(found)
        found |= states


def replay_recording(graph: Graph, inputs: Sequence[Wire]) -> list[Wire]:
    """`graph.replay`, but with scans that record, so that none has to run a second time for its gradient."""

    def build(node: Node[Any], operands: list[Wire]) -> Sequence[Wire]:
        op = recording(node.op) if isinstance(node.op, Scan) else None
        return node.rebuilt(operands, op).outputs[: len(node.outputs)]

    return graph.replay(inputs, build)


def with_recording_scans(body: Graph) -> Graph:
    with body.scope(nested=True):
        return Graph.close(body.inputs, replay_recording(body, body.inputs))


def recording(op: Scan) -> Scan:
    """A scan that also stacks what the way back needs, or this one if it does. Decluttering drops what goes unread."""
    if not _unrecorded(op):
        return op
    op = replace(op, body=with_recording_scans(op.body))
    return replace(op, body=replace(op.body, outputs=(*op.body.outputs, *_unrecorded(op))))


def _unrecorded(op: Scan) -> list[Wire]:
    """The states, and the results that change from step to step, cost something and have one shape throughout."""
    body = op.body
    own_symbols = {name for binder in body.binders for name in binder.op.binds}
    changing, worth = set(body.inputs[: op.carried + op.scanned]), list(body.inputs[: op.carried])
    for node in body.nodes:
        if not changing.isdisjoint(node.inputs) or node.op.validation is Validation.RANDOM:
            changing.update(node.outputs)
            stacks = all(own_symbols.isdisjoint(dims.symbols_of(*wire.shape)) for wire in node.outputs)
            if stacks and not isinstance(node.op, ViewOp) and not node.op.binds:
                worth += node.outputs
    stacked = set(body.outputs[op.carried :])
    return [wire for wire in worth if wire not in stacked]
