"""Compiling says so when built-in nodes that hold much of the work run in NumPy."""

import numpy as np
import pytest
from programs import compiled, whole_numbers

import rillet

WEIGHTS = whole_numbers(64, 64)
pytestmark = pytest.mark.filterwarnings("error")


def with_loop(before, inside, x="float[8,64] x"):
    """The loop doubles its state's length on each trip, which native code cannot follow."""
    text = f"""g (int64 n, {x}) => (y, z) {{
        y = {before}
        [grow] z = Loop(n, , seed) <body = b (int64 i, bool c, float[L,64] s) => (bool d, float[M,64] t) {{
            d = Identity(c)  u = {inside}  t = Concat<axis=0>(u, u) }}> }}"""
    return compiled(text, w=WEIGHTS, seed=WEIGHTS[:1])


def test_a_heavy_loop_is_named_with_its_cause_and_share():
    for _ in range(2):  # whatever the cache holds
        with pytest.warns(RuntimeWarning, match=r'"grow" runs in NumPy.*changes shape.*about (9\d|100)% .*inputs='):
            program = with_loop("MatMul(x, w)", "MatMul(s, w)")
    z = program.run({"n": 2, "x": WEIGHTS[:8]})["z"]
    np.testing.assert_array_equal(z, np.tile(WEIGHTS[:1] @ WEIGHTS @ WEIGHTS, (4, 1)))


def test_a_light_loop_beside_heavy_native_code_is_not():
    assert with_loop("MatMul(x, w)", "Neg(s)", x="float[4096,64] x").host_ops == ["grow"]


def test_a_model_that_compiles_at_its_first_run_warns_then():
    program = with_loop("Neg(x)", "MatMul(s, w)", x="x")
    with pytest.warns(RuntimeWarning, match='"grow" runs in NumPy'):
        program.run({"n": 1, "x": WEIGHTS})


def test_the_users_own_host_operator_is_no_news():
    mine = rillet.op("mine", facts=lambda x: x)(lambda x: np.sort(x))
    assert rillet.trace(lambda x: {"y": mine(x)}, {"x": "64,64,f32"}).compile().host_ops
