"""Turns wires into the nodes of an ONNX graph, spelling each as it is needed."""

from __future__ import annotations

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from rillet.formats.onnx.metadata import Binding, Metadata
from rillet.formats.onnx.writer.checks import guard_checks
from rillet.formats.onnx.writer.sizes import lengths_from, spell_sizes, symbols_from
from rillet.formats.onnx.writer.sources import element_code
from rillet.formats.onnx.writer.table import Body, Standard, spell
from rillet.graph import Array, Dim, Error, Graph, Node, dims, scope
from rillet.ops import Constant, Einsum, Measure, Reshape, Sizes, Wire, constant, known
from rillet.ops.quantization import Dequantize


@dataclass
class Contents:
    """What all graphs of one file share."""

    taken: set[str]
    metadata: Metadata = field(default_factory=Metadata)
    weights: dict[str, Array] = field(default_factory=dict)
    spell: Callable[[Node[Any]], Sequence[Wire]] = spell
    names_origins: bool = True
    """Not in a function, whose callers share it."""
    _constants: dict[Constant, str] = field(default_factory=dict)
    _serials: dict[str, Iterator[int]] = field(default_factory=lambda: defaultdict(lambda: itertools.count(1)))

    def fresh_name(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            name = f"{stem}.{next(self._serials[stem])}"
        self.taken.add(name)
        return name

    def store(self, op: Constant) -> str:
        if op not in self._constants:
            element_code(op.value.dtype)
            self._constants[op] = name = self.fresh_name("constant")
            self.weights[name] = op.value
        return self._constants[op]


class GraphWriter:
    """Use it inside the scope of its graph."""

    def __init__(self, graph: Graph, contents: Contents, parent: GraphWriter | None = None) -> None:
        self._graph, self._contents, self._parent = graph, contents, parent
        self._nodes: list[NodeProto] = []
        self._names: ChainMap[Wire, str] = parent._names.new_child() if parent else ChainMap()
        self._written: ChainMap[Hashable, Sequence[str]] = parent._written.new_child() if parent else ChainMap()
        self._spellings: dict[Wire, Wire] = {}
        self._symbols: dict[str, Wire] = {}
        self._lengths: dict[Dim, Wire] = {}
        self._unsigned: set[str] = set()
        self._bindings: dict[str, Sequence[Binding]] = {}
        for node in graph.nodes:
            if isinstance(node.op, Measure):
                self._symbols[node.op.symbol] = node.output.reshape([1])
            elif node.op.binds:
                self.bind(node.op.binds, node.outputs)

    def bind(self, symbols: Iterable[str], wires: Sequence[Wire]) -> None:
        """Take these symbols from the shapes of these wires."""
        self._symbols |= symbols_from(wires, symbols)

    def define(self, symbol: str, value: Wire) -> None:
        self._symbols[symbol] = value

    def note_lengths(self, wires: Sequence[Wire]) -> None:
        """Take from the shapes of these wires the sizes that do not tell their symbols, such as `T//160`."""
        self._lengths |= lengths_from(wires)

    def substitute(self, wire: Wire, by: Wire) -> None:
        self._spellings[wire] = by

    def declare(self, name: str, wire: Wire) -> ValueInfoProto:
        self._names[wire] = name
        return self._described(name, wire)

    def close(
        self,
        inputs: Sequence[ValueInfoProto],
        outputs: Iterable[tuple[str, Wire]],
        key: str,
        checks: Iterable[Wire] = (),
    ) -> GraphProto:
        """`key` is what the metadata know this graph by. The `checks` are written though nothing reads them."""
        described = []
        for name, wire in outputs:
            if (made := self.name(wire)) != name:
                self._nodes.append(helper.make_node("Identity", [made], [name]))
            described.append(self._described(name, wire))
        for wire in checks:
            self.name(wire)
        metadata = self._contents.metadata
        if self._graph.guards:
            metadata.guards[key] = list(self._graph.guards)
        for name, bindings in self._bindings.items():
            metadata.bindings[name] = [replace(b, signed=b.signed and b.symbol not in self._unsigned) for b in bindings]
        return helper.make_graph(self._nodes, key or "rillet", inputs, described)

    def name(self, wire: Wire) -> str:
        """Write whatever `wire` needs. A stack, not recursion: a graph may be thousands of nodes deep."""
        pending = [wire]
        while pending:
            if pending[-1] in self._names:
                pending.pop()
            else:
                with scope.origin(pending[-1].producer.origin):
                    pending += reversed(self._advance(pending[-1]))
        return self._names[wire]

    def _advance(self, wire: Wire) -> Sequence[Wire]:
        """Name `wire`, or give the wires that must be named first."""
        node: Node[Any] = wire.producer
        if wire in self._spellings:
            if self._spellings[wire] not in self._names:
                return [self._spellings[wire]]
            self._names[wire] = self._names[self._spellings[wire]]
        elif isinstance(node.op, Constant):
            self._names[wire] = self._contents.store(node.op)
        elif isinstance(node.op, Standard):
            if waiting := [x for x in (*node.inputs, *node.op.captured) if x not in self._names]:
                return waiting
            self._names.update(zip(node.outputs, self._write(node), strict=True))
        elif self._parent and isinstance(node.op, Dequantize) and all(x.value is not None for x in node.inputs):
            self._names[wire] = self._parent.name(wire)  # onnxruntime fails on one whose weights are in an outer graph
        elif isinstance(node.op, Sizes):
            if self._parent and node.symbols.isdisjoint(self._symbols):
                self._names[wire] = self._parent.name(wire)  # once, not in every step of a loop
            elif len(node.op.values) == 1 and node.op.values[0] in self._lengths:
                self.substitute(wire, self._lengths[node.op.values[0]].reshape(wire.shape).astype(wire.dtype))
            else:
                self.substitute(wire, spell_sizes(node.op, self._symbol))
        elif 0 in wire.shape and not dims.symbols_of(*wire.shape) and not node.op.binds:
            self.substitute(wire, constant([], wire.dtype).reshape(known(wire.shape)))
        elif isinstance(node.op, Reshape) and (source := self._unreshaped(node.inputs[0])) is not node.inputs[0]:
            self.substitute(wire, source.reshape(wire.shape))
        else:
            self._spellings.update(zip(node.outputs, self._contents.spell(node), strict=True))
        return []

    def _unreshaped(self, wire: Wire) -> Wire:
        """Looks through an Einsum too, since its spelling often ends in a Reshape."""
        while isinstance(wire.producer.op, Reshape | Einsum):
            if isinstance(wire.producer.op, Reshape):
                (wire,) = wire.producer.inputs
                continue
            if wire not in self._spellings:
                with scope.origin(wire.producer.origin):
                    self._advance(wire)
            wire = self._spellings[wire]
        return wire

    def _symbol(self, symbol: dims.Symbol) -> Wire:
        if symbol.name not in self._symbols:
            raise Error(f"cannot save the model: no input tells the size {symbol.name}. Give an axis that size alone.")
        if not symbol.signed:
            self._unsigned.add(symbol.name)
        return self._symbols[symbol.name]

    def _write(self, node: Node[Standard]) -> Sequence[str]:
        op, inputs = node.op, [self._names[wire] for wire in node.inputs]
        for position in op.blanks:
            inputs.insert(position, "")
        bodies = {label: self._body(body) for label, body in op.attributes.items() if isinstance(body, Body)}
        is_unique = bodies or not inputs
        key = (
            node
            if is_unique
            else (op.operator, op.function, *inputs, repr(op.attributes), op.bindings, op.is_unclamped)
        )
        if key not in self._written:
            name = self._contents.fresh_name((self._contents.names_origins and node.origin) or op.operator)
            self._written[key] = outputs = [self._contents.fresh_name(f"{name}:{x.slot}") for x in node.outputs]
            attributes: dict[str, Any] = {**op.attributes, **bodies}
            self._nodes.append(written := helper.make_node(op.operator, inputs, outputs, name))
            given = sorted(label for label, value in attributes.items() if value is not None)
            written.attribute.extend(helper.make_attribute(label, attributes[label]) for label in given)
            if op.domain:
                written.domain = op.domain
            if op.function:
                written.domain, written.overload = op.function
            if op.bindings:
                self._bindings[outputs[0]] = op.bindings
            if op.is_unclamped:
                self._contents.metadata.slices.append(outputs[0])
        return self._written[key]

    def _body(self, body: Body) -> GraphProto:
        fresh_name = self._contents.fresh_name
        with body.graph.scope(nested=True):
            inner = GraphWriter(body.graph, self._contents, self)
            inputs = [inner.declare(fresh_name("body.input"), wire) for wire in body.inputs]
            for wire, by in body.given.items():
                inner.substitute(wire, by)
            inner.bind(body.varying, body.graph.inputs)
            outputs = [(fresh_name("body.output"), wire) for wire in body.outputs]
            return inner.close(inputs, outputs, outputs[0][0], [*body.checks, *guard_checks(body.graph)])

    def _described(self, name: str, wire: Wire) -> ValueInfoProto:
        """Only the main graph names its dims: to a runtime, one name is one size in every step and branch."""
        shape = [dim if isinstance(dim, int) else None if self._parent else str(dim) for dim in wire.shape]
        with scope.origin(wire.producer.origin or name):
            return helper.make_tensor_value_info(name, element_code(wire.dtype), shape)
