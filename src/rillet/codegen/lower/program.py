"""A model's graph as a program between the caller's arrays and a stream's state."""

from __future__ import annotations

from dataclasses import replace

from rillet.codegen.ir.buffers import Argument, View
from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.steps import Assign, Bind, LoweredProgram, Repeat
from rillet.codegen.lower.lowering import Lowering, LoweringContext
from rillet.codegen.lower.state import StateLayout
from rillet.graph import Dim, Fact, Graph, dims
from rillet.graph.graph import kept_sizes
from rillet.target.abi import PULSES, ROOM, TICK, WRITTEN, next_size
from rillet.target.processors import Target

_PULSE = "#pulse"


def lower(graph: Graph, target: Target, hint: SizeHints) -> LoweredProgram:
    """The graph has been through `prepare`. A pulsed one runs in a loop, for as many pulses as the caller gives."""
    context, fed, results = LoweringContext(target, hint), graph.fed, graph.results
    tick, pulse = dims.symbol(TICK), dims.symbol(_PULSE) if graph.pulsing else 0
    symbols = dims.symbols_of(*(dim for wire in graph.inputs for dim in wire.shape))
    told = dims.symbols_of(*(dim for wire in fed.values() for dim in wire.shape)) if kept_sizes(graph) else symbols
    early = {name: wire for name, wire in results.items() if dims.symbols_of(*wire.shape) <= told}
    streamed = graph.pulsing.inputs if graph.pulsing else {}
    inputs = [_argument(i, wire.fact, pulse * (name in streamed)) for i, (name, wire) in enumerate(fed.items())]
    outputs = {name: _argument(i, wire.fact, pulse) for i, (name, wire) in enumerate(early.items(), len(fed))}
    state = StateLayout(graph, tick + pulse, context.overwriting(graph))
    ends = inputs + state.inputs, [*map(outputs.get, results), *state.outputs]
    lowering = Lowering(graph, *ends, context, state, places=state.places)

    steps = lowering.steps
    if graph.pulsing:
        steps = [Repeat(_PULSE, dims.symbol(PULSES), steps)]
    given = symbols | {ROOM} if state.growing else symbols
    if undoing := state.journal.opening(given | {TICK}):
        first = isinstance(steps[0], Bind) and not steps[0].symbols  # sizes are checked before anything uses them
        steps[first:first], given = undoing, given | {WRITTEN}
    if graph.states:
        steps += (Assign(next_size(name), size) for name, size in state.growing.items())
        steps.append(Assign(TICK, tick + dims.symbol(PULSES)))
    return LoweredProgram(
        steps,
        target,
        context.hint,
        inputs={name: wire.fact for name, wire in fed.items()},
        outputs={name: wire.fact for name, wire in results.items()},
        late={i: lowering.outputs[i] for i, name in enumerate(results) if name not in early},
        symbols=given,
        guards=tuple(guard for guard in graph.guards if guard.symbols <= symbols),
        state=state.block(),
        pulsing=graph.pulsing,
        pinned=frozenset(context.pinned),
        journal=tuple(state.journal.views),
    )


def _argument(index: int, fact: Fact, pulse: Dim) -> View:
    return replace(View.dense(Argument(index), fact), offset=pulse * fact.size)
