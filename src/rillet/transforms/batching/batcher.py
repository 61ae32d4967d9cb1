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
from rillet.graph.streaming import ROWS
from rillet.ops import Measure, Wire, constant, emit, emit_all, from_sizes, maximum, scan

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
        self._guards: list[Guard] = []
        """Those that mention such a symbol."""

    def run(self, graph: Graph, inputs: Sequence[Wire]) -> list[Wire]:
        around, unsettled = scope.current_scope(), graph.bound_symbols.union(self.sizes)
        for guard in graph.guards:
            if unsettled.isdisjoint(guard.symbols):
                around.add_guard(guard)
        wires = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            if node.outputs[0] not in wires:
                with scope.origin(node.origin):
                    wires.update(zip(node.outputs, self._apply(node, [wires[x] for x in node.inputs]), strict=True))
        for guard in graph.guards:
            self._guards.append(guard) if self.differs(guard.left, guard.right) else around.add_guard(guard)
        return [wires[x] for x in graph.outputs]

    def run_body(self, body: Graph, inputs: Sequence[Wire]) -> list[Wire]:
        inner = Batcher(self.sizes)
        outputs = inner.run(body, inputs)
        if inner._guards:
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
        for guard in self._guards:
            with scope.origin(guard.origin):
                slack, name = self.vector(guard.left - guard.right), scope.current_scope().fresh_name()
                is_broken = ~slack.equal(0) if guard.exact else slack < 0
                total += emit(Measure(name), is_broken.astype(I64).sum(0))
                scope.current_scope().add_guard(replace(guard, left=0, right=dims.symbol(name), exact=True))
        return total.broadcast_to((ROW_COUNT,))

    def _apply(self, node: Node[Any], operands: list[Wire]) -> Sequence[Wire]:
        op = node.op
        is_shared = node.symbols.isdisjoint(self.sizes) and not any(map(has_rows, operands, node.inputs))
        if is_shared and op.validation is not Validation.RANDOM:
            copy = node.rebuilt(operands, op)
            scope.current_scope().binders += [copy] * bool(op.binds)
            return copy.outputs
        if isinstance(op, Measure):
            self.sizes[op.symbol] = operands[0]
            return operands
        if op.binds or self.differs(*(dim for x in node.outputs for dim in x.shape)):
            raise Unbatchable(f'the shape of "{node.origin}" differs from stream to stream')
        rule = _RULES.get(type(op))
        found = rule(self, node, operands) if rule else None
        return self._row_by_row(node, operands) if found is None else [found] if isinstance(found, Wire) else found

    def _row_by_row(self, node: Node[Any], operands: list[Wire]) -> list[Wire]:
        """A scan over the rows, in whose body the symbols that differ are symbols again."""
        names = sorted(node.symbols.intersection(self.sizes))
        scanned = [i for i, x in enumerate(operands) if has_rows(x, node.inputs[i])]

        def step(_: list[Wire], items: list[Wire]) -> tuple[list[Wire], Sequence[Wire]]:
            for name, size in zip(names, items, strict=False):
                emit(Measure(name), size)
            own = dict(zip(scanned, items[len(names) :], strict=True))
            return [], emit_all(node.op, *(own.get(i, x) for i, x in enumerate(operands)))

        sequences = [*(self.sizes[name] for name in names), *(operands[i] for i in scanned)]
        return scan(step, [], sequences, length=ROW_COUNT)[1]
