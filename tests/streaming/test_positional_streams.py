"""Masks, gathers, scatters and lengths that stream because they are functions of position."""

import numpy as np
import pytest
from stream_harness import assert_close, joined, noise, oracle, parse

import rillet

HEAD = "(float[T] x) => (float[U] y) { n = Size(x) last = Sub(n, one) i = Range(zero, n, one) "
NUMBERS = {name: np.int64(value) for value, name in enumerate(["zero", "one", "two", "three", "four"])}


def model(body, **weights):
    return parse(f"{HEAD} {body} }}", **NUMBERS, first=[0], second=[1], **weights)


def streamed(pulsed, x):
    stream = pulsed.compile().stream()
    return joined([*(stream.push({"x": part}) for part in np.array_split(x, 5)), stream.flush()])


STREAMS = {
    "clamped ahead": ("a = Add(i, three) k = Min(a, last) y = Gather(x, k)", 3),
    "clamped back": ("a = Sub(i, three) k = Max(a, zero) y = Gather(x, k)", 0),
    "held": ("a = Div(i, four) k = Mul(a, four) y = Gather(x, k)", 0),
    "pairs swapped": ("a = BitwiseXor(i, one) r = Mod(a, two) d = Mod(i, two) b = Sub(i, d) c = Add(b, r) "
                      "k = Min(c, last) y = Gather(x, k)", None),
    "delayed by the data": ("s = Mul(x, ten) d = Cast<to=7>(s) c = Clip(d, zero, four) a = Sub(i, c) "
                            "k = Max(a, zero) y = Gather(x, k)", 0),
    "reversed twice": ("k = Sub(last, i) r = Gather(x, k) y = Gather(r, k)", 0),
    "zero stuffing": ("m = Mul(n, three) s = Unsqueeze(m, first) z = ConstantOfShape(s) k = Mul(i, three) "
                      "y = ScatterElements(z, k, x)", 0),
    "fading out": ("d = Sub(last, i) c = Min(d, two) f = Cast<to=1>(c) y = Mul(x, f)", 2),
    "doubled by a ratio of sizes": ("m = Mul(n, two) a = Cast<to=1>(n) b = Cast<to=1>(m) r = Div(a, b) "
                                    "j = Range(zero, m, one) f = Cast<to=1>(j) g = Mul(f, r) k = Cast<to=7>(g) "
                                    "y = Gather(x, k)", 0),
    "counted": ("s = Shape(x) o = Expand(one, s) c = ReduceSum<keepdims=0>(o) m = Less(i, c) f = Cast<to=1>(m) "
                "y = Mul(x, f)", 0),
}  # fmt: skip


@pytest.mark.parametrize("name", STREAMS)
def test_it_streams_with_the_least_delay(name):
    body, delay = STREAMS[name]
    file = model(body, ten=np.float32(10))
    pulsed = rillet.load(file).pulse("T")
    assert delay is None or pulsed.delays == {"y": delay}
    for length in (1, 2, 7, 101):
        assert_close(streamed(pulsed, x := noise(length)), oracle(file)({"x": x}))


NEAR_MISSES = {
    "wraps at the end": "a = Add(i, one) k = Mod(a, n) y = Gather(x, k)",
    "wraps at the start": "k = Sub(i, one) y = Gather(x, k)",
    "slows down": "k = Div(i, two) y = Gather(x, k)",
    "stops half way": "h = Div(last, two) k = Min(i, h) y = Gather(x, k)",
    "any delay": "d = Cast<to=7>(x) e = Abs(d) a = Sub(i, e) k = Max(a, zero) y = Gather(x, k)",
    "writes backwards": "k = Sub(last, i) y = ScatterElements(x, k, x)",
    "fades over the clip": "d = Sub(last, i) f = Cast<to=1>(d) y = Mul(x, f)",
    "by the length's parity": "d = Mod(n, two) f = Cast<to=1>(d) y = Mul(x, f)",
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_runs_whole_and_is_refused_as_a_stream(name):
    file, feeds = model(NEAR_MISSES[name]), {"x": noise(23)}
    assert_close(rillet.load(file)(feeds), oracle(file)(feeds))
    with pytest.raises(rillet.StreamError):
        rillet.load(file).pulse("T")


def test_a_window_that_stays_inside_the_clip_streams_once_it_fits():
    """In a clip of under four frames, the index wraps."""
    file = model("a = Sub(i, one) b = Max(a, zero) m = Sub(n, four) k = Min(b, m) y = Gather(x, k)")
    pulsed = rillet.load(file).pulse("T")
    for length in (4, 5, 23):
        assert_close(streamed(pulsed, x := noise(length)), oracle(file)({"x": x}))
    with pytest.raises(rillet.InputError, match="too short to stream"):
        streamed(pulsed, noise(3))


def test_rows_that_are_flattened_to_be_indexed():
    """The offsets of the rows are a product of sizes, whose sign shows only from the rows' not being empty."""
    file = model(
        "r = Mul(x, gains) c = Slice(r, fifth, end, second) f = Reshape(c, flat) m = Sub(n, five) "
        "j = Range(zero, m, one) a = Sub(j, two) b = Max(a, zero) o = Mul(rows, m) k = Add(o, b) y = Gather(f, k)",
        gains=noise(3, 1), fifth=[5], five=5, end=[1 << 62], flat=[-1], rows=[[0], [1], [2]],
    )  # fmt: skip
    assert_close(streamed(rillet.load(file).pulse("T"), x := noise(23)), oracle(file)({"x": x}))


def test_overlap_add_by_reshaping():
    """As `tf.signal.overlap_and_add` does it: rows that are read one shorter than they are move on by one."""
    file = model(
        "r = Mul(x, gains) p = Pad(r, pads) f = Reshape(p, flat) m = Add(n, two) c = Mul(m, three) "
        "e = Unsqueeze(c, first) s = Slice(f, first, e) g = Reshape(s, rows) y = ReduceSum<keepdims=0>(g, first)",
        gains=noise(3, 1), pads=[0, 0, 0, 3], flat=[-1], rows=[3, -1],
    )  # fmt: skip
    pulsed = rillet.load(file).pulse("T")
    assert pulsed.delays == {"y": 0}
    assert_close(streamed(pulsed, x := noise(23)), oracle(file)({"x": x}))


def test_an_index_past_the_end_fails_the_stream_as_it_does_the_clip():
    file = model("a = Div(i, two) b = Mul(a, two) k = Add(b, one) y = Gather(x, k)")
    pulsed = rillet.load(file).pulse("T")
    assert_close(streamed(pulsed, x := noise(20)), oracle(file)({"x": x}))
    with pytest.raises(rillet.InputError):
        streamed(pulsed, noise(21))


def resampled_length(up, down):
    """`ceil(up * T / down)` frames of a longer signal, as torchaudio's resampler cuts it."""
    return model(
        "m = Mul(n, up) f = Cast<to=1>(m) r = Div(f, down) c = Ceil(r) l = Cast<to=7>(c) k = Range(zero, l, one) "
        "a = Mul(k, step) j = Div(a, up) y = Gather(x, j)",
        up=np.int64(up), down=np.float32(down), step=np.int64(down),
    )  # fmt: skip


def test_a_length_in_floats_is_the_exact_ratio_or_the_flush_is_refused():
    file = resampled_length(160, 441)
    whole, pulsed = oracle(file), rillet.load(file).pulse("T")
    for length in (1, 441, 442, 5000, 300_000):
        assert_close(streamed(pulsed, x := noise(length)), whole({"x": x}))
    lengths = np.arange(300_000, 301_000)
    rounded = np.ceil((160 * lengths).astype(np.float32) / np.float32(441)) != -(-160 * lengths // 441)
    feeds = {"x": noise(lengths[rounded][0])}
    assert_close(rillet.load(file)(feeds), whole(feeds))
    with pytest.raises(rillet.InputError, match="round"):
        streamed(pulsed, feeds["x"])
