"""Sums, means and chains of halves are computed in enough bits."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from onnx_harness import by_onnxruntime, check, fed, noise, parse

import rillet
from rillet.target.host import runnable_targets


def run(model, feeds, **options):
    return list(rillet.load(model).compile(**options).run(feeds).values())


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "i4", "u4", "i8", "u8"])
def test_integer_means_are_exact(dtype):
    limits, numbers = np.iinfo(dtype), np.random.default_rng(0)
    x = numbers.integers(limits.min, limits.max, (40, 300), dtype, endpoint=True)
    x[0], x[1], x[2, 1:] = limits.max, limits.min, 0
    wanted = np.array([math.trunc(Fraction(sum(map(int, row)), len(row))) for row in x], dtype)
    check(*fed("ReduceMean", x, [np.array([1])], keepdims=0), [wanted])


@pytest.mark.parametrize("cpu", runnable_targets())
@pytest.mark.parametrize("free", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(("shape", "axes"), [((2_000_003,), [0]), ((300_001, 19), [0]), ((200_000, 2, 3), [0, 2])])
def test_long_sums_do_not_drift(shape, axes, free, cpu, monkeypatch):
    monkeypatch.setenv("RILLET_CPU", cpu)
    x = np.full(shape, 0.9, np.float32)
    (got,) = run(*fed("ReduceSum", x, [np.array(axes)], free=free, keepdims=0), threads=2)
    np.testing.assert_allclose(got, x.sum(tuple(axes), float), rtol=3e-6)


@pytest.mark.parametrize("free", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (9, 35)])
def test_deep_products_do_not_drift(rows, columns, free):
    a, b = np.full((rows, 300_007), 0.9, np.float32), np.full((300_007, columns), 0.7, np.float32)
    np.testing.assert_allclose(*run(*fed("MatMul", a, b, free=free)), a.astype(float) @ b, rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "oracle"),
    [
        ("y = CumSum(x, zero)", np.cumsum),
        ("y = CumSum<reverse = 1>(x, zero)", lambda x: x.cumsum()[::-1]),
        ('i = Cast<to = 7>(x) y = ScatterElements<reduction = "add">(slots, i, x)', lambda x: [x.sum(), 0]),
    ],
)
def test_running_and_scattered_sums_do_not_drift(body, oracle):
    x = np.full(500_000, 0.1, np.float32)
    model = parse("m (float[N] x) => (float[?] y) {" + body + "}", zero=np.int64(0), slots=np.zeros(2, np.float32))
    np.testing.assert_allclose(*run(model, {"x": x}), oracle(x.astype(float)), rtol=2e-7)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 3e38])
def test_long_sums_keep_what_is_not_finite(value):
    x = np.ones(100_000, np.float32)
    x[[5, 50_000]] = value
    np.testing.assert_array_equal(run(*fed("ReduceSum", x, keepdims=0))[0], np.inf if value == 3e38 else value)


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float16, 4e-3)])
def test_normalizing_a_large_mean(dtype, tolerance, opset):
    x = (1000 + noise(2, 3, 8, 50)).astype(dtype)
    centred = x - x.mean((0, 2, 3), float, keepdims=True)
    wanted = (centred / centred.std((0, 2, 3), keepdims=True)).astype(dtype)
    check(*fed("MeanVarianceNormalization", x, opset=opset), [wanted], atol=tolerance)


@pytest.mark.parametrize(
    "body",
    [
        "p = Mul(x, x) m = ReduceMean(p) s = Sqrt(m) y = Div(x, s)",
        "p = Mul(x, x) t = Transpose(p) j = Concat<axis = 0>(t, t) y = Sqrt(j)",
        "t = Transpose(x) y = Gemm<alpha = 0.001>(x, t)",
        """p = Mul(x, x) first = Add(p, p)
           n = Constant<value = int64 {3}>() on = Constant<value = bool {1}>()
           total = Loop(n, on, first) <body = b (int64 i, bool c, float16[N, 16] a) => (bool d, float16[N, 16] e) {
               d = Identity(c) e = Add(a, p) }>
           y = Sqrt(total)""",
    ],
)
def test_halves_stay_wide_between_nodes(body):
    x = (300 * noise(3, 16)).astype(np.float16)
    text = "m (float16[N, 16] x) => (float16[?, ?] y) {" + body + "}"
    (wanted,) = by_onnxruntime(parse(text.replace("float16", "float")), {"x": x.astype(np.float32)})
    check(parse(text), {"x": x}, [wanted.astype(np.float16)], rtol=1e-3)


def test_bfloat16_keeps_its_low_bits_between_nodes():
    x = noise(50).astype(ml_dtypes.bfloat16)
    model = parse("m (bfloat16[N] x) => (bfloat16[N] y) { s = Add(x, big) y = Sub(s, big) }", big=x.dtype.type(512))
    check(model, {"x": x}, [x], rtol=0, atol=1e-4)


def test_a_cast_in_the_file_still_rounds(tmp_path):
    x = np.float32([1.0001, 300, 7e4])
    model = parse("m (float[N] x) => (float[N] y) { h = Cast<to = 10>(x) p = Mul(h, h) y = Cast<to = 1>(p) }")
    check(model, {"x": x}, [np.float32([1, 90_000, np.inf])], rtol=0, atol=0)
    rillet.load(model).save(tmp_path / "saved.onnx")
    np.testing.assert_array_equal(*run(tmp_path / "saved.onnx", {"x": x}), [1, 90_000, np.inf])


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("body", "oracle"),
    [
        ("s = Add(x, tiny) y = Log(s)", lambda x: np.log(x + 2.0**-149)),
        ("s = Max(x, tiny) y = Div(x, s)", lambda x: (x > 0) * 1.0),
        ("s = Mul(x, tiny) t = Greater(s, zero) y = Cast<to = 1>(t)", lambda x: x),
        ("s = Mul(x, far) e = Exp(s) y = Log(e)", lambda x: -90 * x),
        ("s = Mul(x, far) e = Sigmoid(s) y = Log(e)", lambda x: -np.logaddexp(0, 90 * x)),
        ("s = Mul(x, far) e = Exp(s) y = Sign(e)", np.ones_like),
        ("s = Mul(x, far) e = Exp(s) t = Cast<to = 9>(e) y = Cast<to = 1>(t)", np.ones_like),
        ("s = Add(x, small) p = Mul(s, s) y = Log(p)", lambda x: (x - 1) * 132 * np.log(2)),
    ],
)
def test_denormals_count_where_they_matter(body, oracle, threads):
    x = (noise(400_000) > 0).astype(np.float32)
    constants = {"tiny": np.float32(1e-45), "zero": np.float32(0), "far": np.float32(-90)}
    constants["small"] = np.float32(2.0**-66)
    (got,) = run(parse("m (float[N] x) => (float[N] y) {" + body + "}", **constants), {"x": x}, threads=threads)
    np.testing.assert_allclose(got, oracle(x.astype(float)), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("dtype", ["float", "float16", "double"])
@pytest.mark.parametrize("test", ["Greater", "GreaterOrEqual"])
def test_pytorchs_atan2_is_atan2(dtype, test):
    values = np.array([0, 1, -1, 2.5, -300, np.inf, -np.inf, np.nan], {"float": "f4", "double": "f8"}.get(dtype, "f2"))
    model = parse(
        f"""m ({dtype}[N, 1] y, {dtype}[N] x) => ({dtype}[N, N] angle) {{
            slope = Div(y, x) t = Atan(slope) upper = {test}(y, zero) left = Less(x, zero)
            more = Add(t, pi) less = Sub(t, pi) turned = Where(upper, more, less) angle = Where(left, turned, t) }}""",
        zero=values.dtype.type(0),
        pi=values.dtype.type(np.float32(np.pi)),
    )
    tolerance = 4 * np.finfo(values.dtype).eps
    check(model, {"y": values[:, None], "x": values}, [np.arctan2(values[:, None], values)], rtol=tolerance, atol=0)
