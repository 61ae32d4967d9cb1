"""What a graph costs on any machine, in terms of its symbols."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rillet.estimate.sizes import TRIPS, truth_of
from rillet.graph import BOOL, I64, Cost, Dim, Graph, Input, Node, dims
from rillet.ops import Broadcast, Constant, Elementwise, If, Loop, Reduction, Scan, Slice, ViewOp, Window, Wire
from rillet.ops.blocks import BlockProduct
from rillet.transforms.expansion import states_its_cost


@dataclass(frozen=True)
class Counts:
    """Each is an integer, an expression in the model's sizes, or None where it is not known."""

    adds: Dim | None
    muls: Dim | None
    compares: Dim | None
    divides: Dim | None
    flops: Dim | None
    """The sum of adds, muls, compares and divides."""
    bytes: Dim | None
    """The bytes that would be read and written if no operators were fused."""
    parameters: int


@dataclass(frozen=True)
class ModelCost(Counts):
    peak_activation_bytes: Dim
    state_bytes: Dim
    nodes: Mapping[str, Counts]
    """By the names in the model's file, in the order in which they run."""
    unknown: tuple[str, ...]
    """The nodes whose cost is not known, which leave the totals unknown too."""
    known: Counts
    """The totals of all other nodes."""

    def __repr__(self) -> str:
        names = "flops", "bytes", "parameters", "peak_activation_bytes", "state_bytes", "unknown"
        return f"<cost {', '.join(f'{name}={getattr(self, name)}' for name in names)}>"


def cost_of(graph: Graph, sizes: Mapping[str, int]) -> ModelCost:
    costs: dict[str, list[Cost | None]] = defaultdict(list)
    for name, cost in _costs(graph, sizes):
        costs[name].append(cost)
    parameters = _parameters(graph)
    nodes = {name: _counts(costs[name], parameters.get(name, 0)) for name in {**costs, **parameters}}
    every, total = [cost for found in costs.values() for cost in found], sum(parameters.values())
    return ModelCost(
        **vars(_counts(every, total)),
        peak_activation_bytes=_peak(graph, sizes, counts_inputs=True),
        state_bytes=dims.total(_bytes(wire, sizes) for _, wire, _ in graph.carried),
        nodes=nodes,
        unknown=tuple(name for name, counts in nodes.items() if counts.flops is None),
        known=_counts(filter(None, every), total),
    )


def _counts(costs: Iterable[Cost | None], parameters: int) -> Counts:
    total = _total(costs)
    if total is None:
        return Counts(None, None, None, None, None, None, parameters)
    return Counts(total.adds, total.muls, total.compares, total.divides, total.operations, total.bytes, parameters)


def _total(costs: Iterable[Cost | None]) -> Cost | None:
    costs = list(costs)
    return None if None in costs else sum(filter(None, costs), Cost())


def _costs(graph: Graph, sizes: Mapping[str, int]) -> Iterator[tuple[str, Cost | None]]:
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Scan | Loop):
            trips = dims.substitute(op.length if isinstance(op, Scan) else dims.symbol(TRIPS), sizes)
            yield from ((name, cost and cost * trips) for name, cost in _costs(op.body, sizes))
        elif isinstance(op, If):
            if (taken := truth_of(node.inputs[0], sizes)) is not None:
                yield from _costs(op.then if taken else op.otherwise, sizes)
            else:
                yield from _dearer(node.origin, [list(_costs(branch, sizes)) for branch in (op.then, op.otherwise)])
        elif "body" in op.nested_graphs and not states_its_cost(node):  # a function is one node to its user
            yield node.origin, _total(cost for _, cost in _costs(op.nested_graphs["body"], sizes))
        elif not isinstance(op, Input | Constant | ViewOp):
            with graph.scope():
                cost = op.cost(node.input_facts)
            if cost and isinstance(op, Elementwise | Reduction):
                cost += Cost(bytes=dims.total(_bytes(_stored(wire), {}) - _bytes(wire, {}) for wire in node.inputs))
            yield node.origin, cost and Cost(*(dims.substitute(count, sizes) for count in vars(cost).values()))


def _dearer(name: str, branches: list[list[tuple[str, Cost | None]]]) -> list[tuple[str, Cost | None]]:
    """If the sizes do not tell which branch that is, the larger of each count."""
    a, b = (_total(cost for _, cost in branch) for branch in branches)
    if a is None or b is None:
        return branches[a is not None]
    gap = a.operations - b.operations
    if dims.lower_bound(gap) >= 0 or dims.upper_bound(gap) <= 0:
        return branches[dims.lower_bound(gap) < 0]
    return [(name, Cost(*map(dims.maximum, vars(a).values(), vars(b).values())))]


def _views_behind(wire: Wire) -> Iterator[Wire]:
    """The wire, and each wire that it is a view of."""
    yield wire
    while isinstance(wire.producer.op, ViewOp):
        yield (wire := wire.producer.inputs[0])


def _stored(wire: Wire) -> Wire:
    """What is really read for a view that repeats elements."""
    for view in _views_behind(wire):
        op = view.producer.op
        if isinstance(op, Slice) and not isinstance(view.producer.inputs[0].producer.op, Window):
            break
        if isinstance(op, Broadcast) or (isinstance(op, Window) and dims.upper_bound(op.size) > op.stride):
            wire = view.producer.inputs[0]
    return wire


def _bytes(wire: Wire, sizes: Mapping[str, int]) -> Dim:
    return dims.substitute(wire.fact.size * wire.dtype.itemsize, sizes)


def _parameters(graph: Graph) -> dict[str, int]:
    """Each constant counts once, for the first node that uses it. Indices, masks and single numbers do not."""
    found: dict[str, int] = defaultdict(int)
    seen = set()
    for node in graph.walk():
        for wire in () if isinstance(node.op, ViewOp) else node.inputs:
            *_, source = _views_behind(wire)
            if isinstance(op := source.producer.op, Constant) and op not in seen and wire.dtype not in (I64, BOOL):
                seen.add(op)
                count = math.prod(size for size, step in zip(op.value.shape, op.value.strides, strict=True) if step)
                count *= 2 if isinstance(node.op, BlockProduct) and wire is node.inputs[1] else 1  # two to a byte
                found[node.origin] += count if count > 1 else 0
    return {name: count for name, count in found.items() if count}


def _peak(graph: Graph, sizes: Mapping[str, int], *, counts_inputs: bool) -> Dim:
    """The most that is alive while one node runs. A view keeps its source alive, and state is counted apart."""
    last_use: dict[Wire, Node[Any] | None] = {}
    for reader, wires in [*((node, node.outputs + node.inputs) for node in graph.nodes), (None, graph.outputs)]:
        for wire in wires:
            *_, source = _views_behind(wire)
            last_use[source] = reader
    given = set(graph.inputs[len(graph.inputs) - len(graph.states) :] if counts_inputs else graph.inputs)
    given.update(new for _, _, new in graph.carried)
    dying = defaultdict(list)
    alive = dims.total(_bytes(wire, sizes) for wire in graph.inputs if wire not in given)
    moments = [alive]
    for node in graph.nodes:
        for wire in () if isinstance(node.op, Constant | ViewOp) else node.outputs:
            if wire not in given:
                dying[last_use[wire]].append(size := _bytes(wire, sizes))
                alive += 0 if isinstance(node.op, Input) else size
        inside = [_peak(body, sizes, counts_inputs=False) for body in node.op.nested_graphs.values()]
        moments.append(alive + _largest([0, *inside]))
        alive -= dims.total(dying.pop(node, ()))
    return _largest(moments)


def _largest(candidates: Sequence[Dim]) -> Dim:
    kept: list[Dim] = []
    for dim in dict.fromkeys(candidates):
        if not any(dims.lower_bound(other - dim) >= 0 for other in kept):
            kept = [other for other in kept if dims.lower_bound(dim - other) < 0] + [dim]
    while len(kept) > 1:  # in pairs, since each maximum repeats its operands
        kept = [*kept[2:], dims.maximum(*kept[:2])]
    return kept[0]
