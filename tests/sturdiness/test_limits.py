"""Small files that ask for too much are refused by name, and large ones within the limits work."""

import gc
import itertools
import json
import pickle
import sys
import weakref

import numpy as np
import pytest
from onnx import ModelProto, helper
from sturdy_harness import LAYER, WEIGHTS, in_new_process, parsed
from tensorboard.compat.proto import graph_pb2, types_pb2

import rillet
from rillet.ops import Constant
from tools.record_tflite.builder import File

ONE = np.ones(1, np.float32)
BIGRAMS = 'mode="TF", min_gram_length=2, max_gram_length=2, ngram_counts=[0,0], ngram_indexes=[0], pool_int64s=[1,2]'
HEADER = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'


def functions(levels, body):
    """Each function's `body` may call the one under it, as `F`."""
    inner = (f"{HEADER} f{i} (x) => (y) {{ {body.replace('F', f'local.f{i - 1}')} }}" for i in range(1, levels + 1))
    main = f"g (float[1] x) => (y) {{ y = local.f{levels}(x) }}"
    return parsed(f"{main} {HEADER} f0 (x) => (y) {{ y = Neg(x) }} {' '.join(inner)}")


def nested_ifs(levels):
    model = parsed("g (bool c, float[1] x) => (y) { y = Neg(x) }")
    graph = model.graph
    for _ in range(levels):
        other = helper.make_graph([helper.make_node("Abs", ["x"], ["y"])], "else", [], model.graph.output)
        graph.node[0].CopyFrom(helper.make_node("If", ["c"], ["y"], else_branch=other, then_branch=other))
        graph = graph.node[0].attribute[1].g
    return model


def chain(length, step, start="float[1] x", first="Identity(x)", last="Identity(V)", **weights):
    steps = (f"v{i + 1} = {step.replace('V', f'v{i}')}" for i in range(length))
    return parsed(
        f"g ({start}) => (y) {{ v0 = {first} {' '.join(steps)} y = {last.replace('V', f'v{length}')} }}", **weights
    )


def tensorflow_functions(levels):
    graph = graph_pb2.GraphDef()
    graph.versions.producer = 1000
    fed = graph.node.add(name="x", op="Placeholder")
    fed.attr["dtype"].type = types_pb2.DT_FLOAT
    fed.attr["shape"].shape.dim.add(size=1)
    graph.node.add(name="y", op="PartitionedCall", input=["x"]).attr["f"].func.name = f"f{levels}"
    for level in range(levels + 1):
        function = graph.library.function.add(ret={"y": "b:output:0" if level else "x"})
        function.signature.name = f"f{level}"
        function.signature.input_arg.add(name="x"), function.signature.output_arg.add(name="y")
        for name, source in [("a", "x"), ("b", "a:output:0")] if level else []:
            function.node_def.add(name=name, op="PartitionedCall", input=[source]).attr["f"].func.name = f"f{level - 1}"
    return graph


def tflite_subgraphs(levels):
    file = File()
    graphs = [file.subgraph() for _ in range(levels + 1)]
    for g, inner in itertools.pairwise(graphs):
        x = g.input("x", (1,))
        for y in (g.output("h"), g.output("y")):
            g.add("STABLEHLO_COMPOSITE", [x], [y], "StableHLOComposite", decomposition_subgraph_index=inner.index)
    inner.add("ABS", [inner.input("x")], [inner.output("y")])
    return file.content()


def tensorflow_constant(*shape):
    graph = graph_pb2.GraphDef()
    graph.node.add(name="x", op="Placeholder").attr["dtype"].type = types_pb2.DT_FLOAT
    graph.node.add(name="y", op="AddV2", input=["x", "c"])
    tensor = graph.node.add(name="c", op="Const").attr["value"].tensor
    tensor.dtype = types_pb2.DT_FLOAT
    tensor.float_val.extend([1, 2])
    for size in shape:
        tensor.tensor_shape.dim.add(size=size)
    return graph


def sparse(*shape):
    model = parsed("g (float[1] x) => (y) { y = Add(x, s) }")
    parts = helper.make_tensor("s", 1, [1], [1.0]), helper.make_tensor("i", 7, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, shape))
    return model


def one_node(node, fed="float[1]", **weights):
    return parsed(f"g ({fed} x) => (y) {{ y = {node} }}", **weights)


GREEDY = {
    "a terabyte of zeros": (lambda: one_node("ConstantOfShape(n)", n=[500_000, 500_000]), "tensor_bytes"),
    "a terabyte of copies": (lambda: one_node("Tile(x, n)", n=[1 << 38]), "tensor_bytes"),
    "a terabyte of padding": (lambda: one_node("Pad(x, n)", n=[0, 1 << 38]), "tensor_bytes"),
    "a terabyte of numbers": (lambda: one_node("Range(a, b, a)", a=1, b=1 << 37), "tensor_bytes"),
    "a terabyte of input": (lambda: parsed("g (float[B,500000,500000] x) => (y) { y = Neg(x) }"), "tensor_bytes"),
    "a sparse terabyte": (lambda: sparse(500_000, 500_000), "tensor_bytes"),
    "a repeated terabyte": (lambda: tensorflow_constant(500_000, 500_000), "tensor_bytes"),
    "more than can be counted": (lambda: one_node("Expand(x, n)", n=[1 << 62] * 2), "too large for any memory"),
    "a constant that doubles": (lambda: chain(60, "Concat<axis=0>(V, V)", first="Neg(c)", c=ONE), "tensor_bytes"),
    "a hundred axes": (lambda: one_node("Reshape(x, n)", n=[1] * 100), "100 axes"),
    "a billion phases": (
        lambda: one_node("ConvTranspose<strides=[1000000000]>(x, w)", "float[1,1,T]", w=ONE[None, None]),
        "limit nodes",
    ),
    "a billion parts": (lambda: one_node("Split<num_outputs=1000000000>(x)", "float[T]"), "1000000000 parts"),
    "a billion gaps": (lambda: one_node(f"TfIdfVectorizer<{BIGRAMS}, max_skip_count=1000000000>(x)"), "limit nodes"),
    "a billion bins": (lambda: one_node("MelWeightMatrix(n, n, n, f, f)", n=10**9, f=ONE), "folded_elements"),
    "1,000 nested Ifs": (lambda: nested_ifs(1000), "nests its graphs deeper"),
    "1,000 nested functions": (lambda: functions(1000, "y = F(x)"), "nesting"),
    "60 nested functions": (lambda: functions(60, "y = F(x)"), "nesting"),
    "functions that double": (lambda: functions(40, "h = F(x) y = F(h)"), "limit nodes"),
    "a function that calls itself": (lambda: functions(2, "y = local.f2(x)"), "calls itself"),
    "TensorFlow functions that double": (lambda: tensorflow_functions(40), "limit nodes"),
    "TFLite subgraphs that double": (lambda: tflite_subgraphs(30), "limit nodes"),
    "1,000 nested TensorFlow functions": (lambda: tensorflow_functions(1000), "nesting"),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    """Each one's message and CPU seconds, from a process with 2 GB of memory and a minute of CPU."""
    folder = tmp_path_factory.mktemp("greedy")
    for name, (make, _) in GREEDY.items():
        model = make()
        (folder / name).write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    script = """
        import json, os, pathlib, resource, sys, time
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        import rillet, rillet.formats.onnx.reader, rillet.formats.tensorflow.reader
        found = {}
        for path in pathlib.Path(sys.argv[1]).iterdir():
            start = time.process_time()
            try:
                rillet.load(path)
            except rillet.LoadError as error:
                found[path.name] = str(error), time.process_time() - start
        print(json.dumps(found))
    """
    return json.loads(in_new_process(script, folder))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
@pytest.mark.parametrize("name", GREEDY)
def test_a_greedy_file_is_refused_under_a_cap(name, refusals):
    message, seconds = refusals[name]
    print(f"{name}: {seconds:.2f} s: {message}")
    assert GREEDY[name][1] in message


@pytest.mark.parametrize(
    ("limit", "low", "make"),
    [
        ("tensor_bytes", "1e4", lambda: rillet.load(parsed(LAYER, w=WEIGHTS))),
        ("nodes", 30, lambda: rillet.load(functions(6, "h = F(x) y = F(h)"))),
        ("nodes", 30, lambda: rillet.trace(lambda x: {"y": sum([x] * 40)}, {"x": "2,f32"})),
        ("nesting", 4, lambda: rillet.load(nested_ifs(5))),
    ],
)
def test_a_limit_is_set_in_the_environment(limit, low, make, monkeypatch):
    monkeypatch.setenv("RILLET_CACHE", "off")
    monkeypatch.setenv("RILLET_LIMITS", f" {limit} = {low}, ")
    with pytest.raises(rillet.LoadError, match=f"RILLET_LIMITS={limit}="):
        make()
    monkeypatch.setenv("RILLET_LIMITS", f"{limit}=1e5")
    assert make().outputs


@pytest.mark.parametrize("setting", ["node=5", "nodes", "nodes=many", "nodes=-1", "nodes=inf", "nodes=nan"])
def test_a_mistyped_limit_is_refused(setting, monkeypatch):
    monkeypatch.setenv("RILLET_LIMITS", setting)
    with pytest.raises(rillet.Error, match=r"RILLET_LIMITS holds .* tensor_bytes, nodes"):
        rillet.trace(lambda x: {"y": -x}, {"x": "2,f32"})


def test_what_is_not_folded_is_computed(monkeypatch):
    monkeypatch.setenv("RILLET_LIMITS", "folded_elements=1000")
    model = rillet.load(chain(14, "Concat<axis=0>(V, V)", first="Neg(c)", last="Add(V, x)", c=np.float32([1, 2])))
    assert sum(node.op.value.size for node in model.recipe.core_graph.nodes if isinstance(node.op, Constant)) < 1 << 15
    assert model(ONE)["y"].tolist() == [0, -1] * (1 << 14)


def test_overlapping_windows_are_not_counted(monkeypatch):
    monkeypatch.setenv("RILLET_LIMITS", "tensor_bytes=20000")
    model = parsed("g (float[1,1,1000] x) => (y) { y = Conv(x, w) }", w=np.ones((1, 1, 501), np.float32))
    assert rillet.load(model)(np.ones((1, 1, 1000), np.float32))["y"].ravel().tolist() == [501] * 500


def test_nesting_up_to_the_limit_works():
    assert rillet.load(nested_ifs(30))(True, -ONE)["y"] == 1
    assert rillet.load(functions(47, "y = F(x)"))(ONE)["y"] == -1


def test_a_chain_of_ten_thousand_nodes(tmp_path):
    x = expected = np.float32([0.5])
    for _ in range(10_000):
        expected = np.sin(expected)
    model = rillet.load(chain(10_000, "Sin(V)"))
    np.testing.assert_allclose(model(x)["y"], expected, rtol=1e-3)
    model.save(tmp_path / "chain.onnx")
    assert len(ModelProto.FromString((tmp_path / "chain.onnx").read_bytes()).graph.node) >= 10_000

    as_graph = rillet.extend.rewrite(model, rillet.extend.Rules())  # which pickles its nodes, and no file
    twin = pickle.loads(pickle.dumps(as_graph))
    np.testing.assert_array_equal(twin.recipe._made.evaluate([x])[0], expected)
    first = weakref.ref(model.recipe.core_graph.nodes[0])
    del model, as_graph, twin
    gc.collect()
    assert first() is None


def test_a_backward_that_calls_its_operator_does_not_nest_for_ever():
    grow = rillet.op("local::Grow")(lambda x: np.exp(x))
    grow.backward(lambda grad, x: grad * grow(x))
    model = rillet.trace(lambda x: {"y": grow(x)}, {"x": "1,f32"})
    assert len(list(model.recipe.graph.walk())) < 30
    np.testing.assert_allclose(model.vjp(["x"])(ONE, ONE)["grad.x"], np.e, rtol=1e-6)


def test_a_loop_is_unrolled_only_so_far():
    """Items that differ in rank cannot share a tensor."""
    step = "b (int64 i, bool c, seq(float) s) => (bool d, seq(float) t) { d = Identity(c)  t = SequenceInsert(s, x) }"
    text = f"""g (float[1] x) => (y) {{
        scalar = Squeeze(x)  first = SequenceConstruct(scalar)
        all = Loop<body={step}>(trips, "", first)  y = SequenceLength(all) }}"""
    assert rillet.load(parsed(text, trips=np.int64(50)))(ONE)["y"] == 51
    with pytest.raises(rillet.LoadError, match=r'"all".*must be unrolled.*over 2000'):
        rillet.load(parsed(text, trips=np.int64(2**60)))
