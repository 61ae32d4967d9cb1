"""The IR: a `Graph` is made of `Node`s, each of which applies an `Op` to `Wire`s.

The four share a module because each is defined by the others: an operator may hold graphs, and rewrite its own node.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from abc import ABCMeta, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

import numpy as np

from rillet.graph import dims, limits, scope
from rillet.graph.attributes import substituted, symbols_in
from rillet.graph.errors import InputError, ShapeError
from rillet.graph.facts import Array, Fact, solve_sizes
from rillet.graph.methods import TensorMethods
from rillet.graph.native import CFunction
from rillet.graph.scope import Guard, Scope, current_scope
from rillet.graph.streaming import Cache, Pulsing, State
from rillet.graph.traits import Axes, Cost, Validation, least_exact

Replacement: TypeAlias = "Wire | Sequence[Wire] | None"
"""What a rewrite gives: new wires for a node's outputs, or None to leave the node as it is."""
OpT_co = TypeVar("OpT_co", bound="Op", covariant=True)

_serials = itertools.count()


def next_serial() -> int:
    """A number above that of every node made so far, and under that of every later one."""
    return next(_serials)


class _OpType(ABCMeta):
    """Operators have no virtual subclasses, and `ABCMeta` makes every `isinstance` that fails look for them."""

    __instancecheck__ = type.__instancecheck__


@dataclass(frozen=True)
class Op(metaclass=_OpType):
    """An operator. Subclasses are frozen dataclasses, and equal operators on equal inputs merge.

    It says what the operator means. What a stage does with it is registered in that stage.
    """

    families: ClassVar[tuple[str, ...]] = ()
    is_canonic: ClassVar[bool] = True
    is_foldable: ClassVar[bool] = True
    """Whether constant inputs should make it a constant."""
    overlaps: ClassVar[bool] = False
    """Whether its output is a view that repeats input elements, as sliding windows do. That is never stored."""
    is_wrapper: ClassVar[bool] = False
    """Whether rillet has put it around an operator from outside."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def info(self) -> str:
        """The attributes, for dumps."""
        shown = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self) if field.repr)
        return " ".join(f"{name}={value}" for name, value in shown)

    @property
    def validation(self) -> Validation:
        return Validation.EXACT

    @property
    def nested_graphs(self) -> Mapping[str, Graph]:
        """The bodies, each under the name of the field that holds it."""
        return {}

    @property
    def binds(self) -> tuple[str, ...]:
        """The symbols that get their values when this operator runs."""
        return ()

    @abstractmethod
    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        """Validate the inputs' dtypes and shapes, and give the outputs'."""

    @abstractmethod
    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Plain NumPy. Symbols in attributes have been replaced by their values."""

    def eval_sizes(self, inputs: Sequence[Array]) -> Sequence[Array] | None:
        """`eval` on object arrays of dims, where the operator can do that."""
        return None

    def bound_sizes(self, outputs: Sequence[Array]) -> Sequence[int]:
        """The values of `binds`, given what `eval` returned."""
        return ()

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        """What each output axis reads. The default, everything, is always safe."""
        return [[()] * fact.rank for fact in self.facts(inputs)]

    def cost(self, inputs: Sequence[Fact]) -> Cost | None:
        """None when it is not known."""
        return None

    def declutter(self, node: Node[Self]) -> Replacement:
        """Wires that say the same with simpler operators, if there are any."""
        return None

    def expand(self, node: Node[Self]) -> Replacement:
        """Like `declutter`, but asked only by a stage that has no use for the node whole."""
        return None

    def free_symbols(self) -> frozenset[str]:
        """The symbols that the attributes mention, and that something else must bind."""
        found = symbols_in(tuple([getattr(self, name) for name in _field_names(type(self))]))
        for graph in self.nested_graphs.values():
            found |= graph.free_symbols
        return found and found.difference(self.binds)

    def with_sizes(self, sizes: Mapping[str, int]) -> Self:
        """This operator with the values of its free symbols filled in."""
        sizes = {name: sizes[name] for name in self.free_symbols() if name in sizes}
        if not sizes:
            return self
        changes = {field.name: substituted(getattr(self, field.name), sizes) for field in dataclasses.fields(self)}
        changes |= {label: graph.with_sizes(sizes) for label, graph in self.nested_graphs.items()}
        return dataclasses.replace(self, **changes)


@lru_cache(maxsize=256)
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def is_outside(op: Op) -> bool:
    """Whether the operator is defined outside rillet. Then neither its `==` nor its `eval` is trusted."""
    return op.is_wrapper or not type(op).__module__.startswith("rillet.")


def hook(op: Op, name: str) -> Callable[..., Any] | None:
    """One of the methods that `Op` itself leaves out, so that a subclass may use the name for a field."""
    method = getattr(op, name, None)
    return method if callable(method) else None


def native_body(node: Node[Any]) -> CFunction | None:
    """The C function that its operator has for these inputs."""
    native = hook(node.op, "native")
    with scope.origin(node.origin):
        body = native(node.input_facts) if native else None
        if not isinstance(body, CFunction | None):
            raise scope.refuse(f"the native body of {node.op.name} must be an extend.CFunction or None, not {body!r}")
    return body


class Wire(TensorMethods):
    """One output of a node. `==` is identity, so that wires can be keys. `equal` compares elements."""

    __slots__ = ("fact", "producer", "slot")

    def __init__(self, producer: Node[Op], slot: int, fact: Fact) -> None:
        self.producer = producer
        self.slot = slot
        self.fact = fact

    def __repr__(self) -> str:
        return f"<{self.producer.op.name} {self.fact}>"


class Node(Generic[OpT_co]):
    """An operator applied to wires. Nodes are immutable, so graphs share them freely."""

    def __init__(self, op: OpT_co, inputs: Sequence[Wire], wire_type: type[Wire]) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.origin = scope.current_origin()
        """The name, in the user's model, of the node that this one comes from."""
        self.serial = next_serial()
        self.depth: int = 1
        self._symbols: frozenset[str] | None = None
        given = []
        for wire in self.inputs:
            given.append(wire.fact)
            if wire.producer.depth >= self.depth:
                self.depth = wire.producer.depth + 1
        facts = op.facts(given)
        limits.budget().admit(self.origin, given, facts, overlaps=op.overlaps)
        self.outputs = tuple([wire_type(self, slot, fact) for slot, fact in enumerate(facts)])

    def __repr__(self) -> str:
        return f'<{self.op.name} {self.op.info} from "{self.origin}">'

    @property
    def input_facts(self) -> list[Fact]:
        return [wire.fact for wire in self.inputs]

    @property
    def output(self) -> Wire:
        (only,) = self.outputs
        return only

    @property
    def symbols(self) -> frozenset[str]:
        """The symbols that must have values before this node can run."""
        if self._symbols is None:
            shapes = dims.symbols_of(*[dim for wire in self.outputs for dim in wire.fact.shape])
            self._symbols = shapes.difference(self.op.binds) | self.op.free_symbols()
        return self._symbols

    def rebuilt(self, inputs: Sequence[Wire], op: Op | None = None) -> Node[Any]:
        """A node of the same origin on other inputs; this very node if nothing differs."""
        if op is None and tuple(inputs) == self.inputs:
            return self
        with scope.origin(self.origin):
            node = Node(op or self.op, inputs, type(self.outputs[0]))
        if op is None and len(node.outputs) == 1 == len(self.outputs) and node.output.shape == self.output.shape:
            node._symbols = self._symbols
        return node


@dataclass(frozen=True, eq=False)
class Input(Op):
    """Where a value enters a graph."""

    label: str
    fact: Fact

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return [self.fact]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        raise AssertionError(f'"{self.label}" is not an input of the graph that reads it')

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        return Cost()


def ancestry(wires: Iterable[Wire], within: Callable[[Node[Any]], bool] = lambda node: True) -> list[Node[Any]]:
    """The nodes that `wires` are computed by, as far back as `within` holds, oldest first."""
    found = set()
    pending = [wire.producer for wire in wires]
    while pending:
        node = pending.pop()
        if node not in found and within(node):
            found.add(node)
            pending += [wire.producer for wire in node.inputs]
    return sorted(found, key=lambda node: node.serial)


@dataclass(frozen=True, eq=False)
class Graph:
    """Inputs, outputs, and the nodes that the outputs need, so dead code never exists. It is immutable."""

    inputs: tuple[Wire, ...]
    outputs: tuple[Wire, ...]
    output_names: tuple[str, ...] = ()
    guards: tuple[Guard, ...] = ()
    binders: tuple[Node[Any], ...] = ()
    """Nodes that give symbols their values. A node that mentions such a symbol needs its binder."""
    given_sizes: Mapping[str, int] = field(default_factory=dict)
    """Values of an enclosing graph's symbols, for `evaluate`."""
    states: tuple[State, ...] = ()
    """The last inputs, whose next values are the last outputs, in this order."""
    pulsing: Pulsing | None = None
    bursts: Mapping[int, Graph] = field(default_factory=dict, repr=False)
    """Of a pulsed graph, versions that take so many pulses at once, with the same states."""

    @classmethod
    def close(cls, inputs: Sequence[Wire], outputs: Sequence[Wire] | Mapping[str, Wire]) -> Graph:
        """The graph built in the current scope."""
        scope = current_scope()
        names, wires = (tuple(outputs), outputs.values()) if isinstance(outputs, Mapping) else ((), outputs)
        graph = cls(tuple(inputs), tuple(wires), names, tuple(scope.guards.values()), tuple(scope.binders))
        if not graph.binders:
            return graph
        live = set(graph.nodes)
        unbound = {name for node in graph.binders if node not in live for name in node.op.binds}
        guards = tuple(guard for guard in graph.guards if unbound.isdisjoint(guard.symbols))
        return dataclasses.replace(graph, guards=guards, binders=tuple(n for n in graph.binders if n in live))

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(wire.producer.op.label for wire in self.inputs if isinstance(wire.producer.op, Input))

    @property
    def fed(self) -> dict[str, Wire]:
        """The inputs that are not state."""
        return dict(zip(self.input_names, self.inputs[: len(self.inputs) - len(self.states)], strict=False))

    @property
    def results(self) -> dict[str, Wire]:
        """The outputs that are not state."""
        return dict(zip(self.output_names, self.outputs[: len(self.outputs) - len(self.states)], strict=False))

    @property
    def carried(self) -> list[tuple[State, Wire, Wire]]:
        """Each state, with its input and its output."""
        inputs, outputs = (wires[len(wires) - len(self.states) :] for wires in (self.inputs, self.outputs))
        return list(zip(self.states, inputs, outputs, strict=True))

    @cached_property
    def nodes(self) -> list[Node[Any]]:
        """In an order that can run, and as near as possible to the order in which they were made."""
        binder_of = {name: node for node in self.binders for name in node.op.binds}
        if not binder_of:
            return ancestry(self.inputs + self.outputs)
        waiting: dict[Node[Any], int] = {}
        followers = defaultdict(list)
        pending = [wire.producer for wire in self.inputs + self.outputs]
        while pending:
            node = pending.pop()
            if node not in waiting:
                needs = {wire.producer for wire in node.inputs}
                for name in node.symbols:
                    if name in binder_of:
                        needs.add(binder_of[name])
                waiting[node] = len(needs)
                pending += needs
                for need in needs:
                    followers[need].append(node)
        ready = sorted((node.serial, node) for node, count in waiting.items() if not count)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for node in followers[order[-1]]:
                waiting[node] -= 1
                if not waiting[node]:
                    heapq.heappush(ready, (node.serial, node))
        assert len(order) == len(waiting), "a size depends on itself"
        return order

    @cached_property
    def readers(self) -> Mapping[Wire, list[Node[Any]]]:
        """The nodes that read each wire, in order, each once."""
        readers: dict[Wire, list[Node[Any]]] = {wire: [] for node in self.nodes for wire in node.outputs}
        for node in self.nodes:
            for wire in dict.fromkeys(node.inputs):
                readers[wire].append(node)
        return readers

    @property
    def bound_symbols(self) -> frozenset[str]:
        """The symbols that get their values while this graph runs."""
        return frozenset(name for node in self.binders for name in node.op.binds)

    @cached_property
    def free_symbols(self) -> frozenset[str]:
        """The symbols that no node of this graph binds."""
        mentioned = frozenset[str]().union(*(n.symbols for n in self.nodes), *(g.symbols for g in self.guards))
        return mentioned - self.bound_symbols

    @cached_property
    def validation(self) -> Validation:
        return least_exact({node.op.validation for node in self.nodes})

    def walk(self) -> Iterator[Node[Any]]:
        """Every node, those of nested graphs too."""
        for node in self.nodes:
            yield node
            for body in node.op.nested_graphs.values():
                yield from body.walk()

    def scope(self, *, nested: bool = False) -> Scope:
        """A scope in which to build this graph's successor."""
        return Scope(self.guards, nested=nested)

    def cost(self) -> Cost | None:
        with self.scope():
            costs = [node.op.cost(node.input_facts) for node in self.nodes]
        return None if None in costs else sum(costs, Cost())

    def replay(
        self, inputs: Sequence[Wire], build: Callable[[Node[Any], list[Wire]], Sequence[Wire]] | None = None
    ) -> list[Wire]:
        """Copy this graph into the current scope, reading `inputs`. `build` may make each node differently."""
        scope = current_scope()
        for guard in self.guards:
            scope.add_guard(guard)
        wires, bound = dict(zip(self.inputs, inputs, strict=True)), self.bound_symbols
        for node in self.nodes:
            if node.outputs[0] not in wires:
                operands = [wires[wire] for wire in node.inputs]
                outputs = build(node, operands) if build else node.rebuilt(operands).outputs
                if bound and outputs[0].producer is node and bound & node.symbols:
                    outputs = node.rebuilt(operands, node.op).outputs  # shared, it would seem older than its binder
                wires.update(zip(node.outputs, outputs, strict=True))
                if node.op.binds and outputs[0].producer not in scope.binders:
                    scope.binders.append(outputs[0].producer)
        return [wires[wire] for wire in self.outputs]

    def with_sizes(self, sizes: Mapping[str, int]) -> Graph:
        return dataclasses.replace(self, given_sizes={**self.given_sizes, **sizes})

    def sizes_of(self, feeds: Mapping[str, Array]) -> dict[str, int]:
        """The values that the shapes of `feeds` give to the inputs' symbols."""
        return solve_sizes((name, wire.shape, feeds[name].shape) for name, wire in self.fed.items())

    def check_feeds(self, feeds: Mapping[str, Array]) -> None:
        """Raise `InputError` if the shapes of `feeds` do not fit the inputs, or break a guard."""
        _check_guards(self.guards, self.sizes_of(feeds))

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        """Run in NumPy: the oracle for generated code."""
        shapes = zip(self.input_names, self.inputs, inputs, strict=True)
        sizes = solve_sizes(((name, wire.fact.shape, x.shape) for name, wire, x in shapes), self.given_sizes)
        unchecked = _check_guards(self.guards, sizes)
        values, kept = dict(zip(self.inputs, inputs, strict=True)), {*self.inputs, *self.outputs}
        for node in self.nodes:
            if node.outputs[0] in values:
                continue
            results = evaluate_node(node, [values[wire] for wire in node.inputs], sizes)
            values.update(zip(node.outputs, results, strict=True))
            if node.op.binds:
                sizes.update(zip(node.op.binds, node.op.bound_sizes(results), strict=True))
                unchecked = _check_guards(unchecked, sizes)
            for wire in set(node.inputs) - kept:
                if self.readers[wire][-1] is node:
                    del values[wire]
        return [values[wire] for wire in self.outputs]


def evaluate_node(node: Node[Any], inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
    """Operators report an index out of range as `IndexError`; here it gets the node's name."""
    try:
        with np.errstate(all="ignore"):
            results = (node.op.with_sizes(sizes) if sizes else node.op).eval(inputs)
    except IndexError as error:
        raise InputError(f'"{node.origin}": {error}.') from None
    return _checked_results(node, results, sizes) if is_outside(node.op) else list(map(np.asarray, results))


def _checked_results(node: Node[Any], results: object, sizes: Mapping[str, int]) -> list[Array]:
    """The results of a user's `eval`, checked against the facts that its operator declared."""
    op = node.op
    if not isinstance(results, Iterable) or isinstance(results, np.ndarray):
        raise ShapeError(f'"{node.origin}": the eval of {op.name} must give a list, with an array for each output.')
    arrays = list(map(np.asarray, results))
    if op.binds and len(arrays) == len(node.outputs):
        sizes = {**sizes, **dict(zip(op.binds, op.bound_sizes(arrays), strict=True))}
    given = [Fact(x.dtype, x.shape) for x in arrays]
    expected = [Fact(wire.dtype, tuple(dims.substitute(dim, sizes) for dim in wire.shape)) for wire in node.outputs]
    if given != expected:
        actual, declared = (" and ".join(f"[{fact}]" for fact in facts) for facts in (given, expected))
        raise ShapeError(
            f'"{node.origin}": the eval of {op.name} gave {actual or "nothing"}, where its facts say {declared}. '
            "Correct one of the two."
        )
    return arrays


def _check_guards(guards: Sequence[Guard], sizes: Mapping[str, int]) -> list[Guard]:
    """Raise for a guard that fails, and return those whose symbols have no value yet."""
    unchecked = []
    for guard in guards:
        if guard.symbols - sizes.keys():
            unchecked.append(guard)
        elif not guard.holds(sizes):
            raise InputError(guard.complaint(sizes))
    return unchecked


def kept_sizes(graph: Graph) -> dict[str, dims.Dim]:
    """The symbols that a stream gives their values, each with its value for the next call."""
    caches = ((state.axes, old, new) for state, old, new in graph.carried if isinstance(state, Cache))
    return {str(old.shape[axis]): new.shape[axis] for axes, old, new in caches for axis in axes}


def initial_state(graph: Graph, feeds: Mapping[str, Array]) -> list[Array]:
    """What `evaluate` takes after the feeds, at the start of a stream."""
    sizes = dict.fromkeys(kept_sizes(graph), 0) | graph.sizes_of(feeds)
    return [
        np.full(
            [dims.value_of(dim, sizes) for dim in wire.shape], 0 if state.initial is None else state.initial, wire.dtype
        )
        for state, wire, _ in graph.carried
    ]
