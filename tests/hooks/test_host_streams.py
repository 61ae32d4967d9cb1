"""Host operators stream as their `axes` declare, and `check_op` does not take those on trust."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import rillet
from rillet import extend
from rillet.extend import Reads

X = np.random.default_rng(0).standard_normal((23, 3), np.float32)


@dataclass(frozen=True)
class AlongTime(extend.Op):
    function: Callable
    reads: Reads
    length: Callable = lambda n: n
    shortest: int = 1

    def facts(self, inputs):
        extend.require(inputs[0].shape[0], at_least=self.shortest, reason="it is too short")
        return [rillet.Fact(inputs[0].dtype, (self.length(inputs[0].shape[0]), 3))]

    def eval(self, inputs):
        assert len(inputs[0]) >= self.shortest
        assert inputs[0].all(), "it is given warm-up or filling"
        return [self.function(inputs[0])]

    def axes(self, inputs):
        return [[[self.reads], [Reads(0, 1)]]]


def window(taps, before=0, after=0, mode="constant"):
    weights = np.arange(1, taps + 1, dtype=np.float32)
    return lambda x: sliding_window_view(np.pad(x, [(before, after), (0, 0)], mode), taps, 0) @ weights


CAUSAL = AlongTime(window(4, 3), Reads(0, 0, size=4, offset=-3))
VALID = AlongTime(window(3), Reads(0, 0, size=3), lambda n: n - 2, 3)
SUMS = AlongTime(lambda x: x.cumsum(0), Reads(0, 0, prefix=True))
OPERATORS = {
    "causal": (CAUSAL, 0),
    "centred": (AlongTime(window(5, 2, 2, "reflect"), Reads(0, 0, size=5, offset=-2), shortest=3), 2),
    "valid": (VALID, 2),
    "full": (AlongTime(window(3, 2, 2), Reads(0, 0, size=3, offset=-2), lambda n: n + 2), 0),
    "delay": (AlongTime(lambda x: window(1, 3)(x)[: len(x)], Reads(0, 0, offset=-3)), 0),
    "strided": (
        AlongTime(lambda x: window(3, 1, 1, "edge")(x)[::2], Reads(0, 0, 3, 1, -1, 2), lambda n: (n + 1) // 2),
        0,
    ),
    "upsampling": (
        AlongTime(lambda x: window(2, 0, 1)(x).repeat(3, 0), Reads(0, 0, 2, stride=Fraction(1, 3)), lambda n: 3 * n),
        3,
    ),
    "long clips only": (AlongTime(CAUSAL.function, CAUSAL.reads, shortest=6), 5),
}


def streams_like_numpy(function, size, lengths=(6, 7, 23), **options):
    pulsed = rillet.trace(lambda x: {"y": function(x)}, {"x": "T,3"}).pulse("T", size, **options)
    program = pulsed.compile()
    for length in lengths:
        stream, x = program.stream(), X[:length]
        parts = [stream.push({"x": x[:5]}), stream.push({"x": x[5:]}), stream.flush()]
        np.testing.assert_allclose(np.concatenate([part["y"] for part in parts]), function(x), atol=1e-4, rtol=1e-5)
    return pulsed


@pytest.mark.parametrize(("name", "size"), [*((name, 2) for name in OPERATORS), ("centred", 8), ("strided", 8)])
def test_windows(name, size):
    op, delay = OPERATORS[name]
    rillet.check_op(op, X[:12])
    assert streams_like_numpy(lambda x: extend.apply(op, x), size).delays == {"y": delay}


@pytest.mark.parametrize("mode", ["edge", "reflect"])
def test_windows_among_other_layers(mode):
    def function(x):
        y = extend.apply(VALID, np.pad(x[1:] - x[:-1], [(2, 1), (0, 0)], mode))
        return np.pad(extend.apply(CAUSAL, y), [(2, 0), (0, 0)])[::2]

    streams_like_numpy(function, 2)


def test_bursts_and_pools():
    op = Running(lambda x: x.cumsum(0), SUMS.reads)
    function = lambda x: extend.apply(op, extend.apply(CAUSAL, x))  # noqa: E731
    streams_like_numpy(function, 1, up_to=4)
    pool = rillet.trace(lambda x: {"y": function(x)}, {"x": "T,3"}).pulse("T", 2).compile().pool(2)
    early, late = pool.stream(), pool.stream()
    pool.push({early: {"x": X[:4]}})
    found = pool.push({early: {"x": X[4:8]}, late: {"x": X[:4]}})
    np.testing.assert_allclose(np.concatenate([found[late]["y"], found[early]["y"]]), function(X[:8]), atol=1e-4)


def test_a_prefix_needs_a_length_or_a_state():
    function = lambda x: extend.apply(SUMS, extend.apply(VALID, x))  # noqa: E731
    streams_like_numpy(function, 4, max_length=23)
    with pytest.raises(rillet.StreamError, match=r"reads the whole past.*step.*max_length"):
        streams_like_numpy(function, 4)


@dataclass(frozen=True)
class Running(AlongTime):
    start: float = 0

    def initial_state(self, inputs):
        return [np.full(3, self.start, np.float32)]

    def step(self, state, inputs):
        (y,) = self.eval(inputs)
        return [state[0] + y[-1] - self.start], [y + state[0] - self.start]


@pytest.mark.parametrize("size", [1, 4])
def test_explicit_state(size):
    op = Running(lambda x: x.cumsum(0) + 2, SUMS.reads, start=2)
    rillet.check_op(op, X)
    pulsed = streams_like_numpy(lambda x: extend.apply(op, np.pad(x, [(2, 2), (0, 0)], "reflect")), size)
    first, second = pulsed.compile().stream(), pulsed.compile().stream()
    first.push({"x": X[:12]})
    second.restore(first.snapshot())
    np.testing.assert_array_equal(first.push({"x": X[12:]})["y"], second.push({"x": X[12:]})["y"])


def test_opaque_operators_stream():
    @rillet.op("acme::Unit", facts=lambda x: x, axes=lambda x: [[Reads(0, 0)], []])
    def unit(x):
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    def ranges(blank, x, *, taps):
        return [[[Reads(1, 0, taps, offset=1 - taps)], [Reads(1, 1)]]] * 2

    @rillet.op("acme::Range", facts=lambda blank, x: (x, x), axes=ranges)
    def extremes(blank, x, *, taps):
        calls.append(len(x))
        windows = sliding_window_view(np.pad(x, [(taps - 1, 0), (0, 0)], "edge"), taps, 0)
        return windows.min(-1), windows.max(-1)

    @rillet.op(
        "acme::Sums",
        facts=lambda x: x,
        axes=lambda x: [[SUMS.reads], []],
        initial_state=lambda x: rillet.Fact(x.dtype, x.shape[1:]),
        step=lambda total, x: (total + x.sum(0), total + x.cumsum(0)),
    )
    def sums(x):
        return x.cumsum(0)

    calls = []
    streams_like_numpy(lambda x: sums(np.subtract(*extremes(None, unit(x), taps=3))), 4, [10])
    assert calls == [4, 6, 4, 10]
    rillet.check_op(extremes, None, X, taps=3)
    rillet.check_op(sums, X)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (AlongTime(CAUSAL.function, Reads(0, 0, size=3, offset=-2)), "reads more of axis 0 of input 0"),
        (AlongTime(lambda x: x - x.mean(0), Reads(0, 0, prefix=True)), "reads more"),
        (AlongTime(lambda x: x / len(x), Reads(0, 0)), "cut at its end"),
        (AlongTime(lambda x: x + np.arange(len(x), dtype="f")[:, None], Reads(0, 0)), "cut at its front"),
        (AlongTime(lambda x: x, Reads(1, 0)), "axis 0 of input 1"),
        (Running(lambda x: np.maximum.accumulate(x), SUMS.reads), "its step over positions 1 to 2"),
        (rillet.op("Flip", facts=lambda x: x, axes=lambda x: [[Reads(0, 0)], []])(np.flipud), "reads more"),
        (rillet.op("Flat", facts=lambda x: x, axes=lambda x: [Reads(0, 0)])(np.flipud), "a list of Reads for each"),
    ],
)
def test_check_op_catches_false_claims(op, message):
    with pytest.raises(AssertionError, match=message):
        rillet.check_op(op, X)


@dataclass(frozen=True)
class Distinct(extend.Op):
    def facts(self, inputs):
        return [rillet.Fact(inputs[0].dtype, (None,))]

    def eval(self, inputs):
        return [np.unique(inputs[0])]


@pytest.mark.parametrize(
    "distinct",
    [
        rillet.op("acme::Distinct")(lambda x: extend.apply(Distinct(), x)),
        rillet.op("acme::Distinct", facts=lambda x: rillet.Fact(x.dtype, (None,)))(lambda x: np.unique(x)),
    ],
)
def test_a_size_from_the_data(distinct):
    def function(x):
        y = distinct(distinct(x.round()) // 2)
        return y * y.shape[0]

    inner = rillet.trace(function, {"x": "T,3"})
    model = rillet.trace(lambda x: [inner(x)["output"], inner(x * 3)["output"]], {"x": "N,3"})
    for x in (X, X[:1], X[:0]):
        for y, wanted in zip(model(x).values(), (function(x), function(x * 3)), strict=True):
            np.testing.assert_array_equal(y, wanted)
    rillet.check_op(distinct, X.round())
