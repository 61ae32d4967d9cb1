"""The values that a user gives to a model's symbols."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from rillet.graph import LENGTH, POSITION, Array, Dim, Graph, Input, InputError, Node, Validation, Wire, dims
from rillet.graph.graph import ancestry, evaluate_node
from rillet.ops import If, Loop

TRIPS = "#trips"
"""How many times a loop runs whose end only the data decides."""


_WELL_UNDER_WAY = 1 << 20  # pulses


def _evaluate(wires: Iterable[Wire], arrays: dict[Wire, Array], sizes: dict[str, int]) -> None:
    """Add to `arrays` and `sizes` all that follows from them on the way to these wires."""
    for node in ancestry(wires, lambda node: node.outputs[0] not in arrays):
        if not isinstance(node.op, Input) and all(wire in arrays for wire in node.inputs) and node.symbols <= {*sizes}:
            results = evaluate_node(node, [arrays[wire] for wire in node.inputs], sizes)
            arrays.update(zip(node.outputs, results, strict=True))
            sizes.update(zip(node.op.binds, node.op.bound_sizes(results), strict=True))


def _midstream(graph: Graph) -> dict[str, int]:
    """The sizes that a pulsed graph takes from its own position, as they are far from both ends of a clip."""
    if not graph.pulsing:
        return {}
    limit = graph.pulsing.limit
    middle = dims.value_of(limit.left, {}) // graph.pulsing.size // 2 if limit else _WELL_UNDER_WAY
    clock = {POSITION: min(middle, _WELL_UNDER_WAY), LENGTH: 0}
    arrays = {wire: np.array(clock[state.name], wire.dtype) for state, wire, _ in graph.carried if state.name in clock}
    sizes: dict[str, int] = {}
    _evaluate((binder.outputs[0] for binder in graph.binders), arrays, sizes)
    return sizes


def truth_of(condition: Wire, sizes: Mapping[str, int]) -> bool | None:
    """None unless it follows from the sizes alone."""
    if any(isinstance(node.op, Input) or node.op.validation is Validation.RANDOM for node in ancestry([condition])):
        return None
    arrays: dict[Wire, Array] = {}
    _evaluate([condition], arrays, dict(sizes))
    return bool(arrays[condition]) if condition in arrays else None


def _symbols_in(graph: Graph) -> dict[str, str]:
    """Each symbol that a cost can depend on, those of the inputs aside, with what it stands for."""
    found = {name: "a size of the state" for _, wire, _ in graph.carried for name in dims.symbols_of(*wire.shape)}
    for node in graph.walk():
        found |= dict.fromkeys(node.op.binds, f'a size that "{node.origin}" finds in the data')
        if isinstance(node.op, Loop):
            found.setdefault(TRIPS, f'how many times "{node.origin}" runs')
    return found


class Values:
    def __init__(self, given: Mapping[str, object], symbols: Collection[str], graph: Graph | None = None) -> None:
        """`symbols` are those of the model's inputs, which a graph for just these sizes no longer has."""
        settled = _midstream(graph) if graph else {}
        meanings = (_symbols_in(graph) if graph else {}) | dict.fromkeys(symbols, "a size of the inputs")
        self._meanings = {name: meaning for name, meaning in meanings.items() if name not in settled}
        self._branches = {node.origin for node in (graph.walk() if graph else ()) if isinstance(node.op, If)}
        self.known = _checked(given, self._meanings) | settled

    def __call__(self, dim: Dim, local: Mapping[str, int] | None = None) -> int:
        if isinstance(dim, int):
            return dim
        value = dims.substitute(dim, {**self.known, **(local or {})})
        if not isinstance(value, int):
            raise _missing({name: text for name, text in self._meanings.items() if name not in self.known})
        return value

    def arm_of(self, branch: Node[Any], local: Mapping[str, int]) -> bool | None:
        """Whether an `If` takes its first arm, if that can be told.

        Where the compiler has made two versions of a node and the data chooses, the first is for ordinary data.
        """
        taken = truth_of(branch.inputs[0], {**self.known, **local})
        return True if taken is None and branch.origin not in self._branches else taken

    def broken_guard(self, graph: Graph) -> str | None:
        settled = (guard for guard in graph.guards if guard.symbols <= self.known.keys())
        return next((guard.complaint(self.known) for guard in settled if not guard.holds(self.known)), None)


def _checked(given: Mapping[str, object], symbols: Collection[str]) -> dict[str, int]:
    values = {}
    for name, value in given.items():
        symbol = TRIPS if name == "trips" and name not in symbols else name
        if symbol not in symbols:
            listed = ", ".join(sorted(map(_spelling, symbols))) or "none"
            raise InputError(f'the model has no size "{name}". Its sizes are: {listed}.')
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) < 1 << 40:
            raise InputError(f"the size {name} must be a whole number from 0 up to 2**40, not {value!r}.")
        values[symbol] = int(value)
    return values


def _missing(meanings: Mapping[str, str]) -> InputError:
    listed = "; ".join(f'"{_spelling(name)}", {meaning}' for name, meaning in sorted(meanings.items()))
    return InputError(f"these sizes need values: {listed}. Give each as a keyword argument, or as --size NAME=N.")


def _spelling(symbol: str) -> str:
    return "trips" if symbol == TRIPS else symbol
