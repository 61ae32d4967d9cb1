"""Runs a function's calls on wires, which adds the core operators that mean the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rillet.formats.common.importers import blaming_node
from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.common.supplied import SUPPLIED, build_supplied
from rillet.formats.common.tf_dialect.registry import IMPORTERS, is_implied
from rillet.formats.common.tf_dialect.values import Opaque, Value, Variable, current, describe
from rillet.formats.tensorflow.calls import READ, Call, Function, Tensor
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
        if call.operator == SUPPLIED:
            return _build_supplied(inputs, call.attributes)
        return IMPORTERS[call.operator](inputs, call.attributes)


def _build_supplied(inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Sequence[Value]:
    own, read = {name: value for name, value in attributes.items() if name != READ}, attributes[READ]
    results = build_supplied(list(map(current, inputs)), own, lambda name: is_implied(name, own[name]))
    if len(results) < read.outputs:
        raise unsupported(f"its output {read.outputs - 1} is read, but its operator gives only {len(results)}")
    if read.is_by_name and len(results) > 1:
        raise unsupported("inside a function, the file does not tell the order of a custom operator's outputs")
    return results


def _is_snapshot(call: Call, inputs: Sequence[Value]) -> bool:
    """The copy that TensorFlow 1 puts after each variable shares its memory, and so sees later assignments."""
    return any(isinstance(value, Variable) and call.name == f"{value.name}/read" for value in inputs)


def _value(values: Mapping[Tensor, Value], tensor: Tensor) -> Value:
    if tensor not in values:
        with scope.origin(scope.current_origin() or tensor.node):
            raise malformed(f'nothing makes "{tensor}", which it needs')
    return values[tensor]
