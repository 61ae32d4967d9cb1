"""The one function of a model: it lays out the arena, and calls kernels with nothing in between."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

from rillet.codegen.cpu import parallel, processor
from rillet.codegen.cpu.bands import SharedBands
from rillet.codegen.cpu.cells import Operands
from rillet.codegen.cpu.loops import emit_kernel
from rillet.codegen.cpu.sizes import enter_trip, evaluate
from rillet.codegen.cpu.storage import GrowingStorage
from rillet.codegen.cpu.tiles import Share
from rillet.codegen.ir import steps as ir
from rillet.codegen.ir.buffers import Argument, Buffer, Growing, Persistent, Positions, View, Weights
from rillet.codegen.ir.kernel import Kernel
from rillet.codegen.llvm.builder import POINTER, Builder, Index, Module, Value
from rillet.codegen.options import Options
from rillet.codegen.schedule import workload
from rillet.codegen.schedule.arena import Slot
from rillet.codegen.schedule.packing import Constants
from rillet.graph import BOOL, F64, I64, U64, CompileError, Dim, DType, Expr, dims
from rillet.support.memory import ALIGNMENT
from rillet.target import abi

_PARTS_PER_THREAD = 4
_FIRST_GROWTH = 1 << 19  # bytes that a program with growing storage asks for at least, so that it seldom starts again
_LARGEST_STORAGE = 1 << 48  # bytes
_STEPS_PER_POLL = 256  # of a counted loop, between looks at the clock


Arena: TypeAlias = Mapping[ir.Bind | None, list[Slot]]


def emit_program(
    programs: Sequence[tuple[ir.LoweredProgram, Arena]], weights: Constants, options: Options
) -> tuple[Module, abi.Interface]:
    """A model's program, and then its setter if it has one."""
    program, setter = programs[0][0], programs[-1][0]
    block = setter.settings or ir.SettingsBlock(0, {})
    entry = _Entry(replace(options, target=program.target), weights, block.packed)
    for name, (each, arena) in zip((abi.ENTRY, abi.SETTER), programs, strict=False):
        entry.define(name, each, arena)
    if entry.is_parallel:
        parallel.define_fork(entry.module)
    return entry.module, abi.Interface(
        program.inputs,
        program.outputs,
        {i: view.layout for i, view in program.late.items()},
        program.guards,
        entry.tables,
        options.threads if entry.is_parallel else 1,
        program.state,
        program.pulsing,
        tuple(setter.inputs) if setter.settings else (),
        block.bytes,
        any(programs[0][1]) or any(isinstance(step, ir.Reserve) for step in ir.walk(program.steps)),
    )


class _Entry:
    def __init__(self, options: Options, weights: Constants, settings: Mapping[Weights, Persistent]) -> None:
        self.module, self.tables = Module(options.target), abi.Tables()
        self._options, self._weights, self._settings = options, weights, settings
        self._functions: dict[tuple[Kernel, bool], str] = {}
        self._symbols: dict[str, Index] = {}
        self._bases: dict[Buffer, Value] = {}
        self._rooms: dict[Buffer, Index] = {}
        """The bytes in each temporary's slot."""
        self._top: Index = 0
        self._passed: set[str] = set()
        self._measured: set[str] = set()
        self._timers = itertools.count()
        self.is_parallel = False

    def define(self, name: str, program: ir.LoweredProgram, arena: Arena) -> None:
        steps, late, symbols = program.steps, program.late, [*sorted(program.symbols), abi.TICK, abi.PULSES]
        self._slots, self._top, self._passed = arena, 0, set()
        with self.module.function(f"{name}_body", [POINTER, POINTER], I64) as k:
            self.k, (table, self._frame) = k, k.arguments
            self._arrays = [k.load(k.offset(table, i, POINTER), POINTER) for i in range(program.arrays)]
            self._arena, self._weights_base = self._get(abi.Frame.ARENA, POINTER), self._get(abi.Frame.WEIGHTS, POINTER)
            self._state = self._get(abi.Frame.STATE, POINTER)
            storages = dict.fromkeys(step.storage for step in ir.walk(steps) if isinstance(step, ir.Reserve))
            capacity, self._entropy = self._get(abi.Frame.CAPACITY), self._get(abi.Frame.ENTROPY)
            self._growing = GrowingStorage(k, self._arena, capacity, storages) if storages else None
            self._settings_base = self._get(abi.Frame.SETTINGS, POINTER)
            self._symbols = {symbol: self._get(self.tables.slot_of(symbol)) for symbol in symbols}
            # Sizes that break a guard could be nonsense, so the first guards come before any memory.
            opening = steps[:1] if steps and isinstance(steps[0], ir.Bind) and not steps[0].symbols else []
            self._block(opening)
            self._reserve(None)
            self._block(steps[len(opening) :])
            for output, view in late.items():
                self._set(self.tables.slot_of(abi.late_address(output)), self._address(view))
            k.finish(k.value(abi.Status.DONE))
        with self.module.function(name, [POINTER, POINTER], I64, public=not self._options.is_wrapped) as k:
            mode = processor.enter_float_mode(k)
            status = k.call_for(I64, k.address_of(f"{name}_body"), *k.arguments)
            processor.set_float_mode(k, mode)
            k.finish(status)

    def _get(self, slot: int, dtype: DType = I64) -> Value:
        return self.k.load(self.k.offset(self._frame, slot, I64), dtype)

    def _set(self, slot: int, value: Index) -> None:
        self.k.store(self.k.offset(self._frame, slot, I64), self.k.value(value))

    def _size(self, dim: Dim) -> Index:
        return evaluate(self.k, dim, self._symbols)

    def _fail_if(self, condition: Value, status: abi.Status, detail: Index = 0) -> None:
        with self.k.when(condition):
            self._set(abi.Frame.DETAIL, detail)
            self.k.finish(self.k.value(status))

    def _address(self, view: View) -> Value:
        k, offset = self.k, self._size(view.offset)
        is_position = isinstance(view.buffer, Positions)
        return k.value(offset) if is_position else k.offset(self._base(view.buffer), offset, view.dtype)

    def _base(self, buffer: Buffer) -> Value:
        match buffer:
            case Argument(index):
                return self._arrays[index]
            case Weights(is_setting=True):
                return self._base(self._settings[buffer])
            case Weights() if buffer in self._weights.shared:
                return self.k.load(self.k.offset(self._weights_base, self._weights.shared[buffer]), POINTER)
            case Weights():
                return self.k.offset(self._weights_base, self._weights.offsets[buffer])
            case Growing() if self._growing:
                return self._growing.base(buffer)
            case Persistent(start, is_setting):
                return self.k.offset(self._settings_base if is_setting else self._state, self._size(start))
        return self.k.spilled(self._bases[buffer])

    def _reserve(self, segment: ir.Bind | None) -> None:
        k = self.k
        overflows: list[Value] = []
        for slot in self._slots.get(segment, ()):
            size: Index = 0
            for dim in dict.fromkeys(buffer.bytes for buffer in slot.buffers):
                size = k.larger(size, evaluate(k, dim, self._symbols, overflows))
            k.spill(base := k.offset(self._arena, self._top))
            self._bases.update(dict.fromkeys(slot.buffers, base))
            self._rooms.update(dict.fromkeys(slot.buffers, size))
            self._top = self._top + (size + (abi.SLACK + ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT
        if overflows:
            too_large = overflows.pop()
            for overflow in overflows:
                too_large |= overflow
            self._fail_if(too_large, abi.Status.TOO_LARGE)
        self._check_arena()

    def _check_arena(self) -> None:
        """If it is too small, say what it needs so far. The caller grows it and starts again, with the same draws."""
        k = self.k
        needed = k.value(self._top + self._growing.taken() if self._growing else self._top)
        with k.when(self._get(abi.Frame.CAPACITY).to(U64) < needed.to(U64)):
            self._set(abi.Frame.ENTROPY, self._entropy)
            wanted = k.select(needed < 0, needed, k.larger(2 * needed, _FIRST_GROWTH)) if self._growing else needed
            self._set(abi.Frame.DETAIL, wanted)
            k.finish(k.value(abi.Status.NEEDS_MEMORY))
        self._set(abi.Frame.USED, k.larger(self._get(abi.Frame.USED), needed))

    def _grow(self, step: ir.Reserve) -> None:
        assert self._growing
        overflows: list[Value] = []
        size = evaluate(self.k, step.bytes, self._symbols, overflows)
        self._fail_if(reduce(Value.__or__, overflows, self.k.value(size) > _LARGEST_STORAGE), abi.Status.TOO_LARGE)
        self._growing.reserve(step.storage, size, self._check_arena)

    def _block(self, steps: Sequence[ir.Step]) -> None:
        for step in steps:
            self._step(step)

    def _inner_block(self, steps: Sequence[ir.Step]) -> None:
        top = self._top
        self._block(steps)
        self._top = top

    def _step(self, step: ir.Step) -> None:
        k = self.k
        match step:
            case ir.Call() if self._options.timed:
                self._timed_call(step)
            case ir.Call():
                self._call(step)
            case ir.Bind():
                self._bind(step)
            case ir.Assign(symbol, value):
                self._set(self.tables.slot_of(symbol), self._size(value))
            case ir.Reserve():
                self._grow(step)
            case ir.NextSeed(target):
                self._next_seed(target)
            case ir.HostRun() | ir.HostFetch():
                self._host(step)
            case ir.NativeCall():
                self._call_native(step)
            case ir.Repeat(private=private) if private:
                self._share_bands(step)
            case ir.Repeat():
                self._repeat(step)
            case ir.While(condition, body):
                self._while(condition, body)
            case ir.Branch():
                self._branch(step)
            case ir.Return():
                k.finish(k.value(abi.Status.DONE))

    def _branch(self, branch: ir.Branch) -> None:
        """What an arm has laid out in the arena stays reserved, if results lie there."""
        k, top = self.k, self._top
        holds, left = k.load(self._address(branch.condition), BOOL), k.scratch(1 + len(branch.results), I64)
        arms = (
            (holds, branch.then, [result.then for result in branch.results]),
            (~holds, branch.otherwise, [result.otherwise for result in branch.results]),
        )
        for is_taken, body, buffers in arms:
            with k.when(is_taken):
                self._block(body)
                for i, value in enumerate([self._top, *(self._bases.get(buffer, self._arena) for buffer in buffers)]):
                    k.store(k.offset(left, i, I64), k.value(value))
            self._top = top
        for i, result in enumerate(branch.results, 1):
            self._bases[result] = k.load(k.offset(left, i, I64), POINTER)
        if branch.results:
            self._top = k.load(left, I64)

    def _repeat(self, loop: ir.Repeat) -> None:
        k, count = self.k, loop.count
        is_brief = isinstance(count, int) and count <= _STEPS_PER_POLL
        polled = None if is_brief or self._options.is_wrapped else k.table([processor.clock(k)])
        with k.loop(self._size(count)) as step:
            enter_trip(k, loop, step, self._symbols)
            self._inner_block(loop.body)
            if polled is not None:
                with k.when((k.value(step + 1) % _STEPS_PER_POLL).equal(0)):
                    self._let_caller_stop(polled)

    def _share_bands(self, loop: ir.Repeat) -> None:
        k, options, name = self.k, self._options, f"task{loop.counter.lstrip('#')}"
        bands = SharedBands(loop, options.threads, self.tables, self._timers if options.timed else None)
        with self.module.function(name, [POINTER, I64, I64]) as task:
            bands.define_task(task, partial(self._function, is_shared=False))
        for call in bands.calls:
            self._check_count(call)
        bases, rooms = [*map(self._base, bands.buffers)], [self._rooms[buffer] for buffer in loop.private]
        self._fork(name, bands.record(k, self._frame, self._symbols, bases, rooms), bands.parts(k, self._symbols))
        if any(call.kernel.subscripts for call in bands.calls):
            self._fail_if(self._get(abi.Frame.FAULT) > 0, abi.Status.BAD_INDEX, self._get(abi.Frame.DETAIL))

    def _fork(self, task: str, record: Value, parts: Index) -> None:
        k, self.is_parallel = self.k, True
        k.call(k.address_of(parallel.FORK), self._get(abi.Frame.POOL, POINTER), k.address_of(task), record, parts)

    def _while(self, condition: View, body: Sequence[ir.Step]) -> None:
        k, polled = self.k, self.k.table([processor.clock(self.k)])
        with k.repeat() as leave_if:
            leave_if(~k.load(self._address(condition), BOOL))
            self._inner_block(body)
            self._let_caller_stop(polled)

    def _let_caller_stop(self, polled: Value) -> None:
        """For a loop that may never end. One that ends soon only reads the clock."""
        k = self.k
        waited = processor.clock(k) - k.load(polled, I64)
        with k.when((waited > k.target.architecture.ticks_in_a_moment) & ~self._get(abi.Frame.POLL).equal(0)):
            self._fail_if(~k.call_for(I64, self._get(abi.Frame.POLL, POINTER)).equal(0), abi.Status.INTERRUPTED)
            k.store(polled, processor.clock(k))

    def _bind(self, bind: ir.Bind) -> None:
        k = self.k
        self._measured.update(bind.symbols)
        for name in bind.symbols:
            slot = self.tables.slot_of(name)
            if bind.source:
                self._set(slot, k.load(self._address(bind.source), I64))
            self._symbols[name] = self._get(slot)
        for guard in bind.guards:
            if guard.left == dims.symbol(abi.ROOM):
                needed = k.value(self._size(guard.right))
                self._fail_if(needed > self._size(guard.left), abi.Status.NEEDS_ROOM, needed)
                continue
            overflows: list[Value] = []  # sizes from data could be equal only by wrapping around
            checked = overflows if guard.exact and bind.symbols else None
            slack = k.value(evaluate(k, guard.left - guard.right, self._symbols, checked))
            for overflow in overflows:
                self._fail_if(overflow, abi.Status.TOO_LARGE)
            self._fail_if(
                ~slack.equal(0) if guard.exact else slack < 0, abi.Status.GUARD_FAILED, len(self.tables.guards)
            )
            self.tables.guards.append(guard)
        if bind in self._slots:
            self._reserve(bind)

    def _next_seed(self, target: View) -> None:
        """A step of the SplitMix64 generator."""
        bits = self._get(abi.Frame.ENTROPY, U64) + 0x9E3779B97F4A7C15
        self._set(abi.Frame.ENTROPY, bits)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor
        self.k.store(self._address(target), bits)

    def _host(self, step: ir.HostRun | ir.HostFetch) -> None:
        record = self.k.table([self._address(view) for view in step.views])
        host, data = self._get(abi.Frame.HOST, POINTER), self._get(abi.Frame.HOST_DATA, POINTER)
        failed = self.k.call_for(I64, host, len(self.tables.host_calls), record, data)
        node = step.node if isinstance(step, ir.HostRun) else None
        self.tables.host_calls.append(abi.HostCall(node, tuple(view.layout for view in step.views)))
        self._fail_if(~failed.equal(0), abi.Status.HOST_FAILED)

    def _call_native(self, call: ir.NativeCall) -> None:
        """In this process by its address. A library leaves its symbol to the linker."""
        k, body, node = self.k, call.body, call.node
        arguments: list[Index] = [self._address(view) for view in call.inputs + call.outputs]
        arguments += [
            self._size(x) if isinstance(x, int | Expr) else k.value(x.item(), x.dtype) for x in body.arguments
        ]
        self.tables.c_functions.append(body)
        if not self._options.is_wrapped:
            k.call(Value(k, f"inttoptr (i64 {body.address(node.origin)} to ptr)", POINTER, 1, 0), *arguments)
        elif body.symbol:
            k.call(body.symbol, *arguments)
        else:
            raise CompileError(
                f'cannot export "{node.origin}": the C function of {node.op.name} is known only by its address in '
                "this process. Give CFunction its symbol."
            )

    def _call(self, call: ir.Call) -> None:
        k, kernel = self.k, call.kernel
        self._check_count(call)
        arguments = call.arguments(self._address, self._size)
        arguments += [k.offset(self._frame, abi.Frame.FAULT, I64)] if kernel.subscripts else []
        arguments = [*map(self._kept, arguments)]
        parts = self._parts(call)
        if isinstance(parts, int) and parts <= 1:
            k.call(k.address_of(self._function(call, is_shared=False)), *arguments)
        else:
            self._fork(self._function(call, is_shared=True), k.table(arguments), parts)
        if kernel.subscripts:
            self._fail_if(self._get(abi.Frame.FAULT) > 0, abi.Status.BAD_INDEX, len(self.tables.indexing_origins))
            self.tables.indexing_origins.append(call.indexing_origins)

    def _check_count(self, call: ir.Call) -> None:
        """A reduced axis may be a broadcast, which no memory bounds. Its size must not have wrapped around."""
        kernel = call.kernel
        for size in kernel.sizes[kernel.parallel :]:
            count = dims.substitute(size, dict(zip(kernel.parameters, call.sizes, strict=True)))
            if isinstance(count, Expr) and (len(count.terms[0][0]) > 1 or count.symbols & self._measured):
                overflows: list[Value] = []
                evaluate(self.k, count, self._symbols, overflows)
                for overflow in overflows:
                    self._fail_if(overflow, abi.Status.TOO_LARGE)

    def _kept(self, argument: Index) -> Index:
        """An argument that an earlier call took too comes from the stack, where it would be spilled anyway."""
        if isinstance(argument, Value) and argument.literal is None:
            if argument.ref in self._passed:
                return self.k.spilled(argument)
            self._passed.add(argument.ref)
        return argument

    def _timed_call(self, call: ir.Call) -> None:
        start = processor.clock(self.k)
        self._call(call)
        amounts: list[Index] = [processor.clock(self.k) - start, 1]
        for name, amount in zip(abi.timer_of(next(self._timers)), amounts, strict=True):
            slot = self.tables.slot_of(name)
            self._set(slot, self._get(slot) + amount)

    def _parts(self, call: ir.Call) -> Index:
        """How many parts to cut a call into: a multiple of the threads, or one."""
        k, threads, work = self.k, self._options.threads, self._size(call.work)
        if threads == 1:
            return 1
        rounds_per_point = workload.rounds_per_point(call, k.target, threads)
        if isinstance(work, int):
            return max(1, min(int(work * rounds_per_point), _PARTS_PER_THREAD) * threads)
        return k.smaller((work.to(F64) * rounds_per_point).to(I64), _PARTS_PER_THREAD) * threads

    def _function(self, call: ir.Call, *, is_shared: bool) -> str:
        """A kernel that threads share takes its arguments in a record, and then which part to do."""
        kernel = call.kernel
        if (kernel, is_shared) in self._functions:
            return self._functions[kernel, is_shared]
        name = self._functions[kernel, is_shared] = f"kernel{len(self._functions)}"
        self.module.kernels.append(name)
        dtypes = [I64 if access.role == "position" else POINTER for access in kernel.accesses]
        dtypes += [I64] * len(kernel.parameters) + [POINTER] * (kernel.has_scalars + bool(kernel.subscripts))
        with self.module.function(name, [POINTER, I64, I64] if is_shared else dtypes) as k:
            given = iter(_unpacked(k, dtypes) if is_shared else k.arguments)
            operands = Operands(
                [next(given) for _ in kernel.accesses],
                {parameter: next(given) for parameter in kernel.parameters},
                next(given) if kernel.has_scalars else None,
                next(given, None),
            )
            emit_kernel(k, kernel, call.schedule, operands, Share(*k.arguments[1:]) if is_shared else None)
        return name


def _unpacked(k: Builder, dtypes: Sequence[DType]) -> list[Value]:
    return [k.load(k.offset(k.arguments[0], i, I64), dtype) for i, dtype in enumerate(dtypes)]
