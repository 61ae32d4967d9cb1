"""What the generated functions of a library share: the caller's memory, and how they call the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from rillet.codegen.cpu.sizes import evaluate
from rillet.codegen.ir.buffers import Argument, View
from rillet.codegen.llvm.builder import POINTER, Builder, Index, Value
from rillet.driver.pipeline import Generated
from rillet.export.constants import Block, Constants
from rillet.export.signature import Bounds, Outcome, Signature
from rillet.graph import I32, I64, U64, Dim, DType, Fact, Guard, dims
from rillet.target.abi import ENTRY, PULSES, ROOM, SETTER, SLACK, SLOT, TICK, Frame, Layout, Status, next_size
from rillet.target.processors import Target

_OUTCOMES = {Status.DONE: Outcome.OK, Status.GUARD_FAILED: Outcome.BAD_SIZES, Status.BAD_INDEX: Outcome.BAD_INDEX}
"""Any other status is a lack of room."""


def size_dtype(target: Target) -> DType:
    """C's `size_t`."""
    return np.dtype(f"u{target.pointer_bytes}")


class Memory(Block):
    """Offsets into the caller's block, which starts with the frame. No address in it outlives a call."""

    def __init__(self, generated: Generated, signature: Signature, bounds: Bounds) -> None:
        interface = generated.interface
        self.reserve((Frame.SYMBOLS + len(interface.tables.symbols)) * I64.itemsize)
        self.has_ended = self.reserve(I64.itemsize)
        self.is_given, self.is_configured, self.is_processing, self.waiting = (self.reserve(8) for _ in range(4))
        """Whether `set` has been called, the setter has seen the copies, and `process` has frames; and how many."""
        self.state = self.reserve(bounds.most(interface.state.bytes))
        self.settings = self.reserve(bounds.most(interface.settings_bytes))
        self.copies = {tensor.identifier: self.reserve(tensor.bytes) for tensor in signature.kept}
        self.queues = {t.identifier: self.reserve(t.bytes_for(frames)) for t, frames in signature.queues}
        self.staging = {t.identifier: self.reserve(t.bytes) for t in signature.tensors if t.timeline}
        """One run's worth of each streamed tensor, for a flush and for `process`."""
        self.arena = self.size
        for slot in generated.slots:
            self.reserve(max(bounds.most(buffer.bytes) for buffer in slot.buffers) + SLACK)


class Library(NamedTuple):
    generated: Generated
    signature: Signature
    memory: Memory
    constants: Constants


class Place(NamedTuple):
    """Where a tensor's elements are. Strides count elements."""

    address: Value
    dtype: DType
    strides: Sequence[Index]

    def moved(self, axis: int, steps: Index) -> Place:
        return self._replace(address=self.address.k.offset(self.address, steps * self.strides[axis], self.dtype))


class Call:
    """The body of one function whose first arguments are the memory and the sizes."""

    def __init__(self, k: Builder, library: Library, *, has_sizes: bool = True) -> None:
        self.k, self._library, self._interface = k, library, library.generated.interface
        self._memory, *rest = k.arguments
        sizes = library.signature.sizes if has_sizes else []
        self.symbols: dict[str, Index] = {s.symbol: n.to(U64).to(I64) for s, n in zip(sizes, rest, strict=False)}
        self.arguments = rest[len(sizes) :]
        self.symbols[TICK] = self.tick = k.load(self.slot_of(TICK), I64)
        self.kept = {name: k.load(self.slot_of(name), I64) for name in self._interface.state.kept}
        """The lengths of the caches."""
        self.symbols = {ROOM: library.signature.room or 0} | self.kept | self.symbols
        if SLOT in self._interface.tables.symbols:
            self.symbols[SLOT] = k.load(self.slot_of(SLOT), I64)

    def at(self, offset: int) -> Value:
        return self.k.offset(self._memory, offset)

    def slot_of(self, symbol: str) -> Value:
        return self._slot(self._interface.tables.symbols[symbol])

    def _slot(self, slot: int) -> Value:
        return self.at(slot * I64.itemsize)

    def size(self, dim: Dim) -> Value:
        return self.k.value(evaluate(self.k, dim, self.symbols))

    def dense(self, address: Value, fact: Fact) -> Place:
        return self.strided(address, View.dense(Argument(0), fact).layout)

    def strided(self, address: Value, view: Layout) -> Place:
        return Place(address, view.dtype, [*map(self.size, view.strides)])

    def state(self, name: str) -> Place:
        view = self._interface.state.layouts[name]
        start = self.size(self._library.memory.state + view.start)
        return self.strided(self.k.offset(self._memory, start), view)

    def finish(self, outcome: Outcome) -> None:
        self.k.finish(self.k.value(outcome, I32))

    def is_processing(self) -> Value:
        return self.k.load(self.at(self._library.memory.is_processing), I64) > 0

    def fail_if(self, condition: Value, outcome: Outcome) -> None:
        with self.k.when(condition):
            self.finish(outcome)

    def breaks(self, guard: Guard) -> Value:
        slack = self.size(guard.left - guard.right)
        return ~slack.equal(0) if guard.exact else slack < 0

    def check_sizes(self) -> None:
        k, (_, signature, memory, _) = self.k, self._library
        if signature.pulsing:
            self.fail_if(k.load(self.at(memory.has_ended), I64) > 0, Outcome.ENDED)
        if signature.settings:
            self.fail_if(k.load(self.at(memory.is_given), I64).equal(0), Outcome.UNSET)
        for size in signature.sizes:
            self.fail_if(k.value(self.symbols[size.symbol]).to(U64) > size.bound, Outcome.TOO_LARGE)
        for guard in self._interface.guards:
            self.fail_if(self.breaks(guard), Outcome.BAD_SIZES)
        for dim in dict.fromkeys(dim for t in signature.tensors if not t.is_late for dim in t.fact.shape):
            if dims.lower_bound(dim) < 0:
                self.fail_if(self.size(dim) < 0, Outcome.BAD_SIZES)
        views = self._interface.state.layouts.values()
        for symbol in sorted(dims.symbols_of(*(dim for view in views for dim in view.shape))):
            has_changed = ~k.load(self.slot_of(symbol), I64).equal(self.symbols[symbol])
            self.fail_if(has_changed if symbol in self.kept else has_changed & (self.tick > 0), Outcome.BAD_SIZES)
        for size in signature.sizes if signature.queues else ():
            has_changed = ~k.load(self.slot_of(size.symbol), I64).equal(self.symbols[size.symbol])
            self.fail_if(has_changed & self.is_processing(), Outcome.BAD_SIZES)

    def begin(self, arrays: Mapping[str, Value]) -> None:
        """Fill in the frame, and run the setter if it is due. `arrays` are the call's, by identifier.

        The first call also starts the state, since only it knows the sizes.
        """
        k, (_, signature, memory, _) = self.k, self._library
        for tensor in (tensor for tensor in signature.kept if tensor.identifier in arrays):
            count = self.size(tensor.fact.size * tensor.fact.dtype.itemsize)
            with k.when(update(self.at(memory.copies[tensor.identifier]), arrays[tensor.identifier], count)):
                k.store(self.at(memory.is_configured), k.value(0))
        for size in signature.sizes:
            if signature.kept:
                with k.when(~k.load(self.slot_of(size.symbol), I64).equal(self.symbols[size.symbol])):
                    k.store(self.at(memory.is_configured), k.value(0))
            k.store(self.slot_of(size.symbol), k.value(self.symbols[size.symbol]))
        self.fill_frame()
        if signature.kept:
            with k.when(k.load(self.at(memory.is_configured), I64).equal(0)):
                self.configure()
        if signature.has_state:
            with k.when(self.tick.equal(0)):
                self._start_state()

    def fill_frame(self) -> None:
        k, (generated, signature, memory, constants) = self.k, self._library
        slots: dict[int, Index] = {
            Frame.WEIGHTS: constants.address(k, generated.weights),
            Frame.ARENA: self.at(memory.arena),
            Frame.CAPACITY: memory.size - memory.arena,
            Frame.USED: 0,
            Frame.STATE: self.at(memory.state),
            Frame.SETTINGS: self.at(memory.settings),
            Frame.FAULT: 0,
        }
        for slot, value in slots.items():
            k.store(self._slot(slot), k.value(value))
        if signature.room is not None:
            k.store(self.slot_of(ROOM), k.value(signature.room))

    def configure(self) -> None:
        """It returns from the function if the setter fails."""
        _, signature, memory, _ = self._library
        status = self._enter(SETTER, [self.at(memory.copies[tensor.identifier]) for tensor in signature.kept])
        with self.k.when(~status.equal(Status.DONE)):
            self.k.finish(self._outcome(status))
        self.k.store(self.at(memory.is_configured), self.k.value(1))

    def _start_state(self) -> None:
        block, (_, _, memory, constants) = self._interface.state, self._library
        clear(self.k, self.at(memory.state), self.size(block.bytes))
        for name, initial in block.initial.items():
            view = block.layouts[name]
            sizes = (1,) * (len(view.shape) - initial.ndim) + initial.shape
            source = self.dense(constants.address(self.k, initial, view.dtype), Fact(view.dtype, sizes))
            copy(source, self.state(name), [*map(self.size, view.shape)])

    def run_model(self, arrays: Mapping[str, Value], pulses: Index = 1) -> None:
        """It returns from the function if the model fails."""
        k, signature = self.k, self._library.signature
        k.store(self.slot_of(PULSES), k.value(pulses))
        tensors = (tensor for tensor in signature.tensors if not tensor.is_late and tensor not in signature.kept)
        status = self._enter(ENTRY, [arrays[tensor.identifier] for tensor in tensors])
        with k.when(~status.equal(Status.DONE)):
            self.undo()
            k.finish(self._outcome(status))

    def _enter(self, function: str, arrays: Sequence[Value]) -> Value:
        k = self.k
        self._table = k.scratch(max(1, len(arrays)), I64)
        for i, array in enumerate(arrays):
            k.store(k.offset(self._table, i, POINTER), array)
        return k.call_for(I64, k.address_of(function), self._table, self._memory)

    def _outcome(self, status: Value) -> Value:
        outcome = self.k.value(Outcome.TOO_LARGE, I32)
        for cause, told in _OUTCOMES.items():
            outcome = self.k.select(status.equal(cause), told, outcome)
        return outcome

    def undo(self) -> None:
        """Leave the stream as it was before the model last ran."""
        if self._interface.state.is_journalled:
            for slot in (self.slot_of(PULSES), self._slot(Frame.FAULT)):
                self.k.store(slot, self.k.value(0))
            self.k.call_for(I64, self.k.address_of(ENTRY), self._table, self._memory)

    def keep_growth(self) -> None:
        for name in self._interface.state.growing:
            self.k.store(self.slot_of(name), self.k.load(self.slot_of(next_size(name)), I64))


def clear(k: Builder, address: Value, size: Index) -> None:
    """In whole vectors, for which every part of the memory has room."""
    lanes = k.target.lanes(I32)
    with k.loop(size, step=lanes * I32.itemsize) as offset:
        k.store(k.offset(address, offset), k.spread(k.value(0, I32), lanes))


def update(target: Value, source: Value, size: Index) -> Value:
    """Copy so many bytes, and tell whether that changed any."""
    k, byte = target.k, np.dtype(np.uint8)
    whole, changes = size // 8 * 8, k.variable(0)
    for dtype, start, stop in ((I64, 0, whole), (byte, whole, size)):
        with k.loop(stop, start, step=dtype.itemsize) as offset:
            new = k.load(k.offset(source, offset), dtype)
            changes.set(changes.get() | (new ^ k.load(k.offset(target, offset), dtype)).to(I64))
            k.store(k.offset(target, offset), new)
    return ~changes.get().equal(0)


def copy(source: Place, target: Place, shape: Sequence[Index]) -> None:
    k, itemsize = source.address.k, source.dtype.itemsize
    word = np.dtype(f"u{min(itemsize, source.dtype.alignment, 8)}")
    with ExitStack() as loops:
        for axis, size in enumerate(shape):
            position = loops.enter_context(k.loop(size))
            source, target = source.moved(axis, position), target.moved(axis, position)
        for offset in range(0, itemsize, word.itemsize):
            k.store(k.offset(target.address, offset), k.load(k.offset(source.address, offset), word))
