"""The contract between generated code and its caller: `int64 run(void **arrays, int64 *frame)`."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cached_property
from typing import Any

from rillet.graph import Array, Dim, DType, Fact, Guard, Node, Pulsing, Shape, dims
from rillet.graph.native import CFunction

ENTRY = "run"
SETTER = "set"
"""A second function of that form. Its arrays are the settings, and it does the work that depends on those alone."""
SLOT_BYTES = 8
SLACK = 64
"""Bytes that may be read past the end of a temporary, a state or a constant, so that a last vector needs no mask."""
TICK = "#tick"
"""The symbol that counts a stream's pulses. It says where in its ring, or in which of its two slots, a state is."""
PULSES = "#pulses"
"""The symbol for how many pulses one call runs. The caller's arrays hold them all."""
SLOT = "#slot"
"""The symbol for which of its three slots a state is in, if a step takes any number of pulses."""
ROOM = "#room"
"""The symbol for how many positions each growing cache has memory for."""
WRITTEN = "#written"
"""The symbol that counts the updates in place that the last call made to the state. A call of no pulses undoes them."""
OVERLAP = -1
"""What the bridge from Python gives in place of a `Status` if it ran nothing because arrays share memory."""


class Frame(IntEnum):
    """Slots of the frame. The values of symbols follow them."""

    FUNCTION = 0
    WEIGHTS = auto()
    """The block of constants. It begins with the addresses of the weights that are shared."""
    ARENA = auto()
    CAPACITY = auto()
    USED = auto()
    """The most of the arena that any run has needed since the caller zeroed this."""
    STATE = auto()
    SETTINGS = auto()
    """The memory that the setter fills."""
    POOL = auto()
    HOST = auto()
    """`int64 host(int64 step, void **arrays, void *data)`, which returns non-zero on failure."""
    HOST_DATA = auto()
    POLL = auto()
    """`int64 poll()`, which a long loop calls now and then. It returns non-zero to stop the run. May be null."""
    ENTROPY = auto()
    DETAIL = auto()
    """More about the status: the bytes or positions needed, or the number of the guard or of the kernel call."""
    FAULT = auto()
    FAULT_INDEX = auto()
    FAULT_LENGTH = auto()
    SYMBOLS = auto()


class Status(IntEnum):
    DONE = 0
    NEEDS_MEMORY = auto()
    TOO_LARGE = auto()
    GUARD_FAILED = auto()
    BAD_INDEX = auto()
    HOST_FAILED = auto()
    INTERRUPTED = auto()
    NEEDS_ROOM = auto()


class Pool(IntEnum):
    """Slots of the words that a caller and its workers share. Those written often have a cache line each."""

    UNCLAIMED = 0
    """The first unclaimed part in the low half, and the end of them in the high half."""
    TASK = 1
    ARGUMENTS = 2
    PARTS = 3
    FLOAT_MODE = 4
    """The caller's, in which workers run their parts too."""
    FINISHED = 8
    RUNNING = 16
    """Non-zero while a program uses the pool, so that workers stay awake and other programs keep out."""
    SIZE = 24


@dataclass(frozen=True)
class Layout:
    """How a tensor lies in memory. Strides count elements."""

    dtype: DType
    shape: Shape
    strides: Shape
    start: Dim = 0
    """For a state, the byte of the stream's memory at which it begins."""


@dataclass(frozen=True)
class StateBlock:
    """The memory of one stream."""

    bytes: Dim
    layouts: dict[str, Layout]
    """Where each state is between calls."""
    initial: dict[str, Array]
    """Of the states that do not start as zeros."""
    kept: tuple[str, ...]
    """The symbols of the layouts that a stream keeps for itself, and gives to each call."""
    growing: tuple[str, ...]
    """Those of them that a call changes. It leaves each one's next value in `next_size`."""
    unset: Dim
    """The first bytes, which hold the caches. They start empty, so nothing need clear them."""
    replaced: tuple[str, ...]
    """The states whose earlier values a call does not keep, so that the stream cannot go back to those."""
    is_journalled: bool
    """Whether a call overwrites parts of a state, which only a call of no pulses puts back."""
    undoable: int
    """The most pulses that a call can run and still keep the state that it began with."""

    @property
    def own_symbols(self) -> tuple[str, ...]:
        """Those whose values come from the stream, and not from the feeds."""
        return (*self.kept, ROOM) if self.growing else self.kept

    @cached_property
    def shaping(self) -> frozenset[str]:
        """The symbols that decide where the states lie."""
        sizes = (size for layout in self.layouts.values() for size in layout.shape)
        return dims.symbols_of(self.bytes, *sizes).difference(self.growing)


@dataclass(frozen=True)
class HostCall:
    """A call back to Python. It runs `node` on these tensors or, with no node, writes the last results to them."""

    node: Node[Any] | None
    layouts: tuple[Layout, ...]


@dataclass
class Tables:
    """What the numbers in a frame stand for."""

    symbols: dict[str, int] = field(default_factory=dict)
    """The frame slot of each."""
    guards: list[Guard] = field(default_factory=list)
    indexing_origins: list[tuple[str, ...]] = field(default_factory=list)
    host_calls: list[HostCall] = field(default_factory=list)
    c_functions: list[CFunction] = field(default_factory=list)
    """Those that the code calls. It holds their addresses, so this keeps them alive and the code out of the cache."""

    def slot_of(self, symbol: str) -> int:
        return self.symbols.setdefault(symbol, Frame.SYMBOLS + len(self.symbols))


@dataclass(frozen=True)
class Interface:
    """All that a caller must know. A call's arrays are the inputs but `settings`, then the outputs but `late` ones."""

    inputs: dict[str, Fact]
    outputs: dict[str, Fact]
    late: dict[int, Layout]
    """Outputs whose size only the run decides, by position. They are left in the arena."""
    guards: tuple[Guard, ...]
    """Those that the inputs' shapes settle."""
    tables: Tables
    threads: int
    """How many can share a run. 1 if no kernel is worth cutting."""
    state: StateBlock
    pulsing: Pulsing | None
    settings: tuple[str, ...]
    """The inputs that go to the setter."""
    settings_bytes: Dim
    may_restart: bool
    """Whether a call can find the arena too small after it has begun its work."""

    @property
    def arrays(self) -> int:
        return len(self.inputs) - len(self.settings) + len(self.outputs) - len(self.late)

    @property
    def host_nodes(self) -> list[Node[Any]]:
        return [call.node for call in self.tables.host_calls if call.node]


def late_address(output: int) -> str:
    """The pseudo-symbol that holds the address of an output whose size only the run decides."""
    return f"#address{output}"


def next_size(symbol: str) -> str:
    """The pseudo-symbol that holds a cache's length after the call."""
    return f"#next {symbol}"


def timer_of(call: int) -> tuple[str, str]:
    """The pseudo-symbols that add up the clock ticks of a timed kernel call, and how often it ran."""
    return f"#ticks{call}", f"#runs{call}"
