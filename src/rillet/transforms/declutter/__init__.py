"""Rewrites a graph into the simplest one that computes the same, up to rounding.

Rules terminate because they agree on a direction: views sink towards the outputs, while slices and scales rise
towards the inputs, and only when something there absorbs them.
"""

from rillet.graph import Graph, Journal
from rillet.transforms.declutter import (
    activations,
    affine,
    arithmetic,
    assembly,
    blocks,
    contractions,
    control,
    folding,
    indexing,
    lookups,
    sinking,
    slices,
    stepwise,
    views,
)
from rillet.transforms.declutter.table import rewrite

__all__ = ["FAMILIES", "declutter", "rewrite"]

FAMILIES = (
    activations, affine, arithmetic, assembly, blocks, contractions, control, folding, indexing, lookups, sinking,
    slices, stepwise, views,
)  # fmt: skip
"""Importing a family registers its rules."""


def declutter(graph: Graph, journal: Journal | None = None) -> Graph:
    """`journal` names each patch, and can stop after any number of them."""
    return rewrite.apply(graph, journal)
