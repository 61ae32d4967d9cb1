"""What a cache holds, as ranges of addresses, so that a transfer of any length is one step."""

from __future__ import annotations

import numpy as np

from rillet.graph import Array

_BLUR = 0.5
_DEPTHS = (np.arange(16)[:, None] + 0.5) / 16


def hit_rate(distance: Array) -> Array:
    """Hit rates by reuse distance, as a share of the capacity. Sets fill unevenly, so the drop is gradual."""
    return np.asarray(0.5 + (1 - distance) / (2 * _BLUR)).clip(0, 1)


class Contents:
    """Disjoint ranges, the most recently used first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._starts = self._ends = np.empty(0)

    def touch(self, start: int, end: int, *, turns_back: bool = False) -> float:
        """The share of these addresses that hit. A read that `turns_back` starts where the last one ended."""
        overlaps = np.maximum(np.minimum(self._ends, end) - np.maximum(self._starts, start), 0)
        distances = np.cumsum(self._ends - self._starts) / self._capacity
        spared = _DEPTHS * overlaps / self._capacity if turns_back else np.zeros((1, 1))
        hits = float(overlaps @ hit_rate(distances - spared).mean(0))
        kept = np.searchsorted(distances, 1 + _BLUR) + 1
        self._starts, self._ends = self._starts[:kept], self._ends[:kept]
        self.forget(start, end)
        self._starts, self._ends = np.concatenate([[start], self._starts]), np.concatenate([[end], self._ends])
        return hits / (end - start)

    def forget(self, start: int, end: int) -> None:
        starts, ends = self._starts.repeat(2), self._ends.repeat(2)
        ends[::2], starts[1::2] = np.minimum(self._ends, start), np.maximum(self._starts, end)
        left = starts < ends
        self._starts, self._ends = starts[left], ends[left]
