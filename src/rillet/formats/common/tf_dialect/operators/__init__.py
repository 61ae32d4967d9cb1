"""TensorFlow's operators on tensors. Importing this package registers them all."""

from rillet.formats.common.tf_dialect.operators import (  # noqa: F401
    arithmetic,
    convolution,
    images,
    indexing,
    layers,
    lists,
    normalization,
    ordering,
    reductions,
    shapes,
    signal,
)
