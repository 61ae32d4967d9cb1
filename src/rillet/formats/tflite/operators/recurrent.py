"""The fused recurrent layers. Each keeps its state in variable tensors, which it rounds to at every step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from rillet.formats.common.operands import fixed
from rillet.formats.common.refusals import malformed, require_rank, unsupported
from rillet.formats.tflite.contents import Operation, Quantization
from rillet.formats.tflite.quantized import Stored, biased, is_hybrid, layer_operands, weights_for
from rillet.formats.tflite.registry import Takes, importer
from rillet.formats.tflite.translation import activation
from rillet.graph import F32
from rillet.ops import Wire, concatenate, matmul, scan, sigmoid, sqrt, where
from rillet.ops.layers.pointwise import clip

Inputs: TypeAlias = Sequence[Stored | None]
Step: TypeAlias = Callable[[Wire, list[Stored]], list[Wire]]
"""From a projected input and the states to the next states, as they are stored. The first state is the output."""

_GATES = 4
_LSTM_WEIGHTS = 17  # input, recurrent and peephole weights, biases, and the projection's weights and bias
_FLAT_VARIANCE = 1e-8  # stands in for a variance of exactly 0


def _product(x: Stored, weights: Stored, *, asymmetric: bool) -> Wire:
    rows, matrix = layer_operands(x, weights, (-1,), asymmetric=asymmetric)
    return matmul(rows, matrix.transpose([1, 0]))


def _run(step: Step, projected: Wire, states: Sequence[Stored], *, time_major: bool, reverse: bool = False) -> Wire:
    """A matrix is one step. States may be declared flat."""
    if projected.rank == 2:
        return _run(step, projected[None], states, time_major=True)[0]
    sequence = projected if time_major else projected.moveaxis(1, 0)

    def advance(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        following = step(items[0], [replace(state, wire=wire) for state, wire in zip(states, carried, strict=True)])
        return [new.reshape(old.shape) for new, old in zip(following, carried, strict=True)], following[:1]

    initial = [x.wire if x.wire.rank == 2 else x.wire.reshape((sequence.shape[1], -1)) for x in states]
    last, (outputs,) = scan(advance, initial, [sequence], reverse=reverse)
    for state, wire in zip(states, last, strict=True):
        state.assign(wire.reshape(state.wire.shape))
    return outputs if time_major else outputs.moveaxis(0, 1)


def _stacked(x: Stored, gates: Inputs) -> Stored:
    """The gates' weights as one matrix, so that one product serves them all."""
    parts = [weights_for(x, gate) for gate in gates if gate]
    if len({part.quantization is None for part in parts}) != 1:
        raise malformed("its gates' weights are missing, or only some are quantized")
    steps = concatenate([part.wire for part in parts], 0)
    layout = (*fixed(parts[0].wire.shape[:1], "its number of cells"), 1)
    scales = [np.broadcast_to(part.quantization.scale, layout) for part in parts if part.quantization]
    return Stored(steps, Quantization(np.concatenate(scales), np.zeros((), steps.dtype)) if scales else None)


@dataclass(frozen=True)
class _Lstm:
    """Gates: input, forget, candidate, output. With no input gate, it takes in as much as it forgets."""

    weights: Inputs
    norms: Inputs
    squash: Callable[[Wire], Wire]
    cell_clip: float
    projection_clip: float
    asymmetric: bool
    hidden: Quantization | None = None
    """The integer kernel's steps are on this scale, even where the tensors that it writes them to state another."""

    def run(self, x: Stored, states: Inputs, *, time_major: bool, reverse: bool = False) -> Wire:
        state, memory = states
        if state is None or memory is None or len(self.weights) != _LSTM_WEIGHTS:
            raise malformed("it lacks some weights or states")
        if x.quantization and (self.weights[15] or any(self.norms) or not self.hidden):
            raise unsupported("an integer LSTM must have 16-bit gates, no projection and no layer normalization")
        projected = _product(x, _stacked(x, self.weights[:4]), asymmetric=self.asymmetric)
        biases = [bias.real for bias in self.weights[11:15] if bias]
        if not any(self.norms):
            projected = projected + concatenate(biases, 0)
        step = partial(self._step, _stacked(x, self.weights[4:8]))
        return _run(step, projected, [state, memory], time_major=time_major, reverse=reverse)

    def _step(self, recurrent: Stored, projected: Wire, states: list[Stored]) -> list[Wire]:
        sums, memory = projected + _product(states[0], recurrent, asymmetric=self.asymmetric), states[1].real
        is_coupled, width = self.weights[0] is None, memory.shape[-1]
        peepholes = [*self.weights[8:10], None, self.weights[10]]

        def gate(index: int, seen: Wire) -> Wire:
            total = sums.narrow(-1, width * (index - is_coupled), width)
            if peephole := peepholes[index]:
                total = total + seen * weights_for(states[0], peephole).real
            if any(self.norms) and (gain := self.norms[index]) and (bias := self.weights[11 + index]):
                total = _standardised(total) * gain.real + bias.real
            return total

        forget = sigmoid(gate(1, memory))
        intake = 1 - forget if is_coupled else sigmoid(gate(0, memory))
        memory = _clipped(forget * memory + intake * self.squash(gate(2, memory)), self.cell_clip)
        output = sigmoid(gate(3, memory)) * self.squash(memory)
        if projection := self.weights[15]:
            output = _product(Stored(output), projection, asymmetric=self.asymmetric)
            output = _clipped(biased(output, self.weights[16], Stored(output), projection), self.projection_clip)
        return [Stored(states[0].wire, self.hidden).holding(output).wire, states[1].holding(memory).wire]


def _clipped(x: Wire, limit: float) -> Wire:
    return clip(x, -limit, limit) if limit > 0 else x


def _standardised(x: Wire) -> Wire:
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred / sqrt(where(variance.equal(0), _FLAT_VARIANCE, variance))


@importer("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", takes=Takes.STORED)
def lstm(
    x: Stored,
    *rest: Stored | None,
    operation: Operation,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Wire:
    weights, states, norms = rest[:_LSTM_WEIGHTS], rest[_LSTM_WEIGHTS : _LSTM_WEIGHTS + 2], rest[_LSTM_WEIGHTS + 2 :]
    squash = activation("TANH" if x.quantization else fused_activation_function)
    is_integer = x.quantization and len(operation.intermediates) == _GATES + 1
    hidden = operation.intermediates[_GATES].quantization if is_integer else None
    cell = _Lstm(weights, norms, squash, cell_clip, proj_clip, asymmetric_quantize_inputs, hidden)
    return cell.run(x, states, time_major=time_major)


@importer("BIDIRECTIONAL_SEQUENCE_LSTM", takes=Takes.STORED)
def bidirectional_lstm(
    x: Stored,
    *rest: Stored | None,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    merge_outputs: bool = False,
    time_major: bool = True,
    asymmetric_quantize_inputs: bool = False,
) -> list[Wire]:
    """Both directions' weights come first, then their states."""
    states, squash, outputs = rest[2 * _LSTM_WEIGHTS :], activation(fused_activation_function), []
    if any(other and other.wire.size != 0 for other in states[4:]):
        raise unsupported("an auxiliary input is not supported")
    for side in (0, 1):
        weights = rest[side * _LSTM_WEIGHTS :][:_LSTM_WEIGHTS]
        cell = _Lstm(weights, (), squash, cell_clip, proj_clip, asymmetric_quantize_inputs)
        outputs.append(cell.run(x, states[2 * side :][:2], time_major=time_major, reverse=bool(side)))
    return [concatenate(outputs, -1)] if merge_outputs else outputs


@importer("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", takes=Takes.STORED)
def simple_rnn(
    x: Stored,
    weights: Stored,
    recurrent: Stored,
    bias: Stored,
    state: Stored,
    *,
    fused_activation_function: str = "NONE",
    time_major: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Wire:
    product = partial(_product, asymmetric=asymmetric_quantize_inputs)

    def step(projected: Wire, states: list[Stored]) -> list[Wire]:
        return [activation(fused_activation_function)(projected + product(states[0], recurrent))]

    return _run(step, product(x, weights) + bias.real, [state], time_major=time_major)


@importer("SVDF", takes=Takes.STORED)
def svdf(
    x: Stored,
    features: Stored,
    taps: Stored,
    bias: Stored | None,
    state: Stored,
    *,
    rank: int = 0,
    fused_activation_function: str = "NONE",
    asymmetric_quantize_inputs: bool = False,
) -> Wire:
    """Each filter has a history of its feature, newest last. The integer kernel applies no activation."""
    require_rank(taps.wire, 2, "the weights over time")
    newest = state.holding(_product(x, features, asymmetric=asymmetric_quantize_inputs)).wire
    history = concatenate([state.wire.reshape((-1, *taps.wire.shape))[..., 1:], newest[..., None]], -1)
    state.assign(history.reshape(state.wire.shape))
    weights = weights_for(x, taps) if is_hybrid(x, taps) else taps
    filtered = (Stored(history, state.quantization).real * weights.real.astype(F32)).sum(-1)
    y = biased(filtered.reshape((filtered.shape[0], -1, rank)).sum(-1), bias, state, taps)
    return y if x.quantization else activation(fused_activation_function)(y)
