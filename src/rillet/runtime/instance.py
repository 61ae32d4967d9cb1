"""An executable together with the memory of one stream."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rillet.graph import F32, F64, Array, InputError
from rillet.graph.streaming import PEAKS
from rillet.runtime.bridge import WRITABLE
from rillet.runtime.executable import Context, Executable, Sizing
from rillet.runtime.feeds import deliver, destinations
from rillet.runtime.reclaiming import LARGE_BYTES, Reclaimer
from rillet.runtime.timelines import cut, lengthened
from rillet.target.abi import PULSES, SLOT, TICK, WRITTEN, Frame, next_size


class Instance:
    """Its state and arena are allocated and touched here, so that a step needs no more.

    `roll_back` undoes all since `begin`. A call of a few pulses keeps the state that it started from, or a journal of
    it, so it is enough to turn back the clock and undo that. Whatever does more calls `back_up` first.
    """

    def __init__(self, executable: Executable, sizing: Sizing) -> None:
        self.executable, self.interface = executable, executable.interface
        self._context = Context(executable)
        self._frame, tables = self._context.words, self.interface.tables
        self._tick, self._pulses = tables.symbols[TICK], tables.symbols[PULSES]
        self._slot = tables.symbols.get(SLOT, self._tick)
        self._settings: Mapping[str, Array] | None = None
        """Those that the setter last ran on."""
        self._written = tables.symbols.get(WRITTEN)
        self.may_fail = bool(tables.guards or tables.indexing_origins or tables.host_calls)
        self._match, self._allocate = executable.bridge.match, executable.bridge.allocate
        self._reclaimer = Reclaimer()
        self._was_loaded = False
        self._began = 0, 0, sizing, False
        self._backups: tuple[tuple[Array, Array], ...] = ()
        try:
            self._context.start(sizing)
            self.resize(sizing)
            if self.interface.pulsing:  # a call of no pulses lays out the arena
                self._call(0, [self._context.memory] * self.interface.arrays)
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
        self.sizing, self._pulse_specs = sizing, tuple((name, dtype, shape) for name, (shape, dtype) in pairs)
        self._context.set_sizes(sizing)
        self.pace(1)

    def pace(self, pulses: int) -> None:
        """Have each `step` take so many."""
        pulsing, specs = self.interface.pulsing, self._pulse_specs
        self._output_specs = lengthened(specs, pulsing.outputs, pulses) if pulsing else specs
        self._frame[self._pulses] = pulses
        self._staging: dict[str, Array] = {}
        """Where outputs go first when the caller's arrays cannot be written directly, as when they overlap a feed."""

    def configure(self, settings: Mapping[str, Array]) -> None:
        """They must never change, so that the very same mapping needs no more work."""
        if settings and settings is not self._settings:
            self._settings = None
            self._context.configure(list(settings.values()), self.sizing)
            self._settings = settings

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
        frame = self._frame
        self._began, self._backups = (frame[self._tick], frame[self._slot], self.sizing, self._was_loaded), ()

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
        self._frame[self._tick], self._frame[self._slot], sizing, self._was_loaded = self._began
        self._frame[Frame.FAULT] = 0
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
            widens = (value.dtype, own.dtype) == (F32, F64)  # older snapshots hold a running sum in float32
            if own.shape != value.shape or not (widens or own.dtype == value.dtype.newbyteorder("=")):
                given, needed = (f"{x.dtype} {list(x.shape)}" for x in (value, own))
                raise InputError(f'the state "{name}" is {given}, not {needed}.')
            own[...] = value
        self._was_loaded = True

    def step(self, arrays: list[Array], out: Any) -> dict[str, Array]:
        """One call, into the arrays of `out`, or into new ones if that is None."""
        context, results = self._context, out
        if out is None:
            results = self._allocate(self._output_specs, arguments := arrays.copy())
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
            self._staging = self._staging or self._allocate(self._output_specs, [])
            context.invoke([*arrays, *self._staging.values()], 0)
            deliver(self._staging | context.late_views() if self.interface.late else self._staging, results)
        if context.is_large and not self._written:  # a journal must last until the next call begins
            self._reclaim()
        return results  # type: ignore[no-any-return]

    def _reclaim(self) -> None:
        if self._context.arena.size >= LARGE_BYTES:
            self._reclaimer.note_run(self._context, *self._context.take_usage())

    def run(self, pulses: int, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Any number of pulses, from the start of each streamed input."""
        pulsing, block = self.interface.pulsing, self.interface.state
        assert pulsing
        if pulses > block.undoable:
            self.back_up()
        # A call that starts again must not have passed what it can undo.
        most = block.undoable if self.interface.may_restart or block.is_journalled else max(pulses, 1)
        parts = [self._run_from(first, min(most, pulses - first), arrays) for first in range(0, pulses or 1, most)]
        if len(parts) == 1:
            return parts[0]
        return {
            name: np.concatenate([part[name] for part in parts], line.axis) for name, line in pulsing.outputs.items()
        }

    def _run_from(self, first: int, pulses: int, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """In one call. Code for a fixed pulse takes the pulses along an extra first axis."""
        pulsing = self.interface.pulsing
        assert pulsing
        fed = []
        for name, line in pulsing.inputs.items():
            x = cut(arrays[name], line.axis, first * line.frames, (first + pulses) * line.frames)
            if not pulsing.most:
                x = np.moveaxis(
                    x.reshape(*x.shape[: line.axis], pulses, line.frames, *x.shape[line.axis + 1 :]), line.axis, 0
                )
            fed.append(np.ascontiguousarray(x))
        whole = lengthened(self._pulse_specs, pulsing.outputs, pulses)
        if pulsing.most:
            self._call(pulses, fed + (results := [np.empty(shape, dtype) for _, dtype, shape in whole]))
        else:
            self._call(
                pulses, fed + (rows := [np.empty((pulses, *shape), dtype) for _, dtype, shape in self._pulse_specs])
            )
            pairs = zip(rows, whole, strict=True)
            results = [np.moveaxis(y, 0, pulsing.outputs[name].axis).reshape(shape) for y, (name, _, shape) in pairs]
        return dict(zip(pulsing.outputs, results, strict=True))

    def _call(self, pulses: int, arrays: list[Array]) -> None:
        self._frame[self._pulses] = pulses
        self._context.invoke(arrays, 0)
        self.pace(1)

    def rehearse(self, pulse: Callable[[], object]) -> None:
        """Run one pulse, and then forget it."""
        clock = self._frame[self._tick], self._frame[self._slot]
        pulse()
        self._context.undo()
        self._frame[self._tick], self._frame[self._slot] = clock
