"""When to give back the memory that one large input needed."""

from __future__ import annotations

import weakref
from typing import Protocol

LARGE_BYTES = 1 << 20
"""Less than this is not worth giving back."""

_OVERSIZE = 4
_LEAST_PATIENCE, _MOST_PATIENCE = 8, 256


class Holder(Protocol):
    def release_memory(self) -> None: ...


class Reclaimer:
    """Releases large arenas after several runs in a row have needed under a quarter of the largest.

    Each release doubles the number of runs that the next one waits for, so sizes that alternate keep their memory.
    Threads share a reclaimer without a lock: a lost update only moves a release by a run.
    """

    def __init__(self) -> None:
        self.largest = 0
        """The bytes of the largest arena, or 0 while none is large."""
        self._holders: set[weakref.ref[Holder]] = set()
        self._small_runs, self._patience = 0, _LEAST_PATIENCE

    def note_run(self, holder: Holder, held: int, used: int) -> None:
        if held >= LARGE_BYTES:
            self._holders.add(weakref.ref(holder, self._holders.discard))
            self.largest = max(self.largest, held)
        self._small_runs = self._small_runs + 1 if used * _OVERSIZE < self.largest else 0
        if self._small_runs > self._patience:
            for reference in self._holders.copy():
                if found := reference():
                    found.release_memory()
                self._holders.discard(reference)
            self.largest, self._small_runs, self._patience = 0, 0, min(2 * self._patience, _MOST_PATIENCE)
