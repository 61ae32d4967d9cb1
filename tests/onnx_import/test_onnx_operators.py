"""What the standard's node tests leave out: tails, old opsets, symbolic sizes and randomness."""

import numpy as np
import pytest
from onnx_harness import check, check_node, floats, ints, noise, parse, runs, single, typed

import rillet
from rillet.formats.common.reader import NeedsInputs

MAGNITUDES = np.geomspace(1e-20, 80, 200)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 2e-6), (np.float64, 1e-14)])
@pytest.mark.parametrize(
    ("operator", "exact"),
    [
        ("Softplus", lambda x: np.logaddexp(x, 0)),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x)),
        ("Atan", np.arctan),
        ("Asin", np.arcsin),
        ("Acos", np.arccos),
        ("Sinh", np.sinh),
        ("Cosh", np.cosh),
        ("Asinh", np.arcsinh),
        ("Acosh", np.arccosh),
        ("Atanh", np.arctanh),
    ],
)
def test_relative_accuracy_everywhere(operator, exact, dtype, rtol):
    x = np.concatenate([MAGNITUDES, -MAGNITUDES, [0, 1, -1, np.inf, -np.inf, np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        check_node(operator, x, expected=[exact(x.astype(float)).astype(dtype)], rtol=rtol, atol=0)


def test_early_opsets():
    x, row = noise(2, 3, 4), noise(3)
    check_node("Add", x, row, opset=6, broadcast=1, axis=1, expected=[x + row[:, None]])
    check_node("PRelu", x, row, opset=6, expected=[np.where(x < 0, x * row[:, None], x)])
    check_node("Reshape", x, opset=1, shape=[0, -1], consumed_inputs=[0], expected=[x.reshape(2, 12)])
    check_node("Cast", x, opset=1, to="INT32", expected=[x.astype(np.int32)])
    check_node("Clip", x, opset=7, min=0.0)
    check_node("Pad", x, opset=7, pads=[0, 1, -1, 0, 0, 2], value=3.0)
    check_node("Slice", x, opset=9, starts=[1, -3], ends=[9, -1], axes=[0, 2])
    check_node("Split", x, opset=11, axis=-1, split=[1, 3], outputs=2)
    check_node("ReduceSum", x, opset=11, axes=[0, -1], keepdims=0)
    check_node("Softmax", x, opset=11)
    check_node("BatchNormalization", x, *(noise(3, 4, seed=i) ** 2 for i in range(4)), opset=7, spatial=0)


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(1, -1, 1), (-2, 2**63 - 1, 1), (-1, -(2**63), -1), (-9, -(2**63), -1), (7, 0, -2), (3, 2, 1), (0, 10**9, 3)],
)
def test_slice_of_any_length(start, end, step):
    model = single("Slice", noise(5), ints(start), ints(end), ints(0), ints(step), free=[0])
    for length in (1, 2, 5, 12):
        check(model, {"x": noise(length)}, compiled=length == 5)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 2)]),
        ("...ij,...j->...i", [(2, 1, 3, 4), (1, 5, 4)]),
        ("iji,j->i", [(3, 2, 3), (2,)]),
        ("bA,c", [(2, 3), (4,)]),
        ("ij->", [(2, 3)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [noise(*shape) for shape in shapes]
    check_node("Einsum", *operands, equation=equation, expected=[np.einsum(equation, *operands)])


@pytest.mark.parametrize("x", [noise(3, 4, 2) > 0, np.zeros((2, 3), np.float32), floats(0, np.nan, 2)])
def test_nonzero(x):
    check_node("NonZero", x, free=[0], expected=[np.array(np.nonzero(x))])


def test_indexing_with_symbolic_sizes():
    x = noise(3, 4, 2)
    check_node("GatherND", x, ints([0, -1], [-2, 3]), free=[0, 1, 2])
    check_node("ScatterND", x, ints([0, -1], [-2, 3]), noise(2, 2), free=[0, 1], reduction="add")
    check_node("GatherElements", x, ints([[1], [-1]]), axis=1, free=[0, 1])
    check_node("ScatterElements", x, ints([[1], [-1]]), noise(1, 2, 1), axis=1, free=[0, 1])


@pytest.mark.parametrize("coordinates", [[0, 4], [1, -5], [3, 0]])
def test_a_coordinate_out_of_range_raises(coordinates):
    model = parse("g (float[3,4] x, int64[1,2] i) => (float[1] y) { y = GatherND(x, i) }")
    with pytest.raises(rillet.InputError, match=r'"y".*out of range'):
        rillet.load(model).compile().run({"x": noise(3, 4), "i": ints(coordinates)})


def test_shape_arithmetic_vanishes_even_through_floats():
    model = parse(
        """g (float[B,T] x) => (float[?,?] y) {
            shape = Shape(x)
            real = Cast<to=1>(shape)
            scaled = Mul(real, factors)
            whole = Floor(scaled)
            sizes = Cast<to=7>(whole)
            y = ConstantOfShape(sizes)
        }""",
        factors=floats(2, 0.5),
    )
    assert str(typed(model).outputs[0].fact) == "2*B,T//2,f32"
    check(model, {"x": noise(2, 7)})


@pytest.mark.parametrize("first", [3, 0, -1])
def test_reshape_to_a_size_from_data(first):
    model = parse(
        """g (float[6,2] x, float[N,1] data) => (float[?,?] y) {
            largest = ReduceMax<keepdims=0>(data, axis)
            first = Cast<to=7>(largest)
            shape = Concat<axis=0>(first, second)
            y = Reshape(x, shape)
        }""",
        axis=ints(0),
        second=ints(4 if first else -1),
    )
    check(model, {"x": noise(6, 2), "data": floats([first], [-7])})


@pytest.mark.parametrize(("start", "limit", "delta"), [(0, 5, 2), (5, 0, -2), (3, 3, 1), (4, 1, 1), (-3, 4, 7)])
def test_range_from_data(start, limit, delta):
    model = parse("g (int64 a, int64 b, int64 c) => (int64[?] y) { y = Range(a, b, c) }")
    check(model, {"a": np.array(start), "b": np.array(limit), "c": np.array(delta)})


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("g (float[N,1] x) => (float[?] y) { y = Squeeze(x) }", set()),
        ("g (float[N,1] x, int64[1] axes) => (float[?] y) { y = Squeeze(x, axes) }", {"axes"}),
        ("g (float[N,1] x, int64[1] a, int64[1] b) => (float[?] y) { s = Add(a, b) y = Reshape(x, s) }", {"a", "b"}),
    ],
)
def test_asks_for_what_it_needs(text, values):
    with pytest.raises(NeedsInputs, match='"y"') as need:
        typed(parse(text))
    assert need.value.values == values


def test_axes_that_depend_on_large_data_are_refused():
    model = parse("g (float[99] x) => (float[?] y) { axes = ArgMax(x) y = Unsqueeze(x, axes) }")
    with pytest.raises(rillet.LoadError, match=r'"y" needs to know its axes.*depends on the data'):
        rillet.load(model)


def test_sequences_resolve():
    model = parse(
        """g (float[N,3] x, int64 i) => (float[?,?] y, float[3] row) {
            rows = SplitToSequence<keepdims=0>(x)
            doubled = SequenceMap<body = f (float[3] r) => (float[3] d) { d = Add(r, r) }>(rows)
            fewer = SequenceErase(doubled)
            row = SequenceAt(rows, i)
            more = SequenceInsert(fewer, row, front)
            y = ConcatFromSequence<axis=1, new_axis=1>(more)
        }""",
        front=np.int64(0),
    )
    check(model, {"x": noise(4, 3), "i": np.array(-2)})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("operator", "attributes", "quartiles"),
    [
        ("RandomNormalLike", {"mean": 1.0, "scale": 2.0}, [-0.349, 1, 2.349]),
        ("RandomUniformLike", {"low": -1.0, "high": 3.0}, [0, 1, 2]),
    ],
)
def test_random_numbers_have_their_distribution(operator, attributes, quartiles, dtype):
    x = np.zeros(100_000, dtype)
    for (y,) in runs(single(operator, x, free=[0], seed=3.0, **attributes), {"x": x}):
        np.testing.assert_allclose(np.quantile(y, [0.25, 0.5, 0.75]), quartiles, atol=0.03)
        assert abs(np.corrcoef(y[1:], y[:-1])[0, 1]) < 0.01


def test_random_numbers_without_a_seed_are_always_new():
    model = parse("g (float[8] x) => (float[8] a, float[8] b) { a = RandomNormalLike(x) b = RandomNormalLike(x) }")
    drawn = [y.tobytes() for _ in range(2) for results in runs(model, {"x": noise(8)}) for y in results]
    assert len(set(drawn)) == len(drawn)
