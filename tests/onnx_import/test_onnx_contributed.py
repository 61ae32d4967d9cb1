"""What onnxruntime's quantizer and optimiser write, its other operators, and ranks that the data decide."""

import numpy as np
import pytest
from onnx_harness import by_onnxruntime, check, check_fed, compare, fed, floats, ints, noise, parse

import rillet


def steps(*shape, dtype=np.int8, reach=60):
    return (np.random.default_rng(shape).integers(-reach, reach, shape) + 128 * (dtype == np.uint8)).astype(dtype)


@pytest.mark.parametrize(("per_channel", "dtype"), [(False, np.uint8), (True, np.int8)])
def test_dynamic_lstm(per_channel, dtype):
    """Rounding the input and the states as onnxruntime does is worth 1e-2 here."""
    layout = (2, 32) if per_channel else (2,)
    scales = [abs(noise(*layout, seed=seed)) * 0.005 + 0.002 for seed in (1, 2)]
    zero = np.full(layout, 0 if per_channel else 120, dtype)
    weights = [steps(2, 6, 32, dtype=dtype)], [steps(2, 8, 32, dtype=dtype)], [noise(2, 64)]
    states = None, noise(2, 3, 8), noise(2, 3, 8, seed=1), [noise(2, 24)]
    inputs = noise(5, 3, 6), *weights, *states, [scales[0]], [zero], [scales[1]], [zero]
    check_fed(
        "com.microsoft.DynamicQuantizeLSTM",
        *inputs,
        outputs=3,
        hidden_size=8,
        direction="bidirectional",
        tolerance=1e-4,
    )


@pytest.mark.parametrize("scale", [floats(0.01), abs(noise(36)) * 0.01], ids=["one scale", "each column"])
def test_quantized_attention(scale):
    inputs = steps(2, 5, 12, dtype=np.uint8), [steps(12, 36)], [noise(36)], [floats(0.02)], [scale], np.int32([5, 3])
    check_fed("com.microsoft.QAttention", *inputs, [np.uint8([125])], num_heads=3, tolerance=1e-4)


def test_operators_that_the_standard_has_taken_over():
    inputs = noise(2, 6, 5), [noise(6, 1, 3)], [noise(6)], noise(2, 6, 2)
    check_fed("com.microsoft.CausalConvWithState", *inputs, outputs=2, free=False, activation="silu", ndim=1)
    inputs = noise(2, 5, 16), noise(2, 5, 8, seed=1), noise(2, 5, 8)
    settings = {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": "linear", "state_window": 0}
    check_fed("com.microsoft.LinearAttention", *inputs, outputs=2, free=False, **settings)


@pytest.mark.parametrize("has_segments", [False, True])
def test_quantized_embeddings(has_segments):
    def five(make):
        return [[make(i)] if i != 2 or has_segments else None for i in range(5)]

    tokens, mask = np.int32([[3, 0, 8], [1, 1, 4]]), np.int32([[1, 1, 0], [1, 1, 1]])
    tables = five(lambda i: steps(*[(9, 8), (6, 8), (2, 8), (8,), (8,)][i], dtype=np.uint8))
    parameters = *five(lambda i: np.float32(0.01 * (i + 1))), *five(lambda i: np.uint8(120 + i))
    inputs = tokens, tokens % 2 if has_segments else None, *tables, mask, *parameters
    check_fed("com.microsoft.QEmbedLayerNormalization", *inputs, outputs=2)


@pytest.mark.parametrize("codebook", [0, 1])
def test_bitsandbytes_weights(codebook):
    weights = [steps(60, dtype=np.uint8, reach=128)], [abs(noise(8))]
    check_fed("com.microsoft.MatMulBnb4", noise(3, 24), *weights, K=24, N=5, block_size=16, quant_type=codebook)


def test_channels_last_layers():
    x, one = steps(2, 7, 6, 4, dtype=np.uint8), [np.float32(1)]
    check_fed("com.microsoft.NhwcMaxPool", x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0])
    operands = one, [np.uint8(128)], [steps(5, 4, 3, 3, reach=3)], one, [np.int8(0)], [np.float32(7)], [np.uint8(100)]
    for bias in [], [[np.int32([1, 2, 3, 4, 5])]]:
        check_fed("com.microsoft.QLinearConv", x, *operands, *bias, channels_last=1, pads=[1] * 4)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2, 2), (2, 3, 9, 9)])
def test_inverse(shape):
    """The largest elements are off the diagonal, which has zeros, so this needs pivoting."""
    size = shape[-1]
    x = noise(*shape) * (1 - np.eye(size, dtype=np.float32)) + 6 * np.roll(np.eye(size, dtype=np.float32), 1, 0)
    check_fed("com.microsoft.Inverse", x)


IMAGE = noise(2, 3, 6, 7)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("ImageScaler", [IMAGE], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Affine", [IMAGE], {"alpha": 2.0, "beta": 1.0}),
        ("Scale", [IMAGE], {"scale": 2.0}),
        ("ScaledTanh", [IMAGE], {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", [IMAGE], {"alpha": 2.0, "beta": 0.5}),
        ("Crop", [IMAGE], {"border": [1, 2, 3, 0]}),
        ("Crop", [IMAGE], {"border": [1, 2, 0, 0], "scale": [3, 4]}),
        ("DynamicSlice", [IMAGE, [ints(1)], [ints(-1)], [ints(2)]], {}),
        ("com.microsoft.CDist", [noise(5, 3), noise(4, 3)], {"metric": "euclidean"}),
        ("com.microsoft.Trilu", [IMAGE], {"upper": 0}),
        ("com.microsoft.GatherND", [IMAGE, [ints(1, 2)[None]]], {}),
        ("com.microsoft.GridSample", [IMAGE, noise(2, 4, 5, 2)], {"mode": "bilinear"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_operators(operator, inputs, attributes):
    check(*fed(operator, *inputs, opset=7, **attributes), compiled=False)


def test_a_file_for_one_processor_is_told_to_use_the_original(tmp_path):
    model = parse("net (float[1, 16, 8, 8] x) => (float[1, 16, 6, 6] y) { y = Conv(x, w) }", w=noise(16, 16, 3, 3))
    model.graph.node[0].domain = "com.microsoft.nchwc"
    with pytest.raises(rillet.LoadError, match=r"nchwc\.Conv.*original"):
        rillet.load(model)


def picking(nodes):
    return parse(
        f"""pick (float[N] x) => (float[] y, float[N] z) {{
            above = Greater(x, half)
            found = NonZero(above)
            places = Squeeze(found)
            z = Neg(x)
            chosen = Gather(z, places)
            {nodes}
        }}""".replace("float[] y", "y"),
        half=np.float32(0.5),
        flat=ints(-1),
        first=ints(0),
        table=noise(3, 9),
    )


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Reshape(chosen, flat)",
        "y = ReduceSum <keepdims = 0> (chosen)",
        "y = Mul(chosen, half)",
        "y = Unsqueeze(chosen, first)",
        "y = Gather <axis = 1> (table, places)",
        "shape = Shape(chosen) y = Size(shape)",
    ],
)
def test_a_squeeze_whose_rank_the_data_decide(nodes):
    program = rillet.load(model := picking(nodes)).compile()
    for x in floats(1, 0, 2, 3), floats(0, 0, 7), floats(0, 0), floats(4):
        compare(program.run({"x": x}).values(), by_onnxruntime(model, {"x": x}), 0, 0)
    assert not program.host_ops


@pytest.mark.parametrize("node", ["Mul(picked, z)", "CumSum(picked, first)"])
def test_branches_of_unlike_ranks_that_the_data_choose_between(node):
    """PyTorch's `squeeze(0)` of an axis whose size is not fixed."""
    model = parse(
        f"""g (float[N, 2] x) => (y) {{
            z = ReduceMax<keepdims=0>(x, first)  tops = ReduceMax<keepdims=0>(x, flat)  keep = Greater(tops, half)
            rows = Compress<axis=0>(x, keep)  count = Shape<end=1>(rows)  is_one = Equal(count, one)
            picked = If(is_one) <
                then_branch = t () => (a) {{ a = Squeeze(rows, first) }},
                else_branch = e () => (b) {{ b = Identity(rows) }}>
            r = {node}  y = Reshape(r, flat) }}""",
        half=np.float32(0.5),
        flat=ints(-1),
        first=ints(0),
        one=ints(1),
    )
    loaded = rillet.load(model)
    assert loaded.outputs["y"].shape is not None
    program = loaded.compile()
    for x in floats(1, 0, 2, 3, 0, 0), floats(0, 0, 7, 1), floats(4, 1):
        feeds = {"x": x.reshape(-1, 2)}
        compare(program.run(feeds).values(), by_onnxruntime(model, feeds), 0, 0)


def test_what_suits_only_one_rank_fails_only_the_other():
    program = rillet.load(picking("y = Transpose <perm = [0]> (chosen)")).compile()
    np.testing.assert_array_equal(program.run({"x": floats(1, 0, 2)})["y"].shape, [2])
    with pytest.raises(rillet.InputError, match="does not suit"):
        program.run({"x": floats(0, 2)})


def test_a_rank_that_nothing_settles_is_refused(tmp_path):
    with pytest.raises(rillet.LoadError, match="which axes have size 1"):
        rillet.load(
            picking("shape = Shape(chosen) twice = Concat <axis = 0> (shape, shape) y = ConstantOfShape(twice)"),
            inputs={"x": "200"},
        )
    with pytest.raises(rillet.Error, match="varies in rank"):
        rillet.load(picking("y = Abs(chosen)")).save(tmp_path / "saved.onnx")
