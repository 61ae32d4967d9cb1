"""A graph as the kernels that the compiler would make of it, at given sizes. No code is generated."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rillet.codegen.ir.buffers import Buffer, Positions, Temporary, View, Weights
from rillet.codegen.ir.kernel import Apply, Load, Reduction
from rillet.codegen.ir.steps import Branch, Call, HostFetch, HostRun, Repeat, Step, While
from rillet.codegen.options import Options
from rillet.codegen.schedule.arena import plan_arena
from rillet.driver import pipeline
from rillet.estimate.boxes import Sizes
from rillet.estimate.hardware import MachineOps
from rillet.estimate.sizes import TRIPS, Values
from rillet.graph import Cost, DType, Graph, Scope, dims
from rillet.graph.graph import kept_sizes
from rillet.ops import MiniOp, elementwise, known
from rillet.target.abi import PULSES, ROOM, TICK
from rillet.target.processors import Target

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
    """One kernel, or one operator that runs in NumPy, which has no loops to cut."""

    origins: tuple[str, ...]
    sizes: Sizes
    parallel: int
    reads: list[Strided]
    writes: list[Strided]
    repeat: int
    call: Call | None = None
    parameters: Mapping[str, int] = field(default_factory=dict)
    declared: MachineOps | None = None

    @property
    def is_known(self) -> bool:
        return bool(self.call or self.declared)

    def machine_ops(self, sizes: Sizes) -> MachineOps:
        """For a part of its loop space. Combining n values takes n - 1 operations."""
        if not self.call:
            return self.declared or MachineOps()
        kernel, total, results = self.call.kernel, Cost(), math.prod(sizes[: self.parallel])
        for term, varies in zip(kernel.terms, kernel.varies, strict=True):
            if isinstance(term, Apply):
                total += _COSTS.get(term.function, Cost(adds=1)) * math.prod(sizes[axis] for axis in varies)
            elif isinstance(term, Reduction):
                values = math.prod(sizes) * (term.dtype.itemsize if term.dot else 1)
                total += _COMBINING[term.combiner] * max(values - results, 0)
                total += Cost(muls=values * (len(term.operands) - 1))
        return _as_machine_ops(total)


@dataclass(frozen=True)
class Lowered:
    works: list[Work]
    slots: Mapping[Buffer, int]
    """Temporaries with the same number share their memory."""


def lower(graph: Graph, target: Target, values: Values, *, is_cpu: bool) -> Lowered:
    """One call, or a stream's first pulse."""
    options = Options(target)
    prepared = pipeline.run(pipeline.preparing(options, specializes=is_cpu), graph)
    program = pipeline.scheduled(pipeline.lowered(prepared, options))
    slots = [slot for segment in plan_arena(program).values() for slot in segment]
    numbers: dict[Buffer, int] = {buffer: i for i, slot in enumerate(slots) for buffer in slot.buffers}
    room = max((values(kept_sizes(graph)[name]) for name in program.state.growing), default=0)
    return Lowered(list(_works(program.steps, values, {TICK: 0, PULSES: 1, ROOM: room}, 1)), numbers)


def _works(steps: Sequence[Step], values: Values, counters: Mapping[str, int], repeat: int) -> Iterator[Work]:
    """A loop is its first trip, then a second that stands for all the rest. A branch is its dearer side."""
    for i, step in enumerate(steps):
        match step:
            case Call() if all((work := _kernel(step, values, counters, repeat)).sizes[: step.kernel.parallel]):
                yield work
            case HostRun():
                fetch = next(later for later in steps[i:] if isinstance(later, HostFetch))
                yield _on_host(step, fetch, values, counters, repeat)
            case Repeat(body=body) | While(body=body):
                counter, count = (step.counter, step.count) if isinstance(step, Repeat) else ("", dims.symbol(TRIPS))
                trips = max(0, values(count, counters))
                for trip, times in list(enumerate((1, trips - 1)))[:trips]:
                    yield from _works(body, values, {**counters, counter: trip}, repeat * times)
            case Branch(_, then, otherwise):
                sides = [list(_works(side, values, counters, repeat)) for side in (then, otherwise)]
                yield from max(sides, key=_weight)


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
    for i, (access, view) in enumerate(zip(kernel.accesses, call.views, strict=True)):
        strides = tuple(dims.value_of(stride, parameters) for stride in access.strides)
        operand = Strided(view.buffer, access.dtype, values(view.offset, counters), strides)
        if access.role == "constant":  # packed, as the right operand of a matrix product
            order = *kernel.parallel_axes[:-1], *kernel.reduced_axes, kernel.parallel - 1
            operand = operand._replace(strides=_dense(sizes, [axis for axis in order if strides[axis]]))
        elif i in indexed:
            operand = _first_rows(operand, sizes, indexed[i], values, counters)
        if access.role != "position":
            (writes if i in stored else reads).append(operand)
    return Work(call.origins, sizes, kernel.parallel, reads, writes, repeat, call, parameters)


def _first_rows(table: Strided, sizes: Sizes, axes: Sizes, values: Values, counters: Mapping[str, int]) -> Strided:
    if isinstance(table.buffer, Weights | Temporary):
        held = values(table.buffer.bytes, counters) // table.dtype.itemsize
        if held < math.prod(sizes[axis] for axis in axes):
            return table._replace(offset=0, strides=(1,), shape=(held,))
    return table._replace(offset=0, strides=_dense(sizes, axes))


def _dense(sizes: Sizes, order: Sequence[int]) -> Sizes:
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
    declared = cost and _as_machine_ops(Cost(*(values(count, counters) for count in vars(cost).values())))
    return Work((node.origin,), (), 0, operands(run.views), operands(fetch.views), repeat, declared=declared)


def _as_machine_ops(cost: Cost) -> MachineOps:
    """GWR has no class for a division, so that is a multiplication."""
    adds, muls, compares = known((cost.adds, cost.muls + cost.divides, cost.compares))
    return MachineOps(adds=adds, muls=muls, compares=compares)
