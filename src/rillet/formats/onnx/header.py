"""What an ONNX file declares of itself: its inputs and outputs, as they are spelled there, and its descriptions."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rillet.formats.onnx.messages import ModelProto, TypeProto, ValueInfoProto

_DEFAULTS_SINCE_IR = 4
"""Older files had to list every weight as an input."""
_LARGEST_READ = 1 << 10
"""Bytes of a stored tensor that shape inference may need to read."""
_MADE_UP_LABEL = re.compile(r"unk__\d+")


@dataclass(frozen=True)
class Port:
    name: str
    type: str
    """As the standard spells it, such as `tensor(float)` or `seq(map(int64,tensor(float)))`."""
    element: int
    """The code of the element type, for a tensor or a container of tensors. Otherwise 0."""
    shape: tuple[int | str | None, ...]
    """Sizes, labels and unknowns. It is empty for a scalar, an unknown rank, and whatever is no tensor."""
    denotations: tuple[str, ...]


@dataclass(frozen=True)
class Header:
    inputs: tuple[Port, ...]
    defaults: tuple[Port, ...]
    """The inputs that have an initializer, and so need not be fed."""
    outputs: tuple[Port, ...]
    """With what the standard's shape inference adds."""
    properties: dict[str, str]
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int | None


def header_of(model: ModelProto) -> Header:
    """It spoils the model: large weights are emptied, so that shape inference need not copy them."""
    graph, weights = model.graph, weight_names(model)
    texts = model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string
    producer_name, graph_name, domain, description, graph_description = map(_text, texts)
    return Header(
        tuple(_port(info) for info in graph.input if info.name not in weights),
        tuple(map(_port, default_inputs(model))),
        _inferred_outputs(model),
        properties_of(model),
        producer_name,
        graph_name,
        domain,
        description,
        graph_description,
        model.model_version if model.HasField("model_version") else None,
    )


def weight_names(model: ModelProto) -> set[str]:
    return {t.name for t in model.graph.initializer} | {t.values.name for t in model.graph.sparse_initializer}


def default_inputs(model: ModelProto) -> list[ValueInfoProto]:
    weights = weight_names(model) if model.ir_version >= _DEFAULTS_SINCE_IR else set()
    return [info for info in model.graph.input if info.name in weights]


def properties_of(model: ModelProto) -> dict[str, str]:
    return {_text(entry.key): _text(entry.value) for entry in model.metadata_props}


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for what is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _inferred_outputs(model: ModelProto) -> tuple[Port, ...]:
    from onnx import checker, shape_inference  # for start-up time

    declared = [_port(info) for info in model.graph.output]
    labels = {dim for info in (*model.graph.input, *model.graph.output) for dim in _port(info).shape}
    graph, fed = model.graph, {info.name for info in default_inputs(model)}
    for dim in (dim for info in (*graph.input, *graph.output) for dim in info.type.tensor_type.shape.dim):
        if dim.dim_value < 0:
            dim.ClearField("dim_value")
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name in fed:  # another value may take its place
            del graph.initializer[index]
        elif len(tensor.raw_data) > _LARGEST_READ:
            tensor.ClearField("raw_data")
    with suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
        return tuple(_port(info, labels) for info in shape_inference.infer_shapes(model).graph.output)
    return tuple(declared)


def _port(info: ValueInfoProto, labels: set[int | str | None] | None = None) -> Port:
    """Labels that inference made up, and so are not among the file's `labels`, stand for nothing."""
    content = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    dims, shape = content.tensor_type.shape.dim, list[int | str | None]()
    for dim in dims:
        label = _text(dim.dim_param)
        is_made_up = labels is not None and label not in labels and _MADE_UP_LABEL.fullmatch(label)
        is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
        shape.append(dim.dim_value if is_fixed else label if label and not is_made_up else None)
    element = content.tensor_type.elem_type or content.sequence_type.elem_type.tensor_type.elem_type
    return Port(_text(info.name), _spelled(info.type), element, tuple(shape), tuple(_text(d.denotation) for d in dims))


def _spelled(kind: TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element_name(kind.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element_name(kind.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element_name(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
    return ""


def element_name(code: int) -> str:
    from rillet.formats.onnx.messages import TensorProto  # for start-up time

    return str(TensorProto.DataType.Name(code)).lower() if code in TensorProto.DataType.values() else "undefined"
