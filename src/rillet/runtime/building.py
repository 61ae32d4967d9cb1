"""The surroundings of making graphs and code."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextvars import copy_context
from typing import TypeVar

from rillet.graph import Error
from rillet.graph.limits import within_room
from rillet.support.interrupts import delaying_forks

T = TypeVar("T")

_OBJECTS_PER_COLLECTION = 1_000_000


def building(error: type[Error], work: Callable[[], T]) -> T:
    """Any number of threads may build at once, and a fork waits for them. Running out of room raises `error`.

    The work gets a copy of the context variables, so that an interrupt leaves no scope or budget open.
    """
    with within_room(error):
        return delaying_forks(lambda: _collecting_seldom(lambda: copy_context().run(work)))


def _collecting_seldom(work: Callable[[], T]) -> T:
    """Most of what a build makes stays alive, and Python's collector would spend a seventh of the time seeing that.

    The thresholds are put back twice rather than in `finally`, for the reason that `support/interrupts.py` gives.
    """
    usual = gc.get_threshold()
    if not 0 < usual[0] < _OBJECTS_PER_COLLECTION:  # by the program's choice, or by another build's
        return work()
    try:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        result = work()
        gc.set_threshold(*usual)
        return result
    except BaseException:
        gc.set_threshold(*usual)
        raise
