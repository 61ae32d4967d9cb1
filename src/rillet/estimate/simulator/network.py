"""How long data takes between an element and a memory or another element, and who waits for whom."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rillet.estimate.caches import Contents
from rillet.estimate.hardware import CacheConfig, Element, Fabric, Hardware, Memory, Port
from rillet.estimate.simulator.timetable import Operand
from rillet.graph import Error


@dataclass(frozen=True)
class Hop:
    """A device on a route."""

    delay: float
    bytes_per_tick: float
    written_per_tick: float
    links: tuple[Hashable, ...]
    """What it keeps busy."""
    cache: Contents | None = None
    is_fabric: bool = False


class Extent(NamedTuple):
    """Where a view lies, and how many packets it takes. Each contiguous run starts a new one."""

    start: int
    end: int
    packets: int
    turns_back: bool = False

    @classmethod
    def of(cls, operand: Operand, packet: int) -> Extent:
        layout, (offsets, shape) = operand.tensor.config, operand.box
        first = last = 0
        stride = run = 1
        for offset, count, size in zip(offsets[::-1], shape[::-1], layout.shape[::-1], strict=True):
            first, last = first + offset * stride, last + (offset + count - 1) * stride
            run *= count if run == stride else 1
            stride *= size
        start, end = layout.addr + layout.bytes_of(first), layout.addr + layout.bytes_of(last + 1)
        packets = operand.box.size // run * -(-layout.bytes_of(run) // packet)
        return cls(start, max(end, start + 1), max(1, min(packets, -(-(end - start) // packet))))


class Network:
    """Each link serves whole transfers, in the order in which they start."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._caches = {cache.name: Contents(cache.config.bytes) for cache in hardware.caches}
        self._routes = {element.name: self._explore(element) for element in hardware.processing_elements}
        self._free_at: dict[Hashable, float] = defaultdict(float)

    def route(self, element: Element, target: Element | Memory) -> list[Hop] | None:
        return self._routes[element.name].get(Port("mem" if isinstance(target, Memory) else "pe", target.name))

    def route_to_memory(self, element: Element, memory: Memory) -> list[Hop]:
        if (route := self.route(element, memory)) is None:
            raise Error(f'no connections of the platform lead from "{element.name}" to its memory "{memory.name}".')
        return route

    def bandwidth(self, element: Element, memory: Memory) -> float:
        """Bytes a tick of a long read that misses every cache, with nothing else going on."""
        return min(self.intake(element, memory), self.supply(element, memory))

    def intake(self, element: Element, memory: Memory) -> float:
        """The bytes a tick that the element could take along this route, however fast the memory."""
        config, (*hops, _) = element.config, self.route_to_memory(element, memory)
        waiting = self.latency(element, memory) / config.num_active_requests
        return config.lsu_access_bytes / max(waiting, 1e-9, *(_ticks_per_packet(element, hop) for hop in hops))

    def supply(self, element: Element, memory: Memory) -> float:
        """The bytes a tick that the memory can give to all elements together."""
        hops = self.route_to_memory(element, memory)[-2:]
        return element.config.lsu_access_bytes / max(_ticks_per_packet(element, hop) for hop in hops)

    def latency(self, element: Element, memory: Memory) -> float:
        return sum(hop.delay * (2 if hop.cache else 1) for hop in self.route_to_memory(element, memory))

    def transfer(
        self, now: float, element: Element, route: list[Hop], extent: Extent, times: float, *, is_write: bool
    ) -> float:
        """Book `times` such transfers, and say when the last packet arrives."""
        config, unit = element.config, ("requests", element.name)
        start, packets = max(now, self._free_at[unit]), extent.packets * times
        share, latency, pace, served = 1.0, 0.0, 0.0, start
        for hop in route:
            each = share * (config.lsu_access_bytes + config.overhead_size_bytes * hop.is_fabric)
            each /= hop.written_per_tick if is_write else hop.bytes_per_tick
            for link in hop.links:
                link = (link, is_write) if hop.is_fabric else link  # a fabric carries both directions at once
                self._free_at[link] = max(self._free_at[link], start) + packets * each
                served = max(served, self._free_at[link])
            hits = hop.cache.touch(extent.start, extent.end, turns_back=extent.turns_back) if hop.cache else 1.0
            latency, pace = latency + share * hop.delay * (2 - hits), max(pace, each)
            share *= 1 - hits if hop.cache else 1
        if is_write:
            for cache in set(self._caches.values()).difference(hop.cache for hop in route):
                cache.forget(extent.start, extent.end)
        window = config.num_active_requests
        # A CPU takes its operands in turn. Any other element can have requests waiting at several memories.
        self._free_at[unit] = max(start + packets * latency / window, served if config.core else 0)
        waves, last = divmod(math.ceil(packets) - 1, window)
        return max(start + (waves + 1) * latency + last * pace, served - pace + max(latency, pace))

    def _explore(self, element: Element) -> dict[Port, list[Hop]]:
        """The shortest route to each memory, and to each other element that no cache stands before."""
        devices, peers, home = self._hardware.devices, self._hardware.peers, Port("pe", element.name)
        routes: dict[Port, list[Hop]] = {}
        pending, seen = deque[tuple[Port, list[Hop]]]([(home, [])]), {home}
        while pending:
            way_out, hops = pending.popleft()
            if (port := peers.get(way_out)) is None or port in seen:
                continue
            seen |= {way_out, port}
            device = devices[port.kind, port.name]
            if port.kind == "mem":
                routes[port] = [*hops, _storage(port, device)]
            elif port.kind == "pe" and hops and not any(hop.cache for hop in hops):
                routes[port] = hops
            elif port.side == "dev":
                hop = _storage(port, device.config, self._caches[port.name])
                pending.append((port._replace(side="mem"), [*hops, hop]))
            elif port.kind == "fabric":
                others = (other for other in peers if other[:2] == port[:2] and other != port)
                pending += [(other, [*hops, _crossing(device, port, other)]) for other in others]
        return routes


def _ticks_per_packet(element: Element, hop: Hop) -> float:
    return (element.config.lsu_access_bytes + element.config.overhead_size_bytes * hop.is_fabric) / hop.bytes_per_tick


def _storage(port: Port, device: Memory | CacheConfig, contents: Contents | None = None) -> Hop:
    rate = device.bw_bytes_per_cycle
    return Hop(device.delay_ticks, rate, device.write_bytes_per_cycle or rate, (port,), contents)


def _crossing(fabric: Fabric, entry: Port, way_out: Port) -> Hop:
    """There and back. In a routed fabric, transfers also compete for the links between nodes."""
    distance = sum(abs(a - b) for a, b in zip(entry.place[:2], way_out.place[:2], strict=True))
    links: list[Hashable] = [(entry, "asks"), (way_out, "answers")]
    if fabric.kind == "routed":
        links += [(fabric.name, *step) for step in itertools.pairwise(_path(fabric, entry, way_out))]
    delay, rate = 2 * (distance * fabric.ticks_per_hop + fabric.ticks_overhead), fabric.port_bits_per_tick / 8
    return Hop(delay, rate, rate, tuple(links), is_fabric=True)


def _path(fabric: Fabric, entry: Port, way_out: Port) -> Iterator[tuple[int, ...]]:
    place = list(entry.place[:2])
    yield tuple(place)
    for axis in (0, 1) if fabric.routing == "column-first" else (1, 0):
        while gap := way_out.place[axis] - place[axis]:
            place[axis] += 1 if gap > 0 else -1
            yield tuple(place)
