"""Recurrent layers over `[time, batch, features]`: one scan each, with the input projection hoisted out of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rillet.graph import I64, Dim
from rillet.ops import arange, concatenate, matmul, scan, where
from rillet.ops.wire import Wire

Activation: TypeAlias = Callable[[Wire], Wire]


@dataclass(frozen=True)
class Weights:
    """The gates lie side by side along the last axis of each."""

    input: Wire
    recurrent: Wire
    biases: tuple[Wire, Wire] | None = None
    """Of the input's projection and of the state's."""

    @property
    def width(self) -> Dim:
        return self.recurrent.shape[0]

    def gates(self, x: Wire, first: int, count: int = 1) -> Wire:
        return x.narrow(-1, self.width * first, self.width * count)

    @property
    def bias(self) -> Wire | None:
        return self.biases and self.biases[0] + self.biases[1]


@dataclass(frozen=True)
class Cell:
    weights: Wire
    bias: Wire | None
    step: Callable[[Wire, list[Wire]], list[Wire]]
    """From a projected input and the states to the next states. The first state is the output."""

    def run(
        self, x: Wire, initial: Sequence[Wire], *, lengths: Wire | None = None, reverse: bool = False
    ) -> tuple[Wire, list[Wire]]:
        """Every output, and the last states. Past its length, a sequence keeps its state and gives zeros."""
        projected = matmul(x, self.weights)
        sequences = [projected if self.bias is None else projected + self.bias]
        if lengths is not None:
            sequences.append(arange(x.shape[0])[:, None, None] < lengths.astype(I64)[:, None])

        def advance(states: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            following = self.step(items[0], states)
            if lengths is None:
                return following, following[:1]
            kept = [where(items[1], new, old) for new, old in zip(following, states, strict=True)]
            return kept, [where(items[1], following[0], 0)]

        last, (outputs,) = scan(advance, initial, sequences, reverse=reverse)
        return outputs, last


def simple_cell(w: Weights, activation: Activation) -> Cell:
    return Cell(w.input, w.bias, lambda x, states: [activation(x + matmul(states[0], w.recurrent))])


def gru_cell(w: Weights, gate: Activation, candidate: Activation, *, reset_after: bool) -> Cell:
    """Gates: update, reset, candidate. With `reset_after`, the reset scales the state's projection, not the state."""
    bias, inner_bias = w.bias, None
    if reset_after and w.biases:
        bias = concatenate([w.gates(w.biases[0] + w.biases[1], 0, 2), w.gates(w.biases[0], 2)], 0)
        inner_bias = w.gates(w.biases[1], 2)

    def step(x: Wire, states: list[Wire]) -> list[Wire]:
        (state,) = states
        projected = matmul(state, w.recurrent if reset_after else w.gates(w.recurrent, 0, 2))
        gates = gate(w.gates(x, 0, 2) + w.gates(projected, 0, 2))
        update, reset = w.gates(gates, 0), w.gates(gates, 1)
        if reset_after:
            memory = reset * (w.gates(projected, 2) if inner_bias is None else w.gates(projected, 2) + inner_bias)
        else:
            memory = matmul(reset * state, w.gates(w.recurrent, 2))
        proposal = candidate(w.gates(x, 2) + memory)
        return [proposal + update * (state - proposal)]

    return Cell(w.input, bias, step)


def lstm_cell(
    w: Weights,
    gate: Activation,
    candidate: Activation,
    squash: Activation,
    *,
    peepholes: Wire | None = None,
    coupled: bool = False,
    project: Activation | None = None,
) -> Cell:
    """Gates: input, output, forget, candidate. A `coupled` cell forgets as much as it takes in.

    `project` stands in for the product of the state and `w.recurrent`.
    """

    def step(x: Wire, states: list[Wire]) -> list[Wire]:
        state, memory = states
        sums = x + (project(state) if project else matmul(state, w.recurrent))
        plain = gate(w.gates(sums, 0, 3))

        def opened(index: int, seen: Wire) -> Wire:
            if peepholes is None:
                return w.gates(plain, index)
            return gate(w.gates(sums, index) + w.gates(peepholes, index) * seen)

        intake = opened(0, memory)
        memory = (1 - intake if coupled else opened(2, memory)) * memory + intake * candidate(w.gates(sums, 3))
        return [opened(1, memory) * squash(memory), memory]

    return Cell(w.input, w.bias, step)
