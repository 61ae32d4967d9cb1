"""What the planner needs to know of a platform whose elements work from SRAM."""

from __future__ import annotations

from collections import Counter
from functools import cache, partial

from rillet.estimate.hardware import Element, Hardware, Memory
from rillet.estimate.planner.dataflow import Job, Value
from rillet.estimate.planner.drafts import Home
from rillet.estimate.simulator.network import Network

_MOST_KINDS = 4


def ladder(most: int, bits: int, least: int = 1) -> list[int]:
    """The numbers up to `most` with at most so many significant bits, so that of a smaller `most` is a part of it."""
    found = {digits << shift for digits in range(1, 1 << bits) for shift in range(most.bit_length())}
    rungs = sorted(number for number in found if number <= most)
    return [rung for rung in rungs if rung >= least] or rungs[-1:]


def _bandwidth(element: Element, memory: Memory) -> tuple[float, float]:
    """Wherever the two lie. A memory that is slow to answer gives one element no more than its requests in flight."""
    in_flight = element.config.lsu_access_bytes * element.config.num_active_requests
    return min(memory.bw_bytes_per_cycle, in_flight / max(memory.delay_ticks, 1)), memory.bw_bytes_per_cycle


def _teams(elements: list[Element]) -> list[list[Element]]:
    """All, and then each kind alone and all but each kind. One with a small SRAM or slow loads may hold up the rest."""
    kinds = {element.name: repr(element.config) for element in elements}
    commonest = [kind for kind, _ in Counter(kinds.values()).most_common(_MOST_KINDS)]
    parts = ([e for e in elements if (kinds[e.name] == kind) == is_in] for kind in commonest for is_in in (True, False))
    return list({tuple(e.name for e in team): team for team in (elements, *parts) if team}.values())


class Chip:
    """Its elements keep inputs, weights and outputs in their own memories, and exchange the rest in common ones."""

    def __init__(self, hardware: Hardware) -> None:
        self.network, first = Network(hardware), hardware.processing_elements[0]
        self.memories = {
            element.name: sorted(hardware.memories_of(element), key=partial(_bandwidth, element), reverse=True)
            for element in hardware.processing_elements
        }
        self.elements = [first, *filter(self._reaches_its_memories, hardware.processing_elements[1:])]
        self.teams = _teams(self.elements)
        own = self.memories[first.name]
        sharing = [found for e in self.elements if {*own} & {*(found := self.memories[e.name])}]
        self._common = [memory for memory in own if all(memory in found for found in sharing)] or own
        strangers = [e for e in self.elements if not {*self._common} <= {*self.memories[e.name]}]
        self._cut_off = {e.name for e in strangers if not self.network.route(e, first)}
        self._through = first.name if len(self._cut_off) < len(strangers) else None
        self._home, self._shared_home = cache(self._home_of), cache(Home)

        most = (
            len(self.elements),
            max(e.config.sram_bytes for e in self.elements),
            max(map(len, self.memories.values())),
        )
        self.counts, self.rooms, self.channels = ladder(most[0], 4), ladder(most[1], 2, 1024), ladder(most[2], 4)
        """The numbers of elements, bytes of SRAM and memories that a plan may be made for."""

    def can_run(self, element: Element, job: Job) -> bool:
        return element.name not in self._cut_off or not any(value.is_passed_on for value in job.values)

    def home(self, value: Value, element: Element, channels: int) -> Home:
        return self._home(None if value.is_passed_on else element.name, channels)

    def common_home(self, channels: int) -> Home:
        return self._home(None, channels)

    def can_exchange(self, element: Element) -> bool:
        return element.name not in self._cut_off

    def supply(self, elements: list[Element], channels: int) -> float:
        """The bytes a tick that these elements can draw from their memories together."""
        users: dict[str, tuple[Element, Memory]] = {}
        for element in elements:
            users = {memory.name: (element, memory) for memory in self.memories[element.name][:channels]} | users
        return sum(self.network.supply(*pair) for pair in users.values())

    def _home_of(self, element: str | None, channels: int) -> Home:
        if element is None:
            return self._shared_home(tuple(self._common[:channels]), self._through)
        return self._shared_home(tuple(self.memories[element][:channels]), None)

    def _reaches_its_memories(self, element: Element) -> bool:
        memories = self.memories[element.name]
        return bool(memories) and all(self.network.route(element, memory) for memory in memories)
