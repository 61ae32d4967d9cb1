"""TopK, Unique and NonMaxSuppression, with ties, at lengths on both sides of each change of method."""

import numpy as np
import pytest
from onnx_harness import by_onnxruntime, check_fed, compare, fed, ints, noise

import rillet


def with_ties(*shape, dtype=np.float32):
    return (noise(*shape) * 20).round().astype(np.int64).astype(dtype)


def by_stable_sort(x, k, axis, largest):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    positions = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    return [np.take_along_axis(x, positions, axis), positions]


@pytest.mark.parametrize(
    ("shape", "k", "axis", "dtype", "largest"),
    [
        ((3, 50_001), 5, 1, np.float32, 1),
        ((1001, 3), 1, 0, np.float32, 0),
        ((2, 777), 777, -1, np.float64, 0),
        ((5, 40, 3), 7, 1, np.float16, 1),
        ((1000,), 30, 0, np.uint8, 0),
        ((300,), 200, 0, np.uint64, 1),
        ((4, 9), 0, 1, np.int64, 1),
    ],
)
def test_top_k(shape, k, axis, dtype, largest):
    x = with_ties(*shape, dtype=dtype)
    if x.dtype.kind == "f":
        x.flat[[3, 4, 17, 30, 31]] = [np.inf, np.nan, -np.inf, np.nan, np.inf]
    expected = by_stable_sort(x, k, axis, largest)
    check_fed("TopK", x, [ints(k)], outputs=2, axis=axis, largest=largest, free=False, expected=expected)


def test_one_program_takes_any_length_and_k(tmp_path):
    model, _ = fed("TopK", noise(2, 3), ints(1), outputs=2)
    program = rillet.load(model).compile()
    rillet.load(model).save(tmp_path / "saved.onnx")
    saved = type(model).FromString((tmp_path / "saved.onnx").read_bytes())
    for length, k in [(1, 1), (2, 2), (5, 0), (31, 31), (33, 2), (64, 3), (257, 256), (2049, 40), (3000, 3000)]:
        feeds = {"x0": with_ties(2, length), "x1": ints(k)}
        expected = by_stable_sort(feeds["x0"], k, 1, True)
        compare(program.run(feeds).values(), expected, 0, 0)
        if k == 40:
            compare(by_onnxruntime(saved, feeds), expected, 0, 0)
    with pytest.raises(rillet.InputError, match="fewer elements"):
        program.run({"x0": noise(2, 3), "x1": ints(4)})


def test_top_k_streams_frame_by_frame():
    x = with_ties(9, 300)
    model = rillet.load(fed("TopK", x, [ints(4)], outputs=2, free=False)[0], inputs={"x0": "T,300"})
    stream = model.pulse("T").compile().stream()
    frames = [list(stream.step({"x0": frame[None]}).values()) for frame in x]
    compare(map(np.concatenate, zip(*frames, strict=True)), by_stable_sort(x, 4, 1, True), 0, 0)


@pytest.mark.parametrize(("axis", "order"), [(None, 0), (1, 1), (-2, 0)])
def test_unique(axis, order):
    x = (noise(2, 300, 2) * 1.5).round() + 0
    check_fed("Unique", x, outputs=4, axis=axis, sorted=order)


def test_unique_of_nothing_and_of_nans():
    program = rillet.load(fed("Unique", noise(3), outputs=4)[0]).compile()
    for x in (noise(0), np.array([np.nan, 1, np.inf, np.nan, 1], np.float32)):
        compare(program.run({"x0": x}).values(), np.unique(x, True, True, True), 0, 0)


@pytest.mark.parametrize(("centred", "most", "least"), [(0, [ints(7)], 1.0), (1, ints(2**62), None), (0, ints(9), 9.0)])
def test_non_max_suppression(centred, most, least):
    boxes, scores = abs(noise(2, 90, 4)), (noise(2, 3, 90) * 4).round() / 4
    scores[0, 1] = -1
    check_fed(
        "NonMaxSuppression", boxes, scores, most, np.float32(0.3), least and np.float32(least), center_point_box=centred
    )
