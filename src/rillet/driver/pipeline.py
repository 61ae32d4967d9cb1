"""Every stage between a graph as it was read and LLVM IR, in order.

    graph -> declutter -> expand -> (pulse) -> specialize -> prepare -> lower -> interleave -> schedule -> pack -> emit
             '------- transforms/ ---------'   '----------------------------- codegen/ ------------------------------'

Compiling, exporting, estimating and inspecting all go through here. A model that comes from the cache never does.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from rillet.codegen.cpu.entry import emit_program
from rillet.codegen.ir.buffers import Weights
from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.steps import LoweredProgram
from rillet.codegen.llvm.builder import Module
from rillet.codegen.lower.program import lower
from rillet.codegen.options import Options
from rillet.codegen.passes.contractions import specialize_contractions
from rillet.codegen.passes.denormals import needs_denormals
from rillet.codegen.passes.prepare import prepare
from rillet.codegen.schedule.arena import Slot, growing_slots, plan_arena
from rillet.codegen.schedule.bands import run_in_bands
from rillet.codegen.schedule.kernels import schedule_kernels
from rillet.codegen.schedule.packing import Constants, gather_weights, merge_weights, pack_weights
from rillet.codegen.schedule.wavefront import overlap_scans
from rillet.graph import Array, Graph
from rillet.target.abi import Interface
from rillet.transforms.declutter import declutter
from rillet.transforms.expansion import expanded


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
        graph = stage.run(graph)
    return graph


# 1. For any target. Saving, differentiating and quantizing start from the decluttered graph.

DECLUTTER = Pass("decluttering", declutter)
EXPAND = Pass("expanding operators", expanded)


def streaming(symbol: str, size: int | None, max_length: int | None = None) -> list[Pass]:
    """From a whole clip to one pulse of it."""
    from rillet.transforms.pulse import pulse  # for start-up time

    return [
        Pass("pulsing", lambda graph: pulse(graph, symbol, size, max_length), has_patches=False),
        Pass("decluttering the stream", declutter),
    ]


# 2. For one target, and still a graph.


def preparing(options: Options, *, specializes: bool = True) -> list[Pass]:
    """Without `specializes`, contractions stay as the model has them, as for hardware that is no CPU."""
    specialize = partial(specialize_contractions, options=options)
    return [
        *[Pass("specializing contractions", specialize)] * specializes,
        Pass("preparing for the processor", prepare),
    ]


# 3. A program of kernel calls.


def lowered(prepared: Graph, options: Options) -> LoweredProgram:
    """Fuse the nodes into loop nests, and give each tensor a place."""
    target = options.target.keeping_denormals() if needs_denormals(prepared) else options.target
    return lower(prepared, target, SizeHints(prepared, options.sizes))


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
    program = _program(graph, options)
    return _emitted(program, gather_weights(program, shares=options.shares_weights), options)


def generate_together(graph: Graph, levels: Sequence[Options]) -> list[Generated]:
    """For one processor or several, with one block of weights."""
    programs = [_program(graph, options) for options in levels]
    weights = [gather_weights(program, shares=False) for program in programs]
    return [*map(_emitted, programs, merge_weights(weights) if len(weights) > 1 else weights, levels)]


def _program(graph: Graph, options: Options) -> LoweredProgram:
    return scheduled(interleaved(lowered(run(preparing(options), graph), options), options))


def _emitted(program: LoweredProgram, weights: Constants, options: Options) -> Generated:
    arena = plan_arena(program)
    module, interface = emit_program(program, arena, weights, options)
    slots = [*itertools.chain(*arena.values()), *growing_slots(program)]
    return Generated(module, weights.block, list(weights.shared), interface, program, slots)
