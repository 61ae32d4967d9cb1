"""Traced operators in loaded models: fusing, streaming, gradients, the cache and saving."""

import inspect
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from custom_models import WEIGHTS, assert_close, normal, one_node, onnx_model, snake, streamed, vocoded, vocoder

import rillet
from rillet.codegen.ir.steps import Call
from rillet.codegen.options import Options
from rillet.driver import compiler
from rillet.driver.pipeline import generate
from rillet.target.host import host_target

X = normal(1, 4, 11)


def test_a_node_of_a_file_runs_and_streams():
    model = rillet.load(vocoder(), ops=[snake])
    assert model.compile().host_ops == []
    assert_close(model(X)["y"], vocoded(X))
    assert_close(np.concatenate([piece["y"] for piece in streamed(model, "x", X, 2)], 2), vocoded(X))


def test_it_joins_the_kernel_of_the_convolution():
    steps = generate(rillet.load(vocoder(), ops=[snake]).recipe.core_graph, Options(host_target(), 1)).program.steps
    kernels = [set(step.origins) for step in steps if isinstance(step, Call)]
    assert [origins for origins in kernels if "snake" in origins] == [{"conv", "snake"}]


def test_several_outputs_optional_inputs_and_attributes():
    @rillet.op("acme::Mix")
    def mix(x, scale=None, shift=None, axis=None, *, mode, taps=(1,)):
        assert (scale, mode, taps) == (None, "sum", [2, 3])
        return x + shift, x.sum(int(axis)) * taps[1]

    text = """g (float[T,3] x) => (float[T,3] a, float[T] b) { a, b = acme.Outer<how = "sum">(x, shift, axis) }
        <domain: "acme", opset_import: ["acme": 1]>
        Outer<how>(x, s, axis) => (a, b) { a, b = acme.Mix<mode: string = @how, taps = [2, 3]>(x, , s, axis) }"""
    results = rillet.load(onnx_model(text, shift=normal(3), axis=np.array(1)), ops=[mix])(x := normal(5, 3))
    assert_close(results["a"], x + normal(3))
    assert_close(results["b"], x.sum(1) * 3)


def test_gradients_are_derived_for_inputs_and_weights():
    grad, direction = normal(1, 8, 11, seed=3), normal(1, 8, 1, seed=4)
    found = rillet.load(vocoder(), ops=[snake]).vjp(["alpha"])({"x": X, "grad.y": grad})["grad.alpha"]
    c = rillet.conv(X.astype(float), WEIGHTS["w"], padding=[(2, 0)])
    ahead, behind = (snake(c, WEIGHTS["alpha"] + direction.astype(float) * step, eps=0.25) for step in (1e-6, -1e-6))
    assert np.sum(found * direction) == pytest.approx(np.sum((ahead - behind) * grad) / 2e-6, rel=1e-3)


def test_a_backward_of_its_own_is_used_and_summed_over_broadcast_axes():
    @rillet.op("acme::Round")
    def rounded(x, step):
        return np.round(x / step) * step

    @rounded.backward
    def _(grad, x, step):
        return grad, grad * 2

    model = rillet.trace(lambda x, s: {"y": rounded(x, s) * 3}, {"x": "T,3", "s": "3"}).vjp(["x", "s"])
    results = model({"x": normal(5, 3), "s": np.ones(3, "f4"), "grad.y": (grad := normal(5, 3, seed=1))})
    assert_close(results["grad.x"], grad * 3)
    assert_close(results["grad.s"], grad.sum(0) * 6)


def test_a_faulty_backward_troubles_only_gradients():
    double = rillet.op("acme::Double")(lambda x: x * 2)
    double.backward(lambda grad, x: np.unique(grad))
    model = rillet.load(one_node("Double"), ops=[double])
    assert_close(model(normal(2, 3))["y"], normal(2, 3) * 2)
    with pytest.raises(rillet.Error, match=r"test_custom_operators.py:\d+: .*np.unique"):
        model.vjp(["x"])


def test_sizes_from_data_complex_arguments_and_outer_tensors():
    positives = rillet.op("acme::Positives")(lambda x: x[x > 0])
    power = rillet.op("acme::Power")(lambda z: z.real**2 + z.imag**2)

    def function(x):
        shifted = rillet.op("acme::Shifted")(lambda y: y + x)
        return positives(x), positives(-x), power(np.fft.rfft(shifted(x * 2))), snake(x, 2)

    x = normal(5, 4)
    for y, expected in zip(rillet.trace(function, {"x": "T,4"})(x).values(), function(x), strict=True):
        assert_close(y, expected)


def test_an_input_that_an_operator_changes_cannot_be_read_again():
    @rillet.op("acme::Bump")
    def bump(x):
        x += 1
        return x

    assert_close(rillet.load(one_node("Bump"), ops=[bump])(normal(2, 3))["y"], normal(2, 3) + 1)
    with pytest.raises(rillet.LoadError, match="changed in place"):
        rillet.trace(lambda x: bump(x) + x, {"x": "3"})


def test_an_error_gives_the_node_and_the_users_line():
    @rillet.op("acme::Branchy")
    def branchy(x):
        return x if x.max() > 0 else -x

    line = inspect.currentframe().f_lineno - 2
    with pytest.raises(
        rillet.LoadError, match=rf'in "mine", {re.escape(__file__)}:{line}: .*np.where.*\n +return x if'
    ):
        rillet.load(one_node("Branchy"), ops=[branchy])


@pytest.mark.parametrize(
    ("node", "ops", "message"),
    [
        ("Snake", [snake, rillet.op("acme::Snake")(abs)], 'two operators are named "acme::Snake"'),
        ("Snake", snake, "must be a list"),
        ("Snake", [abs], "no operator"),
        ("Snake", [snake], r'"mine" does not suit .*alpha'),
        ("Abs<k = 1>", [rillet.op("acme::Abs")(lambda x: abs(x))], r'"mine" does not suit .*\'k\''),
        ("Other", [snake], "unsupported operators: acme.Other"),
        ("Snake", [], "unsupported operators: acme.Snake"),
    ],
)
def test_misuse_is_named(node, ops, message):
    with pytest.raises(rillet.LoadError, match=message):
        rillet.load(one_node(node), ops=ops)


GLOBAL_SHIFT = 0


def helper(x):
    return x + GLOBAL_SHIFT


@pytest.mark.parametrize("by_file", [True, False])
def test_the_cache_follows_closures_globals_and_helpers(by_file, monkeypatch):
    table, x, compiled, compile_anew = np.ones(3, "f4"), normal(2, 3), [], compiler.compile_graph
    monkeypatch.setattr(compiler, "compile_graph", lambda *given: compiled.append(1) or compile_anew(*given))
    scaled = rillet.op("acme::Scaled")(lambda x: helper(x * table))

    def load():
        if by_file:
            return rillet.load(one_node("Scaled"), ops=[scaled])
        return rillet.trace(lambda x: {"y": scaled(x)}, {"x": "T,3"})

    models = [(load(), x), (load(), x)]
    table[1] = 5
    models.append((load(), x * table))
    monkeypatch.setitem(globals(), "GLOBAL_SHIFT", 2)
    models.append((load(), x * table + 2))
    monkeypatch.setitem(globals(), "helper", np.abs)
    models.append((load(), abs(x * table)))
    for model, expected in models:
        assert_close(model(x)["y"], expected)
    assert len(compiled) == 4


def test_the_cache_follows_the_backward():
    double = rillet.op("acme::Double")(lambda x: x * 2)
    for factor in (2, 3):
        double.backward(lambda grad, x, factor=factor: grad * factor)
        results = rillet.load(one_node("Double"), ops=[double]).vjp(["x"])(normal(2, 3), normal(2, 3))
        assert_close(results["grad.x"], normal(2, 3) * factor)


def test_an_operator_whose_file_changed_after_loading_is_not_traced_again(tmp_path):
    (factor := tmp_path / "factor").write_text("2")
    scaled = rillet.op("acme::Snake")(lambda x, alpha, *, eps: x * alpha * int(factor.read_text()))
    model = rillet.load(vocoder(), ops=[scaled])
    factor.write_text("3")
    with pytest.raises(rillet.LoadError, match="has changed since"):
        model.vjp(["alpha"])


def saved(model, tmp_path):
    model.save(path := tmp_path / "saved.onnx")
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path), onnxruntime.InferenceSession(path), path


def test_it_is_saved_as_a_local_function(tmp_path):
    proto, session, path = saved(rillet.load(vocoder(), ops=[snake]), tmp_path)
    assert [(f.domain, f.name) for f in proto.functions] == [("acme", "Snake")]
    assert_close(session.run(None, {"x": X})[0], vocoded(X))
    for again in (rillet.load(path), rillet.load(path, ops=[snake])):
        assert_close(np.concatenate([piece["y"] for piece in streamed(again, "x", X, 2)], 2), vocoded(X))


def test_functions_are_shared_overloaded_and_nested(tmp_path):
    @rillet.op("Centre")
    def centre(x, unused=None, shift=0.0):
        return snake(x - x.mean(0), 2.0) + shift, np.cumsum(x, 0).reshape(-1)

    def function(x):
        a = snake(x, x * x + 1) + snake(x + 1, x * x + 2) + snake(x, x * x + 3, eps=0.5)
        _, stepped = rillet.scan(lambda h, row: (snake(h + row, 2.0),) * 2, 0, x)
        return a, stepped, *centre(x[::2], None, 1.0)

    proto, session, path = saved(rillet.trace(function, {"x": "T,3"}), tmp_path)
    assert sorted(f.name for f in proto.functions) == ["Centre", *["Snake"] * 4]
    for x in (normal(5, 3), normal(8, 3)):
        for ours, theirs, y in zip(
            rillet.load(path)(x).values(), session.run(None, {"x": x}), function(x), strict=True
        ):
            assert_close(ours, y)
            assert_close(theirs, y)
