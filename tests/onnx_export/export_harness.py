"""Builds graphs from functions on wires, saves them, and compares each way of running the file with NumPy."""

import numpy as np
import onnx
import onnxruntime

from rillet.formats.onnx.reader import OnnxReader
from rillet.formats.onnx.writer import to_model
from rillet.graph import Graph, Scope, dims
from rillet.graph.facts import is_float, parse_fact
from rillet.ops import Wire, placeholder

onnxruntime.set_default_logger_severity(4)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def traced(function, **facts):
    """`facts` are strings such as "B,T,4,f32". The outputs are y0, y1, ..."""
    with Scope():
        inputs = [placeholder(name, parse_fact(text, name).completed()) for name, text in facts.items()]
        outputs = function(*inputs)
        outputs = [outputs] if isinstance(outputs, Wire) else outputs
        return Graph.close(inputs, {f"y{i}": wire for i, wire in enumerate(outputs)})


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def loaded(model, **cut):
    reader = OnnxReader(model, **cut)
    return reader.build({name: fact.completed() for name, fact in reader.inputs.items()}, {})


def operators(model):
    """But for the checks on sizes, and what only they read."""
    nodes = [node for node in model.graph.node if not node.name.startswith("check")]
    read = {name for node in nodes for name in node.input} | {output.name for output in model.graph.output}
    return [node.op_type for node in nodes if node.op_type != "Shape" or node.output[0] in read]


def assert_same(results, expected, tolerance=1e-5):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if is_float(wanted.dtype):
            scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1)
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), 0, tolerance * scale)
        else:
            np.testing.assert_array_equal(result, wanted)


def round_trip(graph, *feeds, tolerance=1e-5, same_facts=True):
    """Each of `feeds` is a list of arrays. Gives the saved model."""
    model = to_model(graph)
    onnx.checker.check_model(model, full_check=True)
    runtime, again = session(model), loaded(model)
    assert (again.input_names, again.output_names) == (graph.input_names, graph.output_names)
    if same_facts:
        assert [x.fact for x in again.inputs + again.outputs] == [x.fact for x in graph.inputs + graph.outputs]
    for arrays in feeds:
        expected = graph.evaluate(arrays)
        assert_same(runtime.run(None, dict(zip(graph.input_names, arrays, strict=True))), expected, tolerance)
        assert_same(again.evaluate(arrays), expected, tolerance)
    return model


def noisy_feeds(graph, **sizes):
    shapes = ([dims.value_of(dim, sizes) for dim in wire.shape] for wire in graph.inputs)
    return [noise(*shape, seed=i).astype(graph.inputs[i].dtype) for i, shape in enumerate(shapes)]
