"""The border between wires and the user's functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillet.graph import Fact, Graph, Scope
from rillet.ops import Wire, placeholder
from rillet.tracing import numpy_api  # noqa: F401  (registers NumPy's functions)
from rillet.tracing.conversions import holds_tracer, lift
from rillet.tracing.locations import at_users_line, untraceable
from rillet.tracing.tracer import Operand, Tracer


def listed(results: Any) -> list[Any]:
    """A function gives a tuple for several results."""
    return list(results) if isinstance(results, tuple | list) else [results]


def lifted_result(value: Any, giver: str) -> Tracer:
    if not isinstance(value, Tracer | np.ndarray | np.generic | int | float):
        raise untraceable(f"{giver}, which gives a {type(value).__name__}", "Return an array, or a tuple of them.")
    return lift(value)


def on_wires(function: Callable[..., Sequence[Wire]], *operands: Operand) -> list[Any]:
    """Apply a function of wires to tracers or, through NumPy, to plain arrays."""
    with at_users_line():
        if holds_tracer(operands):
            return list(map(Tracer, function(*(lift(x).wire for x in operands))))
        arrays = list(map(np.asarray, operands))
        with Scope():
            inputs = [placeholder(f"input {i}", Fact(x.dtype, x.shape)) for i, x in enumerate(arrays)]
            graph = Graph.close(inputs, function(*inputs))
    return list(map(np.array, graph.evaluate(arrays)))
