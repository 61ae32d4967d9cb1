"""The surroundings of making graphs and code."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from typing import TypeVar

from rillet.graph import Error
from rillet.graph.limits import within_room
from rillet.support.interrupts import delaying_forks

T = TypeVar("T")


def building(error: type[Error], work: Callable[[], T]) -> T:
    """Any number of threads may build at once, and a fork waits for them. Running out of room raises `error`.

    The work gets a copy of the context variables, so that an interrupt leaves no scope or budget open.
    """
    with within_room(error):
        return delaying_forks(lambda: copy_context().run(work))
