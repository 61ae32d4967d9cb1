"""Sequences and optionals among a model's inputs and outputs, rewritten as tensors.

An input is one tensor for each item. A sequence that is an output is two, however many items it has: all their
elements, and the rank and sizes of each.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from onnx import GraphProto, ModelProto, TypeProto, ValueInfoProto, helper, parser

from rillet.formats.onnx.header import default_inputs, weight_names
from rillet.formats.onnx.reader import parse
from rillet.graph import Array, InputError

Layouts: TypeAlias = tuple[int | None, ...]
"""For each input, how many tensors it holds, and for each output 1. None is an empty optional."""

_AS_TENSORS = """
    <domain: "rillet", opset_import: ["" : 18]>
    AsTensors <none> (items) => (elements, shapes) {
        no_elements = Constant <value: tensor = @none> ()
        no_shapes = Constant <value = int64[0] {}> ()
        flat = Constant <value_ints = [-1]> ()
        count = SequenceLength(items)
        any = Cast <to = 9> (count)
        elements, shapes = If(any) <
            else_branch = empty () => (a, b) { a = Identity(no_elements)  b = Identity(no_shapes) },
            then_branch = filled () => (c, d) {
                c, d = Loop(count, "", no_elements, no_shapes) <body = trip (i, on, old, sizes) => (on, new, more) {
                    item = SequenceAt(items, i)
                    row = Reshape(item, flat)
                    new = Concat <axis = 0> (old, row)
                    shape = Shape(item)
                    rank = Shape(shape)
                    more = Concat <axis = 0> (sizes, rank, shape)
                }>
            }>
    }"""


def _is_optional(info: ValueInfoProto) -> bool:
    return bool(info.type.HasField("optional_type"))


def _content(info: ValueInfoProto) -> TypeProto:
    return info.type.optional_type.elem_type if _is_optional(info) else info.type


def _is_sequence(info: ValueInfoProto) -> bool:
    """Of tensors. A `Program` itself gives a classifier's sequence of maps."""
    content = _content(info)
    return bool(content.HasField("sequence_type") and not content.sequence_type.elem_type.HasField("map_type"))


def _is_container(info: ValueInfoProto) -> bool:
    return _is_optional(info) or _is_sequence(info)


def _items(info: ValueInfoProto, count: int | None) -> list[str]:
    """The names of the tensors that stand for it."""
    return [f"{info.name}[{i}]" for i in range(count or 0)] if _is_container(info) else [info.name]


class Boundary:
    def __init__(self, model: ModelProto) -> None:
        model = parse(model, "the model")
        graph = model.graph
        weights = weight_names(model)
        self.input_names = [info.name for info in graph.input if info.name not in weights]
        self.output_names = [info.name for info in graph.output]
        self.has_containers = any(map(_is_container, [*graph.input, *graph.output]))
        self._model = _copy(model) if self.has_containers else model
        self._inputs = [info for info in self._model.graph.input if info.name not in weights]
        self._defaults = {info.name: info for info in default_inputs(self._model)}
        self._outputs = list(self._model.graph.output)

    def split(self, feeds: Mapping[str, Any]) -> tuple[Layouts, dict[str, Any]]:
        """What the feeds hold, and their tensors."""
        if feeds.keys() - self._defaults.keys() != set(self.input_names):
            raise InputError(f"the model takes the inputs {self.input_names}, but was given {list(feeds)}.")
        layouts, tensors = list[int | None](), {name: feeds[name] for name in self._defaults if name in feeds}
        for info in self._inputs:
            feed = feeds[info.name]
            if feed is None and _is_optional(info):
                layouts.append(None)
                continue
            if _is_sequence(info) and not isinstance(feed, list | tuple):
                raise InputError(f'"{info.name}" is a sequence. Feed it a list of arrays, not {type(feed).__name__}.')
            items = feed if _is_sequence(info) else [feed]
            layouts.append(len(items))
            tensors.update(zip(_items(info, len(items)), items, strict=True))
        return tuple(layouts), tensors

    def output_layouts(self, probe: Callable[[], Mapping[str, Any]]) -> Layouts:
        """`probe` runs the model that was flattened with no outputs' layouts."""
        filled = probe() if any(map(_is_optional, self._outputs)) else {}
        return tuple(1 if filled.get(_flag_name(info), True) else None for info in self._outputs)

    def join(self, layouts: Layouts, tensors: Mapping[str, Any]) -> list[Any]:
        def value(info: ValueInfoProto) -> Any:
            parts = [tensors[name] for name in _parts(info)]
            return list(_unflattened(*parts)) if _is_sequence(info) else parts[0]

        return [value(info) if count else None for info, count in zip(self._outputs, layouts, strict=True)]

    def example(self) -> ModelProto:
        """Flattened for one tensor in each input."""
        if not self.has_containers:
            return self._model
        return self.flattened((1,) * len(self._inputs), None)

    def flattened(self, inputs: Layouts, outputs: Layouts | None) -> ModelProto:
        """A model of tensors alone. Without `outputs`, it tells which outputs hold a value."""
        model = _copy(self._model)
        graph = model.graph
        del graph.input[:], graph.output[:]
        graph.input.extend(self._defaults.values())
        for info, count in zip(self._inputs, inputs, strict=True):
            _add_input(graph, info, count)
        for info, count in zip(self._outputs, outputs or (), strict=False):
            if count:
                _add_output(graph, info)
        if not graph.output:  # a model needs some output, even if its optionals are all empty
            for info in self._outputs:
                graph.node.append(helper.make_node("OptionalHasElement", [info.name], [_flag_name(info)]))
                graph.output.add(name=_flag_name(info))
        model.functions.append(parser.parse_function(_AS_TENSORS))
        return model


def _copy(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def _add_input(graph: GraphProto, info: ValueInfoProto, count: int | None) -> None:
    items, content = _items(info, count), _content(info)
    item_type = TypeProto()
    item_type.CopyFrom(content.sequence_type.elem_type if _is_sequence(info) else content)
    for dim in item_type.tensor_type.shape.dim if _is_sequence(info) else ():
        dim.ClearField("dim_param")  # one name does not make the items equally long
    graph.input.extend(helper.make_value_info(name, item_type) for name in items)
    if _is_sequence(info) and count == 0:
        graph.node.append(helper.make_node("SequenceEmpty", [], [info.name], dtype=item_type.tensor_type.elem_type))
    elif _is_container(info):
        operator = "SequenceConstruct" if _is_sequence(info) and count else "Optional"
        graph.node.append(helper.make_node(operator, items, [info.name]))


def _add_output(graph: GraphProto, info: ValueInfoProto) -> None:
    parts = _parts(info)
    if _is_sequence(info):
        none = helper.make_tensor("", _content(info).sequence_type.elem_type.tensor_type.elem_type, [0], [])
        graph.node.append(helper.make_node("AsTensors", [info.name], parts, info.name, domain="rillet", none=none))
    elif _is_optional(info):
        graph.node.append(helper.make_node("OptionalGetElement", [info.name], parts))
    graph.output.extend(ValueInfoProto(name=name) for name in parts)


def _parts(info: ValueInfoProto) -> list[str]:
    """The names of the tensors that stand for an output."""
    return [f"{info.name}[elements]", f"{info.name}[shapes]"] if _is_sequence(info) else _items(info, 1)


def _flag_name(info: ValueInfoProto) -> str:
    return f"{info.name}[filled]"


def _unflattened(elements: Array, shapes: Array) -> Iterator[Array]:
    numbers, start = iter(shapes.tolist()), 0
    for rank in numbers:
        shape = [next(numbers) for _ in range(rank)]
        yield elements[start : (start := start + math.prod(shape))].reshape(shape)
