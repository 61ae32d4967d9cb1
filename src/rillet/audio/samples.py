"""Signals with time on their last axis: taking them in, padding them and cutting them into frames."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rillet.graph import F32, F64, is_float, scope
from rillet.tracing.tracer import Operand, Tracer

T = TypeVar("T")


def as_array(x: Operand) -> Any:
    return x if isinstance(x, Tracer) else np.asarray(x)


def as_signal(x: Operand, axis: int) -> Any:
    """With time last, in float64 if it was, and else in float32. Integers are not scaled."""
    x = as_array(x)
    if not is_float(x.dtype) and x.dtype.kind not in "iuf":
        raise scope.refuse(f"samples must be real numbers, not {x.dtype}")
    if not -x.ndim <= axis < x.ndim:
        raise scope.refuse(f"a signal of shape {list(x.shape)} has no axis {axis} for time")
    dtype = F64 if x.dtype.kind == "f" and x.dtype.itemsize >= 8 else F32
    return np.moveaxis(x if x.dtype == dtype else x.astype(dtype), axis, -1)


def padded(x: Any, before: int, after: int, mode: Any = "constant") -> Any:
    """An empty array has nothing to mirror, and gets zeros."""
    is_empty = not isinstance(x, Tracer) and not x.size
    return np.pad(x, [*[(0, 0)] * (x.ndim - 1), (before, after)], "constant" if is_empty else mode)


def windows(x: Any, size: int, hop: int) -> Any:
    """A view, `[..., frames, size]`, of a signal that holds at least one frame."""
    return sliding_window_view(x, size, axis=-1)[..., ::hop, :]


def frames(x: Any, size: int, hop: int) -> Any:
    """`windows` for a signal of any length. One shorter than `size` has no frames."""
    spare = -(-size // hop)
    return windows(padded(x, 0, spare * hop), size, hop)[..., :-spare, :]


def chosen(name: str, value: Any, choices: Mapping[Any, T]) -> T:
    if not isinstance(value, str | None) or value not in choices:
        raise scope.refuse(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[value]


def require_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise scope.refuse(f"{name} must be a positive integer, not {count!r}")
