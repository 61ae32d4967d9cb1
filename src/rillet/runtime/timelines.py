"""Arrays with a time axis."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rillet.graph import Array, Timeline
from rillet.runtime.bridge import ArraySpecs


def lengthened(specs: ArraySpecs, lines: Mapping[str, Timeline], pulses: int) -> ArraySpecs:
    """For so many pulses. Arrays with no timeline stay as they are."""
    found = []
    for name, dtype, shape in specs:
        line = lines.get(name)
        found.append(
            (name, dtype, (*shape[: line.axis], pulses * line.frames, *shape[line.axis + 1 :]) if line else shape)
        )
    return tuple(found)


def cut(x: Array, axis: int, start: int, stop: int | None = None) -> Array:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def with_zeros(x: Array, axis: int, before: int, after: int) -> Array:
    return np.pad(x, [(before, after) if other == axis else (0, 0) for other in range(x.ndim)])
