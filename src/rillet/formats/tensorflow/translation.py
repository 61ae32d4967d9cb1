"""Runs a function's calls on wires, which adds the core operators that mean the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rillet.formats.common.refusals import SYMPTOMS_OF_MALFORMED_NODES, malformed
from rillet.formats.tensorflow.calls import Call, Function, Tensor
from rillet.formats.tensorflow.registry import IMPORTERS
from rillet.formats.tensorflow.values import Opaque, Value, Variable, describe
from rillet.graph import scope


def translate(function: Function, arguments: Sequence[Value]) -> list[Value]:
    if len(arguments) != len(function.parameters):
        raise malformed(f"its function takes {len(function.parameters)} inputs, but is given {len(arguments)}")
    values = dict(zip(function.parameters, arguments, strict=True))
    for call in function.calls:
        with scope.origin(call.name):
            for slot, result in enumerate(translate_call(call, [_value(values, tensor) for tensor in call.inputs])):
                values.setdefault(Tensor(call.name, slot), result)  # where the model is cut, the input stands
    return [_value(values, tensor) if tensor else Opaque("an unused result") for tensor in function.results]


def translate_call(call: Call, inputs: Sequence[Value]) -> Sequence[Value]:
    if call.operator == "Identity" and not call.controls and _is_snapshot(call, inputs):
        return inputs
    try:
        return IMPORTERS[call.operator](inputs, call.attributes)
    except SYMPTOMS_OF_MALFORMED_NODES as error:
        given = ", ".join(map(describe, inputs)) or "no inputs"
        raise malformed(f"{call.operator} with these attributes cannot take {given} ({error})") from error


def _is_snapshot(call: Call, inputs: Sequence[Value]) -> bool:
    """The copy that TensorFlow 1 puts after each variable shares its memory, and so sees later assignments."""
    return any(isinstance(value, Variable) and call.name == f"{value.name}/read" for value in inputs)


def _value(values: Mapping[Tensor, Value], tensor: Tensor) -> Value:
    if tensor not in values:
        with scope.origin(scope.current_origin() or tensor.node):
            raise malformed(f'nothing makes "{tensor}", which it needs')
    return values[tensor]
