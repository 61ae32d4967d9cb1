"""The public functions of a library."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from rillet.codegen.llvm.builder import POINTER, Builder, Index, Value
from rillet.export.calls import Call, Library, Place, clear, copy, size_dtype, update
from rillet.export.processing import process
from rillet.export.signature import Outcome, Tensor
from rillet.graph import BOOL, I32, I64, LENGTH, U64, Fact, Timeline, dims
from rillet.target.abi import TICK, late_address


def define_functions(library: Library) -> None:
    module, signature = library.generated.module, library.signature
    name, size = signature.name, size_dtype(module.target)
    with module.function(f"{name}_memory_size", [], size, public=True) as k:
        k.finish(k.value(library.memory.size, size))
    with module.function(f"{name}_init", [POINTER], public=True) as k:
        clear(k, k.arguments[0], library.memory.size)  # all of it, so that no later call is the first to touch a page
    leading, arrays = [POINTER, *[size] * len(signature.sizes)], [POINTER] * len(signature.tensors)
    steps, shapes = [size] * bool(signature.most), [POINTER] * len(signature.late)
    with module.function(f"{name}_run", leading + steps + arrays + shapes, I32, public=True) as k:
        _run(Call(k, library), library)
    if signature.latency is not None:
        with module.function(f"{name}_process", [*leading, size, *arrays], I32, public=True) as k:
            process(Call(k, library), library)
    if signature.settings:
        with module.function(f"{name}_set", [POINTER, POINTER], I32, public=True) as k:
            _set(Call(k, library, has_sizes=False), library)
    if signature.pulsing:
        with module.function(f"{name}_flush", [*leading, size, *arrays, POINTER], I32, public=True) as k:
            _flush(Call(k, library), library)
    if signature.can_rewind:
        with module.function(f"{name}_rewind", [POINTER, size], I32, public=True) as k:
            _rewind(k, library)


def _rewind(k: Builder, library: Library) -> None:
    """The memory starts with the frame, which holds the lengths of the caches."""
    (memory, positions), interface = k.arguments, library.generated.interface
    slots = [k.offset(memory, interface.tables.symbols[name], I64) for name in interface.state.growing]
    length = k.load(slots[0], I64)
    differs = [~k.load(slot, I64).equal(length) for slot in slots[1:]]
    with k.when(reduce(Value.__or__, differs, positions.to(U64) > length.to(U64))):
        k.finish(k.value(Outcome.BAD_SIZES, I32))
    for slot in slots:
        k.store(slot, length - positions.to(U64).to(I64))
    k.finish(k.value(Outcome.OK, I32))


def _set(call: Call, library: Library) -> None:
    """The setter runs now if it needs nothing else, and otherwise in the next call."""
    k, (_, signature, memory, _), start = call.k, library, 0
    for tensor in signature.settings:
        update(call.at(memory.copies[tensor.identifier]), k.offset(call.arguments[0], start), tensor.bytes)
        start += tensor.bytes
    k.store(call.at(memory.is_given), k.value(1))
    k.store(call.at(memory.is_configured), k.value(0))
    if signature.kept == signature.settings and not signature.sizes:
        call.fill_frame()
        call.configure()
    call.finish(Outcome.OK)


def _run(call: Call, library: Library) -> None:
    k, signature, arguments = call.k, library.signature, call.arguments
    call.check_sizes()
    pulses: Index = 1
    if signature.pulsing and signature.most:
        (steps, *arguments), size = arguments, signature.pulsing.size
        call.fail_if(steps > signature.most * size, Outcome.TOO_LARGE)
        pulses = steps.to(U64).to(I64) // size
        call.fail_if(~steps.to(U64).to(I64).equal(pulses * size) | call.is_processing(), Outcome.BAD_SIZES)
    arrays = list(zip(signature.tensors, arguments, strict=False))
    call.begin(named := {tensor.identifier: array for tensor, array in arrays})
    call.run_model(named, pulses)
    late = [(tensor, array) for tensor, array in arrays if tensor.is_late]
    views = library.generated.interface.late.items()
    for (tensor, array), (position, view), told in zip(late, views, arguments[len(arrays) :], strict=True):
        for symbol in sorted(dims.symbols_of(*view.shape, *view.strides) - call.symbols.keys()):
            call.symbols[symbol] = k.load(call.slot_of(symbol), I64)
        with k.when(call.size(Fact(view.dtype, view.shape).size).to(U64) > tensor.room):
            k.store(call.slot_of(TICK), call.tick)
            call.undo()
            call.finish(Outcome.TOO_LARGE)
        shape = [*map(call.size, view.shape)]
        source = call.strided(k.load(call.slot_of(late_address(position)), POINTER), view)
        copy(source, call.dense(array, Fact(view.dtype, view.shape)), shape)
        _tell(told, shape)
    call.keep_growth()
    call.finish(Outcome.OK)


def _tell(address: Value, sizes: Sequence[Value]) -> None:
    k, dtype = address.k, size_dtype(address.k.target)
    for i, size in enumerate(sizes):
        k.store(k.offset(address, i, dtype), size.to(dtype))


def _flush(call: Call, library: Library) -> None:
    """As `Stream.flush` does: tell the state the clip's length, and run on zeros until every output is complete."""
    k, (_, signature, memory, _) = call.k, library
    steps, *arrays, told = call.arguments
    pulsing = signature.pulsing
    assert pulsing
    call.check_sizes()
    call.fail_if(steps > signature.most_steps, Outcome.TOO_LARGE)
    call.fail_if(call.is_processing(), Outcome.BAD_SIZES)
    call.symbols[pulsing.symbol] = total = call.tick * pulsing.size + steps.to(U64).to(I64)
    ends = [
        _End(call, tensor, tensor.timeline, array, call.at(memory.staging[tensor.identifier]))
        for tensor, array in zip(signature.tensors, arrays, strict=True)
        if tensor.timeline
    ]
    inputs, outputs = ends[: -len(signature.outputs)], ends[-len(signature.outputs) :]
    for end in inputs:
        call.fail_if(end.stop < 0, Outcome.BAD_SIZES)

    is_broken = reduce(Value.__or__, map(call.breaks, pulsing.guards), k.value(False, BOOL))
    call.fail_if(is_broken & (total > 0), Outcome.BAD_SIZES)
    k.store(call.at(memory.has_ended), k.value(1))
    _tell(told, [k.select(is_broken, 0, end.frames) for end in outputs])
    call.fail_if(is_broken, Outcome.OK)  # an empty clip that the model cannot take has no frames

    call.begin({tensor.identifier: array for tensor, array in zip(signature.tensors, arrays, strict=True)})
    k.store(call.state(LENGTH).address, total + 1)
    staged = {end.tensor.identifier: end.pulse.address for end in ends}
    unchecked = (call.size(dims.ceil_divide(x.length + x.delay, x.frames)) - call.tick for x in pulsing.checked)
    with k.loop(reduce(k.larger, (*(end.pulses for end in outputs), *unchecked))) as pulse:
        for end in inputs:
            clear(k, end.pulse.address, end.tensor.bytes // (signature.most or 1))
            end.transfer(k.value(pulse))
        call.run_model(staged)
        for end in outputs:
            end.transfer(k.value(pulse))
    call.finish(Outcome.OK)


class _End:
    """The frames of a tensor that a flush takes or gives. Positions count from the first frame of its first pulse."""

    def __init__(self, call: Call, tensor: Tensor, line: Timeline, array: Value, staging: Value) -> None:
        k, fact = call.k, tensor.fact
        self._call, self.tensor, self._line = call, tensor, line
        first = call.tick * line.frames - line.delay
        self._start, self.stop = k.larger(-first, 0), call.size(line.length) - first
        self.frames = k.value(k.larger(self.stop - self._start, 0))
        self.pulses = (k.larger(self.stop, 0) + (line.frames - 1)) // line.frames
        self.pulse = call.dense(staging, fact)
        call.symbols[count := f"#frames of {tensor.identifier}"] = self.frames
        shape = (*fact.shape[: line.axis], dims.symbol(count), *fact.shape[line.axis + 1 :])
        self._array: Place = call.dense(array, Fact(fact.dtype, shape))

    def transfer(self, pulse: Value) -> None:
        """Between the caller's array and one pulse, whatever frames they share."""
        k, axis, origin = self._call.k, self._line.axis, pulse * self._line.frames
        start, stop = k.larger(origin, self._start), k.smaller(origin + self._line.frames, self.stop)
        shape = [stop - start if i == axis else self._call.size(dim) for i, dim in enumerate(self.tensor.fact.shape)]
        array, staged = self._array.moved(axis, start - self._start), self.pulse.moved(axis, start - origin)
        copy(*((array, staged) if self.tensor.side == "in" else (staged, array)), shape)
