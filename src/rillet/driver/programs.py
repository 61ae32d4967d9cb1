"""From a recipe to a program for this processor."""

import numbers
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from rillet.codegen.options import Options, Sizes
from rillet.driver.compiler import Compiler, bridge
from rillet.driver.pools import compile_for_pool
from rillet.driver.recipes import Recipe
from rillet.graph import CompileError, dims
from rillet.runtime.edges import EdgedProgram
from rillet.runtime.executable import Executable
from rillet.runtime.program import Defaults, Program
from rillet.runtime.threads import usable_cores
from rillet.target.host import host_target

_LARGEST_SIZE = (1 << 31) - 1


def input_symbols(recipe: Recipe) -> frozenset[str]:
    return dims.symbols_of(*(dim for fact in recipe.inputs.values() for dim in fact.shape or ()))


def checked_sizes(recipe: Recipe, sizes: Mapping[str, int] | None) -> Sizes:
    """The user's `sizes`, as `Options` holds them."""
    if sizes is None:
        return ()
    if not isinstance(sizes, Mapping):
        raise CompileError(f'sizes must be a dict such as {{"B": 16}}, not {sizes!r}.')
    symbols, pulsing = input_symbols(recipe), recipe.signature.pulsing
    for name, value in sizes.items():
        if name not in symbols and pulsing and name == pulsing.symbol:
            raise CompileError(f'cannot tune for "{name}": the model is pulsed along it, so the pulse sets its size.')
        if name not in symbols:
            listed = ", ".join(sorted(symbols)) or "none"
            raise CompileError(f'the model\'s inputs have no size "{name}" to tune for. Their symbols are: {listed}.')
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) <= _LARGEST_SIZE:
            raise CompileError(f'the size "{name}" must be a whole number from 0 to 2^31 - 1, not {value!r}.')
    return tuple(sorted((str(name), int(value)) for name, value in sizes.items()))


def sizes_among(recipe: Recipe, values: Mapping[str, int]) -> Sizes:
    """Those of `values` that can be tuned for. The others may be a pulsed axis, or sizes that data decides."""
    symbols = input_symbols(recipe)
    return tuple(sorted((name, min(value, _LARGEST_SIZE)) for name, value in values.items() if name in symbols))


def host_options(threads: int = 1, weights: str = "f32", sizes: Sizes = (), precision: str = "f32") -> Options:
    return Options(host_target(), min(threads, usable_cores()), weights=weights, sizes=sizes, precision=precision)


def compile_recipe(
    recipe: Recipe, threads: int = 1, weights: str = "f32", sizes: Sizes = (), precision: str = "f32"
) -> Program:
    compiler = Compiler(recipe.key, replace(host_options(threads, weights, sizes, precision), shares_weights=True))
    general = compiler.general(recipe.graph_to_compile) if recipe.signature.has_graph else None
    specialise = partial(compiler.specialised, build=recipe.core_graph_for)
    recompile = partial(compile_recipe, recipe, threads, weights, sizes, precision)
    twin = Compiler(f"{recipe.key}, verbatim", compiler.options)
    older = cache(lambda: twin.general(recipe.verbatim().graph_to_compile))
    overriding = cache(lambda names: compile_recipe(recipe.overriding(names), threads, weights, sizes, precision))
    defaults = Defaults(tuple(recipe.defaults), overriding)
    batch = partial(compile_for_pool, recipe, compiler, general)
    loosened = partial(_loosened, recipe, compiler.options, {})
    code = general, specialise, recipe.fingerprint, bridge()
    make = partial(EdgedProgram, edges) if (edges := recipe.signature.edges) else Program
    return make(recipe.inputs, *code, recompile, older, recipe.fed_back, defaults, loosened, batch)


def _loosened(
    recipe: Recipe, options: Options, made: dict[str, Executable], shapes: Mapping[str, tuple[int, ...]]
) -> Executable | None:
    with suppress(CompileError):  # as when nothing may be compiled: the cache may still have code for these shapes
        if loose := recipe.loosened(shapes):
            if loose.key not in made:
                made[loose.key] = Compiler(loose.key, options).general(loose.graph_to_compile)
            return made[loose.key]
    return None
