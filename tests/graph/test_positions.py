"""Formulas of random index arithmetic, against evaluating it in NumPy."""

import random

import numpy as np
import pytest

from rillet.graph import Graph, Scope, dims
from rillet.graph.facts import F32, I64
from rillet.ops import constant, from_sizes
from rillet.ops.bodies import cumulative_sum
from rillet.ops.functions import arange, ceil, concatenate, floor, maximum, minimum, pad, where
from rillet.ops.positions import Positions, Select
from rillet.ops.positions.analysis import is_exact
from rillet.ops.positions.reals import Real

T = dims.symbol("T")


def grown(rng, x, other):
    """A vector of T integers, from two others."""
    k, mode = rng.randint(2, 5), rng.choice(["constant", "edge"])
    return rng.choice([
        lambda: x + other, lambda: x * rng.randint(-3, 3) + k, lambda: x / k, lambda: x % k, lambda: abs(x - k),
        lambda: maximum(x, other), lambda: minimum(x, from_sizes(T - 1)), lambda: where(x < other, x, k),
        lambda: rng.choice([x & k, x | k, x ^ k, x << 2, x >> 1]),
        lambda: (x.equal(k) | (other > k)).astype(I64),
        lambda: pad(x, 0, k, k, mode, 7).narrow(0, rng.randint(0, 2 * k), T),
        lambda: concatenate([constant([3, 1, 4]), x], 0).narrow(0, rng.randint(0, 3), T),
        lambda: x.narrow(0, T - 1, T, -1),
        lambda: x.take(minimum(maximum(other, 0), from_sizes(T - 1)), 0),
        lambda: cumulative_sum((x < k).astype(I64), 0, reverse=rng.random() < 0.5),
        lambda: x - (other < k).astype(I64).sum(0, keepdims=True),
        lambda: x - other.max(0, keepdims=True),
        lambda: rng.choice([floor, ceil])(x.astype(F32) / k + 1).astype(I64),
        lambda: (x.astype(F32) * 0.25).astype(I64),
        lambda: (x[:, None] * k + arange(k)).reshape([T * k]).narrow(0, 1, T, k),
        lambda: pad(x, 0, k, 0).windows(0, k + 1).sum(1),
        lambda: pad(x[:, None] - other, 1, 1, 0).reshape([T + 1, T]).narrow(0, 1, T).narrow(1, 0, 1).squeeze(1),
    ])()  # fmt: skip


def value_at(tree, symbols):
    while isinstance(tree, Select):
        tree = tree.then if dims.value_of(tree.condition, symbols) >= 0 else tree.otherwise
    if isinstance(tree, Real):
        return dims.value_of(tree.numerator, symbols) / tree.denominator
    return tree if isinstance(tree, float) else dims.value_of(tree, symbols)


def is_known(build, lengths):
    """Fails if the formula is wrong."""
    with Scope():
        wire = build()
        formula = Positions(lambda x, region: True).formula(wire)
    for length in lengths if is_exact(formula.tree) else ():
        (wanted,) = Graph((), (wire,), given_sizes={"T": length}).evaluate([])
        for position in np.ndindex(wanted.shape):
            symbols = {"T": length} | dict(zip(map(str, formula.position), position, strict=True))
            assert value_at(formula.tree, symbols) == wanted[position], (length, position, formula.tree)
    return is_exact(formula.tree)


def test_formulas_are_right_and_most_are_found():
    def build(seed):
        rng, wires = random.Random(seed), [arange(T)]
        for _ in range(rng.randint(1, 3)):
            wires.append(grown(rng, wires[-1], rng.choice(wires)))
        return wires[-1]

    assert sum(is_known(lambda seed=seed: build(seed), (1, 2, 5, 14)) for seed in range(150)) > 125


ROWS, COLUMNS = np.indices((24, 24))
TABLES = {
    "causal": COLUMNS <= ROWS,
    "band": np.where((COLUMNS <= ROWS + 1) & (COLUMNS > ROWS - 5), 0, -np.inf).astype(F32),
    "chunks": (COLUMNS // 4 <= ROWS // 4) & (COLUMNS // 4 >= ROWS // 4 - 2),
    "distances": COLUMNS - ROWS,
}


@pytest.mark.parametrize("name", TABLES)
def test_a_regular_table_has_a_formula(name):
    assert is_known(lambda: constant(TABLES[name]).narrow(0, 0, T).narrow(1, 0, T), (3, 24))


def test_a_table_with_one_odd_element_has_none():
    table = TABLES["chunks"].copy()
    table[17, 8] = False
    assert not is_known(lambda: constant(table).narrow(0, 0, T).narrow(1, 0, T), (24,))
