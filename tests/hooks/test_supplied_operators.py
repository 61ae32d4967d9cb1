"""`ops=` in every format, and shape rules."""

import numpy as np
import onnx.parser
import pytest
from flatbuffers import flexbuffers
from google.protobuf import text_format
from tensorboard.compat.proto import graph_pb2
from tflite import ActivationFunctionType

import rillet
from tools.record_tflite.builder import File

X = np.float32([[1, -2, 3], [0.5, 4, -1]])
FLOAT = 'attr { key: "T" value { type: DT_FLOAT } }'


def graph_def(nodes, shape="dim { size: 2 } dim { size: 3 }"):
    text = f"""versions {{ producer: 1000 }} node {{ name: "x" op: "Placeholder"
        attr {{ key: "dtype" value {{ type: DT_FLOAT }} }} attr {{ key: "shape" value {{ shape {{ {shape} }} }} }} }}"""
    return text_format.Parse(text + nodes, graph_pb2.GraphDef())


@rillet.op("acme::Scale")
def scale(x, *, by=1.0):
    return x * by


@rillet.op("acme::Halves", facts=lambda x: (x, x))
def halves(x):
    return np.minimum(x, 0), np.maximum(x, 0)


def test_tensorflow():
    graph = graph_def(f"""
        node {{ name: "a" op: "Scale" input: "x" {FLOAT} attr {{ key: "by" value {{ f: 3 }} }} }}
        node {{ name: "b" op: "Halves" input: "a" {FLOAT} }}
        node {{ name: "y" op: "Relu" input: "b:1" {FLOAT} }}""")
    double, foreign = (rillet.op(name)(lambda x: x * 2) for name in ("Relu", "acme::Relu"))
    np.testing.assert_array_equal(rillet.load(graph, ops=[scale, halves, double])(X)["y"], np.maximum(X, 0) * 6)
    np.testing.assert_array_equal(rillet.load(graph, ops=[scale, halves, foreign])(X)["y"], np.maximum(X, 0) * 3)
    with pytest.raises(rillet.LoadError, match=r'"a" does not suit Scale.*by'):
        rillet.load(graph, ops=[rillet.op("Scale")(lambda x: x), halves])


def test_inside_a_tensorflow_function():
    def calling(operator):
        return graph_def(f"""
            node {{ name: "y" op: "f" input: "x" }}
            library {{ function {{
                signature {{ name: "f" input_arg {{ name: "a" }} output_arg {{ name: "r" }} }}
                node_def {{ name: "n" op: "{operator}" input: "a" attr {{ key: "N" value {{ i: 1 }} }} }}
                ret {{ key: "r" value: "n:high:0" }} }} }}""")

    np.testing.assert_array_equal(rillet.load(calling("Scale"), ops=[scale])(X)["y"], X)
    with pytest.raises(rillet.LoadError, match="order of a custom operator's outputs"):
        rillet.load(calling("Halves"), ops=[halves])


def test_tflite():
    g = (file := File()).subgraph()
    a = g.add("Scale", [g.input("x", (2, 3))], [g.tensor("a")], custom_options=bytes(flexbuffers.Dumps({"by": 3.0})))
    b = g.add("Raw", [a], [g.tensor("b")], custom_options=b"\x05")
    g.add("ADD", [b, a], [g.output("y")], "Add", fused_activation_function=ActivationFunctionType.RELU)
    raw = rillet.op("Raw")(lambda x, *, custom_options: x - custom_options[0])
    model = rillet.load(file.content(), ops=[scale, raw, rillet.op("ADD")(lambda a, b: a * b)])
    np.testing.assert_array_equal(model(X)["y"], np.maximum((X * 3 - 5) * X * 3, 0))


def folding_rules(solver, inputs, outputs, *, parts):
    (x,), (y,) = inputs, outputs
    solver.equal(x.dtype, y.dtype, np.float32)
    solver.equal(x.rank, y.rank)
    solver.same_dim(x, 0, y, 0)
    solver.given([y[-1]], lambda width: solver.equal(x[-1], parts * width))


@rillet.op("acme::Fold", shape_rules=folding_rules)
def fold(x, *, parts=2):
    return sum(np.split(x, parts, -1))


def onnx_model(outputs, nodes):
    text = f'<ir_version: 8, opset_import: ["": 18, "acme": 1]> g (float[] x) => ({outputs}) {{ {nodes} }}'
    return onnx.parser.parse_model(text)


def test_an_input_follows_from_a_declared_output():
    model = rillet.load(onnx_model("float[2, 1] y", "a = Relu(x) y = acme.Fold<parts = 3>(a)"), ops=[fold])
    assert str(model.inputs["x"]) == "2,3,f32"
    np.testing.assert_array_equal(model(X)["y"], np.maximum(X, 0).sum(1, keepdims=True))


def test_an_input_follows_from_a_later_node():
    graph = graph_def(
        """node { name: "a" op: "Fold" input: "x" }
        node { name: "w" op: "Const" attr { key: "dtype" value { type: DT_FLOAT } } attr { key: "value" value {
            tensor { dtype: DT_FLOAT tensor_shape { dim { size: 4 } dim { size: 5 } } float_val: 1 } } } }
        node { name: "y" op: "MatMul" input: "a" input: "w" }""",
        "unknown_rank: true",
    )
    assert str(rillet.load(graph, ops=[fold]).inputs["x"]) == "x[0],8,f32"


def test_solving_for_an_input_uses_up_no_random_numbers():
    generator = np.random.default_rng(0)
    noisy = rillet.op("acme::Noisy", shape_rules=folding_rules)(lambda x, *, parts=1: x + generator.random(3, "f"))
    model = rillet.load(onnx_model("float[2, 3] y", "y = acme.Noisy(x)"), ops=[noisy])
    np.testing.assert_array_equal(model(X)["y"], X + np.random.default_rng(0).random(3, "f"))


def test_wrong_rules_are_blamed():
    def load(rules):
        own = rillet.op("acme::Own", shape_rules=rules)(lambda x: x)
        return rillet.load(onnx_model("float[2, 1] y", "y = acme.Own(x)"), ops=[own])

    with pytest.raises(rillet.ShapeError, match='the rank of "y" to equal 3'):
        load(lambda solver, inputs, outputs: solver.equal(outputs[0].rank, 3))
    with pytest.raises(rillet.LoadError, match=r"test_supplied_operators.py:\d+: IndexError"):
        load(lambda solver, inputs, outputs: inputs[1])
