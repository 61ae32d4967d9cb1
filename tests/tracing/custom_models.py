"""Operators and small ONNX models that the tests of custom operators share."""

import numpy as np
from onnx import numpy_helper, parser

import rillet


@rillet.op("acme::Snake")
def snake(x, alpha, *, eps=1e-9):
    return x + np.sin(alpha * x) ** 2 / (alpha + eps)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def onnx_model(text, **weights):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 18, "acme": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def one_node(operator):
    return onnx_model(f"g (float[T,3] x) => (float[T,3] y) {{ [mine] y = acme.{operator}(x) }}")


WEIGHTS = {"w": normal(8, 4, 3, seed=1), "alpha": np.abs(normal(1, 8, 1, seed=2)) + 0.5}


def vocoder():
    text = """g (float[1,4,T] x) => (float[1,8,T] y) {
        [conv] c = Conv<pads = [2, 0]>(x, w)
        [snake] y = acme.Snake<eps = 0.25>(c, alpha)
    }"""
    return onnx_model(text, **WEIGHTS)


def vocoded(x):
    return snake(rillet.conv(x, WEIGHTS["w"], padding=[(2, 0)]), WEIGHTS["alpha"], eps=0.25)


def streamed(model, name, x, axis, chunk=3):
    stream = model.pulse("T").compile().stream()
    pieces = [stream.push({name: part}) for part in np.split(x, range(chunk, x.shape[axis], chunk), axis)]
    return [*pieces, stream.flush()]


def assert_close(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)
