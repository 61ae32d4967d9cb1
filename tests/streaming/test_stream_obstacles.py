"""What a refusal tells: each independent obstacle, where it came from, and a cut that is worth making."""

import ast
import re
from itertools import pairwise

import numpy as np
import pytest
from onnx import helper
from stream_harness import END, assert_close, joined, noise, oracle, parse

import rillet

CONSTANTS = {
    "w": noise(2, 2, 3),
    "wide": noise(2, 2, 201),
    "cell": noise(1, 2, 2),
    "pair": noise(2),
    "time": [2],
    "axis": 2,
    "zero": [0],
    "one": [1],
    "last": [-1],
    "end": [END],
    "start": [-END],
    "fixed": [1, 2, 48],
    "front": [0, 0, 1, 0, 0, 0],
    "nothing": np.float32(0),
}
ATTENTION = "f{0} = Transpose<perm = [0, 2, 1]>({1}) s{0} = MatMul(f{0}, {1}) p{0} = Softmax(s{0}) "


def network(body, outputs="y"):
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    return parse(f"(float[1, 2, T] x) => ({results}) {{ {body} }}", **CONSTANTS)


def refusal(model):
    with pytest.raises(rillet.StreamError) as caught:
        (model if isinstance(model, rillet.Model) else rillet.load(model)).pulse("T")
    return str(caught.value)


def blamed(message):
    return re.findall(r'(?:cannot stream|Nor) "([^"]*)"', message)


def suggested(message):
    found = re.search(r"outputs=(\[.*\])\.$", message)
    return found and ast.literal_eval(found[1])


def node_of(file, name):
    return next(node for node in file.graph.node if node.name == name)


@pytest.mark.parametrize(
    ("body", "obstacles"),
    [
        (
            "mean = ReduceMean(x, time) a = Sub(x, mean) b = Conv(a, w) soft = Softmax(b) "
            "back = CumSum<reverse = 1>(soft, axis) y = Conv(back, w)",
            {"mean": "averages", "soft": "softmax", "back": "backwards"},
        ),
        (
            "low = ReduceMin(x, time) high = ReduceMax(x, time) span = Sub(high, low) y = Div(x, span)",
            {"low": "smallest", "high": "largest"},
        ),
        (
            "soft = Softmax(x) row = Gather<axis = 1>(soft, zero) flat = Reshape(row, last) "
            "loud = Greater(flat, nothing) some = Compress<axis = 2>(x, loud) b = Conv(some, w) y = Relu(b)",
            {"soft": "softmax", "some": "size from the data"},
        ),
        (
            "soft = Softmax(x) a = Conv<pads = [1, 1]>(soft, w) sized = Reshape(a, fixed) y = Relu(sized)",
            {"soft": "softmax", "sized": "a long clip breaks"},
        ),
        (
            ATTENTION.format(1, "x") + "mixed = MatMul(p1, f1) peak = ReduceMax(mixed, one) y = Div(mixed, peak)",
            {"mixed": "attends to all later", "peak": "largest"},
        ),
        (
            "n = Shape<start = 2>(x) count = Cast<to = 1>(n) "
            "mean = ReduceMean(x, time) a = Sub(x, mean) y = Div(a, count)",
            {"mean": "averages", "y": "the clip's length"},
        ),
    ],
)
def test_every_independent_obstacle_is_told_with_its_cause(body, obstacles):
    message = refusal(network(body))
    assert blamed(message) == list(obstacles)
    for line, cause in zip(message.splitlines(), obstacles.values(), strict=False):
        assert cause in line


@pytest.mark.parametrize(
    "body",
    [
        "bad = InstanceNormalization(x, pair, pair) y = Conv(bad, w)",
        "bad = NonZero(x) a = Cast<to = 1>(bad) y = ReduceMean(a, one)",
        ATTENTION.format(1, "x") + "bad = Slice(p1, last, start, time, last) a = Neg(bad) y = MatMul(a, f1)",
        'a = Slice(x, last, end, time) b = Concat<axis = 2>(x, a) c = Conv(b, w) bad = Pad<mode = "wrap">(c, front) '
        "y = Neg(bad)",
        "a = Transpose<perm = [2, 0, 1]>(x) bad, h = RNN<hidden_size = 2>(a, cell, cell) y = Neg(h)",
    ],
)
def test_what_only_follows_from_an_obstacle_or_is_never_needed_is_left_out(body):
    assert blamed(refusal(network(body))) == ["bad"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = ReduceProd(x, time)", "multiplies over"),
        ("a = ArgMax<axis = 2>(x) y = Cast<to = 1>(a)", "largest"),
        ("n = Shape<start = 2>(x) y, at = TopK(x, n)", "sorts"),
        ("y, at = TopK(x, time)", "sorts"),
        ("f = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, f)", "sums products"),
        ("f = Transpose<perm = [0, 2, 1]>(x) y = MatMul(f, x)", "more than one time axis"),
        ("at = Cast<to = 7>(x) y = GatherElements<axis = 2>(x, at)", "moves frames by index"),
        ("y = Slice(x, zero, one, time)", "stops growing"),
        ("y = Identity(pair)", "no time axis"),
    ],
)
def test_the_cause_says_what_the_node_does(body, cause):
    message = refusal(network(body))
    assert len(blamed(message)) == 1
    assert cause in message


def test_a_cut_keeps_the_users_operators():
    traced = rillet.op("Neg")(lambda x: -2 * x)
    opaque = rillet.op("Relu", facts=lambda x: x)(lambda x: x)
    message = refusal(rillet.load(network("a = Conv(x, w) b = Neg(a) y = Relu(b)"), ops=[traced, opaque]))
    assert "it runs in Python" in message
    assert suggested(message) == ["b"]


def test_repeated_layers_are_told_once():
    layers = (f"conv{i} = Conv(norm{i}, w) norm{i + 1} = InstanceNormalization(conv{i}, pair, pair)" for i in range(12))
    message = refusal(network(f"norm0 = Neg(x) {' '.join(layers)} y = Neg(norm12)"))
    assert blamed(message) == ["norm1"]
    assert 'The same goes for "norm2" and 10 more.' in message


def test_a_long_list_is_cut_short():
    names = ["x", *"abcdefghijk", "y"]
    message = refusal(network(" ".join(f"{b} = Softmax({a})" for a, b in pairwise(names))))
    assert blamed(message) == list("abcdefgh")
    assert message.endswith("And 4 more.")


def test_the_suggested_cut_streams_all_that_the_rest_needs():
    file = network(
        "skip = Conv(x, w) side = Conv<dilations = [2]>(x, w) a = Conv<pads = [1, 1]>(skip, w) deep = Relu(a) "
        "norm = InstanceNormalization(deep, pair, pair) y = Mul(norm, skip)",
        "y side",
    )
    for node in file.graph.node:
        node.name = f"node_{node.name}"
    outputs = suggested(refusal(file))
    assert outputs == ["side", "skip", "deep"]
    stream, clip = rillet.load(file, outputs=outputs).pulse("T").compile().stream(), noise(1, 2, 24)
    file.graph.ClearField("output")
    file.graph.output.extend(helper.make_tensor_value_info(name, 1, None) for name in outputs)
    assert_close(joined([stream.push({"x": clip}), stream.flush()]), oracle(file)({"x": clip}))


@pytest.mark.parametrize(
    "body",
    [
        "a = Softmax(x) y = Conv(a, w)",
        "a = Relu(x) b = Transpose<perm = [0, 2, 1]>(a) y = Softmax<axis = 1>(b)",
        "a = Conv(x, w) b = Softmax(a) y = Conv<pads = [200, 0]>(b, wide)",
    ],
)
def test_no_cut_is_suggested_that_holds_little_work(body):
    assert "outputs=" not in refusal(network(body))


def test_a_cut_goes_before_the_queries_keys_and_values():
    projections = " ".join(
        f"{name} = Conv<dilations = [{i}], pads = [{i}, {i}]>(a, w)" for i, name in enumerate("qkv", 1)
    )
    scores = "f = Transpose<perm = [0, 2, 1]>(q) s = MatMul(f, k) p = Softmax<axis = 1>(s) y = MatMul(v, p)"
    assert suggested(refusal(network(f"a = Conv<pads = [200, 0]>(x, wide) {projections} {scores}"))) == ["a"]


def test_an_output_without_time_can_be_left_out():
    message = refusal(network("y = Conv(x, w) z = Neg(pair)", "y z"))
    assert (blamed(message), suggested(message)) == (["z"], ["y"])


def exported():
    file = network("relu_2 = Conv(x, w) mean_3 = ReduceMean(relu_2, time) y = Sub(relu_2, mean_3)")
    node = node_of(file, "mean_3")
    node.name = "node_mean"
    return file, node


def test_the_module_and_line_that_dynamo_records():
    file, node = exported()
    stack = (
        'File "/home/ann/torch/net.py", line 9, in forward\n    return self.layers(x)\n'
        '  File "C:\\work\\model.py", line 41, in forward\n    x = self.norm(x)\n'
        '  File "/env/site-packages/torch/nn/modules/normalization.py", line 313, in forward\n    return F.group_norm('
    )
    scopes = "['', 'layers.0', 'layers.0.norm', 'mean_3']"
    helper.set_metadata_props(node, {"pkg.torch.onnx.stack_trace": stack, "pkg.torch.onnx.name_scopes": scopes})
    start = (
        'cannot stream "layers.0.norm" (model.py:41, node "node_mean", tensor "mean_3") along T: it sums or averages'
    )
    model = rillet.load(file)
    assert refusal(model).startswith(start)
    assert suggested(refusal(model)) == ["relu_2"]
    assert refusal(model.with_weights({"w": noise(2, 2, 3, seed=1)})).startswith(start)


def test_the_line_that_torchscript_records():
    file, node = exported()
    node.doc_string = (
        "/env/site-packages/torch/nn/functional.py(2960): group_norm\n/home/ann/torch/model.py(41): forward\n"
        "/env/site-packages/torch/nn/modules/module.py(1762): _slow_forward\n/home/ann/export.py(7): <module>\n"
    )
    assert refusal(file).startswith('cannot stream "node_mean" (model.py:41, tensor "mean_3") along T')


def test_a_traced_model_is_told_its_lines():
    def function(x):
        x = x - x.mean(-1, keepdims=True)
        return x / x.max(-1, keepdims=True)

    line = function.__code__.co_firstlineno
    message = refusal(rillet.trace(function, {"x": "2,T,f32"}))
    assert blamed(message) == [f"test_stream_obstacles.py:{line + i}" for i in (1, 2)]
    assert "outputs=" not in message


def test_the_text_of_the_file_stays_text():
    file, node = exported()
    odd = 'a"b\\c\n\x1b[2J\u202e\U000e0001é'
    node_of(file, "relu_2").output[0] = node.input[0] = node_of(file, "y").input[0] = odd
    stack = f'File "{"x" * 900}\x1b[2J.py", line 3, in f'
    scopes = f"['', '{odd * 1000}', 'mean']"
    helper.set_metadata_props(node, {"pkg.torch.onnx.stack_trace": stack, "pkg.torch.onnx.name_scopes": scopes})
    message = refusal(file)
    assert message.isprintable()
    assert len(message) < 1200
    assert suggested(message) == [odd]
