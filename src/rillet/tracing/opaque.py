"""Operators whose functions cannot be traced, and so run in Python."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from rillet.graph import (
    Array,
    Axes,
    Cost,
    Error,
    Fact,
    Node,
    Op,
    Reads,
    ShapeError,
    Validation,
    dims,
    readers_of,
    scope,
)
from rillet.graph.attributes import substituted
from rillet.graph.errors import NoBackward
from rillet.graph.facts import I64, is_float, parse_fact
from rillet.graph.traits import checked_axes
from rillet.ops import Wire, emit_all, full
from rillet.ops.outside import Place, fresh_names, named, open_places, sizes_at
from rillet.tracing.calling import listed
from rillet.tracing.locations import blaming_user
from rillet.tracing.operators import Arguments, Operator, summed_to
from rillet.tracing.tracer import Tracer, dim_of, dims_of

_TICKET = Fact(I64, ())


class Context:
    """What one call of an opaque operator leaves for its backward. Any attribute may be set, too."""

    saved: tuple[Any, ...] = ()

    def save(self, *arrays: Any) -> None:
        """Keep these as `saved`."""
        self.saved = arrays


@dataclass(frozen=True)
class Hooks:
    """What `rillet.op` takes to describe a function that is not traced."""

    facts: Callable[..., Any] | None
    machine_ops: Callable[..., Any] | None
    axes: Callable[..., Any] | None
    initial_state: Callable[..., Any] | None
    step: Callable[..., Any] | None
    native: Callable[..., Any] | None


class OpaqueOperator(Operator):
    def __init__(
        self, name: str, function: Callable[..., Any], hooks: Hooks, shape_rules: Callable[..., object] | None
    ) -> None:
        super().__init__(name, function, shape_rules)
        self.hooks = hooks
        if _takes_context(function):
            self._signature = self._signature.replace(parameters=list(self._signature.parameters.values())[1:])

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*[Context()] * _takes_context(self.function), *args, **kwargs)

    def _trace(self, arguments: Arguments) -> Any:
        inputs = [x.wire for x in arguments.as_tensors()]
        present = [None if x is None else True for x in arguments.tensors]
        use = _Use(self, self.backward_function, Arguments(present, arguments.attributes))
        with blaming_user(ShapeError):
            if any(isinstance(value, Tracer) for value in arguments.attributes.values()):
                raise scope.refuse(f"{self.name} is given a tensor as an attribute. Make it a positional parameter")
            known = frozenset[str]().union(*(wire.producer.symbols | set(wire.producer.op.binds) for wire in inputs))
            is_tuple, declared, cost = use.declared([wire.fact for wire in inputs], known)
        keeps = self.backward_function is not None and _takes_context(self.backward_function)
        names = fresh_names(places := open_places(declared))
        results = named(declared, names)
        cost = cost and cost + Cost.moving(*(wire.fact for wire in inputs), *results)
        op = HostCall(use, scope.current_origin(), results, cost, keeps, names, places)
        outputs = list(map(Tracer, emit_all(op, *inputs)[: len(results)]))
        return tuple(outputs) if is_tuple else outputs[0]


def _takes_context(function: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(function).parameters), None) == "ctx"


def _as_fact(declared: object, known: Set[str]) -> Fact:
    fact = parse_fact(declared, scope.current_origin()).completed() if isinstance(declared, str) else declared
    if not isinstance(fact, Fact):
        raise scope.refuse(f"facts= must give a rillet.Fact(dtype, shape) for each output, not {declared!r}")
    shape: Any = tuple(None if size is None else dim_of(size) for size in fact.shape)
    for dim in (stated := [dim for dim in shape if dim is not None]):
        scope.require(dim, at_least=0, reason="a size cannot be negative")
    if unknown := dims.symbols_of(*stated) - known:
        raise scope.refuse(f"facts= gives the size {min(unknown)}, which no input has")
    return Fact(np.dtype(fact.dtype), shape)


def _as_cost(counts: object) -> Cost:
    if not isinstance(counts, Mapping) or not counts.keys() <= {"adds", "muls", "compares", "divides"}:
        raise scope.refuse(f"machine_ops= must give a dict of adds, muls, compares and divides, not {counts!r}")
    return Cost(**dict(zip(counts, dims_of(list(counts.values())), strict=True)))


@dataclass(frozen=True, eq=False)
class _Use:
    """What a node and the nodes of its gradients share."""

    operator: OpaqueOperator
    backward: Callable[..., Any] | None
    arguments: Arguments
    contexts: dict[int, Context] = field(default_factory=dict)
    """By ticket: an integer that the forward node outputs and the backward reads, so that each call finds its own."""
    tickets: itertools.count[int] = field(default_factory=itertools.count)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Use, (self.operator, self.backward, self.arguments)  # contexts belong to the runs of this process

    def call(self, function: Callable[..., Any], tensors: Sequence[Any], *leading: Any) -> Any:
        given = iter(tensors)
        spaced = (None if x is None else next(given) for x in self.arguments.tensors)
        return function(*leading, *spaced, **self.operator.attributes_for(function, self.arguments))

    def declared(self, inputs: Sequence[Fact], known: Set[str]) -> tuple[bool, tuple[Fact, ...], Cost | None]:
        """Whether it gives a tuple, its outputs' facts, and its arithmetic. Only the `known` symbols may appear."""
        hooks = self.operator.hooks
        assert hooks.facts
        found = self.call(hooks.facts, inputs)
        cost = _as_cost(self.call(hooks.machine_ops, inputs)) if hooks.machine_ops else None
        return isinstance(found, tuple | list), tuple(_as_fact(fact, known) for fact in listed(found)), cost


@dataclass(frozen=True)
class _OnHost(Op):
    use: _Use = field(repr=False)
    node: str = field(repr=False)
    results: tuple[Fact, ...] = field(repr=False)

    families = ("opaque",)

    @property
    def validation(self) -> Validation:
        """Nothing says that the function is pure, so no call is folded or merged with another."""
        return Validation.RANDOM

    def _checked(self, found: Sequence[Any], what: str) -> list[Array]:
        arrays = list(map(np.asarray, found))
        is_whole = len(arrays) == len(self.results)
        sizes = dict(zip(self.binds, self.bound_sizes(arrays), strict=True)) if is_whole else {}
        if (given := tuple(Fact(x.dtype, x.shape) for x in arrays)) != substituted(self.results, sizes):
            actual, declared = (" and ".join(f"[{fact}]" for fact in facts) for facts in (given, self.results))
            raise scope.refuse(f"{what} gave {actual or 'nothing'}, where its facts say {declared}")
        return arrays


@dataclass(frozen=True)
class HostCall(_OnHost):
    """If it `keeps` its context, its last output is the ticket for that."""

    counts: Cost | None = field(repr=False)
    keeps: bool = field(repr=False)
    # Not compared, and so no part of a snapshot's fingerprint: `results` holds these symbols already.
    names: tuple[str, ...] = field(repr=False, compare=False)
    places: tuple[Place, ...] = field(repr=False, compare=False)

    @property
    def binds(self) -> tuple[str, ...]:
        return self.names

    def bound_sizes(self, outputs: Sequence[Array]) -> Sequence[int]:
        return sizes_at(outputs, self.places)

    @property
    def name(self) -> str:
        return self.use.operator.name

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return [*self.results, *[_TICKET] * self.keeps]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The inputs are copied, since the function may change or keep them, and they lie in the run's own memory."""
        context, forward = Context(), self.use.operator.function
        with scope.origin(self.node), blaming_user(Error):
            found = self.use.call(forward, [x.copy() for x in inputs], *[context] * _takes_context(forward))
            outputs = self._checked(listed(found), self.name)
        if not self.keeps:
            return outputs
        self.use.contexts[ticket := next(self.use.tickets)] = context
        return [*outputs, np.array(ticket, I64)]

    def cost(self, inputs: Sequence[Fact]) -> Cost | None:
        return self.counts

    def for_inputs(self, inputs: Sequence[Fact]) -> HostCall:
        with scope.origin(self.node), blaming_user(ShapeError):
            _, declared, cost = self.use.declared(inputs, dims.symbols_of(*(dim for x in inputs for dim in x.shape)))
        results = named(declared, self.names)
        return replace(self, results=results, counts=cost and cost + Cost.moving(*inputs, *results))

    def _ask(self, function: Callable[..., Any], tensors: Sequence[Any], *leading: Any) -> Any:
        with scope.origin(self.node), blaming_user(Error):
            return self.use.call(function, tensors, *leading)

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        """The user counts an omitted input too, and leaves out the outer list for one output."""
        if (function := self.use.operator.hooks.axes) is None:
            return super().axes(inputs)
        found, blanks = self._ask(function, inputs), self.use.arguments.blanks
        with scope.origin(self.node):
            outputs = checked_axes(self.name, found if len(self.results) > 1 else [found], self.results)

        def present(reads: Sequence[Reads]) -> list[Reads]:
            return [
                replace(r, input=r.input - sum(i < r.input for i in blanks)) for r in reads if r.input not in blanks
            ]

        return [*(list(map(present, output)) for output in outputs), *[[]] * self.keeps]

    def native(self, inputs: Sequence[Fact]) -> object:
        """C can neither keep a context nor tell a size."""
        function = self.use.operator.hooks.native
        return self._ask(function, inputs) if function and not (self.keeps or self.names) else None

    def initial_state(self, inputs: Sequence[Fact]) -> list[Any] | None:
        function = self.use.operator.hooks.initial_state
        found = self._ask(function, inputs) if function else None
        return None if found is None else listed(found)

    def step(self, state: Sequence[Array], inputs: Sequence[Array]) -> tuple[list[Any], list[Any]]:
        function = self.use.operator.hooks.step
        assert function
        with scope.origin(self.node), blaming_user(Error):
            own = tuple(state) if len(state) > 1 else state[0]
            following, outputs = self.use.call(function, [x.copy() for x in inputs], own)
            return listed(following), self._checked(listed(outputs), f"the step of {self.name}")

    def expand(self, node: Node[Self]) -> Sequence[Wire] | None:
        """A context that no gradient asks for is not kept."""
        if not self.keeps or readers_of(node.outputs[-1]):
            return None
        return [*emit_all(replace(self, keeps=False), *node.inputs), full((), 0, I64)]

    def backward(self, node: Node[Self], grads: Sequence[Wire | None]) -> Sequence[Wire | None]:
        if self.use.backward is None:
            raise NoBackward(
                f'cannot differentiate "{self.node}": the opaque operator {self.name} has no backward. '
                "Give it one with @operator.backward."
            )
        count = len(self.results)
        given = [grad or full(y.shape, 0, y.dtype) for grad, y in zip(grads, node.outputs[:count], strict=False)]
        op = HostBackward(self.use, self.node, tuple(node.input_facts), count)
        return emit_all(op, *node.inputs, *given, *node.outputs[count:])


@dataclass(frozen=True)
class HostBackward(_OnHost):
    """From the inputs of a call, the gradients of its outputs, and any ticket, to the gradients of its inputs."""

    outputs: int = field(repr=False)

    @property
    def name(self) -> str:
        return f"the backward of {self.use.operator.name}"

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return self.results

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        use, count, copies = self.use, len(self.results), [x.copy() for x in inputs]
        grads, tickets = copies[count : count + self.outputs], copies[count + self.outputs :]
        leading = [*(use.contexts.pop(int(ticket)) for ticket in tickets), tuple(grads) if grads[1:] else grads[0]]
        backward: Any = use.backward
        with scope.origin(self.node), blaming_user(Error):
            found = use.call(backward, copies[:count], *leading)
            return self._checked(
                list(map(_fitted, use.operator.checked_gradients(found, use.arguments), inputs)), self.name
            )


def _fitted(grad: Any, x: Array) -> Array:
    if grad is None or not is_float(x.dtype):
        return np.zeros_like(x)
    return np.asarray(summed_to(np.asarray(grad), x.shape, np.shape(grad)), x.dtype)
