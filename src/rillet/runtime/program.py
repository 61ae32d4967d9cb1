"""A compiled model."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

from rillet.graph import Array, CompileError, Error, Fact, InputError, PartialFact, ShapeError
from rillet.runtime.bridge import READABLE, ArraySpecs, Bridge
from rillet.runtime.building import building
from rillet.runtime.caches import initial_states
from rillet.runtime.executable import Executable, Sizing, UnsuitedSizes
from rillet.runtime.feeds import conform, specs_of
from rillet.runtime.pool import Pool
from rillet.runtime.reclaiming import Reclaimer
from rillet.runtime.stream import Stream
from rillet.runtime.tables import BatchedCode
from rillet.support.interrupts import holding

Specialiser: TypeAlias = Callable[[dict[str, Array]], tuple[Executable, frozenset[str]]]
"""Compiles for just the shapes of these feeds, and says whose values it took as constants too."""
Loosener: TypeAlias = Callable[[dict[str, tuple[int, ...]]], Executable | None]
"""Gives code for these shapes and others like them, if there is any. See `Recipe.loosened`."""

T = TypeVar("T")

_MOST_SHAPES = 1024
_MOST_SPECIALISATIONS = 32


class Defaults(NamedTuple):
    """Inputs that need not be fed. A program has their values as constants, so feeding them takes another program."""

    names: tuple[str, ...]
    overriding: Callable[[tuple[str, ...]], Program]


class Program:
    """Native code for a model. Make one with `Model.compile`."""

    def __init__(
        self,
        inputs: Mapping[str, Fact | PartialFact],
        general: Executable | None,
        specialise: Specialiser,
        fingerprint: str,
        bridge: Bridge,
        recompile: Callable[[], Program] | None = None,
        older: Callable[[], Executable] | None = None,
        fed_back: Mapping[str, Fact] | None = None,
        defaults: Defaults | None = None,
        loosened: Loosener = lambda shapes: None,
        batch: Callable[[int], BatchedCode | str] | None = None,
    ) -> None:
        """`older` compiles the model with the states that snapshots of earlier releases hold.

        `fed_back` are the inputs that have become state, for a model with no general code to tell them.
        `batch` compiles it for a pool of some size, or says why it cannot.
        """
        self._batch = batch
        self._older, self._states, self._defaults = older, dict(fed_back or {}), defaults
        if general and not general.interface.pulsing:
            self._states = {name: Fact(x.dtype, x.shape) for name, x in general.interface.state.layouts.items()}
        self._inputs, self.general, self._specialise, self._fingerprint = inputs, general, specialise, fingerprint
        self._names, self._bridge, self._recompile = tuple(inputs), bridge, recompile
        self._loosened = loosened
        self._seen: dict[Hashable, tuple[Executable, Sizing]] = {}
        self._specialised: dict[Hashable, Executable] = {}
        self._loose: dict[Executable, None] = {}
        self._value_inputs: list[str] = []
        self._compiling = threading.RLock()
        self._reclaimer = general.reclaimer if general else Reclaimer()
        self._latest: tuple[ArraySpecs, Executable, Sizing] | None = None
        """The shapes and dtypes of the last run's feeds, and their code. Feeds that match them skip validation."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model and the options, and is compiled for the processor that loads it."""
        if self._recompile is None:
            raise Error("cannot pickle a program that has no model. Make it with Model.compile.")
        return self._recompile, ()

    @property
    def host_ops(self) -> list[str]:
        """The nodes that run in NumPy instead of native code."""
        executables = [self.general, *self._loose, *self._specialised.values()]
        return list(dict.fromkeys(name for found in executables if found for name in found.host_ops))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, as new arrays. Any number of threads may call this at once.

        A model with state takes one step from its initial state.
        """
        if (latest := self._latest) and (arrays := self._bridge.match(feeds, latest[0], READABLE)) is not None:
            return latest[1].run(arrays, latest[2])
        defaults = self._defaults
        if defaults and isinstance(feeds, Mapping) and (fed := tuple(filter(feeds.__contains__, defaults.names))):
            return defaults.overriding(fed).run_numbers(feeds)
        arrays = conform(feeds, self._inputs)
        executable, sizing = self.executable_for(arrays)
        if executable is self.general or not self._value_inputs:
            self._latest = specs_of(zip(self._names, arrays, strict=True)), executable, sizing
        return executable.run(arrays, sizing)

    run_numbers = run
    """The same, but strings stay their codes and dicts a matrix, if the model has any."""

    def stream(self, initial: Mapping[str, Any] | None = None) -> Stream:
        """A new stream. Any number of them may share this program.

        `initial` gives inputs that are fed back the values to start from, in place of zeros or an empty cache.
        """
        return self._new_stream(Stream, initial)

    def _new_stream(self, kind: Callable[..., T], initial: Mapping[str, Any] | None) -> T:
        given = None if initial is None else initial_states(initial, self._states)
        code = self.general, self.executable_for
        return kind(self._inputs, *code, self._fingerprint, self._bridge, self._older, given)

    def pool(self, size: int) -> Pool:
        """Room for this many streams that run together. It compiles code for them, or finds that in the cache."""
        return Pool(size, self._new_stream, self._batch or (lambda size: "the program has no model"), self._bridge)

    def executable_for(self, arrays: list[Array]) -> tuple[Executable, Sizing]:
        """The code that runs these feeds: `general` if it takes their shapes, or else code compiled for them."""
        key, shapes = tuple((x.shape, x.dtype) for x in arrays), tuple(x.shape for x in arrays)
        if chosen := self._seen.get(key):
            return chosen
        complaint = ""
        if self.general:
            try:
                return _remember(self._seen, key, (self.general, self.general.sizing(shapes)), _MOST_SHAPES)
            except UnsuitedSizes as error:
                complaint = f"{error} "
        if loose := self._loosened_for(dict(zip(self._names, shapes, strict=True))):
            with suppress(UnsuitedSizes):
                return _remember(self._seen, key, (loose, loose.sizing(shapes)), _MOST_SHAPES)
        try:
            executable = self._specialised_for(key, dict(zip(self._names, arrays, strict=True)))
        except ShapeError as error:
            fed = ", ".join(f'"{name}" {list(shape)}' for name, shape in zip(self._names, shapes, strict=True))
            raise InputError(f"{complaint}The model cannot take {fed}: {error}") from None
        chosen = executable, executable.sizing(shapes)
        return chosen if self._value_inputs else _remember(self._seen, key, chosen, _MOST_SHAPES)

    def _loosened_for(self, shapes: dict[str, tuple[int, ...]]) -> Executable | None:
        """Without this, each new shape would compile again."""
        if self._states:
            return None
        if loose := building(CompileError, lambda: holding(self._compiling, lambda: self._loosened(shapes))):
            loose.reclaimer, self._loose[loose] = self._reclaimer, None
        return loose

    def _specialised_for(self, shapes: Hashable, feeds: dict[str, Array]) -> Executable:
        def key() -> Hashable:
            return shapes, *((name, feeds[name].tobytes()) for name in self._value_inputs)

        def find() -> Executable:
            if key() not in self._specialised:
                executable, values = self._specialise(feeds)
                executable.reclaimer = self._reclaimer
                self._value_inputs = sorted(values.union(self._value_inputs))
                if len(self._specialised) >= _MOST_SPECIALISATIONS:
                    self._seen.clear()  # or it would keep the evicted code alive
                _remember(self._specialised, key(), executable, _MOST_SPECIALISATIONS)
            return self._specialised[key()]

        return building(CompileError, lambda: holding(self._compiling, find))


def _remember(table: dict[Hashable, T], key: Hashable, value: T, most: int) -> T:
    if len(table) >= most:
        for oldest in list(table)[: most // 4]:
            table.pop(oldest, None)
    table[key] = value
    return value
