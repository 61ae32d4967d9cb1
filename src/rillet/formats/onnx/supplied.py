"""Nodes whose operators were given to `load`. Those win over the file's own functions, and over the standard."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from onnx import FunctionProto, NodeProto

from rillet.formats.common.reader import UserOperator
from rillet.formats.common.refusals import unsupported
from rillet.formats.onnx.blocks import Call, Decoder, without_blank_tail
from rillet.formats.onnx.registry import Value
from rillet.formats.onnx.tensors import TensorStore
from rillet.graph import scope
from rillet.ops import Wire

SUPPLIED = "rillet.Supplied"
"""The operator of such a call, and also the attribute that holds its name in `ops=`."""


class SupplyingDecoder(Decoder):
    def __init__(self, store: TensorStore, functions: Iterable[FunctionProto], supplied: Collection[str]) -> None:
        super().__init__(store, functions)
        self._supplied = supplied

    def _call(self, node: NodeProto, opsets: Mapping[str, int]) -> Call:
        key = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}::{node.op_type}"
        if key not in self._supplied:
            return super()._call(node, opsets)
        name = node.name or next(filter(None, node.output))
        with scope.origin(name):
            attributes = {attribute.name: self.attribute(attribute, opsets) for attribute in node.attribute}
        inputs, outputs = tuple(node.input), without_blank_tail(node.output)
        return Call(name, "", SUPPLIED, 0, inputs, outputs, {**attributes, SUPPLIED: key}, None)


def build_supplied(
    operators: Mapping[str, UserOperator], inputs: Sequence[Value | None], attributes: Mapping[str, Any], outputs: int
) -> Sequence[Wire]:
    own, wires = dict(attributes), [x for x in inputs if isinstance(x, Wire | None)]
    if len(wires) < len(inputs) or any(map(callable, own.values())):
        raise unsupported("an operator from ops= takes only tensors, and no graphs as attributes")
    results = operators[own.pop(SUPPLIED)].build(wires, own)
    if len(results) < outputs:
        raise unsupported(f"it has {outputs} outputs, but its operator gives {len(results)}")
    return results
