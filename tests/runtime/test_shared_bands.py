"""Chains of kernels whose bands two threads share, at sizes where both take part."""

import numpy as np
import pytest

import rillet
from rillet.runtime.threads import usable_cores

pytestmark = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def maps(q, k):
    scores = q @ k.swapaxes(-1, -2)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("function", [maps, lambda q, k: maps(q, k) @ k], ids=["maps", "attention"])
def test_results_are_those_of_one_thread(function):
    """Heads may be left over, the last band overlaps the one before, and a softmax works in its own output."""
    model = rillet.trace(lambda q, k: {"y": function(q, k)}, dict.fromkeys("qk", "B,3,T,16"))
    alone, shared = model.compile(), model.compile(threads=2)
    for batch, length in (1, 701), (2, 331), (5, 97), (1, 1), (0, 9):
        q, k = normal(2, batch, 3, length, 16)
        wanted = alone.run({"q": q, "k": k})["y"]
        np.testing.assert_allclose(wanted, function(q.astype(float), k.astype(float)), atol=2e-5)
        for _ in range(10):
            np.testing.assert_array_equal(shared.run({"q": q, "k": k})["y"], wanted)


@pytest.mark.parametrize("bad", [[0], [2500], [-1], slice(None)])
def test_an_index_out_of_range_is_reported_from_any_band(bad):
    table, weights = normal(50, 64), normal(64, 8)
    model = rillet.trace(lambda i: {"y": np.asarray(table, like=i)[i] @ weights}, {"i": "5000,i64"})
    program, good = model.compile(threads=2), np.arange(5000) % 50
    wrong = good.copy()
    wrong[bad] = 77
    for _ in range(5):
        with pytest.raises(rillet.InputError, match="index 77 is out of range for an axis of size 50"):
            program.run({"i": wrong})
        np.testing.assert_allclose(program.run({"i": good})["y"], table[good] @ weights, atol=1e-4)
