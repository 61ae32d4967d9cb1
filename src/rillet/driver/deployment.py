"""Fills the cache ahead of time, for processors that this machine need not have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from rillet.codegen.options import Options
from rillet.driver.compiler import Compiler
from rillet.driver.recipes import Recipe
from rillet.graph import Array, CompileError, InputError
from rillet.runtime.building import building
from rillet.runtime.feeds import conform
from rillet.target.host import portable_targets
from rillet.target.processors import Target


def targets_named(levels: Sequence[str]) -> list[Target]:
    """Of all levels, if none is named."""
    targets = portable_targets()
    known = list(dict.fromkeys(target.name for target in targets))
    for level in (level for level in levels if level not in known):
        raise CompileError(f'"{level}" is no level of this machine\'s architecture. Those are {", ".join(known)}.')
    return [target for target in targets if target.name in (levels or known)]


def deploy(recipe: Recipe, options: Options, samples: Sequence[Mapping[str, Array]]) -> None:
    """Store all the code that a program would compile: as it is made, and as it runs feeds like `samples`."""
    if recipe.signature.has_graph:
        Compiler(recipe.key, options).deploy(recipe.require_core_graph(CompileError, "compile"))
    elif not samples:
        raise CompileError(
            f"this model compiles only once it has feeds, since {recipe.why_no_graph()}. "
            "Give those with --feeds, or say more with inputs={...}."
        )
    for sample in samples:
        if fed := [name for name in recipe.defaults if name in sample]:
            deploy(recipe.overriding(fed), options, [sample])
        else:
            _deploy_for(recipe, options, dict(zip(recipe.inputs, conform(sample, recipe.inputs), strict=True)))


def _deploy_for(recipe: Recipe, options: Options, feeds: Mapping[str, Array]) -> None:
    """It chooses as `Program.executable_for` does."""
    if _takes(recipe, feeds):
        return
    if loose := building(CompileError, lambda: recipe.loosened({name: x.shape for name, x in feeds.items()})):
        deploy(loose, options, [])
        if _takes(loose, feeds):
            return
    graph, values = building(CompileError, lambda: recipe.core_graph_for(feeds))
    Compiler(recipe.key, options).deploy(graph, feeds, values)


def _takes(recipe: Recipe, feeds: Mapping[str, Array]) -> bool:
    with suppress(InputError):
        if recipe.core_graph:
            recipe.core_graph.check_feeds(feeds)
            return True
    return False
