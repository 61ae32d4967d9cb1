"""Sorting, order statistics and interpolation, against NumPy."""

import numpy as np
import pytest

import rillet

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((6, 4, 40), np.float32).round(1)
X[1, 2, 3], X[2, 1, :5] = np.nan, -0.0


def agrees(function, *arrays, facts=None, rtol=0):
    facts = facts or [rillet.Fact(x.dtype, x.shape) for x in arrays]
    model = rillet.trace(function, {f"x{i}": fact for i, fact in enumerate(facts)})
    assert not model.compile().host_ops
    for y, wanted in zip(model(*arrays).values(), function(*arrays), strict=True):
        np.testing.assert_allclose(y, wanted, rtol=rtol, atol=rtol, strict=True)


@pytest.mark.parametrize("x", [X, np.nan_to_num(X * 9).astype(np.int8), X > 0], ids=lambda x: x.dtype.name)
def test_sorting(x):
    def function(x):
        changed = x.copy()
        changed.sort(axis=1)
        return np.sort(x), np.sort(x, None), changed, x.argsort(0, kind="stable"), np.partition(x, 7)[..., 7]

    agrees(function, x)


def test_every_short_row_has_its_order_statistics():
    """A network that sorts all rows of zeros and ones sorts any row."""
    bits = (np.arange(1 << 16)[:, None] >> np.arange(16) & 1).astype(np.int32)
    ranks = lambda x, n: np.quantile(x[:, :n], np.linspace(0, 1, n), axis=1, method="nearest")  # noqa: E731
    agrees(lambda x: [ranks(x, n) for n in (1, 2, 3, 6, 11, 16)], bits)
    agrees(lambda x: [ranks(x, 23)], RANDOM.standard_normal((2000, 23)))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("x", [X, np.nan_to_num(X * 9).astype(np.int32)[..., :33]], ids=["floats", "integers"])
def test_medians_and_quantiles(x, symbolic):
    def function(x):
        methods = "lower", "higher", "nearest", "midpoint"
        return [
            *(np.median(x, axis) for axis in (None, 1, -1)),
            np.median(x[:5], (0, 1), keepdims=True),
            np.percentile(x, 35, axis=-1),
            np.percentile(x, [[0, 12.5], [90, 100]], axis=1, keepdims=True),
            *(np.quantile(x, [0.3, 1], axis=2, method=method) for method in methods),
        ]

    agrees(function, x, facts=[f"6,4,T,{x.dtype}"] * symbolic, rtol=1e-6)


@pytest.mark.parametrize("facts", [None, ["N,f32", "K,f64", "K,f64"]])
def test_interpolation_and_search(facts):
    knots = np.sort(RANDOM.uniform(-2, 2, 37).round(1))
    values = RANDOM.standard_normal(37)
    values[20:22] = np.inf
    x = np.float32([*RANDOM.uniform(-3, 3, 90), *knots, -1.5, 0, 0.5, np.nan, np.inf, -np.inf])

    def function(x, knots, values):
        return [
            np.interp(x, knots, values),
            np.interp(knots, knots, values, left=-7, right=7),
            np.interp(x[:90], [0, 3, 1], [1, 2, 4], period=4),
            np.interp(x, [1.0], [2.0], right=5),
            *(np.searchsorted(knots, x, side) for side in ("left", "right")),
        ]

    agrees(function, x, knots, values, facts=facts, rtol=1e-12)


def test_gradients():
    x = RANDOM.standard_normal((2, 20))
    own = lambda x: (np.sort(x), np.median(x, 1), np.median(x[:, :5], 1), np.interp(x, [-1, 0, 1], [3, 1, 2]))  # noqa: E731
    rillet.check_op(rillet.op("test::Order")(own), x)


@pytest.mark.parametrize("taps", [5, 33])
def test_a_median_filter_streams_and_exports(taps, tmp_path):
    def filtered(x):
        padded = np.pad(x, [(taps // 2, taps // 2), (0, 0)], "edge")
        return {"y": np.median(np.lib.stride_tricks.sliding_window_view(padded, taps, axis=0), axis=-1)}

    x = RANDOM.standard_normal((50, 3), np.float32)
    pulsed = rillet.trace(filtered, {"x": "T,3"}).pulse("T", 4)
    stream = pulsed.compile().stream()
    y = np.concatenate([stream.push({"x": x})["y"], stream.flush()["y"]])
    np.testing.assert_array_equal(y, filtered(x)["y"])
    assert pulsed.export(tmp_path)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.partition(x, 3), "kth=3 is out of bounds"),
        (lambda x: np.percentile(x, 101), "range"),
        (lambda x: np.quantile(x, 0.5, method="hazen"), "Use one of linear"),
        (lambda x: np.median(x[:0]), "empty axis"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(rillet.Error, match=message):
        rillet.trace(function, {"x": "3"})
