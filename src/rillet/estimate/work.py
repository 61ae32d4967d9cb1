"""A graph as the kernels that the compiler would make of it, at given sizes. No code is generated."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from ml_dtypes import bfloat16

from rillet.codegen.ir.buffers import Buffer, Positions, Temporary, View, Weights
from rillet.codegen.ir.kernel import Apply, Descent, Load, Rank, Reduction
from rillet.codegen.ir.steps import Assign, Branch, Call, HostFetch, HostRun, NativeCall, Repeat, Step, While
from rillet.codegen.options import Options
from rillet.codegen.schedule.arena import plan_arena
from rillet.codegen.schedule.bands import BAND
from rillet.driver import pipeline
from rillet.estimate.boxes import Box, Sizes
from rillet.estimate.hardware import MachineOps
from rillet.estimate.partitions import Operation, machine_ops_of
from rillet.estimate.sizes import TRIPS, Values
from rillet.graph import F32, Cost, DType, Fact, Graph, Node, Rules, Scope, dims, readers_of
from rillet.graph.graph import kept_sizes
from rillet.ops import Argsort, MiniOp, Reduce, Reshape, ViewOp, Wire, elementwise, emit
from rillet.target.abi import PULSES, ROOM, TICK

T = TypeVar("T")

_LONGEST_ROW = 1024
_COSTS = {op.name: op.cost for op in vars(elementwise).values() if isinstance(op, MiniOp)}
_COMBINING = {"add": Cost(adds=1), "mul": Cost(muls=1), "max": Cost(compares=1), "min": Cost(compares=1)}


class Strided(NamedTuple):
    """Some elements of a buffer. Each axis is a loop of the kernel, unless `shape` gives them sizes of their own."""

    buffer: Buffer
    dtype: DType
    offset: int
    strides: Sizes
    shape: Sizes | None = None


@dataclass(frozen=True, eq=False)
class Work:
    """One kernel, or one operator that runs in NumPy, whose loops are then the axes of its first result."""

    origins: tuple[str, ...]
    sizes: Sizes
    parallel: int
    axes: tuple[int | None, ...]
    """For each loop, the axis of the kernel that it is a factor of. None for a loop over bands, around the kernel."""
    reads: list[Strided]
    writes: list[Strided]
    repeat: int
    call: Call | None = None
    parameters: Mapping[str, int] = field(default_factory=dict)
    declared: Cost | None = None
    operation: Operation | None = None
    """For an operator that runs in NumPy and can be cut."""
    band: Repeat | None = None
    """The outermost loop over bands that it is in."""

    @property
    def is_known(self) -> bool:
        return bool(self.call or self.declared)

    @property
    def cuttable(self) -> list[int]:
        """The loops whose pieces give results of their own."""
        return [*self.operation.cuttable] if self.operation else [*range(self.parallel)]

    @property
    def reductions(self) -> list[Reduction]:
        """Those of a kernel whose reduced loops can be cut too, so that a last step combines the partial results."""
        kernel = self.call.kernel if self.call else None
        if not kernel or kernel.carried or kernel.rank or len(kernel.passes) != 1 or kernel.passes[0][1]:
            return []
        return [term for term in kernel.terms if isinstance(term, Reduction)]

    @property
    def is_recurrence(self) -> bool:
        """Whether its reduced loop is a scan's steps. That can be cut too, into pieces that run one after another."""
        return bool(self.call and self.call.kernel.carried)

    @property
    def bands(self) -> int:
        return math.prod(size for size, axis in zip(self.sizes, self.axes, strict=True) if axis is None)

    def kernel_sizes(self, sizes: Sizes) -> Sizes:
        """For a part of its loop space, and one band."""
        found = {axis: 1 for axis in self.axes if axis is not None}
        for axis, size in zip(self.axes, sizes, strict=True):
            if axis is not None:
                found[axis] *= size
        return tuple(found.values())

    def views(self, piece: Box) -> list[Box]:
        """What a piece touches of each operand, in the positions of its `shape`, or else of the loops."""
        if self.operation:
            part = self.operation.part(piece)
            return [*part.inputs, *part.outputs]
        return [piece if x.shape is None else Box.whole(x.shape) for x in self.reads + self.writes]

    def split(self, loop: int, inner: int) -> Work:
        """With two loops in place of one."""

        def two(values: tuple[T, ...], outer: T, within: T) -> tuple[T, ...]:
            return *values[:loop], outer, within, *values[loop + 1 :]

        def operand(x: Strided) -> Strided:
            if x.shape is not None:
                return x
            return x._replace(strides=two(x.strides, x.strides[loop] * inner, x.strides[loop]))

        return replace(
            self,
            sizes=two(self.sizes, self.sizes[loop] // inner, inner),
            parallel=self.parallel + (loop < self.parallel),
            axes=two(self.axes, self.axes[loop], self.axes[loop]),
            reads=[*map(operand, self.reads)],
            writes=[*map(operand, self.writes)],
        )

    def machine_ops(self, sizes: Sizes, *, is_partial: bool = False) -> MachineOps:
        """For a part of its loop space. Combining n values takes n - 1 operations.

        A partial result leaves out all that is done with the reductions afterwards.
        """
        return self._counted(sizes, is_partial)

    @cached_property
    def _counted(self) -> Callable[[Sizes, bool], MachineOps]:
        return cache(self._count)

    def _count(self, sizes: Sizes, is_partial: bool) -> MachineOps:
        if not self.call:
            cost = self.operation.part(Box.whole(sizes)).cost if self.operation else self.declared
            return MachineOps(**machine_ops_of(cost or Cost()))
        bands = math.prod(size for size, axis in zip(sizes, self.axes, strict=True) if axis is None)
        kernel, sizes, total = self.call.kernel, self.kernel_sizes(sizes), Cost()
        results = math.prod(sizes[: kernel.parallel])
        for i, (term, varies) in enumerate(zip(kernel.terms, kernel.varies, strict=True)):
            if isinstance(term, Rank):
                kept = dims.value_of(kernel.subscripts[0].length, self.parameters)
                total += Argsort.comparing(sizes[-1], kept) * results
            elif isinstance(term, Descent):
                total += Cost(compares=term.depth + 1, adds=term.width) * term.trees * math.prod(sizes)
            elif isinstance(term, Apply) and (kernel.is_inner(i) or not is_partial):
                each = term.counts or _COSTS.get(term.function, Cost(adds=1))
                total += each * math.prod(sizes[axis] for axis in varies)
            elif isinstance(term, Reduction):
                values = math.prod(sizes) * (term.dtype.itemsize if term.dot else 1)
                total += _COMBINING[term.combiner] * max(values - results, 0)
                total += Cost(muls=values * (len(term.operands) - 1))
        return MachineOps(**machine_ops_of(total * bands))


@dataclass(frozen=True)
class Lowered:
    works: list[Work]
    slots: Mapping[Buffer, int]
    """Temporaries with the same number share their memory."""


def lower(graph: Graph, options: Options, values: Values, *, is_cpu: bool) -> Lowered:
    """One call or one pulse, without its work on settings. Only a CPU runs kernels in bands, and scans side by side."""
    single = replace(graph, pulsing=graph.pulsing and replace(graph.pulsing, most=None), bursts={})
    step = pipeline.divided(single, options).steps[1]
    step = pipeline.run(pipeline.preparing(options, specializes=is_cpu), step)
    program = pipeline.lowered(step if is_cpu else _with_long_rows_unfused(step, values), options)
    program = pipeline.scheduled(pipeline.interleaved(program, options) if is_cpu else program)
    slots = [slot for segment in plan_arena(program).values() for slot in segment]
    numbers: dict[Buffer, int] = {buffer: i for i, slot in enumerate(slots) for buffer in slot.buffers}
    room = max((values(kept_sizes(graph)[name]) for name in program.state.growing), default=0)
    works = _works(program.steps, values, {TICK: 0, PULSES: 1, ROOM: room}, 1)
    return Lowered([work if is_cpu else _with_narrow_weights(work, options) for work in works], numbers)


def _with_long_rows_unfused(graph: Graph, values: Values) -> Graph:
    """A fused softmax or norm needs a whole row in SRAM. A view after each reduction makes kernels that can be cut.

    The chip has no say in this, or a smaller one could get the faster plan.
    """
    rules = Rules()

    @rules(Reduce)
    def end_kernel(node: Node[Reduce]) -> Wire | None:
        row = dims.substitute(dims.product(node.inputs[0].shape[axis] for axis in node.op.over), values.known)
        is_fused = any(reader and not isinstance(reader.op, ViewOp) for reader in readers_of(node.output))
        is_long = dims.lower_bound(row) > _LONGEST_ROW
        return emit(Reshape(node.output.shape), node.output) if is_long and is_fused else None

    return rules.apply(graph)


def _works(steps: Sequence[Step], values: Values, counters: dict[str, int], repeat: int) -> Iterator[Work]:
    """A loop is its first trip, then a second that stands for all the rest.

    A branch is the side that is known to be taken, or else its dearer side.
    """
    for i, step in enumerate(steps):
        match step:
            case Call() if all((work := _kernel(step, values, counters, repeat)).sizes[: step.kernel.parallel]):
                yield work
            case NativeCall(node, _, inputs, outputs):
                yield _on_host(HostRun(node, inputs), HostFetch(outputs), values, counters, repeat)
            case HostRun():
                fetch = next(later for later in steps[i:] if isinstance(later, HostFetch))
                yield _on_host(step, fetch, values, counters, repeat)
            case Assign(symbol, value) if isinstance(size := dims.substitute(value, values.known | counters), int):
                counters[symbol] = values.known.get(symbol, size)
            case Repeat() if step.counter.startswith(BAND):
                yield from _in_bands(step, values, counters, repeat)
            case Repeat(body=body) | While(body=body):
                trips = max(0, values(step.count if isinstance(step, Repeat) else dims.symbol(TRIPS), counters))
                for trip, times in list(enumerate((1, trips - 1)))[:trips]:
                    yield from _works(body, values, _in_trip(step, trip, values, counters), repeat * times)
            case Branch(_, then, otherwise):
                taken = values.arm_of(step.node, counters) if step.node else None
                arms = (then, otherwise) if taken is None else (then if taken else otherwise,)
                sides = [(list(_works(arm, values, told := dict(counters), repeat)), told) for arm in arms]
                works, told = max(sides, key=lambda side: _weight(side[0]))
                counters |= told
                yield from works


def _in_trip(loop: Repeat | While, trip: int, values: Values, counters: Mapping[str, int]) -> dict[str, int]:
    inside = dict(counters)
    for name, index in {loop.counter: trip, **loop.indices}.items() if isinstance(loop, Repeat) else ():
        inside[name] = values(index, inside)
    return inside


def _in_bands(loop: Repeat, values: Values, counters: Mapping[str, int], repeat: int) -> Iterator[Work]:
    """Each kernel once, with the bands as a further loop, so that the caches see all the rows go by."""
    if (count := values(loop.count, counters)) < 1:
        return
    trips = (_works(loop.body, values, _in_trip(loop, trip, values, counters), repeat) for trip in (0, count > 1))

    def moving(first: Strided, second: Strided) -> Strided:
        step = (second.offset - first.offset,) * (first.shape is None)
        return first._replace(strides=(*step, *first.strides))

    for work, following in zip(*trips, strict=True):
        yield replace(
            work,
            sizes=(count, *work.sizes),
            parallel=work.parallel + 1,
            axes=(None, *work.axes),
            reads=[*map(moving, work.reads, following.reads)],
            writes=[*map(moving, work.writes, following.writes)],
            band=loop,
        )


def _with_narrow_weights(work: Work, options: Options) -> Work:
    """On other hardware than a CPU, a product's float32 weights take 16 bits if the options ask for that.

    They set the rate if they come first, which is where a fast product puts them.
    """
    is_fast = options.precision == "fast"
    if not (work.call and work.call.kernel.factors) or (options.weights == "f32" and not is_fast):
        return work
    reads = list(work.reads)
    for i, x in enumerate(reads[:2]):
        if isinstance(x.buffer, Weights) and x.dtype == F32:
            reads[i] = x._replace(dtype=np.dtype(bfloat16 if options.weights == "bf16" else np.float16))
            reads[:2] = reads[1::-1] if is_fast and i else reads[:2]
    return replace(work, reads=reads)


def _weight(works: list[Work]) -> tuple[bool, int]:
    return not all(w.is_known for w in works), sum(w.machine_ops(w.sizes).flops * w.repeat + 1 for w in works)


def _kernel(call: Call, values: Values, counters: Mapping[str, int], repeat: int) -> Work:
    kernel = call.kernel
    parameters = {name: values(size, counters) for name, size in zip(kernel.parameters, call.sizes, strict=True)}
    sizes = tuple(max(0, dims.value_of(size, parameters)) for size in kernel.sizes)
    stored = {store.access for store in kernel.stores}
    # Nobody knows which rows an index picks, so the first ones stand for them.
    indexed = {t.access: kernel.varies[i] for i, t in enumerate(kernel.terms) if isinstance(t, Load) and t.subscript}
    indexed |= {store.access: tuple(range(len(sizes))) for store in kernel.stores if store.subscript}
    reads, writes = list[Strided](), list[Strided]()
    factors = kernel.factors or ()  # these come first, since a task's first tensor sets its rates
    for i in dict.fromkeys([*factors, *range(len(kernel.accesses))]):
        access, view = kernel.accesses[i], call.views[i]
        strides = tuple(dims.value_of(stride, parameters) for stride in access.strides)
        operand = Strided(view.buffer, access.dtype, values(view.offset, counters), strides)
        if access.role == "constant":  # packed, as the right operand of a matrix product
            order = *kernel.parallel_axes[:-1], *kernel.reduced_axes, kernel.parallel - 1
            operand = operand._replace(strides=dense_strides(sizes, [axis for axis in order if strides[axis]]))
        elif i in indexed:
            operand = _first_rows(operand, sizes, indexed[i], values, counters)
        if access.role != "position":
            (writes if i in stored else reads).append(operand)
    return Work(call.origins, sizes, kernel.parallel, tuple(range(len(sizes))), reads, writes, repeat, call, parameters)


def _first_rows(table: Strided, sizes: Sizes, axes: Sizes, values: Values, counters: Mapping[str, int]) -> Strided:
    if isinstance(table.buffer, Weights | Temporary):
        held = values(table.buffer.bytes, counters) // table.dtype.itemsize
        if held < math.prod(sizes[axis] for axis in axes):
            return table._replace(offset=0, strides=(1,), shape=(held,))
    return table._replace(offset=0, strides=dense_strides(sizes, axes))


def dense_strides(sizes: Sizes, order: Sequence[int]) -> Sizes:
    strides = {axis: math.prod(sizes[inner] for inner in order[i + 1 :]) for i, axis in enumerate(order)}
    return tuple(strides.get(axis, 0) for axis in range(len(sizes)))


def _on_host(run: HostRun, fetch: HostFetch, values: Values, counters: Mapping[str, int], repeat: int) -> Work:
    def operands(views: Sequence[View]) -> list[Strided]:
        def fixed(group: Sequence[dims.Dim]) -> Sizes:
            return tuple(values(dim, counters) for dim in group)

        stored = (view for view in views if not isinstance(view.buffer, Positions))
        return [
            Strided(v.buffer, v.dtype, values(v.offset, counters), fixed(v.strides), fixed(v.shape)) for v in stored
        ]

    node = run.node
    with Scope():
        cost = node.op.cost(node.input_facts)
    if cost is None and len(bodies := list(node.op.nested_graphs.values())) == 1 and (trip := bodies[0].cost()):
        cost = trip * dims.symbol(TRIPS)
    declared = cost and Cost(*(values(count, counters) for count in vars(cost).values()))
    reads, writes = operands(run.views), operands(fetch.views)
    work = Work((node.origin,), (), 0, (), reads, writes, repeat, declared=declared)
    if len(reads) < len(node.inputs) or node.op.binds or node.op.nested_graphs or not writes:
        return work
    op = node.op.with_sizes({name: values(dims.symbol(name), counters) for name in node.op.free_symbols()})
    operation = Operation(op, [Fact(x.dtype, x.shape or ()) for x in reads])
    if not operation.cuttable:
        return work
    shape = operation.shape
    return replace(work, sizes=shape, parallel=len(shape), axes=tuple(range(len(shape))), operation=operation)
