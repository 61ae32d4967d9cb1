"""A model's graphs as a program between the caller's arrays and a stream's state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from rillet.codegen.ir.buffers import Argument, View, Weights
from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.steps import Assign, Bind, LoweredProgram, Repeat, SettingsBlock, Step
from rillet.codegen.lower.lowering import Lowering, LoweringContext
from rillet.codegen.lower.rings import Clock
from rillet.codegen.lower.state import StateAccess, StateLayout
from rillet.graph import POSITION, Dim, Fact, Graph, Timeline, dims
from rillet.graph.graph import kept_sizes
from rillet.ops import with_dim
from rillet.target.abi import PULSES, ROOM, SLOT, TICK, WRITTEN, next_size
from rillet.target.processors import Target

_PULSE, _POSITION = "#pulse", "#position"


@dataclass(frozen=True)
class Routines:
    """A model's work, by how often it runs."""

    inputs: dict[str, Fact]
    steps: Mapping[int, Graph]
    """The graph of one call or pulse, under 1, and those of bursts. None of them has the settings as inputs."""
    starter: Graph | None = None
    """Gives states their first values, before a clip's first pulse."""
    setter: Graph | None = None
    """Runs when the settings, which are its inputs, have changed."""

    @classmethod
    def of(cls, graph: Graph) -> Routines:
        return cls({name: wire.fact for name, wire in graph.fed.items()}, {1: graph})

    @property
    def graphs(self) -> list[Graph]:
        return [*self.steps.values(), *filter(None, (self.starter, self.setter))]

    def map(self, change: Callable[[Graph], Graph]) -> Routines:
        steps = {count: change(graph) for count, graph in self.steps.items()}
        return Routines(self.inputs, steps, self.starter and change(self.starter), self.setter and change(self.setter))


class ProgramLowering:
    """The graphs have been through `prepare`. A pulsed one runs in a loop, for as many pulses as the caller gives."""

    def __init__(self, routines: Routines, target: Target, hint: SizeHints) -> None:
        self._routines, self._graph, self._context = routines, routines.steps[1], LoweringContext(target, hint)
        self._state = StateLayout(routines.steps, self._context.overwriting)
        graph, told = self._graph, dims.symbols_of(*(dim for fact in routines.inputs.values() for dim in fact.shape))
        self._symbols = told | dims.symbols_of(*(dim for wire in graph.inputs for dim in wire.shape))
        told = told if kept_sizes(graph) else self._symbols
        self._early = [name for name, wire in graph.results.items() if dims.symbols_of(*wire.shape) <= told]
        self._late: dict[int, View] = {}

    def program(self) -> LoweredProgram:
        graph, state, tick = self._graph, self._state, dims.symbol(TICK)
        given = self._symbols | {ROOM} if state.growing else self._symbols
        if not graph.pulsing:
            steps = self._pulses(1, 0, Clock(tick, tick % 2, (tick + 1) % 2))
        elif not graph.pulsing.most:
            now = tick + (pulse := dims.symbol(_PULSE))
            steps = [Repeat(_PULSE, dims.symbol(PULSES), self._pulses(1, pulse, Clock(now, now % 2, (now + 1) % 2)))]
        else:
            steps, given = self._bursts(graph.pulsing.settling), given | {SLOT}
        if self._routines.starter or (graph.pulsing and graph.pulsing.most):
            steps[:0] = self._start()
        if undoing := state.journal.opening(given | {TICK}):
            first = isinstance(steps[0], Bind) and not steps[0].symbols  # sizes are checked before anything uses them
            steps[first:first], given = undoing, given | {WRITTEN}
        if graph.states:
            steps += (Assign(next_size(name), size) for name, size in state.growing.items())
            steps.append(Assign(TICK, tick + dims.symbol(PULSES)))
        return LoweredProgram(
            steps,
            self._context.target,
            self._context.hint,
            inputs=self._routines.inputs,
            outputs={name: wire.fact for name, wire in graph.results.items()},
            late=self._late,
            symbols=given,
            guards=tuple(guard for guard in graph.guards if guard.symbols <= self._symbols),
            state=state.block(),
            pulsing=graph.pulsing,
            pinned=frozenset(self._context.pinned),
            journal=tuple(state.journal.views),
            arrays=len(graph.fed) + len(self._early),
        )

    def setter(self, program: LoweredProgram, read: Iterable[Weights]) -> LoweredProgram | None:
        """For a `program` that has been packed, and so `read`s just these weights."""
        if (graph := self._routines.setter) is None:
            return None
        layout = self._context.settings
        places, gathering = layout.filling((wire.fact for wire in graph.outputs), read)
        inputs = [View.dense(Argument(i), wire.fact) for i, wire in enumerate(graph.inputs)]
        steps = [*Lowering(graph, inputs, places, self._context).steps, *gathering]
        return replace(
            program,
            steps=steps,
            inputs={name: wire.fact for name, wire in graph.fed.items()},
            late={},
            pinned=frozenset(self._context.pinned),
            journal=(),
            arrays=len(inputs),
            settings=SettingsBlock(layout.bytes, layout.packed),
        )

    def _pulses(self, count: int, done: Dim, clock: Clock) -> list[Step]:
        """So many at once, after those of the call that are `done`."""
        graph, pulsing = self._routines.steps[count], self._graph.pulsing
        ends = [*graph.fed.items(), *((name, graph.results[name]) for name in self._early)]
        lines = [pulsing.inputs.get(name) for name in graph.fed] + [*pulsing.outputs.values()] if pulsing else []
        views = [self._argument(i, wire.fact, lines[i] if lines else None, done) for i, (_, wire) in enumerate(ends)]
        inputs, outputs = views[: len(graph.fed)], dict(zip(self._early, views[len(graph.fed) :], strict=True))
        state = StateAccess(self._state, graph, count, clock)
        wanted = [*map(outputs.get, graph.results), *state.outputs]
        lowering = Lowering(graph, inputs + state.inputs, wanted, self._context, state, places=state.places)
        self._late = {i: lowering.outputs[i] for i, name in enumerate(graph.results) if name not in outputs}
        return lowering.steps

    def _argument(self, index: int, fact: Fact, line: Timeline | None, done: Dim) -> View:
        """The caller's array holds all the pulses of a call: along its time axis, or else along an extra first one."""
        if line is None or not (self._graph.pulsing and self._graph.pulsing.most):
            return replace(View.dense(Argument(index), fact), offset=done * fact.size if line else 0)
        whole = Fact(fact.dtype, with_dim(fact.shape, line.axis, dims.symbol(PULSES) * line.frames))
        return View.dense(Argument(index), whole).narrow(line.axis, done * line.frames, fact.shape[line.axis])

    def _bursts(self, settling: int) -> list[Step]:
        """The longest bursts first, and single pulses for the rest.

        If a clip has pulses that are `settling`, the loops run in two laps, and the first has just those pulses.
        """
        turn, lap, pulses = dims.symbol("#turn"), dims.symbol("#lap"), dims.symbol(PULSES)
        early = dims.minimum(dims.ramp(settling - dims.symbol(_POSITION)), pulses) if settling else 0
        indices = {"#done0": lap * early, "#turns0": lap * early, "#end": early + lap * (pulses - early)}
        loops: list[Step] = []
        for i, count in enumerate(sorted(self._routines.steps, reverse=True)):
            done, turns, trip = dims.symbol(f"#done{i}"), dims.symbol(f"#turns{i}"), dims.symbol(f"#burst{i}")
            trips = (dims.symbol("#end") - done) // count * (lap if count > 1 else 1)
            indices |= {f"#done{i + 1}": done + trips * count, f"#turns{i + 1}": turns + trips}
            clock = Clock(dims.symbol(TICK) + dims.symbol("#first"), dims.symbol("#now"), dims.symbol("#then"))
            own = {"#first": done + trip * count, "#turn": turns + trip, "#now": _slot(turn), "#then": _slot(turn + 1)}
            loops.append(Repeat(f"#burst{i}", trips, self._pulses(count, dims.symbol("#first"), clock), own))
        last = Assign(SLOT, _slot(dims.symbol(f"#turns{len(loops)}")))
        loops.append(Repeat("#last", lap, [last]))  # only a call that succeeds may move the slot
        first: dict[str, Dim] = {"#lap": dims.symbol("#round") if settling else 1}
        return [Repeat("#round", 2 if settling else 1, loops, first | indices)]

    def _start(self) -> list[Step]:
        """Before a clip's first pulse, the starter writes the states where they are at rest."""
        views, starter = self._state.views(), self._routines.starter
        steps: list[Step] = [Bind((_POSITION,), views[POSITION], ())]
        if starter:
            is_due = dims.ramp(1 - dims.symbol(_POSITION)) * dims.minimum(dims.symbol(PULSES), 1)
            body = Lowering(starter, [], [views[name] for name in starter.output_names], self._context).steps
            steps.append(Repeat("#start", is_due, body))
        return steps


def _slot(turn: Dim) -> Dim:
    """The first pulse of a call reads the slot at rest. Later ones take turns in the other two."""
    return (dims.symbol(SLOT) + dims.minimum(turn, 1) * (2 - turn % 2)) % 3
