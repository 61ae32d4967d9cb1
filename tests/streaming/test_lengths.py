"""Padding up to a multiple, and tables and slices of fixed size."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from stream_harness import END, assert_close, joined, noise, oracle, parse

import rillet
from tests.manual.manual_pages import PAGES

CONSTANTS = {
    "w": noise(2, 2, 3),
    "w4": noise(2, 2, 4),
    "table": noise(1, 2, 30),
    "rows": noise(30, 2),
    "time": [2],
    "zero": [0],
    "one": [1],
    "two": [2],
    "three": [3],
    "four": [4],
    "thirty": [30],
    "last": [-1],
    "end": [END],
    "ones": [1, 1],
    "zeros": [0] * 5,
    "first": 0,
    "unit": 1,
    "second": 2,
}
LENGTH = "n = Shape<start = 2>(x) minus = Neg(n) short = Mod(minus, four) "
GROUPS = " a = Conv<strides = [4]>(p, w4) b = ConvTranspose<strides = [4]>(a, w4) "
CROP = GROUPS + "y = Slice(b, zero, n, time)"
LAST_FRAME = "f = Slice(x, last, end, time) to = Concat<axis = 0>(ones, short) "


def network(body):
    file = parse(f"(float[1, 2, T] x) => (float[A, B, C] y) {{ {LENGTH} {body} }}", **CONSTANTS)
    return file, rillet.load(file)


def branch(name, condition, then, otherwise):
    """Each arm's last node makes `NAME1` or `NAME0`."""
    arms = f"then_branch = g1 () => ({name}1) {{ {then} }}, else_branch = g0 () => ({name}0) {{ {otherwise} }}"
    return f" {name} = If<{arms}>({condition}) "


def padded_by(count, mode, name="p"):
    return f' {name}_pads = Concat<axis = 0>(zeros, {count}) {name} = Pad<mode = "{mode}">(x, {name}_pads) '


def streamed(program, clip):
    stream = program.stream()
    return joined([*(stream.push({"x": part}) for part in np.array_split(clip, 3, 2)), stream.flush()])


IS_SHORT = "odd = Greater(short, zero) "
ROUNDED_UP = {
    **{mode: padded_by("short", mode) + CROP for mode in ("constant", "edge", "reflect")},
    **{op: LAST_FRAME + f"m = {op}(f, to) p = Concat<axis = 2>(x, m)" + CROP for op in ("Expand", "Tile")},
    "rows of a table": "m = Slice(table, zero, short, time) p = Concat<axis = 2>(x, m)" + CROP,
    "first frames": "m = Slice(x, zero, short, time) p = Concat<axis = 2>(x, m)" + CROP,
    "last frames": "r = Mod(n, four) more = Sub(four, r) less = Neg(more) m = Slice(x, less, end, time) "
    "p = Concat<axis = 2>(x, m)" + GROUPS + "y = Slice(b, zero, less, time)",
    "pad in a branch": IS_SHORT
    + "r = Mod(n, four) more = Sub(four, r)"
    + branch("p", "odd", padded_by("more", "edge", "p1"), "p0 = Identity(x)")
    + CROP,
    "pad between transposes": IS_SHORT
    + "t = Transpose<perm = [2, 0, 1]>(x) u = Transpose<perm = [1, 2, 0]>(t) pads = Concat<axis = 0>(zeros, short)"
    + branch("q", "odd", "v = Pad(u, pads) q1 = Transpose<perm = [2, 0, 1]>(v)", "q0 = Identity(t)")
    + "p = Transpose<perm = [1, 2, 0]>(q)"
    + CROP,
    "a branch in a branch": IS_SHORT
    + "far = Greater(short, one)"
    + branch(
        "q",
        "odd",
        branch("q1", "far", padded_by("short", "constant", "q11"), padded_by("one", "constant", "q10")),
        "q0 = Identity(x)",
    )
    + "p = Identity(q)"
    + CROP,
    "join and crop in branches": IS_SHORT
    + branch("p", "odd", LAST_FRAME + "m = Expand(f, to) p1 = Concat<axis = 2>(x, m)", "p0 = Identity(x)")
    + GROUPS
    + "less = Neg(short)"
    + branch("y", "odd", "y1 = Slice(b, zero, less, time)", "y0 = Identity(b)"),
}


@pytest.mark.parametrize("name", ROUNDED_UP)
def test_filling_up_to_a_multiple_and_cropping_back(name):
    file, model = network(ROUNDED_UP[name])
    pulsed, whole = model.pulse("T"), oracle(file)
    assert pulsed.delays == {"y": 0}
    assert str(model.outputs["y"]) == "1,2,T,f32" or name.endswith("frames")  # a short clip has too few to copy
    program = pulsed.compile()
    for steps in (4, 5, 6, 7, 8, 21):
        assert_close(streamed(program, noise(1, 2, steps)), whole({"x": noise(1, 2, steps)}))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("pads = Concat<axis = 0>(zero, zero, short, zero, zero, zero) y = Pad(x, pads)", "padding in front"),
        (LAST_FRAME + "m = Expand(f, to) y = Concat<axis = 2>(m, x)", "end of the clip"),
        ("y = Slice(x, short, end, time)", "start of its slice"),
        ("less = Neg(short) y = Slice(x, zero, less, time)", ""),
        ("pe = Slice(table, minus, end, time) y = Add(x, pe)", "start of its slice"),
        ("y = Add(x, table)", "which a long clip breaks"),
        ("y = Slice(x, zero, three, time)", "stops growing"),
        (IS_SHORT + branch("y", "odd", "a = Neg(x) y1 = Slice(a, zero, last, time)", "y0 = Identity(x)"), "branches"),
    ],
)
def test_near_misses_are_refused(body, cause):
    with pytest.raises(rillet.StreamError, match=f"cannot stream.*{cause}"):
        network(body)[1].pulse("T")


RANGE = "count = Squeeze(m) i = Range(first, count, unit) "
LOOKUP = "pe = Gather(rows, j) t = Transpose(pe) y = Add(a, t)"
LIMITED = {
    "slice": (30, "pe = Slice(table, zero, n, time) a = Add(x, pe) y = Conv<pads = [1, 1]>(a, w)"),
    "offset": (27, "to = Add(n, three) pe = Slice(table, three, to, time) y = Add(x, pe)"),
    "subsampled": (
        62,
        "a = Conv<strides = [2]>(x, w) m = Shape<start = 2>(a) " + "pe = Slice(table, zero, m, time) y = Add(a, pe)",
    ),
    "in twos": (15, "twice = Mul(n, two) to = Add(twice, one) pe = Slice(table, one, to, time, two) y = Add(x, pe)"),
    "lookup": (28, "a = Identity(x) m = Identity(n) " + RANGE + "j = Add(i, second) " + LOOKUP),
    "lookup ahead": (32, "m = Sub(n, two) a = Slice(x, zero, m, time) " + RANGE + "j = Identity(i) " + LOOKUP),
    "truncation": (30, "pe = Slice(x, zero, thirty, time) y = Conv<pads = [1, 1]>(pe, w)"),
}


@pytest.mark.parametrize("name", LIMITED)
def test_a_stream_runs_up_to_its_limit_and_no_further(name):
    limit, body = LIMITED[name]
    file, model = network(body)
    stream, clip = model.pulse("T", 4).compile().stream(), noise(1, 2, limit + 8)
    refused = pytest.raises(rillet.InputError, match=f'"pe": it takes clips only up to T={limit}\\b')
    whole = limit // 4 * 4
    pieces = [stream.push({"x": clip[..., :whole]})]
    with refused:
        stream.step({"x": clip[..., whole : whole + 4]})
    for stop in (limit + 1, limit + 8):
        with refused:
            stream.push({"x": clip[..., whole:stop]})
    pieces += [stream.push({"x": clip[..., whole:limit]}), stream.flush()]
    assert_close(joined(pieces), oracle(file)({"x": clip[..., :limit]}))


@pytest.mark.parametrize("body", [LIMITED["slice"][1], ROUNDED_UP["Expand"]], ids=["table", "rounded up"])
def test_a_saved_stream_steps_in_onnxruntime(body, tmp_path):
    page = PAGES["docs/reference/saved-models.md"]
    exec(next(block.text for block in page.blocks if "def stream" in block.text), example := {})
    (file, model), path = network(body), str(tmp_path / "pulsed.onnx")
    model.pulse("T", 4).save(path)
    clip = noise(1, 2, 30)
    assert_close({"y": example["stream"](path, clip)}, oracle(file)({"x": clip}))
    if "pe" in body.split():
        with pytest.raises(Exception, match="check of pe"):
            example["stream"](path, noise(1, 2, 31))
        with pytest.raises(rillet.InputError, match="up to T=30"):
            rillet.load(path).compile().stream().push({"x": noise(1, 2, 31)})


def test_a_division_that_rounds_towards_zero_gives_a_plain_size_and_short_clips_still_run():
    file, model = network(
        "over = Sub(n, thirty) hops = Div(over, four) m = Add(hops, one) " + RANGE + "y = Gather<axis = 2>(x, i)"
    )
    assert str(model.outputs["y"]) == "1,2,((T+2)//4)-7,f32"
    for steps in (20, 27, 30, 41):
        assert_close(model.compile().run({"x": noise(1, 2, steps)}), oracle(file)({"x": noise(1, 2, steps)}))


def test_a_formula_that_grows_too_long_is_computed_while_running():
    steps = (f"s{i} = Mul(n{i}, n{i}) r{i} = Mod(s{i}, thirty) n{i + 1} = Add(r{i}, n)" for i in range(12))
    file, model = network(f"n0 = Identity(n) {' '.join(steps)}" + padded_by("n12", "constant", "y"))
    program = model.compile()
    assert program.general
    assert not program.host_ops
    for steps in (1, 7, 12):
        assert_close(program.run({"x": noise(1, 2, steps)}), oracle(file)({"x": noise(1, 2, steps)}))


def test_a_snapshot_from_before_sizes_were_plain_goes_on():
    """Version 0.1.0 stored it after 53 frames, with a longer history. Never write these files again."""
    path = Path(__file__).with_name("stored") / "edge_padding.onnx"
    stream, clip = (
        rillet.load(path).pulse("T").compile().stream(),
        np.sin(np.arange(202, dtype="f4")).reshape(1, 2, 101),
    )
    wanted, stored = oracle(onnx.load(path))({"x": clip}), dict(np.load(path.with_suffix(".npz")))
    given = stream.push({"x": clip[..., :53]})
    assert any(x.shape != stored[name].shape for name, x in stream.snapshot().items())
    stream.restore(stored)
    assert_close(joined([given, stream.push({"x": clip[..., 53:]}), stream.flush()]), wanted)
    stream.reset()
    assert_close(joined([stream.push({"x": clip}), stream.flush()]), wanted)


def test_a_limit_shows_through_a_reshape_with_a_batch():
    file = parse(
        """(float[B, 2, T] x) => (float[B, 2, T] y) {
        n = Shape<start = 2>(x) b = Shape<end = 1>(x) all = Shape(x) to = Concat<axis = 0>(b, ones)
        pe = Slice(table, zero, n, time) each = Expand(pe, to) fitted = Reshape(each, all) y = Add(x, fitted) }""",
        **CONSTANTS,
    )
    program = rillet.load(file).pulse("T", 4).compile()
    assert_close(streamed(program, noise(3, 2, 30)), oracle(file)({"x": noise(3, 2, 30)}))
    with pytest.raises(rillet.InputError, match="up to T=30"):
        streamed(program, noise(3, 2, 31))


def test_tokens_that_wait_for_their_pulse_do_not_end_a_limited_clip():
    file = parse(
        """(int64[1, 1, T] x) => (float[1, 2, T] y) {
        n = Shape<start = 2>(x) tokens = Squeeze(x, zero) e = Gather(rows, tokens) t = Transpose<perm = [0, 2, 1]>(e)
        pe = Slice(table, zero, n, time) a = Add(t, pe) y = Conv<pads = [1, 1]>(a, w) }""",
        **CONSTANTS,
    )
    clip = np.arange(29).reshape(1, 1, 29)
    assert_close(streamed(rillet.load(file).pulse("T", 4).compile(), clip), oracle(file)({"x": clip}))


def test_indices_computed_in_floats_limit_the_clip_before_they_round():
    file, model = network(
        "m = Identity(n) " + RANGE + "f = Cast<to = 1>(i) by = Cast<to = 1>(three) q = Div(f, by) "
        "g = Floor(q) k = Cast<to = 7>(g) j = Mul(k, three) y = Gather<axis = 2>(x, j)"
    )
    program = model.pulse("T", 3).compile()
    assert_close(streamed(program, noise(1, 2, 20)), oracle(file)({"x": noise(1, 2, 20)}))
    (stream := program.stream()).push({"x": noise(1, 2, 3)})
    stream.restore(stream.snapshot() | {"state.position": np.array(2**24 // 3 + 1)})
    with pytest.raises(rillet.InputError, match="may round"):
        stream.push({"x": noise(1, 2, 3)})
