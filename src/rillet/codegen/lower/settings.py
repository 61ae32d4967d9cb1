"""Where the results of a setter lie.

A result stands in the program as a constant whose elements are tickets, which number them. So it is laid out and packed
just as weights are. The packed tickets are then the table by which the setter gathers the real values.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from rillet.codegen.ir.buffers import Persistent, View, Weights
from rillet.codegen.ir.nests import KernelBuilder, LoopNest
from rillet.codegen.passes.settings import Setting
from rillet.graph import I32, I64, Dim, Fact, dims
from rillet.ops import known
from rillet.support.memory import ALIGNMENT
from rillet.target.abi import SLACK

_MOST_TICKETS = (1 << 31) - 1


class SettingsLayout:
    def __init__(self) -> None:
        self.bytes: Dim = 0
        self.packed: dict[Weights, Persistent] = {}
        """Where each buffer of tickets lies, once it holds the values."""
        self._views: dict[int, View] = {}
        self._first_tickets: dict[int, int] = {}
        self._tickets = 1  # packing fills its gaps with 0, which stands for a zero

    def view(self, op: Setting) -> View:
        """As the program reads it."""
        if op.index not in self._views:
            size = op.fact.size
            has_tickets = (
                op.fact.dtype == np.float32 and isinstance(size, int) and 0 < size < _MOST_TICKETS - self._tickets
            )
            self._views[op.index] = self._ticketed(op) if has_tickets else self._reserve(op.fact)
        return self._views[op.index]

    def _ticketed(self, op: Setting) -> View:
        shape, first = known(op.fact.shape), self._tickets
        self._first_tickets[op.index], self._tickets = first, first + math.prod(shape)
        tickets = np.arange(first, self._tickets, dtype=I32).view(op.fact.dtype).reshape(shape)
        return View.dense(Weights(tickets.nbytes, lambda: tickets, is_setting=True), op.fact)

    def _reserve(self, fact: Fact) -> View:
        view = View.dense(Persistent(self.bytes, is_setting=True), fact)
        self.bytes += dims.ceil_divide(fact.size * fact.dtype.itemsize, ALIGNMENT) * ALIGNMENT + SLACK
        return view

    def filling(self, facts: Iterable[Fact], read: Iterable[Weights]) -> tuple[list[View | None], list[LoopNest]]:
        """Where the setter writes each result, and the steps that then fill the buffers that are `read`."""
        values = View.temporary(Fact(np.dtype(np.float32), (self._tickets,)))
        places = [
            values.narrow(0, self._first_tickets[i], fact.size).reshape(fact.shape)
            if i in self._first_tickets
            else self._views.get(i)
            for i, fact in enumerate(facts)
        ]
        tables, start = [], self.bytes
        for buffer in (buffer for buffer in read if buffer.is_setting):
            self.packed[buffer] = Persistent(self.bytes, is_setting=True)
            tables.append(np.pad(buffer.content().ravel().view(I32), (0, -buffer.bytes % ALIGNMENT // I32.itemsize)))
            self.bytes += tables[-1].nbytes
        if not tables:
            return places, []
        table = View.constant(np.concatenate(tables))
        clearing, gathering = KernelBuilder((1,), (), ["settings"]), KernelBuilder(table.shape, (), ["settings"])
        clearing.store(values.narrow(0, 0, 1), clearing.read(View.constant(np.zeros(1, values.dtype))))
        value = gathering.look_up(values, 0, gathering.cast(gathering.load(table), I64), "settings")
        gathering.store(View.dense(Persistent(start, is_setting=True), Fact(values.dtype, table.shape)), value)
        self.bytes += SLACK
        return places, [clearing.finish((0,)), gathering.finish((0,))]
