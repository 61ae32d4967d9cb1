"""A graph with its gradients beside its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

from rillet.graph import Error, Fact, Graph, dims, is_float, scope, unnamed_size
from rillet.ops import Wire, placeholder
from rillet.ops.quantization import Quantize
from rillet.transforms.gradients.backward import dependent_on, pull_back
from rillet.transforms.gradients.control import replay_recording
from rillet.transforms.gradients.table import no_gradient


def vjp(graph: Graph, wrt: Sequence[str], prefix: str, given: Mapping[str, Fact]) -> Graph:
    """Adds an input `<prefix><output>` for each float output, and an output `<prefix><input>` for each of `wrt`.

    If the facts of the new inputs are `given`, they may include some for other outputs, which are left unread.
    """
    _refuse_rounding(graph, wrt)
    _check(graph, wrt)
    measured = {name for node in graph.binders for name in node.op.binds}
    with graph.scope():
        results = dict(zip(graph.output_names, replay_recording(graph, graph.inputs), strict=True))
        floats = {prefix + name: wire for name, wire in results.items() if is_float(wire.dtype)}
        facts = given or {name: _fed_fact(name, wire, measured) for name, wire in floats.items()}
        seeds = {name: placeholder(name, fact) for name, fact in facts.items()}
        incoming = [_like(seeds[name], wire) for name, wire in floats.items()]
        grads = pull_back(list(floats.values()), incoming, [graph.fed[name] for name in wrt])
        results.update((prefix + name, grad) for name, grad in zip(wrt, grads, strict=True))
        return Graph.close([*graph.inputs, *seeds.values()], results)


def _check(graph: Graph, wrt: Sequence[str]) -> None:
    if graph.states:
        raise Error(
            f'cannot differentiate a model with state, such as "{graph.states[0].name}". '
            "Differentiate the one that it was made from, whose caches are inputs and outputs."
        )
    for name in wrt:
        if not is_float(dtype := graph.fed[name].dtype):
            raise Error(f'cannot differentiate by "{name}": it holds {dtype}, not floats. Leave it out of wrt.')
    if not any(is_float(wire.dtype) for wire in graph.outputs):
        raise Error("cannot differentiate a model with no float output. Choose one with load(outputs=[...]).")


def _fed_fact(name: str, output: Wire, measured: Set[str]) -> Fact:
    """A size that only running tells is a symbol of its own."""
    shape = (
        dim if measured.isdisjoint(dims.symbols_of(dim)) else unnamed_size(name, axis)
        for axis, dim in enumerate(output.shape)
    )
    return Fact(output.dtype, tuple(shape))


def _like(seed: Wire, output: Wire) -> Wire:
    reason = "a gradient has the shape of its output"
    with scope.origin(seed.producer.origin):
        if seed.rank != output.rank:
            raise scope.refuse(f"{reason}, {list(output.shape)}")
        for fed, made in zip(seed.shape, output.shape, strict=True):
            scope.require_equal(fed, made, reason)
        return seed.reshape(output.shape).astype(output.dtype)


def _refuse_rounding(graph: Graph, wrt: Sequence[str]) -> None:
    """Rounding has no slope, so a gradient through it would be zero without a word."""
    active = dependent_on((graph.fed[name] for name in wrt), graph.outputs)
    for node in graph.nodes:
        if active.isdisjoint(node.inputs):
            continue
        for inner in (node, *(step for body in node.op.nested_graphs.values() for step in body.walk())):
            if isinstance(inner.op, Quantize):
                raise no_gradient(inner, "it rounds to 8 bits", "Differentiate the float model")
