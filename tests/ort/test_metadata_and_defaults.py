"""What a file says besides its graph: its metadata, and the values of inputs that need not be fed."""

import pickle

import numpy as np
import onnx
import onnx.parser
import pytest

import rillet

X = np.arange(6, dtype=np.float32).reshape(2, 3)
NOTES = {"sample_rate": "16000", "vocabulary": "a\né"}


@pytest.fixture(scope="module")
def model():
    made = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[T, 3] x, float[K] gain, float[T, 3] h) => (float[T, 3] y, float[T, 3] next)
        <float[1] gain = {2}, float[3] w = {1, 2, 3}, float[3, 3] m = {1, 2, 3, 4, 5, 6, 7, 8, 9}>
        { a = Mul(x, gain) y = Mul(a, w) next = MatMul(h, m) }""")
    onnx.helper.set_model_props(made, NOTES)
    return rillet.load(made)


@pytest.mark.parametrize(
    "transform",
    [
        lambda model: model,
        lambda model: model.feedback({"next": "h"}),
        lambda model: model.weights_as_inputs(["w"]).vjp(["w"]),
        lambda model: model.with_weights({"w": X[0]}),
        lambda model: model.quantize([{"x": X, "h": X}]),
        lambda model: model.pulse("T"),
        lambda model: rillet.extend.rewrite(model, rillet.extend.Rules()),
    ],
)
def test_transforms_pickles_and_files_keep_the_metadata(model, transform, tmp_path):
    made = pickle.loads(pickle.dumps(transform(model)))
    made.save(tmp_path / "m.onnx")
    assert made.metadata == rillet.load(tmp_path / "m.onnx").metadata == NOTES


def test_a_traced_model_has_none():
    assert pickle.loads(pickle.dumps(rillet.trace(lambda x: {"y": -x}, {"x": "3"}))).metadata == {}


def test_a_default_may_be_fed_in_its_declared_shape(model):
    assert list(model.inputs) == ["x", "h"]
    program, w = model.compile(), np.float32([1, 2, 3])
    for more, gain in [({}, 2), ({"gain": X[1]}, X[1]), ({"gain": X[1, :1]}, 3), ({}, 2)]:
        np.testing.assert_array_equal(program.run({"x": X, "h": X, **more})["y"], X * gain * w)
    np.testing.assert_array_equal(model(X, X, gain=X[1])["y"], X * X[1] * w)
    np.testing.assert_array_equal(model.with_weights({"w": X[0]})(X, X, gain=X[1])["y"], X * X[1] * X[0])
    with pytest.raises(rillet.InputError, match='no input "w"'):
        program.run({"x": X, "h": X, "w": w})
