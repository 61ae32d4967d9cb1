"""Runs a timetable on a platform in SimPy, at the grain of transfers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import simpy

from rillet.estimate.hardware import Element, Hardware, Memory, overlapped
from rillet.estimate.simulator.network import Extent, Hop, Network
from rillet.estimate.simulator.tasks import Task, require_few, tasks_of, working_set
from rillet.estimate.simulator.timetable import Access, Compute, Operand, Tensor, Timetable
from rillet.graph import Error

_Process: TypeAlias = Generator[simpy.Event, Any, None]

_BUFFERS = 2  # tasks under way on an element with SRAM: one computes while the next loads


@dataclass(eq=False)
class Copy:
    operand: Operand
    holder: Element
    is_only: bool
    """Whether it is a result that memory does not have."""
    times: int = 1
    """The trips of a loop that it stands for."""


class Residents:
    """What the elements keep in SRAM between tasks, so that it need not come from memory again."""

    def __init__(self) -> None:
        self._of_tensor: dict[str, dict[Copy, None]] = defaultdict(dict)
        self._held: dict[str, dict[Copy, int]] = defaultdict(dict)
        """By element, with their bytes, the least recently used first."""

    def keep(self, copy: Copy) -> None:
        self._of_tensor[copy.operand.tensor.id][copy] = None
        self._held[copy.holder.name][copy] = copy.operand.bytes

    def drop_tensor(self, name: str) -> None:
        for copy in self._of_tensor.pop(name, ()):
            del self._held[copy.holder.name][copy]

    def has_whole(self, element: Element, wanted: Operand) -> bool:
        held = self._held[element.name]
        for copy in self._of_tensor[wanted.tensor.id]:
            if copy.holder is element and copy.operand.box.holds(wanted.box):
                held[copy] = held.pop(copy)
                return True
        return False

    def results_in(self, wanted: Operand) -> Iterator[tuple[Element, Operand]]:
        """The parts of a view that are only in some element's SRAM."""
        for copy in list(self._of_tensor[wanted.tensor.id]):
            if copy.is_only and (box := copy.operand.box.overlap(wanted.box)):
                yield copy.holder, Operand(wanted.tensor, box)

    def make_room(self, element: Element, room: float, reading: Sequence[Operand]) -> list[Copy]:
        """Leave `room` bytes at most, besides what is about to be read. Gives the results that must be written."""
        held = self._held[element.name]

        def is_read(copy: Copy) -> bool:
            tensor, box = copy.operand
            return any(x.tensor is tensor and x.box.holds(box) for x in reading)

        if sum(held.values()) <= room:
            return []
        idle = sorted((copy for copy in held if not is_read(copy)), key=lambda copy: copy.is_only)
        excess, spilled = sum(held[copy] for copy in idle) - room, []
        for copy in idle:
            if excess <= 0:
                break
            excess -= held.pop(copy)
            del self._of_tensor[copy.operand.tensor.id][copy]
            spilled += [copy] if copy.is_only else []
        return spilled


@dataclass(eq=False)
class Record:
    """What happened to one task. The phases are pairs of ticks."""

    task: Task
    load: tuple[float, float] = (0, 0)
    compute: tuple[float, float] = (0, 0)
    store: tuple[float, float] = (0, 0)
    bytes: float = 0
    """That entered or left its element."""


class Run(NamedTuple):
    records: list[Record]
    """In the order in which they end."""
    ticks: float


def simulate(timetable: Timetable, hardware: Hardware) -> Run:
    simulation = _Simulation(timetable, hardware)
    if timetable.warm:
        simulation.run()
    return simulation.run()


class _Simulation:
    def __init__(self, timetable: Timetable, hardware: Hardware) -> None:
        self._timetable, self._hardware = timetable, hardware
        self._network, self._residents = Network(hardware), Residents()
        self._tasks: dict[str, list[Task]] = {}
        self._readers: dict[str, list[Task]] = defaultdict(list)
        self._routes: dict[tuple[str, str], list[Hop]] = {}
        count = 0
        for node in timetable.nodes:
            if not isinstance(node, Tensor):
                self._tasks[node.id] = tasks_of(node, timetable.wiring, hardware)
                require_few(count := count + len(self._tasks[node.id]), node.id)
                for task in self._tasks[node.id]:
                    for operand in task.inputs:
                        self._readers[operand.tensor.id].append(task)
        self._reading_elements = {
            name: {task.element.name: task.element for task in tasks} for name, tasks in self._readers.items()
        }
        self._env = env = simpy.Environment()
        elements = hardware.processing_elements
        self._buffers = {e.name: simpy.Resource(env, 1 if e.config.core else _BUFFERS) for e in elements}
        self._units = {e.name: simpy.Resource(env) for e in elements}
        self._sram = {e.name: simpy.Container(env, e.config.sram_bytes, e.config.sram_bytes) for e in elements}

    def run(self) -> Run:
        env, call = self._env, self._timetable.call
        self._origin = env.now
        self._records: list[Record] = []
        self._unread = Counter({name: len(tasks) for name, tasks in self._readers.items()})
        self._done = {node.id: env.event() for node in self._timetable.nodes}
        overhead = self._hardware.call_overheads.get(call.kind) if call else None
        called = env.timeout(overhead.ticks + call.arrays * overhead.ticks_per_array if call and overhead else 0)
        for node in self._timetable.nodes:
            env.process(self._node(node.id, called))
        env.run()
        return Run(self._records, self._now)

    @property
    def _now(self) -> float:
        return self._env.now - self._origin

    def _node(self, name: str, called: simpy.Event) -> _Process:
        env = self._env
        yield env.all_of([called, *(self._done[other] for other in sorted(self._timetable.wiring.before[name]))])
        yield env.all_of([env.process(self._task(task)) for task in self._tasks.get(name, ())])
        self._done[name].succeed()

    def _task(self, task: Task) -> _Process:
        record = Record(task)
        if isinstance(task.node, Access):
            record.load = yield from self._until(self._through_memory(record))
            record.compute = record.store = self._now, self._now
        else:
            with self._buffers[task.element.name].request() as turn:
                yield turn
                yield from self._on_core(record) if task.element.config.core else self._in_sram(record)
        for tensor in (operand.tensor for operand in task.inputs):
            self._unread[tensor.id] -= 1
            if not self._unread[tensor.id] and not tensor.constant:
                self._residents.drop_tensor(tensor.id)
        self._records.append(record)

    def _until(self, moment: float) -> Generator[simpy.Event, Any, tuple[float, float]]:
        start = self._now
        yield self._env.timeout(max(0, moment - self._env.now))
        return start, self._now

    def _on_core(self, record: Record) -> _Process:
        """A CPU fetches as it computes, and hides some of the one behind the other."""
        task, config, now = record.task, record.task.element.config, self._env.now
        assert config.core
        start, moving, computing = self._now, self._through_memory(record) - now, task.ticks * task.repeat
        both = overlapped(moving, computing, config.core.exposed_transfers)
        _, end = yield from self._until(now + both + config.kernel_overhead_ticks * task.repeat)
        busy = computing + config.kernel_overhead_ticks * task.repeat
        record.load, record.compute, record.store = (start, start + moving), (end - busy, end), (end, end)

    def _in_sram(self, record: Record) -> _Process:
        task, element, env = record.task, record.task.element, self._env
        sram = self._sram[element.name]
        needed = min(max(1, working_set(task.inputs + task.outputs)), sram.capacity)
        yield sram.get(needed)
        spilled = self._residents.make_room(element, sram.level, task.inputs)
        arrivals = [self._move(record, copy.operand, copy.times, is_write=True) for copy in spilled]
        arrivals += [self._fetch(record, operand) for operand in task.inputs if operand.box.size]
        record.load = yield from self._until(max(arrivals, default=env.now))
        with self._units[element.name].request() as turn:
            yield turn
            ticks = (task.ticks + element.config.kernel_overhead_ticks) * task.repeat
            record.compute = yield from self._until(env.now + ticks)
        arrivals = []
        for operand in task.outputs:
            if self._can_keep(element, operand.tensor):
                self._residents.keep(Copy(operand, element, is_only=True, times=task.repeat))
            else:
                arrivals.append(self._move(record, operand, task.repeat, is_write=True))
        record.store = yield from self._until(max(arrivals, default=env.now))
        yield sram.put(needed)

    def _can_keep(self, element: Element, tensor: Tensor) -> bool:
        """If the tensor has readers, and all can get at this element's SRAM."""
        readers = self._reading_elements.get(tensor.id, {}).values()
        return bool(readers) and all(
            other is element or (not other.config.core and self._network.route(other, element)) for other in readers
        )

    def _fetch(self, record: Record, operand: Operand) -> float:
        task, element, arrival = record.task, record.task.element, self._env.now
        if self._residents.has_whole(element, operand):
            return arrival
        missing = operand.box.size
        for holder, part in self._residents.results_in(operand):
            missing -= part.box.size
            if holder is not element:
                arrival = max(arrival, self._move(record, part, task.repeat, source=holder))
        if missing > 0:
            arrival = max(arrival, self._move(record, operand, task.repeat * missing / operand.box.size))
        self._residents.keep(Copy(operand, element, is_only=False))
        return arrival

    def _through_memory(self, record: Record) -> float:
        task = record.task
        arrivals = [self._move(record, operand, task.repeat) for operand in task.inputs]
        arrivals += [self._move(record, operand, task.repeat, is_write=True) for operand in task.outputs]
        return max(arrivals, default=self._env.now)

    def _move(
        self, record: Record, operand: Operand, times: float, *, is_write: bool = False, source: Element | None = None
    ) -> float:
        """When it arrives."""
        element, now = record.task.element, self._env.now
        if not operand.box.size:
            return now
        route = source and self._network.route(element, source)
        if not route and not (route := self._routes.get(key := (operand.tensor.id, element.name))):
            route = self._routes[key] = self._route_to(operand.tensor, element)
        record.bytes += operand.bytes * times
        extent, node = Extent.of(operand, element.config.lsu_access_bytes), record.task.node
        if isinstance(node, Compute) and node.backwards and operand.tensor.constant:
            extent = extent._replace(turns_back=True)
        return self._network.transfer(now, element, route, extent, times, is_write=is_write)

    def _is_local(self, tensor: Tensor, memory: Memory) -> bool:
        """Memories of different maps may have the same addresses."""
        relay = self._hardware.devices.get(("pe", tensor.through or ""))
        return relay is None or memory in self._hardware.memories_of(relay)

    def _route_to(self, tensor: Tensor, element: Element) -> list[Hop]:
        start, size = tensor.config.addr, tensor.config.bytes
        for memory in self._hardware.memories_of(element):
            if memory.base_address <= start and start + size <= memory.end and self._is_local(tensor, memory):
                return self._network.route_to_memory(element, memory)
        relay = self._hardware.devices.get(("pe", tensor.through or ""))
        if relay and (hops := self._network.route(element, relay)):
            return hops + self._route_to(tensor, relay)
        raise Error(
            f'the {size:,} bytes of "{tensor.id}" at {start:#x} are not within one memory of "{element.name}". '
            f'Move the tensor, or add a memory to the map "{element.memory_map}".'
        )
