"""Every stage between a graph as it was read and LLVM IR, in order.

    graph -> declutter -> expand -> (pulse) -> specialize -> prepare -> lower -> interleave -> schedule -> pack -> emit
             '------- transforms/ ---------'   '----------------------------- codegen/ ------------------------------'

Compiling, exporting, estimating and inspecting all go through here. A model that comes from the cache never does.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rillet.codegen.cpu.entry import emit_program
from rillet.codegen.ir.buffers import Weights
from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.steps import LoweredProgram
from rillet.codegen.llvm.builder import Module
from rillet.codegen.lower.program import ProgramLowering, Routines
from rillet.codegen.options import Options
from rillet.codegen.passes.contractions import specialize_contractions
from rillet.codegen.passes.denormals import needs_denormals
from rillet.codegen.passes.prepare import prepare
from rillet.codegen.passes.settings import Hoisting
from rillet.codegen.schedule.arena import Slot, growing_slots, plan_arena
from rillet.codegen.schedule.bands import run_in_bands
from rillet.codegen.schedule.kernels import schedule_kernels
from rillet.codegen.schedule.packing import Constants, gather_weights, merge_weights, pack_weights, weights_in
from rillet.codegen.schedule.wavefront import overlap_scans
from rillet.graph import Array, Graph
from rillet.target.abi import Interface
from rillet.transforms.declutter import declutter
from rillet.transforms.expansion import expanded
from rillet.transforms.starting import split_start


@dataclass(frozen=True)
class Pass:
    """A stage from graph to graph."""

    activity: str
    """What it does, for a report of where a result went wrong."""
    run: Callable[[Graph], Graph]
    has_patches: bool = True
    """Whether it works by numbered rewrites, which a `Journal` can bisect."""


def run(passes: Iterable[Pass], graph: Graph) -> Graph:
    for stage in passes:
        bursts = {count: stage.run(burst) for count, burst in graph.bursts.items()}
        graph = replace(stage.run(graph), bursts=bursts) if bursts else stage.run(graph)
    return graph


# 1. For any target. Saving, differentiating and quantizing start from the decluttered graph.

DECLUTTER = Pass("decluttering", declutter)
EXPAND = Pass("expanding operators", expanded)


def streaming(symbol: str, size: int | None, max_length: int | None = None, up_to: int | None = None) -> list[Pass]:
    """From a whole clip to one pulse of it."""
    from rillet.transforms.pulse import pulse  # for start-up time

    return [
        Pass("pulsing", lambda graph: pulse(graph, symbol, size, max_length, up_to), has_patches=False),
        Pass("decluttering the stream", declutter),
    ]


def batching() -> list[Pass]:
    """From one stream to the rows of a pool, which never runs a clip's first pulse."""
    from rillet.transforms.batching import batched  # for start-up time

    return [
        Pass("batching", lambda graph: batched(split_start(graph)[0]), has_patches=False),
        Pass("decluttering the batch", declutter),
    ]


# 2. For one target, and still a graph.


def divided(graph: Graph, options: Options) -> Routines:
    """Take out the work that only a first pulse needs, and that which depends only on settings."""
    unstreamed = graph.fed.keys() - graph.pulsing.inputs.keys() if graph.pulsing else set()
    settings = {name: wire for name, wire in graph.fed.items() if name in unstreamed or name in options.settings}
    step, starter = split_start(replace(graph, bursts={})) if graph.pulsing else (graph, None)
    routines = replace(Routines.of(graph), steps={1: step, **graph.bursts}, starter=starter)
    if not settings:
        return routines
    routines = routines.map((hoisting := Hoisting(settings)).hoisted)
    return replace(routines, setter=hoisting.setter)


def preparing(options: Options, *, specializes: bool = True) -> list[Pass]:
    """Without `specializes`, contractions stay as the model has them, as for hardware that is no CPU."""
    specialize = partial(specialize_contractions, options=options)
    return [
        *[Pass("specializing contractions", specialize)] * specializes,
        Pass("preparing for the processor", prepare),
    ]


# 3. A program of kernel calls.


def lowering(prepared: Routines, options: Options) -> ProgramLowering:
    target = options.target.keeping_denormals() if any(map(needs_denormals, prepared.graphs)) else options.target
    return ProgramLowering(prepared, target, SizeHints(prepared.steps[1], options.sizes))


def lowered(prepared: Graph, options: Options) -> LoweredProgram:
    """Fuse the nodes into loop nests, and give each tensor a place."""
    return lowering(Routines.of(prepared), options).program()


def interleaved(program: LoweredProgram, options: Options) -> LoweredProgram:
    """Let layers take turns: small scans step by step, and chains of large kernels band by band."""
    return run_in_bands(overlap_scans(program), options.threads)


def scheduled(program: LoweredProgram) -> LoweredProgram:
    """Decide how each nest walks its loop space, and lay out the weights to suit."""
    return pack_weights(schedule_kernels(program))


# 4. LLVM IR.


@dataclass(frozen=True)
class Generated:
    module: Module
    weights: Array
    shared: list[Weights]
    """The weights that `weights` holds only the addresses of."""
    interface: Interface
    program: LoweredProgram
    slots: list[Slot]
    """All that the arena may have to hold."""


def generate(graph: Graph, options: Options) -> Generated:
    """Stages 2 to 4."""
    programs = _programs(graph, options)
    return _emitted(programs, gather_weights(programs, shares=options.shares_weights), options)


def generate_together(graph: Graph, levels: Sequence[Options]) -> list[Generated]:
    """For one processor or several, with one block of weights."""
    each = [_programs(graph, options) for options in levels]
    weights = [gather_weights(programs, shares=False) for programs in each]
    return [*map(_emitted, each, merge_weights(weights) if len(weights) > 1 else weights, levels)]


def _programs(graph: Graph, options: Options) -> list[LoweredProgram]:
    """The model's, and then its setter's if it has settings."""
    lower = lowering(divided(graph, options).map(partial(run, preparing(options))), options)
    program = scheduled(interleaved(lower.program(), options))
    setter = lower.setter(program, weights_in(program))
    return [program, scheduled(setter)] if setter else [program]


def _emitted(programs: Sequence[LoweredProgram], weights: Constants, options: Options) -> Generated:
    arenas = list(map(plan_arena, programs))
    module, interface = emit_program(list(zip(programs, arenas, strict=True)), weights, options)
    slots = [slot for arena in arenas for slots in arena.values() for slot in slots]
    slots += itertools.chain(*map(growing_slots, programs))
    return Generated(module, weights.block, list(weights.shared), interface, programs[0], slots)
