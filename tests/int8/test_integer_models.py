"""Models that others quantized: right, on integers, and the same on every target."""

import numpy as np
import onnx
import pytest
from int8_harness import (
    assert_weights_are_bytes,
    by_onnxruntime,
    codes,
    noise,
    operators,
    parse,
    relative_error,
    vision,
)
from onnxruntime import quantization as tools

import rillet
from rillet.codegen.cpu import dots
from rillet.codegen.options import Options
from rillet.driver.compiler import executable_of
from rillet.ops import Elementwise, Gather, Reduce
from rillet.target.dots import DotInstruction
from rillet.target.host import host_target, runnable_targets
from rillet.target.processors import Target


def on_every_target(model, feeds, monkeypatch):
    """The outputs, which NumPy and each target must give bit for bit."""
    wanted = model.recipe.evaluate(feeds)
    for target in runnable_targets():
        monkeypatch.setenv("RILLET_CPU", target)
        program = model.compile()
        np.testing.assert_equal(program.run(feeds), wanted, err_msg=target)
        assert not program.host_ops
    return wanted


class Samples(tools.CalibrationDataReader):
    def __init__(self, *feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


@pytest.mark.parametrize(("form", "activations"), [("QDQ", "QInt8"), ("QOperator", "QUInt8")])
def test_a_network_that_onnxruntime_quantized(form, activations, tmp_path, monkeypatch):
    feeds, path = {"x": noise(2, 3, 11, 9)}, tmp_path / "m.onnx"
    tools.quantize_static(
        vision(),
        path,
        Samples(feeds),
        quant_format=tools.QuantFormat[form],
        activation_type=tools.QuantType[activations],
        per_channel=True,
        reduce_range=form == "QOperator",  # or the oracle saturates
    )
    model = rillet.load(path, inputs={"x": "2,3,11,9"})
    assert_weights_are_bytes(model)
    assert all(node.output.dtype.kind != "f" for node in model.recipe.core_graph.walk() if isinstance(node.op, Reduce))
    outputs = on_every_target(model, feeds, monkeypatch)
    for name, wanted in by_onnxruntime(path, feeds).items():
        assert relative_error(outputs[name], wanted) < 0.01


@pytest.mark.parametrize(("operand", "stored"), [("uint8", "int8"), ("int8", "uint8")])
def test_rounding_straight_to_what_a_dot_instruction_takes(operand, stored, monkeypatch):
    """The instruction is spelled out, so that any machine runs all else of its path."""

    def spelled_out(dot, total, words, weights):
        products = dots._split(words, np.dtype(operand)).to(total.dtype) * weights.to(total.dtype)
        return sum((products.shuffle(list(range(i, products.lanes, 4))) for i in range(4)), total)

    monkeypatch.setattr(Target, "_dots", [DotInstruction("spelled out", np.dtype(operand), "total", ())])
    monkeypatch.setattr(dots, "_instruction", spelled_out)
    text = f"""g (float[1,18,9] x) => ({stored}[1,5,9] y) {{
        q = QuantizeLinear(x, s, z)  y = QLinearConv<pads=[1,1]>(q, s, z, w, ws, wz, s, z, b) }}"""
    constants = {"s": np.float32(0.02), "z": np.array(90, stored), "ws": np.float32(0.001), "wz": np.int8(0)}
    model = rillet.load(parse(text, w=codes(5, 18, 3, dtype=np.int8), b=codes(5, dtype=np.int32) * 9, **constants))
    executable, x = executable_of(model.recipe.core_graph, Options(host_target())), noise(1, 18, 9)
    np.testing.assert_equal(executable.run([x], executable.sizing((x.shape,))), model.recipe.evaluate({"x": x}))


@pytest.mark.parametrize("weight", [127, -128, 64, 65])
def test_sums_never_saturate(weight, monkeypatch):
    """64 is the most that two neighbours may both be for x86's byte instruction."""
    text = "g (uint8[1,64] a) => (int32[1,16] y) { y = MatMulInteger(a, b) }"
    model = rillet.load(parse(text, b=np.full((64, 16), weight, np.int8)))
    y = on_every_target(model, {"a": np.full((1, 64), 255, np.uint8)}, monkeypatch)["y"]
    assert (y == 64 * 255 * weight).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_dynamic_convolution_pads_with_its_zero_point(dtype, tmp_path, monkeypatch):
    source = parse(
        """g (float[1,20,T] x) => (int32[1,6,T] y) {
            q, scale, zero = DynamicQuantizeLinear(x)  y = ConvInteger<pads=[2,1]>(q, w, zero, wz)
        }""",
        w=(weights := codes(6, 20, 4, dtype=dtype)),
        wz=(zeros := codes(6, dtype=dtype)),
    )
    x = noise(1, 20, 13) + 1
    scale = (x.max() - x.min()) / 255
    zero = np.rint(-x.min() / scale)
    padded = np.pad(np.clip(np.rint(x / scale) + zero, 0, 255) - zero, [(0, 0), (0, 0), (2, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 4, 2)
    wanted = np.einsum("bctk,fck->bft", windows, weights - zeros[:, None, None].astype(float))
    model = rillet.load(source)
    np.testing.assert_array_equal(on_every_target(model, {"x": x}, monkeypatch)["y"], wanted)
    model.save(tmp_path / "m.onnx")
    np.testing.assert_array_equal(by_onnxruntime(tmp_path / "m.onnx", {"x": x})["y"], wanted)
    assert_weights_are_bytes(rillet.load(tmp_path / "m.onnx"))


def test_a_product_of_two_quantized_variables(monkeypatch):
    text = """g (uint8[2,5,40] a, int8[2,40,7] b) => (float[2,5,7] y) {
        x = DequantizeLinear(a, s, u)  w = DequantizeLinear(b, s, i)  y = MatMul(x, w) }"""
    source = parse(text, s=np.float32(0.013), u=np.uint8(7), i=np.int8(-100))
    feeds = {"a": codes(2, 5, 40), "b": codes(2, 40, 7, dtype=np.int8)}
    y = on_every_target(rillet.load(source), feeds, monkeypatch)["y"]
    np.testing.assert_allclose(y, by_onnxruntime(source, feeds)["y"], rtol=1e-5)


@rillet.op("acme::Snake")
def snake(x):
    return x + np.sin(x) ** 2


@pytest.mark.parametrize(
    ("chain", "function", "is_table"),
    [
        ("Tanh(x)", np.tanh, True),
        ("acme.Snake(x)", lambda x: x + np.sin(x) ** 2, True),
        ("Relu(x)", lambda x: np.maximum(x, 0), False),
        ("Mul(x, x)", np.square, False),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_pointwise_chains(chain, function, is_table, dtype):
    scale, zero, name, limits = np.float32(0.0317), dtype(101), np.dtype(dtype).name, np.iinfo(dtype)
    source = parse(
        f"""g ({name}[N] q) => ({name}[N] y) {{
            x = DequantizeLinear(q, s, z)  f = {chain}  y = QuantizeLinear(f, s, z) }}""",
        s=scale,
        z=zero,
    )
    source.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    model, q = rillet.load(source, ops=[snake] if "acme" in chain else None), np.arange(256).astype(dtype)
    wanted = np.clip(np.rint(function((q.astype(np.float32) - zero) * scale) / scale) + zero, limits.min, limits.max)
    np.testing.assert_array_equal(model(q)["y"], wanted)
    assert any(isinstance(op, Gather) for op in operators(model)) == is_table
    if "Relu" in chain:
        assert [op.name for op in operators(model) if isinstance(op, Elementwise)] == ["max"]


@pytest.mark.parametrize("zero", [np.uint8(3), np.int8(-3)])
def test_ties_go_to_even_and_extremes_saturate(zero, monkeypatch):
    source = parse(f"g (float[N] x) => ({zero.dtype}[N] y) {{ y = QuantizeLinear(x, s, z) }}", s=np.float32(6), z=zero)
    x, limits = np.float32([-9, -3, 3, 9, 15, 1e30, np.inf, -np.inf, np.nan]), np.iinfo(zero.dtype)
    wanted = [*(np.array([-2, 0, 0, 2, 2]) + zero), limits.max, limits.max, limits.min, limits.min]
    np.testing.assert_array_equal(on_every_target(rillet.load(source), {"x": x}, monkeypatch)["y"], wanted)


@pytest.mark.parametrize(("rows", "bits", "zeros"), [(2, 8, False), ("M", 8, False)])
def test_weights_in_blocks(rows, bits, zeros):
    source = parse(
        f"""g (float[{rows},80] a) => (float[{rows},24] y) {{
            y = com.microsoft.MatMulNBits<K=80, N=24, bits={bits}, block_size=32>(a, b, s, {"z" * zeros}, , c) }}""",
        b=codes(24, 3, 4 * bits),
        s=noise(24, 3),
        c=noise(24),
        **({"z": codes(24, -(-3 * bits // 8))} if zeros else {}),
    )
    model, feeds = rillet.load(source), {"a": noise(2 if rows == 2 else 11, 80)}
    assert_weights_are_bytes(model)
    assert relative_error(model(feeds)["y"], by_onnxruntime(source, feeds)["y"]) < 1e-5


@pytest.mark.parametrize(
    ("output", "node"),
    [
        ("float", "com.microsoft.DynamicQuantizeMatMul(x, w, scales, zeros, bias)"),
        ("float", "com.microsoft.MatMulIntegerToFloat(q, w, s, scales, z, zeros, bias)"),
        ("float", "com.microsoft.QGemm<alpha=0.5>(q, s, z, w, scales, zeros, c)"),
        ("uint8", "com.microsoft.QLinearWhere(positive, q, s, z, z, s, z, half, z)"),
    ],
)
def test_other_operators_of_onnxruntime(output, node):
    source = parse(
        f"""g (float[3,32] x) => ({output}[3,?] y) {{
            q = QuantizeLinear(x, s, z)  positive = Greater(x, half)  y = {node} }}""",
        w=codes(32, 8),
        scales=abs(noise(8)),
        zeros=codes(8),
        bias=noise(8),
        c=codes(8, dtype=np.int32) * 50,
        s=np.float32(0.02),
        half=np.float32(0.0513),
        z=np.uint8(120),
    )
    feeds = {"x": noise(3, 32)}
    assert relative_error(rillet.load(source)(feeds)["y"], by_onnxruntime(source, feeds)["y"].astype(float)) < 1e-5
