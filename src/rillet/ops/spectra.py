"""Layers that narrow arithmetic would ruin: those of a spectrum, whose quiet bins count as much as its loud ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from rillet.graph import Node, Wire
from rillet.ops import elementwise as mini
from rillet.ops.elementwise import Elementwise
from rillet.ops.reductions import Contraction, Softmax

_MOST_FOLLOWED = 32
_SQUASHING = mini.EXP, mini.TANH, mini.SIGMOID


def is_spectrum(result: Wire, readers_of: Callable[[Wire], Iterable[Node[Any] | None]]) -> bool:
    """Whether it reaches a logarithm, which would magnify the errors of its quiet elements."""
    reached = [result]
    for wire in reached:
        for reader in filter(None, readers_of(wire)):
            function = reader.op.function if isinstance(reader.op, Elementwise) else None
            if function is mini.LOG:
                return True
            weights = (x.value for x in reader.inputs if isinstance(reader.op, Contraction))
            mixes = isinstance(reader.op, Softmax) or any(x is not None and x.min(initial=0) < 0 for x in weights)
            if not (mixes or function in _SQUASHING) and len(reached) < _MOST_FOLLOWED:
                reached += (output for output in reader.outputs if output not in reached)
    return False
