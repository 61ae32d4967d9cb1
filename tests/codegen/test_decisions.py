"""What the compiler decides for small graphs. Results are right either way, so nothing else notices a change.

If a figure moves, `rillet info --stage scheduled` shows why, and the benchmarks say whether that pays.
"""

from typing import NamedTuple

import numpy as np
import pytest

import rillet
from rillet.codegen.ir.kernel import Apply, Reduction
from rillet.codegen.ir.printer import program_lines
from rillet.codegen.ir.steps import Call, walk
from rillet.codegen.options import Options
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
    return softmax(q @ k.transpose(0, 2, 1) / 8) @ v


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
    "recurrence": (recurrent, ["T,1,40"], Decisions(2, 2, 26_112)),
    "embedding": (lambda i: np.asarray(w(1000, 64), like=i)[i] @ w(64, 32), ["T,i64"], Decisions(1, 1, 25_600)),
    "spectrum": (lambda x: abs(np.fft.rfft(x)), ["T,512"], Decisions(4, 1, 819_200)),
}


def model_of(name):
    function, facts, _ = GRAPHS[name]
    return rillet.trace(lambda **xs: {"y": function(*xs.values())}, {f"x{i}": fact for i, fact in enumerate(facts)})


def generated(model, target=AVX512, threads=1):
    return pipeline.generate(model.recipe.core_graph, Options(target, threads))


def calls_of(result):
    return [step for step in walk(result.program.steps) if isinstance(step, Call)]


def decisions(result):
    """With T at 100."""
    computes = [any(isinstance(term, Apply | Reduction) for term in call.kernel.terms) for call in calls_of(result)]
    arena = sum(max(dims.value_of(buffer.bytes, {"T": 100}) for buffer in slot.buffers) for slot in result.slots)
    return Decisions(sum(computes), computes.count(False), arena)


@pytest.mark.parametrize("name", GRAPHS)
def test_kernels_copies_and_memory(name):
    assert decisions(generated(model_of(name))) == GRAPHS[name][2]


def test_a_stream_copies_each_frame_into_its_history_and_no_more():
    assert decisions(generated(model_of("causal convolutions").pulse("T"))) == Decisions(4, 4, 0)


@pytest.mark.parametrize(
    ("target", "tile"), [(AVX512, (6, 4, 16)), (AVX2, (4, 3, 8)), (NEON, (6, 4, 4)), (CORTEX_M7, (6, 4, 1))]
)
def test_a_product_fills_the_registers(target, tile):
    model = rillet.trace(lambda x: {"y": x @ w(384, 1536)}, {"x": "132,384"})
    (schedule,) = (call.schedule for call in calls_of(generated(model, target)))
    assert (schedule.rows, schedule.vectors, schedule.lanes) == tile


def test_a_program_prints_before_and_after_scheduling():
    options = Options(AVX2)
    prepared = pipeline.run(pipeline.preparing(options), model_of("layer with its activation").recipe.core_graph)
    lowered = pipeline.lowered(prepared, options)
    before, after = program_lines(lowered), program_lines(pipeline.scheduled(lowered, uses_bands=True))
    assert before[0].startswith("for T, for 64, sum 80:") and before[3] == "    v2 = reduce add v0 v1"
    assert "2 x 8 lanes along axis 1, 6 rows along axis 0" in after[0] and after[2].endswith("in panels of 16")
