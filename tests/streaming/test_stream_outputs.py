"""Who owns what a stream returns, `step(out=)`, and two callers in one stream."""

import ctypes
import mmap
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import rillet

SIZE = 4096
X = np.arange(SIZE, dtype=np.float32)


def mixing(x, total):
    return {"y": x[::-1] + total, "z": np.roll(x, 7), "next": total + x}


@pytest.fixture(scope="module")
def program():
    return rillet.trace(mixing, dict.fromkeys(["x", "total"], str(SIZE))).feedback({"next": "total"}).compile()


@pytest.fixture(params=[0, 2], ids=["first step", "later step"])
def stream(program, request):
    stream = program.stream()
    for _ in range(request.param):
        stream.step({"x": 0 * X})
    return stream


def empty():
    return {"y": np.empty_like(X), "z": np.empty_like(X)}


def assert_is_step(results, number):
    np.testing.assert_array_equal(results["y"], X[::-1] + number * X)
    np.testing.assert_array_equal(results["z"], np.roll(X, 7))


def test_collected_outputs_keep_their_values(stream):
    for number, results in enumerate([stream.step({"x": X}) for _ in range(4)]):
        assert_is_step(results, number)


def test_writing_to_what_any_call_returned_changes_nothing():
    model = rillet.trace(lambda x, gain: {"y": np.cumsum(x) * gain, "same": x}, {"x": "T", "gain": "1"})
    program, ones = model.pulse("T", 2).compile(), np.ones(5, np.float32)
    ours, theirs = program.stream(), program.stream()
    calls = [
        lambda s: s.step({"x": ones[:2], "gain": ones[:1]}),
        lambda s: s.step({"x": ones[:2], "gain": ones[:1]}),
        lambda s: s.push({"x": ones}),
        lambda s: s.snapshot(),
        lambda s: program.run({"x": ones[:2], "gain": ones[:1]}),
        lambda s: s.flush(),
        lambda s: s.snapshot(),
    ]
    for call in calls:
        for got, wanted in zip(call(ours).values(), call(theirs).values(), strict=True):
            np.testing.assert_array_equal(got, wanted)
            got[...] = 7
    assert (ones == 1).all()


@pytest.mark.parametrize("kind", [dict, MappingProxyType])
def test_a_step_writes_into_out(stream, kind):
    out = empty()
    for number in range(3):
        results = stream.step({"x": X}, out=kind(out))
        assert results["y"] is out["y"] and results["z"] is out["z"]
        assert_is_step(out, number)


def test_a_step_into_out_allocates_no_array(stream):
    feeds, out = {"x": X}, empty()
    stream.step(feeds, out=out)
    tracemalloc.start()
    for _ in range(1000):
        stream.step(feeds, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4


VIEWS = {
    "slice": lambda x: x[:],
    "memoryview": lambda x: np.asarray(memoryview(x)),
    "frombuffer": lambda x: np.frombuffer(x.data, x.dtype),
    "as_strided": lambda x: as_strided(x, x.shape, x.strides),
    "ctypes": lambda x: np.ctypeslib.as_array((ctypes.c_float * x.size).from_address(x.ctypes.data)),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shift", [0, 1, -1, SIZE - 1, SIZE, -SIZE])
def test_an_output_may_overlap_a_feed(stream, view, shift):
    memory = np.frombuffer(mmap.mmap(-1, 3 * X.nbytes), np.float32)
    x, y = VIEWS[view](memory[SIZE : 2 * SIZE]), memory[SIZE + shift : 2 * SIZE + shift]
    for number in range(2):
        x[...] = X
        assert_is_step(stream.step({"x": x}, out=empty() | {"y": y}), number)


def sharing():
    memory = np.empty(2 * SIZE - 1, np.float32)
    return {"y": memory[:SIZE], "z": VIEWS["ctypes"](memory[SIZE - 1 :])}


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (list(empty().values()), "out must be a dict"),
        ({"y": np.empty_like(X)}, 'no array for "z"'),
        (empty() | {"w": X}, '"w", which is no output'),
        (empty() | {"z": X.tolist()}, "must be a NumPy array"),
        (empty() | {"z": np.empty(SIZE, np.int32)}, "holds int32"),
        (empty() | {"z": np.empty(SIZE, X.dtype.newbyteorder())}, "but the output is float32"),
        (empty() | {"z": np.empty(SIZE - 1, np.float32)}, r"has shape \[4095\]"),
        (empty() | {"z": np.empty((1, SIZE), np.float32)}, r"has shape \[1, 4096\]"),
        (empty() | {"z": np.empty(2 * SIZE, np.float32)[::2]}, "not C-contiguous"),
        (empty() | {"z": np.frombuffer(X.tobytes(), np.float32)}, "read-only"),
        (sharing(), "share memory"),
    ],
)
def test_a_bad_out_is_refused_and_the_stream_stays_as_it_was(stream, out, message):
    with pytest.raises(rillet.InputError, match=message):
        stream.step({"x": X}, out=out)
    assert_is_step(stream.step({"x": X}), 0)


def test_an_output_whose_size_the_data_decides_needs_an_array_of_that_size():
    stream = rillet.trace(lambda x: {"y": x[x > 0]}, {"x": "4"}).compile().stream()
    feeds, out = {"x": np.float32([1, -2, 3, -4])}, {"y": np.empty(2, np.float32)}
    assert stream.step(feeds, out=out)["y"] is out["y"]
    assert out["y"].tolist() == stream.step(feeds)["y"].tolist() == [1, 3]
    with pytest.raises(rillet.InputError, match=r"the output has \[4\]"):
        stream.step({"x": np.ones(4, np.float32)}, out=out)


@pytest.mark.parametrize("method", ["step", "push", "flush", "reset", "snapshot", "restore"])
def test_a_second_thread_is_refused_and_the_first_goes_on(method):
    inside, may_leave = threading.Event(), threading.Event()

    class Slow(dict):
        def items(self):
            inside.set()
            may_leave.wait(60)
            return super().items()

    stream = rillet.trace(lambda x: {"y": np.cumsum(x)}, {"x": "T"}).pulse("T").compile().stream()
    one = {"x": np.ones(1, np.float32)}
    arguments = {"step": [one], "push": [one], "restore": [stream.snapshot()]}.get(method, [])
    with ThreadPoolExecutor(1) as other:
        first = other.submit(stream.push, Slow(one))
        assert inside.wait(60)
        for _ in range(2):
            with pytest.raises(rillet.StreamError, match="already in a call"):
                getattr(stream, method)(*arguments)
        may_leave.set()
    assert [first.result()["y"].item(), stream.step(one)["y"].item()] == [1, 2]
