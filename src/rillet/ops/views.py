"""Operators that only re-index their input. In generated code they are strides, not copies."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rillet.graph import Array, Axes, Cost, Dim, Fact, Op, Reads, Shape, dims, scope


@dataclass(frozen=True)
class ViewOp(Op):
    families = ("view",)

    @abstractmethod
    def result_shape(self, shape: Shape) -> Shape: ...

    @abstractmethod
    def view(self, x: Array) -> Array: ...

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        (x,) = inputs
        return [Fact(x.dtype, self.result_shape(x.shape))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [self.view(inputs[0])]

    def eval_sizes(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self.eval(inputs)

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        return Cost()


def same_positions(rank: int, except_axis: int | None = None, reads: Sequence[Reads] = ()) -> list[Sequence[Reads]]:
    """The `axes` of an output that follows input 0, but for one axis."""
    return [reads if axis == except_axis else [Reads(0, axis)] for axis in range(rank)]


def with_dim(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def reshape_groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes that hold the same elements before and after. Axes of size 1 are left out."""
    old, new = ([axis for axis, dim in enumerate(shape) if dim != 1] for shape in (before, after))
    groups = []
    while old or new:
        ends = {dims.product(after[axis] for axis in new[:j]): j for j in range(len(new), 0, -1)}
        sizes = ((i, dims.product(before[axis] for axis in old[:i])) for i in range(1, len(old) + 1))
        i, j = next(((i, ends[size]) for i, size in sizes if size in ends and size != 0), (len(old), len(new)))
        groups.append((old[:i], new[:j]))
        old, new = old[i:], new[j:]
    return groups


@dataclass(frozen=True)
class Reshape(ViewOp):
    shape: Shape

    def result_shape(self, shape: Shape) -> Shape:
        reason = f"cannot reshape {list(shape)} to {list(self.shape)}"
        for dim in self.shape:
            scope.require(dim, at_least=0, reason=reason)
        scope.require_equal(dims.product(shape), dims.product(self.shape), reason)
        return self.shape

    def view(self, x: Array) -> Array:
        return x.reshape(known(self.shape))

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        """Only the outermost axis of a group moves through its input in order."""
        before = inputs[0].shape
        axes: list[Sequence[Reads]] = [()] * len(self.shape)
        for old, new in reshape_groups(before, self.shape):
            merged, split = dims.product(before[a] for a in old[1:]), dims.product(self.shape[a] for a in new[1:])
            if old and new and isinstance(merged, int) and isinstance(split, int) and merged and split:
                stride = Fraction(split, merged)
                reach = max(-(-(i * split % merged + split) // merged) for i in range(stride.denominator))
                axes[new[0]] = [Reads(0, old[0], size=reach, stride=stride)]
        return [axes]


@dataclass(frozen=True)
class Transpose(ViewOp):
    order: tuple[int, ...]

    def result_shape(self, shape: Shape) -> Shape:
        if sorted(self.order) != list(range(len(shape))):
            raise scope.refuse(f"{list(self.order)} is not an order of the axes of {list(shape)}")
        return tuple(shape[axis] for axis in self.order)

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in range(len(self.order)))

    def view(self, x: Array) -> Array:
        return x.transpose(self.order)

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        return [[[Reads(0, axis)] for axis in self.order]]


@dataclass(frozen=True)
class Slice(ViewOp):
    """`count` positions of one axis. Whoever makes it keeps them in range, as `Wire.slice` does."""

    axis: int
    start: Dim
    count: Dim
    step: int = 1

    def result_shape(self, shape: Shape) -> Shape:
        ends = self.start, self.start + (self.count - 1) * self.step
        outside = any(dims.upper_bound(end) < 0 or dims.lower_bound(end - shape[self.axis]) >= 0 for end in ends)
        if outside and dims.lower_bound(self.count) > 0:
            raise scope.refuse(f"positions {ends[0]} to {ends[1]} are outside an axis of size {shape[self.axis]}")
        return with_dim(shape, self.axis, self.count)

    def view(self, x: Array) -> Array:
        start, count = known((self.start, self.count))
        along = (slice(None),) * self.axis
        return x[(*along, slice(start, None, self.step))][(*along, slice(count))]

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        reads = Reads(0, self.axis, offset=self.start, stride=Fraction(self.step))
        return [same_positions(inputs[0].rank, self.axis, [reads])]


@dataclass(frozen=True)
class Broadcast(ViewOp):
    """Repeats the axes of size 1. The rank stays."""

    shape: Shape

    def result_shape(self, shape: Shape) -> Shape:
        reason = f"cannot broadcast {list(shape)} to {list(self.shape)}"
        if len(shape) != len(self.shape):
            raise scope.refuse(reason)
        for old, new in zip(shape, self.shape, strict=True):
            if old == 1:
                scope.require(new, at_least=0, reason=reason)
            else:
                scope.require_equal(old, new, reason)
        return self.shape

    def view(self, x: Array) -> Array:
        return np.broadcast_to(x, known(self.shape))

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        return [broadcast_positions(inputs, self.shape)]


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """For shapes of one rank. Only a literal 1 stretches: two symbolic sizes are guarded to be equal."""
    if len(set(shapes)) == 1:
        return shapes[0]
    reason = f"cannot broadcast {' with '.join(str(list(shape)) for shape in shapes)}"
    if len({len(shape) for shape in shapes}) > 1:
        raise scope.refuse(reason)
    result = []
    for sizes in zip(*shapes, strict=True):
        size, *others = [dim for dim in sizes if dim != 1] or [1]
        for other in others:
            size = scope.require_equal(size, other, reason)
        result.append(size)
    return tuple(result)


def broadcast_positions(inputs: Sequence[Fact], shape: Shape) -> list[Sequence[Reads]]:
    return [
        [Reads(i, axis) for i, fact in enumerate(inputs) if fact.shape[axis] != 1 or dim == 1]
        for axis, dim in enumerate(shape)
    ]


@dataclass(frozen=True)
class Window(ViewOp):
    """Sliding windows along `axis`, which then counts the windows. Their taps are a new last axis.

    A convolution is an `Einsum` over windows, a pool is a `Reduce` over them, and an STFT is their `Fourier`.
    """

    overlaps = True

    axis: int
    size: Dim
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    def result_shape(self, shape: Shape) -> Shape:
        if self.stride < 1 or self.dilation < 1:
            raise scope.refuse("strides and dilations must be positive")
        scope.require(self.size, at_least=1, reason="a window cannot be empty")
        count = (shape[self.axis] - self.span) // self.stride + 1
        scope.require(count, at_least=0, reason=f"a window of {self.span} does not fit an axis of {shape[self.axis]}")
        return (*with_dim(shape, self.axis, count), self.size)

    def view(self, x: Array) -> Array:
        step, strides = x.strides[self.axis], list(x.strides)
        strides[self.axis] *= self.stride
        # as_strided loses dtypes that NumPy does not define itself.
        plain = x.view(f"u{x.itemsize}") if x.dtype.kind == "V" or x.dtype.isbuiltin == 2 else x
        windows = as_strided(plain, known(self.result_shape(x.shape)), (*strides, step * self.dilation))
        return windows if plain is x else windows.view(x.dtype)

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        reads = Reads(0, self.axis, size=self.size, dilation=self.dilation, stride=Fraction(self.stride))
        return [[*same_positions(inputs[0].rank, self.axis, [reads]), ()]]


def known(shape: Any) -> tuple[int, ...]:
    """A shape as plain integers, where it can hold no symbols, as in `eval`."""
    return tuple(map(int, shape))
