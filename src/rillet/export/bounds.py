"""The most that a size can be, given a bound on each of its symbols."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence

from rillet.graph import CompileError, Dim, Graph, dims

_LARGEST_BOUND = (1 << 31) - 1


class Bounds:
    """The user's `bounds`. An input's size goes by its symbol, and one that data decides by its node's name."""

    def __init__(self, graph: Graph, arguments: Sequence[str], stated: Mapping[str, int]) -> None:
        if not isinstance(stated, Mapping):
            raise CompileError(f'bounds must be a dict such as {{"T": 1000}}, not {stated!r}.')
        self._binders = {name: node.origin for node in graph.walk() for name in node.op.binds}
        known = dict.fromkeys([*arguments, *([] if graph.pulsing else self._binders.values())])
        for name, bound in stated.items():
            if name not in known:
                listed = ", ".join(f'"{other}"' for other in known) or "nothing"
                raise CompileError(f'"{name}" is no size of this model. It takes bounds for {listed}.')
            if not isinstance(bound, numbers.Integral) or not 0 <= int(bound) <= _LARGEST_BOUND:
                raise CompileError(f'the bound of "{name}" must be a whole number from 0 to 2^31 - 1, not {bound!r}.')
        if missing := [name for name in arguments if name not in stated]:
            example = ", ".join(f'"{name}": ...' for name in missing)
            raise CompileError(
                "cannot export a model whose sizes have no limit: its memory is set aside ahead of any call. "
                f"Give bounds={{{example}}}, or load it with inputs={{...}} that fix those sizes."
            )
        keys = {name: name for name in arguments} | self._binders
        self.limits = {symbol: int(stated[key]) for symbol, key in keys.items() if key in stated}

    def most(self, dim: Dim, further: Mapping[str, int] | None = None) -> int:
        """An upper bound, which is exact for a size that only grows with its symbols."""
        found = dims.upper_bound(dim, frozenset({**self.limits, **(further or {})}.items()))
        if found == math.inf:
            node = min(self._binders.get(name, name) for name in dims.symbols_of(dim) - self.limits.keys())
            raise CompileError(
                f'cannot export "{node}": it takes a size from the data, and memory is set aside ahead of any call. '
                f'Give the most that this size can be, as bounds={{"{node}": ...}}.'
            )
        return max(int(found), 0)

    def most_elements(self, shape: Sequence[Dim], further: Mapping[str, int] | None = None) -> int:
        return math.prod(self.most(dim, further) for dim in shape)
