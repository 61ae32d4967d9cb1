"""Rewriting: rules propose patches, and a worklist applies them, checked and numbered, until none is left."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from rillet.graph import dims, limits, scope
from rillet.graph.attributes import exact_key
from rillet.graph.errors import CompileError, ShapeError
from rillet.graph.graph import Graph, Node, Op, Replacement, Wire, ancestry, is_outside
from rillet.graph.traits import Validation

Rule: TypeAlias = Callable[[Node[Any]], Replacement]
RuleT = TypeVar("RuleT", bound=Rule)
Reader: TypeAlias = Node[Any] | None
"""None stands for whoever reads the graph's outputs."""

_MOST_SWEEPS = 20


@dataclass(frozen=True)
class Patch:
    """New wires for the outputs of one node."""

    number: int
    rule: str
    node: Node[Any]
    wires: tuple[Wire, ...]

    def __str__(self) -> str:
        return f'patch {self.number}, {self.rule} at "{self.node.origin}"'

    def check(self) -> None:
        """Refuse a patch that changes the facts. Sizes that differ in form, but may be equal, become guards."""
        before, after = ([wire.fact for wire in wires] for wires in (self.node.outputs, self.wires))
        try:
            if [(f.dtype, f.rank) for f in before] != [(f.dtype, f.rank) for f in after]:
                raise ShapeError
            for old, new in zip(before, after, strict=True):
                for old_dim, new_dim in zip(old.shape, new.shape, strict=True):
                    scope.require_equal(old_dim, new_dim, f"the rewrite {self.rule} takes two sizes to be equal")
        except ShapeError:
            raise CompileError(
                f"{self} turns {'; '.join(map(str, before))} into {'; '.join(map(str, after))}. "
                "This is a fault in that rewrite: please report it."
            ) from None


@dataclass
class Journal:
    """Names the patches applied. With a `limit` it allows no more than that, which bisects a wrong result."""

    limit: int | None = None
    entries: list[str] = field(default_factory=list)
    last_patch: Patch | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def is_full(self) -> bool:
        return self.limit is not None and len(self.entries) >= self.limit


@contextmanager
def journalling(journal: Journal) -> Iterator[Journal]:
    """Every table applied inside shares `journal`, so a stage can be bisected without knowing of it."""
    token = _journal.set(journal)
    try:
        yield journal
    finally:
        _journal.reset(token)


class Rules:
    """A table of rewrites by operator class. Use an instance as a decorator: `@rewrite(Transpose)`."""

    def __init__(self) -> None:
        self.table: dict[type, list[Rule]] = defaultdict(list)

    def __call__(self, *op_types: type) -> Callable[[RuleT], RuleT]:
        def register(rule: RuleT) -> RuleT:
            for op_type in op_types:
                self.table[op_type].append(rule)
            return rule

        return register

    def __iter__(self) -> Iterator[Rule]:
        return iter(dict.fromkeys(rule for rules in self.table.values() for rule in rules))

    def matching(self, op: Op) -> list[Rule]:
        """Rules for a base class come first, then in the order of registration."""
        return [rule for op_type in reversed(type(op).__mro__) for rule in self.table.get(op_type, ())]

    def apply(self, graph: Graph, journal: Journal | None = None, *, nested: bool = False) -> Graph:
        """Rewrite `graph` and the graphs inside it. Equal nodes are merged on the way."""
        journal = journal or _journal.get() or Journal()
        with limits.budgeted():
            for _ in range(_MOST_SWEEPS):
                before, graph = graph, _Sweep(self, graph, journal).run(nested)
                if graph is before:
                    break
        return graph


def readers_of(wire: Wire) -> Set[Reader]:
    """For rules: who reads `wire` now. Readers that the sweep has yet to reach still name their old inputs.

    Outside a sweep, as when an expansion is differentiated, anybody may.
    """
    sweep = _sweep.get(None)
    return sweep.readers.of[wire] if sweep else {None}


def has_one_reader(wire: Wire) -> bool:
    """For rules that would otherwise duplicate work."""
    return len(readers_of(wire)) <= 1


class _Readers:
    """Who reads each wire, kept exact as nodes are replaced. A node that nothing reads stops reading."""

    def __init__(self, graph: Graph) -> None:
        self.of: dict[Wire, set[Reader]] = defaultdict(set, {wire: set(nodes) for wire, nodes in graph.readers.items()})
        self._live = set(graph.nodes)
        for wire in graph.outputs:
            self.of[wire].add(None)

    def replace(self, node: Node[Any], inputs: Sequence[Wire], wires: Sequence[Wire]) -> None:
        """The readers of `node`, which has been reading `inputs`, read `wires` instead."""
        moved = [self.of.pop(wire, set()) for wire in node.outputs]
        for wire, readers in zip(wires, moved, strict=True):
            self.of[wire] |= readers
        self._revive(wire.producer for wire in wires if self._is_needed(wire.producer))
        pending = [(node, inputs)]
        while pending:
            unread, its_inputs = pending.pop()
            if unread in self._live and not self._is_needed(unread):
                self._live.remove(unread)
                for wire in its_inputs:
                    self.of[wire].discard(unread)
                    pending.append((wire.producer, wire.producer.inputs))

    def _is_needed(self, node: Node[Any]) -> bool:
        return any(map(self.of.__getitem__, node.outputs)) or bool(node.op.binds)

    def _revive(self, nodes: Iterable[Node[Any]]) -> None:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node not in self._live:
                self._live.add(node)
                for wire in node.inputs:
                    self.of[wire].add(node)
                    pending.append(wire.producer)


class _Sweep:
    """One pass over a graph. A node is settled once no rule applies to it, which is tried after its inputs are."""

    def __init__(self, rules: Rules, graph: Graph, journal: Journal) -> None:
        self.rules, self.graph, self.journal = rules, graph, journal
        self.readers = _Readers(graph)
        self._settled: dict[Wire, Wire] = {wire: wire for wire in graph.inputs}
        self._matching: dict[type, list[Rule]] = {}
        self._equal_nodes: dict[tuple[Hashable, tuple[Wire, ...]], Node[Any]] = {}

    def run(self, nested: bool) -> Graph:
        """The very same graph if nothing changes."""
        graph = self.graph
        token = _sweep.set(self)
        try:
            with graph.scope(nested=nested) as current:
                # A stack, not recursion: one patch may lead to another along the whole of a graph.
                stack = [iter(graph.nodes)]
                while stack:
                    node = next(stack[-1], None)
                    if node is None:
                        stack.pop()
                    elif node.outputs[0] not in self._settled:
                        stack.append(self._settle(node))
                current.binders[:] = {node.op.binds: node for node in current.binders}.values()
                own = {name for node in current.binders for name in node.op.binds if nested}
                outputs = [_keeping_outer_sizes(wire, self._settled[wire], own) for wire in graph.outputs]
                closed = Graph.close(graph.inputs, outputs)
        finally:
            _sweep.reset(token)
        if closed.outputs == graph.outputs and set(closed.binders) == set(graph.binders):
            return graph
        return dataclasses.replace(graph, outputs=closed.outputs, guards=closed.guards, binders=closed.binders)

    def _settle(self, old: Node[Any]) -> Iterator[Node[Any]]:
        """Find the final replacement of `old`. Yields the new nodes that the caller must settle before it resumes."""
        settled = self._settled
        inputs = tuple([settled[wire] for wire in old.inputs])
        equal = self._equal_nodes.get(key := (_merge_key(old.op), inputs))
        node = equal or old.rebuilt(inputs, self._with_bodies_rewritten(old.op))
        if node is not old:
            self.readers.replace(old, inputs, node.outputs)
        wires: Sequence[Wire] = node.outputs
        for wire in wires:  # a patch may build on the node that it replaces
            settled[wire] = wire
        if node.op.binds:
            scope.current_scope().binders.append(node)
        if not equal and (patch := self._find_patch(node)):
            self.readers.replace(node, inputs, patch.wires)
            yield from ancestry(patch.wires, lambda new: new.outputs[0] not in settled)
            wires = [settled[wire] for wire in patch.wires]
        elif node.op.validation is not Validation.RANDOM:
            self._equal_nodes[key] = node
        settled.update(zip(old.outputs, wires, strict=True))

    def _with_bodies_rewritten(self, op: Op) -> Op | None:
        if not op.nested_graphs:
            return None
        bodies = {label: self.rules.apply(body, self.journal, nested=True) for label, body in op.nested_graphs.items()}
        return None if bodies == op.nested_graphs else dataclasses.replace(op, **bodies)

    def _find_patch(self, node: Node[Any]) -> Patch | None:
        if self.journal.is_full:
            return None
        if (rules := self._matching.get(type(node.op))) is None:
            rules = self._matching[type(node.op)] = self.rules.matching(node.op)
        with scope.origin(node.origin):
            for rule in rules:
                if (found := rule(node)) is None:
                    continue
                wires = (found,) if isinstance(found, Wire) else tuple(found)
                if wires and wires != node.outputs:
                    patch = Patch(len(self.journal.entries), rule.__name__, node, wires)
                    patch.check()
                    self.journal.entries.append(str(patch))
                    self.journal.last_patch = patch
                    return dataclasses.replace(patch, wires=tuple(map(_keeping_fixed_sizes, node.outputs, wires)))
        return None


def _merge_key(op: Op) -> Hashable:
    """Equal only for operators that surely compute the same. It holds while `op` lives."""
    return exact_key(op) if is_outside(op) else op


def _keeping_fixed_sizes(old: Wire, new: Wire) -> Wire:
    """Readers may rely on a size being spelled as a number: only a literal 1 broadcasts."""
    lost = any(isinstance(a, int) and not isinstance(b, int) for a, b in zip(old.shape, new.shape, strict=True))
    return new.reshape(old.shape) if lost else new


def _keeping_outer_sizes(old: Wire, new: Wire, own: Set[str]) -> Wire:
    """Nothing outside a body knows its `own` symbols, so they must not take the place of a result's equal sizes."""
    pairs = zip(old.shape, new.shape, strict=True)
    shape = tuple(a if own.isdisjoint(dims.symbols_of(a)) and own & dims.symbols_of(b) else b for a, b in pairs)
    return new if shape == new.shape else new.reshape(shape)


_sweep: ContextVar[_Sweep] = ContextVar("sweep")
_journal: ContextVar[Journal | None] = ContextVar("journal", default=None)
