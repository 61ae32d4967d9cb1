"""Loops, branches, calls and resource variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from rillet.formats.common.operands import scalar
from rillet.formats.common.refusals import malformed
from rillet.formats.tensorflow import registry as tensorflow
from rillet.formats.tensorflow.calls import Call, Function, Tensor
from rillet.formats.tensorflow.loops import WhileLoop
from rillet.formats.tensorflow.operators.control import conditional
from rillet.formats.tensorflow.values import TensorList, Value
from rillet.formats.tflite.contents import Operation, Subgraph
from rillet.formats.tflite.operators.lists import with_lists
from rillet.formats.tflite.registry import Takes, importer
from rillet.formats.tflite.translation import Translation, plain
from rillet.formats.tflite.variables import Handle, handle_of
from rillet.graph import scope
from rillet.ops import Wire


@tensorflow.importer("_Subgraph")
def _subgraph(*inputs: Value, run: Callable[[Sequence[Value]], Sequence[Value]]) -> Sequence[Value]:
    return run(inputs)


def _function(translation: Translation, subgraph: Subgraph, *, is_condition: bool = False) -> Function:
    """The subgraph as TensorFlow's loops and branches take it. They carry the state variables that they are passed."""

    def run(inputs: Sequence[Value]) -> list[Value]:
        results = translation.run(subgraph, inputs)
        return [scalar(x) if is_condition and isinstance(x, Wire) else x for x in results]

    name, count = scope.current_origin(), len(subgraph.inputs)
    parameters = tuple(Tensor(f"{name} input", slot) for slot in range(count + len(translation.variables.states)))
    passed = {} if is_condition else dict(zip(subgraph.inputs, parameters, strict=False))
    results = tuple(passed.get(tensor, Tensor(name, slot)) for slot, tensor in enumerate(subgraph.outputs))
    return Function(parameters, [Call(name, "_Subgraph", parameters[:count], attributes={"run": run})], results)


@importer("WHILE", takes=Takes.STEPS)
def loop(*inputs: Value, translation: Translation, cond_subgraph: Subgraph, body_subgraph: Subgraph) -> list[Value]:
    subgraph, lists = with_lists(body_subgraph)
    initial = [
        TensorList(x.dtype, 0).holding(x) if position in lists and isinstance(x, Wire) else x
        for position, x in enumerate(inputs)
    ]
    cond, body = _function(translation, cond_subgraph, is_condition=True), _function(translation, subgraph)
    body = replace(body, results=(*body.results, *body.parameters[len(inputs) :]))
    final = WhileLoop([*initial, *translation.variables.states.values()], cond, body).results()
    return [plain(value) for value in final[: len(inputs)]]


@importer("IF", takes=Takes.STEPS)
def branch(
    condition: Wire, *inputs: Value, translation: Translation, then_subgraph: Subgraph, else_subgraph: Subgraph
) -> Sequence[Value]:
    then, otherwise = (_function(translation, subgraph) for subgraph in (then_subgraph, else_subgraph))
    states = translation.variables.states.values()
    return conditional(scalar(condition), *inputs, *states, then_branch=then, else_branch=otherwise)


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
def assign(variable: Handle, value: Wire, *, translation: Translation) -> Sequence[Value]:
    if not isinstance(value, Wire):
        raise malformed("what it assigns is not a tensor")
    translation.variables.assign(variable, value)
    return []
