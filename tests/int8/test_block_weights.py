"""Weights of 4 bits, in blocks."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from int8_harness import by_onnxruntime, codes, noise, operators, parse, relative_error

import rillet
from rillet.codegen.options import Options
from rillet.driver.pipeline import generate
from rillet.ops import Constant
from rillet.target.host import runnable_targets


def product(depth, filters, size, level=0, zeros=None, bits=4, rows="M", kind="float"):
    blocks, dtype = -(-depth // size), np.float16 if kind == "float16" else np.float32
    points = {
        "packed": {"z": codes(filters, -(-blocks * bits // 8))},
        "float": {"z": (noise(filters, blocks, seed=1) + 8).astype(dtype)},
    }
    return parse(
        f"""g ({kind}[{rows},{depth}] x) => ({kind}[{rows},{filters}] y) {{
            y = com.microsoft.MatMulNBits<K={depth}, N={filters}, bits={bits}, block_size={size},
                accuracy_level={level}>(x, b, s, {"z" * bool(zeros)}, , c) }}""",
        b=codes(filters, blocks, size * bits // 8),
        s=noise(filters, blocks).astype(dtype),
        c=noise(filters).astype(dtype),
        **points.get(zeros, {}),
    )


def stored_bytes(model, target=None):
    """Of the weights that compiled and exported code reads."""
    return generate(model.recipe.core_graph, Options(target or next(iter(runnable_targets().values())))).weights.nbytes


def graph_bytes(model):
    return sum(op.value.nbytes for op in operators(model) if isinstance(op, Constant))


@pytest.mark.parametrize(
    "source",
    [
        (80, 37, 32, 4),
        (256, 70, 128, 4, "packed"),
        (48, 3, 16, 0, "packed"),
        (64, 33, 64, 1, "float"),
        (96, 1, 32, 4),
        (80, 24, 32, 0, "packed", 2),
    ],
)
def test_products_agree_with_onnxruntime_also_when_saved(source, tmp_path):
    source = product(*source)
    model = rillet.load(source)
    model.save(path := tmp_path / "saved.onnx")
    onnx.checker.check_model(path)
    for rows in (1, 3, 13):
        feeds = {"x": noise(rows, model.inputs["x"].shape[1])}
        wanted = by_onnxruntime(source, feeds)["y"]
        for results in (model(feeds), by_onnxruntime(path, feeds), rillet.load(path).recipe.evaluate(feeds)):
            assert relative_error(results["y"], wanted) < 1e-5


@pytest.mark.parametrize("level", [0, 4])
def test_weights_take_four_bits_on_every_target(level):
    model, bits = rillet.load(product(512, 256, 64, level)), 4 + 32 / 64
    for size in (graph_bytes(model), *(stored_bytes(model, target) for target in runnable_targets().values())):
        assert size < 1.03 * 512 * 256 * bits / 8


def test_float16_scales_stay_that_small():
    model, feeds = rillet.load(source := product(512, 64, 32, kind="float16")), {"x": noise(3, 512).astype("f2")}
    assert relative_error(model(feeds)["y"], by_onnxruntime(source, feeds)["y"].astype(float)) < 2e-3
    if (target := next(iter(runnable_targets().values()))).converts_float16:
        assert stored_bytes(model, target) < 1.03 * 512 * 64 * 4.5 / 8


def test_rounded_activations_keep_zeros_extremes_and_nan():
    source, x = product(64, 20, 32, 4), noise(7, 64)
    x[0], x[1, :32], x[2], x[3] = 0, 0, x[2] * 1e30, x[3] * 1e-38
    wanted = by_onnxruntime(source, {"x": x[:3]})["y"]
    x[4, 5], x[5, 40] = np.nan, np.inf
    y = rillet.load(source)(x)["y"]
    assert all(relative_error(y[row], wanted[row].astype(float)) < 1e-5 for row in range(3))
    np.testing.assert_array_equal(y[3], y[0])
    assert np.isfinite(y).any(1).tolist() == [True] * 4 + [False] * 2 + [True]


def test_a_projection_that_is_left_out_gives_its_bias():
    source = product(64, 20, 32)
    source.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.zeros((0, 2, 16), np.uint8), "b"))
    np.testing.assert_array_equal(rillet.load(source)(noise(2, 64))["y"], [noise(20)] * 2)


@pytest.mark.parametrize(
    ("depth", "size", "kind", "zeros", "axis", "scale_kind"),
    [
        (256, 32, "int4", False, 0, "float"),
        (250, 64, "uint4", True, 1, "float"),
        (288, 96, "int4", True, 0, "float"),
        (250, 31, "uint4", False, 0, "float"),
        (256, 64, "int4", False, 0, "float16"),
    ],
)
def test_weights_dequantized_in_blocks(depth, size, kind, zeros, axis, scale_kind):
    low, blocks = -8 * (kind == "int4"), -(-depth // size)
    dtype = np.float16 if scale_kind == "float16" else np.float32
    steps, points = (codes(count, 64).astype(int) % 16 + low for count in (depth, blocks))
    scales = noise(blocks, 64).astype(dtype)
    stored = {"w": steps.astype(getattr(ml_dtypes, kind)), "s": scales}
    stored |= {"z": points.astype(stored["w"].dtype)} if zeros else {}
    source = parse(
        f"""g ({scale_kind}[M,{depth}] x) => ({scale_kind}[M,64] y) {{
            d = DequantizeLinear<axis={axis}, block_size={size}>({", ".join(stored)})
            y = Gemm<transB={axis}>(x, d) }}""",
        21,
        **{name: x.T if axis else x for name, x in stored.items()},
    )
    model, x = rillet.load(source), noise(7, depth).astype(dtype)
    weights = (steps - zeros * points.repeat(size, 0)[:depth]) * scales.repeat(size, 0)[:depth].astype(float)
    assert relative_error(model(x)["y"], x @ weights) < (1e-3 if dtype == np.float16 else 1e-6)
    assert stored_bytes(model) < 0.75 * steps.size


@pytest.mark.parametrize(
    ("kind", "shape", "bits", "zeros", "axis", "blocked"),
    [
        ("uint8", (300, 24), 4, True, 0, 1),
        ("uint8", (300, 2, 10), 2, False, 0, 2),
        ("uint8", (300, 40), 8, True, 0, 1),
        ("int4", (300, 41), 4, False, 0, 1),
        ("uint4", (40, 300, 6), 4, True, 1, 0),
        ("int4", (300, 48), 4, True, 0, 0),
        ("uint4", (40, 300), 4, False, 1, 0),
    ],
)
def test_rows_of_a_table(kind, shape, bits, zeros, axis, blocked, tmp_path):
    per_byte, sizes = 8 // bits if kind == "uint8" else 1, list(shape)
    sizes[blocked] = -(-shape[blocked] * per_byte // 16)

    def numbers(*shape):
        return codes(*shape) if kind == "uint8" else (codes(*shape) % 16).view(getattr(ml_dtypes, kind))

    source = parse(
        f"""g (int32[2,T] ids) => (float[{",".join("?" * (len(shape) + 1))}] y) {{
            y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16, gather_axis={axis},
                quantize_axis={blocked}>(table, ids, s{", z" * zeros}) }}""",
        table=numbers(*shape),
        s=noise(*sizes),
        **({"z": numbers(*sizes[:-1], -(-sizes[-1] // per_byte))} if zeros else {}),
    )
    model, feeds = rillet.load(source), {"ids": np.int32([[0, 299, -1, 17], [-300, 300, -301, 17]])}
    program, wanted = model.compile(), by_onnxruntime(source, feeds)["y"]
    assert not program.host_ops
    np.testing.assert_array_equal(program.run(feeds)["y"], wanted)
    assert stored_bytes(model) < 1.1 * source.ByteSize()
    model.save(tmp_path / "saved.onnx")
    np.testing.assert_array_equal(by_onnxruntime(tmp_path / "saved.onnx", feeds)["y"], wanted)


def test_products_stream_and_differentiate():
    source, x = product(64, 48, 32, 4, "packed", rows="1,T"), noise(1, 9, 64)
    model, wanted = rillet.load(source), by_onnxruntime(source, {"x": x})["y"]
    assert relative_error(model.pulse("T").compile().stream().push({"x": x})["y"], wanted) < 1e-5
    weights = by_onnxruntime(product(64, 48, 32, 0, "packed"), {"x": np.eye(64, dtype="f4")})["y"] - noise(48)
    grads = model.vjp(["x"])({"x": x, "grad.y": wanted})
    assert relative_error(grads["grad.x"], wanted @ weights.T) < 1e-5


def language_model():
    return parse(
        """g (int64[1,T] ids) => (float[1,T,40] y) {
            e = Gather(table, ids)  h = MatMul(e, up)  r = Relu(h)
            t = Transpose<perm=[0,2,1]>(r)  c = Conv<pads=[2,0]>(t, taps)  u = Transpose<perm=[0,2,1]>(c)
            p = MatMul(u, down)  y = Add(p, bias) }""",
        table=noise(1024, 72),
        up=noise(72, 128, scale=0.1),
        taps=noise(64, 128, 3, scale=0.05),
        down=noise(64, 40, scale=0.1),
        bias=noise(40),
    )


@pytest.mark.parametrize(("activations", "size"), [("auto", 32), ("float", 16)])
def test_quantizing_to_four_bits(activations, size, tmp_path):
    source, feeds = language_model(), {"ids": codes(1, 50).astype(np.int64)}
    model = rillet.load(source).quantize([feeds], weights="int4", block_size=size, activations=activations)
    report, y = model.quantization, model(feeds)["y"]
    kinds = ["float", "dynamic", "static", "dynamic"] if activations == "auto" else ["float"] * 4
    assert [layer[1:3] for layer in report.layers] == list(zip(["int4", "int4", "int8", "int4"], kinds, strict=True))
    assert all(layer.error < 0.09 for layer in report.layers)  # 16 even steps over normal weights
    assert relative_error(y, by_onnxruntime(source, feeds)["y"]) == pytest.approx(report.errors["y"], rel=0.02)
    model.save(path := tmp_path / "int4.onnx")
    assert relative_error(by_onnxruntime(path, feeds)["y"], y) < 1e-3
    assert max(path.stat().st_size, stored_bytes(rillet.load(path))) < source.ByteSize() / 4.3
