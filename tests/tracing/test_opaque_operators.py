"""Operators that run in Python, and `check_op`."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from custom_models import assert_close, normal, one_node, snake

import rillet


def same(x, **attributes):
    return x


def sorter():
    @rillet.op("acme::Sort", facts=lambda x: x, machine_ops=lambda x, *, axis: {"compares": x.size * 2})
    def sort(ctx, x, *, axis=-1):
        ctx.save(np.argsort(x, axis))
        return np.sort(x, axis)

    @sort.backward
    def _(ctx, grad, x, *, axis):
        return np.take_along_axis(grad, np.argsort(ctx.saved[0], axis), axis)

    return sort


def test_it_runs_on_the_host_and_has_a_cost():
    model, x = rillet.load(one_node("Sort<axis = 0>"), ops=[sorter()]), normal(5, 3)
    assert model.compile().host_ops == ["mine"]
    assert_close(model(x)["y"], np.sort(x, 0))
    assert str(model.recipe.core_graph.cost().compares) == "6*T"
    assert_close(sorter()(x), np.sort(x))
    rillet.check_op(sorter(), x)


def test_each_thread_and_each_step_gets_its_own_context():
    meeting = threading.Barrier(2, timeout=20)

    @rillet.op("acme::Noisy", facts=same)
    def noisy(ctx, x):
        ctx.mask = np.random.default_rng().uniform(1, 2, x.shape).astype(x.dtype)
        meeting.wait()
        return x * ctx.mask

    noisy.backward(lambda ctx, grad, x: grad * ctx.mask)
    model = rillet.trace(lambda x: {"y": rillet.scan(lambda h, row: (h, noisy(row)), None, x)[1]}, {"x": "T,3"})
    program, ones = model.vjp(["x"]).compile(), np.ones((4, 3), "f4")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(program.run, [{"x": ones, "grad.y": ones}] * 2)
    assert not np.allclose(first["y"], second["y"])
    for results in (first, second):
        assert_close(results["grad.x"], results["y"])


def test_no_context_outlives_its_run():
    contexts = weakref.WeakSet()

    @rillet.op("acme::Keep", facts=same)
    def keep(ctx, x):
        contexts.add(ctx)
        return x

    keep.backward(lambda ctx, grad, x: grad * (ctx in contexts))
    model, x = rillet.load(one_node("Keep"), ops=[keep]), normal(2, 3)
    gradient = model.vjp(["x"])
    assert_close(model(x)["y"], gradient(x, x)["grad.x"])
    assert not contexts


def test_changing_an_input_harms_nothing():
    @rillet.op("acme::Wipe", facts=lambda x: (x, rillet.Fact(np.int64, (x.shape[0] * 2,))))
    def wipe(x):
        x[...] = 0
        return x, np.arange(len(x) * 2)

    x = normal(4)
    zeros, counted, kept = rillet.trace(lambda x: (*wipe(x), x + 0), {"x": "T"})(x).values()
    assert (zeros.tolist(), counted.tolist()) == ([0] * 4, [*range(8)])
    assert_close(kept, normal(4))
    assert_close(x, normal(4))


def test_an_exception_arrives_with_the_nodes_name():
    program = rillet.load(
        one_node("Fail"), ops=[rillet.op("acme::Fail", facts=same)(lambda x: x[:, :] + 1 // (len(x) - 2))]
    )
    with pytest.raises(rillet.Error, match=r'"mine".*test_opaque_operators.py:\d+: ZeroDivisionError') as caught:
        program(normal(2, 3))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert_close(program(normal(3, 3))["y"], normal(3, 3) + 1)


@pytest.mark.parametrize("wrong", [lambda x: x.astype(float), lambda x: x[:1], lambda x: (x, x), lambda x: None])
def test_outputs_are_checked_against_the_facts(wrong):
    model = rillet.load(one_node("Wrong"), ops=[rillet.op("acme::Wrong", facts=same)(wrong)])
    with pytest.raises(rillet.Error, match=r'"mine": acme::Wrong gave .* facts say \[2,3,f32\]'):
        model(normal(2, 3))


def test_facts_validate_the_inputs():
    def only_vectors(x):
        raise ValueError(f"wants a vector, not {x}")

    with pytest.raises(rillet.ShapeError, match=r'"mine".*wants a vector, not T,3,f32'):
        rillet.load(one_node("Picky"), ops=[rillet.op("acme::Picky", facts=only_vectors)(same)])
    with pytest.raises(rillet.ShapeError, match="the size U, which no input has"):
        rillet.load(one_node("Picky"), ops=[rillet.op("acme::Picky", facts=lambda x: "U,f32")(same)])


def test_what_it_cannot_do_is_refused_by_name(tmp_path):
    model = rillet.load(one_node("Same"), ops=[rillet.op("acme::Same", facts=same)(same)])
    for attempt in (lambda: model.vjp(["x"]), lambda: model.pulse("T"), lambda: model.save(tmp_path / "no.onnx")):
        with pytest.raises(rillet.Error, match='"mine"'):
            attempt()


def test_check_op_passes_right_operators():
    rillet.check_op(snake, normal(2, 8, 30), np.abs(normal(8, 1)) + 0.5, eps=0.1)
    rillet.check_op(rillet.op("acme::Two")(lambda x, n: (x.sum() * n, x.argmax())), normal(3), 2)


def with_backward(forward, backward, **options):
    operator = rillet.op("acme::Checked", **options)(forward)
    operator.backward(backward)
    return operator


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (with_backward(lambda x: x * x, lambda grad, x: grad * x * 2.02), "gradient of input 0"),
        (with_backward(lambda x: x * x, lambda grad, x: x * 2), "gradient of input 0"),
        (with_backward(lambda x: x[::-1], lambda grad, x: grad, facts=same), "gradient of input 0"),
        (with_backward(lambda x: x * 2, lambda grad, x: grad * np.nan), "is nan"),
        (with_backward(lambda x: x * 2, lambda grad, x: None), "is 0"),
        (rillet.op("acme::Log")(lambda x: np.log(x)), "nan"),
        (rillet.op("acme::Lie", facts=same)(lambda x: x[1:]), "facts say"),
        (rillet.op("acme::Sly")(lambda x: x + isinstance(x, np.ndarray)), "when compiled"),
    ],
)
def test_check_op_catches(operator, message):
    with pytest.raises(AssertionError, match=message):
        rillet.check_op(operator, normal(6))
