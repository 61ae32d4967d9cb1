"""All that steers code generation, besides the graph."""

from __future__ import annotations

from dataclasses import dataclass

from rillet.target.processors import Target

Sizes = tuple[tuple[str, int], ...]
"""Symbols with their values, sorted by name so that equal choices share a cache entry."""


@dataclass(frozen=True)
class Options:
    target: Target
    threads: int = 1
    timed: bool = False
    """Whether to read the clock around each kernel call."""
    weights: str = "f32"
    """How the float32 weights of contractions are stored: also "f16" or "bf16"."""
    sizes: Sizes = ()
    """The values of symbols to tune for. The code still takes any other."""
    precision: str = "f32"
    """With "fast", products with weights take 16-bit operands, or fewer multiplications, where that pays."""
    settings: tuple[str, ...] = ()
    """Inputs that seldom change, besides those of a pulsed model that have no time axis."""
    shares_weights: bool = False
    """Whether large weights lie apart from the block of constants, so that other programs can read the same bytes."""
    is_wrapped: bool = False
    """Whether only further functions of the module will call the entry, so that it is no symbol of the object."""
