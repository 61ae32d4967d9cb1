"""Int16 products and Winograd's tiles, against the same graph in NumPy."""

import numpy as np
import pytest
from sketches import Sketch, run_fenced

from rillet.codegen.options import Options
from rillet.codegen.passes import int16, winograd
from rillet.codegen.passes.contractions import specialize_contractions
from rillet.codegen.passes.layers import ScaledSum
from rillet.driver.compiler import executable_of
from rillet.graph import F32, Fact, Graph, Scope, dims
from rillet.ops import Einsum, If, constant, placeholder
from rillet.ops import functions as f
from rillet.target.host import host_target, runnable_targets

T = dims.symbol("T")
needs_dots = pytest.mark.skipif(not host_target().dots_for(np.dtype(np.int16)), reason="no int16 dot instruction")


@pytest.fixture
def at_any_gain(monkeypatch):
    """Whether int16 pays for a small layer depends on the processor."""
    monkeypatch.setattr(int16, "_LEAST_GAIN", 0)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(F32)


def graph_of(build, *shape):
    with Scope():
        x = placeholder("x", Fact(F32, shape))
        return Graph.close([x], {"y": build(x)})


def operators(graph, precision):
    return [type(n.op) for n in specialize_contractions(graph, Options(host_target(), precision=precision)).walk()]


def runner(graph, precision="fast", target=None, threads=1):
    """From an input to the result, and NumPy's."""
    executable = executable_of(graph, Options(target or host_target(), threads, precision=precision))
    return lambda x: (run_fenced(executable, [x], at_end=True)[0], graph.evaluate([x])[0])


def error(got, wanted, axis=None):
    got, wanted = got.astype(float), wanted.astype(float)
    return np.max(np.linalg.norm(got - wanted, axis=axis) / np.linalg.norm(wanted, axis=axis))


def dense(weights):
    return graph_of(lambda x: f.matmul(x, constant(weights)), T, len(weights))


def random_convolution(s):
    """With the input at its likely size."""
    rank, channels, filters = s.choice([1, 1, 2]), s.randint(16, 70), s.randint(16, 70)
    taps, dilations = ([s.choice(options) for _ in range(rank)] for options in ([1, 2, 3, 3, 5], [1, 1, 2]))
    how = {"strides": [s.choice([1, 1, 1, 2]) for _ in taps], "pads": [(s.randint(0, 2), 2) for _ in taps]}
    shape, weights = (2, channels, *(s.randint(9, 30) for _ in taps)), constant(noise(filters, channels, *taps))
    declared = (*shape[:-1], s.choice([T, shape[-1]]))
    return graph_of(lambda x: f.convolve(x, weights, dilations=dilations, **how), *declared), noise(*shape)


@needs_dots
@pytest.mark.parametrize("seed", range(16))
def test_random_convolutions(seed, monkeypatch, at_any_gain):
    s = Sketch(seed)
    monkeypatch.setattr(winograd._Convolution, "_cost", lambda self, plan, batch: 1 + s.random() * (seed % 2))
    graph, x = random_convolution(s)
    assert ScaledSum in operators(graph, "fast")
    target = s.choice(list(runnable_targets().values()))
    assert error(*runner(graph, target=target, threads=s.choice([1, 2]))(x)) < (1.5e-3 if seed % 2 else 2e-4)


@needs_dots
@pytest.mark.parametrize("depth", [301, 5000])
def test_each_row_is_as_exact_at_any_magnitude(depth, at_any_gain):
    graph = dense(noise(depth, 100))
    assert ScaledSum in operators(graph, "fast") and ScaledSum not in operators(graph, "f32")
    x = noise(13, depth) * np.logspace(-30, 30, 13, dtype=F32)[:, None]
    assert error(*runner(graph)(x), axis=1) < 7e-4


@needs_dots
def test_a_row_that_is_a_filter_does_not_overflow():
    weights = np.sign(noise(512, 128)) * np.float32(0.1)
    weights[:, 0] = np.eye(512)[3] * 0.3
    assert error(*runner(dense(weights))(np.concatenate([weights.T, -weights.T])), axis=1) < 7e-4


@needs_dots
def test_features_in_different_units():
    units = np.where(np.arange(256) % 50, 1, 1e4).astype(F32) * np.where(np.arange(256) % 70 == 1, 1e-4, 1).astype(F32)
    assert error(*runner(dense(noise(256, 256) / units[:, None]))(noise(20, 256) * units)) < 2e-3


@needs_dots
def test_nan_infinity_and_silence_stay_in_their_windows(at_any_gain):
    weights = constant(noise(128, 96, 3))
    graph = graph_of(lambda x: f.convolve(x, weights, pads=[(1, 1)], strides=[2]), 1, 96, T)
    assert ScaledSum in operators(graph, "fast")
    x = noise(1, 96, 90)
    x[0, 5, 10], x[0, 7, 30], x[0, 9, 41], x[..., 60:70] = np.nan, np.inf, -np.inf, 0
    got, wanted = runner(graph)(x)
    for test in (np.isfinite, lambda y: y == 0):
        np.testing.assert_array_equal(test(got), test(wanted))
    assert np.isnan(got[np.isnan(wanted)]).all()
    assert (got == wanted)[np.isinf(wanted)].mean() > 0.99  # a weight may round to 0


@needs_dots
@pytest.mark.parametrize(
    "after", [lambda y: f.log(y * y + 1e-10), lambda y: f.log(f.matmul(y * y, constant(abs(noise(256, 4)))))]
)
def test_a_spectrum_stays_in_float32(after, at_any_gain):
    graph = graph_of(lambda x: after(f.matmul(x, constant(noise(256, 256)))), T, 256)
    assert ScaledSum not in operators(graph, "fast")


def test_counting_stays_exact():
    x = (noise(40, 256) > 0).astype(F32)
    np.testing.assert_array_equal(*runner(dense((noise(256, 256) > 0).astype(F32)))(x))


def wide_convolution(weights):
    return graph_of(lambda x: f.convolve(x, constant(weights), pads=[(2, 2)]), 4, 256, T)


def test_float32_tiles_run_only_on_an_even_input():
    graph = wide_convolution(noise(256, 256, 5))
    assert If in operators(graph, "f32") and operators(graph, "f32").count(Einsum) >= 4
    run, x = runner(graph, "f32"), noise(4, 256, 45)
    for length in (1, 2, 3, 45):
        assert error(*run(x[..., :length].copy()), axis=1) < 1e-5
    for value in (0, 1e-6, 1e6):
        uneven = x.copy()
        uneven[1, :, 13:24] *= np.float32(value)
        got, wanted = run(uneven)
        assert (np.linalg.norm(got - wanted, axis=1) <= 2e-6 * np.linalg.norm(wanted, axis=1)).all()
    x[2, 100, 20] = np.nan
    np.testing.assert_array_equal(*map(np.isnan, run(x)))


def test_sparse_weights_get_no_float32_tiles():
    weights = noise(256, 256, 5)
    weights[7, 1:] = 0
    assert If not in operators(wide_convolution(weights), "f32")
