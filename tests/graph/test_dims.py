"""The dim algebra against plain integers."""

import itertools
import math
import operator
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rillet.graph import dims

A, B, S = dims.symbol("A"), dims.symbol("B"), dims.symbol("S", signed=True)
POINTS = [
    dict(zip("ABS", values, strict=True)) for values in itertools.product((0, 1, 2, 7, 60), (0, 1, 5), (-31, -1, 0, 4))
]


@dataclass(frozen=True)
class Sample:
    """A dim, and what Python's integers make of the same arithmetic at each point."""

    dim: dims.Dim
    values: tuple[int, ...]


def number(value):
    return Sample(value, (value,) * len(POINTS))


def combined(operation, a, b):
    on_dims, on_integers = operation if isinstance(operation, tuple) else (operation, operation)
    return Sample(on_dims(a.dim, b.dim), tuple(map(on_integers, a.values, b.values)))


def values_of(dim):
    return tuple(dims.value_of(dim, point) for point in POINTS)


ANY_OPERAND = [
    operator.add,
    operator.add,
    operator.sub,
    operator.sub,
    operator.mul,
    (dims.maximum, max),
    (dims.minimum, min),
    (lambda a, b: a // (dims.ramp(b) + 1), lambda a, b: a // (max(b, 0) + 1)),
]
FIXED_OPERAND = [operator.mul, operator.floordiv, operator.floordiv, operator.mod]
CEILING = (dims.ceil_divide, lambda a, b: -(-a // b))
SYMBOLS = [Sample(dim, tuple(point[str(dim)] for point in POINTS)) for dim in (A, A, A, B, S)]


def grown(smaller):
    return (
        st.builds(combined, st.sampled_from(ANY_OPERAND), smaller, smaller)
        | st.builds(combined, st.sampled_from(FIXED_OPERAND), smaller, st.integers(-6, 8).filter(bool).map(number))
        | st.builds(combined, st.just(CEILING), smaller, st.integers(1, 8).map(number))
    )


samples = st.recursive(st.sampled_from(SYMBOLS) | st.integers(-9, 9).map(number), grown, max_leaves=8)


@settings(max_examples=500)
@given(grown(samples))
def test_values_and_bounds(x):
    assert values_of(x.dim) == x.values
    assert dims.lower_bound(x.dim) <= min(x.values)
    assert dims.upper_bound(x.dim) >= max(x.values)


@given(samples, samples, samples)
def test_equal_polynomials_are_spelled_alike(x, y, z):
    a, b, c = x.dim, y.dim, z.dim
    assert a * (b + c) == c * a + b * a
    assert hash(a + b + c) == hash(c + b + a)
    assert a + b - a == b
    assert dims.maximum(a, b) == dims.maximum(b, a)


@given(samples, samples)
def test_exact_division(x, y):
    assert dims.divide_exactly(x.dim * y.dim, y.dim) == (None if y.dim == 0 else x.dim)
    if (quotient := dims.divide_exactly(x.dim, y.dim)) is not None:
        assert quotient * y.dim == x.dim


@given(samples, samples)
def test_substituting_an_expression(x, y):
    expected = tuple(dims.value_of(x.dim, point | {"S": s}) for point, s in zip(POINTS, y.values, strict=True))
    assert values_of(dims.substitute(x.dim, {"S": y.dim})) == expected


@given(samples)
def test_text_is_python_and_pickles_are_equal(x):
    assert tuple(eval(str(x.dim), dict(point)) for point in POINTS) == x.values
    assert pickle.loads(pickle.dumps(x.dim)) == x.dim


@pytest.mark.parametrize(
    ("dim", "simplest"),
    [
        (A - A, 0),
        ((4 * A + 3) // 4, A),
        (A // 2 // 3, A // 6),
        ((6 * A + 2) // 4, (3 * A + 1) // 2),
        (A * B // B, A),
        (2 * A % 2, 0),
        (A % 4 // 4, 0),
        (A - dims.minimum(A, 1), dims.maximum(A - 1, 0)),
        (dims.minimum(A // 2, A), A // 2),
    ],
)
def test_canonical_forms(dim, simplest):
    assert (type(dim), dim) == (type(simplest), simplest)


@pytest.mark.parametrize(
    ("dim", "low", "high"),
    [(A + 2, 2, math.inf), (S, -math.inf, math.inf), (A % 5, 0, 4), (dims.minimum(A, 3), 0, 3), (-A * B, -math.inf, 0)],
)
def test_bounds_are_tight(dim, low, high):
    assert (dims.lower_bound(dim), dims.upper_bound(dim)) == (low, high)


def test_an_infinite_bound_raises_no_floating_point_flag():
    with np.errstate(all="raise"):
        assert np.frompyfunc(dims.lower_bound.__wrapped__, 1, 1)(7 - A - 3 * B + S) == -math.inf
