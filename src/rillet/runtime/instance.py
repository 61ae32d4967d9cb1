"""An executable together with the memory of one stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rillet.graph import F32, Array, InputError, is_float
from rillet.graph.streaming import PEAKS
from rillet.runtime.bridge import WRITABLE
from rillet.runtime.executable import Context, Executable, Sizing
from rillet.runtime.feeds import deliver, destinations
from rillet.runtime.reclaiming import LARGE_BYTES, Reclaimer
from rillet.target.abi import PULSES, TICK, Frame


class Instance:
    """Its state and arena are allocated and touched here, so that a step needs no more.

    `roll_back` undoes all since `begin`. A pulse never overwrites the state that it started from, so for one pulse
    it is enough to turn back the tick. Whatever does more calls `back_up` first.
    """

    def __init__(self, executable: Executable, sizing: Sizing) -> None:
        self.executable, self.interface, self.sizing = executable, executable.interface, sizing
        self._context = Context(executable)
        self._frame, tables = self._context.words, self.interface.tables
        self._tick, self._pulses = tables.symbols[TICK], tables.symbols[PULSES]
        self.may_fail = bool(tables.guards or tables.indexing_origins or tables.host_calls)
        pairs = zip(executable.early_outputs, sizing.outputs, strict=True)
        self._output_specs = tuple((name, dtype, shape) for name, (shape, dtype) in pairs)
        self._match, self._reclaimer = executable.bridge.match, Reclaimer()
        self._was_loaded = False
        self._first_tick = 0
        self._backup: tuple[Array, bool] | None = None
        try:
            self._context.start(sizing)
            self._context.set_sizes(sizing)
            if self.interface.pulsing:  # a call of no pulses lays out the arena
                self.run(0, [self._context.memory] * len(self.interface.inputs))
                self._context.arena.fill(0)
        except (MemoryError, ValueError) as error:
            raise InputError(f"this stream needs more memory than there is: {error}.") from None

    def begin(self) -> None:
        self._first_tick, self._backup = self._frame[self._tick], None

    def back_up(self) -> None:
        self._backup = self._backup or (self._context.memory.copy(), self._was_loaded)

    def roll_back(self) -> None:
        """It may itself be interrupted, and called again."""
        if self._backup:
            self._context.memory[...], self._was_loaded = self._backup
        self._frame[self._tick], self._frame[self._pulses], self._frame[Frame.FAULT] = self._first_tick, 1, 0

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
        return {name: self.state(name).copy() for name in self.interface.state.layouts}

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
            results = {}
            for name, dtype, shape in self._output_specs:
                results[name] = np.empty(shape, dtype)
            context.invoke([*arrays, *results.values()], 0)
            if self.interface.late:
                results |= context.late_outputs()
                results = {name: results[name] for name in self.interface.outputs}
        elif (
            self.interface.late
            or (outputs := self._match(out, self._output_specs, WRITABLE)) is None
            or not context.invoke(arrays + outputs, len(outputs))
        ):
            results = destinations(out, self.interface.outputs)
            context.invoke([*arrays, *self._staging.values()], 0)
            deliver(self._staging | context.late_views() if self.interface.late else self._staging, results)
        if context.is_large and context.arena.size >= LARGE_BYTES:
            self._reclaimer.note_run(context, *context.take_usage())
        return results  # type: ignore[no-any-return]

    @cached_property
    def _staging(self) -> dict[str, Array]:
        """Where outputs go first when the caller's arrays cannot be written directly, as when they overlap a feed."""
        return {name: np.empty(shape, dtype) for name, dtype, shape in self._output_specs}

    def run(self, pulses: int, arrays: Sequence[Array]) -> dict[str, Array]:
        """Many pulses in one native call. What is streamed has them as an extra first axis."""
        results = {name: np.empty((pulses, *shape), dtype) for name, dtype, shape in self._output_specs}
        if pulses > 1:
            self.back_up()
        self._frame[self._pulses] = pulses
        self._context.call(self.sizing, *arrays, *results.values())
        self._frame[self._pulses] = 1
        return results

    def undo_pulse(self) -> None:
        self._frame[self._tick] -= 1
