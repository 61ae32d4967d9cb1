"""Mini-ops from outside, and NumPy's functions on wires."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import rillet
from rillet import extend

X = np.float32([[0, 1, 2, 3], [5, 0, 7, 9]])
DTYPES = "float16", "float32", "int8", "uint32", "int64", "bool"


def mini_op(function, **traits):
    return extend.MiniOp("mine", function, extend.Cost(adds=1), **{"kinds": "fiub", "formula": function, **traits})


def traced(function, *arrays):
    facts = {f"x{i}": rillet.Fact(x.dtype, x.shape) for i, x in enumerate(arrays)}
    return rillet.trace(lambda *xs: extend.apply(function, *xs), facts)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * a + b,
        lambda a, b: a * 1.5 + b * 0.5,
        lambda a, b: a * 2 + 1,
        lambda a, b: abs(a) < b,
        lambda a, b: np.where(a > b, np.sqrt(a * 1.0), np.maximum(a, b)),
        lambda a, b: b,
    ],
)
def test_every_declared_kind_compiles(function):
    pairs = [(X.astype(dtype), X[:1, ::-1].astype(dtype)) for dtype in DTYPES]
    facts = {f"x{i}": rillet.Fact(x.dtype, x.shape) for i, x in enumerate(x for pair in pairs for x in pair)}
    own = mini_op(function)
    model = rillet.trace(lambda *xs: [extend.apply(own, *xs[i : i + 2]) for i in range(0, len(xs), 2)], facts)
    for y, (a, b) in zip(model(*(x for pair in pairs for x in pair)).values(), pairs, strict=True):
        wanted = np.broadcast_to(function(a, b), a.shape).astype(a.dtype)
        np.testing.assert_allclose(y, wanted, rtol=1e-3 if a.dtype == np.float16 else 1e-6, strict=True)


def test_a_formula_that_cannot_take_a_kind_says_so():
    with pytest.raises(rillet.ShapeError, match=r"formula of mine fails on float32.*operating_dtype"):
        traced(mini_op(np.floor, formula=lambda x: x >> 1), X).compile()


@pytest.mark.parametrize(
    ("traits", "x", "wanted"),
    [
        ({"operating_dtype": np.float32}, np.int8([100, -3]), np.float32([5000, 4.5])),
        ({"operating_dtype": "f8", "result_dtype": lambda dtype: dtype}, np.int16([200]), np.int16([20000])),
        ({"result_dtype": bool}, np.float32([0, 3]), np.bool_([0, 1])),
    ],
)
def test_operating_and_result_dtypes(traits, x, wanted, tmp_path):
    function = mini_op(lambda x: x * x / 2, **traits)
    model = traced(function, x)
    model.save(tmp_path / "m.onnx")
    (saved,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x0": x})
    for y in (extend.apply(function, x), model(x)["output"], saved):
        np.testing.assert_array_equal(y, wanted, strict=True)


@pytest.mark.parametrize("derivative", [None, lambda y, x: [2 * y / x]])
def test_gradients_through_other_dtypes(derivative):
    square = mini_op(lambda x: x * x, operating_dtype=np.float64, derivative=derivative)
    rillet.check_op(rillet.op("acme::Square")(lambda x: extend.apply(square, x)), X + 1)


def test_prefix_and_declutter():
    def twice_is_none(node):
        inner = node.inputs[0].producer
        return inner.inputs[0] if inner.op == node.op else None

    flip = mini_op(lambda x: 1 - x, prefix="acme.", declutter=twice_is_none)
    model = rillet.trace(lambda x: extend.apply(flip, extend.apply(flip, extend.apply(flip, x))), {"x": "2,4"})
    assert [node.op.name for node in model.graph.nodes] == ["Input", "acme.mine"]


def test_an_integer_form_is_used_after_quantize():
    """Its form here is false, so that the result shows which was used."""
    weights = np.random.default_rng(0).standard_normal((4, 8), np.float32)
    scale = mini_op(lambda x, by: x / by, integer_form=lambda x, by: replace(x, scale=x.scale * by))
    model = rillet.trace(lambda x: extend.apply(scale, x @ weights, 4), {"x": "T,4"})
    np.testing.assert_allclose(model(X)["output"], X @ weights / 4, atol=1e-5)
    quantized = model.quantize([{"x": X}], activations="static")
    np.testing.assert_allclose(quantized(X)["output"], X @ weights * 4, atol=1)


def test_an_array_before_a_wire_takes_its_dtype():
    formula = lambda x: np.float64(3) / (np.ones(()) + x) - (np.float64(2) < x).astype(x.dtype)  # noqa: E731
    y = traced(mini_op(formula), X)(X)["output"]
    np.testing.assert_allclose(y, formula(X).astype(np.float32), rtol=1e-6, strict=True)
