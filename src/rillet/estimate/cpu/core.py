"""How long a CPU takes over the instructions of a generated kernel, with all its data in the nearest cache."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rillet.codegen.ir.buffers import Buffer
from rillet.codegen.ir.kernel import Apply, Kernel, Reduction, Store, operands_of
from rillet.codegen.schedule import workload
from rillet.estimate.hardware import Core, Element, overlapped
from rillet.estimate.work import Work
from rillet.graph import F32, dims
from rillet.target.processors import LEVELS, Target

_CACHED_INSTRUCTIONS = 4000  # about what a first-level cache of 32 KiB holds
_WINDOW = 200  # instructions that can wait for their operands while later ones run
_SORTED_RUN = 6  # vectors that a sort orders by comparing all pairs
_AROUND_A_KERNEL = 40  # instructions for its arguments, addresses and loops


def target_of(core: Core | None) -> Target:
    """Without a core, the target only decides how tensors are laid out."""
    target = next(level for level in LEVELS if core is None or level.name == core.isa)
    return (
        target.with_extensions(*(dot.extension for dot in target.possible_dots))
        if core and core.dot_product
        else target
    )


def core_ticks(works: Sequence[Work], element: Element) -> dict[Work, float]:
    """How far each kernel moves the end of the run, less the overhead of its call.

    The processor runs ahead into later kernels, as far as its window of instructions reaches and their operands are
    ready. A model with more code than the cache holds fetches each kernel anew, unless it has just run.
    """
    core, overhead = element.config.core, element.config.kernel_overhead_ticks
    assert core
    kernels = {work: _Kernel(work, element, core) for work in works if work.call}
    code = {kernel.kernel: kernel.instructions for kernel in kernels.values()}
    coldness = min(1, max(0, sum(code.values()) / _CACHED_INSTRUCTIONS - 0.5))
    ticks, last_run, fetched = {}, dict[Kernel, float](), 0.0
    ready, window, issued, retired = dict[Buffer, float](), deque[tuple[float, float]](), 0.0, 0.0
    for work, kernel in kernels.items():
        is_warm = fetched - last_run.get(kernel.kernel, -math.inf) < _CACHED_INSTRUCTIONS
        last_run[kernel.kernel] = fetched = fetched + (0 if is_warm else kernel.instructions)
        fetching = 0 if is_warm else coldness * kernel.instructions * core.fetch_ticks / work.repeat
        while sum(instructions for instructions, _ in window) > _WINDOW:
            length, done = window.popleft()  # a long kernel's last instructions overlap the next one's first
            issued = max(issued, done - _WINDOW * kernel.operation * (length > _WINDOW))
        start = max([issued, *(ready.get(x.buffer, 0) for x in work.reads)])
        busy = kernel.ticks * work.bands
        issued += max(busy, fetching) + overhead
        end = max(issued, start + busy + kernel.drain, retired + overhead)
        ready |= {x.buffer: start + busy + kernel.drain + core.handover_ticks for x in work.writes}
        window.append((max(kernel.instructions, busy / kernel.operation), end))
        ticks[work], retired = max(0, end - retired - overhead), end
    return ticks


def _follows(kernel: Kernel, term: int) -> bool:
    """Whether it lies on the way from one step's carried values to the next one's."""
    onward = kernel.needed_for([carried.following for carried in kernel.carried.values()])
    return term in onward and not kernel.carried.keys().isdisjoint(kernel.needed_for([term]))


@dataclass
class _Demand:
    """Ticks of the units that work side by side."""

    arithmetic: float = 0
    loads: float = 0
    stores: float = 0
    instructions: float = 0


class _Kernel:
    def __init__(self, work: Work, element: Element, core: Core) -> None:
        assert work.call
        self.kernel, self.schedule, self.core = work.call.kernel, work.call.schedule, core
        self.sizes = work.kernel_sizes(work.sizes)
        self.parameters, self.views, target = work.parameters, work.call.views, target_of(core)
        self.vector_bytes, self.is_fused = target.vector_bytes, target.has_fma
        self.operation = target.lanes(F32) / element.rate("muls")
        self.is_across = self.schedule.vector_axis < self.kernel.parallel
        schedule, counts = self.schedule, list(self.sizes[: self.kernel.parallel])
        if (axis := schedule.row_axis) is not None:
            for line in schedule.lines:
                counts[axis], counts[line] = counts[axis] * counts[line], 1
            if counts[axis] < workload.fewest_rows(schedule):
                self.schedule = schedule = workload.for_one_row(schedule, self.kernel)
            elif height := workload.lower_tiles(self.kernel, schedule).get(counts[axis]):
                self.schedule = schedule = replace(schedule, rows=height)
            counts[axis] = -(-counts[axis] // schedule.rows)
        panel = math.prod(self.sizes[self.kernel.parallel :]) * schedule.width * F32.itemsize
        is_far = self.kernel.factors and schedule.rows > 1 and panel > target.caches.near_budget
        self.exposed = core.exposed_far_loads if is_far else core.exposed_loads
        self.instructions: float = _AROUND_A_KERNEL
        if self.is_across:
            counts[schedule.vector_axis] = 1
        if self.kernel.rank:
            self.ticks, self.drain = math.prod(self.sizes[:-1]) * self._ranking(target), 0.0
            return
        self.tiles, shapes = math.prod(counts), self._tile_shapes()
        row = sum(times * self._tile(vectors, lanes) for times, vectors, lanes in shapes)
        self.ticks = math.prod(counts) * (row + core.loop_ticks * (shapes[0][0] > 1))
        last_tile = self.ticks / (math.prod(counts) * sum(times for times, _, _ in shapes))
        self.drain = max(0, self._latency(range(len(self.kernel.terms))) - last_tile)
        """How long after its last instructions its last results come."""

    def _ranking(self, target: Target) -> float:
        """Of one row: two passes to shortlist it, then runs sorted by comparing all pairs, and merged."""
        assert self.kernel.rank
        length, core = self.sizes[-1], self.core
        lanes = target.lanes(self.kernel.accesses[self.kernel.rank.room].dtype)
        wanted = dims.value_of(self.kernel.subscripts[0].length, self.parameters)
        kept = max(1, min(length, 2 * wanted))
        run, selections = min(kept, _SORTED_RUN * lanes), 1 + (kept < length)
        comparing = kept * (2 * -(-run // lanes) + 8) * self.operation
        merging = kept * math.ceil(math.log2(kept / run)) * 3 * core.latency_ticks
        if length <= 2 * lanes:  # in registers, with no loops
            return comparing
        return length / lanes * 12 * self.operation + selections * (comparing + merging) + 8 * core.latency_ticks

    def _is_fixed(self, axis: int) -> bool:
        return isinstance(self.kernel.sizes[axis], int)

    def _steps(self, count: int) -> Iterator[tuple[int, int, int]]:
        """How the vector axis is covered: so many times, so many vectors, the last of so many lanes."""
        axis, lanes = self.schedule.vector_axis, self.schedule.lanes
        whole, rest = divmod(self.sizes[axis], lanes * count)
        if whole:
            yield whole, count, lanes
        if rest and self._is_fixed(axis):
            yield 1, -(-rest // lanes), (rest - 1) % lanes + 1
        elif rest:
            yield (-(-rest // lanes), 1, lanes) if workload.can_mask(self.kernel, axis) else (rest, 1, 1)

    def _tile_shapes(self) -> list[tuple[int, int, int]]:
        return list(self._steps(self.schedule.vectors)) if self.is_across else [(1, 1, 1)]

    def _tile(self, vectors: int, lanes: int) -> float:
        kernel, schedule, core = self.kernel, self.schedule, self.core
        cells, ticks, waiting, before = schedule.rows * vectors, 0.0, 0.0, self.instructions
        outer_stores = [store for store in kernel.stores if not kernel.is_inner_store(store)]
        outer = set(kernel.needed_in([], outer_stores))
        epilogue = _Demand()
        for number, (reductions, stores) in enumerate(kernel.passes):
            terms, passes_left = kernel.needed_in(reductions, stores), len(kernel.passes) - number - 1
            outer.update(terms)
            if (spilled := kernel.spilled) and passes_left == 1:
                stores = [*stores, spilled]
            elif spilled and not passes_left:
                spared = set(kernel.needed_for([spilled.term])) - set(kernel.needed_for([spilled.term])[:1])
                terms = [i for i in terms if i not in spared]
            ticks += self._pass([i for i in terms if kernel.is_inner(i)], reductions, stores, vectors, lanes)
            halvings = 0 if self.is_across else math.log2(schedule.lanes)
            joins = len(reductions) * cells * (schedule.partials - 1 + 2 * halvings)
            epilogue.arithmetic, epilogue.instructions = (
                epilogue.arithmetic + joins * self.operation,
                epilogue.instructions + joins,
            )
            if passes_left:  # the next pass waits for this one's result
                waiting += (2 * halvings + math.log2(schedule.partials) + 1) * core.latency_ticks
        outer_terms = sorted(i for i in outer if not kernel.is_inner(i))
        self._add_work(epilogue, outer_terms, outer_stores, vectors, lanes)
        self.instructions += epilogue.instructions
        waiting += self._latency(outer_terms) if len(kernel.passes) > 1 else 0
        ticks += self._time(epilogue)
        # Short tiles wait side by side.
        in_flight = min(self.tiles, _WINDOW / max(self.instructions - before, ticks / self.operation, 1))
        return max(ticks, (ticks + waiting) / max(1, in_flight))

    def _pass(self, terms: list[int], reductions: list[int], stores: list[Store], vectors: int, lanes: int) -> float:
        kernel, core = self.kernel, self.core
        schedule = self.schedule if self.is_across else workload.for_pass(self.schedule, kernel, terms)
        *outer, last = (self.sizes[axis] for axis in kernel.reduced_axes)
        shapes = [(last, vectors, lanes)]
        if not self.is_across:
            shapes = [(times * count, 1, lanes) for times, count, lanes in self._steps(schedule.unroll)]
        line = core.loop_ticks * (last > schedule.unroll * (1 if self.is_across else schedule.lanes))
        for steps, vectors, lanes in shapes:
            step = _Demand()
            self._add_work(step, terms, stores, vectors, lanes)
            chain = 0.0
            for reduction in (kernel.terms[i] for i in reductions):
                assert isinstance(reduction, Reduction)
                ticks, latency, count = self._function(reduction.combiner, 1)
                count *= 1 if len(reduction.operands) == 1 or self.is_fused else 2
                step.arithmetic += schedule.rows * vectors * max(ticks, count * self.operation)
                step.instructions += schedule.rows * vectors * count
                chain = max(chain, latency / schedule.partials)
            if kernel.carried:  # each step waits for the one before
                chain = self._latency([i for i in terms if _follows(kernel, i)])
            if kernel.block_sum:  # its blocks are chains of their own
                extra = workload.unpacking(kernel, schedule.rows, vectors)
                step.arithmetic, step.instructions = step.arithmetic + extra * self.operation, step.instructions + extra
                chain = 0
            # The processor runs ahead into the next tile, so only a long chain of sums holds it up.
            is_long = steps * math.prod(outer) * step.instructions > 100
            line += steps * max(self._time(step), chain if is_long else 0)
            self.instructions += step.instructions * min(steps, schedule.unroll)
        return math.prod(outer) * line

    def _time(self, demand: _Demand) -> float:
        return overlapped(demand.arithmetic, max(demand.loads, demand.stores), self.exposed)

    def _add_work(self, demand: _Demand, terms: list[int], stores: list[Store], vectors: int, lanes: int) -> None:
        kernel, schedule = self.kernel, self.schedule
        for i in terms:
            term, varies = kernel.terms[i], kernel.varies[i]
            rows: float = schedule.rows if schedule.row_axis in varies else 1
            is_vector = schedule.vector_axis in varies
            if isinstance(term, Apply) and varies:
                ticks, _, count = self._function(term.function, term.cost)
                demand.arithmetic += rows * (vectors if is_vector else 1) * ticks
                demand.instructions += rows * (vectors if is_vector else 1) * count
        for access, rows, movement in workload.tile_loads(kernel, schedule, terms):
            for times, width in [(vectors - 1, schedule.lanes), (1, lanes)] if movement else [(1, 1)]:
                self._add_load(demand, access, rows * times, width, movement)
        for store in stores:
            if workload.is_transposed(kernel, store, schedule):  # shuffles, then a short store for each lane
                columns, shuffles = (vectors - 1) * schedule.lanes + lanes, vectors * schedule.rows
                shuffles *= (schedule.rows - 1).bit_length()
                if kernel.accesses[store.access].strides[schedule.vector_axis] == schedule.rows:
                    columns = vectors * schedule.rows  # they adjoin, and are merged
                demand.arithmetic += (shuffles + columns) * self.operation
                demand.stores += columns * self.core.unaligned_store_ticks
                demand.instructions += shuffles + 2 * columns
                continue
            for times, width in (vectors - 1, schedule.lanes), (1, lanes):
                self._add_store(demand, store.access, schedule.rows * times, width)

    def _add_load(
        self, demand: _Demand, number: int, times: float, lanes: int, movement: workload.Movement | None
    ) -> None:
        core, access = self.core, self.kernel.accesses[number]
        stride, count = access.strides[self.schedule.vector_axis], 1.0
        if movement is workload.Movement.GATHERED:  # each index is taken out of its vector, and checked
            count = 5 * lanes
            demand.arithmetic += times * lanes * (core.lane_load_ticks + core.lane_store_ticks)
        elif lanes == 1 or movement is workload.Movement.CONTIGUOUS:
            split = self._split_share(number, lanes)
            demand.loads += times * (core.load_ticks + split * (core.unaligned_load_ticks - core.load_ticks))
        elif isinstance(stride, int) and movement is workload.Movement.SHUFFLED:
            count = 2 * abs(stride)
            demand.loads += times * abs(stride) * core.unaligned_load_ticks
            demand.arithmetic += times * abs(stride) * 2 * self.operation
        else:
            count = 1.5 * lanes
            demand.arithmetic += times * lanes * core.lane_load_ticks
        demand.instructions += times * count

    def _add_store(self, demand: _Demand, number: int, times: float, lanes: int) -> None:
        core, count = self.core, lanes.bit_count()  # an odd number of lanes goes in pieces
        if lanes == 1 or workload.is_contiguous(self.kernel.accesses[number], self.schedule.vector_axis):
            split = self._split_share(number, lanes)
            demand.stores += times * (
                count * core.store_ticks + split * (core.unaligned_store_ticks - core.store_ticks)
            )
        else:
            count = lanes
            demand.arithmetic += times * lanes * core.lane_store_ticks
        demand.instructions += times * count

    def _split_share(self, number: int, lanes: int) -> float:
        """How far its vectors are from aligned: 0 if they all are, and 1 if full ones hardly ever are."""
        access, offset = self.kernel.accesses[number], self.views[number].offset
        steps = [stride for axis, stride in enumerate(access.strides) if axis != self.schedule.vector_axis]
        grain = math.gcd(
            *(dims.value_of(step, self.parameters) for step in steps), *dict(dims.terms_of(offset)).values()
        )
        width = 1 << (lanes - 1).bit_length()
        grain = math.gcd(grain, width, 4 if access.role == "argument" else 0)
        return (width - grain) * access.dtype.itemsize / self.vector_bytes

    def _function(self, name: str, cost: int) -> tuple[float, float, float]:
        """Its ticks, its latency and its instructions."""
        if measured := self.core.functions.get(name):
            return measured.ticks, measured.latency_ticks, min(2 * cost, measured.ticks / self.operation)
        return cost * self.operation, (cost + 1) // 2 * self.core.latency_ticks, cost

    def _latency(self, terms: Sequence[int]) -> float:
        """Of the longest chain among these terms."""
        ready: dict[int, float] = {}
        for i in terms:
            term = self.kernel.terms[i]
            own = self._function(term.function, term.cost)[1] if isinstance(term, Apply) else 0
            ready[i] = own + max((ready.get(operand, 0) for operand in operands_of(term)), default=0)
        return max(ready.values(), default=0)
