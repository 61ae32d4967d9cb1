"""What a simulation found."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rillet.estimate.boxes import Sizes
from rillet.estimate.documents import FORMAT, FilePath, write_text
from rillet.estimate.hardware import Hardware
from rillet.estimate.simulator import pages
from rillet.estimate.simulator.engine import Record, Run, simulate
from rillet.estimate.simulator.operators import Custom
from rillet.estimate.simulator.pages import NodeEstimate, Span
from rillet.estimate.simulator.timetable import Compute, Operand, Timetable


class TensorView(NamedTuple):
    tensor: str
    """Its id in the timetable."""
    dtype: str
    offsets: Sizes
    shape: Sizes


@dataclass(frozen=True)
class TaskEstimate:
    """One piece of a kernel, on one element. Its phases are pairs of ticks."""

    id: str
    origins: tuple[str, ...]
    element: str
    inputs: tuple[TensorView, ...]
    outputs: tuple[TensorView, ...]
    machine_ops: dict[str, int]
    """For one of the `repeat` trips of a loop that it stands for."""
    repeat: int
    load: tuple[float, float]
    compute: tuple[float, float]
    store: tuple[float, float]


class Estimate:
    """The time of one run, or of one step of a model with state."""

    def __init__(
        self,
        timetable: Timetable,
        hardware: Hardware,
        kernels: Mapping[str, tuple[str, ...]] | None = None,
        unknown: tuple[str, ...] = (),
        *,
        is_pulse: bool = False,
        run: Run | None = None,
    ) -> None:
        self._timetable, self._hardware = timetable, hardware
        self._records, end = run or simulate(timetable, hardware)
        self._origins = {r: (kernels or {}).get(r.task.node.id) or _names(r) for r in self._records}
        tasks = [record.task for record in self._records]
        self.ticks: int = math.ceil(round(end, 6))
        self.seconds: float = self.ticks / hardware.clock_ghz / 1e9
        self.seconds_per_pulse: float | None = self.seconds if is_pulse else None
        self.compute_ticks: int = round(sum(task.ticks * task.repeat for task in tasks))
        """Summed over the elements."""
        self.machine_ops: dict[str, int] = {
            kind: sum(getattr(task.ops, kind) * task.repeat for task in tasks) for kind in ("adds", "muls", "compares")
        }
        self.unknown = unknown
        """The nodes whose cost is not known. With any, the time is only a lower bound."""
        self.utilisation: dict[str, float] = {element.name: 0 for element in hardware.processing_elements}
        """The share of the time in which each element computes."""
        for task in tasks:
            self.utilisation[task.element.name] += task.ticks * task.repeat / max(self.ticks, 1)
        self.nodes: list[NodeEstimate] = self._summarise()

    def __repr__(self) -> str:
        return f"<estimate {'at least ' * bool(self.unknown)}{self.ticks:,} ticks, {self.seconds:.3g} s>"

    @cached_property
    def tasks(self) -> list[TaskEstimate]:
        """In the order in which they end."""
        return [_task(record, origins) for record, origins in self._origins.items()]

    def _summarise(self) -> list[NodeEstimate]:
        groups: dict[tuple[str, ...], list[Record]] = defaultdict(list)
        shares: dict[tuple[str, ...], float] = defaultdict(float)
        clock = min((record.load[0] for record in self._records), default=0)
        for record, origins in self._origins.items():
            groups[origins].append(record)
            shares[origins], clock = shares[origins] + record.store[1] - clock, record.store[1]
        return [self._node(origins, records, shares[origins]) for origins, records in groups.items()]

    def _node(self, origins: tuple[str, ...], records: list[Record], ticks: float) -> NodeEstimate:
        tasks = [record.task for record in records]
        computing = [task for task in tasks if isinstance(task.node, Compute)]
        spent = {
            "compute": sum(task.ticks * task.repeat for task in tasks),
            "transfer": _transfer_ticks(records),
            "overhead": sum(task.element.config.kernel_overhead_ticks * task.repeat for task in computing),
        }
        return NodeEstimate(
            " + ".join(origins),
            origins,
            ticks,
            spent["compute"],
            spent["transfer"],
            sum(task.ops.flops * task.repeat for task in tasks),
            round(sum(record.bytes for record in records)),
            "unknown" if origins[0] in self.unknown else max(spent, key=spent.__getitem__),
            tuple(dict.fromkeys(task.element.name for task in tasks)),
        )

    def as_json(self) -> dict[str, Any]:
        names = "ticks", "compute_ticks", "seconds", "seconds_per_pulse", "machine_ops", "utilisation", "unknown"
        return {"format": FORMAT, **{n: getattr(self, n) for n in names}, "nodes": list(map(vars, self.nodes))}

    def save_timetable(self, path: FilePath) -> None:
        """The schedule, in GWR's format."""
        self._timetable.save(path)

    def save_trace(self, path: FilePath) -> None:
        """The timeline, as Chrome trace events, which Perfetto opens."""
        write_text(path, json.dumps(pages.trace(self._spans(), self._hardware)))

    def save_html(self, path: FilePath) -> None:
        """One self-contained page with the timeline, a roofline plot and the table."""
        write_text(path, pages.page(self, self._spans(), self._hardware))

    def _spans(self) -> list[Span]:
        return [
            Span(record.task.element.name, kind, " + ".join(origins), *phase)
            for record, origins in self._origins.items()
            for kind, phase in (("transfer", record.load), ("compute", record.compute), ("transfer", record.store))
            if phase[1] > phase[0]
        ]


def _task(record: Record, origins: tuple[str, ...]) -> TaskEstimate:
    def views(operands: list[Operand]) -> tuple[TensorView, ...]:
        return tuple(TensorView(tensor.id, tensor.config.dtype, *box) for tensor, box in operands)

    task, phases = record.task, (record.load, record.compute, record.store)
    sides = views(task.inputs), views(task.outputs)
    return TaskEstimate(task.node.id, origins, task.element.name, *sides, task.ops.model_dump(), task.repeat, *phases)


def _names(record: Record) -> tuple[str, ...]:
    node = record.task.node
    operator = node.operator if isinstance(node, Compute) else None
    return (operator.name or node.id if isinstance(operator, Custom) else node.id,)


def _transfer_ticks(records: Iterable[Record]) -> float:
    """Summed over the elements. Two transfers of one element that overlap count once."""
    total, clocks = 0.0, defaultdict[str, float](float)
    for start, end, name in sorted((*phase, r.task.element.name) for r in records for phase in (r.load, r.store)):
        total, clocks[name] = total + max(0, end - max(start, clocks[name])), max(clocks[name], end)
    return total
