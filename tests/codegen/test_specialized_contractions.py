"""Contractions that are restated for the processor give what the plain ones do."""

from dataclasses import replace

import numpy as np
import pytest
from sketches import (
    BF16,
    F16,
    Sketch,
    agrees_with_numpy,
    assert_agree,
    assert_runs_as_evaluated,
    indices_into,
    run_fenced,
)

from rillet import CompileError
from rillet.codegen.cpu import dots
from rillet.codegen.llvm.objects import compile_assembly
from rillet.codegen.options import Options
from rillet.codegen.passes.contractions import specialize_contractions
from rillet.codegen.passes.layers import SumByWords
from rillet.driver.compiler import executable_of
from rillet.driver.pipeline import generate
from rillet.graph import dims
from rillet.graph.facts import F32, I32
from rillet.ops import MixedEinsum, constant, emit
from rillet.ops import functions as f
from rillet.ops.blocks import BlockProduct
from rillet.runtime.executable import Context
from rillet.target.dots import DotInstruction
from rillet.target.host import host_target, runnable_targets
from rillet.target.processors import LEVELS, Target

I8, U8 = np.dtype(np.int8), np.dtype(np.uint8)


def normal(rng, shape, _):
    return rng.normal(size=shape)


def any_bytes(rng, shape, dtype):
    """Half of them are at an end of the range, where a saturating instruction would fail."""
    limits = np.iinfo(dtype)
    inside = rng.integers(limits.min, limits.max, shape, endpoint=True)
    return np.where(rng.random(shape) < 0.5, rng.choice([limits.min, limits.max], shape), inside)


def byte_product(s):
    rows, depth, columns = s.dim(), s.choice([s.size(1), s.randint(500, 1100)]), s.size(1)
    x = s.tensor((rows, depth), s.choice([U8, I8]), any_bytes)
    weights = (s.weights if s.chance(0.9) else s.tensor)((depth, columns), s.choice([I8, I8, I8, U8]), any_bytes)
    return emit(MixedEinsum((0, 1), (1, 2), (0, 2), I32), x, weights)


def byte_convolution(s):
    channels, taps = s.size(1, 67), s.choice([2, 3, 5])
    x = s.tensor((s.dim(taps, 70), channels), s.choice([U8, I8]), any_bytes)
    x = f.pad(x, 0, 2, 1, s.choice(["constant", "edge"]), 100).windows(0, taps, s.choice([1, 2]))
    if s.chance(0.3):
        return emit(MixedEinsum((0, 1, 2), (1, 2), (0, 1), I32), x, s.weights((channels, taps), I8, any_bytes))
    weights = s.weights((s.size(1, 67), channels, taps), I8, any_bytes)
    return emit(MixedEinsum((3, 1, 2), (0, 1, 2), (3, 0), I32), weights, x)


@agrees_with_numpy(33)
def test_sums_of_byte_products(s):
    return s.choice([byte_product, byte_convolution])(s)


@agrees_with_numpy(12)
def test_narrow_weights_in_float_sums(s):
    depth = s.size()
    weights = s.weights((depth, s.size()), s.choice([I8, U8, F16, BF16]))
    return emit(MixedEinsum((0, 1), (1, 2), (0, 2), F32), s.tensor((s.dim(), depth), F32), weights)


@agrees_with_numpy(13)
def test_products_with_four_bit_weights(s):
    filters, size, blocks = s.size(1), s.choice([16, 32, 32, 64, 256]), s.choice([1, 2, 5])
    packed = s.weights((filters, blocks, size // 2), U8, any_bytes)
    scales = s.weights((filters, blocks), F32, s.choice([normal, lambda rng, shape, _: rng.integers(1, 9, shape) / 16]))
    points = s.choice([(filters, blocks), (1, 1)])
    zeros = s.weights(points, *s.choice([(F32, normal), (U8, lambda rng, shape, _: rng.integers(0, 16, shape))]))
    x = s.operand((*s.shape(s.choice([0, 1, 1, 2]), room=60), blocks * size), F32)
    y = emit(BlockProduct(s.chance(0.6)), x, packed, scales, zeros) * 0.3
    if s.chance(0.2):
        y += s.weights((5, filters), F32).take(indices_into(s, y.shape[:-1], 5), 0)
    y = y + s.operand(s.broadcastable(y.shape), F32) if s.chance(0.5) else y
    return y.transpose(s.shuffled(range(y.rank))) if s.chance(0.3) else y


@pytest.mark.parametrize("name", runnable_targets())
def test_four_bit_weights_at_their_extremes(name):
    """Without VNNI, sums of several pairs stay in int16."""
    target, packed = replace(runnable_targets()[name], features=""), np.full((19, 2, 32), 255, U8)
    weights = constant(packed), constant([[1]], F32), constant([[0]], U8)
    graph = Sketch(0).graph(lambda s: emit(BlockProduct(True), s.input((2, 128), F32), *weights))
    x = np.float32([[127] * 128, [-127] * 128])
    (y,) = run_fenced(executable_of(graph, Options(target)), [x], at_end=True)
    np.testing.assert_array_equal(y, np.broadcast_to(15 * x.sum(1, keepdims=True), y.shape))


@pytest.mark.parametrize("operand", [U8, I8])
@pytest.mark.parametrize("seed", range(8))
def test_four_way_dots_on_any_machine(operand, seed, monkeypatch):
    """All but the instruction itself, which is spelled out here as its manual defines it."""

    def spelled_out(dot, total, words, weights):
        products = dots._split(words, operand).to(I32) * weights.to(I32)
        return sum((products.shuffle(list(range(i, products.lanes, 4))) for i in range(4)), total)

    monkeypatch.setattr(Target, "_dots", [DotInstruction("spelled out", operand, "total", ())])
    monkeypatch.setattr(dots, "_instruction", spelled_out)
    s = Sketch(seed)
    graph = s.graph([byte_product, byte_convolution][seed % 2])
    assert_runs_as_evaluated(executable_of(graph, Options(host_target())), graph, s.feeds(s.runs[0]))


@pytest.mark.parametrize(
    ("name", "features", "instruction"),
    [("avx512", "+avx512vnni", "vpdpbusd"), ("avx2", "+avxvnni", "vpdpbusd"), ("neon", "+dotprod", "sdot")],
)
def test_dot_instructions_are_used(name, features, instruction):
    (level,) = (level for level in LEVELS if level.name == name)
    target = replace(level, triple=f"{level.architecture.name}-unknown-linux-gnu", features=features)
    op = MixedEinsum((0, 1), (1, 2), (0, 2), I32)
    graph = Sketch(0).graph(lambda s: emit(op, s.input((9, 64), U8), s.weights((64, 71), I8)))
    assert any(isinstance(node.op, SumByWords) for node in specialize_contractions(graph, Options(target)).nodes)
    assert instruction in compile_assembly(generate(graph, Options(target)).module)


def linear_layer(weights):
    return Sketch(0).graph(lambda s: f.matmul(s.input((3, len(weights)), F32), constant(weights, F32)))


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize(("storage", "dtype"), [("f16", F16), ("bf16", BF16)])
def test_half_size_weights(target, storage, dtype):
    rng = np.random.default_rng(0)
    weights, x = rng.normal(size=(100, 128)).astype(F32), rng.normal(size=(3, 100)).astype(F32)
    executable = executable_of(linear_layer(weights), Options(runnable_targets()[target], weights=storage))
    assert executable.weights.nbytes < 0.6 * weights.nbytes
    assert_agree(*run_fenced(executable, [x], at_end=True), x @ weights.astype(dtype).astype(F32), 2e-6)


def test_weights_that_overflow_float16_are_refused():
    with pytest.raises(CompileError, match='Compile with weights="bf16"'):
        generate(linear_layer(np.full((20, 20), 1e5)), Options(host_target(), weights="f16"))


def test_attention_takes_memory_in_proportion_to_its_length():
    def attention(s):
        q, k, v = (s.input((4, dims.symbol("T"), 16), F32, normal) for _ in range(3))
        return f.matmul(f.softmax(f.matmul(q, k.transpose((0, 2, 1))), -1), v)

    s, length = Sketch(0), 1201
    graph = s.graph(attention)
    executable, feeds = executable_of(graph, Options(host_target())), s.feeds({"T": length})
    context, result = Context(executable), np.empty_like(feeds[0])
    context.call(executable.sizing(tuple(x.shape for x in feeds)), *feeds, result)
    assert_agree(result, *graph.evaluate(feeds), 2e-5)
    assert context.arena.nbytes < length * length * F32.itemsize / 2
