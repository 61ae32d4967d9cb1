"""A lowered program: kernel calls inside native loops and branches.

Lowering leaves each call as a `LoopNest`. Scheduling turns every one of those into a `Call`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from rillet.codegen.ir.buffers import Buffer, Either, Growing, Persistent, Temporary, View, Weights
from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.kernel import Kernel
from rillet.codegen.ir.nests import LoopNest
from rillet.codegen.ir.tiling import Schedule
from rillet.graph import Dim, Fact, Guard, Node, Pulsing, Shape, dims
from rillet.graph.native import CFunction
from rillet.target.abi import StateBlock
from rillet.target.processors import Target

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Call:
    """One use of a kernel, with its schedule."""

    kernel: Kernel
    schedule: Schedule
    views: tuple[View, ...]
    """Where each of the kernel's accesses starts."""
    sizes: Shape
    """The values of the kernel's parameters."""
    scalars: View | None
    merged_axes: tuple[tuple[int, ...], ...]
    """For each of the kernel's axes, the axes of the views that it steps through."""
    origins: tuple[str, ...]
    """The nodes that it computes."""
    indexing_origins: tuple[str, ...]
    """The node behind each of the kernel's subscripts."""

    @property
    def work(self) -> Dim:
        """Points in the loop space."""
        values = dict(zip(self.kernel.parameters, self.sizes, strict=True))
        return dims.product(dims.substitute(size, values) for size in self.kernel.sizes)

    def arguments(self, address: Callable[[View], T], size: Callable[[Dim], T]) -> list[T]:
        """Those of the kernel's function. One with subscripts also takes the place to report a fault."""
        return [*map(address, self.views), *map(size, self.sizes), *([address(self.scalars)] if self.scalars else [])]


@dataclass(frozen=True, eq=False)
class Bind:
    """Symbols get their values, from an int64 scalar or else from the frame, where earlier steps have put them."""

    symbols: tuple[str, ...]
    source: View | None
    guards: tuple[Guard, ...]
    """Those that can be checked from here on."""


@dataclass(frozen=True, eq=False)
class Assign:
    """Put a symbol's value in the frame, for a `Bind` or for the caller."""

    symbol: str
    value: Dim


@dataclass(frozen=True, eq=False)
class Reserve:
    """Make the storage hold at least so many bytes, and keep what is in it."""

    storage: Growing
    bytes: Dim


@dataclass(frozen=True, eq=False)
class NextSeed:
    """Write 64 new random bits."""

    target: View


@dataclass(frozen=True, eq=False)
class HostRun:
    """Evaluate a node in NumPy. Its results wait for a `HostFetch`, since their sizes may be news."""

    node: Node[Any]
    views: tuple[View, ...]


@dataclass(frozen=True, eq=False)
class HostFetch:
    views: tuple[View, ...]


@dataclass(frozen=True, eq=False)
class NativeCall:
    """Call a node's C function. Every view is dense and row-major."""

    node: Node[Any]
    body: CFunction
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    counter: str
    count: Dim
    body: list[Step]
    indices: dict[str, Dim] = field(default_factory=dict)
    """Further symbols that each trip works out from its counter, in this order."""
    private: tuple[Temporary, ...] = ()
    """If there are any, threads share out the trips. Each of these buffers then has room for a copy for each thread."""


@dataclass(frozen=True, eq=False)
class While:
    condition: View
    body: list[Step]


@dataclass(frozen=True, eq=False)
class Branch:
    condition: View
    then: list[Step]
    otherwise: list[Step]
    results: tuple[Either, ...] = ()
    """The buffers that lie wherever the arm that was taken has put them."""
    node: Node[Any] | None = None
    """The `If`, from which an estimate may tell the arm that is taken."""


@dataclass(frozen=True, eq=False)
class Fence:
    """No step may be moved across it, since the next one overwrites what earlier ones read."""


@dataclass(frozen=True, eq=False)
class Return:
    """End the call, with success."""


Step: TypeAlias = (
    LoopNest
    | Call
    | Bind
    | Assign
    | Reserve
    | NextSeed
    | HostRun
    | HostFetch
    | NativeCall
    | Repeat
    | While
    | Branch
    | Fence
    | Return
)


class SettingsBlock(NamedTuple):
    bytes: Dim
    packed: dict[Weights, Persistent]
    """Where the weights lie that stand for settings."""


@dataclass(frozen=True)
class LoweredProgram:
    """One call of a model. Its arguments are the inputs that are no settings, then the outputs that are not `late`."""

    steps: list[Step]
    target: Target
    hint: SizeHints
    inputs: dict[str, Fact]
    outputs: dict[str, Fact]
    late: dict[int, View]
    """Outputs whose size only the run decides, by position. They are left in the arena."""
    symbols: frozenset[str]
    """Those that the caller gives, which are mostly what the inputs' shapes settle."""
    guards: tuple[Guard, ...]
    """On those symbols alone, which the caller checks."""
    state: StateBlock
    pulsing: Pulsing | None
    pinned: frozenset[Buffer]
    """Buffers that cross the edge of the program or of a body, and so must exist whole."""
    journal: tuple[View, ...]
    """What undoing the call takes. Like the late outputs, it outlives the call."""
    arrays: int
    """How many the caller gives."""
    settings: SettingsBlock | None = None
    """If this is a setter, what it fills."""

    def with_blocks(self, rewrite: Callable[[list[Step]], list[Step]]) -> LoweredProgram:
        """With each straight run of steps rewritten, inner ones first."""

        def block(steps: list[Step]) -> list[Step]:
            runs = itertools.groupby(map(inside, steps), lambda step: isinstance(step, Fence))
            return [step for is_fence, run in runs for step in (run if is_fence else rewrite([*run]))]

        def inside(step: Step) -> Step:
            if isinstance(step, Branch):
                return replace(step, then=block(step.then), otherwise=block(step.otherwise))
            return replace(step, body=block(step.body)) if isinstance(step, Repeat | While) else step

        return replace(self, steps=block(self.steps))


def views_of(step: Step) -> Sequence[View]:
    """What the step itself touches, leaving out the steps inside it."""
    match step:
        case LoopNest(views=views, scalars=scalars) | Call(views=views, scalars=scalars):
            return (*views, scalars) if scalars else views
        case HostRun(views=views) | HostFetch(views):
            return views
        case NativeCall(inputs=inputs, outputs=outputs):
            return inputs + outputs
        case Bind(source=View() as view) | NextSeed(view) | While(view) | Branch(view):
            return (view,)
    return ()


def steps_in(step: Step) -> list[Step]:
    match step:
        case Repeat(body=body) | While(body=body):
            return body
        case Branch(_, then, otherwise):
            return then + otherwise
    return []


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from walk(steps_in(step))
