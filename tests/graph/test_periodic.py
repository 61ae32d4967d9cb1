"""Exact bounds and plain spellings of dims, against their values."""

import math
import random

import pytest

from rillet.graph import dims, periodic

T = dims.symbol("T")
STEPS = range(700)


def truncated(a, b):
    return dims.ramp(a) // b - dims.ramp(-a) // b


def random_dim(rng, depth):
    if not depth:
        return T * rng.choice([1, 1, 2, -1]) + rng.randint(-9, 9)
    a, b = (random_dim(rng, rng.randrange(depth)) for _ in range(2))
    k = rng.randint(2, 5)
    return rng.choice(
        [a + b, a - b, a // k, a % k, truncated(a, k), dims.maximum(a, b), a * dims.minimum(dims.ramp(b), 1)]
    )


@pytest.mark.parametrize("seed", range(60))
def test_bounds_and_spellings_agree_with_the_values(seed):
    rng = random.Random(seed)
    dim = random_dim(rng, 3)
    conditions = frozenset(filter(periodic.is_condition, [T - rng.randint(0, 9), *[-(T % 2)] * (seed % 3 == 0)]))
    steps = [{"T": n} for n in STEPS if all(dims.value_of(c, {"T": n}) >= 0 for c in conditions)]
    values = [dims.value_of(dim, sizes) for sizes in steps]
    plain = periodic.plain(dim, conditions)
    assert [dims.value_of(plain, sizes) for sizes in steps] == values
    (low, high), early = periodic.extent(dim, conditions), values[: len(values) // 2]
    assert low == (min(values) if min(values) == min(early) else -math.inf)
    assert high == (max(values) if max(values) == max(early) else math.inf)


@pytest.mark.parametrize(
    ("dim", "plain"),
    [
        (-(-T // 4), (T + 3) // 4),
        ((4 - T % 4) % 4, (T + 3) // 4 * 4 - T),
        (truncated(-T, 3) - dims.minimum(T % 3, 1), -((T + 2) // 3)),
        (dims.maximum(truncated(T - 5, 4) + 1, 1), dims.maximum((T + 3) // 4 - 1, 1)),
        (T * dims.minimum(T, 1), T),
    ],
    ids=str,
)
def test_a_function_has_one_spelling(dim, plain):
    assert periodic.plain(dim) == plain


@pytest.mark.parametrize("dim", [T * T - 9 * T, T // dims.symbol("N") - T, T % (1 << 40) - 9, T * (1 << 70) % 7 - T])
def test_what_has_no_short_pattern_gets_no_bound(dim):
    assert periodic.extent(dim)[0] == -math.inf
