"""The walk over a graph that batches it, and the table of rules, by operator class.

A wire of the new graph *has rows* if its rank is one more than that of the wire it stands for. Any other, such as a
weight, is shared by all rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeAlias, TypeVar

from rillet.graph import I64, Dim, Graph, Guard, Node, Validation, dims, scope
from rillet.graph.graph import ancestry, is_outside
from rillet.graph.streaming import ROWS
from rillet.ops import Measure, Wire, constant, emit, from_sizes, maximum, scan

ROW_COUNT = dims.symbol(ROWS)

Rule: TypeAlias = Callable[["Batcher", Node[Any], list[Wire]], Wire | Sequence[Wire] | None]
"""From a node and its new operands to its new outputs. None has the node run for one row after another."""
RuleT = TypeVar("RuleT", bound=Rule)

_RULES: dict[type, Rule] = {}


class Unbatchable(Exception):
    """Why the rows cannot share tensors."""


def batches(*op_types: type) -> Callable[[RuleT], RuleT]:
    def register(rule: RuleT) -> RuleT:
        _RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def has_rows(x: Wire, original: Wire) -> bool:
    return x.rank > original.rank


def with_rows(x: Wire, original: Wire) -> Wire:
    """A shared tensor is repeated for each row."""
    return x if has_rows(x, original) else x.broadcast_to((ROW_COUNT, *x.shape))


class Batcher:
    """Batches one graph into the current scope.

    A symbol that a `Measure` binds from a wire with rows, such as a stream's position, has another value in each row.
    So it becomes a vector, and so does every dim that mentions it.
    """

    def __init__(self, sizes: Mapping[str, Wire] | None = None) -> None:
        self.sizes = dict(sizes or {})
        """The vector of each symbol that differs between rows."""
        self._wires: dict[Wire, Wire] = {}
        self._ragged: set[Node[Any]] = set()
        """The nodes whose shapes mention such a symbol. They run row by row, with each node that reads them."""
        self._guards: Sequence[Guard] = ()
        self._unbound: set[str] = set()

    @property
    def _row_guards(self) -> list[Guard]:
        return [guard for guard in self._guards if self.differs(guard.left, guard.right)]

    def run(self, graph: Graph, inputs: Sequence[Wire]) -> list[Wire]:
        around, wires = scope.current_scope(), self._wires
        self._unbound, self._guards = set(graph.bound_symbols), graph.guards
        for guard in graph.guards:
            if self._unbound.isdisjoint(guard.symbols) and not self.differs(guard.left, guard.right):
                around.add_guard(guard)
        wires.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            if self._is_ragged(node):
                self._ragged.add(node)
            elif node.outputs[0] not in wires:
                with scope.origin(node.origin):
                    wires.update(zip(node.outputs, self._apply(node), strict=True))
                self._unbound.difference_update(node.op.binds)
        for guard in graph.guards:
            if not self.differs(guard.left, guard.right):
                around.add_guard(guard)
        for x in (x for x in graph.outputs if x not in wires):
            raise _differing(x.producer)
        return [wires[x] for x in graph.outputs]

    def run_body(self, body: Graph, inputs: Sequence[Wire]) -> list[Wire]:
        inner = Batcher(self.sizes)
        outputs = inner.run(body, inputs)
        if inner._row_guards:
            raise Unbatchable("a body checks a size of each row")
        return outputs

    def differs(self, *sizes: Dim) -> bool:
        return not dims.symbols_of(*sizes).isdisjoint(self.sizes)

    def vector(self, dim: Dim) -> Wire:
        """The value of a dim in each row, or its one value if it is the same in all."""
        if not self.differs(dim):
            return from_sizes([dim])
        terms = dims.terms_of(dim)
        products = (reduce(Wire.__mul__, map(self._atom, atoms), from_sizes([factor])) for atoms, factor in terms)
        return reduce(Wire.__add__, products)

    def _atom(self, atom: dims.Atom) -> Wire:
        match atom:
            case dims.Symbol(name):
                return self.sizes[name] if name in self.sizes else from_sizes([dims.from_atom(atom)])
            case dims.Ramp(argument):
                return maximum(self.vector(argument), 0)
            case dims.Floor(dividend, divisor):
                a, b = self.vector(dividend), maximum(self.vector(divisor), 1)
                return (a - a % b) / b

    def checked(self) -> Wire:
        """Guard that no row breaks a guard. Gives zeros that the graph must keep, or the guards would go."""
        total = constant(0, I64)
        for guard in self._row_guards:
            with scope.origin(guard.origin):
                slack, name = self.vector(guard.left - guard.right), scope.current_scope().fresh_name()
                is_broken = ~slack.equal(0) if guard.exact else slack < 0
                total += emit(Measure(name), is_broken.astype(I64).sum(0))
                scope.current_scope().add_guard(replace(guard, left=0, right=dims.symbol(name), exact=True))
        return total.broadcast_to((ROW_COUNT,))

    def _is_ragged(self, node: Node[Any]) -> bool:
        """Such a node is built again for each reader, so it must be free of effects."""
        if not self.differs(*(dim for x in node.outputs for dim in x.shape)):
            return False
        if node.op.binds or node.op.nested_graphs or is_outside(node.op):
            raise _differing(node)
        return True

    def _apply(self, node: Node[Any]) -> Sequence[Wire]:
        op, reads_ragged = node.op, not self._ragged.isdisjoint(x.producer for x in node.inputs)
        operands = [] if reads_ragged else [self._wires[x] for x in node.inputs]
        is_shared = node.symbols.isdisjoint(self.sizes) and not any(map(has_rows, operands, node.inputs))
        if is_shared and not reads_ragged and op.validation is not Validation.RANDOM:
            copy = node.rebuilt(operands, op)
            scope.current_scope().binders += [copy] * bool(op.binds)
            return copy.outputs
        if isinstance(op, Measure):
            self.sizes[op.symbol] = operands[0]
            return operands
        if op.binds:
            raise _differing(node)
        rule = None if reads_ragged else _RULES.get(type(op))
        found = rule(self, node, operands) if rule else None
        return self._row_by_row(node) if found is None else [found] if isinstance(found, Wire) else found

    def _row_by_row(self, last: Node[Any]) -> list[Wire]:
        """A scan over the rows, in whose body the symbols that differ are symbols again, under their guards."""
        nodes = [*ancestry(last.inputs, self._ragged.__contains__), last]
        names = sorted({name for node in nodes for name in node.symbols if name in self.sizes})
        foreign = self._unbound.union(self.sizes).difference(names)
        read = {x: self._wires[x] for node in nodes for x in node.inputs if x in self._wires}
        scanned = [x for x, new in read.items() if has_rows(new, x)]

        def step(_: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            for name, size in zip(names, items, strict=False):
                emit(Measure(name), size)
            for guard in self._row_guards:
                if foreign.isdisjoint(guard.symbols):
                    scope.current_scope().add_guard(guard)
            own = read | dict(zip(scanned, items[len(names) :], strict=True))
            for node in nodes:
                own.update(zip(node.outputs, node.rebuilt([own[x] for x in node.inputs], node.op).outputs, strict=True))
            return [], [own[x] for x in last.outputs]

        sequences = [*(self.sizes[name] for name in names), *(read[x] for x in scanned)]
        return scan(step, [], sequences, length=ROW_COUNT)[1]


def _differing(node: Node[Any]) -> Unbatchable:
    return Unbatchable(f'the shape of "{node.origin}" differs from stream to stream')
