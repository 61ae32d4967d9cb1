"""Runs a block's calls on wires, which adds the core operators that mean the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rillet.formats.common.importers import blaming_node, refuse_unread
from rillet.formats.common.operands import Unsettled
from rillet.formats.common.operators.shapes import RankInDoubt
from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.common.supplied import SUPPLIED, build_supplied
from rillet.formats.onnx.blocks import Block, Call, Decoder, Reference, find_schema
from rillet.formats.onnx.messages import FunctionProto, TypeProto
from rillet.formats.onnx.ranks import either_rank, settled
from rillet.formats.onnx.registry import IMPORTERS, AnySequence, FileSubgraph, Value, qualified
from rillet.formats.onnx.tensors import TensorStore, stored
from rillet.graph import scope
from rillet.ops import Wire, from_sizes

_MOST_DOUBTS = 4  # each doubles what follows it


@dataclass(frozen=True)
class Frame:
    """What a block sees around it."""

    values: Mapping[str, Value | None] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Those of the call to the enclosing function."""
    caller: str = ""
    is_in_file: bool = True
    """False inside the standard's function bodies, whose node names would mean nothing to the user."""

    doubts: int = 0
    """How many enclosing nodes are being taken both ways."""

    def name_of(self, inner: str) -> str:
        return self.caller if not self.is_in_file else f"{self.caller}/{inner}" if self.caller else inner


def translate(block: Block, frame: Frame, inputs: Sequence[Value | None]) -> list[Value]:
    return settled(translate_main(block, frame, inputs))


def translate_main(block: Block, frame: Frame, inputs: Sequence[Value | None]) -> list[Value]:
    """Only the main graph's outputs may be `MaybeSqueezed`."""
    if len(inputs) != len(block.inputs):
        raise malformed(f"its body takes {len(block.inputs)} inputs, but is given {len(inputs)}")
    values = {name: frame.values[name] for name in block.captures if name in frame.values}
    values.update(zip(block.inputs, inputs, strict=True))
    for name, array in block.constants.items():
        with scope.origin(frame.name_of(name)):
            values[name] = stored(array)
    return _translate_calls(block.calls, block.outputs, values, frame)


def _translate_calls(
    calls: Sequence[Call], outputs: Sequence[str], values: dict[str, Value | None], frame: Frame
) -> list[Value]:
    inner = replace(frame, values=values)
    for position, call in enumerate(calls):
        try:
            with scope.origin(frame.name_of(call.name)):
                made = _translate_call(call, inner)
        except RankInDoubt as doubt:
            may_fork, doubt.may_fork = doubt.may_fork, False  # it is not the doubt of a node around this block
            if not may_fork or frame.doubts >= _MOST_DOUBTS:
                raise
            return _both_ways(doubt, calls[position:], outputs, values, frame)
        for name, result in zip(call.outputs, made, strict=False):
            values.setdefault(name, result)  # where the model is cut, the input stands
    results = [value for name in outputs if (value := values.get(name)) is not None]
    if len(results) < len(outputs):
        raise malformed("nothing makes an output of its body")
    return results


def _both_ways(
    doubt: RankInDoubt, calls: Sequence[Call], outputs: Sequence[str], values: dict[str, Value | None], frame: Frame
) -> list[Value]:
    """The calls after one whose rank the data decide. Those that depend on it are in both arms of an `If`."""
    fork, tainted, dependent, others = calls[0], set(calls[0].outputs), list[Call](), list[Call]()
    for call in calls[1:]:
        (others if tainted.isdisjoint(call.reads) else dependent).append(call)
        tainted.update(call.outputs if dependent and dependent[-1] is call else ())
    needed = [name for call in others for name in call.outputs if name]
    values |= zip(needed, _translate_calls(others, needed, values, frame), strict=True)
    settled(values[name] for call in dependent for name in call.reads if name in values)
    names, inner = [name for name in outputs if name in tainted], replace(frame, doubts=frame.doubts + 1)

    def arm(results: Sequence[Value]) -> list[Value]:
        return _translate_calls(dependent, names, {**values, **dict(zip(fork.outputs, results, strict=False))}, inner)

    with scope.origin(frame.name_of(fork.name)):
        values |= zip(names, either_rank(doubt, arm), strict=True)
    return _translate_calls((), outputs, values, frame)


def _translate_call(call: Call, frame: Frame) -> Sequence[Value]:
    if missing := [name for name in call.inputs if name and name not in frame.values]:
        raise malformed(f'it reads "{missing[0]}", which nothing makes')
    inputs = [frame.values[name] if name else None for name in call.inputs]
    attributes = _bound_attributes(call, frame)
    with blaming_node(call.operator, map(_described, inputs)):
        if call.function:
            results: Sequence[Value] = _inline(call.function, inputs, attributes, frame)
        elif call.operator == SUPPLIED:
            results = build_supplied(inputs, attributes)
            if len(results) < len(call.outputs):
                raise unsupported(f"it has {len(call.outputs)} outputs, but its operator gives {len(results)}")
        elif importer := IMPORTERS.find(qualified(call.domain, call.operator), call.opset):
            results = importer(inputs, attributes, opset=call.opset, outputs=len(call.outputs))
        else:
            results = _inline_standard(call, inputs, attributes)
    if any(call.outputs[len(results) :]):
        raise unsupported(f"it has {len(call.outputs)} outputs, but this {call.operator} gives {len(results)}")
    return results


def _described(value: Value | None) -> str:
    if isinstance(value, Wire):
        return f"[{value.fact}]"
    return "a sequence" if isinstance(value, AnySequence) else "an empty optional" if value else "nothing"


def _bound_attributes(call: Call, frame: Frame) -> dict[str, Any]:
    bound = {}
    for name, value in call.attributes.items():
        if isinstance(value, Reference):
            value = frame.attributes.get(value.name)
        if value is not None:
            bound[name] = _subgraph(value, frame) if isinstance(value, Block) else value
    return bound


def _subgraph(block: Block, frame: Frame) -> FileSubgraph:
    sources = {name: position for position, name in enumerate(block.inputs) if name not in block.constants}
    for call in block.calls:
        is_identity = not call.function and qualified(call.domain, call.operator) == "Identity"
        if is_identity and len(call.inputs) == len(call.outputs) == 1 and call.inputs[0] in sources:
            sources.setdefault(call.outputs[0], sources[call.inputs[0]])
    passes_on = {position: sources[name] for position, name in enumerate(block.outputs) if name in sources}
    return FileSubgraph(partial(translate, block, frame), passes_on)


def _inline(
    function: Block, inputs: Sequence[Value | None], attributes: Mapping[str, Any], outer: Frame
) -> list[Value]:
    if outer.is_in_file and (unread := [name for name in attributes if name not in function.defaults]):
        raise malformed(f"its function has no attribute {', '.join(unread)}")
    frame = replace(outer, values={}, attributes={**function.defaults, **attributes}, caller=scope.current_origin())
    return translate(function, frame, [*inputs, *[None] * (len(function.inputs) - len(inputs))])


def _inline_standard(call: Call, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> list[Value]:
    """For an operator with no importer, the standard's own spelling of it with simpler ones."""
    from onnx import checker, helper, shape_inference  # for start-up time

    schema: Any = find_schema(call.domain, call.operator, call.opset)
    refuse_unread([name for name in attributes if name not in schema.attributes or callable(attributes[name])])
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, call.opset)
        content = schema.get_function_with_opset_version(version)
    else:
        version = _nearest(schema.context_dependent_function_opset_versions, call.opset)
        names = [name if value else "" for name, value in zip(call.inputs, inputs, strict=True)]
        node = helper.make_node(call.operator, names, call.outputs, domain=call.domain, **attributes)
        types = [_type_of(value).SerializeToString() for value in inputs]
        try:
            content = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        except (shape_inference.InferenceError, checker.ValidationError, RuntimeError) as error:
            raise malformed(str(error).rstrip(".")) from None
    body = FunctionProto.FromString(content)
    if not body.node:
        sizes = [dim for x in inputs if isinstance(x, Wire) for dim in x.shape if not isinstance(dim, int)]
        if sizes:  # the body may be written only for fixed ones
            raise Unsettled("the shapes of its inputs", from_sizes(sizes), shapes_first=True)
        raise unsupported(f"the standard defines no {call.operator} with these inputs and attributes")

    # A body may leave out the outputs that the node leaves blank, and then they have no maker.
    made = {name for node in body.node for name in node.output}
    kept = {index: name for index, name in enumerate(body.output) if name in made}
    body.output[:] = kept.values()
    decoder = Decoder(TensorStore(None))
    function = decoder.function(body, {call.domain: version})
    if decoder.unsupported:
        raise unsupported(f"{call.operator} needs the unsupported operators {', '.join(decoder.unsupported)}")
    declared = ((name, attribute.default_value) for name, attribute in schema.attributes.items())
    defaults = {name: decoder.attribute(default, {}) for name, default in declared if default.type}
    inlined = _inline(function, inputs, defaults | dict(attributes), Frame(is_in_file=False))
    results = dict(zip(kept, inlined, strict=True))
    if any(name and index not in results for index, name in enumerate(call.outputs)):
        raise malformed(f"{call.operator} with these inputs does not give all of its outputs")
    return [results.get(index, results[0]) for index in range(len(call.outputs))]


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(value: Value | None) -> TypeProto:
    from onnx import helper  # for start-up time

    if not isinstance(value, Wire):
        return TypeProto()
    shape = [dim if isinstance(dim, int) else None for dim in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
