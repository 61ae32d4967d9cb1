"""Sequences and optionals among a model's inputs and outputs, rewritten as one tensor for each item."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from onnx import GraphProto, ModelProto, TypeProto, ValueInfoProto, helper

from rillet.formats.onnx.header import default_inputs, weight_names
from rillet.formats.onnx.reader import parse
from rillet.graph import InputError

Layouts: TypeAlias = tuple[int | None, ...]
"""For each input or output, how many tensors it holds. None is an empty optional."""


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

    def output_layouts(self, count: Callable[[], Mapping[str, Any]]) -> Layouts:
        """`count` runs the model that was flattened with no outputs' layouts."""
        counts = count() if any(map(_is_container, self._outputs)) else {}
        found = (int(counts.get(_count_name(info), 1)) for info in self._outputs)
        return tuple(None if number < 0 else number for number in found)

    def join(self, layouts: Layouts, tensors: Mapping[str, Any]) -> list[Any]:
        values: list[Any] = []
        for info, count in zip(self._outputs, layouts, strict=True):
            items = [tensors[name] for name in _items(info, count)]
            values.append(None if count is None else items if _is_sequence(info) else items[0])
        return values

    def example(self) -> ModelProto:
        """Flattened for one tensor in each input."""
        if not self.has_containers:
            return self._model
        return self.flattened((1,) * len(self._inputs), None)

    def flattened(self, inputs: Layouts, outputs: Layouts | None) -> ModelProto:
        """A model of tensors alone. Without `outputs`, it tells how many tensors each output holds."""
        model = _copy(self._model)
        graph = model.graph
        del graph.input[:], graph.output[:]
        graph.input.extend(self._defaults.values())
        for info, count in zip(self._inputs, inputs, strict=True):
            _add_input(graph, info, count)
        for info, count in zip(self._outputs, outputs or (), strict=False):
            _add_output(graph, info, count)
        if not graph.output:  # a model needs some output, even if its containers are all empty
            for info in self._outputs:
                _add_count(graph, info)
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


def _add_output(graph: GraphProto, info: ValueInfoProto, count: int | None) -> None:
    for position, name in enumerate(_items(info, count)):
        if _is_sequence(info):
            graph.node.append(helper.make_node("Constant", [], [f"{name}.position"], value_int=position))
            graph.node.append(helper.make_node("SequenceAt", [info.name, f"{name}.position"], [name]))
        elif _is_optional(info):
            graph.node.append(helper.make_node("OptionalGetElement", [info.name], [name]))
        graph.output.add(name=name)


def _count_name(info: ValueInfoProto) -> str:
    return f"{info.name}[count]"


def _add_count(graph: GraphProto, info: ValueInfoProto) -> None:
    """An output for the number of its tensors, which is -1 for an empty optional."""
    name = _count_name(info)
    length = helper.make_node("SequenceLength", [info.name], [name])
    some = length if _is_sequence(info) else helper.make_node("Constant", [], [name], value_int=1)
    nodes = {"then_branch": some, "else_branch": helper.make_node("Constant", [], [name], value_int=-1)}
    branches: dict[str, Any] = {
        label: helper.make_graph([node], label, [], [ValueInfoProto(name=name)]) for label, node in nodes.items()
    }
    graph.node.append(helper.make_node("OptionalHasElement", [info.name], [f"{name}.any"]))
    graph.node.append(helper.make_node("If", [f"{name}.any"], [name], **branches))
    graph.output.add(name=name)
