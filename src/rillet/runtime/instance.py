"""An executable together with the memory of one stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy import empty  # a step saves the look-up, which is slow in a module with `__getattr__`

from rillet.graph import F32, Array, InputError, is_float
from rillet.graph.streaming import PEAKS
from rillet.runtime.bridge import WRITABLE
from rillet.runtime.executable import Context, Executable, Sizing
from rillet.runtime.feeds import deliver, destinations
from rillet.runtime.reclaiming import LARGE_BYTES, Reclaimer
from rillet.target.abi import PULSES, TICK, WRITTEN, Frame, next_size


class Instance:
    """Its state and arena are allocated and touched here, so that a step needs no more.

    `roll_back` undoes all since `begin`. A pulse keeps the state that it started from, or a journal of it, so for one
    pulse it is enough to turn back the tick and undo that. Whatever does more calls `back_up` first.
    """

    def __init__(self, executable: Executable, sizing: Sizing) -> None:
        self.executable, self.interface = executable, executable.interface
        self._context = Context(executable)
        self._frame, tables = self._context.words, self.interface.tables
        self._tick, self._pulses = tables.symbols[TICK], tables.symbols[PULSES]
        self._written = tables.symbols.get(WRITTEN)
        self.may_fail = bool(tables.guards or tables.indexing_origins or tables.host_calls)
        self._match, self._reclaimer = executable.bridge.match, Reclaimer()
        self._was_loaded = False
        self._began = 0, sizing, False
        self._backups: tuple[tuple[Array, Array], ...] = ()
        try:
            self._context.start(sizing)
            self.resize(sizing)
            if self.interface.pulsing:  # a call of no pulses lays out the arena
                self.run(0, [self._context.memory] * len(self.interface.inputs))
                self._context.arena.fill(0)
        except (MemoryError, ValueError) as error:
            raise InputError(f"this stream needs more memory than there is: {error}.") from None

    def suits(self, sizing: Sizing) -> bool:
        """Whether its state lies as those sizes need it."""
        if self.interface.pulsing:
            return sizing == self.sizing
        return all(sizing.symbols[name] == self.sizing.symbols[name] for name in self.interface.state.shaping)

    def resize(self, sizing: Sizing) -> None:
        """Take other sizes that it `suits`."""
        pairs = zip(self.executable.early_outputs, sizing.outputs, strict=True)
        self.sizing, self._output_specs = sizing, tuple((name, dtype, shape) for name, (shape, dtype) in pairs)
        self._staging: dict[str, Array] = {}
        """Where outputs go first when the caller's arrays cannot be written directly, as when they overlap a feed."""
        self._context.set_sizes(sizing)

    @property
    def kept_sizes(self) -> dict[str, int]:
        return {name: self.sizing.symbols[name] for name in self.interface.state.own_symbols}

    def keep_growth(self) -> None:
        """After a step, which has left the new lengths of the caches in the frame."""
        slots = self.interface.tables.symbols
        self.set_lengths({name: self._frame[slots[next_size(name)]] for name in self.interface.state.growing})

    def set_lengths(self, lengths: Mapping[str, int]) -> None:
        """The frame keeps the sizes of the last call, which undoing it needs."""
        self.sizing = self.sizing._replace(symbols={**self.sizing.symbols, **lengths})

    def begin(self) -> None:
        if self._written:
            self._frame[self._written] = 0
            self._reclaim()
        self._began, self._backups = (self._frame[self._tick], self.sizing, self._was_loaded), ()

    def back_up(self, place: Array | None = None) -> None:
        """By default, all of the state."""
        place = self._context.memory if place is None else place
        if not any(saved is place for saved, _ in self._backups):
            self._backups += ((place, place.copy()),)

    def roll_back(self) -> None:
        """It may itself be interrupted, and called again."""
        self._context.undo()
        for place, value in reversed(self._backups):
            place[...] = value
        self._frame[self._tick], sizing, self._was_loaded = self._began
        self._frame[self._pulses], self._frame[Frame.FAULT] = 1, 0
        self.resize(sizing)

    def reset(self) -> None:
        self.back_up()
        self._context.start(self.sizing)
        self._was_loaded = False

    @property
    def has_begun(self) -> bool:
        return self._was_loaded or bool(self._frame[self._tick])

    def state(self, name: str) -> Array:
        return self._context.state(name, self.sizing)

    def states(self) -> dict[str, Array]:
        """Their very memory."""
        return {name: self.state(name) for name in self.interface.state.layouts}

    def load(self, states: Mapping[str, Array]) -> None:
        """Only before the first call, when no ring has a second copy of its history."""
        # No output depends on the peaks, so a snapshot that has none goes on from zeros.
        for name in sorted(states.keys() ^ (self.interface.state.layouts.keys() - ({PEAKS} - states.keys()))):
            raise InputError(f'the state "{name}" is {"unknown" if name in states else "missing"}.')
        for name, value in states.items():
            own = self.state(name)
            # Older snapshots hold the histories of a float16 or bfloat16 model in that dtype.
            widens = own.dtype == F32 and is_float(value.dtype) and value.itemsize == 2
            if own.shape != value.shape or not (widens or own.dtype == value.dtype.newbyteorder("=")):
                given, needed = (f"{x.dtype} {list(x.shape)}" for x in (value, own))
                raise InputError(f'the state "{name}" is {given}, not {needed}.')
            own[...] = value
        self._was_loaded = True

    def step(self, arrays: list[Array], out: Any) -> dict[str, Array]:
        """One pulse, into the arrays of `out`, or into new ones if that is None."""
        context, results = self._context, out
        if out is None:
            results, arguments = {}, arrays.copy()
            for name, dtype, shape in self._output_specs:
                results[name] = result = empty(shape, dtype)
                arguments.append(result)
            context.invoke(arguments, 0)
            if self.interface.late:
                results |= context.late_outputs()
                results = {name: results[name] for name in self.interface.outputs}
        elif (
            self.interface.late
            or (outputs := self._match(out, self._output_specs, WRITABLE)) is None
            or not context.invoke(arrays + outputs, len(outputs))
        ):
            results = destinations(out, self.interface.outputs)
            self._staging = self._staging or {name: empty(shape, dtype) for name, dtype, shape in self._output_specs}
            context.invoke([*arrays, *self._staging.values()], 0)
            deliver(self._staging | context.late_views() if self.interface.late else self._staging, results)
        if context.is_large and not self._written:  # a journal must last until the next call begins
            self._reclaim()
        return results  # type: ignore[no-any-return]

    def _reclaim(self) -> None:
        if self._context.arena.size >= LARGE_BYTES:
            self._reclaimer.note_run(self._context, *self._context.take_usage())

    def run(self, pulses: int, arrays: Sequence[Array]) -> dict[str, Array]:
        """Many pulses in one native call. What is streamed has them as an extra first axis."""
        results = {name: empty((pulses, *shape), dtype) for name, dtype, shape in self._output_specs}
        if pulses > 1:
            self.back_up()
        if pulses and self._written:  # any pulse may need a larger arena, and must then start again by itself
            streamed = self.interface.pulsing.inputs if self.interface.pulsing else {}
            for i in range(pulses):
                fed = (x[i] if name in streamed else x for name, x in zip(self.interface.inputs, arrays, strict=True))
                self._context.call(self.sizing, *fed, *(y[i] for y in results.values()))
            return results
        self._frame[self._pulses] = pulses
        self._context.call(self.sizing, *arrays, *results.values())
        self._frame[self._pulses] = 1
        return results

    def undo_pulse(self) -> None:
        self._context.undo()
        self._frame[self._tick] -= 1
