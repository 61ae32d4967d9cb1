"""Builds small ONNX models, and runs them through rillet and through the oracles."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import rillet
from rillet.formats.common.reader import NeedsInputs
from rillet.formats.sources import ModelFile
from rillet.graph import Fact, dims

onnxruntime.set_default_logger_severity(4)


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def parse(text, opset=18, **weights):
    """A model in ONNX's text form, without its header."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def single(operator, x, *constants, opset=18, outputs=1, free=(), **attributes):
    """One node named "node", fed "x", whose axes in `free` are symbolic. A constant that is None is left out."""
    names = ["" if value is None else f"c{i}" for i, value in enumerate(constants)]
    results = [f"y{i}" for i in range(outputs)]
    shape = [f"n{axis}" if axis in free else size for axis, size in enumerate(x.shape)]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *names], results, name="node", **attributes)],
        "single",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), shape)],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(np.asarray(c), name) for name, c in zip(names, constants, strict=True) if name],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def fed(operator, *inputs, opset=22, outputs=1, free=True, **attributes):
    """One node and its feeds. An input that is None is left out, and one in a list of its own is a constant.

    With `free`, the feeds have a symbol for each size but 1. `outputs` is their number, or their names.
    """
    domain, _, name = operator.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feeds = {n: np.asarray(x) for n, x in zip(names, inputs, strict=True) if n and not isinstance(x, list)}
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    declared = [
        helper.make_tensor_value_info(
            n,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"n{d}" if free and d != 1 else d for d in x.shape],
        )
        for n, x in feeds.items()
    ]
    constants = [(n, x[0]) for n, x in zip(names, inputs, strict=True) if isinstance(x, list)]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, name="node", domain=domain, **attributes)],
        "fed",
        declared,
        [onnx.ValueInfoProto(name=result) for result in results if result],
        [numpy_helper.from_array(np.asarray(x), n) for n, x in constants],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    opsets += [helper.make_opsetid(domain, 5 if name == "TreeEnsemble" else 4)] * (domain == "ai.onnx.ml")
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds


def typed(model, **cut):
    """The graph for the shapes that the model declares."""
    reader, _ = ModelFile(model).open(**cut)
    return reader.build({name: fact.completed() for name, fact in reader.inputs.items()}, {})


def evaluate(model, feeds, **cut):
    """The imported graph's outputs by NumPy, telling the importer no more than it asks for."""
    reader, _ = ModelFile(model).open(**cut)
    exact = {name: Fact(feeds[name].dtype, feeds[name].shape) for name in reader.inputs}
    facts, values = {name: fact.completed() or exact[name] for name, fact in reader.inputs.items()}, {}
    while True:
        try:
            graph = reader.build(facts, values)
            break
        except NeedsInputs as need:
            assert facts != exact or need.values - values.keys(), "the importer asks for what it has"
            facts, values = exact, values | {name: feeds[name] for name in need.values}
    results = graph.evaluate([feeds[name] for name in graph.input_names])
    for wire, result in zip(graph.outputs, results, strict=True):
        assert (wire.dtype, wire.rank) == (result.dtype, result.ndim)
        assert dims.symbols_of(*wire.shape) or wire.shape == result.shape
    return results


def runs(model, feeds, *, compiled=True, **cut):
    """The outputs from each way of running a model."""
    yield evaluate(model, feeds, **cut)
    if compiled:
        yield list(rillet.load(model, **cut).compile().run(feeds).values())


def by_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def by_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def check(model, feeds, expected=by_onnxruntime, *, rtol=1e-5, atol=1e-5, **options):
    """`expected` is the outputs, or an oracle that gives them."""
    expected = expected(model, feeds) if callable(expected) else expected
    for results in runs(model, feeds, **options):
        compare(results, expected, rtol, atol)


def compare(results, expected, rtol, atol):
    for result, wanted in zip(results, map(np.asarray, expected), strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "iub":
            np.testing.assert_array_equal(result, wanted)
        else:
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol, atol)


def check_node(operator, x, *constants, expected=by_onnxruntime, rtol=1e-5, atol=1e-5, **node):
    check(single(operator, x, *constants, **node), {"x": x}, expected, rtol=rtol, atol=atol)


def check_fed(operator, *inputs, expected=by_onnxruntime, tolerance=1e-5, **node):
    """Also that one native program serves all shapes."""
    model, feeds = fed(operator, *inputs, **node)
    wanted = expected(model, feeds) if callable(expected) else expected
    compare(evaluate(model, feeds), wanted, tolerance, tolerance)
    loaded = rillet.load(model)
    assert all(fact.shape is not None for fact in loaded.outputs.values())
    program = loaded.compile()
    compare(program.run(feeds).values(), wanted, tolerance, tolerance)
    assert not program.host_ops
