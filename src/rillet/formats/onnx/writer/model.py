"""A whole graph as an ONNX model, with its states and metadata. Its files are written whole, or not at all."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from rillet.formats.onnx.metadata import MAIN_GRAPH, Metadata, SavedState
from rillet.formats.onnx.writer.checks import clip_checks, guard_checks, shape_checks
from rillet.formats.onnx.writer.edges import add_edges, inner_names
from rillet.formats.onnx.writer.functions import Library, with_only_functions_whole
from rillet.formats.onnx.writer.graphs import Contents, GraphWriter
from rillet.formats.onnx.writer.table import IR_VERSION, IR_VERSION_OF_OVERLOADS, ML, ML_OPSET
from rillet.graph import I64, Array, Error, Fact, Graph, State, dims, scope
from rillet.graph.edges import NO_EDGES, Edges
from rillet.graph.streaming import Cache
from rillet.ops import Wire, constant, placeholder, where
from rillet.support.files import replacing

LARGEST_FILE = (1 << 31) - (1 << 20)  # what protobuf can parse, less a margin
_SMALLEST_EXTERNAL = 1 << 10  # shape inference must be able to read shapes and axes
_HEADER = 128  # bytes around each tensor, at most
_PAGE = 1 << 12  # so that a runtime can map the weights
_Ports = list[tuple[str, Wire]]


def to_model(graph: Graph) -> ModelProto:
    """With its weights inside."""
    model, weights = to_skeleton(graph)
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def to_skeleton(graph: Graph, edges: Edges = NO_EDGES) -> tuple[ModelProto, dict[str, Array]]:
    """The model without its initializers, and their values."""
    graph, library = with_only_functions_whole(graph), Library()
    inputs = list(zip(graph.input_names, graph.inputs, strict=True))
    outputs = list(zip(graph.output_names, graph.outputs, strict=True))
    _check_names(inputs, outputs)
    inner = inner_names(edges, names := {*graph.input_names, *graph.output_names})
    inputs, outputs = ([(inner.get(name, name), wire) for name, wire in ports] for ports in (inputs, outputs))
    contents = Contents({*names, *inner.values()}, Metadata(pulsing=graph.pulsing), spell=library.spell)
    with graph.scope():
        writer = GraphWriter(graph, contents)
        starts = {
            wire: constant(state.initial, wire.dtype)
            for state, wire, _ in graph.carried
            if state.initial is not None and any(state.initial.tobytes())
        }
        if starts:
            inputs, outputs = _with_first_call(starts, inputs, outputs, writer, contents)
        declared = [writer.declare(name, wire) for name, wire in inputs]
        symbolic = [dim for _, wire in inputs for dim in wire.shape if not isinstance(dim, int)]
        writer.bind(dims.symbols_of(*symbolic), [wire for _, wire in inputs])
        contents.metadata.dims = {str(dim): dim for dim in symbolic}
        contents.metadata.states = [
            SavedState(state.name, writer.name(starts[wire]), writer.name(wire))
            if wire in starts
            else SavedState(state.name, axes=state.axes if isinstance(state, Cache) else None)
            for state, wire, _ in graph.carried
        ]
        checks = [*shape_checks(inputs), *guard_checks(graph), *clip_checks(graph, writer.define)]
        body = writer.close(declared, outputs, MAIN_GRAPH, checks)
    if edges:
        add_edges(body, edges, inner)
        library.domains.setdefault(ML, ML_OPSET)
    version = IR_VERSION_OF_OVERLOADS if any(function.overload for function in library.functions) else IR_VERSION
    model = helper.make_model(
        body, ir_version=version, opset_imports=library.opsets, functions=library.functions, producer_name="rillet"
    )
    helper.set_model_props(model, contents.metadata.encoded())
    return model, contents.weights


def _check_names(inputs: _Ports, outputs: _Ports) -> None:
    named: dict[str, Wire] = {}
    for name, wire in inputs + outputs:
        if not name or named.setdefault(name, wire) is not wire:
            raise Error(
                f'cannot save the model: ONNX needs a name for each tensor, and "{name}" is not one of its own.'
            )


def _with_first_call(
    starts: dict[Wire, Wire], inputs: _Ports, outputs: _Ports, writer: GraphWriter, contents: Contents
) -> tuple[_Ports, _Ports]:
    """Callers start every state at zero, so one more state tells when to use the initial values instead."""
    started = State("started")
    while not contents.taken.isdisjoint([started.input_name, started.output_name]):
        started = State(f"{started.name}_")
    contents.taken |= {started.input_name, started.output_name}
    contents.metadata.started = started.name
    flag, fed = placeholder(started.input_name, Fact(I64, ())), {}
    for wire, initial in starts.items():
        fed[wire] = placeholder(wire.producer.origin, wire.fact)
        with scope.origin(wire.producer.origin):
            writer.substitute(wire, where(flag.equal(0), initial, fed[wire]))
    inputs = [(name, fed.get(wire, wire)) for name, wire in inputs]
    return [*inputs, (started.input_name, flag)], [*outputs, (started.output_name, constant(1, I64))]


def save(graph: Graph, path: str | os.PathLike[str], metadata: Mapping[str, str] = {}, edges: Edges = NO_EDGES) -> None:
    """Weights too large for one file go beside it, in `<its name>.data`."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"cannot save to a {type(path).__name__}. Give the path of an .onnx file.")
    model, weights = to_skeleton(graph, edges)
    for key, text in metadata.items():
        model.metadata_props.add(key=key, value=text)
    is_large = model.ByteSize() + sum(value.nbytes + _HEADER for value in weights.values()) > LARGEST_FILE
    external = {name: value for name, value in weights.items() if is_large and value.nbytes >= _SMALLEST_EXTERNAL}
    model.graph.initializer.extend(
        numpy_helper.from_array(weights[name], name) for name in weights if name not in external
    )
    try:
        target = Path(os.path.realpath(path))
        with ExitStack() as files:
            file = files.enter_context(replacing(target))
            if external:
                beside = target.with_name(f"{target.name}.data")
                _store(external, model, beside.name, files.enter_context(replacing(beside)))
            file.write(model.SerializeToString())
            file.flush()  # a full disk must show before the weights take their place
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise Error(f'cannot write "{os.fspath(path)}": {cause}. Choose another path.') from None


def _store(weights: Mapping[str, Array], model: ModelProto, location: str, file: BinaryIO) -> None:
    for name, value in weights.items():
        file.write(bytes(-file.tell() % _PAGE))
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        tensor = model.graph.initializer.add(name=name, dims=value.shape, data_type=code)
        tensor.data_location = TensorProto.EXTERNAL
        for key, entry in {"location": location, "offset": file.tell(), "length": value.nbytes}.items():
            tensor.external_data.add(key=key, value=str(entry))
        file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
