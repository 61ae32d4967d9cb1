"""What follows from `expand` alone, and what a class may give in its place."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

import rillet
from rillet import extend

RANDOM = np.random.default_rng(0)
W, X = RANDOM.standard_normal((64, 64), np.float32), RANDOM.standard_normal((5, 64), np.float32)


@dataclass(frozen=True)
class Layer(extend.Op):
    families = ("dense",)
    is_canonic = False

    def facts(self, inputs):
        return [inputs[0]]

    def eval(self, inputs):
        return [np.tanh(inputs[0] @ inputs[1])]

    def expand(self, node):
        return extend.tanh(extend.matmul(*node.inputs))


@dataclass(frozen=True)
class Particular(Layer):
    def cost(self, inputs):
        return extend.Cost(muls=10_000)

    def backward(self, node, grads):
        return [grads[0], None]

    def quantize(self, node):
        return None


def traced(function):
    return rillet.trace(lambda x: {"y": function(x, W)}, {"x": "T,64"})


PLAIN = traced(lambda x, w: np.tanh(x @ w))
LAYER = rillet.op("acme::Layer")(lambda x, w: np.tanh(x @ w))
USES = [
    lambda x, w: extend.apply(Layer(), x, w),
    rillet.op("acme::Layer")(lambda x, w: extend.apply(Layer(), x, w)),
    LAYER,
    lambda x, w: rillet.op("acme::Outer")(lambda x, w: LAYER(x, w.T))(x, w.T),
]


@pytest.mark.parametrize("use", USES)
def test_every_stage_follows_from_the_expansion(use):
    model, feeds = traced(use), {"x": X, "grad.y": X[::-1]}
    assert model.cost(T=5).flops == PLAIN.cost(T=5).flops
    assert model.estimate("raspberry-pi-5", T=5).seconds == PLAIN.estimate("raspberry-pi-5", T=5).seconds
    wanted = (X[::-1] * (1 - np.tanh(X @ W) ** 2)) @ W.T
    np.testing.assert_allclose(model.vjp(["x"])(feeds)["grad.x"], wanted, atol=1e-4)
    np.testing.assert_array_equal(model.quantize([{"x": X}])(X)["y"], PLAIN.quantize([{"x": X}])(X)["y"])


def test_a_quantized_operator_keeps_its_own_backward():
    straight = rillet.op("acme::Straight")(lambda x, w: np.tanh(x @ w))
    straight.backward(lambda grad, x, w: (grad, None))
    model, plain = (model.quantize([{"x": X}], activations="float") for model in (traced(straight), PLAIN))
    results = model.vjp(["x"])({"x": X, "grad.y": X})
    np.testing.assert_array_equal([results["y"], results["grad.x"]], [plain(X)["y"], X])


def test_wires_take_the_operators_of_arrays():
    def formula(x, w):
        return 2 ** (x @ w / 64) + x // 0.5

    class Written(Layer):
        def expand(self, node):
            return formula(*node.inputs)

    np.testing.assert_allclose(traced(lambda x, w: extend.apply(Written(), x, w))(X)["y"], formula(X, W), atol=1e-5)


def test_an_input_that_is_read_twice_gets_its_gradient_once():
    rillet.check_op(rillet.op("acme::Square")(lambda x: extend.apply(Layer(), x, x)), X[:4, :4] / 2)


def test_the_class_may_give_its_own():
    model = traced(lambda x, w: extend.apply(Particular(), x, w))
    assert model.cost(T=5).flops == sum(n.flops for n in model.estimate("raspberry-pi-5", T=5).nodes) == 10_000
    np.testing.assert_array_equal(model.vjp(["x"])({"x": X, "grad.y": X})["grad.x"], X)
    with pytest.raises(rillet.Error, match="no matrix product"):
        model.quantize([{"x": X}])


def test_parts_are_costed_by_the_expansion():
    operation = extend.Operation(Layer(), [rillet.Fact(x.dtype, x.shape) for x in (X, W)])
    assert operation.part().flops == PLAIN.cost(T=5).flops


def test_a_mini_op_is_estimated_by_the_counts_that_it_states():
    dear = extend.MiniOp("exp", np.negative, extend.Cost(muls=1000), formula=np.negative)
    model = rillet.trace(lambda x: extend.apply(dear, x), {"x": "10"})
    assert model.cost().flops == sum(model.estimate("raspberry-pi-5").machine_ops.values()) == 10_000


def test_the_graph_can_be_walked_but_not_changed():
    model = traced(lambda x, w: rillet.scan(lambda h, row: (extend.apply(Layer(), h + row, w),) * 2, 0, x)[1])
    assert "Layer" not in [node.op.name for node in model.graph.nodes]
    (layer,) = (node for node in model.graph.walk() if "dense" in node.op.families)
    assert str(layer.output.fact) == "64,f32"
    model.graph.nodes.clear()
    (weights,) = (x.value for node in model.graph.walk() for x in node.outputs if x.size == W.size)
    with pytest.raises(ValueError, match="read-only"):
        weights[0] = 0


def test_info_shows_families_and_what_is_not_canonic(tmp_path):
    import onnx.parser
    from typer.testing import CliRunner

    from rillet.cli import app

    text = """<ir_version: 8, opset_import: ["": 18, "acme": 1]>
        g (float[4, 4] x) => (float[4, 4] y) { y = acme.Layer(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    (tmp_path / "ops.py").write_text(
        f"import rillet\nfrom {__name__} import Layer\n"
        "layer = rillet.op('acme::Layer')(lambda x: rillet.extend.apply(Layer(), x, x))"
    )

    def info(*options):
        return CliRunner().invoke(app, ["info", str(tmp_path / "m.onnx"), "--ops", str(tmp_path / "ops.py"), *options])

    assert "dense (not canonic)" in info().output
    assert "dense (not canonic)" in info("--stage", "decluttered").output
    layer = json.loads(info("--json").stdout)["graph"]["nodes"][-1]["graphs"]["body"]["nodes"][-1]
    assert (layer["families"], layer["is_canonic"]) == (["dense"], False)
    assert layer["flops"] == rillet.trace(lambda x: np.tanh(x @ x), {"x": "4,4"}).cost().flops
