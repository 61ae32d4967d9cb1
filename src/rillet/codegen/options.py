"""All that steers code generation, besides the graph."""

from __future__ import annotations

from dataclasses import dataclass

from rillet.target.processors import Target


@dataclass(frozen=True)
class Options:
    target: Target
    threads: int = 1
    timed: bool = False
    """Whether to read the clock around each kernel call."""
    weights: str = "f32"
    """How the float32 weights of contractions are stored: also "f16" or "bf16"."""
    is_wrapped: bool = False
    """Whether only further functions of the module will call the entry, so that it is no symbol of the object."""
