"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.refusals import choose, malformed, require_rank
from rillet.formats.onnx.registry import importer
from rillet.graph import Shape, scope
from rillet.ops import Wire, full, sigmoid, stack, tanh
from rillet.ops.layers import activations as named
from rillet.ops.layers.pointwise import clip, softplus
from rillet.ops.layers.recurrent import Activation, Cell, Weights, gru_cell, lstm_cell, simple_cell

_ACTIVATIONS: dict[str, tuple[Callable[..., Wire], tuple[str, ...]]] = {
    "relu": (named.relu, ()),
    "tanh": (tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softsign": (named.softsign, ()),
    "softplus": (softplus, ()),
    "elu": (named.elu, ("alpha",)),
    "leakyrelu": (named.leaky_relu, ("alpha",)),
    "thresholdedrelu": (named.thresholded_relu, ("alpha",)),
    "hardsigmoid": (named.hard_sigmoid, ("alpha", "beta")),
    "affine": (lambda x, alpha=1.0, beta=0.0: x * alpha + beta, ("alpha", "beta")),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: tanh(x * beta) * alpha, ("alpha", "beta")),
}
_RUNS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True, kw_only=True)
class Recurrence(AttributeGroup):
    """The attributes that all three operators have."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0
    output_sequence: int = 0
    """Only says whether the first output may be left out."""

    @property
    def reversals(self) -> list[bool]:
        return choose("direction", self.direction, _RUNS_BACKWARDS)

    def functions(self, defaults: list[str]) -> list[list[Activation]]:
        """For each direction. Alphas and betas go, in order, to the functions that take them."""
        count, directions = len(defaults), len(self.reversals)
        names = self.activations or defaults * directions
        if len(names) not in (count * directions, count * 2):
            raise malformed(f"it names {len(names)} activations, but needs {count * directions}")
        unused = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}
        functions: list[Activation] = []
        for name in names:
            function, parameters = choose("activation", name.lower(), _ACTIVATIONS)
            functions.append(partial(function, **{key: unused[key].pop(0) for key in parameters if unused[key]}))
        return [functions[i * count : (i + 1) * count] for i in range(directions)]

    def clipped(self, function: Activation) -> Activation:
        limit = self.clip
        return function if limit is None else lambda x: function(clip(x, -limit, limit))

    def weights(self, w: Wire, r: Wire, b: Wire | None, gates: int) -> list[Weights]:
        require_rank(w, 3, "W")
        require_rank(r, 3, "R")
        directions, width = len(self.reversals), r.shape[2] if self.hidden_size is None else self.hidden_size
        _require_shape(w, (directions, width * gates, w.shape[2]), "W")
        _require_shape(r, (directions, width * gates, width), "R")
        if b:
            _require_shape(b, (directions, width * gates * 2), "B")
            b = b.reshape((directions, 2, width * gates))
        return [
            Weights(w[i].transpose([1, 0]), r[i].transpose([1, 0]), (b[i, 0], b[i, 1]) if b else None)
            for i in range(directions)
        ]

    def lstm(
        self, direction: int, weights: Weights, peepholes: Wire | None, coupled: int, project: Activation | None = None
    ) -> Cell:
        """The clip bounds the gates' sums and not the memory, as in onnxruntime."""
        gate, candidate, squash = self.functions(["sigmoid", "tanh", "tanh"])[direction]
        functions, own = (self.clipped(gate), self.clipped(candidate), squash), peepholes and peepholes[direction]
        return lstm_cell(weights, *functions, peepholes=own, coupled=bool(coupled), project=project)

    def run(self, cells: list[Cell], x: Wire, r: Wire, lengths: Wire | None, *states: Wire | None) -> list[Wire]:
        require_rank(x, 3, "X")
        if self.layout:
            x, states = x.moveaxis(1, 0), tuple(state and state.moveaxis(1, 0) for state in states)
        shape = (len(cells), x.shape[1], r.shape[2])
        for state in filter(None, states):
            _require_shape(state, shape, "an initial state")
        runs = [
            cell.run(x, [s[i] if s else full(shape[1:], 0, x.dtype) for s in states], lengths=lengths, reverse=reverse)
            for i, (cell, reverse) in enumerate(zip(cells, self.reversals, strict=True))
        ]
        y = stack([outputs for outputs, _ in runs], 1)
        finals = [stack([last[k] for _, last in runs], int(bool(self.layout))) for k in range(len(states))]
        return [y.moveaxis(2, 0) if self.layout else y, *finals]


def _require_shape(x: Wire, shape: Shape, what: str) -> None:
    require_rank(x, len(shape), what)
    for given, wanted in zip(x.shape, shape, strict=True):
        scope.require_equal(given, wanted, f"{what} has shape {list(x.shape)}, not {list(shape)}")


@importer("RNN")
def rnn(
    x: Wire, w: Wire, r: Wire, b: Wire | None, lengths: Wire | None, h: Wire | None, *, shared: Recurrence
) -> list[Wire]:
    layers = zip(shared.weights(w, r, b, 1), shared.functions(["tanh"]), strict=True)
    return shared.run([simple_cell(weights, shared.clipped(f)) for weights, (f,) in layers], x, r, lengths, h)


@importer("GRU")
def gru(
    x: Wire,
    w: Wire,
    r: Wire,
    b: Wire | None,
    lengths: Wire | None,
    h: Wire | None,
    *,
    linear_before_reset: int = 0,
    shared: Recurrence,
) -> list[Wire]:
    cells = [
        gru_cell(weights, shared.clipped(f), shared.clipped(g), reset_after=bool(linear_before_reset))
        for weights, (f, g) in zip(shared.weights(w, r, b, 3), shared.functions(["sigmoid", "tanh"]), strict=True)
    ]
    return shared.run(cells, x, r, lengths, h)


@importer("LSTM")
def lstm(
    x: Wire,
    w: Wire,
    r: Wire,
    b: Wire | None,
    lengths: Wire | None,
    h: Wire | None,
    c: Wire | None,
    p: Wire | None,
    *,
    input_forget: int = 0,
    shared: Recurrence,
) -> list[Wire]:
    cells = [shared.lstm(i, weights, p, input_forget) for i, weights in enumerate(shared.weights(w, r, b, 4))]
    return shared.run(cells, x, r, lengths, h, c)
