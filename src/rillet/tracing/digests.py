"""Graphs as digests. Whatever a traced function read, from closures, globals or helpers, is in its graph."""

from __future__ import annotations

import dataclasses
import hashlib
import secrets
import sys
from functools import cached_property
from typing import Any

import numpy as np

from rillet.graph import Expr, Graph, Guard
from rillet.graph.encoding import encode_dim
from rillet.ops import MiniOp
from rillet.ops.elementwise import BUILT_IN


class Digest:
    def __init__(self, graph: Graph) -> None:
        self._meaning, self._wording = hashlib.sha256(), hashlib.sha256()
        self.is_complete = True
        """False if the graph holds code from outside, such as an `Op` with methods, which no digest can cover."""
        self._add(graph)
        self.fingerprint = self._meaning.hexdigest()
        """Of what the graph computes."""
        self.key = self.fingerprint + (self._wording.hexdigest() if self.is_complete else secrets.token_hex())
        """Of its nodes' names too. An incomplete digest has a key that is never met again."""

    @cached_property
    def _own(self) -> set[MiniOp]:
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("rillet.")]
        return {x for module in modules for x in vars(module).values() if isinstance(x, MiniOp)}

    def _add(self, value: Any) -> None:
        match value:
            case Graph():
                self._add_graph(value)
            case Guard(left, right, exact, origin, reason):
                self._add((left, right, exact))
                self._wording.update(ascii((origin, reason)).encode())
            case None | int() | float() | str() | np.generic():
                self._meaning.update(f"{value!a},".encode())
            case Expr():
                self._add(repr(encode_dim(value)))
            case np.dtype():
                self._add(value.name)
            case np.ndarray() if value.dtype.hasobject:
                self._add((value.shape, ascii(value.tolist())))
            case np.ndarray():
                self._add((value.dtype, value.shape))
                self._meaning.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            case tuple() | list():
                for item in (len(value), *value):
                    self._add(item)
            case MiniOp():
                self.is_complete &= value is BUILT_IN.get(value.name) or value in self._own
                self._add(value.name)
            case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
                self.is_complete &= type(value).__module__.startswith("rillet.")
                fields = (getattr(value, field.name) for field in dataclasses.fields(value) if field.compare)
                self._add((type(value).__name__, *fields))
            case _:
                self.is_complete = False
                self._add((type(value).__name__, str(getattr(value, "name", ""))))

    def _add_graph(self, graph: Graph) -> None:
        numbers = {wire: i for i, wire in enumerate(wire for node in graph.nodes for wire in node.outputs)}
        self._add(len(graph.nodes))
        for node in graph.nodes:
            self._add((node.op, [numbers[wire] for wire in node.inputs]))
            self._wording.update(ascii(node.origin).encode())
        ends = ([numbers[wire] for wire in wires] for wires in (graph.inputs, graph.outputs))
        self._add((*ends, graph.output_names, graph.guards, graph.states, repr(graph.pulsing)))
