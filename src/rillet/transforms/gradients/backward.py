"""The walk from outputs back to inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

from rillet.graph import Node, Validation, ancestry, is_float, scope
from rillet.graph.errors import NoBackward
from rillet.graph.graph import is_outside
from rillet.ops import Einsum, Elementwise, Wire, full
from rillet.transforms.expansion import expansion_of
from rillet.transforms.gradients.recall import Recall
from rillet.transforms.gradients.sums import fitted, total
from rillet.transforms.gradients.table import Bypass, Flow, Gradients, differentiate, no_gradient


def pull_back(outputs: Sequence[Wire], grads: Sequence[Wire | None], wrt: Sequence[Wire]) -> list[Wire]:
    """The gradients for `wrt` of the sum of `outputs` times `grads`, as new nodes in the current scope.

    The wires in `wrt` count as independent: nothing flows on through one to another. One that is listed again gets
    zeros the second time, so the results suit a node that reads it twice. One that no output depends on gets zeros.
    """
    found = _reaching(outputs, grads, wrt)
    return [found.pop(wire) if wire in found else full(wire.shape, 0, wire.dtype) for wire in wrt]


def _reaching(outputs: Sequence[Wire], grads: Sequence[Wire | None], wrt: Iterable[Wire]) -> dict[Wire, Wire]:
    sources = dict.fromkeys(wrt)
    nodes = _nodes_after(sources, outputs)
    active, recall = _dependent(sources, nodes), Recall(nodes, outputs)
    parts: dict[Wire, list[Wire]] = defaultdict(list)
    selected: set[Wire] = set()
    for wire, grad in zip(outputs, grads, strict=True):
        if grad is not None and wire in active:
            parts[wire].append(fitted(grad, wire))
    for node in reversed(nodes):
        with scope.origin(f"grad.{node.origin}"):
            arrived = [total(parts.pop(w)) if w in parts and w not in sources else None for w in node.outputs]
            if all(grad is None for grad in arrived):
                continue
            wanted = [wire in active for wire in node.inputs]
            flow = Flow(arrived, wanted, sources.keys(), recall, not selected.isdisjoint(node.outputs))
            found = differentiate(node, flow)
            for wire, result in zip(node.inputs, _by_expansion(node, flow) if found is None else found, strict=True):
                if result is not None and wire in active:
                    target, grad = (result.wire, result.grad) if isinstance(result, Bypass) else (wire, result)
                    parts[target].append(fitted(grad, target))
        if _selects(node) or (flow.is_selected and not isinstance(node.op, Einsum)):
            selected.update(node.inputs)
    return {wire: total(parts[wire]) for wire in sources if wire in parts}


def _by_expansion(node: Node[Any], flow: Flow) -> Gradients:
    """The expansion merges with the one that is compiled. A random operator's would draw anew."""
    if node.op.validation is Validation.RANDOM or (outputs := expansion_of(node)) is None:
        error = no_gradient(node, f"{node.op.name} has no gradient", "Give the operator a backward")
        raise NoBackward(*error.args) if is_outside(node.op) else error
    grads = iter(pull_back(outputs, flow.grads, list(compress(node.inputs, flow.wanted))))
    return [next(grads) if is_wanted else None for is_wanted in flow.wanted]


def dependent_on(sources: Iterable[Wire], outputs: Sequence[Wire]) -> set[Wire]:
    """The float wires, on the way to `outputs`, that vary smoothly with `sources`."""
    sources = list(sources)
    return _dependent(sources, _nodes_after(sources, outputs))


def _nodes_after(sources: Iterable[Wire], outputs: Sequence[Wire]) -> list[Node[Any]]:
    oldest = min((wire.producer.serial for wire in sources), default=None)
    return [] if oldest is None else ancestry(outputs, lambda node: node.serial > oldest)


def _dependent(sources: Iterable[Wire], nodes: Sequence[Node[Any]]) -> set[Wire]:
    active = {wire for wire in sources if is_float(wire.dtype)}
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            active.update(wire for wire in node.outputs if is_float(wire.dtype))
    return active


def _selects(node: Node[Any]) -> bool:
    return isinstance(node.op, Elementwise) and node.op.function.signature == "select"
