"""The contract between generated code and its caller: `int64 run(void **arrays, int64 *frame)`."""

from __future__ import annotations

from enum import IntEnum, auto

ENTRY = "run"


class Frame(IntEnum):
    """Slots of the frame. The values of symbols follow them."""

    FUNCTION = 0
    WEIGHTS = auto()
    ARENA = auto()
    CAPACITY = auto()
    USED = auto()
    """The most of the arena that any run has needed since the caller zeroed this."""
    STATE = auto()
    POOL = auto()
    HOST = auto()
    """`int64 host(int64 step, void **arrays, void *data)`, which returns non-zero on failure."""
    HOST_DATA = auto()
    POLL = auto()
    """`int64 poll()`, which a long loop calls now and then. It returns non-zero to stop the run. May be null."""
    ENTROPY = auto()
    DETAIL = auto()
    """More about the status: the bytes needed, or the number of the guard or of the kernel call."""
    FAULT = auto()
    FAULT_INDEX = auto()
    FAULT_LENGTH = auto()
    SYMBOLS = auto()


class Status(IntEnum):
    DONE = 0
    NEEDS_MEMORY = auto()
    TOO_LARGE = auto()
    GUARD_FAILED = auto()
    BAD_INDEX = auto()
    HOST_FAILED = auto()
    INTERRUPTED = auto()
