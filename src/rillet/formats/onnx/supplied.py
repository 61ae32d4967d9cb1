"""Nodes whose operators were given to `load`. Those win over the file's own functions, and over the standard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import NodeProto

from rillet.formats.common.refusals import unsupported
from rillet.formats.common.supplied import find_supplied
from rillet.formats.onnx.blocks import Call, Decoder, without_blank_tail
from rillet.formats.onnx.registry import Importer, Value, add_importer
from rillet.graph import scope
from rillet.ops import Wire

_SUPPLIED = "rillet.Supplied"
"""The operator of such a call, and also the attribute that holds what was supplied."""


class SupplyingDecoder(Decoder):
    def _call(self, node: NodeProto, opsets: Mapping[str, int]) -> Call:
        if (supplied := find_supplied(node.domain, node.op_type)) is None:
            return super()._call(node, opsets)
        name = node.name or next(filter(None, node.output))
        with scope.origin(name):
            attributes = {attribute.name: self.attribute(attribute, opsets) for attribute in node.attribute}
        inputs, outputs = tuple(node.input), without_blank_tail(node.output)
        return Call(name, "", _SUPPLIED, 0, inputs, outputs, {**attributes, _SUPPLIED: supplied}, None)


@dataclass(frozen=True)
class _Handover(Importer):
    """What was supplied checks the inputs and attributes itself."""

    def __call__(
        self, inputs: Sequence[Value | None], attributes: Mapping[str, Any], *, opset: int, outputs: int
    ) -> Sequence[Value]:
        own = dict(attributes)
        supplied, wires = own.pop(_SUPPLIED, None), [x for x in inputs if isinstance(x, Wire | None)]
        if not hasattr(supplied, "build") or len(wires) < len(inputs) or any(map(callable, own.values())):
            raise unsupported("an operator from ops= takes only tensors, and no graphs as attributes")
        results: Sequence[Wire] = supplied.build(wires, own)
        if len(results) < outputs:
            raise unsupported(f"it has {outputs} outputs, but its operator gives {len(results)}")
        return results


add_importer(_SUPPLIED, _Handover(find_supplied, 0, None))
