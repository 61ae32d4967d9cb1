"""A whole graph as an ONNX model, with its states and metadata."""

from __future__ import annotations

from onnx import ModelProto, helper, numpy_helper

from rillet.formats.onnx.metadata import MAIN_GRAPH, Metadata, SavedState
from rillet.formats.onnx.writer.checks import clip_checks, guard_checks, shape_checks
from rillet.formats.onnx.writer.functions import Library, with_only_functions_whole
from rillet.formats.onnx.writer.graphs import Contents, GraphWriter
from rillet.formats.onnx.writer.table import IR_VERSION, IR_VERSION_OF_OVERLOADS
from rillet.graph import Array, Error, Fact, Graph, dims, scope
from rillet.graph.facts import I64
from rillet.graph.streaming import State
from rillet.ops import Wire, constant, placeholder
from rillet.ops.functions import where

_Ports = list[tuple[str, Wire]]


def to_model(graph: Graph) -> ModelProto:
    """With its weights inside."""
    model, weights = to_skeleton(graph)
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def to_skeleton(graph: Graph) -> tuple[ModelProto, dict[str, Array]]:
    """The model without its initializers, and their values."""
    graph, library = with_only_functions_whole(graph), Library()
    inputs = list(zip(graph.input_names, graph.inputs, strict=True))
    outputs = list(zip(graph.output_names, graph.outputs, strict=True))
    _check_names(inputs, outputs)
    contents = Contents({*graph.input_names, *graph.output_names}, Metadata(pulsing=graph.pulsing), spell=library.spell)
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
            else SavedState(state.name)
            for state, wire, _ in graph.carried
        ]
        checks = [*shape_checks(inputs), *guard_checks(graph), *clip_checks(graph, writer.define)]
        body = writer.close(declared, outputs, MAIN_GRAPH, checks)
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
