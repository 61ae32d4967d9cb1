"""A graph run in NumPy or as native code, on a whole clip even if it is pulsed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NoReturn, TypeAlias

import numpy as np

from rillet.codegen.options import Options
from rillet.driver.compiler import bridge, executable_of
from rillet.graph import I64, LENGTH, Array, Graph, InputError, Pulsing, dims, solve_sizes
from rillet.graph.graph import initial_state
from rillet.runtime.program import Program
from rillet.runtime.timelines import cut

Tensors: TypeAlias = Mapping[str, Array]


def evaluate(graph: Graph, feeds: Tensors) -> dict[str, Array]:
    steps = [dict(zip(graph.results, outputs, strict=False)) for _, outputs in calls(graph, feeds)]
    if graph.pulsing is None:
        return steps[0]
    sizes, results = _clip_sizes(graph.pulsing, feeds), {}
    for name, line in graph.pulsing.outputs.items():
        frames = np.concatenate([step[name] for step in steps], line.axis)
        results[name] = frames.take(line.delay + np.arange(dims.value_of(line.length, sizes)), line.axis)
    return results


def calls(graph: Graph, feeds: Tensors) -> Iterator[tuple[list[Array], list[Array]]]:
    """All the inputs and outputs of each evaluation: one for each pulse, or else just one."""
    states: list[Array] | None = None
    for fed, length in _pulses(graph.pulsing, feeds) if graph.pulsing else [(feeds, 0)]:
        states = initial_state(graph, fed) if states is None else states
        if length:
            states[[state.name for state in graph.states].index(LENGTH)] = np.array(length, I64)
        inputs = [*(fed[name] for name in graph.fed), *states]
        outputs = graph.evaluate(inputs)
        yield inputs, outputs
        states = outputs[len(outputs) - len(states) :]


def _clip_sizes(pulsing: Pulsing, feeds: Tensors) -> dict[str, int]:
    return solve_sizes((name, (line.length,), (feeds[name].shape[line.axis],)) for name, line in pulsing.inputs.items())


def _pulses(pulsing: Pulsing, feeds: Tensors) -> Iterator[tuple[Tensors, int]]:
    """The feeds of each pulse and its `LENGTH`, as when the clip is pushed at once and then flushed."""
    sizes = _clip_sizes(pulsing, feeds)
    whole = min(feeds[name].shape[line.axis] // line.frames for name, line in pulsing.inputs.items())
    ends = (-(-(dims.value_of(line.length, sizes) + line.delay) // line.frames) for line in pulsing.outputs.values())
    for position in range(max(1, whole, *ends)):
        fed = dict(feeds)
        for name, line in pulsing.inputs.items():
            x = cut(feeds[name], line.axis, position * line.frames, (position + 1) * line.frames)
            fed[name] = np.pad(x, [(0, (line.frames - x.shape[axis]) * (axis == line.axis)) for axis in range(x.ndim)])
        yield fed, 0 if position < whole else sizes[pulsing.symbol] + 1


def run(program: Program, pulsing: Pulsing | None, feeds: Tensors) -> dict[str, Array]:
    if pulsing is None:
        return program.run_numbers(feeds)
    stream = program.stream()
    parts = stream.push(feeds), stream.flush()
    return {name: np.concatenate([part[name] for part in parts], line.axis) for name, line in pulsing.outputs.items()}


def program_of(graph: Graph, options: Options) -> Program:
    """Compiled anew, whatever program the cache holds."""

    def refuse(feeds: Tensors) -> NoReturn:
        raise InputError("these feeds break a guard of the graph that is being examined.")

    facts = {name: wire.fact for name, wire in graph.fed.items()}
    return Program(facts, executable_of(graph, options), refuse, "", bridge())
