"""Storage that grows, taken from the far end of the arena while temporaries are laid out from its start.

Storage that is too small moves to a stretch of twice what it needs, so an append takes constant time on average.
The stretch that it leaves is not used again in that call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rillet.codegen.ir.buffers import Growing
from rillet.codegen.llvm.builder import POINTER, Builder, Index, Value
from rillet.graph import I64
from rillet.support.memory import ALIGNMENT
from rillet.target.abi import SLACK


class GrowingStorage:
    def __init__(self, k: Builder, arena: Value, capacity: Value, storages: Iterable[Growing]) -> None:
        self._k, self._end = k, k.offset(arena, capacity)
        self._taken = k.variable(capacity & ALIGNMENT - 1)
        self._records = {storage: k.table([arena, 0]) for storage in storages}
        """The address of each, and its bytes."""

    def taken(self) -> Value:
        """Bytes of the arena."""
        return self._taken.get()

    def base(self, storage: Growing) -> Value:
        return self._k.load(self._records[storage], POINTER)

    def reserve(self, storage: Growing, size: Index, check_arena: Callable[[], None]) -> None:
        """`check_arena` ends the call if the arena does not hold all that is `taken`."""
        k, record = self._k, self._records[storage]
        held = k.load(k.offset(record, 1, I64), I64)
        with k.when(held < size + SLACK):
            larger = k.value(2 * (size + SLACK) + (ALIGNMENT - 1)) & -ALIGNMENT
            self._taken.set(taken := self.taken() + larger)
            check_arena()
            old, new, lanes = self.base(storage), k.offset(self._end, -taken), k.target.lanes(I64)
            with k.loop(held, 0, lanes * I64.itemsize) as at:
                k.store(k.offset(new, at), k.load(k.offset(old, at), I64, lanes))
            k.store(record, new)
            k.store(k.offset(record, 1, I64), larger)
