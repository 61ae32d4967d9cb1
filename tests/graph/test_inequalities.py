"""Bounds under conditions, against trying every point of a box."""

import itertools
import math
import random

import pytest

from rillet.graph import dims
from rillet.graph.inequalities import greatest, holds, is_feasible, least

A, B, T = dims.symbol("a"), dims.symbol("b"), dims.symbol("T")
SIDE = 7


def random_dim(rng, depth):
    if not depth:
        return rng.randint(-3, 3) * A + rng.randint(-3, 3) * B + rng.randint(-2, 2) * T + rng.randint(-6, 6)
    x = random_dim(rng, depth - 1)
    grown = rng.choice(
        [lambda: x // rng.randint(2, 5), lambda: x % rng.randint(2, 5), lambda: dims.ramp(x), lambda: x * A]
    )
    return grown() + random_dim(rng, 0)


@pytest.mark.parametrize("seed", range(60))
def test_a_bound_is_never_broken(seed):
    rng = random.Random(seed)
    dim = random_dim(rng, rng.randint(0, 2))
    conditions = frozenset([SIDE - 1 - A, SIDE - 1 - B, SIDE - 1 - T, random_dim(rng, 1), random_dim(rng, 0)])
    points = [dict(zip("abT", point, strict=True)) for point in itertools.product(range(SIDE), repeat=3)]
    values = [dims.value_of(dim, p) for p in points if all(dims.value_of(c, p) >= 0 for c in conditions)]
    assert least(dim, conditions) <= min(values, default=math.inf)
    assert greatest(dim, conditions) >= max(values, default=-math.inf)


def test_bounds_are_exact_for_floors_and_clamps():
    within = frozenset([T - 1 - A])
    assert least(dims.minimum(A + 2, T - 1) - A, within) == 0
    assert greatest(dims.minimum(A + 2, T - 1) - A, within) == 2
    assert least(A // 512 * 128 + A % 512 - 128 * B, frozenset([A - 512 * B - 1024])) == 256
    assert least(A - T, within) == -math.inf
    assert not is_feasible(frozenset([2 * A - 2 * B - 1, 2 * B - 2 * A + 1]))


def test_a_flat_index_is_in_range():
    rows = dims.symbol("B")
    assert holds(rows * T - 1 - (B * T + A), frozenset([T - 1 - A, rows - 1 - B]))
    assert not holds(rows * T - 1 - (B * T + A), frozenset([T - A, rows - 1 - B]))
