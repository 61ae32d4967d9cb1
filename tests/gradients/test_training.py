"""`vjp` and weights as a user meets them."""

import json
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gradient_harness import built, check, gradients, node, noise, parse

import rillet
from benchmarks import gradients as benchmark
from rillet.driver.recipes import FromFile
from rillet.graph import Cost, Op
from rillet.ops import MiniOp, emit, pointwise
from rillet.ops import functions as f

ROOT = Path(__file__).parents[2]
WEIGHTS = {"w": noise(3, 2, 3), "scale": noise(3), "shift": noise(3, seed=1), "spread": noise(3) ** 2 + 1}
WEIGHTS = {name: x.astype(np.float32) for name, x in WEIGHTS.items()}
X = noise(1, 2, 6).astype(np.float32)


def network(**changes):
    text = """g (float[1,2,T] x, float[2] idle) => (y, best) {
        filtered = Conv<pads=[2,0]>(x, w)
        normal = BatchNormalization(filtered, scale, shift, shift, spread)
        gain = Constant<value = float[3,1] {1, 2, 3}>()
        two = Constant<value = float {2}>()
        square = Pow(normal, two)
        y = Mul(square, gain)
        best = ArgMax(y)
    }"""
    return parse(text, **WEIGHTS | changes)


FEEDS = {"x": X, "idle": np.ones(2, np.float32)}
SEEDED = FEEDS | {"grad.y": noise(1, 3, 6).astype(np.float32)}


def by_onnxruntime(source, feeds):
    session = onnxruntime.InferenceSession(source if isinstance(source, Path) else source.SerializeToString())
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_alike(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-4, err_msg=name)


def test_the_names_and_facts_that_vjp_adds():
    model = rillet.load(network()).vjp(["x", "w", "idle", "x"])
    assert list(model.inputs) == ["x", "idle", "grad.y"]
    assert list(model.outputs) == ["y", "best", "grad.x", "grad.w", "grad.idle"]
    assert (model.inputs["grad.y"], model.outputs["grad.x"]) == (model.outputs["y"], model.inputs["x"])
    assert not model(SEEDED)["grad.idle"].any()
    with pytest.raises(rillet.InputError, match=r"grad\.y"):
        model(SEEDED | {"grad.y": np.ones((1, 3, 5))})


@pytest.mark.parametrize("name", ["w", "shift"])
def test_a_weight_that_is_folded_away_has_a_gradient(name):
    """The loss is quadratic in each, so a wide central difference is exact."""
    direction = noise(*WEIGHTS[name].shape, seed=5).astype(np.float32)
    ends = [by_onnxruntime(network(**{name: WEIGHTS[name] + side * direction}), FEEDS)["y"] for side in (1, -1)]
    grad = rillet.load(network()).vjp([name]).recipe.evaluate(SEEDED)[f"grad.{name}"]
    assert np.vdot(grad, direction) == pytest.approx(np.vdot(ends[0] - ends[1], SEEDED["grad.y"]) / 2, rel=1e-4)


def test_weights_are_read_fed_and_set(tmp_path):
    model, new = rillet.load(network()), WEIGHTS["w"] * 2
    assert set(model.weights) == {*WEIGHTS, "gain"}
    np.testing.assert_array_equal(model.weights["w"], WEIGHTS["w"])
    with pytest.raises(ValueError, match="read-only"):
        model.weights["w"][...] = 0

    expected, fed = by_onnxruntime(network(w=new), FEEDS), model.weights_as_inputs(["w"])
    assert (list(fed.inputs), "w" in fed.weights) == (["x", "idle", "w"], False)
    assert_alike(fed(FEEDS | {"w": new}), expected)

    given = new.astype(np.float64)
    tuned = model.with_weights({"w": given})
    given[...] = 0
    np.testing.assert_array_equal(tuned.weights["w"], new)
    assert len(tuned.recipe.core_graph.nodes) == len(model.recipe.core_graph.nodes)
    tuned.save(tmp_path / "tuned.onnx")
    assert_alike(by_onnxruntime(tmp_path / "tuned.onnx", FEEDS), expected)
    assert_alike(tuned(FEEDS), expected)
    assert_alike(model(FEEDS), by_onnxruntime(network(), FEEDS))
    assert_alike(tuned.pulse("T").compile().stream().push(FEEDS), expected)


def test_the_steps_commute():
    model, new = rillet.load(network()), {"w": WEIGHTS["w"] * 2, "scale": WEIGHTS["scale"] + 1}
    expected = rillet.load(network(**new)).vjp(["w"]).recipe.evaluate(SEEDED)
    for variant in (
        model.with_weights(new).vjp(["w"]),
        model.vjp(["w"]).with_weights(new),
        model.weights_as_inputs(["w"]).vjp(["w"]).with_weights(new),
        model.with_weights({"w": WEIGHTS["w"] * 0}).with_weights(new).vjp(["w"]),
        model.with_weights(new | {"idle": FEEDS["idle"]}).weights_as_inputs(["idle"]).vjp(["w"]),
    ):
        assert_alike(variant.recipe.evaluate(SEEDED), expected)


def test_a_cached_gradient_needs_no_parsing(monkeypatch):
    expected = rillet.load(network()).vjp(["scale"])(SEEDED)
    monkeypatch.setattr(FromFile, "_opened", None)
    assert_alike(rillet.load(network()).vjp(["scale"])(SEEDED), expected)


def test_sizes_that_broadcast_only_when_run():
    model = rillet.load(parse("g (float[A] a, float[B] b) => (y) { p = Mul(a, b)  y = Mul(p, w) }", w=np.float32(2)))
    results = model.vjp(["a", "w"])({"a": [3.0], "b": [1.0, 2.0], "grad.y": [1.0, 1.0]})
    assert (results["grad.a"], results["grad.w"]) == ([6], 9)


def test_a_model_that_is_typed_only_when_it_runs():
    text = "g (float[2,2] x, int64[1] k) => (y, n) { p = Mul(x, w)  y = ReduceSum<keepdims=0>(p, k)  n = Size(y) }"
    model = rillet.load(parse(text, w=np.float32(3))).vjp(["x", "w"])
    feeds = {"x": [[1.0, 2], [3, 4]], "k": [1], "grad.y": [1.0, 10], "grad.n": 0}
    assert_alike(model(feeds), {"y": [9, 21], "n": 2, "grad.x": [[3, 3], [30, 30]], "grad.w": 73})
    assert model.with_weights({"w": 1.0})(feeds | {"k": [0]})["grad.x"].tolist() == [[1, 10], [1, 10]]
    with pytest.raises(rillet.InputError, match=r"grad\.y.*shape of its output"):
        model(feeds | {"grad.y": 1.0})


def test_a_saved_gradient_runs_in_onnxruntime(tmp_path):
    text = """g (float[T,1,2] x) => (y) {
        states = GRU<hidden_size=3, linear_before_reset=1>(x, w, r)
        filtered = Conv<strides=[1,2], pads=[0,1,0,1]>(states, k)
        pooled = MaxPool<kernel_shape=[1,2]>(filtered)
        y = Mish(pooled)
    }"""
    weights = {"w": noise(1, 9, 2), "r": noise(1, 9, 3), "k": noise(2, 1, 1, 3)}
    model = rillet.load(parse(text, **{name: np.float32(x) for name, x in weights.items()})).vjp(["x", *weights])
    feeds = {"x": np.float32(noise(4, 1, 2)), "grad.y": np.float32(noise(4, 2, 1, 1))}
    model.save(tmp_path / "gradient.onnx")
    assert_alike(by_onnxruntime(tmp_path / "gradient.onnx", feeds), model.recipe.evaluate(feeds))
    assert_alike(rillet.load(tmp_path / "gradient.onnx").recipe.evaluate(feeds), model.recipe.evaluate(feeds))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.vjp("x"), "list of names"),
        (lambda m: m.vjp([]), "needs the name"),
        (lambda m: m.vjp(["scales"]), 'no weight or input "scales". Did you mean "scale"'),
        (lambda m: m.vjp(["normal"]), "inner tensor"),
        (lambda m: m.pulse("T").vjp(["x"]), "before pulse"),
        (lambda m: m.pulse("T").with_weights({"w": WEIGHTS["w"]}), "before pulse"),
        (lambda m: m.weights_as_inputs(["x"]), "an input already"),
        (lambda m: m.with_weights([1]), "takes a dict"),
        (lambda m: m.with_weights({"w": np.ones((3, 2))}), r"expects \[3, 2, 3\]"),
        (lambda m: m.with_weights({"w": np.ones((3, 2, 3), int)}), "holds int64"),
        (lambda m: m.with_weights({"x": X}), "no fixed shape"),
        (lambda _: rillet.load(network(), outputs=["best"]).vjp(["x"]), "no float output"),
        (lambda _: node("Gather(a, b)", noise(2), np.array([0]))[0].vjp(["b"]), "int64, not floats"),
        (lambda _: node("Add(a, b)", noise(2), noise(2))[0].feedback({"y0": "b"}).vjp(["a"]), "with state"),
        (lambda _: node("Resize(a, , k)", noise(2, 2), k=np.float32([1, 2]))[0].vjp(["k"]), '"k" decides shapes'),
    ],
)
def test_refusals(call, message):
    with pytest.raises(rillet.Error, match=message):
        call(rillet.load(network()))


@dataclass(frozen=True)
class Triple(Op):
    def facts(self, inputs):
        return inputs

    def eval(self, inputs):
        return [inputs[0] * 3]


class TripleWithGradient(Triple):
    def backward(self, node, grads):
        return [grads[0] * 3]


def test_an_operator_brings_its_own_backward_or_is_named():
    check(*built(lambda x: f.sin(emit(TripleWithGradient(), x)), noise(3)), compiled=False)

    def run(a, b):
        with rillet.graph.scope.origin("/block/triple"):
            return emit(Triple(), a) * b

    model, feeds = built(run, noise(3), noise(3))
    check(model, feeds, ["b"], compiled=False)
    with pytest.raises(rillet.Error, match='"/block/triple": Triple has no gradient'):
        model.vjp(["a"])


def test_a_mini_op_without_a_derivative_is_differentiated_by_its_formula():
    mix = MiniOp("mix", lambda a, b: a * b + a, Cost(adds=1, muls=1), formula=lambda a, b: a * b + a)
    assert gradients(*built(lambda x: pointwise(mix, x, x), np.array(3.0))) == [7]


def test_fine_tuning_lowers_the_loss(capsys):
    runpy.run_path(str(ROOT / "examples" / "finetune.py"), run_name="__main__")
    printed = capsys.readouterr().out
    losses, (before, after) = re.findall(r"loss (\S+)", printed), re.findall(r"(\d+)%", printed)
    assert float(losses[-1]) < float(losses[0]) / 5
    assert int(before) < 50 < 95 < int(after)


def test_the_benchmark_checks_what_it_times(tmp_path, capsys, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(network().SerializeToString())
    (tmp_path / "case.json").write_text(json.dumps({"model": "model.onnx"}))
    tensors = {f"in:{name}": x for name, x in FEEDS.items()} | {"out:y": by_onnxruntime(network(), FEEDS)["y"]}
    np.savez(tmp_path / "io_0.npz", **tensors)
    monkeypatch.setattr(benchmark, "interleaved", lambda calls, rounds: {"forward": 1e-6, "both": 2e-6})
    assert benchmark.main([str(tmp_path), "--wrt", "x", "--wrt", "w"]) == 0
    assert "| x, w | 1 | 2 | 2.0 |" in capsys.readouterr().out
    model, seeds = rillet.load(network()), {"y": SEEDED["grad.y"]}
    assert (
        benchmark.directional_error(model, FEEDS, seeds, {"x": model.vjp(["x"]).recipe.evaluate(SEEDED)["grad.x"] * 2})
        > 0.01
    )
