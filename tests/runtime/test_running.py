"""What a call leaves behind, calls from many threads, and code that is compiled on the first call."""

import gc
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from programs import compiled, whole_numbers

from rillet import CompileError, InputError
from rillet.driver import compiler
from rillet.driver.compiler import bridge
from rillet.runtime import program as program_module
from rillet.runtime.threads import usable_cores, workers_for
from rillet.target.abi import Pool
from rillet.target.host import host_target, runnable_targets

WEIGHTS = whole_numbers(96, 96)
LAYERS = "g (float[n,96] x) => (y) { a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, w) }"
SMALLEST = np.finfo(np.float32).tiny

needs_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="a program uses no more threads than there are cores")


def assert_runs_layers(program, rows, seed=0):
    x = whole_numbers(rows, 96, seed=seed)
    np.testing.assert_array_equal(program.run({"x": x})["y"], np.maximum(x @ WEIGHTS, 0) @ WEIGHTS)


@pytest.fixture
def compilations(monkeypatch):
    monkeypatch.setenv("RILLET_CACHE", "off")
    graphs, compile_graph = [], compiler.compile_graph

    def counted(graph, *others, **named):
        graphs.append(graph)
        return compile_graph(graph, *others, **named)

    monkeypatch.setattr(compiler, "compile_graph", counted)
    return graphs


def test_results_belong_to_the_caller():
    program = compiled(
        """g (float[n] x, int64[1] end) => (same, twice, again, fixed, cut, places) {
            same = Identity(x)  twice = Add(x, x)  again = Identity(twice)  fixed = Identity(w)
            cut = Slice(x, zero, end)  places = NonZero(x)
        }""",
        w=np.ones(3, np.float32),
        zero=[0],
    )
    x = np.array([1, 0, 2], np.float32)
    want = {"same": [1, 0, 2], "twice": [2, 0, 4], "again": [2, 0, 4], "fixed": [1, 1, 1], "cut": [1, 0]}
    want["places"] = [[0, 2]]
    for y in program.run({"x": x, "end": [2]}).values():
        y[...] = -1
    kept = program.run({"x": x, "end": [2]})
    program.run({"x": whole_numbers(5000), "end": [4000]})
    x[...] = 9
    del program
    gc.collect()
    assert list(kept) == list(want)
    for name, y in kept.items():
        assert y.flags.c_contiguous
        assert y.tolist() == want[name]
        y[...] = -1


def test_one_compilation_serves_every_size(compilations):
    program = compiled(LAYERS, w=WEIGHTS)
    for rows in (1, 0, 300, 7, 2000, 1):
        assert_runs_layers(program, rows)
    assert len(compilations) == 1


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=needs_two_cores)])
def test_eight_threads_share_one_program(threads):
    program, start = compiled(LAYERS, threads=threads, w=WEIGHTS), threading.Barrier(8)

    def call_often(seed):
        start.wait()
        for turn in range(25):
            assert_runs_layers(program, 1 + (seed * 53 + turn * 97) % 400, seed)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call_often, range(8)))


@needs_two_cores
def test_workers_go_to_sleep_and_wake_again():
    program, workers = compiled(LAYERS, threads=2, w=WEIGHTS), workers_for(2, bridge())
    for _ in range(3):
        assert_runs_layers(program, 500)
        give_up = time.monotonic() + 60  # only so that a failure is not a hang
        while [bell.empty() for bell in workers._asleep.copy()] != [True]:  # one that was rung has yet to wake
            assert time.monotonic() < give_up
            time.sleep(0.005)
    assert not workers._words[Pool.RUNNING], "the run did not hand the workers back"


def test_one_thread_starts_no_workers():
    before = threading.active_count()
    assert_runs_layers(compiled(LAYERS, w=WEIGHTS), 500)
    assert threading.active_count() <= before


@needs_two_cores
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_program_survives_a_fork():
    program = compiled(LAYERS, threads=2, w=WEIGHTS)
    assert_runs_layers(program, 500)
    child = multiprocessing.get_context("fork").Process(target=assert_runs_layers, args=(program, 500), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(CompileError, match="threads must be"):
        compiled(LAYERS, threads=threads, w=WEIGHTS)


@pytest.mark.parametrize("name", runnable_targets())
def test_the_environment_can_choose_the_target(name, monkeypatch):
    monkeypatch.setenv("RILLET_CPU", name.upper())
    assert host_target().name == name
    assert_runs_layers(compiled(LAYERS, w=WEIGHTS), 13)


def test_a_target_that_cannot_run_here_is_refused(monkeypatch):
    monkeypatch.setenv("RILLET_CPU", "z80")
    with pytest.raises(CompileError, match="RILLET_CPU is 'z80', but this machine runs only"):
        compiled(LAYERS, w=WEIGHTS)


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=needs_two_cores)])
def test_denormals_are_flushed_for_the_call_only(threads):
    text = "g (float[n] x, int64[n] i) => (y) { picked = Gather(x, i)  y = Mul(picked, quarter) }"
    program, x = compiled(text, threads=threads, quarter=np.float32(0.25)), np.full(1 << 20, SMALLEST)
    for _ in range(3):
        assert not program.run({"x": x, "i": np.arange(x.size)})["y"].view(np.int32).any()
    assert (x[:1] / 4).view(np.int32) == 1 << 21
    with pytest.raises(InputError):
        program.run({"x": x, "i": np.arange(x.size) + 1})
    assert (x[:1] / 4).view(np.int32) == 1 << 21


def test_an_input_of_unknown_rank_compiles_once_for_each_rank(compilations):
    program = compiled("g (float[] x) => (y) { y = Neg(x) }")
    assert not compilations
    for shape in [(3,), (2, 3), (40,), (), (7, 5)]:
        x = whole_numbers(*shape)
        np.testing.assert_array_equal(program.run({"x": x})["y"], -x, strict=True)
    assert len(compilations) == 3


def test_sizes_that_decide_a_rank_compile_once_for_one_and_once_for_more(compilations):
    program = compiled("g (float[B, 1, T] x) => (y) { y = Squeeze(x) }")
    for shape in [(1, 1, 5), (1, 1, 90), (2, 1, 5), (30, 1, 2), (1, 1, 2)]:
        x = whole_numbers(*shape)
        np.testing.assert_array_equal(program.run({"x": x})["y"], x.squeeze(), strict=True)
    assert len(compilations) == 2


def test_a_size_after_strides_that_decides_a_rank_compiles_for_whole_ranges(compilations):
    program = compiled("g (float[1, 1, T] x) => (y) { p = MaxPool<kernel_shape=[8], strides=[8]>(x)  y = Squeeze(p) }")
    for length in 64, 200, 255, 9:
        x = whole_numbers(1, 1, length)
        wanted = x[0, 0, : length // 8 * 8].reshape(-1, 8).max(1).squeeze()
        np.testing.assert_array_equal(program.run({"x": x})["y"], wanted, strict=True)
    assert len(compilations) == 2


def test_a_value_that_shapes_the_graph_compiles_once_for_each_value(compilations):
    program = compiled("g (float[4,4] x, int64[1] axes) => (y) { y = ReduceSum<keepdims=0>(x, axes) }")
    axes = np.zeros(1, np.int64)
    for seed, axes[0] in enumerate([0, 1, 0, 1]):
        x = whole_numbers(4, 4, seed=seed)
        np.testing.assert_array_equal(program.run({"x": x, "axes": axes})["y"], x.sum(axes[0]))
    assert len(compilations) == 2
    with pytest.raises(InputError, match="no axis 2"):
        program.run({"x": x, "axes": [2]})


def test_sizes_that_the_general_code_excludes_get_their_own(compilations):
    program = compiled("g (float[n] a, float[n] b) => (y) { y = Add(a, b) }")
    for length in (5, 1, 5, 1):
        a, b = whole_numbers(5), whole_numbers(length, seed=1)
        np.testing.assert_array_equal(program.run({"a": a, "b": b})["y"], a + b)
    assert len(compilations) == 3  # the second does without the label, but broadcasts nothing


def test_old_specialisations_make_way_for_new_ones(compilations, monkeypatch):
    monkeypatch.setattr(program_module, "_MOST_SPECIALISATIONS", 4)
    program = compiled("g (float[2,2,2,2,2] x, int64[1] axes) => (y) { y = Unsqueeze(x, axes) }")
    x = whole_numbers(2, 2, 2, 2, 2)
    for axis in (1, 2, 3, 4, 5, 5, 1):
        np.testing.assert_array_equal(program.run({"x": x, "axes": [axis]})["y"], np.expand_dims(x, axis), strict=True)
    assert len(compilations) == 6


def test_threads_that_race_to_the_first_call_compile_once(compilations):
    program, start = compiled("g (float[] x) => (y) { y = Neg(x) }"), threading.Barrier(8)

    def call(seed):
        x = whole_numbers(9, seed=seed)
        start.wait()
        np.testing.assert_array_equal(program.run({"x": x})["y"], -x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(8)))
    assert len(compilations) == 1


def test_random_numbers_differ_from_call_to_call():
    program = compiled("g (float[n] x) => (y) { y = RandomUniformLike(x) }")
    first, second = (program.run({"x": whole_numbers(1000)})["y"] for _ in range(2))
    assert 0 <= first.min() <= first.max() < 1
    assert (first != second).mean() > 0.99
