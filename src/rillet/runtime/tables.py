"""The states of a pool's streams, and the calls that run some of them.

`transforms/batching/tables.py` describes the layout.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rillet.graph import POSITION, Array, InputError, dims, solve_sizes
from rillet.graph.streaming import SETTING, Ring, Timeline
from rillet.runtime.bridge import ArraySpecs
from rillet.runtime.executable import Context, Executable, Shapes, Sizing
from rillet.runtime.feeds import conform
from rillet.runtime.timelines import cut, lengthened
from rillet.support.memory import aligned_array, expect_churn
from rillet.target.abi import PULSES, TICK, Frame, Interface

UndoLog: TypeAlias = list[Callable[[], None]]
"""What puts back all that a call has overwritten, if it is run from its end. Each step may run any number of times."""


class BatchedCode(NamedTuple):
    executable: Executable
    rings: Mapping[str, Ring]
    single: Interface
    """That of one stream's code."""
    capacity: int


class Intake(NamedTuple):
    """One stream's feeds, cut into pulses."""

    pulses: int
    arrays: list[Array]
    """The frames of those pulses, for each input with time."""
    waiting: list[Array]
    """The frames left over, for each. Empty if none has any."""
    settings: dict[str, Array]


class ArenaGrew(Exception):
    """The code started again part of the way through, and may have read what it had overwritten. Undo, and repeat."""


class StateTables:
    """For the streams whose pulses have one set of shapes. Memory is touched only as rows are used."""

    def __init__(self, code: BatchedCode, shapes: Shapes) -> None:
        self._executable, self._rings, single = code.executable, code.rings, code.single
        self._inputs, self._pulsing = single.inputs, single.pulsing
        self._state_names = tuple(single.state.layouts)
        self._shapes = dict(zip(single.inputs, shapes, strict=True))
        timed = [name for name in single.inputs if not self._pulsing or name in self._pulsing.inputs]
        self._settings = [name for name in single.inputs if name not in timed]
        self._specs: ArraySpecs = tuple((name, single.inputs[name].dtype, self._shapes[name]) for name in timed)
        self._latest_specs = 1, self._specs
        self._timed = {name: single.inputs[name] for name in timed}
        self._lines = {name: self._pulsing.inputs[name] for name in timed} if self._pulsing else {}
        self._outputs = self._pulsing.outputs if self._pulsing else {}
        self._warm_up = max((-(-line.delay // line.frames) for line in self._outputs.values()), default=0)
        self._checks_indices = bool(single.tables.guards or single.tables.indexing_origins)

        self._context, self._sizings = Context(code.executable), dict[int, Sizing]()
        self._views: dict[int, dict[str, Array]] = {}
        self._symbols = code.executable.interface.tables.symbols
        self._full = self._sizing(code.capacity)
        results = zip(single.outputs, self._full.outputs, strict=False)
        self._result_specs = tuple((name, dtype, shape[1:]) for name, (shape, dtype) in results)
        try:
            self._context.start(self._full)
            self._staging = [aligned_array(shape, dtype) for shape, dtype in self._full.outputs]
            expect_churn(sum(y.nbytes for y in self._staging))
            if self._pulsing:  # a call of no pulses lays out the arena
                self._invoke(self._full, 0, [self._context.memory] * code.executable.interface.arrays)
        except (MemoryError, ValueError) as error:
            raise InputError(f"a pool of {code.capacity} needs more memory than there is: {error}.") from None

    def _sizing(self, rows: int) -> Sizing:
        if rows not in self._sizings:
            tensors = ((name, fact.shape, self._shapes[name]) for name, fact in self._inputs.items())
            shapes = (*((rows, *shape) for _, _, shape in self._specs), (rows,), (rows,))
            self._sizings[rows] = self._executable.sizing(shapes, solve_sizes(tensors))
        return self._sizings[rows]

    @property
    def _tables(self) -> dict[str, Array]:
        """Their very memory. A table that the code cannot update in place alternates between two places."""
        turn = self._context.words[self._symbols[TICK]] % 2
        if turn not in self._views:
            names = self._executable.interface.state.layouts
            self._views[turn] = {name: self._context.state(name, self._full) for name in names}
        return self._views[turn]

    # One stream

    def load(self, slot: int, states: Mapping[str, Array], pending: Mapping[str, Array]) -> None:
        """Both are as in a snapshot."""
        tables = self._tables
        for name, value in states.items():
            if ring := self._rings.get(name):
                tables[name][_entries(ring, slot, states[POSITION], ring.past)] = np.moveaxis(value, ring.axis, 0)
            else:
                tables[name][slot] = value
        for name in self._settings:
            tables[SETTING + name][slot // 2] = pending[name]

    def saved(self, slot: int, waiting: Sequence[Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        """The inverse of `load`, in arrays that may be the tables' own memory."""
        tables = self._tables

        def state(name: str) -> Array:
            if ring := self._rings.get(name):
                return np.moveaxis(tables[name][_entries(ring, slot, tables[POSITION][slot], ring.past)], 0, ring.axis)
            return tables[name][slot, ...]

        pending = {name: tables[SETTING + name][slot // 2, ...] for name in self._settings}
        if self._pulsing:
            pending |= zip(self._timed, waiting or self._no_frames, strict=True)
        return {name: state(name) for name in self._state_names}, pending

    @cached_property
    def _no_frames(self) -> list[Array]:
        pairs = zip(self._specs, self._lines.values(), strict=True)
        return [cut(np.empty(shape, dtype), line.axis, 0, 0) for (_, dtype, shape), line in pairs]

    def waiting_in(self, pending: Mapping[str, Array]) -> list[Array]:
        arrays = [pending[name] for name in self._timed] if self._pulsing else []
        return arrays if any(x.shape[line.axis] for x, line in zip(arrays, self._lines.values(), strict=True)) else []

    def position(self, slot: int) -> int:
        return int(self._tables[POSITION][slot])

    def specs_for(self, pulses: int) -> ArraySpecs:
        """Of feeds that are just so many pulses, and leave out the inputs without time."""
        if pulses != self._latest_specs[0]:
            assert self._pulsing
            self._latest_specs = pulses, lengthened(self._specs, self._pulsing.inputs, pulses)
        return self._latest_specs[1]

    def intake(self, feeds: Any, waiting: Sequence[Array], position: Callable[[], int]) -> Intake | None:
        """None for feeds that only the stream's own code can judge: other shapes, or any that it may refuse."""
        facts, settings = self._timed, {}
        if self._settings and isinstance(feeds, Mapping):
            facts = facts | {name: self._inputs[name] for name in self._settings if name in feeds}
        try:
            arrays = conform(feeds, facts)
        except InputError:
            return None
        if facts is not self._timed or not self._pulsing:
            settings = dict(zip(facts, arrays, strict=True))
            if any(x.shape != self._shapes[name] for name, x in settings.items() if name not in self._lines):
                return None
            arrays = [settings.pop(name) for name in self._timed]
        return self._cut(arrays, waiting, position, settings) if self._pulsing else Intake(1, arrays, [], {})

    def _cut(
        self, arrays: list[Array], waiting: Sequence[Array], position: Callable[[], int], settings: dict[str, Array]
    ) -> Intake | None:
        lines, counts = self._lines.values(), []
        for i, (line, before) in enumerate(zip(lines, waiting or self._no_frames, strict=True)):
            try:
                arrays[i] = x = np.concatenate((before, arrays[i]), line.axis)
            except ValueError:
                return None
            if self._most_frames and position() * line.frames + x.shape[line.axis] > self._most_frames[i]:
                return None
            counts.append(x.shape[line.axis] // line.frames)
        pulses, whole, rest, has_rest = min(counts), [], [], False
        for x, line in zip(arrays, lines, strict=True):
            whole.append(cut(x, line.axis, 0, end := pulses * line.frames))
            rest.append(cut(x, line.axis, end).copy())
            if x.shape[line.axis] > end:
                has_rest = True
                if self._checks_indices and x.dtype.kind in "iu":  # they must be tried before they may wait
                    return None
        return Intake(pulses, whole, rest if has_rest else [], settings)

    @cached_property
    def _most_frames(self) -> list[int]:
        """Of each input, if the model limits a clip's length."""
        if not (self._pulsing and (limit := self._pulsing.limit)):
            return []
        longest = {**self._full.symbols, self._pulsing.symbol: dims.value_of(limit.left, {})}
        return [dims.value_of(line.length, longest) for line in self._lines.values()]

    def set(self, slot: int, settings: Mapping[str, Array], undo: UndoLog) -> None:
        for name, value in settings.items():
            self._back_up(SETTING + name, slot // 2, undo)
            self._tables[SETTING + name][slot // 2] = value

    def _back_up(self, name: str, entries: Array | int, undo: UndoLog) -> None:
        undo.append(partial(self._put, name, entries, self._tables[name][entries].copy()))

    def _put(self, name: str, entries: Array | int, values: Array) -> None:
        self._tables[name][entries] = values

    # Many streams

    def run(
        self, slots: Array, pulses: Sequence[int], feeds: Sequence[Sequence[Array]], undo: UndoLog
    ) -> list[dict[str, Array]]:
        """Each stream's results. One that runs any pulse leaves its state in its other slot, `slot ^ 1`."""
        inputs = list(zip(*feeds, strict=True))
        is_warm = not self._warm_up or self._tables[POSITION][slots].min() >= self._warm_up
        if is_warm and pulses.count(1) == len(pulses):
            results = self._call([np.array(arrays)[None] for arrays in inputs], slots[None], slots[None] ^ 1)
            return self._unstacked(results, len(pulses))
        outputs = self._run_uneven(slots, np.array(pulses), inputs, undo)
        rows: list[dict[str, Array]] = [{} for _ in pulses]
        for (name, _, _), arrays in zip(self._result_specs, outputs, strict=True):
            for row, y in zip(rows, arrays, strict=True):
                row[name] = y
        return rows

    def _unstacked(self, results: Sequence[Array], count: int) -> list[dict[str, Array]]:
        """Each stream gets arrays of its own, since a view would keep the whole batch alive, and show it."""
        bridge, arrays = self._executable.bridge, list[Array]()
        rows = [bridge.allocate(self._result_specs, arrays) for _ in range(count)]
        for i, stack in enumerate(results):
            bridge.unstack(stack, arrays[i].nbytes, arrays[i :: len(results)])
        return rows

    def _run_uneven(
        self, slots: Array, counts: Array, inputs: Sequence[Sequence[Array]], undo: UndoLog
    ) -> list[list[Array]]:
        """The streams' pulses are laid end to end. Each call runs all that have any left, until one has none."""
        positions, starts, total = self._tables[POSITION][slots], np.cumsum(counts) - counts, int(counts.sum())
        if (several := counts > 1).any():  # pulses after the first overwrite the oldest frames
            for name, ring in self._rings.items():
                frames = min((int(counts.max()) - 1) * ring.frames, ring.past)
                self._back_up(name, _entries(ring, slots[several, None], positions[several, None], frames), undo)
        fed = [
            _by_pulse(np.concatenate(x, line.axis), line) for x, line in zip(inputs, self._lines.values(), strict=True)
        ]
        results = [np.empty(shape, dtype) for _, dtype, shape in lengthened(self._result_specs, self._outputs, total)]
        expect_churn(2 * sum(y.nbytes for y in results))
        done = 0
        for count in sorted(set(counts.tolist()) - {0}):
            active = counts >= count
            picked = starts[active] + np.arange(done, count)[:, None]
            targets = np.repeat(slots[None, active] ^ 1, count - done, 0)
            sources, arena = targets.copy(), self._context.arena
            sources[0] ^= not done
            parts = self._call([x[picked] for x in fed], sources, targets)
            for y, line, part in zip(results, self._outputs.values(), parts, strict=True):
                _by_pulse(y, line)[picked] = part
            if count > 1 and self._context.arena is not arena:
                raise ArenaGrew
            done = count
        outputs = []
        for y, line in zip(results, self._outputs.values(), strict=True):
            ends = (starts + counts) * line.frames
            firsts = starts * line.frames + np.maximum(line.delay - positions * line.frames, 0)
            before = (slice(None),) * line.axis
            outputs.append([y[(*before, part)].copy() for part in map(slice, firsts.tolist(), ends.tolist())])
        return outputs

    def _call(self, arrays: list[Array], sources: Array, targets: Array) -> list[Array]:
        """Every array starts with axes for the pulses and the rows. The results last until the next call."""
        pulses, rows = sources.shape
        sizing = self._sizing(rows)
        if pulses == 1:
            results = [y[None, :rows] for y in self._staging]
        else:
            results = [np.empty((pulses, *shape), dtype) for shape, dtype in sizing.outputs]
        self._invoke(sizing, pulses, [*map(np.ascontiguousarray, arrays), sources, targets, *results])
        return results[:-1]  # the last only keeps the guards alive

    def _invoke(self, sizing: Sizing, pulses: int, arrays: list[Array]) -> None:
        self._context.words[self._symbols[PULSES]], self._context.words[Frame.FAULT] = pulses, 0
        self._context.set_sizes(sizing)
        self._context.invoke(arrays, 0)


def _entries(ring: Ring, slot: Array | int, position: Array, frames: int) -> Array:
    """Where the oldest frames of a stream's history are."""
    entries: Array = slot // 2 * ring.lap + (position * ring.frames + np.arange(frames)) % ring.lap
    return entries


def _by_pulse(x: Array, line: Timeline) -> Array:
    """A view with the pulses as its first axis."""
    before, (frames, *after) = x.shape[: line.axis], x.shape[line.axis :]
    return np.moveaxis(x.reshape(*before, frames // line.frames, line.frames, *after), line.axis, 0)
