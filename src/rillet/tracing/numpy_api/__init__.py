"""NumPy's functions on tracers, a file for each family."""

from rillet.tracing.numpy_api import (
    assembly,
    creation,
    fourier,
    indexing,
    ordering,
    pointwise,
    products,
    reductions,
    shapes,
)

FAMILIES = assembly, creation, fourier, indexing, ordering, pointwise, products, reductions, shapes
"""Importing a family registers its functions."""
