"""What a library's functions take, and how much room each argument needs."""

from __future__ import annotations

import itertools
import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from rillet.graph import CompileError, Dim, Fact, Graph, Pulsing, Shape, Timeline, dims
from rillet.graph.graph import kept_sizes
from rillet.ops import If
from rillet.target.abi import ROOM, Interface

_LONGEST_IDENTIFIER = 48
_LONG_CLIP = 1 << 20  # pulses, by which the start of a clip no longer bends any length


_LARGEST_BOUND = (1 << 31) - 1


class Bounds:
    """The user's `bounds`. An input's size goes by its symbol, and one that data decides by its node's name."""

    def __init__(self, graph: Graph, arguments: Sequence[str], stated: Mapping[str, int]) -> None:
        if not isinstance(stated, Mapping):
            raise CompileError(f'bounds must be a dict such as {{"T": 1000}}, not {stated!r}.')
        self._binders = {name: node.origin for node in graph.walk() for name in node.op.binds}
        arguments = list(dict.fromkeys([*arguments, *kept_sizes(graph)]))
        known = dict.fromkeys([*arguments, *([] if graph.pulsing else self._binders.values())])
        for name, bound in stated.items():
            if name not in known:
                listed = ", ".join(f'"{other}"' for other in known) or "nothing"
                raise CompileError(f'"{name}" is no size of this model. It takes bounds for {listed}.')
            if not isinstance(bound, numbers.Integral) or not 0 <= int(bound) <= _LARGEST_BOUND:
                raise CompileError(f'the bound of "{name}" must be a whole number from 0 to 2^31 - 1, not {bound!r}.')
        if missing := [name for name in arguments if name not in stated]:
            example = ", ".join(f'"{name}": ...' for name in missing)
            raise CompileError(
                "cannot export a model whose sizes have no limit: its memory is set aside ahead of any call. "
                f"Give bounds={{{example}}}, or load it with inputs={{...}} that fix those sizes."
            )
        keys = {name: name for name in arguments} | self._binders
        self.limits = {symbol: int(stated[key]) for symbol, key in keys.items() if key in stated}
        if growing := [name for name, size in kept_sizes(graph).items() if size != dims.symbol(name)]:
            self.limits |= dict.fromkeys([ROOM, *growing], max(self.limits[name] for name in growing))
        bodies = [graph, *(body for node in graph.walk() for body in node.op.nested_graphs.values())]
        for guard in (guard for body in bodies for guard in body.guards):  # the model may limit a size itself
            name, most = str(guard.right), dims.upper_bound(guard.left, frozenset(self.limits.items()))
            if most < math.inf and name in self._binders and guard.right == dims.symbol(name):
                self.limits.setdefault(name, int(most))
        self._limit_branches(graph)

    def _limit_branches(self, graph: Graph) -> None:
        """A size that a branch decides is at most the larger of what its arms give."""
        for node in graph.nodes:
            for body in node.op.nested_graphs.values():
                self._limit_branches(body)
            if isinstance(op := node.op, If):
                for fact, *ends in zip(op.results, op.then.outputs, op.otherwise.outputs, strict=True):
                    for dim, *sizes in zip(fact.shape, *(end.shape for end in ends), strict=True):
                        most = max(dims.upper_bound(size, frozenset(self.limits.items())) for size in sizes)
                        if str(dim) in op.varying and most < math.inf:
                            self.limits.setdefault(str(dim), int(most))

    def most(self, dim: Dim, further: Mapping[str, int] | None = None) -> int:
        """An upper bound, which is exact for a size that only grows with its symbols."""
        found = dims.upper_bound(dim, frozenset({**self.limits, **(further or {})}.items()))
        if found == math.inf:
            node = min(self._binders.get(name, name) for name in dims.symbols_of(dim) - self.limits.keys())
            raise CompileError(
                f'cannot export "{node}": it takes a size from the data, and memory is set aside ahead of any call. '
                f'Give the most that this size can be, as bounds={{"{node}": ...}}.'
            )
        return max(int(found), 0)

    def most_elements(self, shape: Sequence[Dim], further: Mapping[str, int] | None = None) -> int:
        return math.prod(self.most(dim, further) for dim in shape)


class Outcome(IntEnum):
    """What a call returns. Users' programs hold these numbers."""

    OK = 0
    TOO_LARGE = 1
    BAD_SIZES = 2
    BAD_INDEX = 3
    ENDED = 4
    UNSET = 5


MEANINGS = {
    Outcome.OK: "success",
    Outcome.TOO_LARGE: "a size is past its bound",
    Outcome.BAD_SIZES: "the sizes do not suit the model or the stream so far, or scores outweigh a finite mask",
    Outcome.BAD_INDEX: "an index in the data is out of range",
    Outcome.ENDED: "the stream has been flushed",
    Outcome.UNSET: "the settings have not been given",
}


@dataclass(frozen=True)
class Size:
    """A symbol of the inputs' shapes."""

    symbol: str
    word: str
    """Its name as part of an identifier."""
    bound: int

    @property
    def identifier(self) -> str:
        return f"n_{self.word}"


@dataclass(frozen=True)
class Tensor:
    side: Literal["in", "out"]
    name: str
    word: str
    fact: Fact
    room: int
    """The most elements in a run."""
    timeline: Timeline | None
    tail: int
    """The most elements in a flush."""
    is_late: bool
    """Whether the data decides its shape."""
    frame: int
    """The most elements in one frame."""

    @property
    def identifier(self) -> str:
        return f"{self.side}_{self.word}"

    @property
    def bytes(self) -> int:
        return self.room * self.fact.dtype.itemsize

    def bytes_for(self, frames: int) -> int:
        return self.frame * frames * self.fact.dtype.itemsize


class Signature:
    def __init__(
        self, name: str, interface: Interface, bounds: Bounds, symbols: list[str], settings: Sequence[str]
    ) -> None:
        self.name, self.pulsing, self.has_state = name, interface.pulsing, bool(interface.state.layouts)
        self.sizes = [Size(symbol, word, bounds.limits[symbol]) for symbol, word in _words(symbols).items()]
        self.most_steps = _most_steps(self.pulsing, bounds.limits) if self.pulsing else 0
        """In a flush."""
        self.room = bounds.limits.get(ROOM)
        """The most positions in a cache that grows, if there is one."""
        self.can_rewind = bool(interface.state.growing) and not interface.state.replaced
        self._bounds = bounds
        late = {name for i, name in enumerate(interface.outputs) if i in interface.late}
        self.most = self.pulsing.most if self.pulsing else None
        """The most pulses in a run, if that takes any number."""
        self.undoable_steps = interface.state.undoable * self.pulsing.size if self.pulsing else 0
        self.latency = self.pulsing.latency if self.pulsing and self.most else None
        """Of `process`, if the library has that."""
        fed = self._tensors("in", interface.inputs, self.pulsing.inputs if self.pulsing else {}, set())
        self.inputs = [tensor for tensor in fed if tensor.name not in settings]
        self.settings = [tensor for tensor in fed if tensor.name in settings]
        """The inputs of `set`, in the order of its array."""
        self.kept = [tensor for tensor in fed if tensor.name in interface.settings]
        """Those, and the inputs without time. The memory has a copy of each, for the setter."""
        self.outputs = self._tensors("out", interface.outputs, self.pulsing.outputs if self.pulsing else {}, late)
        self.tensors = self.inputs + self.outputs
        self.late = [tensor for tensor in self.outputs if tensor.is_late]

    @property
    def queues(self) -> list[tuple[Tensor, int]]:
        """The most frames of each tensor that `process` holds. There are none if it only has to run the pulses."""
        lines = [(tensor, tensor.timeline) for tensor in self.tensors if tensor.timeline]
        if self.latency is None or all(x.frames == 1 and x.delay == self.latency for t, x in lines if t.side == "out"):
            return []
        most, latency = self.most or 1, self.latency
        return [(t, x.frames if t.side == "in" else latency - x.delay + most * x.frames) for t, x in lines]

    def _tensors(
        self, side: Literal["in", "out"], facts: Mapping[str, Fact], lines: Mapping[str, Timeline], late: set[str]
    ) -> list[Tensor]:
        tensors = []
        for name, word in _words(facts).items():
            fact, line = facts[name], lines.get(name)
            room = tail = frame = self._bounds.most_elements(fact.shape)
            if line:
                frame //= line.frames
                room, tail = room * (self.most or 1), frame * self._most_frames_left(line)
            tensors.append(Tensor(side, name, word, fact, room, line, tail, name in late, frame))
        return tensors

    def _most_frames_left(self, line: Timeline) -> int:
        assert self.pulsing
        done, steps = dims.symbol("#done"), dims.symbol("#steps")
        length = dims.substitute(line.length, {self.pulsing.symbol: done * self.pulsing.size + steps})
        return self._bounds.most(length + line.delay - done * line.frames, {"#steps": self.most_steps})

    def spelled(self, dim: Dim) -> str:
        """In terms of the arguments, and with no text of the model's in it."""
        names = {size.symbol: size.identifier for size in self.sizes}
        names |= {self.pulsing.symbol: "N"} if self.pulsing else {}
        if dims.symbols_of(dim) - names.keys():
            return "?"
        return str(dims.substitute(dim, {symbol: dims.symbol(name) for symbol, name in names.items()}))


def checked_settings(graph: Graph, names: Sequence[str]) -> tuple[str, ...]:
    """The user's `settings`, in the model's order."""
    if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(n, str) for n in names):
        raise CompileError(f'settings must be a list of input names, as in ["knobs"], not {names!r}.')
    for name in names:
        if name not in graph.fed:
            raise CompileError(f'the setting "{name}" is no input. To make weights inputs, use weights_as_inputs.')
        if graph.pulsing and name in graph.pulsing.inputs:
            raise CompileError(f'"{name}" cannot be a setting: it has a time axis.')
        if dims.symbols_of(*(fact := graph.fed[name].fact).shape):
            raise CompileError(f'the setting "{name}" [{fact}] needs a fixed shape. Give it one with inputs={{...}}.')
    if len(dtypes := sorted({graph.fed[name].dtype.name for name in names})) > 1:
        raise CompileError(f"settings lie in one array, so they cannot be both {dtypes[0]} and {dtypes[1]}.")
    return tuple(name for name in graph.fed if name in names)


def symbols_in(graph: Graph) -> list[str]:
    """In the order in which the inputs' shapes first name them."""
    shapes: Iterable[Shape] = (wire.shape for wire in graph.fed.values())
    return list(dict.fromkeys(name for shape in shapes for dim in shape for name in sorted(dims.symbols_of(dim))))


def _most_steps(pulsing: Pulsing, limits: Mapping[str, int]) -> int:
    """A pulse's worth, or more if an input that is shorter than the others has no whole pulse by then."""

    def is_short(line: Timeline, steps: int) -> bool:
        sizes = {**limits, pulsing.symbol: _LONG_CLIP * pulsing.size + steps}
        return dims.value_of(line.length, sizes) < (_LONG_CLIP + 1) * line.frames

    lines = pulsing.inputs.values()
    return next(steps for steps in itertools.count(pulsing.size) if not any(is_short(line, steps) for line in lines))


def _words(names: Iterable[str]) -> dict[str, str]:
    """Letters, digits and single underscores. They differ even in upper case, and a prefix keeps them from keywords."""
    words: dict[str, str] = {}
    taken: set[str] = set()
    for name in names:
        stem = "_".join(re.findall("[A-Za-z0-9]+", name))[:_LONGEST_IDENTIFIER].rstrip("_") or "unnamed"
        spellings = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        words[name] = next(word for word in spellings if word.upper() not in taken)
        taken.add(words[name].upper())
    return words


def quoted(name: str) -> str:
    """A name that cannot end a comment, splice lines or be a trigraph."""
    plain = (c if " " <= c <= "~" and c not in '*?\\"<' else f"<U+{ord(c):04X}>" for c in name)
    return f'"{"".join(plain)}"'
