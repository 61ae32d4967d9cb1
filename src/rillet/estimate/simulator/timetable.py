"""A timetable file: GWR's graph of tensors, computations and memory accesses, each on a named element."""

from __future__ import annotations

import graphlib
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import Discriminator, Field, Tag, model_validator

from rillet.estimate.boxes import Box
from rillet.estimate.documents import Address, Count, Document, Mistake, Positive, Section, Ticks, require_distinct
from rillet.estimate.hardware import CallKind, DataType
from rillet.estimate.simulator.operators import Add, Custom, Gemm, MaxPool, Operator

_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "fp4": 4} | {f"int{n}": n for n in (64, 32, 16, 8, 4)}


class View(Section):
    offsets: tuple[Count, ...]
    shape: tuple[Count, ...]


class Layout(Section):
    addr: Address
    dtype: DataType
    shape: tuple[Count, ...]

    def bytes_of(self, elements: int) -> int:
        return -(-elements * _BITS[self.dtype] // 8)

    @property
    def bytes(self) -> int:
        return self.bytes_of(math.prod(self.shape))


class Tensor(Section):
    id: str
    kind: Literal["tensor"]
    config: Layout
    constant: bool = False
    """rillet's addition: a copy in SRAM stays good from one run to the next."""
    through: str | None = None
    """rillet's addition: the element that passes it on, for those that do not map its memory."""


class Pooling(Section):
    maxpool: MaxPool


class Customised(Section):
    custom: Custom


def _operator_tag(op: Any) -> str:
    keys = op if isinstance(op, dict) else getattr(op, "__dict__", [op])
    return f"<{next(iter(keys), '')}>" if not isinstance(op, str) else "<plain>"


Operation: TypeAlias = Annotated[
    Annotated[Literal["add", "gemm"], Tag("<plain>")]
    | Annotated[Pooling, Tag("<maxpool>")]
    | Annotated[Customised, Tag("<custom>")],
    Discriminator(
        _operator_tag,
        custom_error_type="operator",
        custom_error_message="it should be add, gemm, {maxpool: ...} or {custom: ...}",
    ),
]


class Compute(Section):
    id: str
    kind: Literal["compute"]
    op: Operation
    pe: str
    input_views: list[View | None]
    output_views: list[View | None]
    # rillet's additions
    repeat: Positive = 1
    """It stands for this many trips of a loop."""
    backwards: bool = False
    """It reads its constants in the opposite order to the trip before."""
    core_ticks: Ticks | None = None
    """What its generated code takes, on an element that has a `core`."""

    @property
    def operator(self) -> Operator | Custom:
        if isinstance(self.op, str):
            return Add() if self.op == "add" else Gemm()
        return self.op.maxpool if isinstance(self.op, Pooling) else self.op.custom


class AccessConfig(Section):
    view: View | None = None


class Access(Section):
    id: str
    kind: Literal["memory"]
    op: Literal["load", "store"]
    pe: str
    config: AccessConfig = AccessConfig()


class Edge(Section):
    source: str = Field(alias="from")
    to: str
    kind: Literal["data", "control"]


class ModelCall(Section):
    kind: CallKind
    arrays: Count


class Operand(NamedTuple):
    tensor: Tensor
    box: Box

    @property
    def bytes(self) -> int:
        return self.tensor.config.bytes_of(self.box.size)


class Wiring(NamedTuple):
    """What the edges say, by the id of each node."""

    before: dict[str, set[str]]
    inputs: dict[str, list[Operand]]
    outputs: dict[str, list[Operand]]


_Ends: TypeAlias = list[tuple[int | None, Tensor]]


class Timetable(Document):
    what = "timetable"

    warm: bool = False
    """rillet's addition: the run that is timed follows another."""
    call: ModelCall | None = None
    """rillet's addition: the run begins with the platform's overhead for such a call."""
    nodes: list[Annotated[Tensor | Compute | Access, Field(discriminator="kind")]]
    edges: list[Edge] = Field(default_factory=list)

    @cached_property
    def wiring(self) -> Wiring:
        nodes = {node.id: node for node in self.nodes}
        wiring = Wiring({name: set() for name in nodes}, {}, {})
        reads: dict[str, _Ends] = defaultdict(list)
        writes: dict[str, _Ends] = defaultdict(list)

        def end(text: str, *field: str | int) -> tuple[Tensor | Compute | Access, int | None]:
            if text in nodes:
                return nodes[text], None
            name, _, port = text.rpartition(".")
            if name not in nodes or not port.isdecimal():
                raise Mistake(field, f'there is no node "{text}"')
            return nodes[name], int(port)

        for i, edge in enumerate(self.edges):
            (source, exit_port), (target, port) = end(edge.source, "edges", i, "from"), end(edge.to, "edges", i, "to")
            wiring.before[target.id].add(source.id)
            if edge.kind == "data" and isinstance(source, Tensor):
                reads[target.id].append((port, source))
            if edge.kind == "data" and isinstance(target, Tensor):
                writes[source.id].append((exit_port, target))
        for i, node in enumerate(self.nodes):
            if not isinstance(node, Tensor):
                try:
                    wiring.inputs[node.id], wiring.outputs[node.id] = _operands(node, reads[node.id], writes[node.id])
                except ValueError as error:
                    raise Mistake(("nodes", i), f'"{node.id}": {error}') from None
        return wiring

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        require_distinct("nodes", "id", (node.id for node in self.nodes))
        try:
            graphlib.TopologicalSorter(self.wiring.before).prepare()
        except graphlib.CycleError as error:
            raise Mistake(["edges"], "they form a cycle: " + " -> ".join(f'"{n}"' for n in error.args[1])) from None
        return self


def _operands(node: Compute | Access, reads: _Ends, writes: _Ends) -> tuple[list[Operand], list[Operand]]:
    if isinstance(node, Access):
        if node.op == "load":
            return _paired(reads, [node.config.view], "input"), []
        return [], _paired(writes, [node.config.view], "output")
    inputs, outputs = _paired(reads, node.input_views, "input"), _paired(writes, node.output_views, "output")
    if isinstance(operator := node.operator, Operator):
        operator.check([x.box.shape for x in inputs], [x.box.shape for x in outputs])
    return inputs, outputs


def _paired(ends: _Ends, views: Sequence[View | None], side: str) -> list[Operand]:
    """Each view with its tensor. Edges that name no port take the free ones in order."""
    if len(ends) != len(views):
        raise ValueError(f"it has {len(views)} {side} views, but data edges give it {len(ends)} {side} tensors")
    numbered = {port: tensor for port, tensor in ends if port is not None and port < len(views)}
    others = [tensor for port, tensor in reversed(ends) if port is None]
    if len(numbered) + len(others) != len(views):
        raise ValueError(f"its {side} ports must differ, and be from 0 to {len(views) - 1}")
    operands = []
    for port, view in enumerate(views):
        tensor = numbered.get(port) or others.pop()
        shape = tensor.config.shape
        box = Box(view.offsets, view.shape) if view else Box.whole(shape)
        has_rank = len(box.offsets) == len(box.shape) == len(shape)
        if not has_rank or any(first + count > size for first, count, size in zip(*box, shape, strict=True)):
            raise ValueError(
                f'the view of {list(box.shape)} at {list(box.offsets)} is outside "{tensor.id}", of {list(shape)}'
            )
        operands.append(Operand(tensor, box))
    return operands
