"""Compiling says so when built-in nodes that hold much of the work run in NumPy."""

import numpy as np
import pytest
from programs import compiled, whole_numbers

import rillet
from rillet.codegen.lower import lowering

WEIGHTS = whole_numbers(64, 64)
INTEGERS = WEIGHTS.astype(np.int32)
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def no_kernels_for_int32(monkeypatch):
    """Every dtype that a file can have is native, so one stands in for those that only a user's graph has."""
    monkeypatch.setattr(lowering, "computes_natively", lambda node: node.outputs[0].dtype != np.int32)


def with_integers(floats, integers, x="float[8,64] x"):
    text = f"g (int32[64,64] n, {x}) => (y, z) {{ y = {floats}  [whole] z = {integers} }}"
    return compiled(text, w=WEIGHTS)


def test_a_heavy_node_is_named_with_its_cause_and_share():
    for _ in range(2):  # whatever the cache holds
        with pytest.warns(RuntimeWarning, match=r'"whole" runs in NumPy.*Einsum on int32.*about 89% .*outputs='):
            program = with_integers("MatMul(x, w)", "MatMul(n, n)")
    np.testing.assert_array_equal(program.run({"n": INTEGERS, "x": WEIGHTS[:8]})["z"], INTEGERS @ INTEGERS)


def test_a_light_node_beside_heavy_native_code_is_not():
    assert with_integers("MatMul(x, w)", "Neg(n)", x="float[4096,64] x").host_ops == ["whole"]


def test_a_model_that_compiles_at_its_first_run_warns_then():
    program = with_integers("Neg(x)", "MatMul(n, n)", x="x")
    with pytest.warns(RuntimeWarning, match='"whole" runs in NumPy'):
        program.run({"n": INTEGERS, "x": WEIGHTS})


def test_the_users_own_host_operator_is_no_news():
    mine = rillet.op("mine", facts=lambda x: x)(lambda x: np.sort(x))
    assert rillet.trace(lambda x: {"y": mine(x)}, {"x": "64,64,f32"}).compile().host_ops
