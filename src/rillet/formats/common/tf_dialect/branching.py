"""If and Case. A condition that is known while importing picks its branch, and any other builds an If."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rillet.formats.common.operands import Unsettled, known, scalar
from rillet.formats.common.refusals import malformed
from rillet.formats.common.tf_dialect.carrying import Arguments, Body, allocated_like, conformed, truth
from rillet.formats.common.tf_dialect.values import TensorList, Value, Variable, settled, wires_of, with_wires
from rillet.graph import Scope, ShapeError
from rillet.ops import Wire, from_sizes, measure
from rillet.ops.bodies import BranchesDiffer, branch

Arm = Callable[[], list[Value]]


def conditional(condition: Wire, inputs: Sequence[Value], then_branch: Body, else_branch: Body) -> Sequence[Value]:
    arguments = Arguments(inputs, range(len(inputs)))
    then, otherwise = (partial(arguments.call, function, arguments.values) for function in (then_branch, else_branch))
    return arguments.finish(_either(truth(condition), then, otherwise))


def case(index: Wire, inputs: Sequence[Value], branches: Sequence[Body]) -> Sequence[Value]:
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
