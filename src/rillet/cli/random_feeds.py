"""Made-up arrays for the inputs that a user does not feed."""

import shlex
from collections.abc import Mapping

import numpy as np

from rillet.graph import Array, Fact, InputError, PartialFact, dims, is_float, solve_sizes
from rillet.runtime.feeds import conform


def complete_feeds(
    given: Mapping[str, Array], inputs: Mapping[str, Fact | PartialFact], sizes: Mapping[str, int]
) -> dict[str, Array]:
    """`given`, and an array for every other input. All are converted to the model's dtypes, so no run pays for that.

    Symbols take their values from `sizes` and from `given`.
    """
    shapes = {name: fact.shape for name, fact in inputs.items() if fact.shape is not None}
    symbols = dims.symbols_of(*(dim for shape in shapes.values() for dim in shape))
    for symbol in sizes:
        if symbol not in symbols:
            listed = ", ".join(sorted(symbols)) or "none"
            raise InputError(f'the model\'s inputs have no size "{symbol}". Their symbols are: {listed}.')
    missing = {name: _settled(name, fact) for name, fact in inputs.items() if name not in given}
    needed = dims.symbols_of(*(dim for fact in missing.values() for dim in fact.shape))
    if needed or sizes:
        sizes = solve_sizes(((name, shapes[name], x.shape) for name, x in given.items() if name in shapes), sizes)
    if unknown := sorted(needed - sizes.keys()):
        example = shlex.join(word for symbol in unknown for word in ("--size", f"{symbol}=1"))
        raise InputError(f"the inputs have sizes with no value. Give each one, as in: {example}")
    generator = np.random.default_rng(0)
    made = {name: _made_up(name, fact, sizes, generator) for name, fact in missing.items()}
    return dict(zip(inputs, conform({**given, **made}, inputs), strict=True))


def _settled(name: str, fact: Fact | PartialFact) -> Fact:
    if not isinstance(fact, Fact):
        raise InputError(f'the model says only [{fact}] of "{name}". Feed it a file, or state its fact with --input.')
    return fact


def _made_up(name: str, fact: Fact, sizes: Mapping[str, int], generator: np.random.Generator) -> Array:
    shape = [dims.value_of(dim, sizes) for dim in fact.shape]
    try:
        if is_float(fact.dtype):
            return generator.standard_normal(shape, np.float32).astype(fact.dtype, copy=False)
        return np.zeros(shape, fact.dtype)  # integers are often indices, and only zero is always in range
    except (MemoryError, ValueError) as error:
        raise InputError(f'cannot make "{name}" of shape {shape}: {str(error).rstrip(".")}.') from None
