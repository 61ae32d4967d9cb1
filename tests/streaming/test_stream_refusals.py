"""What `pulse` refuses, the sizes that it takes, and the delays that it finds."""

import numpy as np
import pytest
from stream_harness import END, assert_close, joined, load, noise, oracle, parse

import rillet

CONSTANTS = {
    "w": noise(2, 2, 3),
    "w4": noise(2, 2, 4),
    "cell": noise(1, 2, 2),
    "pair": noise(2),
    "time": [2],
    "axis": 2,
    "zero": [0],
    "one": [1],
    "last": [-1],
    "end": [END],
    "start": [-END],
    "twice": np.float32([1, 1, 2]),
    "half_again": np.float32([1, 1, 1.5]),
    "region": np.float32([0, 0, 0.2, 1, 1, 0.8]),
    "front": [0, 0, 2, 0, 0, 0],
    "halves": [1, 1, 2],
}


def network(body, length="T"):
    file = parse(f"(float[1, 2, T] x) => (float[A, B, C] y) {{ {body} }}", **CONSTANTS)
    return file, rillet.load(file, inputs={"x": f"1,2,{length}"})


def assert_streams(file, pulsed, frames=24):
    clip, stream = noise(1, 2, frames), pulsed.compile().stream()
    pieces = [stream.push({"x": chunk}) for chunk in np.split(clip, [1, 6, 17], 2)]
    assert_close(joined([*pieces, stream.flush()]), oracle(file)({"x": clip}))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("bad = ReduceMean(x, time) y = Sub(x, bad)", "averages over the whole clip"),
        ("bad = Softmax<axis = 2>(x) y = Neg(bad)", "softmax runs over the whole clip"),
        ("bad = InstanceNormalization(x, pair, pair) y = Neg(bad)", "averages over the whole clip"),
        ("bad = CumSum<reverse = 1>(x, axis) y = Neg(bad)", "backwards"),
        ("bad = Slice(x, last, start, time, last) y = Neg(bad)", "backwards"),
        ("a = Slice(x, last, end, time) bad = Concat<axis = 2>(a, x) y = Neg(bad)", "end of the clip"),
        ("bad = Concat<axis = 2>(x, x) y = Neg(bad)", "one whole clip after another"),
        ('bad = Pad<mode = "wrap">(x, front) y = Neg(bad)', "wraps"),
        ("n = Shape<start = 2>(x) f = Cast<to = 1>(n) y = Div(x, f)", "length"),
        (
            'f = Transpose<perm = [2, 0, 1]>(x) bad = RNN<hidden_size = 2, direction = "reverse">(f, cell, cell) '
            "y = Squeeze(bad, one)",
            "backwards",
        ),
        (
            "f = Transpose<perm = [0, 2, 1]>(x) s = MatMul(f, x) p = Softmax(s) bad = MatMul(p, f) y = Neg(bad)",
            "attends to all later",
        ),
        ('bad = Resize<coordinate_transformation_mode = "align_corners">(x, "", twice) y = Neg(bad)', ""),
        ('bad = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, region, twice) y = Neg(bad)', ""),
    ],
)
def test_a_refusal_names_the_node_the_cause_and_the_way_out(body, cause):
    node = "bad" if "bad" in body else "[nfy]"
    with pytest.raises(rillet.StreamError, match=rf'cannot stream "{node}" along T: .*{cause}.*\. [A-Z].*\.$'):
        network(body)[1].pulse("T")


@pytest.mark.parametrize(
    "body",
    [
        'y = Conv<auto_pad = "SAME_UPPER", strides = [2]>(x, w)',
        'n = Shape(x) half = Div(n, halves) y = Resize(x, "", "", half)',
    ],
)
def test_what_hangs_on_parity_streams_once_the_length_is_declared_even(body):
    with pytest.raises(rillet.StreamError, match='cannot stream "y"'):
        network(body)[1].pulse("T")
    file, even = network(body, "2*T")
    assert_streams(file, even.pulse("T"))


def test_a_fixed_output_shape_along_time_is_refused():
    with pytest.raises(rillet.StreamError, match="cannot stream"):
        network("y = ConvTranspose<strides = [2], output_shape = [48]>(x, w)")[1].pulse("T")


def test_an_unknown_symbol_is_answered_with_the_inputs():
    with pytest.raises(rillet.StreamError, match=r'no input has that size.*"x" \[1,2,T,f32\]'):
        network("y = Neg(x)")[1].pulse("N")


def test_a_model_is_pulsed_only_once():
    with pytest.raises(rillet.StreamError, match="carries state already"):
        network("y = Neg(x)")[1].pulse("T").pulse("T")


@pytest.mark.parametrize("size", [-6, 0, 1, 4, 9])
def test_an_illegal_size_is_answered_with_the_legal_ones(size):
    _, model = network("a = Conv<strides = [2]>(x, w) y = Conv<strides = [3]>(a, w)")
    assert (model.pulse("T").pulse_size, model.pulse("T", 18).pulse_size) == (6, 18)
    with pytest.raises(rillet.StreamError, match="multiples of 6: 6, 12, 18"):
        model.pulse("T", size)


@pytest.mark.parametrize("size", [1.5, "4"])
def test_a_size_is_a_whole_number(size):
    with pytest.raises(rillet.StreamError, match="whole number"):
        network("y = Neg(x)")[1].pulse("T", size)


@pytest.mark.parametrize(
    ("body", "delay"),
    [
        ("y = Conv<pads = [2, 0]>(x, w)", 0),
        ("y = Conv<pads = [1, 1]>(x, w)", 1),
        ("y = Conv<dilations = [5]>(x, w)", 10),
        ("a = Conv<pads = [2, 2]>(x, w) b = Slice(a, zero, last, time) y = Slice(b, zero, last, time)", 0),
        ("a = Conv<pads = [1, 1]>(x, w) b = Conv<pads = [0, 2]>(x, w) y = Add(a, b)", 2),
        ("a = Conv<pads = [1, 1]>(x, w) y = Conv<pads = [0, 2]>(a, w)", 3),
        ("y = Conv<pads = [1, 1], strides = [2]>(x, w)", 0),
        ("y = ConvTranspose<strides = [2]>(x, w4)", 0),
        ("y = ConvTranspose<strides = [2], pads = [1, 1]>(x, w4)", 1),
        ('a = Conv<pads = [1, 1]>(x, w) y = Resize(a, "", twice)', 2),
        ('y = Resize<mode = "linear">(x, "", twice)', 1),
        ('y = Pad<mode = "edge">(x, front)', 0),
        ('y = Pad<mode = "reflect">(x, front)', 2),
        ('a = Pad<mode = "reflect">(x, front) y = Pad(a, front)', 0),
        ('y = Resize<coordinate_transformation_mode = "asymmetric">(x, "", half_again)', 0),
        ('a = Slice(x, one, last, time, time) y = Resize(a, "", twice)', 2),
    ],
)
def test_the_delay_is_the_least(body, delay):
    file, model = network(body)
    pulsed = model.pulse("T")
    assert pulsed.delays == {"y": delay}
    assert_streams(file, pulsed)


@pytest.mark.parametrize(("taps", "hop", "dilation", "cut"), [(8, 2, 1, 3), (7, 4, 1, 0), (5, 5, 1, 0), (3, 2, 3, 2)])
def test_overlap_add_by_col2im_waits_only_for_what_it_cuts_off(taps, hop, dilation, cut):
    file = parse(
        f"""(float[1, {2 * taps}, T] x) => (float[A, B, C, D] y) {{
        frames = Shape<start = 2>(x) hops = Mul(frames, hop) length = Add(hops, more) to = Concat<axis = 0>(one, length)
        y = Col2Im<strides = [1, {hop}], dilations = [1, {dilation}], pads = [0, {cut}, 0, {cut}]>(x, to, block) }}""",
        hop=[hop],
        more=[(taps - 1) * dilation + 1 - hop - 2 * cut],
        one=[1],
        block=[1, taps],
    )
    pulsed, clip = rillet.load(file).pulse("T"), noise(1, 2 * taps, 24)
    assert pulsed.delays == {"y": cut}
    stream = pulsed.compile().stream()
    pieces = [stream.push({"x": chunk}) for chunk in np.split(clip, [1, 6, 17], 2)]
    assert_close(joined([*pieces, stream.flush()]), oracle(file)({"x": clip}))


def chunked_attention(shut, slope):
    return parse(
        """(float[1, 2, T] x) => (float[1, 2, T] y) <int64 zero = {0}, int64 one = {1}, int64 four = {4}> {
            length = Shape<start = 2>(x)  n = Squeeze(length)  key = Range(zero, n, one)  query = Unsqueeze(key, last)
            own = Div(query, four)  other = Div(key, four)  allowed = Equal(own, other)
            lag = Sub(query, key)  distance = Abs(lag)  far = Cast<to = 1>(distance)  tilt = Mul(far, slope)
            frames = Transpose<perm = [0, 2, 1]>(x)  products = MatMul(frames, x)  scores = Sub(products, tilt)
            mask = Where(allowed, open, shut)  masked = Add(scores, mask)  shares = Softmax(masked)
            mixed = MatMul(shares, frames)  y = Transpose<perm = [0, 2, 1]>(mixed)
        }""",
        last=[-1],
        slope=np.float32(slope),
        open=np.float32(0),
        shut=np.float32(shut),
    )


@pytest.mark.parametrize(("size", "delay"), [(1, 3), (2, 2), (3, 3), (4, 0), (6, 2)])
def test_a_chunked_mask_waits_only_for_its_chunk_at_any_pulse_size(size, delay):
    """The mask is finite and the bias slopes, so only a sharp proof tells the mask's band from the bias's."""
    file = chunked_attention(np.finfo(np.float32).min, slope=1)
    pulsed = rillet.load(file).pulse("T", size)
    assert pulsed.delays == {"y": delay}
    assert_streams(file, pulsed, 23)


def test_a_finite_mask_must_outweigh_any_score():
    file = chunked_attention(-1000, slope=0)
    assert_streams(file, rillet.load(file).pulse("T"))
    with pytest.raises(rillet.StreamError, match="adds -1000 or less"):
        rillet.load(chunked_attention(-800, slope=0)).pulse("T")


def test_a_padding_mask_made_from_the_length_streams():
    file, model = network(
        "length = Shape<start = 2>(x) n = Squeeze(length) at = Squeeze(zero) by = Squeeze(one) i = Range(at, n, by) "
        "inside = Less(i, n) mask = Cast<to = 1>(inside) a = Mul(x, mask) y = Conv<pads = [1, 1]>(a, w)"
    )
    assert_streams(file, model.pulse("T"))


def test_a_clip_that_the_model_refuses_is_refused_at_the_flush():
    model = load("(float[1, T] x) => (float[1, U, 3] y) { y = Reshape(x, shape) }", shape=[1, -1, 3])
    stream = model.pulse("T").compile().stream()
    assert stream.push({"x": noise(1, 4)})["y"].shape == (1, 1, 3)
    with pytest.raises(rillet.InputError, match="cannot end here"):
        stream.flush()
    assert stream.push({"x": noise(1, 2)})["y"].shape == (1, 1, 3)
    assert stream.flush()["y"].shape == (1, 0, 3)
