"""Gradients through loops and branches."""

import numpy as np
import pytest
from gradient_harness import built, check, gradients, node, noise, parse
from hypothesis import given, settings
from hypothesis import strategies as st

import rillet
from rillet.graph.facts import F32, F64, I64
from rillet.ops import Einsum, Scan, constant
from rillet.ops import functions as f
from rillet.ops.bodies import branch, cumulative_sum, scan, while_loop
from rillet.ops.layers.indexing import flat_nonzero
from rillet.ops.layers.noise import uniform

GATES = {"RNN": 1, "GRU": 3, "GRU<linear_before_reset=1>": 3, "LSTM": 4}


def recurrent(kind, direction="forward", steps=4, batch=2, *, lengths=False, free=()):
    operator, _, attribute = kind.rstrip(">").partition("<")
    sides, width, states = 1 + (direction == "bidirectional"), 3 * GATES[kind], 1 + (operator == "LSTM")
    weights = [noise(sides, width, 2), noise(sides, width, 3), noise(sides, 2 * width)]
    more = [noise(sides, batch, 3, seed=i) for i in range(states)] + [noise(sides, 9)] * (operator == "LSTM")
    attributes = ", ".join(filter(None, [f'hidden_size=3, direction="{direction}"', attribute]))
    call = f"{operator}<{attributes}>(a, b, c, d, {'k' * lengths}, {', '.join('efg'[: len(more)])})"
    constants = {"k": np.arange(steps, steps - batch, -1, np.int32).clip(0)} if lengths else {}
    return node(call, noise(steps, batch, 2), *weights, *more, free=free, outputs=1 + states, **constants)


@pytest.mark.parametrize("kind", GATES)
@settings(max_examples=4)
@given(st.sampled_from(["forward", "reverse"]), st.integers(1, 3), st.integers(1, 2), st.booleans(), st.booleans())
def test_recurrent_layers(kind, direction, steps, batch, lengths, is_free):
    check(*recurrent(kind, direction, steps, batch, lengths=lengths, free=(0,) * is_free), compiled=False)


@pytest.mark.parametrize("kind", ["GRU<linear_before_reset=1>", "LSTM"])
def test_both_directions_natively(kind):
    check(*recurrent(kind, "bidirectional", 3, free=(0,)))


@pytest.mark.parametrize("kind", GATES)
def test_a_layer_runs_once_each_way_and_weight_gradients_stay_outside(kind):
    model, _ = recurrent(kind, batch=1, free=(0,))
    forward, backward = (
        step.op for step in model.vjp(["a", "b", "c"]).recipe.core_graph.nodes if isinstance(step.op, Scan)
    )
    assert (forward.reverse, backward.reverse) == (False, True)
    products = [[step for step in op.body.nodes if isinstance(step.op, Einsum)] for op in (forward, backward)]
    assert len(products[0]) == len(products[1])
    assert all(wire.size <= 12 for wire in backward.body.outputs)


def test_no_steps():
    check(*recurrent("GRU", steps=0, free=(0,)))


def test_second_derivatives_of_a_recurrence():
    model, feeds = recurrent("GRU", steps=3, batch=1)
    check(*check(model, feeds, ["a", "c"], compiled=False), ["a", "c"], prefix="grad2.", compiled=False)


def test_states_that_swap_count_and_pass_through():
    def run(x, a, b, gain):
        def step(carried, items):
            first, second, count, same = carried
            mixed = f.tanh(first * gain + items[0]) * count.astype(F64)
            return [second, mixed, count + 1, same], [first, items[0], gain, mixed, mixed, same * same]

        last, stacked = scan(step, [a, f.full([2], 0, F64), constant(1, I64), b], [x], reverse=True)
        return last + stacked

    check(*built(run, noise(5, 2), noise(2), noise(2, seed=1), noise(2, seed=2), symbols={5: "T"}))


def test_a_convolution_a_branch_and_a_scan_inside_a_scan():
    def run(x, w):
        def step(carried, items):
            y = f.convolve(carried[0] + items[0], w, pads=[(1, 1)])
            (y,) = branch(items[0].sum() > 0, lambda: [f.sin(y) * w.sum()], lambda: [y * 0.5])
            return [f.tanh(cumulative_sum(f.sin(y), 2))], []

        return scan(step, [f.full(x.shape[1:], 0, F64)], [x])[0]

    x = noise(4, 1, 2, 3)
    assert len(set(x.sum((1, 2, 3)) > 0)) == 2
    check(*built(run, x, noise(2, 2, 3) * 0.5))


def positives(x):
    return x.take(flat_nonzero(x > 0), 0)


def test_sizes_that_data_decide():
    check(*built(lambda x: f.sin(positives(x)), noise(9)))


def test_sizes_that_data_decide_at_each_step():
    def run(x, gain):
        return scan(lambda c, items: ([f.sin(positives(items[0]) * c[0] * gain).sum()], []), [gain], [x])[0]

    check(*built(run, noise(3, 6), np.array(0.7)))


def test_sizes_that_data_decide_in_a_branch():
    check(*built(lambda x: branch(x[0] < 9, lambda: [f.sin(positives(x)).sum()], lambda: [x[0]]), noise(6)))


def test_the_gradient_of_a_measured_output_must_have_its_shape():
    model, _ = built(positives, noise(3))
    with pytest.raises(rillet.InputError, match=r"grad\.y0.*shape of its output"):
        model.vjp(["a"]).compile().run({"a": np.array([1.0, -1, 1]), "grad.y0": np.ones(3)})


def test_noise_in_a_loop_is_the_same_on_the_way_back():
    def run(x):
        return scan(lambda _, items: ([], [items[0] * uniform([4], F32, None).astype(F64)]), [], [x])[1]

    model, feeds = built(run, np.ones((3, 4)))
    results = model.vjp(["a"]).compile().run(feeds | {"grad.y0": np.ones((3, 4))})
    assert np.unique(results["y0"]).size == 12
    np.testing.assert_array_equal(results["grad.a"], results["y0"])


@pytest.mark.parametrize("condition", [True, False])
def test_branches(condition):
    def run(x, w, unused, flag):
        return branch(flag, lambda: [cumulative_sum(x * w, 0) * x, w], lambda: [f.sin(x), w * w])

    check(*built(run, noise(4, 3), noise(3), noise(2), np.array(condition), symbols={4: "N"}))


@pytest.mark.parametrize("condition", [True, False])
def test_branches_of_different_sizes(condition):
    check(*built(lambda x, flag: branch(flag, lambda: [f.sin(x[:1])], lambda: [x * x]), noise(4), np.array(condition)))


def test_an_untaken_branch_does_no_harm():
    model, feeds = built(lambda x: branch(x > 0, lambda: [f.sqrt(x)], lambda: [x * 3]), np.array(-1.0))
    assert gradients(model, feeds) == [3]


@pytest.mark.parametrize("start", [0.3, 20.0])
def test_a_loop_that_data_end(start):
    def run(x, gain):
        def step(carried):
            grown = carried[1] * gain + f.sin(carried[1])
            return [grown.sum() < 10, grown]

        return while_loop(step, [x.sum() < 10, x])[1:]

    check(*built(run, np.array([start, 0.2]), np.array([1.5, 1.2])))


def test_an_onnx_loop_with_stacked_outputs():
    text = """g (double[2] a, double[2] b, int64 n) => (last, all) {
        last, all = Loop(n, , a) <body = step (int64 i, bool go, double[2] h) => (go_on, next, out) {
            go_on = Identity(go)  product = Mul(h, b)  next = Sin(product)  out = Mul(next, h)
        }>
    }"""
    check(rillet.load(parse(text)), {"a": noise(2), "b": noise(2, seed=1), "n": np.array(3)})


def test_what_cannot_be_run_backwards_is_named():
    growing = """g (double[1] a) => (y) {
        go = Constant<value = bool {1}>()
        [grow] y = Loop(, go, a) <body = step (int64 i, bool c, double[n] h) => (go_on, next) {
            next = Concat<axis=0>(h, h)  sum = ReduceSum<keepdims=0>(next)
            limit = Constant<value = double {9}>()  go_on = Less(sum, limit)
        }>
    }"""
    with pytest.raises(rillet.Error, match=r'"grow".*changes from step to step'):
        rillet.load(parse(growing)).vjp(["a"])
    model, _ = built(lambda x: branch(x > 0, lambda: [x * uniform([], F64, None)], lambda: [x]), np.array(1.0))
    with pytest.raises(rillet.Error, match="other random numbers"):
        model.vjp(["a"])


@pytest.mark.parametrize("piece", ["Identity(next)", "Compress(next, large)"])
def test_a_loop_that_fills_a_list_until_its_data_end_it(piece):
    text = f"""g (double[3] a, double[3] b) => (last, y) {{
        go = Constant<value = bool {{1}}>()  first = SequenceConstruct(b)
        last, all = Loop(, go, a, first) <body = step (int64 i, bool c, double[3] h, seq(double) s) => (on, next, t) {{
            square = Mul(b, b)  next = Add(h, square)  large = Greater(next, b)  piece = {piece}  sine = Sin(piece)
            t = SequenceInsert(s, sine)  sum = ReduceSum<keepdims=0>(next)  on = Less(sum, limit)
        }}>
        y = ConcatFromSequence<axis=0>(all)
    }}"""
    check(rillet.load(parse(text, limit=np.array(9.0))), {"a": np.array([-2.0, 0, 1]), "b": np.array([0.9, -1, 0.4])})
