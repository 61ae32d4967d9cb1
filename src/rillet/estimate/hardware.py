"""A platform file: GWR's format, and the keys that rillet adds to it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from rillet.estimate.documents import (
    Address,
    Bytes,
    Count,
    Document,
    Mistake,
    Number,
    Positive,
    Section,
    Speed,
    Ticks,
    require_distinct,
)
from rillet.graph import DType, Error, is_float

DataType: TypeAlias = Literal["fp32", "bf16", "fp16", "fp8", "fp4", "int64", "int32", "int16", "int8", "int4"]
CallKind: TypeAlias = Literal["run", "step"]
Factor: TypeAlias = Annotated[Number, Field(ge=0, le=10)]

_PORT = re.compile(r"(pe|mem)\.(.+)|cache\.(.+?)(?:\.(dev|mem))?|fabric\.(.+)@\( *(\d+) *, *(\d+) *\)(?:\.(\d+))?")

_FLOATS: dict[int, DataType] = {1: "fp8", 2: "fp16", 4: "fp32"}
_INTEGERS: dict[int, DataType] = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


def data_type(dtype: DType) -> DataType:
    """Where GWR has no name for it, one of the same width."""
    if dtype.name == "bfloat16":
        return "bf16"
    return (_FLOATS if is_float(dtype) else _INTEGERS).get(dtype.itemsize, "int64")


class MachineOps(Section):
    adds: Count = 0
    muls: Count = 0
    compares: Count = 0

    @property
    def flops(self) -> int:
        return self.adds + self.muls + self.compares


class Rates(Section):
    adds_per_tick: Number | None = None
    muls_per_tick: Number | None = None
    compares_per_tick: Number | None = None


class FunctionTicks(Section):
    ticks: Ticks
    latency_ticks: Ticks


class Core(Section):
    """A CPU that runs rillet's generated code. Each figure is for one instruction on a whole vector."""

    isa: Literal["avx512", "avx2", "sse2", "neon"]
    dot_product: bool = False
    load_ticks: Ticks = 0.5
    store_ticks: Ticks = 1
    unaligned_load_ticks: Ticks = 1
    unaligned_store_ticks: Ticks = 2
    lane_load_ticks: Ticks = 1
    lane_store_ticks: Ticks = 1
    latency_ticks: Ticks = 4
    loop_ticks: Ticks = 2
    fetch_ticks: Ticks = 0.5
    """For an instruction that comes from the second-level cache."""
    handover_ticks: Ticks = 0
    """From one kernel's store of a result to the next one's use of it."""
    fork_ticks: Ticks = 1000
    """For each thread of a kernel that threads share, to hear of the work and to report its end."""
    exposed_loads: Factor = 0.25
    """How much a loop's arithmetic and its loads get in each other's way. See `overlapped`."""
    exposed_far_loads: Factor = 0.5
    """The same where a matrix product reads a panel again and again from the second-level cache."""
    exposed_transfers: Factor = 0.5
    """The same for a kernel's instructions and its cache misses."""
    functions: dict[str, FunctionTicks] = Field(default_factory=dict)


def overlapped(a: float, b: float, exposed: float) -> float:
    """The time of two things done at once. Where they are equal it is `1 + exposed` times one; a small one hides."""
    return max(a, b) + (exposed * min(a, b) ** 2 / max(a, b) if a and b else 0)


class ElementConfig(Section):
    adds_per_tick: Number = 16
    muls_per_tick: Number = 4
    compares_per_tick: Number = 16
    sram_bytes: Bytes = 1 << 20
    num_active_requests: Positive = 8
    lsu_access_bytes: Bytes = 32
    overhead_size_bytes: Address = 8
    # rillet's additions
    fused_multiply_add: bool = False
    rates: dict[DataType, Rates] = Field(default_factory=dict)
    kernel_overhead_ticks: Ticks = 0
    core: Core | None = None


class Element(Section):
    name: str
    memory_map: str
    config: ElementConfig = ElementConfig()

    def rate(self, kind: str, dtype: DataType = "fp32") -> float:
        key = f"{kind}_per_tick"
        special = getattr(self.config.rates.get(dtype), key, None)
        rate: float = getattr(self.config, key) if special is None else special
        if not 0 < rate < math.inf:
            raise Error(f'"{self.name}" cannot do {kind}: its {key} is {rate:g}. Make that positive and finite.')
        return rate

    def compute_ticks(self, ops: MachineOps, dtype: DataType = "fp32") -> int:
        adds = max(ops.adds - ops.muls, 0) if self.config.fused_multiply_add else ops.adds
        counts = {"adds": adds, "muls": ops.muls, "compares": ops.compares}
        return sum(math.ceil(count / self.rate(kind, dtype)) for kind, count in counts.items() if count)

    def ticks_for(self, counts: Mapping[str, int], dtype: DType) -> int:
        return self.compute_ticks(MachineOps(**counts), data_type(dtype))


class Device(Section):
    name: str


class MemoryMap(Section):
    name: str
    devices: list[Device]


class CacheConfig(Section):
    bw_bytes_per_cycle: Speed = 32
    line_size_bytes: Bytes = 32
    num_ways: Positive = 4
    num_sets: Positive = 128
    delay_ticks: Ticks = 20
    write_bytes_per_cycle: Speed | None = None

    @property
    def bytes(self) -> int:
        return self.line_size_bytes * self.num_ways * self.num_sets


class Cache(Section):
    name: str
    config: CacheConfig = CacheConfig()


class Fabric(Section):
    name: str
    kind: Literal["functional", "routed"]
    columns: Positive
    rows: Positive
    fabric_ports_per_node: Positive = 1
    ticks_per_hop: Ticks = 2
    ticks_overhead: Ticks = 10
    rx_buffer_bytes: Bytes = 256
    tx_buffer_bytes: Bytes = 256
    port_bits_per_tick: Speed = 256
    routing: Literal["column-first", "row-first"] = "column-first"


class Memory(Section):
    name: str
    kind: Literal["hbm", "ddr"]
    base_address: Address
    capacity_bytes: Bytes
    bw_bytes_per_cycle: Speed = 32
    delay_ticks: Ticks = 10
    write_bytes_per_cycle: Speed | None = None

    @property
    def end(self) -> int:
        return self.base_address + self.capacity_bytes


class Connection(Section):
    connect: tuple[str, str]


class CallOverhead(Section):
    ticks: Ticks = 0
    ticks_per_array: Ticks = 0


class Port(NamedTuple):
    kind: str
    name: str
    side: str = ""
    """Of a cache."""
    place: tuple[int, ...] = ()
    """In a fabric: the column, the row and the port."""


class Hardware(Document):
    what = "platform"

    description: Annotated[str, BeforeValidator(lambda text: "" if text is None else text)] = ""
    clock_ghz: Speed = 1
    call_overheads: dict[CallKind, CallOverhead] = Field(default_factory=dict)
    defaults: Any = Field(None, exclude=True)
    memory_maps: list[MemoryMap]
    processing_elements: list[Element] = Field(default_factory=list)
    caches: list[Cache] = Field(default_factory=list)
    fabrics: list[Fabric] = Field(default_factory=list)
    memories: list[Memory] = Field(default_factory=list)
    connections: list[Connection] = Field(default_factory=list)

    @cached_property
    def devices(self) -> dict[tuple[str, str], Any]:
        kinds = {"pe": self.processing_elements, "cache": self.caches, "fabric": self.fabrics, "mem": self.memories}
        return {(kind, device.name): device for kind, found in kinds.items() for device in found}  # type: ignore[attr-defined]

    @cached_property
    def peers(self) -> dict[Port, Port]:
        """What each port is connected to."""
        peers: dict[Port, Port] = {}
        for i, connection in enumerate(self.connections):
            a, b = (self._port(text, ("connections", i, "connect", j)) for j, text in enumerate(connection.connect))
            a, b = (
                _sided(a, "dev" if b.kind == "pe" else "mem"),
                _sided(b, "dev" if a.kind in ("pe", "cache") else "mem"),
            )
            for j, (port, peer) in enumerate([(a, b), (b, a)]):
                if port in peers:
                    raise Mistake(("connections", i, "connect", j), f'"{connection.connect[j]}" is connected twice')
                peers[port] = peer
        return peers

    def memories_of(self, element: Element) -> list[Memory]:
        (found,) = (found for found in self.memory_maps if found.name == element.memory_map)
        return [self.devices["mem", device.name] for device in found.devices]

    def _port(self, text: str, field: tuple[str | int, ...]) -> Port:
        if not (found := _PORT.fullmatch(text)):
            raise Mistake(field, f'"{text}" is not pe.NAME, mem.NAME, cache.NAME[.dev|.mem] or fabric.NAME@(col,row)')
        kind, name, cache, side, fabric, *place = found.groups("")
        port = Port(kind, name) if kind else Port("cache", cache, side)
        if fabric:
            port = Port("fabric", fabric, place=tuple(int(number or 0) for number in place))
        if (device := self.devices.get((port.kind, port.name))) is None:
            raise Mistake(field, f'there is no {port.kind} "{port.name}"')
        limits = (device.columns, device.rows, device.fabric_ports_per_node) if fabric else ()
        if any(number >= limit for number, limit in zip(port.place, limits, strict=True)):
            raise Mistake(field, f'"{text}" is outside the columns, rows and ports of its fabric, {limits}')
        return port

    @model_validator(mode="before")
    @classmethod
    def _refuse_clocks(cls, content: Any) -> Any:
        if isinstance(content, dict) and "clocks" in content:
            cause = "it is from a GWR later than 0f6635f, whose devices have clocks of their own, but rillet has one"
            raise Mistake(["clocks"], f"{cause}. Remove it and each device's clock, and give clock_ghz at the top")
        return content

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for section in ("memory_maps", "processing_elements", "caches", "fabrics", "memories"):
            require_distinct(section, "name", (device.name for device in getattr(self, section)))
        for i, memory_map in enumerate(self.memory_maps):
            mapped: list[Memory] = []
            for j, device in enumerate(memory_map.devices):
                field = "memory_maps", i, "devices", j
                if (memory := self.devices.get(("mem", device.name))) is None:
                    raise Mistake(field, f'there is no memory "{device.name}"')
                for other in mapped:
                    if memory.base_address < other.end and other.base_address < memory.end:
                        raise Mistake(field, f'the addresses of "{memory.name}" overlap those of "{other.name}"')
                mapped.append(memory)
        for i, element in enumerate(self.processing_elements):
            if all(found.name != element.memory_map for found in self.memory_maps):
                raise Mistake(("processing_elements", i, "memory_map"), f'there is no map "{element.memory_map}"')
        _ = self.peers
        return self


def _sided(port: Port, side: str) -> Port:
    return port._replace(side=port.side or side) if port.kind == "cache" else port
