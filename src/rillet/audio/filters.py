"""Recursive filters."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from rillet.audio.samples import as_array, as_signal
from rillet.graph import F64, Array, scope
from rillet.model import trace
from rillet.runtime.program import Program
from rillet.tracing.conversions import holds_tracer
from rillet.tracing.loops import scan
from rillet.tracing.tracer import Operand, Tracer, dims_of


def sosfilt(sos: Operand, x: Operand, axis: int = -1, zi: Operand = None) -> Any:
    """Filter by second-order sections, each a row `[b0, b1, b2, a0, a1, a2]`, as `scipy.signal.sosfilt` does.

    With `zi`, the states `[sections, ..., 2]` to start from, it returns the last states too. The result has the
    signal's precision, but the recurrence is in float64: float32 would move a pole near 1, and amplify its rounding.
    """
    sos, x = np.atleast_2d(as_array(sos)), as_signal(x, axis)
    if sos.ndim != 2 or sos.shape[1] != 6 or not len(sos) or sos.dtype.kind not in "iuf":
        raise scope.refuse(f'sos must be real and [sections, 6], as from output="sos", not {list(sos.shape)}')
    if not isinstance(sos, Tracer) and not sos[:, 3].all():
        raise scope.refuse("a section's a0, in column 3 of sos, cannot be 0")
    sos, place = sos.astype(F64) / sos[:, 3:4], axis % x.ndim + 1
    states = None if zi is None else _checked_states(as_array(zi), len(sos), x, place)
    y, last = (_cascade if holds_tracer([sos, x, states]) else _compiled_cascade)(sos, x.astype(F64), states)
    y = np.moveaxis(y.astype(x.dtype), -1, axis)
    return y if zi is None else (y, np.moveaxis(last, -1, place))


def _checked_states(zi: Any, sections: int, x: Any, place: int) -> Any:
    """`[sections, ..., 2]`, from SciPy's layout, which has the pair in the place of time."""
    expected = [sections, *x.shape[:-1]]
    expected.insert(place, 2)
    if dims_of(zi.shape) != dims_of(expected):
        raise scope.refuse(f"zi must have the shape {expected}, not {list(zi.shape)}")
    return np.moveaxis(zi.astype(F64), place, -1)


def _cascade(sos: Any, x: Any, states: Any) -> tuple[Any, Any]:
    """In transposed direct form II. All sections share one loop, where their chains of arithmetic overlap."""
    sections = [tuple(section) for section in sos]

    def step(delays: tuple[Any, ...], sample: Any) -> tuple[tuple[Any, ...], Any]:
        following: list[Any] = []
        for (b0, b1, b2, _, a1, a2), first, second in zip(sections, delays[::2], delays[1::2], strict=True):
            y = b0 * sample + first
            following += [b1 * sample - a1 * y + second, b2 * sample - a2 * y]
            sample = y
        return tuple(following), sample

    initial = tuple(0.0 if states is None else states[i, ..., j] for i in range(len(sos)) for j in range(2))
    last, y = scan(step, initial, x, axis=-1)
    return y, np.stack([np.stack(last[i : i + 2], -1) for i in range(0, len(last), 2)])


def _compiled_cascade(sos: Array, x: Array, states: Array | None) -> tuple[Array, Array]:
    """`_cascade` on arrays, where a loop in Python would take longer than the audio lasts."""
    rows, shape = math.prod(x.shape[:-1]), (len(sos), *x.shape[:-1], 2)
    states = np.zeros(shape) if states is None else states
    feeds = {"sos": sos, "x": x.reshape(rows, x.shape[-1]), "states": states.reshape(len(sos), rows, 2)}
    y, last = _program(len(sos)).run(feeds).values()
    return y.reshape(x.shape), last.reshape(shape)


@cache
def _program(sections: int) -> Program:
    """The coefficients are an input, so it serves every filter of this order."""
    return trace(_cascade, {"sos": f"{sections},6,f64", "x": "B,T,f64", "states": f"{sections},B,2,f64"}).compile()
