"""NumPy's functions and indexing against NumPy itself, with fixed and with symbolic sizes."""

import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of
from numpy.lib.stride_tricks import sliding_window_view
from numpy_oracle import assert_same, check, on_plain_arrays, traced

import rillet


def arrays(length=7):
    random = np.random.default_rng(length)
    return {
        "x": random.standard_normal((3, length, 4), np.float32),
        "m": random.standard_normal((4, 4)),
        "v": random.standard_normal(length, np.float32),
        "n": random.integers(-100, 100, (3, length), np.int8),
        "i": random.integers(-3, 3, (2, 2), np.int32),
    }


CASES = """
x.sum(), x.sum(1), x.sum((0, -1), keepdims=True), np.sum(x, axis=()), x.sum(dtype=np.float64), n.sum(1), (n > 0).sum()
n.prod(0), x.prod(-1), n.sum(0, np.int8), n.astype(np.uint8).sum(), np.add.reduce(n), np.maximum.reduce(x, axis=1)
x.max(), x.min(1, keepdims=True), np.max(n, (0, 1)), np.max(x, 1, initial=0.5), (n > 0).max(0), np.ptp(x, 1)
x.mean(), n.mean(1), np.mean(x, (0, 1), keepdims=True), x.astype(np.float16).mean(1), x.mean(1, np.float64)
x.var(1), x.std(), np.var(n, 1, ddof=1, keepdims=True), np.std(x, (0, 2)), x.var(dtype=np.float64)
(x > 0).any(1), np.all(n, axis=0), np.any(x), np.count_nonzero(n > 0, axis=1), np.logical_or.reduce(n)
x.argmax(), x.argmin(1), np.argmax(n > 0, -1, keepdims=True), np.argmax(x, keepdims=True)
x.cumsum(1), n.cumsum(), np.cumsum(n > 0, -1), np.cumprod(x, 0), np.add.accumulate(v), v.cumsum(dtype=np.float64)
np.maximum.accumulate(x, 1), np.minimum.accumulate(n), np.select([v > 1, v > 0], [n, v], 2), v * (v.size * np.int64(2))
np.linalg.norm(x), np.linalg.norm(x, axis=1), [np.linalg.norm(v, o, 0, True) for o in (0, 1, 2, 3, np.inf, -np.inf)]
np.where(x > 0, x, 0), np.where(n, 1, 2.5), np.where(v > 0, n, v), np.where(n > 0, n, -1), np.where(v, m[0, 0], v)
x.clip(-1, 1), np.clip(n, 0.5, None), np.clip(n, -500, 500), np.clip(v, 1, -1), x.clip(max=x[0]), np.clip(0.5, v, 1)
np.round(x), x.round(1), np.round(n, -1), np.round(m * 100, -1), np.nan_to_num(v / (v > 0) * (v > -1)), np.sinc(v)
x.astype(int), x.astype(bool), n.astype("f4"), np.astype(v, np.float16), x.astype(np.result_type(x, m, 1))
x.reshape(-1), x.reshape(3, -1), x.reshape((x.shape[1], 2, 6)), x.ravel(), x.flatten(), np.reshape(m, 16)
x.T, x.mT, x.transpose(1, 0, 2), x.transpose((2, 0, -2)), x.swapaxes(0, -1), np.moveaxis(x, (0, 1), (-1, 0))
m[None].squeeze(), x[:1].squeeze(0), np.expand_dims(x, (0, -1)), np.atleast_2d(v), np.atleast_1d(v.sum())
np.broadcast_to(v, (2, v.shape[0])), np.broadcast_arrays(v, n, 1), np.flip(x), np.flip(x, 1)
sliding_window_view(v, 3), sliding_window_view(x, (2, 3), (0, 1))[:, ::2], sliding_window_view(m, (2, 2))
np.concatenate([x, x], 1), np.concatenate((n, v[None], np.ones_like(n))), np.concatenate([m, v], None), np.append(v, 1)
np.stack([v, v * 2], -1), np.stack([n[0], v]), np.hstack([v, 1.5]), np.vstack([v, n]), np.hstack([n, n])
np.split(x, 2, -1), np.split(v, [2, -1]), np.array_split(x, 3, axis=1), np.split(np.tile(v, 2), 2)
np.pad(x, 1), np.pad(v, (2, 0), constant_values=-1), np.pad(n, [(1, 0), (0, 2)], constant_values=[(1, 2), (3, 4)])
[np.pad(n, [(0, 0), (2, 3)], mode) for mode in ("edge", "reflect", "symmetric", "wrap")], np.pad(m, 9, "reflect")
np.pad(v, (0, -v.shape[0] % 4)), np.pad(v, 1, constant_values=v.max()), np.pad(m, 9, "symmetric"), np.pad(m[:1], 2, "reflect")
np.repeat(x, 2, 1), v.repeat(3), np.repeat(m, [1, 0, 2, 1], 0), np.tile(v, (2, 2)), np.tile(x, 2)
np.roll(v, 2), np.roll(x, (-1, 9), (0, 2)), np.roll(n, -3), np.diff(x, axis=1), np.diff(n, 2), np.diff(v, prepend=0)
np.zeros_like(n), np.ones_like(x, int), np.full_like(v, 2.5), np.full_like(n, 2.5), np.zeros_like(x, shape=(v.size, 2))
np.arange(v.shape[0], like=v), np.arange(v.size, -2, -3, like=v), np.arange(1, v.size, dtype="f4", like=v)
np.ones(v.shape, bool, like=v), np.full(v.shape, 7, like=v), np.eye(v.size, k=1, like=v), np.tril(x), np.triu(n, 2)
x / x.shape[1], n * x.shape[1], x * x.shape[1] ** -0.5, x / np.sqrt(x.shape[1]), v + (v.size // 2 - 1.5), n < n.size * 99
x[1], x[-1, -2], x[:, 1:], x[:, -100:100], x[:, 5:2], x[:, ::-2], x[:, -2:-100:-1], x[..., None, 0], x[None, ..., ::3]
x[:, x.shape[1] // 2 :], x[:, x.shape[1] - 1], v[np.int64(2)], x[()], v[...], x[0, 0, 0], x[:, :-1][:, ::2]
x[[0, 2, -1]], x[:, i], x[i, :, i], x[0, :, i], x[:, i, [0, -1]], x[i, ..., 1], x[:, 0, ..., i], x[i, None, i], x[[]]
x[i[0, 0]], np.take(x, i, 1), np.asarray([1, 2.5, 3], like=i)[i], np.take_along_axis(n, n.argmax(1, keepdims=True), 1)
x[x > 0], x[:, v > 0], x[n > 0, 1:], m[np.eye(4, dtype=bool)], x[[True, False, True]], np.nonzero(n > 0), np.where(v > 0)
m.diagonal(), np.diagonal(x, 1, 0, 1), np.diagonal(m, -2), m.trace(), np.trace(n, 1), [*m], m * len(m)
x @ m, v @ x, n @ v, v @ v, m[0] @ m, n @ n.T, (n > 0) @ (n.T > 50), np.ones((2, 3), "f4") @ n, x[:, None] @ x.mT
np.dot(n, x), np.dot(v, v), np.dot(v, 2), np.inner(x, m), np.outer(v, m), np.tensordot(x, n, ([0, 1], [0, 1]))
np.einsum("bti,ij->jbt", x, m), np.einsum("...i,...i", x, x), np.einsum("ii", m), np.einsum("ii->i", m), np.einsum("Ba", n)
np.einsum("bti,t,bt,ii->b", x, v, n, m, optimize=True), np.einsum("bt->", n), np.einsum("i...,i->...", x, n[:, 0])
[np.convolve(v, m[0, :k], mode) for k in (3, 4) for mode in ("full", "same", "valid")], np.multiply.outer(v, m)
np.fft.rfft(x), np.fft.rfft(v, 12), np.fft.rfft(x, 5, 1, "ortho"), np.fft.rfft(n, axis=0), np.fft.fft(m, norm="forward")
np.fft.irfft(np.fft.rfft(x)), np.fft.irfft(np.fft.fft(x), 5), np.fft.irfft(m, 9, 0, "ortho"), np.fft.ifft(m + 1j * m.T)
z = np.fft.rfft(x); z * z, z / (z + 9), z * 2j, z * x[..., :3], 1 / (z + 9), z**2, z.conj() - 1, abs(z), np.angle(z[..., 1])
z = m + 1j; np.exp(z), np.log(z), z @ z, m @ z, z.mean(0), z.var(), z.T[1:], np.where(m > 0, z, 0), np.dot(z, z), z == z.T
z = v * 1j; np.pad(z, 1), np.concatenate([z, v]), z.cumsum(), z.astype(np.complex128), np.linalg.norm(z), v.imag, np.angle(v)
y = x; x += 1; x *= m[0]; np.tanh(x, out=x); y
y = x[1:, ::2]; y += 1; row = y[0]; x *= 2; row[0] = 5; x, y, row
x[:, 1:] += x[:, :-1]; x[0] = v[:, None]; x[-1, -1, -1] = 9; x[:, 9:] = 1; x[..., None, 1] = 2; x[:, 5:2] = 3; x
x[x > 1] = 0; x[n > 0] = -1; x[:, ::-2, 1] = 4; x[[0, 2], :, [1, 3]] = v; v[v > 0] *= 2; n[1:] = 2.7; x, v, n
s = v[0]; t = s; s += 1; y = v.copy(); y -= 1; w = v[[0, 1]]; w += 1; s, t, v, y, w
y = x.reshape(-1); y += 1; z = np.zeros_like(x); z[:, 2:4] = x.size; y, z
""".strip().splitlines()  # noqa: E501


def function_of(case):
    *statements, results = case.split("; ")
    source = textwrap.indent("\n".join([*statements, f"return [{results}]"]), " ")
    names = {"np": np, "sliding_window_view": sliding_window_view}
    exec(f"def case(x, m, v, n, i):\n{source}", names)
    return names["case"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[:40])
def test_fixed_sizes(case):
    check(function_of(case), arrays())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[:40])
def test_symbolic_sizes_compiled(case):
    function = function_of(case)
    program = traced(function, arrays(), {7: "T"}).compile()
    assert program.host_ops == []
    for feeds in (arrays(7), arrays(10)):
        assert_same(list(program.run(feeds).values()), on_plain_arrays(function, feeds))


_bounds = st.none() | st.integers(-7, 7)
_items = st.one_of(
    st.integers(-3, 2),
    st.builds(slice, _bounds, _bounds, st.sampled_from([None, 1, 2, -1, -3])),
    st.sampled_from([None, ...]),
    arrays_of.arrays(np.int64, st.sampled_from([(2,), (2, 1), (1,)]), elements=st.integers(-3, 2)),
)


@settings(max_examples=100)
@given(st.lists(_items, max_size=5).map(tuple), st.booleans())
def test_any_index(key, is_symbolic):
    def read_and_write(x):
        part = x[key] * 1
        x[key] = part * 2 + 1
        return part, x

    feeds, symbols = {"x": np.arange(180).reshape(3, 5, 4, 3)}, {5: "T"} if is_symbolic else None
    try:
        feeds["x"][key]
    except IndexError:
        with pytest.raises(rillet.Error):
            traced(read_and_write, feeds, symbols)
    else:
        check(read_and_write, feeds, symbols)


REFUSED = {
    "x if x.sum() > 0 else -x": "np.where",
    "max(v[0], v[1])": "np.maximum",
    "x if x.shape[1] == 7 else -x": "np.where",
    "[row for row in v]": "rillet.scan",
    "float(v[0])": "plain array or number",
    "np.asarray(x)": r"Write x for np.asarray\(x\)",
    "np.zeros(v.shape)": "np.zeros_like",
    "np.arange(v.shape[0])": "like=x",
    "np.arange(9)[i]": r"np.asarray\(table, like=x\)",
    "np.prod(x.shape)": "size T.*math.prod",
    "np.unique(x)": "np.unique.*opaque",
    "x.tobytes()": "tobytes.*opaque",
    "np.nextafter(x, 1)": "np.nextafter",
    "x.sum(where=x > 0)": "np.sum with where=",
    "x.sum(0, None, x)": "np.sum with these arguments",
    "np.add(x, 1, where=x > 0)": "Use np.where",
    "np.take(x, i, mode='wrap')": "mode=",
    "x.reshape(-1, order='F')": "order='F'",
    "np.pad(v, 1, 'mean')": "edge, reflect",
    "np.pad(v, 1, 'reflect', reflect_type='odd')": "reflect_type=",
    "np.fft.rfft(v)": "rillet.stft",
    "np.sin(v * 1j)": "complex",
    "x.squeeze()": "Give axis=",
    "v[: i[0, 0]]": "depends on data",
    "v[v]": "integers or bools",
    "n ** -1": "negative powers",
    "n += 0.5; n": "cannot be stored in place",
    "x + m[:3]  + m[:2, None]": "cannot broadcast",
    "y = np.zeros(4); y += m[0]; y": r"a = a \+ x",
    "y = x.T; y += 1; x * 2": "through another view",
    "y = x.T; x += 1; y * 2": "through another view",
    "x * np.ma.array([1, 2, 3, 4], mask=[0, 1, 0, 0])": "MaskedArray",
}


@pytest.mark.parametrize(("case", "advice"), REFUSED.items())
def test_refusals_say_what_to_write(case, advice):
    with pytest.raises(rillet.Error, match=rf"^<string>:\d: .*{advice}"):
        traced(function_of(case), arrays(), {7: "T"})
