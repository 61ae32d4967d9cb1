"""ONNX graphs and functions as plain blocks of calls: decoded once, pruned to what is needed, and in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from rillet.formats.common.importers import Importer
from rillet.formats.common.refusals import malformed, with_places
from rillet.formats.common.supplied import NONE_SUPPLIED, SUPPLIED, Supplied
from rillet.formats.onnx import operators  # noqa: F401  (registers the importers)
from rillet.formats.onnx.messages import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto
from rillet.formats.onnx.registry import IMPORTERS, qualified
from rillet.formats.onnx.tensors import TensorStore
from rillet.graph import Array, LoadError, scope

_TUNED = "com.microsoft.nchwc.", "com.ms.internal.nhwc.", "com.microsoft.NhwcFusedConv"
_ADOPTED = {"com.microsoft.CausalConvWithState": 29, "com.microsoft.LinearAttention": 29}
"""Operators that the standard has taken over, each with a version of it that has them."""
_NOT_ADOPTED = {"channels_last": 0, "ndim": 1, "state_window": 0}
"""Their attributes that it lacks, at the values that make no difference."""
_MEANINGLESS = "consumed_inputs"  # the first opset's hint that a buffer may be reused

_KINDS: dict[int, tuple[str, str | None]] = {
    AttributeProto.FLOAT: ("f", "float"),
    AttributeProto.INT: ("i", "int"),
    AttributeProto.STRING: ("s", "str"),
    AttributeProto.TENSOR: ("t", "Array"),
    AttributeProto.GRAPH: ("g", "Subgraph"),
    AttributeProto.SPARSE_TENSOR: ("sparse_tensor", None),
    AttributeProto.TYPE_PROTO: ("tp", None),
    AttributeProto.FLOATS: ("floats", "Sequence[float]"),
    AttributeProto.INTS: ("ints", "Sequence[int]"),
    AttributeProto.STRINGS: ("strings", "Sequence[str]"),
    AttributeProto.TENSORS: ("tensors", None),
    AttributeProto.GRAPHS: ("graphs", None),
    AttributeProto.SPARSE_TENSORS: ("sparse_tensors", None),
    AttributeProto.TYPE_PROTOS: ("type_protos", None),
}
"""For each type of attribute: the field that holds its value, and how an importer annotates such a parameter."""


@dataclass(frozen=True)
class Reference:
    """Stands for an attribute of the call to the enclosing function."""

    name: str


@dataclass(frozen=True)
class Call:
    name: str
    domain: str
    operator: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    function: Block | None
    """The model's own definition of the operator."""

    @property
    def reads(self) -> list[str]:
        captured = (name for value in self.attributes.values() if isinstance(value, Block) for name in value.captures)
        return [*filter(None, self.inputs), *captured]

    @property
    def blocks(self) -> list[Block]:
        """Its function and its bodies."""
        return [x for x in (self.function, *self.attributes.values()) if isinstance(x, Block)]


@dataclass(frozen=True)
class Block:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    calls: Sequence[Call]
    constants: Mapping[str, Array]
    reads: frozenset[str]
    """The inputs and outer tensors that the outputs need."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """A function's attributes, with None for those that have no default."""

    @property
    def captures(self) -> list[str]:
        return sorted(self.reads.difference(self.inputs))


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


@cache
def find_schema(domain: str, operator: str, opset: int) -> Any:
    """The standard's `OpSchema`, or None. The first call is slow, so a well-formed common node does without."""
    from onnx import defs

    try:
        return defs.get_schema(operator, min(opset, 2**31 - 1), domain)
    except defs.SchemaError:
        return None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _without_blank_tail(names: Iterable[str]) -> tuple[str, ...]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


class Decoder:
    """Turns protobuf messages into blocks, and notes each operator that cannot be imported."""

    def __init__(
        self, store: TensorStore, functions: Iterable[FunctionProto] = (), supplied: Supplied = NONE_SUPPLIED
    ) -> None:
        """The `supplied` operators win over the file's own functions, and over the standard."""
        self._store, self._supplied = store, supplied
        self._definitions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self._functions: dict[tuple[str, str, str], Block | None] = {}
        self.unsupported: dict[str, list[str]] = defaultdict(list)

    def refuse_unsupported(self) -> None:
        if tuned := {name: places for name, places in self.unsupported.items() if name.startswith(_TUNED)}:
            raise LoadError(
                f"onnxruntime laid this model out for one processor, with {with_places(tuned)}. Load the original "
                "file, or save it again with graph_optimization_level = ORT_ENABLE_EXTENDED."
            )
        if self.unsupported:
            listed = with_places(self.unsupported)
            raise LoadError(
                f"unsupported operators: {listed}. Write them with rillet.op and pass them as ops=, "
                "or cut the model around them with inputs= or outputs=."
            )

    def graph(
        self, graph: GraphProto, opsets: Mapping[str, int], inputs: Sequence[str], outputs: Sequence[str]
    ) -> Block:
        tensors = {t.name: t for t in graph.initializer} | {t.values.name: t for t in graph.sparse_initializer}
        calls, reads = self._needed_calls(graph.node, opsets, {*inputs, *tensors}, outputs)
        constants = {
            name: self._store.read(tensor, name)
            for name, tensor in tensors.items()
            if name in reads and name not in inputs
        }
        return Block(tuple(inputs), tuple(outputs), calls, constants, frozenset(reads.difference(constants)))

    def function(self, function: FunctionProto, outer_opsets: Mapping[str, int]) -> Block:
        opsets = {**outer_opsets, **opsets_of(function.opset_import)}
        calls, reads = self._needed_calls(function.node, opsets, set(function.input), function.output)
        defaults = dict.fromkeys(function.attribute) | {
            attribute.name: self.attribute(attribute, opsets) for attribute in function.attribute_proto
        }
        return Block(tuple(function.input), tuple(function.output), calls, {}, frozenset(reads), defaults)

    def _needed_calls(
        self, nodes: Sequence[NodeProto], opsets: Mapping[str, int], given: Collection[str], outputs: Iterable[str]
    ) -> tuple[list[Call], set[str]]:
        """The calls that lead from `given` to `outputs`, and the tensors they read that none of them makes."""
        makers: dict[str, int] = {}
        for index, node in enumerate(nodes):
            for name in node.output:
                if name and name not in given and makers.setdefault(name, index) != index:
                    raise LoadError(f'two nodes make the tensor "{name}". Export the model again, or rename one.')
        calls: dict[int, Call] = {}
        reads, pending = set(), list(outputs)
        while pending:
            name = pending.pop()
            if name not in makers:
                reads.add(name)
            elif makers[name] not in calls:
                calls[makers[name]] = call = self._call(nodes[makers[name]], opsets)
                pending += call.reads
        return _in_running_order(calls, makers), reads

    def _call(self, node: NodeProto, opsets: Mapping[str, int]) -> Call:
        name = str(node.name or next(filter(None, node.output)))  # it is bytes unless it is UTF-8
        domain = _domain(node.domain)
        if (key := f"{domain}::{node.op_type}" if domain else node.op_type) in self._supplied:
            with scope.origin(name):
                given = {x.name: self.attribute(x, opsets) for x in node.attribute} | {SUPPLIED: self._supplied[key]}
            return Call(name, "", SUPPLIED, 0, tuple(node.input), _without_blank_tail(node.output), given, None)
        opset, given_attributes = opsets.get(domain, 0), list(node.attribute)
        if since := _ADOPTED.get(qualified(domain, node.op_type)):
            domain, opset = "", since
            given_attributes = [x for x in given_attributes if _NOT_ADOPTED.get(x.name) != x.i]
        schema = partial(find_schema, domain, node.op_type, opset)
        with scope.origin(name):
            # The standard's meaning wins over a function of the same name, which is only its slower spelling.
            importer = IMPORTERS.find(qualified(domain, node.op_type), opset)
            local = domain, node.op_type, node.overload
            is_local = local in self._definitions and not (importer and schema())
            function = self._local(local, opsets) if is_local else None
            if not (importer or function or (schema() and has_body(schema()))):
                self.unsupported[qualified(domain, node.op_type)].insert(0, name)
            attributes = {}
            for attribute in given_attributes:
                if not (function or (importer and takes(importer, attribute.name, attribute.type))) and schema():
                    _check_type(attribute, schema())
                if attribute.name != _MEANINGLESS:
                    attributes[attribute.name] = self.attribute(attribute, opsets)
        # A blank name is an absent output, but a variadic one keeps its place: a Split still has that many parts.
        inputs, outputs = _without_blank_tail(node.input), _without_blank_tail(node.output)
        if len(outputs) < len(node.output) and _is_variadic(schema()):
            outputs = tuple(node.output)
        return Call(name, domain, node.op_type, opset, inputs, outputs, attributes, function)

    def _local(self, key: tuple[str, str, str], opsets: Mapping[str, int]) -> Block | None:
        if key not in self._functions:
            self._functions[key] = None
            self._functions[key] = self.function(self._definitions[key], opsets)
        if self._functions[key] is None:
            raise malformed(f'the function "{key[1]}" calls itself')
        return self._functions[key]

    def attribute(self, attribute: AttributeProto, opsets: Mapping[str, int]) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        if attribute.type == AttributeProto.UNDEFINED:
            raise malformed(f"its attribute {attribute.name} has no type")
        value = getattr(attribute, _KINDS[attribute.type][0])
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [item.decode(errors="replace") for item in value]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self._store.read(value, scope.current_origin())
            case AttributeProto.GRAPH:
                tensors = {tensor.name for tensor in value.initializer}
                inputs = [info.name for info in value.input if info.name not in tensors]
                return self.graph(value, opsets, inputs, [info.name for info in value.output])
        return list(value) if isinstance(value, Sequence) else value


def takes(importer: Importer, attribute: str, kind: int) -> bool:
    """Whether the importer declares an attribute of this name and type."""
    return kind in _KINDS and _KINDS[kind][1] in importer.attributes.get(attribute, "").split(" | ")


def has_body(schema: Any) -> bool:
    """Whether the standard spells this operator with others."""
    return bool(schema.has_function or schema.has_context_dependent_function)


def _is_variadic(schema: Any) -> bool:
    return bool(schema) and any(output.option == output.option.Variadic for output in schema.outputs)


def _check_type(attribute: AttributeProto, schema: Any) -> None:
    expected = _attribute_types(schema).get(attribute.name, attribute.type)
    if attribute.type != expected and not attribute.ref_attr_name:
        given, wanted = (AttributeProto.AttributeType.Name(kind).lower() for kind in (attribute.type, expected))
        raise malformed(f"its attribute {attribute.name} is of type {given}, not {wanted}")


@cache
def _attribute_types(schema: Any) -> dict[str, int]:
    return {name: attribute.type.value for name, attribute in schema.attributes.items()}


def _in_running_order(calls: Mapping[int, Call], makers: Mapping[str, int]) -> list[Call]:
    """The file's order, but with each call after those that it reads."""
    done: dict[int, Call] = {}
    entered = set()
    pending = sorted(calls, reverse=True)
    while pending:
        index = pending[-1]
        waiting = [makers[name] for name in calls[index].reads if name in makers and makers[name] not in done]
        if not waiting:
            done.setdefault(pending.pop(), calls[index])
        elif index in entered:
            raise LoadError(f'"{calls[index].name}" depends on its own output. Export the model again.')
        entered.add(index)
        pending += waiting
    return list(done.values())
