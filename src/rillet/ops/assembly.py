"""Operators that put elements in new places: joining, padding, gathering and scattering."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from rillet.graph import I64, Array, Axes, Cost, Dim, Fact, Op, Reads, dims, scope
from rillet.ops.reductions import COMBINERS, Combiner
from rillet.ops.views import broadcast_positions, broadcast_shape, known, same_positions, with_dim

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]


@dataclass(frozen=True)
class Assembly(Op):
    families = ("assembly",)

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        return Cost.moving(*self.facts(inputs)) * 2


@dataclass(frozen=True)
class Concat(Assembly):
    axis: int

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        reason = f"cannot join {' and '.join(f'[{fact}]' for fact in inputs[:4])} along axis {self.axis}"
        if len({(fact.dtype, fact.rank) for fact in inputs}) != 1:
            raise scope.refuse(reason)
        shape = with_dim(inputs[0].shape, self.axis, 0)
        for fact in inputs[1:]:
            pairs = zip(shape, with_dim(fact.shape, self.axis, 0), strict=True)
            shape = tuple(scope.require_equal(a, b, reason) for a, b in pairs)
        length = dims.total(fact.shape[self.axis] for fact in inputs)
        return [Fact(inputs[0].dtype, with_dim(shape, self.axis, length))]

    def starts(self, inputs: Sequence[Fact]) -> list[Dim]:
        starts: list[Dim] = [0]
        for fact in inputs[:-1]:
            starts.append(starts[-1] + fact.shape[self.axis])
        return starts

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [np.concatenate(inputs, self.axis)]

    def eval_sizes(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self.eval(inputs)

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        starts = list(enumerate(self.starts(inputs)))
        return [
            [
                [Reads(i, axis, offset=-start if axis == self.axis else 0) for i, start in starts]
                for axis in range(inputs[0].rank)
            ]
        ]


@dataclass(frozen=True)
class Delay(Assembly):
    """(history, chunk) gives the two joined along `axis`, and the end of that, which is the next history.

    When the history is a state, generated code keeps it in a ring and moves only the chunk.
    """

    axis: int

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return [*Concat(self.axis).facts(inputs), inputs[0]]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        joined = np.concatenate(inputs, self.axis)
        return [joined, np.split(joined, [inputs[1].shape[self.axis]], self.axis)[1]]

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        return Cost.moving(inputs[1]) * 3


@dataclass(frozen=True)
class Pad(Assembly):
    """Lengthens one axis. A reflection or a wrap goes round at most once."""

    axis: int
    before: Dim
    after: Dim
    mode: PadMode = "constant"
    value: float = 0

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        (x,) = inputs
        length = x.shape[self.axis]
        for amount in (self.before, self.after):
            scope.require(amount, at_least=0, reason="padding cannot be negative")
            needed = {"constant": 0, "edge": 1, "reflect": amount + 1, "wrap": amount}[self.mode]
            scope.require(length, at_least=needed, reason=f"the axis is too short for {self.mode} padding")
        return [Fact(x.dtype, with_dim(x.shape, self.axis, length + self.before + self.after))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        (x,) = inputs
        widths = [known((self.before, self.after)) if axis == self.axis else (0, 0) for axis in range(x.ndim)]
        if self.mode == "constant":
            return [np.pad(x, widths, constant_values=np.array(self.value, x.dtype))]
        return [np.pad(x, widths, self.mode)]

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        """For the positions that are not padding."""
        reads = [] if self.mode == "wrap" else [Reads(0, self.axis, offset=-self.before)]
        return [same_positions(inputs[0].rank, self.axis, reads)]


@dataclass(frozen=True)
class Gather(Assembly):
    """`np.take_along_axis(data, indices, axis)`: one rank, and the other axes broadcast.

    Indices are int64. Negative ones count from the end, and one out of range is an error.
    """

    axis: int

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        data, indices = inputs
        _check_indices(indices)
        return [Fact(data.dtype, broadcast_shape([with_dim(data.shape, self.axis, 1), indices.shape]))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        data, indices = inputs
        return [data[_index_arrays(data, indices, self.axis)]]

    def eval_sizes(self, inputs: Sequence[Array]) -> Sequence[Array] | None:
        data, indices = inputs
        return None if dims.symbols_of(*indices.flat) else self.eval([data, indices.astype(I64)])

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        axes = broadcast_positions(inputs, self.facts(inputs)[0].shape)
        axes[self.axis] = [Reads(1, self.axis)]
        return [axes]


@dataclass(frozen=True)
class Scatter(Assembly):
    """The reverse of `Gather`: (data, indices, updates), where `updates` has the shape that a gather would give.

    Updates apply in row-major order, replacing the element or combining with it.
    """

    axis: int
    combine: Combiner | None = None

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        data, indices, updates = inputs
        _check_indices(indices)
        reason = f"cannot scatter [{updates}] into [{data}] along axis {self.axis}"
        if (data.dtype, data.rank) != (updates.dtype, updates.rank):
            raise scope.refuse(reason)
        expected = with_dim(data.shape, self.axis, updates.shape[self.axis])
        for shape in (broadcast_shape([expected, indices.shape]), updates.shape):
            for a, b in zip(shape, expected, strict=True):
                scope.require_equal(a, b, reason)
        return [data]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        data, indices, updates = inputs
        where, result = _index_arrays(data, np.broadcast_to(indices, updates.shape), self.axis), data.copy()
        if self.combine:
            COMBINERS[self.combine].at(result, where, updates)
        else:
            result[where] = updates
        return [result]

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        axes = broadcast_positions(inputs, inputs[0].shape)
        axes[self.axis] = [Reads(0, self.axis)]
        return [axes]


@dataclass(frozen=True)
class DistinctScatter(Scatter):
    """A Scatter whose maker knows that no two indices are equal, so that the updates may apply in any order."""


def _check_indices(indices: Fact) -> None:
    if indices.dtype != I64:
        raise scope.refuse(f"indices must be int64, not {indices.dtype}")


def _index_arrays(data: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    length = data.shape[axis]
    outside = indices[(indices < -length) | (indices >= length)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of range for an axis of size {length}")
    grid = np.indices(known(with_dim(data.shape, axis, 1)), sparse=True)
    return (*grid[:axis], indices, *grid[axis + 1 :])
