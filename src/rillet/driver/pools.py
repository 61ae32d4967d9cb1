"""From a recipe to the code that runs the streams of a pool together."""

from __future__ import annotations

from dataclasses import replace
from functools import cache as once

from rillet.driver import cache
from rillet.driver.compiler import Compiler
from rillet.driver.recipes import Recipe
from rillet.graph import CompileError, Graph, dims
from rillet.graph.streaming import PAST, ROWS, Ring
from rillet.runtime.building import building
from rillet.runtime.executable import Executable
from rillet.runtime.tables import BatchedCode
from rillet.target.abi import Interface

_SMALL_STATE = 32 << 10  # bytes
_COST_OF_MOVING = 8
"""Of a byte of a state that is fed back, which has no rings, over that of reading a byte of weights."""


def compile_for_pool(recipe: Recipe, compiler: Compiler, general: Executable | None, size: int) -> BatchedCode | str:
    """Or the reason why the streams must run one after another. `general` is the code of one stream."""
    if general is None:
        return recipe.why_no_graph()
    if reason := _why_not(general):
        return reason

    @once
    def batched() -> Graph:
        from rillet.driver import pipeline  # a warm start does without it

        return pipeline.run(pipeline.batching(), replace(recipe.graph_to_compile(), bursts={}))

    def find_rings() -> dict[str, Ring] | str:
        from rillet.transforms.batching import Unbatchable, rings_of  # a warm start does without it

        try:
            return rings_of(batched())
        except Unbatchable as obstacle:
            return str(obstacle)

    def build() -> Graph:
        from rillet.transforms.batching import in_tables  # a warm start does without it

        return in_tables(batched(), size)

    rings: dict[str, Ring] | str | None = cache.fetch(key := ("rings", recipe.key), [Ring])
    if rings is None:
        cache.store(key, rings := building(CompileError, find_rings), [Ring])
    if isinstance(rings, str):
        return rings
    sizes = dict.fromkeys(_batch_symbols(general.interface), 1) | dict(compiler.options.sizes) | {ROWS: size}
    options = replace(compiler.options, sizes=tuple(sorted(sizes.items())))
    return BatchedCode(Compiler(f"{recipe.key}, pooled", options).general(build), rings, general.interface, size)


def _why_not(general: Executable) -> str | None:
    """The obstacles that one stream's code shows."""
    interface, state = general.interface, general.interface.state
    if state.kept or state.is_journalled or any(name.startswith(PAST) for name in state.layouts):
        return "each stream has a cache that it updates in place, and a batch would copy those whole"
    if interface.late:
        return "the size of an output depends on the data"
    moved = dims.lower_bound(dims.total(dims.product(x.shape) * x.dtype.itemsize for x in state.layouts.values()))
    weights = general.weights.nbytes + sum(x.nbytes for x in general.shared)
    if not interface.pulsing and moved > max(_SMALL_STATE, weights / _COST_OF_MOVING):
        return "moving its state through a batch would cost more than sharing its weights saves"
    return None


def _batch_symbols(interface: Interface) -> frozenset[str]:
    """A stream's own batch is likely to be 1. Behind the axis of rows, it would be taken for a length."""
    return dims.symbols_of(*(fact.shape[0] for fact in interface.inputs.values() if len(fact.shape) > 1))
