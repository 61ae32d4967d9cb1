"""From a recipe to a program for this processor."""

from functools import partial

from rillet.codegen.options import Options
from rillet.driver.compiler import Compiler, bridge
from rillet.driver.recipes import Recipe
from rillet.runtime.program import Program
from rillet.runtime.threads import usable_cores
from rillet.target.host import host_target


def host_options(threads: int = 1, weights: str = "f32") -> Options:
    return Options(host_target(), min(threads, usable_cores()), weights=weights)


def compile_recipe(recipe: Recipe, threads: int = 1, weights: str = "f32") -> Program:
    compiler = Compiler(recipe.key, host_options(threads, weights))
    general = compiler.general(recipe.graph_to_compile) if recipe.signature.has_graph else None
    specialise = partial(compiler.specialised, build=recipe.core_graph_for)
    recompile = partial(compile_recipe, recipe, threads, weights)
    return Program(recipe.inputs, general, specialise, recipe.fingerprint, bridge(), recompile)
