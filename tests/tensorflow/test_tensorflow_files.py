"""Reading: forms of file, names, pruning, and what a graph implies of its inputs."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from graph_builder import FLOAT, STRING, Builder, normal

import rillet
from rillet.formats.common.solver import Facts, Solver
from rillet.formats.common.tf_dialect.registry import IMPORTERS
from rillet.formats.tensorflow import operators  # noqa: F401  (fills the table of importers)

SAVED = Path(__file__).parent / "recorded" / "two_signatures"


def dense_graph():
    g = Builder()
    g.Relu(g.MatMul(g.input("x", (-1, 3)), normal(3, 2), name="hidden", T=FLOAT), name="y")
    return g


def dense(x):
    return np.maximum(x @ normal(3, 2), 0)


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_binary_and_text_are_told_by_their_content(tmp_path, encoding):
    graph = dense_graph().graph
    text = f"# a comment\n{graph}".replace("\n", "\r\n")
    (tmp_path / "model").write_bytes(text.encode(encoding) if encoding else graph.SerializeToString())
    y = rillet.load(tmp_path / "model").recipe.evaluate({"x": normal(4, 3)})["y"]
    np.testing.assert_allclose(y, dense(normal(4, 3)), atol=1e-6)


def test_every_truncation_is_refused():
    content = dense_graph().graph.SerializeToString()
    for length in range(len(content) - 6):
        with pytest.raises(rillet.LoadError):
            rillet.load(content[:length], outputs=["y"])


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "rillet.formats.tensorflow.messages", raising=False)
    monkeypatch.delattr("rillet.formats.tensorflow.messages", raising=False)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    with pytest.raises(rillet.LoadError, match=r'pip install "\.\[tensorflow\]"'):
        dense_graph().load("hidden:0", "y")


@pytest.mark.parametrize("is_cached", [False, True])
def test_spellings(is_cached):
    if is_cached:
        dense_graph().load("y:0").compile()
    model = dense_graph().load("y:0")
    program = model.compile()
    assert (list(model.inputs), list(dense_graph().load("y").inputs)) == (["x:0"], ["x"])
    for name in ("x", "x:0"):
        np.testing.assert_allclose(program.run({name: normal(1, 3)})["y:0"], dense(normal(1, 3)), atol=1e-6)
    with pytest.raises(rillet.InputError, match="fed twice"):
        program.run({"x": normal(1, 3), "x:0": normal(1, 3)})


def test_a_cut_takes_its_dtype_from_the_node():
    assert str(dense_graph().load(hidden="N,2").inputs["hidden"]) == "N,2,f32"


def test_training_and_saving_are_pruned_and_are_not_outputs():
    g = dense_graph()
    g.ApplyAdam(g.ReluGrad("y", "hidden", name="gradients/y_grad"))
    g.SaveV2(g.input("file", (), STRING), "hidden")
    g.Shape("x")
    model = g.load()
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["y"])


def test_unknown_operators_are_listed_at_once():
    g = dense_graph()
    g.Odd(g.Svd(g.Odd("y", name="a"), name="b"), name="c")
    with pytest.raises(rillet.LoadError, match=r'Odd \(at "a" and 1 more\), Svd \(at "b"\).*outputs='):
        g.load("c")


def test_an_unknown_attribute_or_name_is_refused():
    g = dense_graph()
    g.Relu("y", name="z", slope=0.5)
    with pytest.raises(rillet.LoadError, match='"z": the attribute slope'):
        g.load("z")
    with pytest.raises(rillet.LoadError, match=r'no tensor "hiden".*Did you mean "hidden"'):
        g.load("hiden")


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[2] / "docs/reference/tensorflow.md").read_text()
    assert {name for name in IMPORTERS.versions if not name.startswith("_")} <= set(re.findall(r"\w+", manual))


def test_a_wav_decoder_becomes_the_inputs():
    g = Builder()
    g.Neg(g.DecodeWav(g.input("file", (), STRING), name="wav", desired_samples=8, desired_channels=1), name="y")
    assert {name: str(fact) for name, fact in g.load().inputs.items()} == {"wav": "8,1,f32"}


def test_weights_have_gradients():
    g = Builder()
    g.MatMul(g.input("x", (4, 3)), g.constant(normal(3, 2), name="w"), name="y")
    found = g.load().vjp(wrt=["w"]).recipe.evaluate({"x": normal(4, 3), "grad.y": normal(4, 2)})
    np.testing.assert_allclose(found["grad.w"], normal(4, 3).T @ normal(4, 2), atol=1e-5)


def test_signatures_and_their_keys():
    x = np.array([1, 2], np.float32)
    model = rillet.load(SAVED)
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["y"])
    for name in ("x", "serving_default_x", "serving_default_x:0"):
        assert model.recipe.evaluate({name: x})["y"].tolist() == [3, 10]
    assert rillet.load(SAVED, outputs=["shifted/y"]).recipe.evaluate({"x": x})["shifted/y"].tolist() == [4, 7]


@pytest.mark.parametrize("file", ["variables.index", "variables.data-00000-of-00001"])
def test_damaged_or_missing_variables_are_refused(tmp_path, file):
    path = Path(shutil.copytree(SAVED, tmp_path / "m")) / "variables" / file
    path.write_bytes(path.read_bytes()[:5])
    with pytest.raises(rillet.LoadError, match="variables folder is damaged"):
        rillet.load(tmp_path / "m")
    path.unlink()
    with pytest.raises(rillet.LoadError, match=f"{file}.*Keep the variables folder"):
        rillet.load(tmp_path / "m")


def test_a_shape_is_implied_backwards():
    g = Builder()
    image = g.ExpandDims(g.ExpandDims(g.Mul(g.Transpose(g.input("x", None), [1, 0]), 2.0), 0), -2)
    g.Conv2D(image, g.Identity(normal(3, 1, 40, 8)), strides=[1] * 4, padding="VALID", name="y")
    model = g.load()
    assert (str(model.inputs["x"]), str(model.outputs["y"])) == ("40,x[1],f32", "1,x[1]-2,1,8,f32")


def test_a_rank_is_implied_through_a_cycle():
    g = Builder()
    body = lambda i, x: (g.AddV2(i, 1), g.Tanh(x))  # noqa: E731
    _, last = g.loop("w", lambda i, _: g.Less(i, 3), body, [0, g.input("x", None)])
    g.MatMul(last, normal(3, 2), name="y")
    assert len(g.load("y").inputs["x"].shape) == 2


def test_a_conflict_names_both_nodes():
    g = Builder()
    x = g.input("x", None)
    g.AddV2(g.MatMul(x, normal(3, 2), name="narrow"), g.MatMul(x, normal(4, 2), name="wide"), name="y")
    with pytest.raises(rillet.ShapeError, match=r'(?=.*"narrow")(?=.*"wide")'):
        g.load()


def test_what_stays_unknown_is_settled_by_the_feeds_or_reported(tmp_path):
    g = Builder()
    g.Neg(g.input("x", None), name="y")
    assert g.load().compile().run({"x": normal(2, 1, 3)})["y"].shape == (2, 1, 3)
    with pytest.raises(rillet.Error, match=r'inputs=.*"x"'):
        g.load().save(tmp_path / "m.onnx")


def test_an_onnx_input_with_no_shape():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        g (float[] x) => (float[] y) <float[2,3,1] w = {1, 2, 3, 4, 5, 6}, int64[1] axes = {0}> {
            a = Relu(x)  b = Unsqueeze(a, axes)  c = Transpose<perm = [0, 2, 1]>(b)  y = Conv(c, w)
        }""")
    assert str(rillet.load(model).inputs["x"]) == "x[0],3,f32"


def test_a_sum_is_solved_for_any_of_its_terms():
    solver, (a, b, whole) = Solver(), map(Facts, "abc")
    solver.joined([a, b], whole, -1)
    solver.equal(a.rank, 2)
    for term, value in {whole[1]: 9, a[1]: 4, b[0]: 7}.items():
        solver.equal(term, value)
    solver.solve()
    assert [solver.fact(x).shape for x in (a, b, whole)] == [(7, 4), (7, 5), (7, 9)]


@pytest.mark.parametrize("attributes", [{"dtype": 3, "shape": (2,)}, {"dtype": FLOAT, "shape": "two"}])
def test_an_input_with_an_attribute_of_the_wrong_type_is_named(attributes):
    g = Builder()
    g.Neg(g.Placeholder(name="x", **attributes), name="y")
    with pytest.raises(rillet.LoadError, match='"x" is malformed'):
        g.load()
