"""Operators with graphs inside. A body sees only its own inputs, and the symbols around it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rillet.graph import Array, Axes, Cost, Dim, Fact, Graph, Op, Reads, Validation, Wire, dims, scope
from rillet.graph.facts import BOOL, F32, F64, solve_sizes
from rillet.graph.traits import least_exact
from rillet.ops.elementwise import ADD, Elementwise
from rillet.ops.views import known


@dataclass(frozen=True)
class Control(Op):
    families = ("control",)

    @property
    def nested_graphs(self) -> Mapping[str, Graph]:
        return {label: value for label, value in vars(self).items() if isinstance(value, Graph)}

    @property
    def validation(self) -> Validation:
        return least_exact(body.validation for body in self.nested_graphs.values())


def _require_alike(given: Sequence[Fact], expected: Sequence[Fact], what: str, free: Sequence[str] = ()) -> None:
    """Dims that mention a `free` symbol may be anything."""
    for actual, wanted in zip(given, expected, strict=True):
        reason = f"{what} is [{actual}] where [{wanted}] is expected"
        if (actual.dtype, actual.rank) != (wanted.dtype, wanted.rank):
            raise scope.refuse(reason)
        for a, b in zip(actual.shape, wanted.shape, strict=True):
            if dims.symbols_of(b).isdisjoint(free):
                scope.require_equal(a, b, reason)


def _facts(wires: Sequence[Wire]) -> list[Fact]:
    return [wire.fact for wire in wires]


def _sizes_from(facts: Sequence[Fact], arrays: Sequence[Array], names: Sequence[str]) -> list[int]:
    """The lengths of the axes whose dims are the symbols `names`."""
    pairs = (pair for fact, x in zip(facts, arrays, strict=True) for pair in zip(fact.shape, x.shape, strict=True))
    lengths = dict(pairs)
    return [lengths[dims.symbol(name)] for name in names]


@dataclass(frozen=True)
class Scan(Control):
    """Runs `body` once for each position of axis 0.

    Inputs: `carried` initial values, `scanned` tensors, then values that every step reads whole.
    Outputs: the final carried values, then the body's other outputs stacked in the inputs' order.
    """

    body: Graph = field(repr=False)
    length: Dim
    carried: int
    scanned: int
    reverse: bool = False

    def is_scanned(self, index: int) -> bool:
        return self.carried <= index < self.carried + self.scanned

    @property
    def is_running_sum(self) -> bool:
        """Whether it only adds up one sequence, and stacks the totals. Those of float32 are taken in float64."""
        body = self.body
        if (self.carried, self.scanned, len(body.inputs)) != (1, 1, 2) or body.outputs != body.outputs[:1] * 2:
            return False
        step = body.outputs[0].producer
        return step.op == Elementwise(ADD) and set(step.inputs) == set(body.inputs) and not body.guards

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        scope.require(self.length, at_least=0, reason="a loop cannot run a negative number of times")
        taken, given = _facts(self.body.inputs), _facts(self.body.outputs)
        whole = [Fact(f.dtype, (self.length, *f.shape)) if self.is_scanned(i) else f for i, f in enumerate(taken)]
        _require_alike(inputs, whole, "an input of the loop")
        _require_alike(given[: self.carried], taken[: self.carried], "a carried value")
        return [*inputs[: self.carried], *(Fact(f.dtype, (self.length, *f.shape)) for f in given[self.carried :])]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        (length,) = known([self.length])
        if self.is_running_sum and inputs[0].dtype == F32 and length:
            order = slice(None, None, -1 if self.reverse else 1)
            totals = (inputs[0] + inputs[1][order].cumsum(0, F64)).astype(F32)
            return [totals[-1, ...], totals[order]]
        carried, body = list(inputs[: self.carried]), self.body
        others = [(i, x) for i, x in enumerate(inputs) if i >= self.carried]
        shapes = [x.shape[self.is_scanned(i) :] for i, x in enumerate(inputs)]
        sizes = solve_sizes(
            (("", wire.fact.shape, shape) for wire, shape in zip(body.inputs, shapes, strict=True)), body.given_sizes
        )
        stacked = [
            np.empty((length, *(dims.value_of(dim, sizes) for dim in fact.shape)), fact.dtype)
            for fact in _facts(body.outputs[self.carried :])
        ]
        for step in range(length)[:: -1 if self.reverse else 1]:
            results = body.evaluate(carried + [x[step, ...] if self.is_scanned(i) else x for i, x in others])
            carried = results[: self.carried]
            for stack, result in zip(stacked, results[self.carried :], strict=True):
                stack[step] = result
        return carried + stacked

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        """A step depends on all earlier ones. Any other axis is independent if the body never mixes along it."""
        scanned = range(self.carried, self.carried + self.scanned)
        steps = [Reads(i, 0, prefix=self.carried > 0) for i in scanned if not (self.reverse and self.carried)]
        result: list[list[Sequence[Reads]]] = []
        for index, wire in enumerate(self.body.outputs):
            independent = (self.independent_axes(index, axis) or {} for axis in range(wire.fact.rank))
            inner = [[Reads(i, axis + self.is_scanned(i)) for i, axis in found.items()] for found in independent]
            result.append([*inner] if index < self.carried else [steps, *inner])
        return result

    def independent_axes(self, output: int, axis: int) -> dict[int, int] | None:
        """The axis of each body input that runs in step with this axis of a body output, as a batch does."""
        body = self.body
        traced: dict[Wire, int | None] = {}
        pending: list[tuple[Wire, int | None]] = [(body.outputs[output], axis)]
        following = dict(zip(body.inputs[: self.carried], body.outputs, strict=False))
        with body.scope():
            while pending:
                wire, along = pending.pop()
                if wire in traced:
                    if traced[wire] != along:
                        return None
                    continue
                traced[wire] = along
                node = wire.producer
                if wire in following:
                    pending.append((following[wire], along))
                reads = () if along is None else node.op.axes(node.input_facts)[wire.slot][along]
                if not all(read.is_same_position for read in reads):
                    return None
                followed = {read.input: read.axis for read in reads}
                pending += [(operand, followed.get(i)) for i, operand in enumerate(node.inputs)]
        return {i: found for i, wire in enumerate(body.inputs) if (found := traced.get(wire)) is not None}

    def cost(self, inputs: Sequence[Fact]) -> Cost | None:
        step = self.body.cost()
        return step and step * self.length


@dataclass(frozen=True)
class Loop(Control):
    """Runs `body` while the first carried value, a bool scalar, is true.

    Inputs: the carried values, then values that every step reads. Outputs: the final carried values.
    A carried axis whose size changes from step to step has a symbol in `varying` as its dim.
    """

    body: Graph = field(repr=False)
    varying: tuple[str, ...] = ()

    @property
    def binds(self) -> tuple[str, ...]:
        return self.varying

    @property
    def carried_facts(self) -> list[Fact]:
        return _facts(self.body.inputs[: len(self.body.outputs)])

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        _require_alike(inputs[:1], [Fact(BOOL, ())], "the loop's condition")
        _require_alike(inputs, _facts(self.body.inputs), "an input of the loop", self.varying)
        _require_alike(_facts(self.body.outputs), self.carried_facts, "a carried value", self.varying)
        return self.carried_facts

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        count = len(self.body.outputs)
        carried = list(inputs[:count])
        while carried[0]:
            carried = self.body.evaluate([*carried, *inputs[count:]])
        return carried

    def bound_sizes(self, outputs: Sequence[Array]) -> Sequence[int]:
        return _sizes_from(self.carried_facts, outputs, self.varying)


@dataclass(frozen=True)
class If(Control):
    """Inputs: a bool scalar, then the inputs that both branches have.

    An output axis whose size depends on the branch has a symbol in `varying` as its dim in `results`.
    """

    then: Graph = field(repr=False)
    otherwise: Graph = field(repr=False)
    results: tuple[Fact, ...] = field(repr=False)
    varying: tuple[str, ...] = ()

    @property
    def binds(self) -> tuple[str, ...]:
        return self.varying

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        _require_alike(inputs[:1], [Fact(BOOL, ())], "the condition")
        for branch in (self.then, self.otherwise):
            _require_alike(inputs[1:], _facts(branch.inputs), "an input of the branch")
            _require_alike(_facts(branch.outputs), self.results, "an output of the branch", self.varying)
        return self.results

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return (self.then if inputs[0] else self.otherwise).evaluate(inputs[1:])

    def bound_sizes(self, outputs: Sequence[Array]) -> Sequence[int]:
        return _sizes_from(self.results, outputs, self.varying)

    def cost(self, inputs: Sequence[Fact]) -> Cost | None:
        """The cost of the more expensive branch. None if the sizes do not tell which that is."""
        a, b = self.then.cost(), self.otherwise.cost()
        if a is None or b is None:
            return None
        gap = a.operations - b.operations
        return a if dims.lower_bound(gap) >= 0 else b if dims.upper_bound(gap) <= 0 else None
