"""Loops, branches, calls and resource variables."""

from __future__ import annotations

from collections.abc import Sequence

from rillet.formats.common.operands import scalar
from rillet.formats.common.refusals import malformed
from rillet.formats.common.tf_dialect.branching import conditional
from rillet.formats.common.tf_dialect.carrying import Body
from rillet.formats.common.tf_dialect.loops import WhileLoop, check_arity
from rillet.formats.common.tf_dialect.values import TensorList, Value
from rillet.formats.tflite.contents import Operation, Subgraph
from rillet.formats.tflite.operators.lists import with_lists
from rillet.formats.tflite.registry import Takes, importer
from rillet.formats.tflite.translation import Translation, plain
from rillet.formats.tflite.variables import Handle, handle_of
from rillet.ops import Wire


def _body(translation: Translation, subgraph: Subgraph, count: int) -> Body:
    """It takes `count` values and then the state variables, which loops and branches carry only if they are passed."""
    return lambda values: translation.run(subgraph, values[:count])


@importer("WHILE", takes=Takes.STEPS)
def loop(
    *inputs: Value, operation: Operation, translation: Translation, cond_subgraph: Subgraph, body_subgraph: Subgraph
) -> list[Value]:
    subgraph, lists = with_lists(body_subgraph)
    initial = [
        TensorList(x.dtype, 0).holding(x) if position in lists and isinstance(x, Wire) else x
        for position, x in enumerate(inputs)
    ]
    count, states = len(inputs), translation.variables.states.values()
    check_arity(count, len(subgraph.inputs), len(subgraph.outputs), len(cond_subgraph.outputs))

    def cond(values: Sequence[Value]) -> list[Value]:
        return [scalar(x) if isinstance(x, Wire) else x for x in translation.run(cond_subgraph, values[:count])]

    def body(values: Sequence[Value]) -> list[Value]:
        return [*translation.run(subgraph, values[:count]), *values[count:]]

    positions = {tensor: position for position, tensor in enumerate(subgraph.inputs)}
    fixed = [position for position, tensor in enumerate(subgraph.outputs) if positions.get(tensor) == position]
    final = WhileLoop([*initial, *states], cond, body, {*fixed, *range(count, count + len(states))}).results()
    return [x if tensor.dtype.hasobject else plain(x) for x, tensor in zip(final, operation.outputs, strict=False)]


@importer("IF", takes=Takes.STEPS)
def branch(
    condition: Wire, *inputs: Value, translation: Translation, then_subgraph: Subgraph, else_subgraph: Subgraph
) -> Sequence[Value]:
    then, otherwise = (_body(translation, subgraph, len(inputs)) for subgraph in (then_subgraph, else_subgraph))
    states = translation.variables.states.values()
    return conditional(scalar(condition), [*inputs, *states], then, otherwise)


@importer("STABLEHLO_COMPOSITE", takes=Takes.STEPS)
def composite(
    *inputs: Value,
    translation: Translation,
    decomposition_subgraph: Subgraph,
    name: str = "",
    version: int = 0,
    composite_attributes: Sequence[int] = (),
) -> Sequence[Value]:
    """The subgraph says all that it does. The other options are for engines that have a kernel of that name."""
    return translation.run(decomposition_subgraph, inputs)


@importer("VAR_HANDLE")
def handle(*, operation: Operation, container: str = "", shared_name: str = "") -> Handle:
    return handle_of(operation)


@importer("READ_VARIABLE", takes=Takes.STEPS)
def read(variable: Handle, *, translation: Translation) -> Wire:
    return translation.variables.read(variable)


@importer("ASSIGN_VARIABLE", takes=Takes.STEPS)
def assign(variable: Handle, value: Value | None, *, translation: Translation) -> Sequence[Value]:
    if not isinstance(value, Wire):
        raise malformed("what it assigns is not a tensor")
    translation.variables.assign(variable, value)
    return []
