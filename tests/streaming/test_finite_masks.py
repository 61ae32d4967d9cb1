"""A finite mask hides a frame only while the scores are small, which a stream checks."""

import numpy as np
import onnxruntime
import pytest
from stream_harness import assert_close, assert_same, joined, noise

import rillet

QUERY, KEY = noise(2, 8, 8) / 3
MASKS = {
    "added": lambda s, past, near, fill: s + np.where(past & near, np.float32(0), fill),
    "selected": lambda s, past, near, fill: np.where(past & near, s, fill),
    "two added": lambda s, past, near, fill: (
        s + np.where(past, np.float32(0), fill) + np.where(near, np.float32(0), fill)
    ),
    "scaled after": lambda s, past, near, fill: (s + (1 - (past & near).astype(np.float32)) * fill) * 1.5,
}


def attention(mask="added", fill=-1e4, ahead=0, before=lambda x: x, after=lambda y: y, scored=lambda s: s):
    def attend(x):
        x = before(x)
        position = np.arange(x.shape[0], like=x)
        age = position[:, None] - position
        scores = MASKS[mask](scored((x @ QUERY) @ (x @ KEY).T / 2), age >= -ahead, age < 3, np.float32(fill))
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        return {"y": after((shares / shares.sum(axis=1, keepdims=True)) @ np.tanh(x))}

    return attend


def pulsed(attend, size=None):
    return rillet.trace(attend, {"x": "T,8"}).pulse("T", size)


def streamed(program, clip):
    stream = program.stream()
    return joined([*(stream.push({"x": part}) for part in np.array_split(clip, 4)), stream.flush()], 0)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        *(({"mask": mask}, size) for mask, size in zip(MASKS, (1, 2, 3, 4), strict=True)),
        ({"ahead": 2, "fill": -1e9}, 3),
        ({"before": lambda x: np.pad(x, [(3, 1), (0, 0)], constant_values=0.5)}, 2),
        ({"before": lambda x: np.pad(x, [(3, 0), (0, 0)], "reflect")}, 1),
        ({"after": lambda y: y[: y.shape[0] // 2 * 2 : 2]}, 2),
        ({"after": lambda y: np.pad(y, [(3, 0), (0, 0)])[:-3], "ahead": 2}, 1),
    ],
)
def test_a_stream_is_right_or_refused_at_any_scale(options, size):
    attend = attention(**options)
    program, refused = pulsed(attend, size).compile(), 0
    assert_close(streamed(program, noise(21, 8) * 3), attend(noise(21, 8) * 3))
    for seed, gain in enumerate(np.geomspace(10, 1e11, 11, dtype=np.float32)):
        for loud in (slice(None), 0, 9, 20):
            clip = noise(21, 8, seed=seed)
            clip[loud] *= gain
            try:
                got = streamed(program, clip)
            except rillet.InputError:
                refused += 1
            else:
                assert_close(got, attend(clip))
    assert refused


def test_a_bias_from_the_data_is_checked_as_the_scores_are():
    def attend(x):
        position = np.arange(x.shape[0], like=x)
        scores = (x[:, :4] @ x[:, :4].T + np.cumsum(x[:, 7])) + np.where(position[:, None] >= position, 0, -1e4)
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        return {"y": ((shares / shares.sum(axis=1, keepdims=True)) @ np.tanh(x)).astype(np.float32)}

    program, clip = rillet.trace(attend, {"x": "T,8"}).pulse("T", max_length=32).compile(), noise(21, 8)
    assert_close(streamed(program, clip), attend(clip))
    clip[15, 7] = 2e4
    with pytest.raises(rillet.InputError, match="too large for its finite mask"):
        streamed(program, clip)


def test_a_deeper_mask_allows_larger_scores():
    attend, clip = attention(fill=-1e9), noise(21, 8) * 300
    assert_close(streamed(pulsed(attend).compile(), clip), attend(clip))


def test_capped_scores_never_outweigh_a_mask():
    attend, clip = attention(scored=lambda s: 30 * np.tanh(s / 30)), noise(21, 8) * 1e4
    assert_close(streamed(pulsed(attend).compile(), clip), attend(clip))


def test_minus_infinity_needs_no_check():
    stream = pulsed(attention(fill=-np.inf)).compile().stream()
    stream.push({"x": noise(5, 8) * 1e4})
    assert "state.peaks" not in stream.snapshot()


def test_a_refused_push_leaves_the_stream_as_it_was():
    attend, clip = attention(), noise(12, 8)
    stream = pulsed(attend).compile().stream()
    head, before = stream.push({"x": clip[:5]}), stream.snapshot()
    with pytest.raises(rillet.InputError, match=r'^"test_finite_masks.py:\d+": .*finite mask.*minus infinity.*down\.$'):
        stream.push({"x": np.concatenate([clip[5:8], clip[8:] * 1e4])})
    assert_same(stream.snapshot(), before)
    assert_close(joined([head, stream.push({"x": clip[5:]}), stream.flush()], 0), attend(clip))


def test_a_snapshot_without_peaks_restores():
    attend, clip = attention(), noise(12, 8)
    stream = pulsed(attend).compile().stream()
    head, snapshot = stream.push({"x": clip[:5]}), stream.snapshot()
    del snapshot["state.peaks"]
    snapshot["counts"][0] -= 1
    stream.reset()
    stream.restore(snapshot)
    assert_close(joined([head, stream.push({"x": clip[5:]}), stream.flush()], 0), attend(clip))


def test_a_saved_stream_checks_too(tmp_path):
    attend, clip = attention(), noise(4, 8)
    pulsed(attend, 4).save(path := tmp_path / "pulsed.onnx")
    session, program = onnxruntime.InferenceSession(path), rillet.load(path).compile()
    dtypes = {"tensor(float)": "f4", "tensor(double)": "f8", "tensor(int64)": "i8"}
    zeros = {x.name: np.zeros(x.shape, dtypes[x.type]) for x in session.get_inputs()}
    assert_close({"y": session.run(["y"], zeros | {"x": clip})[0]}, attend(clip))
    assert_close(streamed(program, clip), attend(clip))
    with pytest.raises(Exception, match="finite mask"):
        session.run(["y"], zeros | {"x": clip * 1000})
    with pytest.raises(rillet.InputError, match="finite mask"):
        streamed(program, clip * 1000)
