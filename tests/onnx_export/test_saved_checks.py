"""A saved file fails for sizes that break what the import assumed."""

import numpy as np
import onnx
import onnx.parser
import onnx.reference
import pytest
from export_harness import noise, session

import rillet

DISTANCE = "d = Sub(a, b)  y = ReduceMean(d, first)  z = Neg(a)"
CASES = {
    "two symbols": ("float[M, 4] a, float[N, 4] b", DISTANCE),
    "one label": ("float[N, 4] a, float[N, 4] b", DISTANCE),
    "a fixed size": ("float[M, 4] a, float[N, 4] b", "d = Sub(a, five)  y = ReduceMean(d, first)  z = Neg(b)"),
    "in a branch": (
        "float[M, 4] a, float[N, 4] b",
        """z = Neg(a)  top = ReduceMax<keepdims = 0>(a)  positive = Greater(top, low)
        y = If<then_branch = t () => (float[1, 4] u) { d = Sub(a, b)  u = ReduceMean(d, first) },
               else_branch = e () => (float[1, 4] v) { v = ReduceMean(a, first) }>(positive)""",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_saved_file_is_right_or_fails(name, tmp_path):
    inputs, nodes = CASES[name]
    original = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 18]> g ({inputs}) => (float[1, 4] y, float[?, 4] z)
        <int64[1] first = {{0}}, float low = {{-99}}, float[5, 1] five = {{1, 2, 3, 4, 5}}> {{ {nodes} }}"""
    )
    rillet.load(original).save(path := tmp_path / "saved.onnx")
    saved = onnx.load(path)
    onnx.checker.check_model(saved, full_check=True)
    engines = [
        lambda feeds: session(saved).run(["y"], feeds)[0],
        lambda feeds: onnx.reference.ReferenceEvaluator(saved).run(["y"], feeds)[0],
        lambda feeds: rillet.load(path)(feeds)["y"],
        lambda feeds: (cut := rillet.load(path, outputs=["y"]))({name: feeds[name] for name in cut.inputs})["y"],
    ]
    for rows in ((5, 5), (1, 5), (5, 1)):
        feeds = {"a": noise(rows[0], 4), "b": noise(rows[1], 4, seed=1)}
        (wanted,) = onnx.reference.ReferenceEvaluator(original).run(["y"], feeds)
        for engine in engines:
            try:
                got = engine(feeds)
            except Exception:
                assert rows != (5, 5)
            else:
                np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_a_saved_stream_fails_for_a_clip_that_cannot_end_there(tmp_path):
    model = rillet.trace(lambda x: {"y": np.pad(x, (4, 0), "reflect")}, {"x": "T"})
    model.pulse("T", 8).save(path := tmp_path / "pulsed.onnx")
    runner = session(onnx.load(path))
    feeds = {x.name: np.zeros(x.shape, "f4" if "float" in x.type else "i8") for x in runner.get_inputs()}
    for length in (0, 6):
        runner.run(None, feeds | {"state.length": np.array(length)})
    with pytest.raises(Exception, match="too short"):
        runner.run(None, feeds | {"state.length": np.array(3)})
