"""A program running over time."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
from numpy import ndarray

from rillet.graph import LENGTH, POSITION, Array, Error, Fact, InputError, PartialFact, Pulsing, StreamError, dims
from rillet.runtime import caches
from rillet.runtime.bridge import READABLE, ArraySpecs, Bridge
from rillet.runtime.executable import Executable, NeedsRoom, Shapes, Sizing
from rillet.runtime.feeds import conform, deliver, destinations, specs_of
from rillet.runtime.instance import Instance
from rillet.runtime.pulses import Backlog
from rillet.runtime.snapshots import Snapshot
from rillet.runtime.timelines import lengthened

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class _State:
    """All that a stream holds outside the memory of its instance. A call replaces it whole."""

    instance: Instance | None
    backlog: Backlog | None = None
    restored: dict[str, Array] = field(default_factory=dict)
    """States from a snapshot or from `initial`, until feeds tell the shapes of an instance to hold them."""
    has_ended: bool = False
    specs: ArraySpecs | None = None
    """The shapes and dtypes of the feeds, if the last call was a step. Feeds that match them skip validation."""
    fed_settings: tuple[bytes, ...] = ()
    """The contents of the last of those feeds, which are the inputs without time that the step was given."""


def _transaction(method: Method) -> Method:
    """Makes a method of `Stream` run alone, and take effect only if it returns.

    An interrupt can break off any clean-up that calls a function. So a call that fails only leaves a note of the state
    that it began with, and the next call rolls back to that.
    """

    @wraps(method)
    def transaction(*arguments: Any, **named: Any) -> Any:
        self: Stream = arguments[0]  # the tuple is passed on whole, which spares a step two copies of it
        callers, caller, before = self._callers, object(), None
        try:
            callers[caller] = None
            if len(callers) > 1:
                raise StreamError(
                    "this stream is already in a call, and takes one at a time. "
                    "Give each thread its own program.stream(), or guard this one with a lock."
                )
            if self._unfinished:
                self._roll_back(self._unfinished)
            if instance := self._state.instance:
                instance.begin()
            self._unfinished = before = self._state
            result = method(*arguments, **named) if named else method(*arguments)
            self._unfinished = None
            del callers[caller]
            return result
        except BaseException:
            if before:
                self._unfinished = before
            if caller in callers:
                del callers[caller]
            raise

    return cast(Method, transaction)


class Stream:
    """The state of one signal. Make one with `Program.stream`, and use it from one thread at a time."""

    def __init__(
        self,
        inputs: Mapping[str, Fact | PartialFact],
        general: Executable | None,
        choose: Callable[[list[Array]], tuple[Executable, Sizing]],
        fingerprint: str,
        bridge: Bridge,
        older: Callable[[], Executable] | None = None,
        initial: dict[str, Array] | None = None,
    ) -> None:
        self._older, self._initial = older, initial or {}
        self._has_caches = bool(general and general.interface.state.kept)
        self._inputs, self._general, self._choose, self._fingerprint = inputs, general, choose, fingerprint
        pulsing = general.interface.pulsing if general else None
        self._has_bursts = bool(pulsing and pulsing.most)
        self._match = bridge.match
        self._state = self._start()
        self._unfinished: _State | None = None
        """The state before the call that is under way, or before one that failed."""
        self._callers: dict[object, None] = {}

    def __reduce__(self) -> NoReturn:
        raise StreamError("a stream cannot be pickled or copied. Send its program and its snapshot(), and restore().")

    @_transaction
    def reset(self) -> None:
        """Start a new clip."""
        if self._instance and self._code is self._general and not (self._initial or self._has_caches):
            self._instance.reset()
            self._state = _State(self._instance)
        else:
            self._state = self._start()

    def _start(self) -> _State:
        if self._general and self._has_caches:
            caches.sizes_in(self._initial, self._general.interface.state)
        if (instance := self._fixed_instance()) and self._initial:
            instance.load(instance.states() | self._initial)
        return _State(instance, restored={} if instance else self._initial)

    @_transaction
    def step(self, feeds: Mapping[str, Any], out: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """One pulse in, one pulse out, for real time. If the model was pulsed with `up_to`, any number up to that.

        The outputs are new arrays, unless `out` gives an array for each. Then the step allocates none.
        """
        state = self._state
        arrays = self._match(feeds, state.specs, READABLE) if state.specs and not state.fed_settings else None
        if arrays is None and (arrays := self._familiar(feeds)) is None:
            return self._careful_step(feeds, out)
        assert state.instance
        return state.instance.step(arrays, out)

    @_transaction
    def process(self, feeds: Mapping[str, Any], out: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Any number of frames in and as many out, always `Model.latency` frames late. `out` is as for `step`."""
        state = self._state
        if state.backlog and state.backlog.queued and (arrays := self._familiar(feeds)) is not None:
            assert state.instance
            return state.instance.step(arrays, out)
        pulsing = self._require_pulsed("process")
        if reason := pulsing.why_no_latency():
            raise StreamError(f"cannot process: {reason}, so frames do not come out as they go in. Use push().")
        fed = self._fed(pulsing, feeds)
        if len(set(fed.frames.values())) > 1:
            raise InputError(f"process takes the same number of frames of each input, but has {fed.frames}.")
        instance = self._pulsed_instance(fed)
        results, rest = (state.backlog or fed.without(max(fed.frames.values()))).process(fed, instance)
        self._state = _State(instance, rest)
        if all(line.frames == 1 and line.delay == pulsing.latency for line in pulsing.outputs.values()):
            self._expect_more(instance, rest, feeds, 1)  # with no queue, it is a step
        return _delivered(results, out, instance)

    def _familiar(self, feeds: Mapping[str, Any]) -> list[Array] | None:
        """The arrays for a native call, if the feeds differ from the last step's only in length and in settings."""
        instance, backlog, specs = self._state.instance, self._state.backlog, self._state.specs
        if not (instance and backlog and specs):
            return None
        if (arrays := self._match(feeds, specs, READABLE)) is None:
            if not self._has_bursts or type(feeds) is not dict or type(x := feeds.get(specs[0][0])) is not ndarray:
                return None
            line = backlog.pulsing.inputs[specs[0][0]]
            pulses = x.shape[line.axis] // line.frames if x.ndim > line.axis else 0
            specs = lengthened(specs, backlog.pulsing.inputs, pulses)
            if pulses > instance.interface.state.undoable or (arrays := self._match(feeds, specs, READABLE)) is None:
                return None
            instance.pace(pulses)
            self._state = _State(instance, backlog, specs=specs, fed_settings=self._state.fed_settings)
        if self._state.fed_settings:
            streamed = len(backlog.arrays)
            if (contents := tuple([x.tobytes() for x in arrays[streamed:]])) != self._state.fed_settings:
                settings = backlog.settings | {name: feeds[name].copy() for name, _, _ in specs[streamed:]}
                self._state = _State(instance, replace(backlog, settings=settings), specs=specs, fed_settings=contents)
                instance.configure(settings)
            del arrays[streamed:]
        return arrays

    def _expect_more(self, instance: Instance, backlog: Backlog, feeds: Mapping[str, Any], pulses: int) -> None:
        """Let feeds like these, of so many pulses, skip validation."""
        settings = {name: x for name, x in backlog.settings.items() if name in feeds}
        specs = lengthened(specs_of((backlog.arrays | settings).items()), backlog.pulsing.inputs, pulses)
        self._state = _State(instance, backlog, specs=specs, fed_settings=tuple(x.tobytes() for x in settings.values()))
        instance.pace(pulses)

    def _careful_step(self, feeds: Mapping[str, Any], out: Mapping[str, Array] | None) -> dict[str, Array]:
        self._require_open()
        if self._pulsing:
            return self._pulsed_step(self._pulsing, feeds, out)
        arrays = conform(feeds, self._inputs)
        if self._has_caches:
            return self._growing_step(arrays, out)
        instance = self._carried_over(*self._choose(arrays))
        is_general = instance.executable is self._general  # other code may depend on the values fed
        self._state = _State(instance, specs=specs_of(zip(self._inputs, arrays, strict=True)) if is_general else None)
        return instance.step(arrays, out)

    def _pulsed_step(
        self, pulsing: Pulsing, feeds: Mapping[str, Any], out: Mapping[str, Array] | None
    ) -> dict[str, Array]:
        self._require_nothing_waiting("step")
        fed = self._fed(pulsing, feeds)
        pulses, instance = _pulses_in_step(fed), self._pulsed_instance(fed)
        if pulses > instance.interface.state.undoable:
            self._state = _State(instance, fed.without(pulses))
            return _delivered(instance.run(pulses, fed.arrays), out, instance)
        self._expect_more(instance, fed.without(pulses), feeds, pulses)
        return instance.step(list(fed.arrays.values()), out)

    def _growing_step(self, arrays: list[Array], out: Mapping[str, Array] | None) -> dict[str, Array]:
        assert self._general
        sizing = self._general.sizing(tuple(x.shape for x in arrays), self._kept_sizes)
        sizing = sizing if self._instance else caches.with_room(sizing, self._general.interface.state)
        while True:
            self._state = _State(instance := self._carried_over(self._general, sizing))
            try:
                results = instance.step(arrays, out)
            except NeedsRoom as need:
                sizing = sizing.with_room_for(need.positions)
            else:
                instance.keep_growth()
                return results

    @property
    def _kept_sizes(self) -> dict[str, int]:
        assert self._general
        block = self._general.interface.state
        return self._instance.kept_sizes if self._instance else caches.sizes_in(self._state.restored, block)

    @_transaction
    def rewind(self, positions: int) -> None:
        """Drop the last positions from the caches, as if they had never been fed."""
        if not isinstance(positions, numbers.Integral) or positions < 0:
            raise StreamError(f"rewind takes a whole number of positions from 0 up, not {positions!r}.")
        self._require_open()
        interface, positions = caches.require_rewindable(self._code and self._code.interface), int(positions)
        self._require_nothing_waiting("rewind")
        if interface.pulsing:
            caches.rewind_pulses(self._instance, interface, positions)
            return
        lengths = caches.shortened(self._kept_sizes, interface.state, positions)
        if self._instance:
            self._instance.set_lengths(lengths)
        else:
            self._state = _State(None, restored=caches.cut_to(self._state.restored, interface.state, lengths))

    @_transaction
    def push(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Take any number of frames, and return those of each output that are now final."""
        fed = self._fed(self._require_pulsed("push"), feeds)
        self._require_nothing_queued("push")
        instance, whole = self._pulsed_instance(fed), self._backlog.followed_by(fed) if self._backlog else fed
        results, rest = replace(whole, queued=None).advance(instance)
        self._state = _State(instance, rest)
        return results

    @_transaction
    def flush(self) -> dict[str, Array]:
        """End the clip, and return the rest of each output. After this the stream needs a `reset`."""
        pulsing = self._require_pulsed("flush")
        if self._instance and self._backlog:
            self._instance.configure(self._backlog.settings)
            sizes = self._backlog.sizes_at_end(self._instance)
            broken = [guard for guard in pulsing.guards if not guard.holds(sizes)]
            if broken and sizes[pulsing.symbol]:
                raise InputError(f"the clip cannot end here. {broken[0].complaint(sizes)}")
            results = self._no_frames(pulsing, sizes) if broken else self._backlog.finish(self._instance, sizes)
        else:
            results = self._no_frames(pulsing, {})
        self._state = replace(self._state, has_ended=True, specs=None)
        return results

    @_transaction
    def snapshot(self) -> dict[str, Array]:
        """All that the stream holds, as plain arrays with a fingerprint of the model."""
        pending, queued = (held.arrays | held.settings, held.queued or {}) if (held := self._backlog) else ({}, {})
        return Snapshot(self._fingerprint, self._state.has_ended, self._states(), pending, queued).as_arrays()

    @_transaction
    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Go on from a snapshot of any stream of the same model."""
        saved = Snapshot.from_arrays(snapshot)
        if saved.fingerprint != self._fingerprint:
            raise StreamError("this snapshot is of another model, or of this one cut or pulsed in another way.")
        try:
            instance, backlog = self._revived(saved)
        except InputError as error:
            raise StreamError(f"this snapshot is damaged: {error}") from None
        self._state = _State(instance, backlog, {} if instance else saved.states, saved.has_ended)

    def _roll_back(self, before: _State) -> None:
        if before.instance:
            before.instance.roll_back()
        self._state = replace(before, specs=None)  # the instance has lost their pace
        self._unfinished = None

    @property
    def _instance(self) -> Instance | None:
        return self._state.instance

    @property
    def _backlog(self) -> Backlog | None:
        return self._state.backlog

    @property
    def _code(self) -> Executable | None:
        """The general code, unless the clip goes on from an older snapshot."""
        return self._instance.executable if self._instance and self._instance.interface.pulsing else self._general

    @property
    def _pulsing(self) -> Pulsing | None:
        return self._code.interface.pulsing if self._code else None

    def _revived(self, saved: Snapshot) -> tuple[Instance | None, Backlog | None]:
        try:
            return self._revived_in(self._general, saved)
        except InputError:
            if self._pulsing and self._older:
                with suppress(Error):
                    return self._revived_in(self._older(), saved)
            raise

    def _revived_in(self, code: Executable | None, saved: Snapshot) -> tuple[Instance | None, Backlog | None]:
        instance: Instance | None
        if code and code.interface.pulsing and (saved.pending or saved.states):
            backlog = self._checked(code.interface.pulsing, saved.pending, None)
            instance = Instance(code, self._sizing(code, backlog))
            backlog = replace(
                backlog, queued=_checked_queues(saved.queued, backlog, instance) if saved.queued else None
            )
        else:
            instance, backlog = self._fixed_instance(), None
            if code and self._has_caches:
                caches.sizes_in(saved.states, code.interface.state)
        if instance and saved.states:
            instance.load(saved.states)
            if backlog and (instance.state(POSITION) < 0 or instance.state(LENGTH)):
                raise InputError("no stream has its position and length.")
        return instance, backlog

    def _states(self) -> dict[str, Array]:
        """Empty at the start, when the stream can still take any shapes."""
        return self._instance.states() if self._instance and self._instance.has_begun else self._state.restored

    def _require_open(self) -> None:
        if self._state.has_ended:
            raise StreamError("this stream has been flushed. Call reset() to start another clip.")

    def _require_pulsed(self, action: str) -> Pulsing:
        if self._pulsing is None:
            raise StreamError(f"cannot {action}: this model has no time axis. Use step(), or pulse the model first.")
        self._require_open()
        return self._pulsing

    def _require_nothing_queued(self, action: str) -> None:
        queued, lines = self._backlog and self._backlog.queued, self._pulsing.outputs if self._pulsing else {}
        if queued and any(y.shape[lines[name].axis] for name, y in queued.items()):
            raise StreamError(f"cannot {action}: process() has frames queued. Go on with that, or flush() or reset().")

    def _require_nothing_waiting(self, action: str) -> None:
        self._require_nothing_queued(action)
        if self._backlog and any(self._backlog.frames.values()):
            raise StreamError(f"a push has left part of a pulse waiting. Push the rest of it before you {action}.")

    def _fed(self, pulsing: Pulsing, feeds: Mapping[str, Any]) -> Backlog:
        return self._checked(pulsing, feeds, self._backlog)

    def _checked(self, pulsing: Pulsing, feeds: Mapping[str, Any], earlier: Backlog | None) -> Backlog:
        """But for its length, each streamed input must be shaped as the model says, and as it was before.

        An input that is not streamed keeps its last value if it is left out.
        """
        settings = earlier.settings if earlier else {}
        if settings and isinstance(feeds, Mapping) and feeds.keys() == pulsing.inputs.keys():
            arrays = dict(
                zip(pulsing.inputs, conform(feeds, {n: self._inputs[n] for n in pulsing.inputs}), strict=True)
            )
        else:
            feeds = settings | dict(feeds) if settings and isinstance(feeds, Mapping) else feeds
            arrays = dict(zip(self._inputs, conform(feeds, self._inputs), strict=True))
            given = {name: arrays.pop(name) for name in self._inputs if name not in pulsing.inputs}
            if not (settings and all(_is_same(x, settings[name]) for name, x in given.items())):
                settings = {name: x.copy() for name, x in given.items()}
        for name, line in pulsing.inputs.items():
            actual, shape = arrays[name].shape, earlier.arrays[name].shape if earlier else self._inputs[name].shape
            expected = ["any" if axis == line.axis else dim for axis, dim in enumerate(shape or ())]
            pairs = zip(expected, actual, strict=False)
            if len(actual) != len(expected) or any(isinstance(dim, int) and dim != size for dim, size in pairs):
                listed = ", ".join(map(str, expected))
                raise InputError(f'"{name}" has shape {list(actual)}, but the stream expects [{listed}].')
        return Backlog(pulsing, arrays, settings)

    def _fixed_instance(self) -> Instance | None:
        """If the shapes are known before any feed."""
        if self._general is None or self._has_caches:
            return None
        declared = [fact.shape for fact in self._general.interface.inputs.values()]
        shapes: Shapes = tuple(tuple(dim for dim in shape if isinstance(dim, int)) for shape in declared)
        return Instance(self._general, self._general.sizing(shapes)) if list(shapes) == declared else None

    def _pulsed_instance(self, fed: Backlog) -> Instance:
        assert self._code
        instance, held = self._instance, self._backlog
        if not (instance and held and (held.settings is fed.settings or held.pulse_shapes == fed.pulse_shapes)):
            instance = self._carried_over(self._code, self._sizing(self._code, fed))
        instance.configure(fed.settings)
        return instance

    def _sizing(self, code: Executable, fed: Backlog) -> Sizing:
        return code.sizing(tuple(map(fed.pulse_shapes.__getitem__, self._inputs)))

    def _carried_over(self, executable: Executable, sizing: Sizing) -> Instance:
        """The present instance, or one for new shapes that goes on from it."""
        if self._instance and self._instance.executable is executable and self._instance.suits(sizing):
            self._instance.resize(sizing)
            return self._instance
        instance = Instance(executable, sizing)
        try:
            if states := self._states():
                instance.load(states if self._instance or self._pulsing else instance.states() | states)
        except InputError as error:
            raise InputError(f"these shapes do not suit the stream so far: {error} Call reset() first.") from None
        return instance

    def _no_frames(self, pulsing: Pulsing, sizes: Mapping[str, int]) -> dict[str, Array]:
        """The outputs of an empty clip. A size that no feed has told is 0."""
        assert self._general
        results = {}
        for name, fact in self._general.interface.outputs.items():
            shape = [dims.value_of(dim, dict.fromkeys(dims.symbols_of(dim), 0) | dict(sizes)) for dim in fact.shape]
            shape[pulsing.outputs[name].axis] = 0
            results[name] = np.empty(shape, fact.dtype)
        return results


def _pulses_in_step(fed: Backlog) -> int:
    pulsing, pulses = fed.pulsing, min(fed.pulses, fed.pulsing.most) if fed.pulsing.most else 1
    for name, frames in fed.frames.items():
        if frames != pulses * (line := pulsing.inputs[name]).frames:
            taken = f"a multiple of {line.frames} up to {line.frames * pulsing.most}" if pulsing.most else line.frames
            alike = ", as many pulses of each input" * (len(pulsing.inputs) > 1 and bool(pulsing.most))
            raise InputError(
                f'"{name}" has {frames} frames on axis {line.axis}, but a step takes {taken}{alike}. '
                "push() takes any length."
            )
    return pulses


def _is_same(x: Array, y: Array) -> bool:
    return x is y or (x.shape == y.shape and x.tobytes() == y.tobytes())


def _delivered(results: dict[str, Array], out: Mapping[str, Array] | None, instance: Instance) -> dict[str, Array]:
    if out is None:
        return results
    deliver(results, arrays := destinations(out, instance.interface.outputs))
    return arrays


def _checked_queues(queued: Mapping[str, Array], backlog: Backlog, instance: Instance) -> dict[str, Array]:
    pulsing, waiting = backlog.pulsing, max(backlog.frames.values())
    arrays = dict(zip(pulsing.outputs, conform(queued, instance.interface.outputs), strict=True))
    for (name, line), (shape, _) in zip(pulsing.outputs.items(), instance.sizing.outputs, strict=True):
        frames = (pulsing.latency or 0) - line.delay - waiting
        if arrays[name].shape != (*shape[: line.axis], frames, *shape[line.axis + 1 :]):
            raise InputError(f'the queue of "{name}" has shape {list(arrays[name].shape)}, but needs {frames} frames.')
    return arrays
