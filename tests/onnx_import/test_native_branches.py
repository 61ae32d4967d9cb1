"""Branches whose results differ in shape, and inputs that are fixed when loading."""

import numpy as np
import pytest

import rillet
from tests.streaming.stream_harness import assert_close, noise, oracle, parse

ARMS = {
    "sizes": ("a = Concat<axis = 0>(past, x) b = Sin(a)", "b = Cos(x)"),
    "passed on": ("b = Identity(past)", "b = Identity(x)"),
    "data": (
        "m = Greater(x, zero) i = NonZero(m) t = Transpose(i) b = GatherND(past, t) ",
        "b = ReduceSum<keepdims = 0>(x, one)",
    ),
    "nested": (
        "s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero) b = If<then_branch = g2 () => (p) { p = Sin(past) },"
        "else_branch = g3 () => (q) { q = Concat<axis = 0>(x, x) }>(c)",
        "b = Cos(x)",
    ),
}


def merged(name):
    then, otherwise = (arm.replace("b =", f"b{i} =") for i, arm in enumerate(ARMS[name]))
    branch = f"If<then_branch = g0 () => (b0) {{ {then} }}, else_branch = g1 () => (b1) {{ {otherwise} }}>(flag)"
    shape = "?" if name == "data" else "?, 40"
    ends = f"(bool[1] flag, float[S, 40] x, float[P, 40] past) => (float[{shape}] r, float[{shape}] y)"
    body = f"r = {branch} e = Exp(r) n = Softmax<axis = 0>(e) y = Add(n, r)"
    return parse(f"{ends} {{ {body} }}", zero=np.float32(0), one=[1])


def feeds(flag, rows, seed=0):
    return {"flag": np.array([flag]), "x": noise(rows, 40, seed=seed), "past": noise(90, 40)}


@pytest.mark.parametrize("name", ARMS)
def test_arms_of_different_shapes_are_native(name):
    program, expected = rillet.load(merged(name)).compile(), oracle(merged(name))
    for seed, (flag, rows) in enumerate([(True, 1), (False, 3), (True, 70), (True, 70), (True, 70), (False, 80)]):
        assert_close(program.run(feeds(flag, rows, seed)), expected(feeds(flag, rows, seed)))
    assert not program.host_ops


def test_a_cache_grows_through_a_branch():
    stream, expected = rillet.load(merged("sizes")).feedback({"r": "past"}).compile().stream(), oracle(merged("sizes"))
    past = noise(0, 40)
    for flag, rows in [(False, 4), (True, 1), (True, 70), (False, 2), (True, 1)]:
        results = expected(feeds(flag, rows) | {"past": past})
        past = results.pop("r")
        assert_close(stream.step({"flag": [flag], "x": noise(rows, 40)}), results)


@pytest.mark.parametrize("value", [True, False, [True], np.array([False])])
def test_a_value_fixes_an_input(value):
    model, flag = rillet.load(merged("sizes"), inputs={"flag": value, "x": "T,40"}), np.ravel(value)[0]
    assert list(model.inputs) == ["x", "past"]
    assert str(model.outputs["y"]) == ("P+T,40,f32" if flag else "T,40,f32")
    assert_close(model(noise(3, 40), noise(90, 40)), oracle(merged("sizes"))(feeds(flag, 3)))


def test_a_value_fixes_an_inner_tensor():
    model = rillet.load(merged("sizes"), inputs={"e": np.zeros((4, 40)), "x": "4,40", "flag": False}, outputs=["y"])
    assert_close(model(noise(4, 40), noise(1, 40)), {"y": np.cos(noise(4, 40)) + 0.25})


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"x": (3, 40)}, "To state a shape"),
        ({"flag": [True, True]}, "has shape"),
        ({"flog": True}, "flag"),
        ({"x": None}, "or to values"),
    ],
)
def test_values_that_do_not_fit_are_refused(inputs, cause):
    with pytest.raises(rillet.LoadError, match=cause):
        rillet.load(merged("sizes"), inputs=inputs)
