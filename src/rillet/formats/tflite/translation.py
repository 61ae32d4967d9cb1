"""Runs a subgraph's operations on wires, which adds the core operators that mean the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rillet.formats.common.importers import blaming_node
from rillet.formats.common.refusals import choose, malformed
from rillet.formats.common.tf_dialect.values import TensorList, Value, Variable, describe, stored
from rillet.formats.tflite.contents import Operation, Subgraph, Tensor, on_one_scale
from rillet.formats.tflite.quantized import Stored
from rillet.formats.tflite.registry import ACTIVATION, Takes
from rillet.formats.tflite.supplied import importer_of
from rillet.formats.tflite.variables import Variables
from rillet.graph import is_float, scope
from rillet.ops import Wire, maximum, tanh
from rillet.ops.layers.pointwise import clip
from rillet.ops.layers.quantization import quantize

ACTIVATIONS: dict[str, Callable[[Wire], Wire]] = {
    "NONE": lambda x: x,
    "RELU": lambda x: maximum(x, 0),
    "RELU_N1_TO_1": lambda x: clip(x, -1, 1),
    "RELU6": lambda x: clip(x, 0, 6),
    "TANH": tanh,
}


def activation(name: str) -> Callable[[Wire], Wire]:
    return choose("activation", name, ACTIVATIONS)


class Translation:
    def __init__(self, variables: Variables, weights: Mapping[Tensor, Wire] | None = None) -> None:
        self.variables, self._weights = variables, weights or {}

    def run(self, subgraph: Subgraph, arguments: Sequence[Value]) -> list[Value]:
        if len(arguments) != len(subgraph.inputs):
            raise malformed(f"its subgraph takes {len(subgraph.inputs)} inputs, but is given {len(arguments)}")
        values = dict(zip(subgraph.inputs, arguments, strict=True))
        for operation in subgraph.operations:
            inputs = [self._value(values, x, operation.name) if x else None for x in operation.inputs]
            described = (describe(value) for value in inputs if value)
            with scope.origin(operation.name), blaming_node(operation.operator, described, "options"):
                for tensor, result in zip(operation.outputs, self._translated(operation, inputs), strict=False):
                    if tensor not in subgraph.inputs:  # where the model is cut, the input stands
                        values[tensor] = result
        return [_read(self._value(values, tensor, tensor.name)) for tensor in subgraph.outputs]

    def _value(self, values: dict[Tensor, Value], tensor: Tensor, reader: str) -> Value:
        if tensor not in values:
            if tensor.data is None:
                with scope.origin(reader):
                    raise malformed(f'nothing makes "{tensor.name}" before it is needed')
            with scope.origin(tensor.name):
                values[tensor] = self.variables.all.get(tensor) or self._weights.get(tensor) or stored(tensor.data)
        return values[tensor]

    def _translated(self, operation: Operation, inputs: Sequence[Value | None]) -> list[Value]:
        importer, outputs = importer_of(operation), operation.outputs
        assert importer
        takes = importer.takes
        if takes is Takes.EITHER:
            takes = Takes.STEPS if _shares_quantization(operation) else Takes.REALS
        arguments = [_argument(*pair, takes) for pair in zip(inputs, operation.inputs, strict=True)]
        dtype = outputs[0].dtype if outputs else None
        results = importer(arguments, operation.options, operation=operation, translation=self, dtype=dtype)
        if len(results) < len(outputs):
            raise malformed(f"it has {len(outputs)} outputs, where {operation.operator} gives {len(results)}")
        fused = "NONE" if ACTIVATION in importer.keywords else operation.options.get(ACTIVATION, "NONE")
        return [_result(*pair, fused) for pair in zip(results, outputs, strict=False)]


def _shares_quantization(operation: Operation) -> bool:
    """Inputs that are not quantized are indices, sizes and conditions."""
    return on_one_scale(
        [operation.outputs[0], *(x for x in (*operation.operands, *operation.outputs) if x.quantization)]
    )


def _read(value: Value) -> Value:
    return value.value if isinstance(value, Variable) else value


def plain(value: Value) -> Value:
    """A list or a variable as the tensor that it holds."""
    return value.settled().allocated() if isinstance(value, TensorList) else _read(value)


def _argument(value: Value | None, tensor: Tensor | None, takes: Takes) -> Any:
    if value is None or tensor is None:
        return value
    if isinstance(value, TensorList) and (takes is Takes.LISTS or tensor.dtype.hasobject):
        return value
    if not isinstance(wire := plain(value), Wire) or takes in (Takes.STEPS, Takes.LISTS):
        return wire
    held = Stored(wire, tensor.quantization, value if isinstance(value, Variable) else None, tensor.blocks)
    return held if takes is Takes.STORED else held.real


def _result(value: Value, tensor: Tensor, fused: str) -> Value:
    """An importer may give a quantized output as reals or as its steps."""
    if not isinstance(value, Wire):
        return value
    if fused != "NONE":
        value = activation(fused)(value if is_float(value.dtype) else Stored(value, tensor.quantization).real)
    if tensor.quantization and is_float(value.dtype):
        return quantize(value, tensor.quantization.scale, tensor.quantization.zero, tensor.dtype)
    if value.dtype != tensor.dtype:
        raise malformed(f'it gives {value.dtype}, but "{tensor.name}" is {tensor.dtype}')
    return value
