"""The caches of a model that was streamed by hand become state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rillet.graph import Dim, Graph, Node, ShapeError, State, StreamError, dims, scope
from rillet.graph.attributes import substituted
from rillet.graph.streaming import Cache
from rillet.ops import If, Wire, placeholder
from rillet.ops.caches import ClearUnused
from rillet.transforms.resizing import resized


def feed_back(graph: Graph, pairs: Mapping[str, str]) -> Graph:
    """`pairs` maps outputs to the inputs that take them in the next call."""
    kept = growing_sizes(graph, pairs)
    if kept:
        graph = _with_told_sizes(graph, pairs, kept)
        kept |= _symbols_of(graph, pairs.values()) - _told(graph, pairs)
    caches = {name: _state(name, graph.fed[name], kept) for name in pairs.values()}
    with graph.scope():
        entries = {name: placeholder(state.input_name, graph.fed[name].fact) for name, state in caches.items()}
        inputs = [entries.get(name, wire) for name, wire in zip(graph.input_names, graph.inputs, strict=True)]

        def build(node: Node[Any], operands: list[Wire]) -> Sequence[Wire]:
            is_state = isinstance(node.op, ClearUnused) and operands[0] in entries.values()
            return operands[:1] if is_state else node.rebuilt(operands).outputs

        outputs = dict(zip(graph.output_names, graph.replay(inputs, build), strict=True))
        following: dict[Dim, Dim] = {}
        for output, cache in pairs.items():
            result, entry = outputs.pop(output), entries[cache]
            for old, new in zip(entry.shape, result.shape, strict=False):
                if str(old) in kept:
                    following.setdefault(old, new)
            outputs[caches[cache].output_name] = _fitted(result, output, entry, cache, following)
        closed = Graph.close([*(wire for wire in inputs if wire not in entries.values()), *entries.values()], outputs)
    return replace(closed, states=(*graph.states, *caches.values()))


def growing_sizes(graph: Graph, pairs: Mapping[str, str]) -> frozenset[str]:
    """The symbols of the caches' axes that come back with another size, which depends on their own."""
    labels = {dim for name, wire in graph.fed.items() if name not in pairs.values() for dim in wire.shape}

    def grows(old: Dim, new: Dim) -> bool:
        if old in labels and str(old) in dims.symbols_of(new - old):  # it is as long as a chunk, and stays so
            return False
        return any(size != old and str(old) in dims.symbols_of(size) for size in _possible_sizes(graph, new))

    shapes = (zip(graph.fed[cache].shape, graph.results[output].shape, strict=False) for output, cache in pairs.items())
    sizes = ((old, new) for axes in shapes for old, new in axes if isinstance(dims.atom_of(old), dims.Symbol))
    return frozenset(str(old) for old, new in sizes if grows(old, new))


def _possible_sizes(graph: Graph, size: Dim) -> list[Dim]:
    """Those of both arms, if it is a size that a branch decides."""
    for node in graph.binders:
        if isinstance(op := node.op, If) and str(size) in op.varying:
            i, axis = next((i, fact.shape.index(size)) for i, fact in enumerate(op.results) if size in fact.shape)
            return [x for arm in (op.then, op.otherwise) for x in _possible_sizes(arm, arm.outputs[i].shape[axis])]
    return [size]


def _symbols_of(graph: Graph, names: Iterable[str]) -> frozenset[str]:
    return dims.symbols_of(*(dim for name in names for dim in graph.fed[name].shape))


def _told(graph: Graph, pairs: Mapping[str, str]) -> frozenset[str]:
    """The symbols that the remaining feeds give values."""
    return _symbols_of(graph, graph.fed.keys() - pairs.values())


def _with_told_sizes(graph: Graph, pairs: Mapping[str, str], growing: frozenset[str]) -> Graph:
    """A cache's batch may have a label of its own, though the model takes it to equal that of the feeds."""
    told, values = _told(graph, pairs), dict[str, Dim]()
    untold = _symbols_of(graph, pairs.values()) - told - growing
    equal = [pair for g in graph.guards if g.exact for pair in ((g.left, g.right), (g.right, g.left))]
    while True:
        known = ((str(a), dims.substitute(b, values)) for a, b in equal if str(a) in untold and str(a) not in values)
        if not (found := {name: size for name, size in known if dims.symbols_of(size) <= told}):
            break
        values |= found
    if not values:
        return graph
    with graph.scope():
        named = zip(graph.input_names, graph.inputs, strict=True)
        inputs = [placeholder(name, substituted(wire.fact, values)) for name, wire in named]
    return replace(resized(graph, lambda dim: dims.substitute(dim, values), inputs=inputs), states=graph.states)


def _state(name: str, wire: Wire, kept: frozenset[str]) -> State:
    axes = tuple(axis for axis, dim in enumerate(wire.shape) if not kept.isdisjoint(dims.symbols_of(dim)))
    for dim in (wire.shape[axis] for axis in axes if str(wire.shape[axis]) not in kept):
        raise StreamError(f'cannot keep "{name}" as state: no feed tells its size {dim}. Give that axis one symbol.')
    return Cache(name, axes=axes) if axes else State(name)


def _fitted(result: Wire, output: str, entry: Wire, cache: str, following: Mapping[Dim, Dim]) -> Wire:
    """`following` has the next values of the sizes that the stream keeps."""
    reason = f'it is fed back to "{cache}", so it must keep the dtype and shape [{entry.fact}]'
    shape = [following.get(dim, dim) for dim in entry.shape]
    try:
        with scope.origin(output):
            if (result.dtype, result.rank) != (entry.dtype, entry.rank):
                raise ShapeError
            for new, old in zip(result.shape, shape, strict=True):
                scope.require_equal(new, old, reason)
            return result.reshape(shape)
    except ShapeError:
        raise StreamError(
            f'cannot feed "{output}" [{result.fact}] back to "{cache}" [{entry.fact}]: a state keeps its dtype, and '
            "its size on each axis that has no symbol of its own. Name an axis that grows with inputs={...}, "
            "or leave this pair out."
        ) from None
