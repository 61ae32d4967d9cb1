"""Calls, loops and branches, and the operators that only pass values on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rillet.formats.common.operands import Unsettled, known, scalar
from rillet.formats.common.refusals import malformed
from rillet.formats.tensorflow.calls import Function
from rillet.formats.tensorflow.carrying import Arguments, allocated_like, conformed, truth
from rillet.formats.tensorflow.loops import WhileLoop
from rillet.formats.tensorflow.registry import importer
from rillet.formats.tensorflow.translation import translate
from rillet.formats.tensorflow.values import TensorList, Value, Variable, current, settled, wires_of, with_wires
from rillet.graph import Scope, ShapeError, scope
from rillet.ops import Wire, from_sizes
from rillet.ops.bodies import BranchesDiffer, branch
from rillet.ops.functions import measure


@importer("Identity", "StopGradient", "PreventGradient", "Snapshot", "CheckNumerics", "GuaranteeConst", "DeepCopy")
def identity(x: Value) -> Value:
    return current(x)


@importer("Print", "PlaceholderWithDefault", "EnsureShape")
def annotated(x: Value, *, shape: Sequence[int] | None = None, first_n: int = -1) -> Value:
    """A declared shape is a hint."""
    return current(x)


@importer("IdentityN")
def identities(*values: Value) -> Sequence[Value]:
    return values


@importer("NoOp", "DisableCopyOnRead", "PrintV2")
def nothing(*ignored: Value, output_stream: str = "stderr", end: str = "\n") -> Sequence[Value]:
    return []


@importer("Assert")
def assertion(condition: Wire) -> Sequence[Value]:
    """Only what follows from shapes is checked."""
    if (holds := scalar(condition).symbolic_value) is not None:
        scope.require(holds.item(), at_least=1, reason="the assertion fails")
    return []


@importer("ToBool")
def to_bool(x: Wire) -> Wire:
    return truth(x)


@importer("PartitionedCall", "StatefulPartitionedCall")
def call(*inputs: Value, f: Function) -> Sequence[Value]:
    return translate(f, inputs)


@importer("While", "StatelessWhile")
def loop(*inputs: Value, cond: Function, body: Function) -> Sequence[Value]:
    return WhileLoop(inputs, cond, body).results()


Arm = Callable[[], list[Value]]


@importer("If", "StatelessIf")
def conditional(condition: Wire, *inputs: Value, then_branch: Function, else_branch: Function) -> Sequence[Value]:
    arguments = Arguments(inputs, range(len(inputs)))
    then, otherwise = (partial(arguments.call, function, arguments.values) for function in (then_branch, else_branch))
    return arguments.finish(_either(truth(condition), then, otherwise))


@importer("Case", "StatelessCase")
def case(index: Wire, *inputs: Value, branches: Sequence[Function]) -> Sequence[Value]:
    """An index out of range takes the last branch."""
    arguments = Arguments(inputs, range(len(inputs)))
    *arms, rest = (partial(arguments.call, function, arguments.values) for function in branches)
    for position, arm in reversed(list(enumerate(arms))):
        rest = partial(_either, scalar(index).equal(position), arm, rest)
    return arguments.finish(rest())


def _either(condition: Wire, then: Arm, otherwise: Arm) -> list[Value]:
    if condition.value is not None:
        return (then if condition.value else otherwise)()
    try:
        return _branched(condition, then, otherwise)
    except BranchesDiffer:
        what = "its condition, which decides the rank or type of its results,"
    try:
        return (then if known(condition, what) else otherwise)()
    except Unsettled as doubt:
        doubt.shapes_first = True
        raise


def _settled(arm: Arm) -> list[Value]:
    return list(map(settled, arm()))


def _branched(condition: Wire, then: Arm, otherwise: Arm) -> list[Value]:
    """A trial of each branch shows what it gives. What both give alike need not pass through them."""
    trials = []
    for arm in (then, otherwise):
        with Scope(nested=True), suppress(ShapeError):
            trials.append(_settled(arm))
    first, second = (trials[0], trials[-1]) if trials else (then(), otherwise())
    if len(first) != len(second):
        raise malformed(f"one branch gives {len(first)} values, and the other {len(second)}")
    if any(
        type(a) is not type(b) or (isinstance(a, Variable) and a is not b) for a, b in zip(first, second, strict=True)
    ):
        raise BranchesDiffer("the branches give different kinds of value")
    chosen = [i for i, (a, b) in enumerate(zip(first, second, strict=True)) if a is not b or len(trials) < 2]
    with Scope(nested=True):
        models = {i: allocated_like(first[i], second[i]) for i in chosen}

    def wires(arm: Arm) -> list[Wire]:
        values = _settled(arm)
        shaped = [allocated_like(values[i], model) for i, model in models.items()]
        lengths = [from_sizes(x.length) for x in shaped if isinstance(x, TensorList) and x.rows is None]
        return conformed(wires_of(shaped), wires_of(list(models.values()))) + lengths

    results = iter(branch(condition, partial(wires, then), partial(wires, otherwise)) if chosen else ())
    joined = {i: with_wires(model, results) for i, model in models.items()}
    for i, value in joined.items():
        if isinstance(value, TensorList) and value.rows is None:
            joined[i] = replace(value, length=measure(next(results), signed=False))
    return [joined.get(i, value) for i, value in enumerate(first)]
