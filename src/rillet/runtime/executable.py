"""One compiled graph, loaded and ready to call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from typing import NamedTuple, TypeAlias

import numpy as np

from rillet.graph import Array, DType, InputError, dims, solve_sizes
from rillet.graph.graph import evaluate_node
from rillet.runtime import entropy
from rillet.runtime.bridge import Bridge
from rillet.runtime.linking import Library
from rillet.runtime.reclaiming import LARGE_BYTES, Reclaimer
from rillet.runtime.threads import workers_for
from rillet.support.memory import aligned_empty, strided
from rillet.target.abi import (
    ENTRY,
    OVERLAP,
    PULSES,
    ROOM,
    SETTER,
    SLOT,
    SLOT_BYTES,
    TICK,
    WRITTEN,
    Frame,
    Interface,
    Layout,
    Status,
    late_address,
)

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_LEAST_ROOM = 64


class UnsuitedSizes(InputError):
    """The inputs' sizes break what this code assumed. Code made for just these sizes may still do."""


class NeedsRoom(Exception):
    """A cache would outgrow its memory. The call has changed nothing."""

    def __init__(self, positions: int) -> None:
        self.positions = positions


class Sizing(NamedTuple):
    """What follows from one set of input shapes."""

    symbols: dict[str, int]
    outputs: list[tuple[tuple[int, ...], DType]]
    """Those that the caller allocates."""

    def with_room_for(self, positions: int) -> Sizing:
        """And half as many again, so that growing takes constant time for each. Odd, to spread rows over the cache."""
        return self._replace(symbols=self.symbols | {ROOM: max(positions + positions // 2, _LEAST_ROOM) | 1})


class Executable:
    def __init__(
        self, library: Library, weights: Array, interface: Interface, bridge: Bridge, shared: Sequence[Array] = ()
    ) -> None:
        """`weights` is the block of constants, and `shared` the weights whose addresses it begins with."""
        weights[: len(shared) * SLOT_BYTES].view(np.uint64)[...] = [array.ctypes.data for array in shared]
        self.shared = shared
        self.library, self.weights, self.interface, self.bridge = library, weights, interface, bridge
        self.early_outputs = tuple(name for i, name in enumerate(interface.outputs) if i not in interface.late)
        self.reclaimer = Reclaimer()
        """A program gives all of its executables the same one."""
        self._idle: list[Context] = []

    @property
    def host_ops(self) -> list[str]:
        return [node.origin for node in self.interface.host_nodes]

    def sizing(self, shapes: Shapes, kept: Mapping[str, int] | None = None) -> Sizing:
        """`kept` are the sizes of a stream's caches, if those are not empty."""
        inputs, outputs = self.interface.inputs, self.interface.outputs
        try:
            tensors = zip(inputs, (fact.shape for fact in inputs.values()), shapes, strict=True)
            symbols = solve_sizes(tensors, kept or dict.fromkeys(self.interface.state.own_symbols, 0))
        except InputError as error:
            raise UnsuitedSizes(*error.args) from None
        for guard in self.interface.guards:
            if not guard.holds(symbols):
                raise UnsuitedSizes(guard.complaint(symbols))
        facts = (outputs[name] for name in self.early_outputs)
        return Sizing(symbols, [(_shape_at(f.shape, f.dtype, symbols), f.dtype) for f in facts])

    def run(self, feeds: Sequence[Array], sizing: Sizing) -> dict[str, Array]:
        """The feeds must be contiguous, and of the dtypes and shapes that `sizing` is for.

        Only a run that succeeds hands its context on, so no run meets one that an exception left half changed.
        """
        try:
            context = self._idle.pop()
        except IndexError as error:
            if "empty list" not in str(error):  # a signal handler raised it
                raise
            context = Context(self)
        try:
            if self.interface.state.layouts:
                context.start(sizing)
            outputs = [np.empty(shape, dtype) for shape, dtype in sizing.outputs]
            inputs = context.without_settings(feeds, sizing) if self.interface.settings else feeds
            context.set_sizes(sizing)
            context.invoke([*inputs, *outputs], 0)
            results = dict(zip(self.early_outputs, outputs, strict=False))
            if self.interface.late:
                results |= context.late_outputs()
                results = {name: results[name] for name in self.interface.outputs}
        except NeedsRoom as need:
            return self.run(feeds, sizing.with_room_for(need.positions))
        except MemoryError as error:
            raise InputError(f"these inputs need more memory than there is: {error}.") from None
        usage = context.take_usage() if context.is_large or self.reclaimer.largest else None
        self._idle.append(context)
        if usage:
            self.reclaimer.note_run(self, *usage)
        return results

    def release_memory(self) -> None:
        self._idle.clear()


class Context:
    """The frame, the arena and the memory for state of one run at a time."""

    def __init__(self, executable: Executable, entry: str = ENTRY) -> None:
        self._interface, self._threads = executable.interface, executable.interface.threads
        self._tables = executable.interface.tables
        self._keep_alive = executable.library, executable.weights, executable.shared
        self._bridge, self._call = executable.bridge, executable.bridge.call
        self.is_large = False
        """Whether it has ever held enough memory to be worth reclaiming."""
        self._sizing: Sizing | None = None
        self._laid_out_for: Sizing | None = None
        self._initial: list[tuple[Array, Array]] = []
        self.arena = self.memory = self._cleared = self._settings = aligned_empty(0)
        self.frame = np.zeros(Frame.SYMBOLS + len(self._tables.symbols), np.int64)
        self.words = self.frame.data
        """The frame again. A memoryview is quicker than an array to index and to hand over."""
        self.frame[Frame.FUNCTION] = executable.library.address(entry)
        self.frame[Frame.WEIGHTS] = executable.weights.ctypes.data
        self.frame[Frame.POLL] = self._bridge.poll
        self.frame[Frame.ENTROPY] = entropy.next_seed()
        self._host = _host(self._interface, self.frame)
        self.frame[Frame.HOST], self.frame[Frame.HOST_DATA] = self._bridge.host, id(self._host)
        self._setter = Context(executable, SETTER) if self._interface.settings and entry == ENTRY else None
        self._clocks = {name: slot for name in (TICK, SLOT) if (slot := self._tables.symbols.get(name))}

    def configure(self, settings: Sequence[Array], sizing: Sizing) -> None:
        """Do the work that depends only on these, for the calls that follow."""
        assert self._setter
        if (size := dims.value_of(self._interface.settings_bytes, sizing.symbols)) != self._settings.size:
            self._settings = aligned_empty(size)
        self.frame[Frame.SETTINGS] = self._setter.frame[Frame.SETTINGS] = self._settings.ctypes.data
        self._setter.call(sizing, *settings)

    def without_settings(self, feeds: Sequence[Array], sizing: Sizing) -> list[Array]:
        """The arrays for a call, after configuring for the others."""
        arrays = dict(zip(self._interface.inputs, feeds, strict=True))
        if self._setter:
            self.configure([arrays.pop(name) for name in self._interface.settings], sizing)
        return list(arrays.values())

    def take_usage(self) -> tuple[int, int]:
        """The bytes that it holds, and the most that a call has needed since this was last asked."""
        used, self.frame[Frame.USED] = int(self.frame[Frame.USED]), 0
        return self.arena.size + self.memory.size, used + self.memory.size

    def release_memory(self) -> None:
        self._resize_arena(0)

    def _resize_arena(self, size: int) -> None:
        """The capacity is zero for as long as the address may be stale."""
        self.frame[Frame.CAPACITY] = 0
        self.is_large |= size >= LARGE_BYTES
        self.arena = aligned_empty(size)
        self.frame[Frame.ARENA] = self.arena.ctypes.data
        self.frame[Frame.CAPACITY] = size

    def start(self, sizing: Sizing) -> None:
        """Put the state at its initial value."""
        self.frame[list(self._clocks.values())], self.frame[self._tables.symbols[PULSES]] = 0, 1
        if sizing is not self._laid_out_for:
            self._lay_out(sizing)
        self._cleared.fill(0)
        for place, value in self._initial:
            place[...] = value

    def _lay_out(self, sizing: Sizing) -> None:
        block, size = self._interface.state, dims.value_of(self._interface.state.bytes, sizing.symbols)
        if size != self.memory.size:
            self.memory = aligned_empty(size)
            self.is_large |= size >= LARGE_BYTES
            self.frame[Frame.STATE] = self.memory.ctypes.data
        self._cleared = self.memory[dims.value_of(block.unset, sizing.symbols) :]
        self._initial = [(self.state(name, sizing), value) for name, value in block.initial.items()]
        self._laid_out_for = sizing

    def state(self, name: str, sizing: Sizing) -> Array:
        """Its very memory, until the next call."""
        view = self._interface.state.layouts[name]
        sizes = sizing.symbols | {name: self.words[slot] for name, slot in self._clocks.items()}
        start = dims.value_of(view.start, sizes) // view.dtype.itemsize
        shape, strides = ([dims.value_of(dim, sizes) for dim in group] for group in (view.shape, view.strides))
        return strided(self.memory.view(view.dtype), start, shape, strides)

    def call(self, sizing: Sizing, *arrays: Array) -> None:
        self.set_sizes(sizing)
        self.invoke(list(arrays), 0)

    def set_sizes(self, sizing: Sizing) -> None:
        if sizing is not self._sizing:
            self._sizing = None
            for name, value in sizing.symbols.items():
                self.frame[self._tables.symbols[name]] = value
            self._sizing = sizing

    def invoke(self, arrays: list[Array], written: int) -> bool:
        """Run at the sizes last set. False, with nothing run, if one of the last `written` arrays overlaps another."""
        while True:
            if self._threads > 1:
                self.words[Frame.POOL] = workers_for(self._threads, self._bridge).wake()
            status = self._call(self.words, arrays, written)
            if not status or status == OVERLAP:
                return not status
            self._recover(Status(status))

    def undo(self) -> None:
        """Put back what the last call overwrote in the state."""
        symbols, words = self._tables.symbols, self.words
        if self._interface.state.is_journalled and words[symbols[WRITTEN]]:
            pulses, words[symbols[PULSES]], words[Frame.FAULT], words[Frame.POOL] = words[symbols[PULSES]], 0, 0, 0
            self._call(words, [self.memory] * self._interface.arrays, 0)
            words[symbols[WRITTEN]], words[symbols[PULSES]] = 0, pulses

    def _recover(self, status: Status) -> None:
        """Make the call worth repeating, or raise."""
        frame, detail = self.frame, int(self.frame[Frame.DETAIL])
        match status:
            case Status.NEEDS_ROOM:
                raise NeedsRoom(detail)
            case Status.NEEDS_MEMORY if detail > 0:
                self.undo()  # the journal lies in the arena
                # Untouched pages cost nothing, and room to spare saves starting again as sizes creep up.
                self._resize_arena(detail + detail // 2)
            case Status.GUARD_FAILED:
                raise InputError(self._tables.guards[detail].complaint(_symbols_in(frame, self._interface)))
            case Status.BAD_INDEX:
                which, index, length = frame[Frame.FAULT : Frame.FAULT + 3]
                frame[Frame.FAULT] = 0
                node = self._tables.indexing_origins[detail][which - 1]
                raise InputError(f'"{node}": index {index} is out of range for an axis of size {length}.')
            case _:
                raise InputError("these inputs ask for a tensor too large for any memory.")

    def late_outputs(self) -> dict[str, Array]:
        return {name: x.copy() for name, x in self.late_views().items()}

    def late_views(self) -> dict[str, Array]:
        """The late outputs where they lie in the arena, until the next call."""
        sizes, names = _symbols_in(self.frame, self._interface), list(self._interface.outputs)
        late = self._interface.late.items()
        return {names[i]: _array_at(sizes[late_address(i)], view, sizes) for i, view in late}


def _host(interface: Interface, frame: Array) -> Callable[[int, int], None]:
    """What generated code calls back, to run the operators that have no native form."""
    results: list[Array] = []

    def serve(number: int, table: int) -> None:
        step, sizes = interface.tables.host_calls[number], _symbols_in(frame, interface)
        addresses = (ctypes.c_int64 * len(step.layouts)).from_address(table)
        arrays = [_array_at(addresses[i], view, sizes) for i, view in enumerate(step.layouts)]
        if step.node:
            op = step.node.op
            # In a context of its own, so that an interrupt cannot leave NumPy's error handling changed.
            results[:] = [x.copy() for x in copy_context().run(evaluate_node, step.node, arrays, sizes)]
            for name, size in zip(op.binds, op.bound_sizes(results), strict=True):
                frame[interface.tables.symbols[name]] = size
        else:
            for array in arrays:
                array[...] = results.pop(0)

    return serve


def _symbols_in(frame: Array, interface: Interface) -> dict[str, int]:
    return {name: int(frame[slot]) for name, slot in interface.tables.symbols.items()}


def _shape_at(shape: Sequence[dims.Dim], dtype: DType, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """NumPy would answer a shape past the address space with a ValueError."""
    values = tuple(dims.value_of(dim, sizes) for dim in shape)
    if dims.lower_bound(dims.product(max(1, value) for value in values)) * dtype.itemsize >= 1 << 63:
        raise InputError(f"these inputs ask for a tensor of shape {list(values)}, too large for any memory.")
    return values


def _array_at(address: int, view: Layout, sizes: Mapping[str, int]) -> Array:
    shape, strides = _shape_at(view.shape, view.dtype, sizes), [dims.value_of(dim, sizes) for dim in view.strides]
    if 0 in shape:
        return np.empty(shape, view.dtype)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    below, span, itemsize = -sum(min(r, 0) for r in reaches), sum(map(abs, reaches)) + 1, view.dtype.itemsize
    memory = (ctypes.c_uint8 * (span * itemsize)).from_address(address - below * itemsize)
    return strided(np.frombuffer(memoryview(memory), view.dtype), below, shape, strides)
