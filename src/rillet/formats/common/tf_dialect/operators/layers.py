"""Biases, batch normalization and the fused recurrent cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.refusals import require_rank
from rillet.formats.common.tf_dialect.operators.convolution import is_channels_first
from rillet.formats.common.tf_dialect.registry import importer
from rillet.graph import dims, scope
from rillet.ops import Wire, concatenate, matmul, measure, pad, scan, sigmoid, sqrt, tanh
from rillet.ops.layers.pointwise import clip, widened


def _per_channel(vector: Wire, x: Wire, data_format: str) -> Wire:
    require_rank(vector, 1, "a bias or scale")
    return vector.unsqueeze(range(1, x.rank - 1)) if is_channels_first(data_format) else vector


@importer("BiasAdd", "BiasAddV1")
def bias_add(x: Wire, bias: Wire, *, data_format: str = "NHWC") -> Wire:
    return x + _per_channel(bias, x, data_format)


@importer(
    "FusedBatchNorm",
    "FusedBatchNormV2",
    "FusedBatchNormV3",
    outputs="y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3",
)
def batch_normalization(
    x: Wire,
    scale: Wire,
    offset: Wire,
    mean: Wire,
    variance: Wire,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> list[Wire]:
    """Keras also normalizes layers with this, as if it were training."""
    wide, running = widened(x), [mean, variance]
    if is_training:
        axes = [axis for axis in range(x.rank) if axis != (1 if is_channels_first(data_format) else x.rank - 1)]
        count, mean = dims.product(x.shape[axis] for axis in axes), wide.mean(axes)
        wide = wide - _per_channel(mean, x, data_format)
        variance = (wide * wide).mean(axes)
        seen, share = [mean, variance * count / scope.larger(count - 1, 1)], exponential_avg_factor
        running = seen if share == 1 else [a * (1 - share) + b * share for a, b in zip(running, seen, strict=True)]
    gain = scale / sqrt(variance + epsilon)
    shift = offset if is_training else offset - mean * gain
    y = wide * _per_channel(gain, x, data_format) + _per_channel(shift, x, data_format)
    return [y.astype(x.dtype), *running, mean, variance]


@importer("BatchNormWithGlobalNormalization")
def global_normalization(
    x: Wire,
    mean: Wire,
    variance: Wire,
    offset: Wire,
    scale: Wire,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Wire:
    gain = (scale if scale_after_normalization else 1) / sqrt(variance + variance_epsilon)
    return x * gain + (offset - mean * gain)


@dataclass(frozen=True, kw_only=True)
class Gating(AttributeGroup):
    forget_bias: float = 1.0
    cell_clip: float = 3.0
    use_peephole: bool = False

    def step(self, sums: Wire, memory: Wire, peepholes: Sequence[Wire], order: str = "icfo") -> list[Wire]:
        """The input gate, memory, forget gate, output gate, candidate, squashed memory and output."""
        width = memory.shape[-1]
        parts = {gate: sums.narrow(-1, width * position, width) for position, gate in enumerate(order)}

        def opened(gate: str, seen: Wire) -> Wire:
            total = parts[gate] + self.forget_bias if gate == "f" else parts[gate]
            return sigmoid(total + seen * peepholes["ifo".index(gate)] if self.use_peephole else total)

        intake, forget, candidate = opened("i", memory), opened("f", memory), tanh(parts["c"])
        memory = candidate * intake + memory * forget
        memory = clip(memory, -self.cell_clip, self.cell_clip) if self.cell_clip > 0 else memory
        output, squashed = opened("o", memory), tanh(memory)
        return [intake, memory, forget, output, candidate, squashed, output * squashed]


_LSTM_OUTPUTS = "i cs f o ci co h"


@importer("LSTMBlockCell", outputs=_LSTM_OUTPUTS)
def lstm_cell(x: Wire, memory: Wire, state: Wire, weights: Wire, *rest: Wire, gating: Gating) -> list[Wire]:
    *peepholes, bias = rest
    return gating.step(matmul(concatenate([x, state], 1), weights) + bias, memory, peepholes)


def _lstm(limit: Wire, x: Wire, first: list[Wire], rest: Sequence[Wire], gating: Gating, order: str) -> list[Wire]:
    """Steps from `limit` on give zeros."""
    weights, *peepholes, bias = rest
    depth, steps = x.shape[-1], measure(limit, signed=False)
    scope.require(x.shape[0], at_least=steps, reason="seq_len_max is longer than the sequence")

    def advance(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        results = gating.step(items[0] + matmul(carried[1], weights[depth:]), carried[0], peepholes, order)
        return [results[1], results[6]], results

    stacks = scan(advance, first, [matmul(x.narrow(0, 0, steps), weights[:depth]) + bias])[1]
    return [pad(stack, 0, 0, x.shape[0] - steps) for stack in stacks]


@importer("BlockLSTM", outputs=_LSTM_OUTPUTS)
def block_lstm(limit: Wire, x: Wire, memory: Wire, state: Wire, *rest: Wire, gating: Gating) -> list[Wire]:
    return _lstm(limit, x, [memory, state], rest, gating, "icfo")


@importer("BlockLSTMV2", outputs=_LSTM_OUTPUTS)
def block_lstm_v2(
    limit: Wire, x: Wire, memory: Wire, state: Wire, *rest: Wire, cell_clip: float = 0, use_peephole: bool = False
) -> list[Wire]:
    gating = Gating(forget_bias=0, cell_clip=cell_clip, use_peephole=use_peephole)
    return _lstm(limit, x, [memory, state], rest, gating, "ifco")


@importer("GRUBlockCell", outputs="r u c h")
def gru_cell(x: Wire, state: Wire, gate_weights: Wire, weights: Wire, gate_bias: Wire, bias: Wire) -> list[Wire]:
    gates, width = sigmoid(matmul(concatenate([x, state], 1), gate_weights) + gate_bias), state.shape[-1]
    reset, update = gates.narrow(1, 0, width), gates.narrow(1, width, width)
    candidate = tanh(matmul(concatenate([x, state * reset], 1), weights) + bias)
    return [reset, update, candidate, candidate + update * (state - candidate)]
