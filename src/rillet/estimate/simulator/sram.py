"""What the elements keep in SRAM between tasks, so that it need not come from memory again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rillet.estimate.hardware import Element
from rillet.estimate.simulator.timetable import Operand


@dataclass(eq=False)
class Copy:
    operand: Operand
    holder: Element
    is_only: bool
    """Whether it is a result that memory does not have."""
    times: int = 1
    """The trips of a loop that it stands for."""


class Residents:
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
