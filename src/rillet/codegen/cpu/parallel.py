"""Fork and join in generated code, through a few words that the caller and its workers share.

The parts of a job are claimed, not assigned, so the caller never waits for a worker that is asleep.
The caller takes them from the front and workers from the back, which keeps each near the data that it wrote last.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rillet.codegen.cpu import processor
from rillet.codegen.llvm.builder import POINTER, Builder, Module, Value
from rillet.graph import BOOL, I64
from rillet.target.abi import Pool

FORK = "fork"
_IDLE_SPINS = 1 << 15  # about a millisecond


def _slot(k: Builder, pool: Value, slot: Pool) -> Value:
    return k.offset(pool, slot, I64)


@contextmanager
def claim(k: Builder, unclaimed: Value, *, from_front: Value) -> Iterator[tuple[Value, Value]]:
    """Try for one of a range of numbers, kept like `Pool.UNCLAIMED`. The block runs if that succeeds.

    It gives whether any was left, which also holds after the block, and the number.
    """
    word = k.load_shared(unclaimed)
    first, end = word & 0xFFFFFFFF, word >> 32
    rest = k.select(from_front, word + 1, word - (1 << 32))
    with k.when(first < end), k.when(k.exchange_shared(unclaimed, word, rest)):
        yield first < end, k.select(from_front, first, end - 1)


def _try_part(k: Builder, pool: Value, *, from_front: bool) -> Value:
    """Claim a part and do it. False if none was left."""
    with claim(k, pool, from_front=k.value(from_front, BOOL)) as (was_left, part):
        task, arguments = (k.load(_slot(k, pool, slot), POINTER) for slot in (Pool.TASK, Pool.ARGUMENTS))
        if not from_front:
            processor.set_float_mode(k, k.load(_slot(k, pool, Pool.FLOAT_MODE), processor.float_mode(k).dtype))
        k.call(task, arguments, part, k.load(_slot(k, pool, Pool.PARTS), I64))
        k.add_shared(_slot(k, pool, Pool.FINISHED), 1)
    return was_left


def define_fork(module: Module) -> None:
    """`fork(pool, task, arguments, parts)` calls `task(arguments, part, parts)` once for each part."""
    with module.function(FORK, [POINTER, POINTER, POINTER, I64]) as k:
        pool, task, arguments, parts = k.arguments
        with k.when(pool.equal(0) | (parts <= 1)):
            k.call(task, arguments, 0, 1)
            k.finish()
        job = {Pool.TASK: task, Pool.ARGUMENTS: arguments, Pool.PARTS: parts, Pool.FLOAT_MODE: processor.float_mode(k)}
        for slot, value in job.items():
            k.store(_slot(k, pool, slot), value)
        finished = _slot(k, pool, Pool.FINISHED)
        k.store_shared(finished, 0)
        k.store_shared(pool, parts << 32)
        with k.repeat() as leave_if:
            leave_if(~_try_part(k, pool, from_front=True))
        with k.repeat() as leave_if:
            leave_if(k.load_shared(finished).equal(parts))
            processor.pause(k)


def define_work(module: Module) -> None:
    """`work(pool)` does parts as they come, and returns once the pool has been idle for a while."""
    with module.function("work", [POINTER], public=True) as k:
        (pool,) = k.arguments
        mode, idle = processor.float_mode(k), k.variable(0)
        with k.repeat() as leave_if:
            is_wanted = _try_part(k, pool, from_front=False) | (k.load_shared(_slot(k, pool, Pool.RUNNING)) > 0)
            idle.set(k.select(is_wanted, 0, idle.get() + 1))
            leave_if(idle.get() > _IDLE_SPINS)
            processor.pause(k)
        processor.set_float_mode(k, mode)
