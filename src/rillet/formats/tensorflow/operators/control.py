"""Calls, loops and branches, and the operators that only pass values on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rillet.formats.common.operands import scalar
from rillet.formats.common.tf_dialect.branching import case, conditional
from rillet.formats.common.tf_dialect.carrying import truth
from rillet.formats.common.tf_dialect.loops import WhileLoop, check_arity
from rillet.formats.common.tf_dialect.operators.arithmetic import unary
from rillet.formats.common.tf_dialect.registry import graph_importer as importer
from rillet.formats.common.tf_dialect.values import Value, current
from rillet.formats.tensorflow.calls import Function
from rillet.formats.tensorflow.translation import translate
from rillet.graph import scope
from rillet.ops import Wire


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


unary("ToBool", truth)


@importer("PartitionedCall", "StatefulPartitionedCall")
def call(*inputs: Value, f: Function) -> Sequence[Value]:
    return translate(f, inputs)


@importer("While", "StatelessWhile")
def loop(*inputs: Value, cond: Function, body: Function) -> Sequence[Value]:
    check_arity(len(inputs), len(body.parameters), len(body.results), len(cond.results))
    fixed = {position for position in range(len(inputs)) if body.passes_on(position)}
    return WhileLoop(inputs, partial(translate, cond), partial(translate, body), fixed).results()


@importer("If", "StatelessIf")
def branch_on(condition: Wire, *inputs: Value, then_branch: Function, else_branch: Function) -> Sequence[Value]:
    return conditional(condition, inputs, partial(translate, then_branch), partial(translate, else_branch))


@importer("Case", "StatelessCase")
def switch(index: Wire, *inputs: Value, branches: Sequence[Function]) -> Sequence[Value]:
    return case(index, inputs, [partial(translate, function) for function in branches])
