"""A model's graph as a program between the caller's arrays and a stream's state."""

from __future__ import annotations

from dataclasses import replace

from rillet.codegen.ir.buffers import Argument, View
from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.steps import Assign, LoweredProgram, Repeat
from rillet.codegen.lower.lowering import Lowering, LoweringContext
from rillet.codegen.lower.state import StateLayout
from rillet.graph import Dim, Fact, Graph, dims
from rillet.target.abi import PULSES, TICK
from rillet.target.processors import Target

_PULSE = "#pulse"


def lower(graph: Graph, target: Target, hint: SizeHints) -> LoweredProgram:
    """The graph has been through `prepare`. A pulsed one runs in a loop, for as many pulses as the caller gives."""
    context, fed, results = LoweringContext(target, hint), graph.fed, graph.results
    tick, pulse = dims.symbol(TICK), dims.symbol(_PULSE) if graph.pulsing else 0
    symbols = dims.symbols_of(*(dim for wire in graph.inputs for dim in wire.shape))
    early = {name: wire for name, wire in results.items() if dims.symbols_of(*wire.shape) <= symbols}
    streamed = graph.pulsing.inputs if graph.pulsing else {}
    inputs = [_argument(i, wire.fact, pulse * (name in streamed)) for i, (name, wire) in enumerate(fed.items())]
    outputs = {name: _argument(i, wire.fact, pulse) for i, (name, wire) in enumerate(early.items(), len(fed))}
    state = StateLayout(graph, tick + pulse)
    lowering = Lowering(graph, inputs + state.inputs, [*map(outputs.get, results), *state.outputs], context, state)

    steps = lowering.steps
    if graph.pulsing:
        steps = [Repeat(_PULSE, dims.symbol(PULSES), steps)]
    if graph.states:
        steps.append(Assign(TICK, tick + dims.symbol(PULSES)))
    return LoweredProgram(
        steps,
        target,
        context.hint,
        inputs={name: wire.fact for name, wire in fed.items()},
        outputs={name: wire.fact for name, wire in results.items()},
        late={i: lowering.outputs[i] for i, name in enumerate(results) if name not in early},
        symbols=symbols,
        guards=tuple(guard for guard in graph.guards if guard.symbols <= symbols),
        state=state.block(),
        pulsing=graph.pulsing,
        pinned=frozenset(context.pinned),
    )


def _argument(index: int, fact: Fact, pulse: Dim) -> View:
    return replace(View.dense(Argument(index), fact), offset=pulse * fact.size)
