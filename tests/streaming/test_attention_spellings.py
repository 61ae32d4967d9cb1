"""Relative positions, anchors and sinks in windowed attention, as PyTorch's exporters spell them."""

import numpy as np
import pytest
from stream_harness import assert_close, joined, noise, oracle, parse

import rillet

HEADS, ROWS = 3, 40
WEIGHTS = {
    "zero": 0, "one": 1, "two": 2, "four": 4, "rows": ROWS, "z": [0], "a1": [1], "a2": [2], "a3": [3], "all": [-1],
    "end": [1 << 62], "nothing": np.float32(-np.inf), "little": np.float32(-1e4), "rates": noise(2, 1),
    "near": noise(2, 5), "far": noise(2, ROWS), "sink": noise(HEADS, 1, 1), "column": [0, 0, 0, 1, 0, 0, 0, 0],
    "by_head": [HEADS, 1, 1], "by_clip": [-1, 1, 1, 1], "heads": np.arange(HEADS), "mixing": noise(HEADS, HEADS),
    "after": [0, 0, 0, 0, 0, 0, 0, 1],
}  # fmt: skip
TABLE = """start = Sub(one, n)  d = Range(start, n, one)  f = Cast<to = 1>(d)  angles = Mul(f, rates)  pe = Sin(angles)
    wide = MatMul(x, pe)  width = Size(d)  flat = Reshape(wide, all)  last = Sub(n, one)"""
STRIDED = """plane = Mul(n, width)  h = Mul(heads, plane)  hs = Reshape(h, by_head)
    batch = Gather(shape, zero)  clips = Range(zero, batch, one)  count = Size(heads)  block = Mul(plane, count)
    b = Mul(clips, block)  bs = Reshape(b, by_clip)  stride = Sub(width, one)  r = Mul(q, stride)
    i1 = Add(bs, hs)  i2 = Add(i1, r)  i3 = Add(i2, k)  i = Add(i3, {})  bias = Gather(flat, i)"""
SOFTMAX = "t = Add(s, bias)  m = Where(open, t, {})  p = Softmax(m)"
SINK = """m = Where(open, s, {})  tall = Slice(shape, z, a3)  thin = Concat<axis = 0>(tall, a1)  e = Expand(sink, thin)
    j = Concat<axis = 3>(m, e)  top = ReduceMax(j, a3)  u = Sub(j, top)  w = Softmax(u)  p = Slice(w, z, all, a3)"""
SPELLINGS = {
    "as_strided": f"{TABLE} {STRIDED.format('last')} {SOFTMAX.format('little')}",
    "a lookup by clamped distance": f"""few = MatMul(x, near)  c = Clip(lag, zero, four)  square = Shape(s)
        i = Expand(c, square)  bias = GatherElements<axis = 3>(few, i)  {SOFTMAX.format("little")}""",
    "a skew of the table's last rows": f"""from = Sub(rows, n)  at = Unsqueeze(from, z)  pe = Slice(far, at, end, a1)
        wide = MatMul(x, pe)  padded = Pad(wide, column)  front = Slice(shape, z, a2)  ns = Unsqueeze(n, z)
        more = Add(ns, one)  turned = Concat<axis = 0>(front, more, ns)  skewed = Reshape(padded, turned)
        bias = Slice(skewed, a1, end, a2)  {SOFTMAX.format("nothing")}""",
    "anchors": """anchor = Less(k, two)  either = Or(recent, anchor)  seen = And(past, either)
        m = Where(seen, s, little)  p = Softmax(m)""",
    "a mask that a loop fills row by row": """ns = Unsqueeze(n, z)  blank = ConstantOfShape(ns)
        rows_ = Loop<body = row (int64 t, bool going) => (bool on, float[?] marks) { on = Identity(going)
            a = Div(t, four)  lo = Mul(a, four)  b = Add(t, one)  hi = Min(b, n)  span = Range(lo, hi, one)
            many = Shape(span)  fill = Expand(little, many)  marks = ScatterElements(blank, span, fill) }>(n, "")
        seen = Cast<to = 9>(rows_)  m = Where(seen, s, nothing)  p = Softmax(m)""",
    "a bias for each key, from the data": f"""b = ReduceMean(keys, a2)  bias = Tanh(b)  {SOFTMAX.format("little")}""",
    "mixed heads": """m = Where(open, s, nothing)  u = Softmax(m)
        p = Einsum<equation = "bhqk,hg->bgqk">(u, mixing)""",
    "a sink": SINK.format("nothing"),
    "a sink under a finite mask": SINK.format("little"),
}


def attention(body):
    return parse(
        f"""(float[B, {HEADS}, T, 2] x) => (float[B, {HEADS}, T, 2] y) {{
        shape = Shape(x)  n = Gather(shape, two)  k = Range(zero, n, one)  q = Unsqueeze(k, a1)  lag = Sub(q, k)
        past = GreaterOrEqual(lag, zero)  recent = LessOrEqual(lag, four)  open = And(past, recent)
        keys = Transpose<perm = [0, 1, 3, 2]>(x)  s = MatMul(x, keys)  {body}  y = MatMul(p, x) }}""",
        **WEIGHTS,
    )


@pytest.mark.parametrize("name", SPELLINGS)
def test_it_streams_with_no_delay(name):
    file = attention(SPELLINGS[name])
    pulsed = rillet.load(file).pulse("T")
    assert pulsed.delays == {"y": 0}
    program, whole = pulsed.compile(), oracle(file)
    for length in (1, 3, ROWS):
        x, stream = noise(2, HEADS, length, 2), program.stream()
        pieces = [stream.push({"x": part}) for part in np.array_split(x, 3, 2)]
        assert_close(joined([*pieces, stream.flush()], 2), whole({"x": x}))


def test_a_shift_from_the_wrong_offset_is_refused():
    """Its distances count from the clip's length."""
    with pytest.raises(rillet.StreamError):
        rillet.load(attention(f"{TABLE} {STRIDED.format('zero')} {SOFTMAX.format('little')}")).pulse("T")


EDITS = {
    "a scatter": "square = Shape(s)  i = Expand(q, square)  bias = ScatterElements<axis = 3>(s, i, s)",
    "padding": """padded = Pad(s, after)  more = Add(n, one)  j = Range(zero, more, one)  inside = Equal(j, q)
        own = Where(inside, padded, nothing)  bias = ReduceMax(own, a3)""",
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_along_the_keys_is_not_taken_for_work_on_each_pair(name):
    """It writes at places that count from the clip's ends, not from a block's."""
    with pytest.raises(rillet.StreamError):
        rillet.load(attention(f"{EDITS[name]} {SOFTMAX.format('nothing')}")).pulse("T")
