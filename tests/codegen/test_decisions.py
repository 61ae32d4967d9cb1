"""What the compiler decides for small graphs. Results are right either way, so nothing else notices a change.

If a figure moves, `rillet info --stage scheduled` shows why, and the benchmarks say whether that pays.
"""

from typing import NamedTuple

import numpy as np
import pytest

import rillet
from rillet.codegen.ir.buffers import Argument
from rillet.codegen.ir.kernel import Apply, Reduction
from rillet.codegen.ir.printer import program_lines
from rillet.codegen.ir.steps import Call, Repeat, walk
from rillet.codegen.options import Options
from rillet.codegen.schedule.workload import lower_tiles
from rillet.driver import pipeline
from rillet.graph import dims
from rillet.target.processors import AVX2, AVX512, CORTEX_M7, NEON


class Decisions(NamedTuple):
    kernels: int
    """Calls that compute."""
    copies: int
    arena_bytes: int


def w(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def relu(x):
    return np.maximum(x, 0)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * w(256) + w(1, 256)


def attention(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) / 8) @ v


def causal(x):
    for dilation in (1, 2, 4):
        x = x + np.tanh(rillet.conv(x, w(32, 32, 3), padding=[(2 * dilation, 0)], dilation=dilation))
    return x


def pooled(x):
    y = relu(rillet.conv(x, w(32, 16, 3, 3), padding=1))
    return y.reshape(1, 32, 64, 2, 64, 2).max((3, 5))


def recurrent(x):
    def step(state, item):
        state = np.tanh(item @ w(40, 64) + state @ w(64, 64))
        return state, state

    return rillet.scan(step, np.zeros((1, 64), np.float32), x)[1]


def deep(x):
    for _ in range(12):
        x = relu(x @ w(64, 64))
    return x


HEADS = "12,2048,64"
GRAPHS = {
    "pointwise chain": (lambda x: np.tanh(x * 2 + 1) * x, ["T,64"], Decisions(1, 0, 0)),
    "layer with its activation": (lambda x: relu(x @ w(80, 64) + w(64)), ["T,80"], Decisions(1, 0, 0)),
    "twelve layers in two buffers": (deep, ["100,64"], Decisions(12, 0, 51_200)),
    "layer norm": (layer_norm, ["T,256"], Decisions(1, 0, 0)),
    "softmax": (softmax, ["T,1000"], Decisions(1, 0, 0)),
    "views": (lambda x: np.exp(x.transpose(1, 0)[::2, 1:]), ["100,64"], Decisions(1, 0, 0)),
    "joined in place": (
        lambda x: np.concatenate([np.exp(x), np.tanh(x)], 1) @ w(64, 8),
        ["T,32"],
        Decisions(3, 0, 25_600),
    ),
    "causal convolutions": (causal, ["1,32,T"], Decisions(3, 4, 27_136)),
    "convolution and pool": (pooled, ["1,16,128,128"], Decisions(2, 5, 1_278_208)),
    "attention in bands": (attention, [HEADS] * 3, Decisions(3, 1, 1_314_752)),
    "recurrence": (recurrent, ["T,1,40"], Decisions(2, 1, 26_112)),
    "running sum": (lambda x: np.cumsum(x, 1), ["3,T"], Decisions(1, 0, 24)),
    "windows of halves": (
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 9).astype(np.float32) @ w(9, 16),
        ["T,f16"],
        Decisions(2, 0, 400),
    ),
    "embedding": (lambda i: np.asarray(w(1000, 64), like=i)[i] @ w(64, 32), ["T,i64"], Decisions(1, 1, 25_600)),
    "weighted sum of rows": (
        lambda i, x: np.einsum("tkc,tk->tc", np.asarray(w(1000, 64), like=i)[i], x),
        ["T,5,i64", "T,5"],
        Decisions(1, 0, 0),
    ),
    "spectrum": (lambda x: abs(np.fft.rfft(x)), ["T,512"], Decisions(4, 1, 819_200)),
}


def model_of(name):
    function, facts, _ = GRAPHS[name]
    return rillet.trace(lambda **xs: {"y": function(*xs.values())}, {f"x{i}": fact for i, fact in enumerate(facts)})


def generated(model, target=AVX512, threads=1):
    return pipeline.generate(model.recipe.core_graph, Options(target, threads))


def calls_of(result):
    return [step for step in walk(result.program.steps) if isinstance(step, Call)]


def arena_bytes(result, **sizes):
    return sum(max(dims.value_of(buffer.bytes, sizes) for buffer in slot.buffers) for slot in result.slots)


def decisions(result):
    """With T at 100."""
    computes = [any(isinstance(term, Apply | Reduction) for term in call.kernel.terms) for call in calls_of(result)]
    return Decisions(sum(computes), computes.count(False), arena_bytes(result, T=100))


@pytest.mark.parametrize("name", GRAPHS)
def test_kernels_copies_and_memory(name):
    assert decisions(generated(model_of(name))) == GRAPHS[name][2]


@pytest.mark.parametrize("fact", [HEADS, "2048,64", "3,2048,64", "B,12,T,64"])
def test_two_threads_keep_the_bands_in_twice_the_memory(fact):
    model = rillet.trace(lambda q, k, v: {"y": attention(q, k, v)}, dict.fromkeys("qkv", fact))
    alone, shared = (generated(model, threads=threads) for threads in (1, 2))
    one, two = (arena_bytes(result, B=1, T=2048) for result in (alone, shared))
    assert one < two <= 2 * one < 3_000_000
    assert any(isinstance(step, Repeat) and step.private for step in shared.program.steps)


@pytest.mark.parametrize("stride", [1, 2])
def test_an_output_that_is_also_padded_is_stored_in_both_places(stride):
    def layers(x):
        y = relu(rillet.conv(x, w(64, 32, 1)))
        return {"y": y, "z": rillet.conv(y, w(64, 1, 3), padding=1, stride=stride, groups=64)}

    first, *others = calls_of(generated(rillet.trace(layers, {"x": "B,32,96"})))
    assert len(first.kernel.stores) == 2
    assert [len(call.kernel.accesses) for call in others if not call.kernel.factors] == [1, 1]  # the padding


def test_each_thread_takes_whole_heads():
    assert decisions(generated(model_of("attention in bands"), threads=2)) == Decisions(3, 1, 2_629_504)


def stacked(x, width):
    def step(state, item):
        h, c = state
        sums = item + h @ w(width, 4 * width)
        intake, keep, show = np.split(1 / (1 + np.exp(-sums[:, width:])), 3, 1)
        c = keep * c + intake * np.tanh(sums[:, :width])
        return (h := show * np.tanh(c), c), h

    for _ in range(2):
        x = rillet.scan(step, (np.zeros((1, width), np.float32),) * 2, x @ w(x.shape[-1], 4 * width))[1]
    return x


@pytest.mark.parametrize(("width", "loops"), [(16, [(1, 2), (63, 5), (1, 3)]), (64, [(64, 2), (64, 2)])])
def test_narrow_recurrent_layers_run_a_step_apart(width, loops):
    """Each loop's trips and kernels. A cell takes two: its product, and all the rest."""
    steps = generated(rillet.trace(lambda x: {"y": stacked(x, width)}, {"x": "64,1,8"})).program.steps
    assert [(step.count, len(step.body)) for step in steps if isinstance(step, Repeat)] == loops


@pytest.mark.parametrize(("channels", "along"), [(8, 64), (16, 64), (32, 32)])
def test_few_filters_leave_the_lanes_to_time(channels, along):
    def layers(x):
        for dilation in (1, 100):
            x = np.tanh(rillet.conv(x, w(channels, channels, 3), padding=[(2 * dilation, 0)], dilation=dilation))
        return {"y": x * 2, "z": rillet.conv(x, w(1, channels, 1))}

    calls = calls_of(generated(rillet.trace(layers, {"x": f"1,{channels},T"}).pulse("T", 64)))
    first, second, _ = (call for call in calls if call.kernel.factors)
    assert len(first.kernel.stores) == 2  # into both laps of the second layer's history
    assert second.kernel.sizes[second.kernel.parallel - 1] == along


def test_a_sum_of_skip_connections_takes_no_more_memory_with_depth():
    def network(x, depth):
        skips = []
        for _ in range(depth):
            skips.append(np.tanh(x @ w(32, 32)))
            x = x + skips[-1] @ w(32, 32)
        return {"y": sum(skips[1:], skips[0]) @ w(32, 8)}

    shallow, deep = (
        decisions(generated(rillet.trace(lambda x, depth=depth: network(x, depth), {"x": "T,32"}))) for depth in (6, 12)
    )
    assert deep == shallow._replace(kernels=2 * 12)


def test_a_stream_copies_only_its_input_into_a_history():
    assert decisions(generated(model_of("causal convolutions").pulse("T"))) == Decisions(4, 1, 0)


@pytest.mark.parametrize(
    ("target", "tile"), [(AVX512, (6, 4, 16)), (AVX2, (4, 3, 8)), (NEON, (6, 4, 4)), (CORTEX_M7, (6, 4, 1))]
)
def test_a_product_fills_the_registers(target, tile):
    model = rillet.trace(lambda x: {"y": x @ w(384, 1536)}, {"x": "132,384"})
    (schedule,) = (call.schedule for call in calls_of(generated(model, target)))
    assert (schedule.rows, schedule.vectors, schedule.lanes) == tile


@pytest.mark.parametrize(("depth", "columns"), [(100, 100), (100, 17), (30, 17)])
def test_a_batch_that_is_likely_one_row_still_gets_tiles(depth, columns):
    model = rillet.trace(lambda x: {"y": x @ w(depth, columns)}, {"x": f"B,{depth}"})
    (schedule,) = (call.schedule for call in calls_of(generated(model)))
    assert (schedule.row_axis, schedule.vector_axis) == (0, 1)


def test_weights_that_are_read_along_the_sum_start_on_whole_vectors():
    (call,) = calls_of(generated(rillet.trace(lambda x: {"y": x @ w(700, 3)}, {"x": "1,700"})))
    assert call.kernel.accesses[1].strides == (704, 1)


@pytest.mark.parametrize(
    ("fact", "weights", "stride", "groups", "is_channels_last"),
    [
        ("1,32,H,W", (32, 1, 3, 3), 1, 32, True),
        ("1,32,T", (32, 1, 3), 2, 32, True),
        ("1,128,H,W", (128, 128, 3, 3), 1, 1, True),  # by Winograd's method
        ("1,32,T", (32, 1, 3), 1, 32, False),
        ("1,3,H,W", (3, 1, 3, 3), 1, 3, False),
        ("1,32,H,W", (32, 32, 3, 3), 2, 1, False),
    ],
)
def test_an_input_is_padded_in_the_order_that_suits_its_filter(fact, weights, stride, groups, is_channels_last):
    model = rillet.trace(
        lambda x: {"y": rillet.conv(x, w(*weights), stride=stride, padding=1, groups=groups)}, {"x": fact}
    )
    copies = (call for call in calls_of(generated(model)) if len(call.kernel.terms) == 1)
    copy = next(call for call in copies if isinstance(call.views[0].buffer, Argument))
    assert (copy.views[1].strides[1] == 1) == is_channels_last


def test_a_program_prints_before_and_after_scheduling():
    options = Options(AVX2)
    prepared = pipeline.run(pipeline.preparing(options), model_of("layer with its activation").recipe.core_graph)
    lowered = pipeline.lowered(prepared, options)
    before, after = program_lines(lowered), program_lines(pipeline.scheduled(lowered))
    assert before[0].startswith("for T, for 64, sum 80:") and before[3] == "    v2 = reduce add v0 v1"
    assert "2 x 8 lanes along axis 1, 6 rows along axis 0" in after[0] and after[2].endswith("in panels of 16")


def test_a_wide_recurrent_layer_has_tiles_to_suit_each_small_batch():
    square = w(512, 512) / 30

    def layer(x):
        return {"y": rillet.scan(lambda state, item: (np.tanh(item + state @ square),) * 2, x[0], x)[1]}

    model = rillet.trace(layer, {"x": "3,B,512"})
    (product,) = (call for call in calls_of(generated(model)) if call.kernel.factors)
    assert lower_tiles(product.kernel, product.schedule) == {2: 2, 3: 4, 4: 4, 7: 4, 8: 4}
    program = model.compile()
    for batch in range(1, 14):
        x = w(3, batch, 512)
        np.testing.assert_allclose(program.run({"x": x})["y"], layer(x)["y"], atol=2e-5)
