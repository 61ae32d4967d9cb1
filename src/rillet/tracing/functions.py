"""A whole graph from a NumPy function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rillet.graph import F32, Fact, Graph, Input, LoadError, Scope, parse_fact, scope
from rillet.ops import Wire, placeholder
from rillet.tracing.calling import lifted_result, listed
from rillet.tracing.locations import blaming_user, untraceable
from rillet.tracing.tracer import Tracer, dims_of


def trace_graph(function: Callable[..., Any], inputs: Mapping[str, str | Fact]) -> Graph:
    if not callable(function) or not isinstance(inputs, Mapping):
        raise LoadError('trace takes a function and a dict of its inputs, as in trace(f, {"x": "1,T,80,f32"}).')
    with Scope(), scope.origin(""):
        wires = {name: placeholder(name, _fact(name, given)) for name, given in inputs.items()}
        with blaming_user():
            outputs = _outputs(_called(function, {name: Tracer(wire) for name, wire in wires.items()}))
        graph = Graph.close(list(wires.values()), outputs)
    if any(isinstance(node.op, Input) and node.output not in graph.inputs for node in graph.nodes):
        raise untraceable("a tensor that was kept from another trace, operator or loop", "Return it from there.")
    return graph


def _fact(name: object, given: object) -> Fact:
    if not isinstance(name, str) or not isinstance(given, str | Fact):
        raise LoadError(f'the inputs must map names to facts, as in {{"x": "1,T,80,f32"}}, not {name!r} to {given!r}.')
    if isinstance(given, Fact):
        return Fact(np.dtype(given.dtype), dims_of(given.shape))
    fact = parse_fact(given, name)
    return Fact(F32 if fact.dtype is None else fact.dtype, fact.shape or ())


def _called(function: Callable[..., Any], tracers: Mapping[str, Tracer]) -> Any:
    """By name if the parameters have the inputs' names, and else in order."""
    try:
        inspect.signature(function).bind(**tracers)
    except (TypeError, ValueError):
        return function(*tracers.values())
    return function(**tracers)


def _outputs(results: Any) -> dict[str, Wire]:
    if not isinstance(results, Mapping):
        values = listed(results)
        results = {f"output{i if values[1:] else ''}": value for i, value in enumerate(values)}
    if not results or not all(isinstance(name, str) for name in results):
        raise untraceable("a function whose outputs have no names", 'Return a dict, as in {"y": y}.')
    outputs = {name: lifted_result(value, f'the output "{name}"') for name, value in results.items()}
    for name, x in outputs.items():
        if x.dtype.kind == "c":
            raise untraceable(f'the complex output "{name}"', "Return its .real and .imag.")
    return {name: x.wire for name, x in outputs.items()}
