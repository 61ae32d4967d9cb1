"""Worker threads. They spin in generated code while there is work about, and sleep otherwise."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from rillet.runtime.bridge import Bridge
from rillet.support.interrupts import shielded
from rillet.support.memory import aligned_empty
from rillet.target.abi import Pool


class Workers:
    """Helpers for one run at a time. The bridge claims them, and a run that finds them taken does its parts itself."""

    def __init__(self, count: int, bridge: Bridge) -> None:
        self._words = aligned_empty(Pool.SIZE * 8).view(np.int64)
        self._words[:] = 0
        self._address: int = self._words.ctypes.data
        self._asleep: set[SimpleQueue[None]] = set()
        for _ in range(count):
            threading.Thread(target=self._serve, args=(bridge.work,), name="rillet worker", daemon=True).start()

    def _serve(self, work: Callable[[int], None]) -> None:
        bell: SimpleQueue[None] = SimpleQueue()
        while True:
            work(self._address)
            self._asleep.add(bell)
            bell.get()
            self._asleep.remove(bell)

    def wake(self) -> int:
        """Gives the pool's address."""
        for bell in self._asleep.copy():
            if bell.empty():
                bell.put(None)
        return self._address


_pools: dict[int, Workers] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # threads do not survive a fork


def workers_for(threads: int, bridge: Bridge) -> Workers:
    """Programs with the same number of threads share their workers."""
    if threads not in _pools:
        shielded(lambda: _pools.get(threads) or _pools.setdefault(threads, Workers(threads - 1, bridge)))
    return _pools[threads]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
