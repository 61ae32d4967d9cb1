"""Puts a model's strings and maps back around the graph of numbers that was written."""

from __future__ import annotations

from typing import Any

from onnx import GraphProto, TensorProto, helper

from rillet.formats.onnx.writer.table import ML
from rillet.graph import Error
from rillet.graph.edges import Edges


def inner_names(edges: Edges, taken: set[str]) -> dict[str, str]:
    """For each edge, the name of its tensor of numbers."""
    if edges.squeezed:
        raise Edges(squeezed=edges.squeezed).refusal(Error, "save")
    if edges.keeps_unknown and edges.string_inputs:
        raise Error(
            f'cannot save the model: it gives back or compares the strings of "{edges.string_inputs[0]}", which only '
            "rillet's own programs do. Cut that off with outputs=[...]."
        )
    suffix = ".numbers"
    while any(name + suffix in taken for name in edges.names):
        suffix += "_"
    return {name: name + suffix for name in edges.names}


def add_edges(graph: GraphProto, edges: Edges, inner: dict[str, str]) -> None:
    words, codes = edges.vocabulary or ("",), range(len(edges.vocabulary) or 1)
    infos = {info.name: info for info in (*graph.input, *graph.output)}
    for name, numbers in inner.items():
        info = infos[numbers]
        info.name, info.type.tensor_type.elem_type = name, TensorProto.STRING
        if name in edges.string_inputs:
            encoder = helper.make_node(
                "LabelEncoder", [name], [numbers], domain=ML, keys_strings=words, values_int64s=codes
            )
            graph.node.insert(0, encoder)
        elif name in edges.string_outputs:
            decoder = helper.make_node(
                "LabelEncoder", [numbers], [name], domain=ML, keys_int64s=codes, values_strings=words
            )
            graph.node.append(decoder)
        else:
            keys = edges.maps[name]
            field, kind = ("strings", TensorProto.STRING) if isinstance(keys[0], str) else ("int64s", TensorProto.INT64)
            labels: dict[str, Any] = {f"classlabels_{field}": keys}
            graph.node.append(helper.make_node("ZipMap", [numbers], [name], domain=ML, **labels))
            entry = helper.make_map_type_proto(kind, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
            info.type.CopyFrom(helper.make_sequence_type_proto(entry))
