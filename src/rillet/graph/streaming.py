"""The description of a graph that carries state from call to call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from rillet.graph.dims import Dim, symbol
from rillet.graph.facts import Array
from rillet.graph.scope import Guard

POSITION = "position"
"""The state of a pulsed graph that counts its pulses so far, an int64 scalar."""
LENGTH = "length"
"""The state of a pulsed graph that is 0 until the end is known, and from then on 1 more than the clip's length."""
PEAKS = "peaks"
"""The state of a pulsed graph that checks a finite mask: running maxima, which no output depends on."""
PAST = "past."
"""It starts the names of a pulsed graph's states that hold all frames so far, each at its position in the clip."""
SETTING = "#setting."
"""It starts the names of a pool's tables that hold the inputs without time."""
ROWS = "#rows"
"""The symbol for how many streams a batched graph runs side by side."""
MOST_STEPS = 1 << 30
"""The largest `up_to` or `max_length`."""

_NO_LIMIT = (1 << 31) - 2  # exporters end a slice here to mean that it has no end


@dataclass(frozen=True, eq=False)
class State:
    """An input of a graph that the next call takes from an output."""

    name: str
    initial: Array | None = None
    """None is all zeros."""

    @property
    def input_name(self) -> str:
        return f"state.{self.name}"

    @property
    def output_name(self) -> str:
        return f"next.state.{self.name}"


@dataclass(frozen=True, eq=False)
class Cache(State):
    """A state with sizes that the stream keeps for itself, such as the length of a key-value cache."""

    axes: tuple[int, ...] = ()
    """Each has a symbol for its size. It starts as 0, and a call gives it the size of the state's output."""


@dataclass(frozen=True, eq=False)
class Table(State):
    """One state of all the streams of a pool. The pool fills it, and sees to it that a failed call loses nothing."""


@dataclass(frozen=True)
class Ring:
    """A history that a pool keeps in place, with `past` frames along `axis`, to which each pulse adds `frames`."""

    axis: int
    past: int
    frames: int

    @property
    def lap(self) -> int:
        return self.past + self.frames


@dataclass(frozen=True)
class Timeline:
    """How one input or output of a pulsed graph moves through its whole clip."""

    axis: int
    frames: int
    """How many frames each pulse holds."""
    delay: int
    """The frames of warm-up that come before the clip's first."""
    length: Dim
    """The frames in the whole clip, in terms of the pulsed symbol."""


@dataclass(frozen=True)
class Pulsing:
    """One call takes `size` steps of `symbol`. An input with no timeline is the same in every call."""

    symbol: str
    size: int
    inputs: Mapping[str, Timeline]
    outputs: Mapping[str, Timeline]
    guards: tuple[Guard, ...]
    """What the clip's length must satisfy. But for the `limit`, only the end of the stream can check that."""
    checked: tuple[Timeline, ...] = field(default=(), repr=False)
    """Inner tensors whose every frame a check must see, even if no output reads the last ones."""
    most: int | None = field(default=None, repr=False)
    """The most pulses in a step, if it takes any number. Arrays then hold them all along their time axes."""
    settling: int = field(default=0, repr=False)
    """How many pulses at the start of a clip must run one at a time, since they differ from the rest."""

    def why_no_latency(self, quoted: Callable[[str], str] = '"{}"'.format) -> str | None:
        """Why the stream cannot give one frame out for each frame in."""
        (first, rate), *others = (
            (name, x.frames) for lines in (self.inputs, self.outputs) for name, x in lines.items()
        )
        for name, frames in others:
            if frames != rate:
                return f"{quoted(name)} has {frames} frames for every {rate} of {quoted(first)}"
        return None

    @property
    def latency(self) -> int | None:
        """The frames by which outputs are late, when they come one for each frame in: a pulse must fill first."""
        late = (line.frames - 1 + line.delay for line in self.outputs.values())
        return None if self.why_no_latency() else max(late)

    @property
    def awaited(self) -> list[Timeline]:
        """A flush runs until all of these are complete."""
        return [*self.outputs.values(), *self.checked]

    @property
    def limit(self) -> Guard | None:
        return limit_among(self.guards, self.symbol)


def limit_among(guards: Iterable[Guard], name: str) -> Guard | None:
    """The strictest guard of the form `number >= name`. A clip that breaks it is refused before it ends."""
    upper = {g.left: g for g in guards if isinstance(g.left, int) and g.right == symbol(name) and not g.exact}
    return upper[min(upper)] if upper and min(upper) < _NO_LIMIT else None
