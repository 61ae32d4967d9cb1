"""Each operator's gradient, on random shapes and attributes, against float64 central differences."""

import numpy as np
import pytest
from gradient_harness import built, check, gradients, node, noise
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rillet.ops import Einsum, Fourier, Scatter, emit
from rillet.ops import functions as f
from rillet.ops.layers.windowed import Sliding, pool

few = settings(max_examples=12)
many = settings(max_examples=30)
sometimes = st.integers(0, 7).map(lambda n: n == 3)
"""Whether to compile as well, which takes far longer than NumPy does."""

ANYWHERE = (
    "Abs Neg Exp Sin Cos Tanh Sigmoid Erf Floor Ceil Round Sign Atan Sinh Cosh Asinh Relu LeakyRelu Elu Selu Celu "
    "Softplus Softsign Mish Gelu HardSigmoid HardSwish ThresholdedRelu Reciprocal Shrink Identity"
)
WITHIN = {"Sqrt": (0.1, 9), "Log": (0.1, 9), "Acosh": (1.1, 9)} | dict.fromkeys(
    ["Asin", "Acos", "Atanh", "Tan"], (-0.9, 0.9)
)


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize("operator", [*ANYWHERE.split(), *WITHIN])
def test_functions_of_one_tensor(operator):
    x = np.random.default_rng(1).uniform(*WITHIN.get(operator, (-4, 4)), 12)
    check(*node(f"{operator}(a)", x), compiled=False)


@pytest.mark.parametrize(
    "operator", ["Softplus", "Mish", "Gelu", "Elu", "Atan", "Asin", "Acos", "Atanh", "Sinh", "Asinh", "Cosh", "Abs"]
)
def test_formulas_have_no_kink_at_zero(operator):
    check(*node(f"{operator}(a)", np.array([0.0, -0.0])), compiled=False)


@pytest.mark.parametrize("call", ["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "PRelu", "Mod<fmod=1>"])
@settings(max_examples=6)
@given(st.lists(st.sampled_from([(3, 3), (1, 2), (4, 1), (1, 1)]), max_size=3), st.integers(0, 2))
def test_broadcasting(call, sizes, dropped):
    a, b = noise(*(pair[0] for pair in sizes)), noise(*(pair[1] for pair in sizes[dropped:]), seed=1)
    check(*node(f"{call}(a, b)", np.asarray(abs(a)) + 0.2 if call == "Pow" else a, b), compiled=False)


@many
@given(st.integers(0, 7), st.none() | st.integers(-9, 9), st.none() | st.integers(-9, 9), st.integers(-3, 3), st.data())
def test_slices(length, start, stop, step, data):
    assume(step)
    symbols = data.draw(st.sampled_from([{}, {length: "T"}]))
    model, feeds = built(lambda x: x[:, start:stop:step], noise(8, length), symbols=symbols)
    check(model, feeds, compiled=data.draw(sometimes))


def test_slices_of_one_tensor_that_meet_leave_gaps_and_overlap():
    check(*built(lambda x: [x[:, :2] * x[:, 2:4], x[:, 5:], x[:, 1:6], x[1:], x[:, ::2]], noise(3, 8)))
    check(*built(lambda x: [x[:1], x[1:3], x[4:], x[:-1]], noise(8, 2), symbols={8: "T"}))


def test_views_and_joins():
    def shuffle(a, b):
        joined = f.concatenate([a.transpose([2, 0, 1]), b.broadcast_to((4, 5, 3)), a.reshape((4, 5, 3))], 1)
        return f.sin(joined).reshape((-1, 3))

    check(*built(shuffle, noise(5, 3, 4), noise(1, 3), symbols={5: "N"}))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@few
@given(st.integers(-1, 4), st.integers(-1, 4), st.sampled_from([{}, {7: "T"}]), sometimes)
def test_padding(mode, before, after, symbols, compiled):
    check(*built(lambda x: f.pad(x, 0, before, after, mode, 2), noise(7, 2), symbols=symbols), compiled=compiled)


@many
@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 3), st.sampled_from([{}, {13: "T"}]), sometimes)
def test_windows(size, stride, dilation, symbols, compiled):
    model, feeds = built(lambda x: x.windows(1, size, stride, dilation), noise(2, 13, 3), symbols=symbols)
    check(model, feeds, compiled=compiled)


def test_windows_of_symbolic_size():
    check(*built(lambda x, w: f.sin(x.windows(0, w.shape[0], 2)) * w, noise(11), noise(3), symbols={3: "K", 11: "T"}))


@st.composite
def convolutions(draw):
    rank, groups = draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 2, 3]))

    def each(low, high, count=rank):
        return [draw(st.integers(low, high)) for _ in range(count)]

    batch, depth, filters = each(1, 2, 3)
    kernel, strides, dilations, pads = each(1, 3), each(1, 3), each(1, 2), each(0, 3, 2 * rank)
    space = [(size - 1) * dilation + draw(st.integers(1, 5)) for size, dilation in zip(kernel, dilations, strict=True)]
    attributes = f"group={groups}, strides={strides}, dilations={dilations}"
    free = draw(st.sampled_from([(), (0,), (0, 2, 3)]))
    return noise(batch, groups * depth, *space), (groups, depth, filters, kernel), attributes, pads, free


@many
@given(convolutions(), st.booleans(), sometimes)
def test_convolutions(case, is_fixed, compiled):
    x, (groups, depth, filters, kernel), attributes, pads, free = case
    weights, call = noise(groups * filters, depth, *kernel, seed=1), f"Conv<{attributes}, pads={pads}>(a, c, b)"
    arrays = (x, noise(groups * filters), *([] if is_fixed else [weights]))
    model, _ = check(*node(call, *arrays, free=free, **{"c": weights} if is_fixed else {}), compiled=compiled)
    assert not any(isinstance(step.op, Scatter) for step in model.recipe.core_graph.nodes)


@settings(max_examples=25)
@given(convolutions(), sometimes)
def test_transposed_convolutions(case, compiled):
    x, (groups, depth, filters, kernel), attributes, pads, free = case
    pads = [min(pad, (size - 1) // 2) for pad, size in zip(pads, kernel * 2, strict=True)]
    call, weights = f"ConvTranspose<{attributes}, pads={pads}>(a, b, c)", noise(groups * depth, filters, *kernel)
    check(*node(call, x, weights, noise(groups * filters), free=free), compiled=compiled)


@pytest.mark.parametrize("attributes", ["pads=[2,2,2,2]", "strides=[2,1], group=2", "dilations=[2,2], group=8"])
def test_a_convolution_stores_nothing_for_each_tap(attributes):
    depth = 8 // int(attributes.partition("group=")[2] or 1)
    model, feeds = node(f"Conv<{attributes}>(a, b)", noise(1, 8, 20, 20), noise(8, depth, 5, 5))
    computed = [step.output for step in model.vjp(["a", "b"]).recipe.core_graph.nodes if "view" not in step.op.families]
    assert max(wire.size for wire in computed) < 3 * feeds["a"].size


def test_banded_products_whose_taps_and_positions_share_an_operand():
    def attend(q, k):
        return f.contract(q, "td", f.pad(k, 0, 2, 0).windows(0, 3), "tdw", "tw")

    check(*built(attend, noise(6, 4), noise(6, 4, seed=1), symbols={6: "T"}))


@pytest.mark.parametrize("combiner", ["add", "max", "min", "mul"])
@few
@given(st.lists(st.builds(Sliding, st.integers(2, 3), st.integers(1, 3), st.integers(1, 2), st.integers(0, 1)),
                min_size=2, max_size=2), st.sampled_from([{}, {7: "H", 6: "W"}]), sometimes)  # fmt: skip
def test_pools(combiner, slidings, symbols, compiled):
    check(*built(lambda x: pool(x, combiner, slidings), noise(1, 2, 7, 6), symbols=symbols), compiled=compiled)


@many
@given(st.data())
def test_contractions(data):
    sizes = {label: data.draw(st.sampled_from([1, 2, 3])) for label in "bmnkj"}
    left, right, result = (data.draw(st.permutations(labels)) for labels in ("bmkj", "bnkj", "bmn"))
    a, b = noise(*map(sizes.get, left)), noise(*map(sizes.get, right), seed=1)
    model, feeds = built(lambda a, b: f.contract(a, left, b, right, result), a, b, symbols={3: "N"})
    check(model, feeds, compiled=data.draw(sometimes))


def test_a_tensor_times_itself():
    model, _ = check(*built(lambda a: f.matmul(a, a) * a * a, noise(3, 3)))
    assert sum(isinstance(step.op, Einsum) for step in model.recipe.core_graph.nodes) == 3


@pytest.mark.parametrize("combiner", ["add", "mul", "max", "min"])
@few
@given(st.sets(st.integers(0, 2), min_size=1), st.sampled_from([{}, {3: "N"}]), sometimes)
def test_reductions(combiner, axes, symbols, compiled):
    check(*built(lambda x: x.reduce(combiner, axes), noise(2, 3, 2), symbols=symbols), compiled=compiled)


def test_ties_share_the_gradient():
    x = np.array([[1.0, 3, 3, 3], [0, 0, -1, -1]])
    (grad,) = gradients(*built(lambda x: [x.max(1), x.min(1)], x))
    np.testing.assert_allclose(grad, [[1, 1 / 3, 1 / 3, 1 / 3], [0.5, 0.5, 0.5, 0.5]])


def test_products_with_zeros_to_the_second_order():
    x = np.array([[2.0, 3, 5], [0, 3, 5], [0, 0, 5], [0, 0, 0]])
    check(*check(*built(lambda x: x.reduce("mul", 1), x)), prefix="grad2.")


@few
@given(st.integers(0, 2), st.lists(st.integers(1, 3), max_size=2), st.sampled_from([(), (0, 1, 2)]), sometimes)
def test_gathers_with_repeated_and_negative_indices(axis, shape, free, compiled):
    indices = np.random.default_rng(shape).integers(-2, 2, shape)
    check(*node(f"Gather<axis={axis}>(a, b)", noise(2, 3, 4), indices, free=free), compiled=compiled)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize("axis", [0, 1])
def test_scatters_with_repeated_indices(reduction, axis):
    updates = noise(3, 3, seed=1)
    updates[0, 0] = 0
    indices = ints([0, 2, 2], [0, -1, 1], [0, 0, 0])
    check(*node(f'ScatterElements<axis={axis}, reduction="{reduction}">(a, b, c)', noise(3, 3), indices, updates))


@few
@given(st.sampled_from([4, 5, 8]), st.integers(1, 4), st.integers(1, 2), st.booleans(), sometimes)
def test_fourier_transforms(length, bins, parts, inverse, compiled):
    check(*built(lambda x: emit(Fourier(bins, inverse), x), noise(3, length, parts)), compiled=compiled)


X = noise(2, 4, 5, 3)
CHANNELS = [noise(4, seed=1), noise(4, seed=2)]
LAYERS = [
    ("Softmax<axis=1>(a)", [X], {}),
    ("LogSoftmax(a)", [X], {}),
    ("LogSoftmax(a)", [np.array([[1.0, 1, 0], [2, 2, 2]])], {}),
    ("ReduceLogSumExp(a, k)", [X], {"k": ints(1, 2)}),
    ("ReduceL2(a, k)", [X], {"k": ints(1)}),
    ("ReduceMean(a, k)", [X], {"k": ints(0, 3)}),
    ("BatchNormalization(a, b, c, d, e)", [X, *CHANNELS, noise(4), noise(4) ** 2 + 0.5], {}),
    ("InstanceNormalization(a, b, c)", [X, *CHANNELS], {}),
    ("LayerNormalization(a, b, c)", [X, noise(3), noise(3, seed=1)], {}),
    ("LpNormalization<axis=1>(a)", [X], {}),
    ("LRN<size=3, alpha=0.5>(a)", [X], {}),
    ("AveragePool<kernel_shape=[3,2], pads=[1,0,1,1], strides=[2,1], ceil_mode=1>(a)", [X], {}),
    ("MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(a)", [X], {}),
    ("GlobalMaxPool(a)", [X], {}),
    ('Resize<mode="nearest">(a, , k)', [X], {"k": np.array([1, 1, 2, 3], np.float32)}),
    ('Resize<mode="linear">(a, , k)', [X], {"k": np.array([1, 1, 2, 1.5], np.float32)}),
    ('Resize<mode="cubic", coordinate_transformation_mode="align_corners">(a, , , k)', [X], {"k": ints(2, 4, 3, 7)}),
    ("CumSum(a, k)", [X], {"k": np.array(2)}),
    ("CumSum<exclusive=1, reverse=1>(a, k)", [X], {"k": np.array(0)}),
    ("GatherElements<axis=1>(a, b)", [noise(2, 3), ints([0, 0, 2, 0], [1, -1, 1, 1])], {}),
    ("GatherND(a, b)", [X, ints([0, 1], [1, 3], [0, 1])], {}),
    ("ScatterND(a, b, c)", [X, ints([0, 1], [1, 3]), noise(2, 5, 3)], {}),
    ("Tile(a, k)", [X], {"k": ints(2, 1, 1, 3)}),
    ("DepthToSpace<blocksize=2>(a)", [X], {}),
    ('GridSample<padding_mode="border">(a, b)', [X, noise(2, 2, 2, 2) * 0.6], {}),
    ("Trilu(a)", [X], {}),
    ("Clip(a, b, c)", [X, np.array(-0.5), np.array(0.7)], {}),
    ("Where(b, a, c)", [X, noise(5, 1) > 0, noise(3)], {}),
    ("Gemm<transB=1, alpha=0.5>(a, b, c)", [noise(2, 3), noise(4, 3), noise(4)], {}),
    ("STFT(a, k, b)", [noise(2, 21, 1), noise(8)], {"k": np.array(3)}),
    ("DFT<inverse=1>(a)", [noise(2, 6, 2)], {}),
]


@pytest.mark.parametrize(("call", "arrays", "constants"), LAYERS, ids=[call for call, _, _ in LAYERS])
def test_layers(call, arrays, constants):
    check(*node(call, *arrays, **constants), compiled=False)
    free, compiled = (0, 2) if arrays[0] is X else (0,), call.startswith(("Layer", "MaxPool", "Resize", "STFT", "Cum"))
    check(*node(call, *arrays, free=free, **constants), compiled=compiled)


def test_the_largest_few():
    check(*node("TopK(a, k)", noise(2, 6), k=ints(3), outputs=2), compiled=False)


@pytest.mark.parametrize(
    ("call", "arrays"),
    [
        ("Conv<strides=[2], pads=[1,1]>(a, b)", [noise(2, 2, 7), noise(3, 2, 3)]),
        ("LayerNormalization(a, b)", [noise(2, 4), noise(4)]),
        ("Softmax(a)", [noise(2, 4)]),
        ("Mish(a)", [noise(9)]),
        ("Pow(a, b)", [noise(4) ** 2 + 1, noise(4)]),
    ],
)
def test_second_derivatives(call, arrays):
    check(*check(*node(call, *arrays), compiled=False), prefix="grad2.")


def test_the_gradient_by_an_incoming_gradient_of_zero():
    """This is how two reverse passes give a forward derivative."""
    model, feeds = built(lambda x: f.where(x > 1, f.log(x), f.sqrt(x)), np.array([0.25, 4]))
    check(model.vjp(["a"]), feeds | {"grad.y0": np.zeros(2)}, ["grad.y0"], prefix="grad2.")
