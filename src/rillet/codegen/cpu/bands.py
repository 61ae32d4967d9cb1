"""A loop over bands that threads share. Each thread runs whole bands, in its own copies of the buffers between kernels.

The loop is one job with a part for each thread, and the number of the part says which copies to use. Within its part,
a thread claims runs of bands until none is left, so one that is slow or asleep delays nobody.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from rillet.codegen.cpu import parallel, processor
from rillet.codegen.cpu.sizes import enter_trip, evaluate
from rillet.codegen.ir.buffers import Buffer, Positions, View
from rillet.codegen.ir.steps import Call, Repeat, Step, views_of, walk
from rillet.codegen.llvm.builder import POINTER, Builder, Index, Value
from rillet.graph import F64, I64, Dim, dims
from rillet.support.memory import ALIGNMENT
from rillet.target import abi

_CLAIMS_PER_THREAD = 16


class SharedBands:
    def __init__(self, loop: Repeat, threads: int, tables: abi.Tables, timers: Iterator[int] | None) -> None:
        self._loop, self._threads, self._tables, self._timers = loop, threads, tables, timers
        self.calls = [step for step in walk(loop.body) if isinstance(step, Call)]
        views = [view for call in self.calls for view in views_of(call)]
        loops = [step for step in walk([loop]) if isinstance(step, Repeat)]
        self.buffers = [*dict.fromkeys(view.buffer for view in views if not isinstance(view.buffer, Positions))]
        sizes = (size for call in self.calls for size in call.sizes)
        counts = (dim for each in loops for dim in (each.count, *each.indices.values()))
        own = {name for each in loops for name in (each.counter, *each.indices)}
        self._outer_symbols = sorted(dims.symbols_of(*(view.offset for view in views), *sizes, *counts) - own)

    # In the caller

    def parts(self, k: Builder, symbols: Mapping[str, Index]) -> Index:
        """As many threads as the work pays for."""
        values = dict(symbols)

        def cycles(step: Step) -> Value:
            if isinstance(step, Repeat):
                enter_trip(k, step, 0, values)
                first, *others = map(cycles, step.body)
                return sum(others, first) * k.value(evaluate(k, step.count, values)).to(F64)
            assert isinstance(step, Call)
            per_point = step.schedule.cycles / math.prod(step.kernel.size_hints)
            return k.value(evaluate(k, step.work, values)).to(F64) * per_point

        return k.smaller((cycles(self._loop) / k.target.costs.cycles_per_part).to(I64), self._threads)

    def record(
        self, k: Builder, frame: Value, symbols: Mapping[str, Index], bases: Sequence[Value], rooms: Sequence[Index]
    ) -> Value:
        """The job's arguments. `rooms` has the bytes in the slot of each private buffer.

        Buffers may share a slot, so it is the slot that is divided among the threads.
        """
        pitches = (room // (self._threads * ALIGNMENT) * ALIGNMENT for room in rooms)
        unclaimed = k.value(self._trips_and_claims(k, symbols)[1]) << 32
        return k.table([unclaimed, frame, *(symbols[name] for name in self._outer_symbols), *bases, *pitches])

    def _trips_and_claims(self, k: Builder, symbols: Mapping[str, Index]) -> tuple[Index, Index]:
        trips = evaluate(k, self._loop.count, symbols)
        return trips, k.larger(k.smaller(trips, _CLAIMS_PER_THREAD * self._threads), 0)

    # In each thread

    def define_task(self, k: Builder, function_of: Callable[[Call], str]) -> None:
        """The body of `task(record, part, parts)`."""
        self._k, self._function_of, (record, part, self._parts) = k, function_of, k.arguments
        fields = (k.offset(record, i, I64) for i in itertools.count(1))
        self._frame = k.load(next(fields), POINTER)
        self._symbols: dict[str, Index] = {name: k.load(next(fields), I64) for name in self._outer_symbols}
        self._bases: dict[Buffer, Value] = {buffer: k.load(next(fields), POINTER) for buffer in self.buffers}
        for buffer in self._loop.private:
            self._bases[buffer] = k.offset(self._bases[buffer], k.load(next(fields), I64) * part)

        trips, claims = self._trips_and_claims(k, self._symbols)
        with k.repeat() as leave_if:
            with (
                parallel.claim(k, record, from_front=part.equal(0)) as (was_left, claim),
                k.loop((claim + 1) * trips // claims, claim * trips // claims) as trip,
            ):
                enter_trip(k, self._loop, trip, self._symbols)
                self._block(self._loop.body)
            leave_if(~was_left)

    def _size(self, dim: Dim) -> Index:
        return evaluate(self._k, dim, self._symbols)

    def _slot(self, slot: int) -> Value:
        return self._k.offset(self._frame, slot, I64)

    def _address(self, view: View) -> Value:
        k, offset = self._k, self._size(view.offset)
        return k.offset(self._bases[view.buffer], offset, view.dtype) if view.buffer in self._bases else k.value(offset)

    def _block(self, steps: Sequence[Step]) -> None:
        k = self._k
        for step in steps:
            if isinstance(step, Repeat):
                with k.loop(self._size(step.count)) as trip:
                    enter_trip(k, step, trip, self._symbols)
                    self._block(step.body)
                continue
            assert isinstance(step, Call)
            if self._timers is None:
                self._call(step)
                continue
            start = processor.clock(k)
            self._call(step)
            ticks, runs = (self._slot(self._tables.slot_of(name)) for name in abi.timer_of(next(self._timers)))
            k.add_shared(ticks, (processor.clock(k) - start) // self._parts)  # the parts pass their time together
            k.add_shared(runs, 1)

    def _call(self, call: Call) -> None:
        k = self._k
        function, arguments = k.address_of(self._function_of(call)), call.arguments(self._address, self._size)
        if not call.kernel.subscripts:
            k.call(function, *arguments)
            return
        k.call(function, *arguments, fault := k.table([0, 0, 0]))
        self._report(fault, len(self._tables.indexing_origins))
        self._tables.indexing_origins.append(call.indexing_origins)

    def _report(self, fault: Value, call: int) -> None:
        """A thread that meets an index out of range stops. The first to do so fills in the frame."""
        k = self._k
        which, index, length = (k.load(k.offset(fault, i, I64), I64) for i in range(3))
        with k.when(which > 0):
            with k.when(k.exchange_shared(self._slot(abi.Frame.FAULT), 0, which)):
                k.store(self._slot(abi.Frame.FAULT_INDEX), index)
                k.store(self._slot(abi.Frame.FAULT_LENGTH), length)
                k.store(self._slot(abi.Frame.DETAIL), k.value(call))
            k.finish()
