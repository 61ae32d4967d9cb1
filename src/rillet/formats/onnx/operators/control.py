"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rillet.formats.common.operands import Unsettled, known, scalar
from rillet.formats.common.predication import without_branch
from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.onnx.operators.sequences import tensors
from rillet.formats.onnx.registry import Subgraph, Value, importer
from rillet.graph import Dim, Fact, Scope, Validation, dims, scope
from rillet.graph.facts import BOOL, I64
from rillet.graph.graph import ancestry, next_serial
from rillet.ops import Wire, constant, placeholder
from rillet.ops.bodies import BranchesDiffer, branch, scan, while_loop
from rillet.ops.functions import concatenate, full, measure, pad, stack, where

_MOST_UNROLLED = 2000


@importer("If")
def conditional(condition: Wire, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Value]:
    if condition.value is not None:
        return (then_branch if condition.value.item() else else_branch)([])

    def arm(body: Subgraph) -> list[Wire]:
        results = body([])
        if not all(isinstance(result, Wire) for result in results):
            raise BranchesDiffer("a branch gives a sequence or an empty optional")
        return tensors(results)

    try:
        return without_branch(branch(condition, lambda: arm(then_branch), lambda: arm(else_branch)))
    except BranchesDiffer:
        what = "its condition, which decides the rank or type of its results,"
    try:
        return (then_branch if known(condition, what).item() else else_branch)([])
    except Unsettled as doubt:
        doubt.shapes_first = True
        raise


@dataclass(frozen=True)
class _Loop:
    body: Subgraph
    trips: Wire | None
    condition: Wire | None
    """Without one, the body's condition is ignored too."""
    initial: Sequence[Value]

    def step(self, count: Wire, carried: Sequence[Value]) -> tuple[Wire, list[Value], list[Wire]]:
        """Whether to go on, the carried values, and the values to stack."""
        results, end = self.body([count, constant(True), *carried]), 1 + len(carried)
        if len(results) < end:
            raise malformed(f"its body gives {len(results)} values, but must give at least {end}")
        goes_on = scalar(tensors(results[:1])[0]) if self.condition else constant(True)
        return goes_on, results[1:end], tensors(results[end:])

    def continues(self, count: Wire, condition: Wire) -> Wire:
        return condition if self.trips is None else (count < self.trips) & condition

    def unrolled(self) -> list[Value]:
        """For a loop whose steps do not all have one graph."""
        carried, condition = list(self.initial), self.condition or constant(True)
        rows: list[list[Wire]] = []
        while known(self.continues(count := constant(len(rows), I64), condition), "how often it runs"):
            if len(rows) == _MOST_UNROLLED:
                raise unsupported(
                    f"its steps differ in shape, so it must be unrolled, but there are over {_MOST_UNROLLED}"
                )
            condition, carried, row = self.step(count, carried)
            rows.append(row)
        if not rows:
            return [*carried, *(_no_rows(item.fact) for item in self.step(count, carried)[2])]
        return [*carried, *(stack(column, 0) for column in zip(*rows, strict=True))]

    def counted(self, length: Dim) -> list[Wire]:
        def advance(state: list[Wire], _: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            carried, items = self.step(state[0], state[1:])[1:]
            return [state[0] + 1, *tensors(carried)], items

        last, stacks = scan(advance, [constant(0, I64), *tensors(list(self.initial))], [], length=length)
        return last[1:] + stacks

    def repeated(self, stacked: Sequence[Fact] = ()) -> list[Wire]:
        """The number of trips, the carried values, and a stack for each of `stacked`, which grows by copying."""
        end = 2 + len(self.initial)

        def advance(state: list[Wire]) -> list[Wire]:
            goes_on, carried, items = self.step(state[1], state[2:end])
            count = state[1] + 1
            stacks = [concatenate([rows, item[None]], 0) for rows, item in zip(state[end:], items, strict=False)]
            return [self.continues(count, goes_on), count, *tensors(carried), *stacks]

        zero = constant(0, I64)
        starts = self.continues(zero, self.condition or constant(True))
        return while_loop(advance, [starts, zero, *tensors(list(self.initial)), *map(_no_rows, stacked)])[1:]


def _no_rows(item: Fact) -> Wire:
    return full((0, *item.shape), 0, item.dtype)


@importer("Loop")
def loop(trips: Wire | None, condition: Wire | None, *initial: Value, body: Subgraph) -> Sequence[Value]:
    if trips is None and condition is None:
        raise malformed("it has neither a trip count nor a condition, so it never ends")
    plan = _Loop(body, trips and scalar(trips).astype(I64), condition and scalar(condition).astype(BOOL), initial)
    if not all(isinstance(value, Wire) for value in initial):
        return plan.unrolled()

    # A trial step, which is thrown away, shows what kind of loop this is.
    before, first_serial = [wire.fact for wire in tensors(list(initial))], next_serial()
    count, *state = inputs = [placeholder("trial", fact) for fact in (Fact(I64, ()), *before)]
    try:
        with Scope(nested=True) as trial:
            goes_on, carried, items = plan.step(count, state)
    except Unsettled as doubt:
        if doubt.sources.isdisjoint(wire.producer for wire in inputs):
            raise
        return plan.unrolled()
    after = tensors(carried)
    inner_sizes = {name for node in trial.binders for name in node.op.binds}
    keeps_ranks = [(fact.dtype, fact.rank) for fact in before] == [(wire.dtype, wire.rank) for wire in after]
    if not keeps_ranks or any(inner_sizes & dims.symbols_of(*item.shape) for item in items):
        return plan.unrolled()
    keeps_shapes = before == [wire.fact for wire in after]
    if keeps_shapes and plan.trips and goes_on.value is not None and goes_on.value:
        starts = plan.condition or constant(True)
        return plan.counted(measure(plan.trips if starts.value else where(starts, plan.trips, 0), signed=False))
    made = ancestry([goes_on, *after], lambda node: node.serial > first_serial)
    if items and keeps_shapes and not any(node.op.validation is Validation.RANDOM for node in made):
        return plan.counted(measure(plan.repeated()[0], signed=False))  # twice the steps, but nothing is copied
    return plan.repeated([item.fact for item in items])[1:]


@importer("Scan", since=9)
def scan_axes(
    *inputs: Wire,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Wire]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise malformed(f"it cannot scan {num_scan_inputs} of its {len(inputs)} inputs")
    count = len(inputs) - num_scan_inputs
    reverse = bool(scan_input_directions) and all(scan_input_directions)

    def advance(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        results = tensors(body(carried + items))
        return results[:count], results[count:]

    def oriented(wires: Sequence[Wire], directions: Sequence[int]) -> list[Wire]:
        pairs = zip(wires, directions or [0] * len(wires), strict=True)
        return [x if bool(backwards) == reverse else x[::-1] for x, backwards in pairs]

    axes = scan_input_axes or [0] * num_scan_inputs
    sequences = [x.moveaxis(axis, 0) for x, axis in zip(inputs[count:], axes, strict=True)]
    last, stacks = scan(advance, inputs[:count], oriented(sequences, scan_input_directions), reverse=reverse)
    pairs = zip(oriented(stacks, scan_output_directions), scan_output_axes or [0] * len(stacks), strict=True)
    return last + [x.moveaxis(0, axis) for x, axis in pairs]


@importer("Scan")
def scan_batch(
    lengths: Wire | None, *inputs: Wire, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> list[Wire]:
    """In opset 8, every input and output has a batch axis first."""
    count = len(inputs) - num_scan_inputs

    def one_sequence(_: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        whole = items[count].shape[0]
        length = measure(items.pop(), signed=False) if lengths else whole
        scope.require(whole, at_least=length, reason="a sequence is longer than its axis")
        items[count:] = [x.narrow(0, 0, length) for x in items[count:]]
        results = scan_axes(*items, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        return [], results[:count] + [pad(x, 0, 0, whole - length) for x in results[count:]]

    return scan(one_sequence, [], [*inputs, lengths] if lengths else inputs)[1]
