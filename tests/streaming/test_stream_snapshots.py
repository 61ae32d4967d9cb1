"""Snapshots, and the streams of great age that they let a test make."""

import io
from pathlib import Path

import numpy as np
import onnx
import pytest
from stream_harness import assert_close, assert_same, copied, joined, noise, oracle, parse

import rillet

STORED_MODEL, STORED = (Path(__file__).with_name(f"snapshot_v1.{suffix}") for suffix in ("onnx", "npz"))
"""A convolution, a pool and a GRU; and its stream in pulses of 4, after 15 frames of `CLIP`, as format 1 stored it.

Never write them again: they stand for users' files.
"""
CLIP = np.sin(np.arange(60, dtype=np.float32)).reshape(1, 2, 30)


@pytest.fixture(scope="module")
def program():
    return rillet.load(STORED_MODEL).pulse("T", 4).compile()


@pytest.fixture(scope="module")
def wanted():
    return oracle(onnx.load(STORED_MODEL))({"x": CLIP})


@pytest.fixture
def stream(program):
    stream = program.stream()
    stream.push({"x": CLIP[..., :15]})
    return stream


def assert_goes_on(stream, wanted):
    rest = joined([stream.push({"x": CLIP[..., 15:]}), stream.flush()])
    assert_close(rest, {"y": wanted["y"][..., 5:]})


def test_a_stored_snapshot_of_format_1_opens(program, wanted):
    stream = program.stream()
    with np.load(STORED, allow_pickle=False) as snapshot:
        assert snapshot["format"] == 1
        stream.restore(snapshot)
    assert_goes_on(stream, wanted)


def test_a_stored_snapshot_of_float16_goes_on():
    """Version 0.1.0 stored it after 15 frames. Its history is scaled, where that of the widened model is not."""
    path, clip = Path(__file__).with_name("stored") / "scaled_halves.onnx", CLIP.astype(np.float16)
    stream = rillet.load(path).pulse("T").compile().stream()
    stream.restore(np.load(path.with_suffix(".npz")))
    wanted = oracle(onnx.load(path))({"x": clip})["y"][..., 15:]
    np.testing.assert_allclose(stream.push({"x": clip[..., 15:]})["y"], wanted, atol=3e-3)


def test_a_running_sum_takes_small_terms_at_any_age():
    """The total of 2^24 is put in as float32, as older snapshots hold it."""
    stream = rillet.load(parse("(float[T] x) => (float[T] y) { y = CumSum(x, a) }", a=0)).pulse("T").compile().stream()
    stream.push({"x": np.ones(1, np.float32)})
    stream.restore(stream.snapshot() | {"state.y.0": np.float32(2**24)})
    assert stream.push({"x": np.full(40, 0.5, np.float32)})["y"][-1] == 2**24 + 20


def test_a_snapshot_is_plain_arrays_that_outlive_the_stream_and_the_program(stream, wanted):
    snapshot, file = stream.snapshot(), io.BytesIO()
    assert_goes_on(stream, wanted)
    np.savez(file, allow_pickle=False, **snapshot)
    other = rillet.load(STORED_MODEL.read_bytes()).pulse("T", 4).compile(threads=2).stream()
    for source in (np.load(io.BytesIO(file.getvalue())), snapshot, snapshot):
        other.restore(source)
        assert_goes_on(other, wanted)


def test_a_snapshot_of_a_new_stream_starts_again_and_one_of_a_flushed_stream_stays_flushed(program, stream, wanted):
    stream.restore(program.stream().snapshot())
    assert_close(joined([stream.push({"x": CLIP}), stream.flush()]), wanted)
    other = program.stream()
    other.restore(stream.snapshot())
    with pytest.raises(rillet.StreamError, match="flushed"):
        other.push({"x": CLIP})


def test_a_snapshot_is_refused_by_other_weights_and_by_another_pulse(stream):
    retrained = onnx.load(STORED_MODEL)
    weights = retrained.graph.initializer[0]
    weights.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weights), weights.name))
    for other in (rillet.load(retrained).pulse("T", 4), rillet.load(STORED_MODEL).pulse("T", 2)):
        with pytest.raises(rillet.StreamError, match="of another model"):
            other.compile().stream().restore(stream.snapshot())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": np.array(2)}, "format 2.*Upgrade"),
        ({"state.position": None}, "not a whole snapshot"),
        ({"fingerprint": None}, "not a whole snapshot"),
        ({"state.position": np.array(-1)}, "damaged"),
        ({"state.position": np.zeros(2, np.int64)}, "damaged"),
        ({"pending.x": noise(1, 3, 3)}, "damaged"),
    ],
)
def test_a_bad_snapshot_is_refused_and_changes_nothing(stream, wanted, changes, message):
    snapshot = {key: x for key, x in (stream.snapshot() | changes).items() if x is not None}
    with pytest.raises(rillet.StreamError, match=message):
        stream.restore(snapshot)
    assert_goes_on(stream, wanted)


AGEING = parse(
    """(float[1, 2, T] x) => (float[1, 2, U] y, int64[T] key) <int64 zero = {0}, int64 one = {1}, int64 three = {3}> {
        length = Shape<start = 2>(x)  n = Squeeze(length)  key = Range(zero, n, one)  query = Unsqueeze(key, last)
        lag = Sub(query, key)  distance = Abs(lag)  allowed = Less(distance, three)
        frames = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(frames, x)  masked = Where(allowed, scores, shut)
        shares = Softmax(masked)  mixed = MatMul(shares, frames)  a = Transpose<perm = [0, 2, 1]>(mixed)
        b = Pad<mode = "reflect">(a, pads)  y = ConvTranspose<strides = [2], pads = [1, 1]>(b, w)
    }""",
    last=[-1],
    shut=np.float32(-np.inf),
    pads=[0, 0, 2, 0, 0, 2],
    w=noise(2, 2, 4),
)


@pytest.fixture(scope="module")
def ageing():
    return rillet.load(AGEING).pulse("T").compile()


@pytest.mark.parametrize("limit", [2**30, 2**31, 2**32, 2**33, 2**53])
def test_a_stream_passes_any_narrower_limit_on_its_position(ageing, limit):
    """Only the positions show a stream's age, so an old one must end its clip just as a young one does."""

    def rest(stream):
        steps = [copied(stream.step({"x": CLIP[..., i : i + 1]})) for i in range(15, 22)]
        return joined([*steps, stream.push({"x": CLIP[..., 22:]}), stream.flush()])

    young, old, skipped = ageing.stream(), ageing.stream(), limit - 20
    first = young.push({"x": CLIP[..., :15]})
    snapshot = young.snapshot()
    old.restore(snapshot | {"state.position": snapshot["state.position"] + skipped})
    wanted = rest(young)
    assert_close(joined([first, wanted]), oracle(AGEING)({"x": CLIP}))
    assert_same(rest(old), wanted | {"key": wanted["key"] + skipped})
