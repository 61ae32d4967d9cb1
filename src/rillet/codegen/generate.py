"""The whole of code generation, in order."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rillet.codegen.cpu.entry import Entry, Options, Tables
from rillet.codegen.ir.buffers import Argument, View
from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.nests import Drafting
from rillet.codegen.ir.steps import Assign, Repeat, Step, views_of, walk
from rillet.codegen.llvm.builder import Module
from rillet.codegen.lower.lowering import Lowering
from rillet.codegen.lower.state import PULSES, TICK, StateBlock, StateLayout
from rillet.codegen.passes.contractions import specialize_contractions
from rillet.codegen.passes.denormals import needs_denormals
from rillet.codegen.passes.prepare import prepare
from rillet.codegen.schedule.arena import Slot, gather_weights, plan_arena
from rillet.graph import Array, Dim, Fact, Graph, Guard, dims
from rillet.graph.streaming import Pulsing

_PULSE = "#pulse"


@dataclass(frozen=True)
class Interface:
    """All that a caller must know. The arrays of a call are the inputs, then the outputs that are not `late`."""

    inputs: dict[str, Fact]
    outputs: dict[str, Fact]
    late: dict[int, View]
    """Outputs whose size only the run decides, by position. They are left in the arena."""
    guards: tuple[Guard, ...]
    """Those that the inputs' shapes settle."""
    tables: Tables
    is_parallel: bool
    state: StateBlock
    pulsing: Pulsing | None


@dataclass(frozen=True)
class Generated:
    module: Module
    weights: Array
    interface: Interface
    steps: list[Step]
    slots: list[Slot]
    """All that the arena may have to hold."""


@dataclass(frozen=True)
class LoweredModel:
    steps: list[Step]
    symbols: frozenset[str]
    """Those that the inputs' shapes settle."""
    late: dict[int, View]
    state: StateLayout


def lower_model(graph: Graph, shared: Drafting, *, tick: Dim = 0, pulse: Dim = 0) -> LoweredModel:
    """The steps of one pulse of a prepared graph, between the caller's arrays and the state."""
    fed, results = graph.fed, graph.results
    symbols = dims.symbols_of(*(dim for wire in graph.inputs for dim in wire.shape))
    early = {name: wire for name, wire in results.items() if dims.symbols_of(*wire.shape) <= symbols}
    streamed = graph.pulsing.inputs if graph.pulsing else {}
    inputs = [_argument(i, wire.fact, pulse * (name in streamed)) for i, (name, wire) in enumerate(fed.items())]
    homes = {name: _argument(i, wire.fact, pulse) for i, (name, wire) in enumerate(early.items(), len(fed))}
    state = StateLayout(graph, tick + pulse)
    outputs = [*map(homes.get, results), *state.outputs]
    lowering = Lowering(graph, inputs + state.inputs, outputs, shared, state=state)
    late = {i: lowering.outputs[i] for i, name in enumerate(results) if name not in early}
    return LoweredModel(lowering.steps, symbols, late, state)


def generate(graph: Graph, options: Options) -> Generated:
    graph = prepare(specialize_contractions(graph, options.target, options.weights))
    if needs_denormals(graph):
        options = replace(options, target=replace(options.target, flushes_denormals=False))
    guess, fed, results = SizeHints(graph), graph.fed, graph.results
    # A band is too little work for threads to share.
    shared = Drafting(options.target, guess, uses_bands=options.threads == 1)
    lowered = lower_model(graph, shared, tick=dims.symbol(TICK), pulse=dims.symbol(_PULSE) if graph.pulsing else 0)

    steps, symbols, late = lowered.steps, lowered.symbols, lowered.late
    if graph.pulsing:
        steps = [Repeat(_PULSE, dims.symbol(PULSES), steps)]
    if graph.states:
        steps.append(Assign(TICK, dims.symbol(TICK) + dims.symbol(PULSES)))
    weights, offsets = gather_weights([*(view for step in walk(steps) for view in views_of(step)), *late.values()])
    slots = plan_arena(steps, list(late.values()), guess)
    entry = Entry(options, slots, offsets)
    entry.define(steps, len(fed) + len(results) - len(late), [*sorted(symbols), TICK, PULSES], late)
    interface = Interface(
        {name: wire.fact for name, wire in fed.items()},
        {name: wire.fact for name, wire in results.items()},
        late,
        tuple(guard for guard in graph.guards if guard.symbols <= symbols),
        entry.tables,
        entry.is_parallel,
        lowered.state.block(),
        graph.pulsing,
    )
    return Generated(entry.module, weights, interface, steps, [slot for some in slots.values() for slot in some])


def _argument(index: int, fact: Fact, pulse: Dim) -> View:
    return replace(View.dense(Argument(index), fact), offset=pulse * fact.size)
