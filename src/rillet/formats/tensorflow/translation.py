"""Runs a function's calls on wires, which adds the core operators that mean the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rillet.formats.common.importers import blaming_node
from rillet.formats.common.refusals import malformed
from rillet.formats.common.tf_dialect.registry import IMPORTERS
from rillet.formats.common.tf_dialect.values import Opaque, Value, Variable, describe
from rillet.formats.tensorflow.calls import Call, Function, Tensor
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
    with blaming_node(call.operator, map(describe, inputs)):
        return IMPORTERS[call.operator](inputs, call.attributes)


def _is_snapshot(call: Call, inputs: Sequence[Value]) -> bool:
    """The copy that TensorFlow 1 puts after each variable shares its memory, and so sees later assignments."""
    return any(isinstance(value, Variable) and call.name == f"{value.name}/read" for value in inputs)


def _value(values: Mapping[Tensor, Value], tensor: Tensor) -> Value:
    if tensor not in values:
        with scope.origin(scope.current_origin() or tensor.node):
            raise malformed(f'nothing makes "{tensor}", which it needs')
    return values[tensor]
