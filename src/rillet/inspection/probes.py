"""Finding the first node that differs, given another engine's inner tensors.

NumPy goes on from the other engine's value after each tensor that it checks. So no error accumulates, and random
operators need not agree.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from rillet.codegen.lower.fusion import fuse
from rillet.codegen.lower.lowering import computes_natively
from rillet.codegen.options import Options
from rillet.graph import I64, Array, Fact, Graph, Input, Journal, Node, Op, State, Validation, ancestry
from rillet.graph.patches import journalling
from rillet.inspection import engines
from rillet.inspection.engines import Tensors
from rillet.inspection.tolerances import Gap, leeways, measure_gap
from rillet.ops import Concat, Constant, Delay, Iota, Sizes, ViewOp, Wire, placeholder
from rillet.ops.wire import new_node

Observed: TypeAlias = Sequence[Mapping[Wire, Array]]
"""Another engine's values, for each call."""


@dataclass
class Difference(Exception):
    wire: Wire
    gap: Gap
    origins: tuple[str, ...]
    """The nodes between `wire` and the last tensors that were checked."""
    call: int


@dataclass(frozen=True)
class _Probe(Op):
    """Its output is what `visit` makes of its inputs, and is like the first of them."""

    visit: Callable[..., Array] = field(repr=False)

    @property
    def validation(self) -> Validation:
        return Validation.RANDOM

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return inputs[:1]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [self.visit(*inputs)]


def _replayed(graph: Graph, watched: Container[Wire], probe: Callable[[Wire, Wire], Wire]) -> Graph:
    """Every node is made again, so that each probe runs straight after the node that it watches."""

    def build(node: Node[Any], operands: list[Wire]) -> list[Wire]:
        made = node.rebuilt(operands, node.op)
        binders.extend([made] if node.op.binds else [])
        return [probe(old, new) if old in watched else new for old, new in zip(node.outputs, made.outputs, strict=True)]

    binders: list[Node[Any]] = []
    with graph.scope():
        outputs = graph.replay(graph.inputs, build)
    return replace(graph, outputs=tuple(outputs), binders=tuple(binders))


def first_difference(
    graph: Graph, feeds: Tensors, observed: Observed, *, rewritten: bool, accumulating: bool = False
) -> Difference | None:
    """With `accumulating`, NumPy keeps to its own values, which shows where the two have drifted too far."""
    watched, call = observed[0].keys(), 0
    allowed = leeways(graph, rewritten=rewritten, shared=watched)
    drifting = leeways(graph, rewritten=rewritten) if accumulating else allowed

    def check(wire: Wire, own: Array) -> Array:
        theirs = observed[call].get(wire, own) if call < len(observed) else own
        gap = measure_gap(theirs, own, drifting[wire].tolerance(wire))
        is_excused = allowed[wire].is_random or not gap.beyond or (not accumulating and allowed[wire].excuses(gap))
        if not is_excused:
            raise Difference(wire, gap, _origins_since(wire, watched), call)
        keeps_own = (accumulating and not allowed[wire].is_random) or theirs.shape != own.shape
        return own if keeps_own else theirs.astype(own.dtype, copy=False)

    probed = _replayed(graph, watched, lambda old, new: new_node(_Probe(partial(check, old)), new).output)
    try:
        for _ in engines.calls(probed, feeds):
            call += 1
    except Difference as difference:
        return difference
    return None


def _origins_since(wire: Wire, watched: Collection[Wire]) -> tuple[str, ...]:
    def is_unchecked(node: Node[Any]) -> bool:
        return node is wire.producer or (bool(node.inputs) and not any(output in watched for output in node.outputs))

    return tuple(dict.fromkeys(node.origin for node in ancestry([wire], is_unchecked)))


def observe_kernels(graph: Graph, feeds: Tensors, options: Options) -> tuple[Observed, Tensors]:
    """What each kernel of a prepared graph wrote, and the outputs of that run.

    Only tensors that are in memory anyway are watched, so the kernels stay fused as they were. A host operator
    copies each from where it lies, which keeps its layout too. A count of the calls, as state, links those operators.
    """
    observed: dict[int, dict[Wire, Array]] = defaultdict(dict)
    counter = State("#calls")
    count = first = placeholder(counter.input_name, Fact(I64, ()))

    def record(wire: Wire, call: Array, value: Array) -> Array:
        observed[int(call)][wire] = value.copy()
        return call

    def probe(old: Wire, new: Wire) -> Wire:
        nonlocal count
        count = new_node(_Probe(partial(record, old)), count, new).output
        return new

    probed = _replayed(graph, set(_written(graph)), probe)
    probed = replace(
        probed,
        inputs=(*probed.inputs, first),
        outputs=(*probed.outputs, count + 1),
        output_names=(*probed.output_names, counter.output_name),
        states=(*probed.states, counter),
    )
    with journalling(Journal(limit=0)):  # it is prepared already
        program = engines.program_of(probed, options)
    outputs = engines.run(program, graph.pulsing, feeds)
    return [observed[call] for call in range(max(observed, default=0) + 1)], outputs


def _written(graph: Graph) -> Iterator[Wire]:
    groups = fuse(graph, computes_natively)
    for node in graph.nodes:
        if node in groups:
            yield from groups[node].outputs
        elif not isinstance(node.op, Input | Constant | Sizes | Iota | ViewOp | Concat | Delay):
            yield from node.outputs
    yield from graph.results.values()
