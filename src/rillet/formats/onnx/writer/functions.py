"""Custom operators as local functions. A node keeps the inputs and attributes that its operator was called with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, helper, numpy_helper

from rillet.formats.onnx.writer.graphs import Contents, GraphWriter
from rillet.formats.onnx.writer.table import OPSET, Standard, spell, unwritable
from rillet.graph import Error, Graph, Node, Op, Rules, dims
from rillet.graph.graph import Replacement
from rillet.ops import Wire
from rillet.ops.calls import Function

_OWN_DOMAIN = "rillet"  # for an operator that names none, since a function cannot be in the standard's

_rewrite = Rules()


@_rewrite(Op)
def expand_all_but_functions(node: Node[Op]) -> Replacement:
    return None if isinstance(node.op, Function) else node.op.expand(node)


def with_only_functions_whole(graph: Graph) -> Graph:
    has_others = any(type(node.op).expand not in (Op.expand, Function.expand) for node in graph.walk())
    return _rewrite.apply(graph) if has_others else graph


class Library:
    """The functions of one file. A body holds what tracing settled, so each that differs is an overload."""

    def __init__(self) -> None:
        self._functions: dict[bytes, FunctionProto] = {}
        self.domains: dict[str, int] = {}
        """Those of the other operators that are not in the default one, with their versions."""

    @property
    def functions(self) -> list[FunctionProto]:
        return list(self._functions.values())

    @property
    def opsets(self) -> list[Any]:
        versions = {function.domain: 1 for function in self.functions} | self.domains | {"": OPSET}
        return [helper.make_opsetid(domain, version) for domain, version in sorted(versions.items())]

    def spell(self, node: Node[Any]) -> Sequence[Wire]:
        op = node.op
        if not isinstance(op, Function):
            wires = spell(node)
            for made in (wire.producer.op for wire in wires):
                if not isinstance(made, Standard) or not made.domain:
                    continue
                if self.domains.setdefault(made.domain, made.version) != made.version:
                    raise unwritable(f"it needs another version of {made.domain} than other nodes do")
            return wires
        attributes = {name: _attribute(value) for name, value in op.attributes.items() if value is not None}
        before = dict(self._functions)
        try:
            for name, value in attributes.items():
                helper.make_attribute(name, value)
            function = self._defined(op, sorted(attributes))
        except (Error, TypeError, ValueError):  # ONNX has no such attribute, or the inputs do not tell some size
            self._functions = before
            return op.expand(node)
        results = tuple(wire.fact for wire in node.outputs)
        call = Standard(function.name, results, attributes, op.blanks, function=(function.domain, function.overload))
        return call.on(*node.inputs)

    def _defined(self, op: Function, attributes: list[str]) -> FunctionProto:
        body, known = op.body, len(op.body.inputs) + len(op.blanks)
        inputs, outputs = [f"input{i}" for i in range(known)], [f"output{i}" for i in range(len(body.outputs))]
        contents = Contents({*inputs, *outputs}, spell=self.spell, names_origins=False)
        with body.scope(nested=True):
            writer = GraphWriter(body, contents)
            given = (name for i, name in enumerate(inputs) if i not in op.blanks)
            declared = list(map(writer.declare, given, body.inputs))
            writer.bind(dims.symbols_of(*(dim for wire in body.inputs for dim in wire.shape)), body.inputs)
            writer.note_lengths(body.inputs)
            nodes = writer.close(declared, zip(outputs, body.outputs, strict=True), op.title).node
        constants = (
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
            for name, value in contents.weights.items()
        )
        domain, _, name = op.title.rpartition("::")
        function = helper.make_function(
            domain or _OWN_DOMAIN, name, inputs, outputs, [*constants, *nodes], [], attributes
        )
        key = function.SerializeToString()
        if key not in self._functions:
            if earlier := sum((f.domain, f.name) == (function.domain, name) for f in self.functions):
                function.overload = str(earlier)
            function.opset_import.extend(self.opsets)
            self._functions[key] = function
        return self._functions[key]


def _attribute(value: Any) -> Any:
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
