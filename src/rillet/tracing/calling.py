"""The border between wires and the user's functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rillet.graph import Fact, Graph, Scope
from rillet.graph.methods import TensorMethods
from rillet.ops import Wire, placeholder
from rillet.tracing import numpy_api  # noqa: F401  (registers NumPy's functions)
from rillet.tracing.conversions import holds_tracer, lift
from rillet.tracing.locations import at_users_line, untraceable
from rillet.tracing.tracer import Operand, Size, Tracer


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


def _through_numpy(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The other way round: one of NumPy's functions, on wires."""
    if keywords.get("out") is not None:
        raise untraceable("a change in place to or from a wire", "Use the result.")
    traced = {name: _each(value, Wire, Tracer) for name, value in keywords.items()}
    return _each(function(*_each(arguments, Wire, Tracer), **traced), Tracer, _wire_or_size)


def _wire_or_size(x: Tracer) -> Any:
    return x.dim if isinstance(x, Size) else x.wire


def _each(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_each(item, kind, change) for item in value)
    return change(value) if isinstance(value, kind) else value


TensorMethods.through_numpy = _through_numpy
