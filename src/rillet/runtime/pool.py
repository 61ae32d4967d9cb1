"""Streams that come and go, and run together."""

from __future__ import annotations

import numbers
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias, TypeVar, cast

import numpy as np

from rillet.graph import POSITION, Array, Error, InputError, Pulsing, StreamError
from rillet.runtime.bridge import READABLE, ArraySpecs, Bridge
from rillet.runtime.executable import Shapes
from rillet.runtime.snapshots import Snapshot
from rillet.runtime.stream import Method, Stream, _transaction
from rillet.runtime.tables import ArenaGrew, BatchedCode, StateTables, UndoLog
from rillet.runtime.timelines import cut

T = TypeVar("T")
Results: TypeAlias = dict["PooledStream", dict[str, Array]]
Jobs: TypeAlias = dict[StateTables, list[tuple["PooledStream", int, int, list[Array]]]]
"""The streams to run in each set of tables, each with its row, its count of pulses and its frames."""

_MOST_STREAMS = 1 << 16
_BURST, _LONG_BURST = 16, 64
"""With `up_to`, so many pulses of one stream are a better batch than one pulse of many streams. It takes the larger
count to leave the tables for that, so that blocks of random sizes do not move a state back and forth."""


class _Seat(NamedTuple):
    """Where a stream's state is while the pool has it."""

    tables: StateTables
    waiting: list[Array]
    """The frames that do not fill a pulse. Empty if there are none."""
    pulses: int = 1
    specs: ArraySpecs | None = None
    """The feeds of so many pulses, which the last push brought. Feeds that match them skip validation."""


@dataclass(slots=True)
class _Change:
    """One call on a pool or on any of its streams: what it began with, and what it has overwritten since."""

    seats: dict[PooledStream, _Seat | None]
    slots: Array
    undo: UndoLog = field(default_factory=list)
    is_complete: bool = False


def _in_turn(method: Method) -> Method:
    """Makes a method of a pool or of its stream wait for the others, and take effect only if it returns.

    As with a stream, it is the next call that rolls back. This must be the outermost frame, or an interrupt could come
    after the change is complete and before the caller has the result.
    """

    @wraps(method)
    def in_turn(owner: Pool | PooledStream, *arguments: Any, **named: Any) -> Any:
        pool, change = owner if isinstance(owner, Pool) else owner._pool, None
        lock: Any = pool._lock
        if lock._is_owned():
            raise StreamError("this pool is in the middle of a call, so an operator or a signal handler cannot use it.")
        try:
            lock.acquire()
            if not pool._latest.is_complete:
                pool._roll_back()
            pool._latest = change = _Change(pool._seats, pool._slots)
            pool._seats = pool._seats.copy()
            result = method(owner, *arguments, **named)
            change.is_complete = True
            lock.release()
            return result
        except BaseException:
            if change:
                change.is_complete = False
            try:  # noqa: SIM105 (entering `suppress` could be interrupted)
                lock.release()
            except RuntimeError:
                pass  # not acquired yet, or released already
            raise

    return cast(Method, in_turn)


def _alone(method: Method) -> Method:
    """A method of `Stream`, for a stream whose state may have to be fetched from the pool first."""

    @wraps(method)
    def alone(self: PooledStream, *arguments: Any, **named: Any) -> Any:
        return method(self._pool._on_its_own(self), *arguments, **named)

    return cast(Method, _in_turn(alone))


class PooledStream(Stream):
    """A stream in a row of a pool. Make one with `Pool.stream`, and close it when its signal is over."""

    def __init__(self, pool: Pool, row: int, *parts: Any) -> None:
        super().__init__(*parts)
        self._pool = pool
        self.row = row
        """From 0 up to the pool's size. No two open streams have the same."""

    flush = _alone(Stream.flush)
    process = _alone(Stream.process)
    push = _alone(Stream.push)
    reset = _alone(Stream.reset)
    restore = _alone(Stream.restore)
    rewind = _alone(Stream.rewind)
    snapshot = _alone(Stream.snapshot)
    step = _alone(Stream.step)

    @_in_turn
    def close(self) -> None:
        """Free the row. Frames that have not been flushed are dropped. Closing again does nothing."""
        self._pool._seats.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @_transaction
    def _checkpoint(self) -> Callable[[], None]:
        """What undoes the next call, even if that succeeds."""
        return partial(self._roll_back, self._state)

    def _advance(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        return Stream.push(self, feeds) if self._pulsing else Stream.step(self, feeds)

    @property
    def _position(self) -> int:
        return int(self._instance.state(POSITION)) if self._instance else 0

    @property
    def _pending(self) -> dict[str, Array]:
        return self._backlog.arrays | self._backlog.settings if self._backlog else {}

    @property
    def _settled_shapes(self) -> Shapes | None:
        """Those of a pulse, if the batched code can go on from here. It never runs a clip's first pulse."""
        if self._code is not self._general or self._state.has_ended:
            return None
        if self._pulsing:
            held = self._backlog
            is_plain = held and not held.queued and self._position
            return tuple(map(held.pulse_shapes.__getitem__, self._inputs)) if held and is_plain else None
        return None if self._state.specs is None else tuple(shape for _, _, shape in self._state.specs)

    def _brings(self, burst: int, feeds: Any) -> bool:
        """Whether the model has bursts, and the feeds have so many pulses. They have yet to be checked."""
        if not (self._has_bursts and self._pulsing and isinstance(feeds, Mapping)):
            return False
        name, line = next(iter(self._pulsing.inputs.items()))
        shape = getattr(feeds.get(name), "shape", ())
        return len(shape) > line.axis and bool(shape[line.axis] >= burst * line.frames)

    def _split(self, pulsing: Pulsing, feeds: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, Array]] | None:
        """A first pulse and the frames after it, if those fill another."""
        if (fed := self._fed(pulsing, feeds)).pulses < 2:
            return None
        arrays, lines = fed.arrays, pulsing.inputs
        first = {name: cut(arrays[name], line.axis, 0, line.frames) for name, line in lines.items()}
        return fed.settings | first, {name: cut(arrays[name], line.axis, line.frames) for name, line in lines.items()}


class Pool:
    """Room for streams that run together. Make one with `Program.pool`.

    Any thread may call a pool or its streams. The calls take turns.
    """

    # A stream's state is either in an instance of its own, like any stream's, or in the pool's tables, and then the
    # stream has a seat. A call of its own fetches the state, and the next push that can batch it seats it again.

    def __init__(
        self, size: int, new_stream: Callable[..., Any], batch: Callable[[int], BatchedCode | str], bridge: Bridge
    ) -> None:
        self.size = _checked_size(size)
        """The most streams that can be open at once."""
        code = batch(self.size)
        self.why_unbatched = code if isinstance(code, str) else None
        """None, or the reason why a push runs the streams one after another."""
        self._code = None if isinstance(code, str) else code
        self._new_stream, self._match, self._lock = new_stream, bridge.match, threading.RLock()
        self._seats: dict[PooledStream, _Seat | None] = {}
        """Of every open stream."""
        self._slots = 2 * np.arange(self.size, dtype=np.int64)
        """Which of its two slots holds the state of each row."""
        self._tables: dict[Shapes, StateTables] = {}
        self._latest = _Change(self._seats, self._slots, is_complete=True)

    def __reduce__(self) -> NoReturn:
        raise StreamError("a pool cannot be pickled or copied. Send its program and its streams' snapshots.")

    @property
    @_in_turn
    def free(self) -> int:
        """How many more streams it has room for."""
        return self.size - len(self._seats)

    @_in_turn
    def stream(self, initial: Mapping[str, Any] | None = None) -> PooledStream:
        """A new stream in a free row. `initial` is as for `Program.stream`."""
        taken = {stream.row for stream in self._seats}
        if (row := next((row for row in range(self.size) if row not in taken), None)) is None:
            raise StreamError(f"this pool is full, with {self.size} streams. close() one, or make a larger pool.")
        stream: PooledStream = self._new_stream(partial(PooledStream, self, row), initial)
        self._seats[stream] = None
        return stream

    @_in_turn
    def push(self, feeds: Mapping[PooledStream, Mapping[str, Any]]) -> dict[PooledStream, dict[str, Array]]:
        """What `push` would give for each of these streams, or `step` if the model has no time axis.

        If it raises, no stream has changed. An error that one stream's feeds caused has that stream's `row`.
        """
        if not isinstance(feeds, Mapping):
            raise InputError(f"a pool takes a dict from streams to their feeds, not {type(feeds).__name__}.")
        while self._code:
            try:
                return self._push_together(feeds)
            except ArenaGrew:
                self._roll_back()
            except InputError as error:
                if error.row is not None:
                    raise
                self._roll_back()
                break  # the batch does not tell whose feeds were at fault, and each stream's own code does
        return {stream: self._push_alone(self._on_its_own(stream), fed) for stream, fed in feeds.items()}

    @property
    def _undo(self) -> UndoLog:
        return self._latest.undo

    def _roll_back(self) -> None:
        change = self._latest
        _unwind(change.undo)
        self._seats, self._slots = change.seats.copy(), change.slots

    def _push_together(self, feeds: Mapping[PooledStream, Mapping[str, Any]]) -> Results:
        seats, match, jobs = self._seats, self._match, cast(Jobs, defaultdict(list))
        early: Results = {}
        for stream, fed in feeds.items():
            seat = seats.get(stream)
            if seat and seat.specs and (arrays := match(fed, seat.specs, READABLE)) is not None:
                jobs[seat.tables].append((stream, stream.row, seat.pulses, arrays))
            elif stream in seats and stream._brings(_LONG_BURST if seat else _BURST, fed):
                early[stream] = self._push_alone(self._on_its_own(stream), fed)
            elif not (seat and self._enqueue(stream, seat, fed, jobs)):
                early |= self._join(stream, fed, jobs)
        results: Results = {}
        self._slots = slots = self._slots.copy()
        for tables, group in jobs.items():
            streams, listed, pulses, frames = zip(*group, strict=True)
            rows = np.array(listed)
            results.update(zip(streams, tables.run(slots[rows], pulses, frames, self._undo), strict=True))
            slots[rows] ^= np.array(pulses) > 0
        for stream, first in early.items():
            results[stream] = _joined(first, results[stream], stream._pulsing) if stream in results else first
        return {stream: results[stream] for stream in feeds} if early or len(jobs) > 1 else results

    def _enqueue(self, stream: PooledStream, seat: _Seat, fed: Any, jobs: Jobs) -> bool:
        """Add a job and seat the stream, unless these feeds need its own code."""
        tables, slot, is_seated = seat.tables, int(self._slots[stream.row]), self._seats[stream]
        intake = tables.intake(fed, seat.waiting, lambda: tables.position(slot) if is_seated else stream._position)
        if intake is None:
            return False
        if not is_seated:
            tables.load(slot, stream._states(), stream._pending)
        tables.set(slot, intake.settings, self._undo)
        specs = None if intake.waiting else tables.specs_for(intake.pulses)
        self._seats[stream] = _Seat(tables, intake.waiting, intake.pulses, specs)
        jobs[tables].append((stream, stream.row, intake.pulses, intake.arrays))
        return True

    def _join(self, stream: PooledStream, fed: Any, jobs: Jobs) -> Results:
        """Batch as much of the feeds as can be. Gives the results of the part that has run alone, if there is one."""
        was_seated, start = self._seats.get(stream), len(self._undo)
        self._on_its_own(stream)
        if not was_seated and (seat := self._seat_for(stream)):
            if self._enqueue(stream, seat, fed, jobs):
                return {}
        elif not was_seated and stream._pulsing and (parts := _blaming(stream, stream._split, stream._pulsing, fed)):
            first = self._push_alone(stream, parts[0])
            if (seat := self._seat_for(stream)) and self._enqueue(stream, seat, parts[1], jobs):
                return {stream: first}
            self._undo[start]()
        return {stream: self._push_alone(stream, fed)}

    def _seat_for(self, stream: PooledStream) -> _Seat | None:
        if self._code is None or (shapes := stream._settled_shapes) is None:
            return None
        if shapes not in self._tables:
            used = {seat.tables for seat in self._seats.values() if seat}
            self._tables = {key: tables for key, tables in self._tables.items() if tables in used}
            self._tables[shapes] = StateTables(self._code, shapes)
        tables = self._tables[shapes]
        return _Seat(tables, tables.waiting_in(stream._pending))

    def _push_alone(self, stream: PooledStream, fed: Any) -> dict[str, Array]:
        return _blaming(stream, stream._advance, fed)

    def _on_its_own(self, stream: PooledStream) -> PooledStream:
        """The stream, with its state in its own instance, and ready for one call that the pool can take back."""
        if stream not in self._seats:
            if isinstance(stream, PooledStream) and stream._pool is self:
                raise StreamError("this stream is closed. Take a new one from pool.stream().")
            raise StreamError(f"a pool runs only the streams from its own stream(), and {stream!r} is not one.")
        if seat := self._seats[stream]:
            states, pending = seat.tables.saved(int(self._slots[stream.row]), seat.waiting)
            Stream.restore(stream, Snapshot(stream._fingerprint, False, states, pending).as_arrays())
            self._seats[stream] = None
        else:
            self._undo.append(stream._checkpoint())
        return stream


def _checked_size(size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or not 1 <= int(size) <= _MOST_STREAMS:
        raise StreamError(f"a pool's size must be a whole number from 1 to {_MOST_STREAMS}, not {size!r}.")
    return int(size)


def _unwind(undo: UndoLog) -> None:
    """It may itself be interrupted, and called again."""
    while undo:
        undo[-1]()
        undo.pop()


def _blaming(stream: PooledStream, call: Callable[..., T], *arguments: Any) -> T:
    try:
        return call(*arguments)
    except Error as error:
        error.row = stream.row
        error.add_note(f"That was the stream in row {stream.row} of the pool. No stream has changed.")
        raise


def _joined(first: dict[str, Array], rest: dict[str, Array], pulsing: Pulsing | None) -> dict[str, Array]:
    assert pulsing
    return {name: np.concatenate([y, rest[name]], pulsing.outputs[name].axis) for name, y in first.items()}
