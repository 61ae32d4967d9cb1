"""From a model to a timetable: each kernel is cut to fit SRAM and to fill the elements, and its pieces are placed."""

from __future__ import annotations

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from rillet.codegen.ir.buffers import Argument, Buffer, Persistent, Weights
from rillet.estimate.boxes import Box, evened_counts, fitting_counts, grid, largest_piece, outermost_counts
from rillet.estimate.cpu.core import core_ticks, target_of
from rillet.estimate.documents import FORMAT
from rillet.estimate.hardware import DataType, Element, Hardware, MachineOps
from rillet.estimate.simulator.network import Network
from rillet.estimate.simulator.operators import Add, Gemm
from rillet.estimate.simulator.tasks import cannot_fit, require_few, room_in
from rillet.estimate.simulator.tensors import Layouts, data_type
from rillet.estimate.simulator.timetable import Timetable
from rillet.estimate.sizes import Values
from rillet.estimate.work import Strided, Work, lower
from rillet.graph import Error, Graph, dims

_PLAINNESS = 0.1  # twice the pieces must gain 7%, since each makes the schedule longer to read and to simulate


@dataclass(frozen=True)
class Plan:
    timetable: Timetable
    kernels: dict[str, tuple[str, ...]]
    """For each node of the timetable, the model's nodes that it computes."""
    unknown: tuple[str, ...]


@dataclass
class _Version:
    """A tensor node. Writing to a buffer that has been read makes a new one, or the graph would have a cycle."""

    id: str
    writers: list[tuple[Work, Element, Box]] = field(default_factory=list)
    is_read: bool = False


def plan(graph: Graph, hardware: Hardware, values: Values) -> Plan:
    return _Planner(graph, hardware, values).finish()


class _Planner:
    def __init__(self, graph: Graph, hardware: Hardware, values: Values) -> None:
        if not hardware.processing_elements or not (memories := hardware.memories_of(hardware.processing_elements[0])):
            raise Error("the platform has no processing element, or its first has no memory. Add one.")
        self._graph, self._hardware = graph, hardware
        self._elements = [
            e for e in hardware.processing_elements if all(m in hardware.memories_of(e) for m in memories)
        ]
        core, network = self._elements[0].config.core, Network(hardware)
        self._is_warm = bool(core or graph.states)
        lowered = lower(graph, target_of(core), values, is_cpu=core is not None)
        self._works, self._layouts = lowered.works, Layouts(lowered, memories)
        self._core_ticks = {e.name: core_ticks(self._works, e) for e in self._elements if e.config.core}
        self._bandwidths = {e.name: network.bandwidth(e, memories[0]) for e in self._elements}
        self._latency = max(network.latency(e, memories[0]) for e in self._elements)
        self._memory_bandwidth = sum(memory.bw_bytes_per_cycle for memory in memories)
        self._nodes: list[dict[str, Any]] = []
        self._edges: list[dict[str, str]] = []
        self._kernels: dict[str, tuple[str, ...]] = {}
        self._versions: dict[Buffer, list[_Version]] = defaultdict(list)
        self._cuts: dict[Hashable, tuple[list[int], list[Element]]] = {}
        self._busy = Counter[str]()
        for work in self._works:
            self._add(work)

    def finish(self) -> Plan:
        for buffer, versions in list(self._versions.items()):
            if isinstance(buffer, Argument | Persistent):  # these outlive the run, so SRAM is not enough
                for version in [version for version in versions if version.is_read and version.writers]:
                    self._write_back(buffer, version)
        additions: dict[str, Any] = {"warm": True} if self._is_warm else {}
        if self._hardware.call_overheads:
            arrays = len(self._graph.fed) + len(self._graph.results)
            additions["call"] = {"kind": "step" if self._graph.states else "run", "arrays": arrays}
        if additions or any("repeat" in node or "core_ticks" in node for node in self._nodes):
            additions["rillet_format"] = FORMAT
        timetable = Timetable.model_validate({**additions, "nodes": self._nodes, "edges": self._edges})
        unknown = dict.fromkeys(work.origins[0] for work in self._works if not work.is_known)
        return Plan(timetable, self._kernels, tuple(unknown))

    # Cutting and placing

    def _ticks(self, work: Work, element: Element, piece: Box, ops: MachineOps | None = None) -> float:
        if (whole := self._core_ticks.get(element.name, {}).get(work)) is not None:
            return whole * math.prod(piece.shape[: work.parallel]) / math.prod(work.sizes[: work.parallel])
        dtype: DataType = next((data_type(x.dtype) for x in work.reads + work.writes), "fp32")
        return element.compute_ticks(ops or work.machine_ops(piece.shape), dtype)

    def _able(self, work: Work) -> dict[str, float]:
        """The ticks that each element would take over all of it, fastest first."""
        whole, ops, ticks = Box.whole(work.sizes), work.machine_ops(work.sizes), {}
        for element in self._elements:
            with suppress(Error):
                ticks[element.name] = self._ticks(work, element, whole, ops)
        if not ticks:
            self._ticks(work, self._elements[0], whole)  # says which rate is missing
        return dict(sorted(ticks.items(), key=lambda item: item[1]))

    def _weigh(self, work: Work, piece: Box) -> int:
        layouts = self._layouts
        views = {(x.buffer, layouts.box(x, piece)) for x in work.reads + work.writes}
        return sum(layouts.of[buffer].bytes_of(box.size) for buffer, box in views)

    def _cut(self, work: Work, ticks: dict[str, float]) -> tuple[list[int], list[Element]]:
        """Of the ways to cut it for the few fastest elements, the one that a roofline says will end first."""
        shape, axes = work.sizes, range(work.parallel)
        able: list[Element] = [self._hardware.devices["pe", name] for name in ticks]
        best, least, weigh = None, math.inf, cache(partial(self._weigh, work))
        for count in sorted({min(1 << i, len(able)) for i in range(len(able).bit_length() + 1)}):
            if best and least <= self._latency:
                break  # sharing it out costs more than doing it
            elements = able[:count]
            room, shared = min(map(room_in, elements)), sum(self._bandwidths[e.name] for e in elements)
            computing = 1 / sum(1 / max(ticks[e.name], 1e-9) for e in elements)
            shares = [room, room / 2] if 2 * weigh(Box.whole(shape)) > room else [room]
            options = [outermost_counts(shape, axes, count)]
            options += [fitting_counts(shape, axes, weigh, share, count) for share in shares]
            options += [even for counts in options[1:] for even in evened_counts(shape, axes, counts, count)]
            for counts in options:
                pieces, weight = math.prod(counts), weigh(largest_piece(shape, counts))
                rounds, filled = -(-pieces // count), min(pieces, count) / count
                busy = computing * rounds * count * largest_piece(shape, counts).size / max(1, math.prod(shape))
                moving = weight * pieces / min(shared * filled, self._memory_bandwidth)
                overlap = min(busy, moving) * (1 - 1 / rounds) if 2 * weight <= room else 0
                time = busy + moving - overlap + rounds * elements[0].config.kernel_overhead_ticks
                time = (time + self._latency * (count > 1)) * rounds**_PLAINNESS
                if weight <= room and time < 0.97 * least:  # simpler cuts come first, and win a near tie
                    best, least = (counts, elements), time
        if best is None:
            finest = largest_piece(shape, [size if axis in axes else 1 for axis, size in enumerate(shape)])
            cause = "for a single result" if work.call else "and it runs in NumPy, so it is never split"
            raise cannot_fit(work.origins[0], weigh(finest), able[0], cause)
        return best

    def _place(self, work: Work) -> list[tuple[Box, Element]]:
        """Neighbouring pieces go to the same element, and each element gets as many as its speed earns."""
        ticks = self._able(work)
        operands, layouts = work.reads + work.writes, self._layouts.of
        buffers = [x.buffer for x in operands]
        looks = [(buffers.index(x.buffer), layouts[x.buffer].shape, *x[1:]) for x in operands]
        if (key := (work.sizes, work.parallel, *looks, *ticks.items())) not in self._cuts:
            self._cuts[key] = self._cut(work, ticks)  # layers repeat
        counts, elements = self._cuts[key]
        require_few(len(self._kernels) + math.prod(counts), work.origins[0])
        pieces = grid(work.sizes, counts)
        if len(elements) == 1:
            elements = [self._nearest(work, ticks, elements[0])]
        shares, queue = Counter[int](), [(max(ticks[e.name], 1), i) for i, e in enumerate(elements)]
        for _ in pieces:
            end, i = queue[0]
            heapq.heapreplace(queue, (end + max(ticks[elements[i].name], 1), i))
            shares[i] += 1
        return list(zip(pieces, (elements[i] for i in sorted(shares.elements())), strict=True))

    def _nearest(self, work: Work, ticks: dict[str, float], fastest: Element) -> Element:
        """Among its equals, the element that wrote the most of its inputs, or else the least busy."""
        held = Counter[str]()
        for versions in (self._versions[x.buffer] for x in work.reads):
            for _, element, box in versions[-1].writers if versions else ():
                held[element.name] += box.size
        equals = [e for e in self._elements if ticks.get(e.name) == ticks[fastest.name]]
        roomy = [e for e in equals if room_in(e) >= room_in(fastest)]
        return min(roomy, key=lambda e: (-held[e.name], self._busy[e.name]))

    # Writing it down

    def _add(self, work: Work) -> None:
        placed = self._place(work)
        sources = [self._latest(x.buffer) for x in work.reads]
        for version in sources:
            version.is_read = True
        targets = [self._latest(x.buffer, writing=True) for x in work.writes]
        for piece, element in placed:
            name = self._node_id(work)
            inputs, outputs = ([self._layouts.box(x, piece) for x in side] for side in (work.reads, work.writes))
            ops = work.machine_ops(piece.shape)
            node = {"id": name, "kind": "compute", "op": _operator(work, inputs, outputs, ops), "pe": element.name}
            node["input_views"] = list(map(self._view, work.reads, inputs))
            node["output_views"] = list(map(self._view, work.writes, outputs))
            if work.repeat > 1:
                node["repeat"] = work.repeat
            if element.config.core and work.call:
                node["core_ticks"] = round(self._ticks(work, element, piece), 2)
                node |= {"backwards": True} if dims.substitute(work.call.kernel.backwards, work.parameters) else {}
            self._nodes.append(node)
            self._busy[element.name] += ops.flops * work.repeat + 1
            for port, version in enumerate(sources):
                self._edges.append({"from": version.id, "to": f"{name}.{port}", "kind": "data"})
            for port, (version, box) in enumerate(zip(targets, outputs, strict=True)):
                self._edges.append({"from": f"{name}.{port}", "to": version.id, "kind": "data"})
                version.writers.append((work, element, box))

    def _node_id(self, work: Work) -> str:
        name = f"{len(self._kernels)}_{re.sub(r'[^A-Za-z0-9]+', '_', work.origins[0]).strip('_')}"
        self._kernels[name] = work.origins
        return name

    def _view(self, operand: Strided, box: Box) -> dict[str, Any] | None:
        return None if box.shape == self._layouts.of[operand.buffer].shape else box._asdict()

    def _latest(self, buffer: Buffer, *, writing: bool = False) -> _Version:
        versions = self._versions[buffer]
        if not versions or (writing and versions[-1].is_read):
            versions.append(_Version(self._tensor(buffer)))
            if len(versions) > 1:
                self._edges.append({"from": versions[-2].id, "to": versions[-1].id, "kind": "control"})
        return versions[-1]

    def _tensor(self, buffer: Buffer) -> str:
        name = f"{type(buffer).__name__.lower()}_{len(self._nodes)}"
        is_kept = {"constant": True} if self._is_warm and isinstance(buffer, Weights) else {}
        self._nodes.append({"id": name, "kind": "tensor", "config": self._layouts.of[buffer], **is_kept})
        return name

    def _write_back(self, buffer: Buffer, version: _Version) -> None:
        target = self._tensor(buffer)
        for work, element, box in version.writers:
            if not element.config.core:
                name, config = self._node_id(work), {"view": box._asdict()}
                self._nodes.append({"id": name, "kind": "memory", "op": "store", "pe": element.name, "config": config})
                self._edges.append({"from": version.id, "to": name, "kind": "control"})
                self._edges.append({"from": name, "to": target, "kind": "data"})


def _operator(work: Work, inputs: list[Box], outputs: list[Box], ops: MachineOps) -> Any:
    """GWR's own, where one takes these very views and costs the same."""
    kernel = work.call.kernel if work.call else None
    if kernel and len(outputs) == 1 and len(inputs) > 1 and not ops.compares:
        name, operator = ("gemm", Gemm()) if kernel.factors else ("add", Add())
        shapes = [box.shape for box in inputs]
        with suppress(ValueError):
            operator.check(shapes, [outputs[0].shape])
            if operator.machine_ops(shapes, outputs[0]) == ops:
                return name
    return {"custom": {"name": " + ".join(work.origins), "machine_ops": ops}}
