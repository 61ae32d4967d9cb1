"""Operators, functions and rewrites from outside the package are not taken on trust."""

import pickle
import sys
import types
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx.parser
import pytest

import rillet
from rillet import extend

X = np.float32([1, 2, 3])


class Shows(extend.Op):
    """Its result tells what its `value` is, to the type and the sign."""

    def facts(self, inputs):
        return [inputs[0]]

    def eval(self, inputs):
        return [inputs[0] * sum(repr(self.value).encode())]


class Plain(Shows):
    def __init__(self, value):
        self.value = value


@dataclass(frozen=True)
class Compared(Shows):
    value: object


@dataclass(frozen=True)
class Uncompared(Shows):
    value: object = field(compare=False)


@dataclass(frozen=True, slots=True)
class Slotted(Shows):
    value: object = field(compare=False)


def pair(first, second):
    return rillet.trace(lambda x: {"a": extend.apply(first, x), "b": extend.apply(second, x)}, {"x": "3"})


@pytest.mark.parametrize(
    ("kind", "a", "b"),
    [
        *((kind, 2, 3) for kind in (Plain, Uncompared, Slotted)),
        *((Compared, a, b) for a, b in [(1, 1.0), (1, True), (0.0, -0.0), ((1,), (1.0,)), ([1], [2]), (X, X + 1)]),
    ],
)
def test_operators_that_differ_stay_apart(kind, a, b):
    results = pair(kind(a), kind(b))(X)
    assert [y[0] for y in results.values()] == [sum(repr(value).encode()) for value in (a, b)]


def test_equal_operators_merge():
    assert len(pair(Compared((1, "a")), Compared((1, "a"))).compile().host_ops) == 1


def test_an_attribute_set_after_a_use_does_not_reach_it():
    model = pair(op := Plain(2), op)
    op.value = 3
    assert model(X)["a"][0] == ord("2")


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("result", [[X[:1]], [X[None]], [X.astype("f8")], [X, X], [], X, None])
def test_an_eval_must_keep_to_its_facts(result, is_constant):
    class Wrong(Shows):
        def eval(self, inputs):
            return result

    def apply(x):
        return x + extend.apply(Wrong(), np.ones(3, np.float32, like=x) if is_constant else x)

    with pytest.raises(rillet.ShapeError, match=r"test_outside_operators.py:\d+.*the eval of Wrong"):
        rillet.trace(apply, {"x": "3"})(X)


GAIN = 1.0
LATE = """<ir_version: 8, opset_import: ["": 18, "acme": 1]>
    g (float[B, T] x) => (float[T] y) { row = Squeeze(x) y = acme.Gain(row) }"""
OTHER_SHAPES = """<ir_version: 8, opset_import: ["": 18, "acme": 1]>
    g (float[B, T] x) => (float[3, T] y) <float[3, 1] c = {0, 0, 0}> { sum = Add(x, c) y = acme.Gain(sum) }"""


def global_gain():
    return GAIN


@pytest.mark.parametrize("text", [LATE, OTHER_SHAPES], ids=["at the first call", "for other shapes"])
def test_a_model_keeps_what_its_operator_read(text, monkeypatch):
    class Base:
        gain = 1.0

        def factor(self):
            return self.gain

    class Layer(Base):
        def factor(self):
            return super().factor() * self.own * isinstance(self, Base)

    layer, settings, module = Layer(), types.SimpleNamespace(), types.ModuleType("settings")
    array, table = np.ones(1, np.float32), {}
    bound = partial(lambda given: given["gain"], table)

    @rillet.op("acme::Gain")
    def amplify(x):
        return x * (gain * global_gain() * layer.factor() * settings.gain * module.gain * bound()) * array

    models = {}
    for gain in (1.0, 2.0, 2.0, 3.0):  # the repeat is a hit in the cache
        monkeypatch.setattr(sys.modules[__name__], "GAIN", gain)
        Base.gain = layer.own = settings.gain = module.gain = table["gain"] = array[0] = gain
        models[gain] = rillet.load(onnx.parser.parse_model(text), ops=[amplify])
    for wanted, model in models.items():
        for copy in (model, pickle.loads(pickle.dumps(model))):
            assert (copy(np.ones((1, 4), np.float32))["y"] == wanted**8).all()


def weighted():
    return rillet.trace(lambda x, w: {"y": np.tanh(x) * w}, {"x": "3", "w": "3"}).with_weights({"w": X})


def test_a_rewrite_keeps_named_weights():
    rules = extend.Rules()
    rules(extend.Elementwise)(lambda node: extend.sin(node.inputs[0]) if node.op.name == "tanh" else None)
    model = extend.rewrite(weighted(), rules)
    np.testing.assert_array_equal(model.weights["w"], X)
    np.testing.assert_allclose(model.with_weights({"w": -X})(X)["y"], np.sin(X) * -X, rtol=1e-5)
    np.testing.assert_allclose(model.vjp(["w"])({"x": X, "grad.y": X})["grad.w"], np.sin(X) * X, rtol=1e-5)


def test_a_weight_that_a_rewrite_took_in_cannot_be_set():
    rules = extend.Rules()

    @rules(extend.Elementwise)
    def drop_scale(node):
        return node.inputs[0] if node.op.name == "mul" and node.inputs[1].value is not None else None

    with pytest.raises(rillet.Error, match=r"drop_scale.*before extend\.rewrite"):
        extend.rewrite(weighted(), rules).with_weights({"w": -X})
