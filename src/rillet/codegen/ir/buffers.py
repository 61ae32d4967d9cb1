"""Where values live: a value is a buffer, an offset and strides, so re-indexing it costs nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from rillet.graph import I64, Array, Dim, DType, Fact, Shape, dims
from rillet.ops.views import Broadcast, Reshape, Slice, Transpose, ViewOp, Window, known, reshape_groups, with_dim
from rillet.support.memory import strided
from rillet.target.abi import Layout

Order: TypeAlias = tuple[int, ...]
"""Axes from the outermost in memory to the innermost."""


@dataclass(frozen=True, eq=False)
class Argument:
    """One of the caller's arrays."""

    index: int


@dataclass(frozen=True, eq=False)
class Temporary:
    """A stretch of the arena."""

    bytes: Dim


@dataclass(frozen=True, eq=False)
class Growing:
    """Storage for what a loop carries at sizes that change. A `Reserve` step gives it room, and may move it."""


@dataclass(frozen=True, eq=False)
class Either:
    """Whichever of two temporaries a branch has filled. Each arm has its own, since their sizes differ."""

    then: Buffer
    otherwise: Buffer


@dataclass(frozen=True, eq=False)
class Persistent:
    """A stretch of a stream's state, from this byte on, or else of the memory that its setter fills."""

    start: Dim
    is_setting: bool = False


@dataclass(frozen=True, eq=False)
class Weights:
    """Constant data. It is laid out only when the weights are written, so that one copy exists at a time."""

    bytes: int
    content: Callable[[], Array]
    is_setting: bool = field(default=False, kw_only=True)
    """Then each element of the content is a ticket: the number of the setter's result that belongs in its place."""


@dataclass(frozen=True)
class Positions:
    """No memory at all: each int64 element is its own offset."""


Buffer: TypeAlias = Argument | Temporary | Growing | Either | Persistent | Weights | Positions


@dataclass(frozen=True)
class View:
    """Offsets and strides count elements. An axis of size 1 has stride 0."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Dim = 0

    def __post_init__(self) -> None:
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @classmethod
    def dense(cls, buffer: Buffer, fact: Fact, order: Order | None = None) -> View:
        strides: list[Dim] = [0] * fact.rank
        step: Dim = 1
        for axis in reversed(order or range(fact.rank)):
            strides[axis], step = step, step * fact.shape[axis]
        return cls(buffer, fact.dtype, fact.shape, tuple(strides))

    @classmethod
    def temporary(cls, fact: Fact, order: Order | None = None) -> View:
        return cls.dense(Temporary(fact.size * fact.dtype.itemsize), fact, order)

    @classmethod
    def constant(cls, value: Array) -> View:
        """An axis that `value` only repeats is stored once."""
        compact = value[(*(slice(None if stride else 1) for stride in value.strides), ...)]
        view = cls.dense(Weights(compact.nbytes, lambda: compact), Fact(value.dtype, compact.shape))
        return replace(view, shape=value.shape)

    @classmethod
    def counting(cls, shape: Shape, first: Dim = 0) -> View:
        return replace(cls.dense(Positions(), Fact(I64, shape)), offset=first)

    @property
    def fact(self) -> Fact:
        return Fact(self.dtype, self.shape)

    @property
    def layout(self) -> Layout:
        """For the caller of generated code, which knows no buffers."""
        start = self.buffer.start + self.offset * self.dtype.itemsize if isinstance(self.buffer, Persistent) else 0
        return Layout(self.dtype, self.shape, self.strides, start)

    @property
    def end(self) -> Dim:
        """The offset just past its last element, if no stride is negative."""
        return self.offset + 1 + dims.total((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_known(self) -> bool:
        """Whether its elements can be read while compiling."""
        return isinstance(self.buffer, Weights) and not dims.symbols_of(self.offset, *self.shape, *self.strides)

    def elements(self) -> Array:
        assert isinstance(self.buffer, Weights)
        content = self.buffer.content()
        content = (content if content.itemsize == self.dtype.itemsize else content.flatten()).view(self.dtype)
        if self.strides == View.dense(self.buffer, self.fact).strides and content.size == math.prod(known(self.shape)):
            return content.reshape(known(self.shape))
        return strided(np.ascontiguousarray(content), known([self.offset])[0], known(self.shape), known(self.strides))

    def as_words(self) -> View:
        """The same bits as unsigned integers, along a new last axis that holds the words of one element."""
        word = np.dtype(f"u{min(self.dtype.itemsize, 8)}")
        count = self.dtype.itemsize // word.itemsize
        strides = (*(stride * count for stride in self.strides), 1)
        return View(self.buffer, word, (*self.shape, count), strides, self.offset * count)

    def is_same_place(self, other: View) -> bool:
        return (self.buffer, self.offset, self.strides) == (other.buffer, other.offset, other.strides)

    def narrow(self, axis: int, start: Dim, count: Dim, step: int = 1) -> View:
        stride = self.strides[axis]
        # A symbolic part of one position must not pass for a broadcast, since a kernel may store into it.
        along = 1 if self.shape[axis] == 1 and not isinstance(count, int) else stride * step
        shape, strides = with_dim(self.shape, axis, count), with_dim(self.strides, axis, along)
        return replace(self, shape=shape, strides=strides, offset=self.offset + start * stride)

    def pick(self, position: Dim) -> View:
        """One position of the first axis."""
        offset = self.offset + position * self.strides[0]
        return replace(self, shape=self.shape[1:], strides=self.strides[1:], offset=offset)

    def rearranged(self, sources: Sequence[int | None]) -> View:
        """A transpose, in which None makes a new axis of size 1."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in sources)
        return replace(self, shape=shape, strides=tuple(0 if axis is None else self.strides[axis] for axis in sources))

    def reshape(self, shape: Shape) -> View | None:
        """None if it would merge axes that are not adjacent in memory."""
        strides: list[Dim] = [0] * len(shape)
        for old, new in reshape_groups(self.shape, shape):
            pairs = itertools.pairwise(old)
            if any(self.strides[outer] != self.strides[inner] * self.shape[inner] for outer, inner in pairs):
                return None
            step = self.strides[old[-1]] if old else 0
            for axis in reversed(new):
                strides[axis], step = step, step * shape[axis]
        return replace(self, shape=shape, strides=tuple(strides))

    def through(self, op: ViewOp, shape: Shape) -> View | None:
        """The result of `op`, which has `shape`."""
        match op:
            case Reshape():
                return self.reshape(shape)
            case Transpose(order):
                return self.rearranged(order)
            case Slice(axis, start, count, step):
                return self.narrow(axis, start, count, step)
            case Broadcast():
                return replace(self, shape=shape)
            case Window(axis, _, stride, dilation):
                along = self.strides[axis]
                strides = (*with_dim(self.strides, axis, along * stride), along * dilation)
                return replace(self, shape=shape, strides=strides)
        raise AssertionError(f"{op.name} has no strides")
