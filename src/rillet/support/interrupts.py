"""Locks and calls into LLVM that survive an interrupt, a fork and the end of the process.

Python runs signal handlers in the main thread, between almost any two calls, and they may raise. `finally` is no
defence, since the exception may come as the clean-up begins. So the clean-up here is written twice: once inside the
`try`, and once as the first thing in its handler.
"""

from __future__ import annotations

import _thread
import atexit
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

S = TypeVar("S")
T = TypeVar("T")

_POLL_SECONDS = 0.001
_SIGNAL_POLL_SECONDS = 0.05

_watcher: ContextVar[Callable[[], None] | None] = ContextVar("watcher", default=None)
_gate = threading.RLock()
"""Held during a fork, so that no work begins."""
_busy: dict[object, int] = {}
"""The thread of each piece of work that a fork must wait for."""
_shielded: set[int] = set()
"""The threads that `shielded` has started and that are still at work."""


def watched(work: Callable[[], T], watcher: Callable[[], None]) -> T:
    """Do `work`. Where its long loops look for signals they call `watcher` too, which stops them by raising."""
    context = copy_context()
    context.run(_watcher.set, watcher)
    return context.run(work)


def call_watcher() -> None:
    if watcher := _watcher.get():
        watcher()


def holding(lock: Any, work: Callable[[], T]) -> T:
    """`with lock: return work()`, for an `RLock`."""
    if lock._is_owned():
        return work()
    try:
        lock.acquire()
        result = work()
        lock.release()
        return result
    except BaseException:
        try:  # noqa: SIM105 (entering `suppress` could be interrupted)
            lock.release()
        except RuntimeError:
            pass  # not acquired yet, or released already
        raise


def delaying_forks(work: Callable[[], T]) -> T:
    """For work that holds locks, which a fork would copy. Any number of threads may be at such work."""
    ticket = object()
    try:
        holding(_gate, lambda: _busy.setdefault(ticket, threading.get_ident()))
        result = work()
        del _busy[ticket]
        return result
    except BaseException:
        _busy.pop(ticket, None)
        raise


def shielded(work: Callable[[], T], timeout: float | None = None, meanwhile: Callable[[], None] = lambda: None) -> T:
    """Do `work` where no signal handler runs. An interrupt ends only the wait for it, as does `queue.Empty`.

    Every use of llvmlite goes through here: an exception inside it leaves its lock held, or frees an object twice.
    The calling thread does `meanwhile`: before `work`, if it does that too.
    """
    if threading.get_ident() != threading.main_thread().ident:
        meanwhile()
        return delaying_forks(work)
    outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    is_wanted = True

    def serve() -> None:
        _shielded.add(threading.get_ident())
        try:
            if is_wanted:  # or the process may be past `_before_exit`
                outcomes.put((delaying_forks(work), None))
        except BaseException as error:
            outcomes.put((None, error))
        finally:
            _shielded.remove(threading.get_ident())

    try:
        has_started = _started(serve)
        meanwhile()
        if not has_started:
            return delaying_forks(work)
        result: T
        result, error = _awaited(outcomes, timeout)
    except BaseException:
        is_wanted = timeout is not None
        raise
    if error:
        raise error
    return result


def shielded_map(
    work: Callable[[S], T], items: Sequence[S], threads: int, meanwhile: Callable[[], None] = lambda: None
) -> list[T]:
    """`shielded` for each item, on up to `threads` threads. After an interrupt or an error, no further item begins."""
    pending, results = deque(enumerate(items)), dict[int, T]()
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def drain() -> None:
        try:
            while claimed := _popped(pending):
                results[claimed[0]] = work(claimed[1])
            outcomes.put(None)
        except BaseException as error:
            pending.clear()
            outcomes.put(error)

    def lead() -> None:
        """It outlasts its helpers, so a fork or an exit that waits for it waits for them."""
        helpers = sum(_started(drain) for _ in range(min(threads, len(items)) - 1))
        drain()
        for error in filter(None, [outcomes.get() for _ in range(helpers + 1)]):
            raise error

    try:
        shielded(lead, meanwhile=meanwhile)
    except BaseException:
        pending.clear()
        raise
    return [results[index] for index in range(len(items))]


def _awaited(queue: SimpleQueue[T], timeout: float | None) -> T:
    """`queue.get`, in short waits. A signal that comes just before a wait does not end it, nor does any on Windows."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        try:
            return queue.get(timeout=_SIGNAL_POLL_SECONDS)
        except Empty:
            if time.monotonic() >= deadline:
                raise


def _popped(queue: deque[T]) -> T | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


def _started(function: Callable[[], None]) -> bool:
    """`threading.Thread.start` takes locks of its own, which an interrupt can leave held."""
    try:
        _thread.start_new_thread(function, ())
    except RuntimeError as error:
        if "new thread" not in str(error):  # a signal handler raised it
            raise
        return False  # the process is at its limit of threads, or is ending
    return True


def _before_fork() -> None:
    _gate.acquire()
    while set(_busy.copy().values()) - {threading.get_ident()}:
        _gate.release()
        time.sleep(_POLL_SECONDS)
        _gate.acquire()


def _in_child() -> None:
    _shielded.clear()
    _gate.release()


@atexit.register
def _before_exit() -> None:
    """LLVM's globals must outlive a compile whose caller was interrupted."""
    while _shielded:
        time.sleep(_POLL_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_gate.release, after_in_child=_in_child)
