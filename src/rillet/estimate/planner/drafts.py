"""Placed pieces written down as a timetable, with the tensors that they need and an address for each."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rillet.codegen.ir.buffers import Buffer, Weights
from rillet.estimate.boxes import Box, Sizes, grid
from rillet.estimate.documents import FORMAT
from rillet.estimate.hardware import Element, MachineOps, Memory, data_type
from rillet.estimate.planner.dataflow import Value
from rillet.estimate.simulator.operators import Add, Gemm
from rillet.estimate.simulator.tasks import require_few
from rillet.estimate.simulator.timetable import Timetable
from rillet.estimate.work import Work
from rillet.graph import Error
from rillet.support.memory import ALIGNMENT

_SMALLEST_SHARD = 4096  # bytes


@dataclass(frozen=True, eq=False)
class Home:
    """The memories that a value is spread over."""

    memories: tuple[Memory, ...]
    through: str | None = None
    """The element that passes it on, if some that use it do not map these."""


@dataclass(eq=False)
class _Shard:
    """A tensor node: some rows of a value, in one memory."""

    id: str
    value: Value
    box: Box
    home: Home
    users: list[int] = field(default_factory=list)
    """Tasks, by number."""
    memory: Memory | None = None
    address: int = 0

    @property
    def bytes(self) -> int:
        return self.box.size * self.value.width


View = tuple[Value, Box, Home]


def shard_count(value: Value, memories: int) -> int:
    return max(1, min(memories, value.bytes // _SMALLEST_SHARD, max(value.shape)))


class Draft:
    def __init__(self, *, is_warm: bool, slots: Mapping[Buffer, int] | None = None) -> None:
        """With `slots`, values lie whole where the compiler puts them. Otherwise each has a place of its own."""
        self._is_warm, self._slots = is_warm, slots
        self._tasks: list[dict[str, Any]] = []
        self._edges: list[dict[str, str]] = []
        self._barriers: list[dict[str, Any]] = []
        self._shards: dict[Value, dict[Home, list[_Shard]]] = defaultdict(dict)
        self._count = 0
        self.kernels: dict[str, tuple[str, ...]] = {}
        """For each task, the model's nodes that it computes."""

    def compute(
        self, work: Work, element: Element, ops: MachineOps, reads: Sequence[View], writes: Sequence[View], **more: Any
    ) -> str:
        name = self._task_id(work)
        inputs, outputs = ([found for view in side for found in self._find(*view)] for side in (reads, writes))
        is_whole = (len(inputs), len(outputs)) == (len(reads), len(writes))
        operator = _operator(work, [box for _, box in inputs], [box for _, box in outputs], ops) if is_whole else None
        node = {"id": name, "kind": "compute", "pe": element.name}
        self._tasks.append(node | ({"repeat": work.repeat} if work.repeat > 1 else {}) | more)
        self._tasks[-1] |= {
            "op": operator or {"custom": {"name": " + ".join(work.origins), "machine_ops": ops}},
            "input_views": [_view(*found) for found in inputs],
            "output_views": [_view(*found) for found in outputs],
        }
        for port, (shard, _) in enumerate(inputs):
            self._edge(shard.id, f"{name}.{port}", "data")
        for port, (shard, _) in enumerate(outputs):
            self._edge(f"{name}.{port}", shard.id, "data")
        return name

    def store(self, work: Work, element: Element, view: View, writer: str) -> None:
        """Put what a task has left in SRAM in memory too."""
        for shard, box in self._find(*view, is_used=False):
            name = self._task_id(work)
            shard.users.append(len(self._tasks))
            config = {"view": box._asdict()}
            self._tasks.append({"id": name, "kind": "memory", "op": "store", "pe": element.name, "config": config})
            self.order(writer, name)
            self._edge(name, shard.id, "data")

    def order(self, first: str, second: str) -> None:
        self._edge(first, second, "control")

    def timetable(self, call: Mapping[str, Any] | None) -> Timetable:
        shards = [shard for homes in self._shards.values() for found in homes.values() for shard in found]
        for shard in shards:
            for earlier in shard.value.after:
                for other in (other for found in self._shards.get(earlier, {}).values() for other in found):
                    self.order(other.id, shard.id)
        self._allocate(shards)
        nodes = [*map(self._tensor, shards), *self._barriers, *self._tasks]
        additions: dict[str, Any] = ({"warm": True} if self._is_warm else {}) | ({"call": call} if call else {})
        if additions or any(key in node for node in nodes for key in ("repeat", "core_ticks", "through")):
            additions["rillet_format"] = FORMAT
        return Timetable.model_validate({**additions, "nodes": nodes, "edges": self._edges})

    def _task_id(self, work: Work) -> str:
        require_few(len(self._tasks) + 1, work.origins[0])
        name = f"{len(self._tasks)}_{re.sub(r'[^A-Za-z0-9]+', '_', work.origins[0]).strip('_')}"
        self.kernels[name] = work.origins
        return name

    def _edge(self, source: str, target: str, kind: str) -> None:
        self._edges.append({"from": source, "to": target, "kind": kind})

    def _find(self, value: Value, box: Box, home: Home, *, is_used: bool = True) -> list[tuple[_Shard, Box]]:
        """The shards that a view lies in, each with the part of it there."""
        if home not in self._shards[value]:
            count = 1 if self._slots is not None else shard_count(value, len(home.memories))
            axis = next(axis for axis, size in enumerate(value.shape) if size >= count or count == 1)
            boxes = grid(value.shape, [count if i == axis else 1 for i in range(len(value.shape))])
            kind = type(value.buffer).__name__.lower()
            self._shards[value][home] = [
                _Shard(f"{kind}_{self._count + i}", value, b, home) for i, b in enumerate(boxes)
            ]
            self._count += count
        shards = self._shards[value][home]
        found = [(shards[0], box)] if len(shards) == 1 or not box.size else _parts(shards, box)
        for shard, _ in found if is_used else ():
            shard.users.append(len(self._tasks))
        return found

    def _tensor(self, shard: _Shard) -> dict[str, Any]:
        config = {"addr": shard.address, "dtype": data_type(shard.value.dtype), "shape": shard.box.shape}
        node: dict[str, Any] = {"id": shard.id, "kind": "tensor", "config": config}
        node |= {"constant": True} if self._is_warm and isinstance(shard.value.buffer, Weights) else {}
        return node | ({"through": shard.home.through} if shard.home.through else {})

    # Addresses

    def _allocate(self, shards: list[_Shard]) -> None:
        """Each goes to the least used memory that has room, apart from the other shards of its value."""
        places: dict[Hashable, list[_Shard]] = defaultdict(list)
        for shard in sorted(shards, key=lambda shard: (shard.value.is_passed_on, shard.users[:1])):
            buffer = shard.value.buffer
            places[shard if self._slots is None else self._slots.get(buffer, buffer)].append(shard)
        used, taken, reusable = Counter[str](), Counter[tuple[Value, str]](), list[tuple[int, _Shard]]()
        for shard, *others in places.values():
            value, size = shard.value, max(each.bytes for each in (shard, *others))
            if self._slots is not None and isinstance(value.buffer, Weights):
                size = max(size, value.buffer.bytes)
            if roomy := [m for m in shard.home.memories if used[m.name] + size <= m.capacity_bytes]:
                shard.memory = memory = min(roomy, key=lambda m: (taken[value, m.name], used[m.name]))
                shard.address = memory.base_address + used[memory.name]
                used[memory.name] += size + -size % ALIGNMENT
                taken[value, memory.name] += 1
            elif not (size := self._reuse(shard, reusable)):
                capacities = [memory.capacity_bytes for memory in shard.home.memories]
                raise Error(
                    f"the model cannot fit: a tensor of {shard.bytes:,} bytes comes after {used.total():,} bytes of "
                    f"others, but the memories hold {capacities}. Raise capacity_bytes, or use smaller sizes."
                )
            for other in others:
                other.address = shard.address
            if self._slots is None and value.is_passed_on and shard.users:
                reusable.append((size, shard))

    def _reuse(self, shard: _Shard, reusable: list[tuple[int, _Shard]]) -> int:
        """Take the place of a tensor whose tasks all come earlier, and wait for those. It gives the place's size."""
        start = shard.users[0] if shard.users else len(self._tasks)
        free = [
            (size, old)
            for size, old in reusable
            if size >= shard.bytes and old.users[-1] < start and old.memory in shard.home.memories
        ]
        if not free or not shard.value.is_passed_on:
            return 0
        size, old = min(free, key=lambda place: place[0])
        shard.memory, shard.address, barrier = old.memory, old.address, f"after_{old.id}_{shard.id}"
        if shard.users:
            reusable.remove((size, old))
        self._barriers.append(self._tensor(old) | {"id": barrier})
        for number in dict.fromkeys(old.users):
            self.order(self._tasks[number]["id"], barrier)
        for number in dict.fromkeys(shard.users):
            self.order(barrier, self._tasks[number]["id"])
        return size


def _parts(shards: list[_Shard], box: Box) -> list[tuple[_Shard, Box]]:
    def within(part: Box, origin: Sizes) -> Box:
        return Box(tuple(a - b for a, b in zip(part.offsets, origin, strict=True)), part.shape)

    return [(shard, within(part, shard.box.offsets)) for shard in shards if (part := shard.box.overlap(box))]


def _view(shard: _Shard, box: Box) -> dict[str, Any] | None:
    return None if box.shape == shard.box.shape else box._asdict()


def _operator(work: Work, inputs: list[Box], outputs: list[Box], ops: MachineOps) -> str | None:
    """GWR's own, where one takes these very views and costs the same."""
    kernel = work.call.kernel if work.call else None
    if kernel and len(outputs) == 1 and len(inputs) > 1 and not ops.compares:
        name, operator = ("gemm", Gemm()) if kernel.factors else ("add", Add())
        shapes = [box.shape for box in inputs]
        with suppress(ValueError):
            operator.check(shapes, [outputs[0].shape])
            if operator.machine_ops(shapes, outputs[0]) == ops:
                return name
    return None
