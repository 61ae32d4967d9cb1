"""A graph as numbered entries with facts, costs and times: what the terminal, the JSON and the page all show."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rillet.codegen.lower.fusion import fuse
from rillet.codegen.lower.lowering import computes_natively
from rillet.estimate.sizes import TRIPS
from rillet.graph import Dim, Fact, Graph, Input, Node, dims
from rillet.inspection.profile import KernelTime
from rillet.ops import Constant, Loop, Scan, ViewOp, Wire
from rillet.transforms.expansion import cost_of_node

_MOST_NAMED = 3


class Reference(NamedTuple):
    number: int
    slot: int

    def __str__(self) -> str:
        return f"%{self.number}" + (f".{self.slot}" if self.slot else "")


@dataclass(eq=False)
class Entry:
    """One node or, in a fused listing, the nodes of one kernel."""

    number: int
    nodes: Sequence[Node[Any]]
    inputs: list[Reference]
    facts: list[Fact]
    formula: Dim | None
    """Its operations in one run, over all the steps of the loops around it. Those of its bodies are left to them."""
    operations: int | None
    """The value of `formula`."""
    elements: int
    """How many it writes in one run."""
    graphs: dict[str, Listing] = field(default_factory=dict)
    seconds: float | None = None

    @property
    def operator(self) -> str:
        names = list(dict.fromkeys(node.op.name for node in self.nodes))
        return "+".join(names[:_MOST_NAMED]) + "+..." * (len(names) > _MOST_NAMED)

    @property
    def info(self) -> str:
        first, *others = (node.op for node in self.nodes)
        if others:
            return "; ".join(f"{op.name} {op.info}".strip() for op in (first, *others))
        return "" if isinstance(first, Input) else first.info

    @property
    def families(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(family for node in self.nodes for family in node.op.families))

    @property
    def is_canonic(self) -> bool:
        return all(node.op.is_canonic for node in self.nodes)

    @property
    def origins(self) -> tuple[str, ...]:
        names = (node.op.label if isinstance(node.op, Input) else node.origin for node in self.nodes)
        return tuple(filter(None, dict.fromkeys(names)))

    @property
    def kind(self) -> str:
        kinds = ("input", Input), ("constant", Constant), ("view", ViewOp)
        return next((name for name, kind in kinds if isinstance(self.nodes[0].op, kind)), "operator")

    def as_json(self) -> dict[str, object]:
        return {
            "id": self.number,
            "kind": self.kind,
            "operator": self.operator,
            "info": self.info,
            "families": self.families,
            "is_canonic": self.is_canonic,
            "names": self.origins,
            "inputs": self.inputs,
            "facts": [str(fact) for fact in self.facts],
            "flops": self.operations,
            "flops_formula": None if self.formula is None else str(self.formula),
            "time_us": None if self.seconds is None else round(self.seconds * 1e6, 3),
            "graphs": {label: body.as_json() for label, body in self.graphs.items()},
        }


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    outputs: list[tuple[str, Reference]]

    def walk(self) -> Iterator[Entry]:
        for entry in self.entries:
            yield entry
            for body in entry.graphs.values():
                yield from body.walk()

    def as_json(self) -> dict[str, object]:
        return {"nodes": [entry.as_json() for entry in self.entries], "outputs": dict(self.outputs)}


def list_graph(graph: Graph, sizes: Mapping[str, int], *, fused: bool) -> Listing:
    """`sizes` has a value for every symbol."""
    return _Lister(sizes, fused).listing(graph, 1)


class _Lister:
    def __init__(self, sizes: Mapping[str, int], fused: bool) -> None:
        self._sizes, self._fused, self._numbers = sizes, fused, itertools.count()

    def listing(self, graph: Graph, repeats: Dim) -> Listing:
        groups = fuse(graph, computes_natively) if self._fused else {}
        entries, reads, references = [], [], dict[Wire, Reference]()
        with graph.scope():
            for node in graph.nodes:
                if (group := groups.get(node)) and group.root is not node:
                    continue
                outputs = group.outputs if group else node.outputs
                entries.append(entry := self._entry(group.nodes if group else [node], outputs, repeats))
                reads.append(group.inputs if group else node.inputs)
                references.update((wire, Reference(entry.number, slot)) for slot, wire in enumerate(outputs))
        for entry, wires in zip(entries, reads, strict=True):  # a kernel may read a constant before its turn
            entry.inputs += [references[wire] for wire in wires]
        names = graph.output_names or [f"output {i}" for i in range(len(graph.outputs))]
        return Listing(entries, [(name, references[wire]) for name, wire in zip(names, graph.outputs, strict=True)])

    def _entry(self, nodes: Sequence[Node[Any]], outputs: Sequence[Wire], repeats: Dim) -> Entry:
        op, number, facts = nodes[0].op, next(self._numbers), [wire.fact for wire in outputs]
        costs = [cost_of_node(node) for node in nodes if not node.op.nested_graphs]
        formula = None if None in costs else dims.total(cost.operations for cost in costs if cost) * repeats
        operations = None if formula is None else self._value(formula)
        elements = self._value(dims.total(fact.size for fact in facts) * repeats)
        steps = op.length if isinstance(op, Scan) else dims.symbol(TRIPS) if isinstance(op, Loop) else 1
        bodies = {label: self.listing(body, repeats * steps) for label, body in op.nested_graphs.items()}
        return Entry(number, nodes, [], facts, formula, operations, elements, bodies)

    def _value(self, dim: Dim) -> int:
        return max(dims.value_of(dim, self._sizes), 0)


def share_out_times(listing: Listing, kernels: Iterable[KernelTime]) -> None:
    """A kernel knows only the file's names for its nodes. Entries of those names share its time by their work."""
    by_name, by_names = defaultdict(list), defaultdict(list)
    for entry in listing.walk():
        entry.seconds = 0.0
        if entry.kind in ("operator", "view"):
            by_names[entry.origins].append(entry)
            for name in entry.origins:
                by_name[name].append(entry)
    for kernel in kernels:
        named = by_names.get(kernel.nodes) or [*{entry: None for name in kernel.nodes for entry in by_name[name]}]
        chosen = [entry for entry in named if entry.kind == "operator"] or named  # a view costs only if it is copied
        weights = [1 + (entry.operations or 0) + entry.elements for entry in chosen]
        for entry, weight in zip(chosen, weights, strict=True):
            entry.seconds = (entry.seconds or 0) + kernel.seconds * weight / sum(weights)
