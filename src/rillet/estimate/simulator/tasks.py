"""A timetable's nodes as tasks for a platform, each small enough for its element's SRAM."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rillet.estimate.boxes import Box, Sizes, grid, refinements
from rillet.estimate.hardware import DataType, Element, Hardware, MachineOps
from rillet.estimate.simulator.operators import Custom
from rillet.estimate.simulator.timetable import Access, Compute, Operand, Wiring
from rillet.graph import Error

MOST_TASKS = 200_000


@dataclass(frozen=True, eq=False)
class Task:
    node: Compute | Access
    element: Element
    inputs: list[Operand]
    outputs: list[Operand]
    ops: MachineOps
    ticks: float
    """Of computing, for one trip."""

    @property
    def repeat(self) -> int:
        return self.node.repeat if isinstance(self.node, Compute) else 1


def room_in(element: Element) -> float:
    """A CPU works from its caches, so anything fits."""
    return math.inf if element.config.core else element.config.sram_bytes


def working_set(operands: list[Operand]) -> int:
    return sum({(x.tensor.id, x.box): x.bytes for x in operands}.values())


def cannot_fit(name: str, needed: int, element: Element, cause: str) -> Error:
    return Error(
        f'"{name}" cannot fit: its working set is {needed:,} bytes {cause}, but the SRAM of "{element.name}" holds '
        f"{element.config.sram_bytes:,}. Raise sram_bytes, or make its tensors smaller."
    )


def require_few(count: int, name: str) -> None:
    if count > MOST_TASKS:
        raise Error(
            f'by "{name}" the schedule has {count:,} tasks, and the most that rillet simulates is {MOST_TASKS:,}. '
            "Raise sram_bytes, or use smaller sizes."
        )


def tasks_of(node: Compute | Access, wiring: Wiring, hardware: Hardware) -> list[Task]:
    element: Element | None = hardware.devices.get(("pe", node.pe))
    if element is None:
        names = ", ".join(found.name for found in hardware.processing_elements) or "none"
        raise Error(f'"{node.id}" runs on "{node.pe}", which the platform lacks. Its elements are: {names}.')
    inputs, outputs = wiring.inputs[node.id], wiring.outputs[node.id]
    if isinstance(node, Access):
        return [Task(node, element, inputs, outputs, MachineOps(), 0)]
    dtype: DataType = next((x.tensor.config.dtype for x in inputs + outputs), "fp32")

    def task(inputs: list[Operand], outputs: list[Operand], ops: MachineOps) -> Task:
        if element.config.core and node.core_ticks is not None:
            return Task(node, element, inputs, outputs, ops, node.core_ticks)
        return Task(node, element, inputs, outputs, ops, element.compute_ticks(ops, dtype))

    operator, room = node.operator, room_in(element)
    if isinstance(operator, Custom):
        if (needed := working_set(inputs + outputs)) > room:
            raise cannot_fit(node.id, needed, element, "and a custom operator is never split")
        return [task(inputs, outputs, operator.machine_ops)]
    shapes, shape = [x.box.shape for x in inputs], outputs[0].box.shape

    def task_for(box: Box) -> Task:
        piece = operator.piece(shapes, box)
        views = [Operand(x.tensor, view.inside(x.box)) for x, view in zip(inputs, piece.inputs, strict=True)]
        return task(views, [Operand(x.tensor, box.inside(x.box)) for x in outputs], piece.ops)

    def weigh(piece: Sizes) -> int:
        """In the middle, where it has a halo on both sides."""
        found = task_for(Box(tuple((size - count) // 2 for size, count in zip(shape, piece, strict=True)), piece))
        return working_set(found.inputs + found.outputs)

    if working_set(inputs + outputs) <= room:
        return [task(inputs, outputs, operator.machine_ops(shapes, Box.whole(shape)))]
    for counts, needed in refinements(shape, range(len(shape)), weigh):  # noqa: B007
        if needed <= room:
            break
    else:
        raise cannot_fit(node.id, needed, element, "for a single result")
    require_few(math.prod(counts), node.id)
    return [task_for(box) for box in grid(shape, counts)]
