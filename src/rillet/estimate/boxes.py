"""Rectangular views of tensors, and the cutting of one into several."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from rillet.graph import Reads

Sizes: TypeAlias = tuple[int, ...]


class Box(NamedTuple):
    offsets: Sizes
    shape: Sizes

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def of(cls, spans: Iterable[tuple[int, int]]) -> Box:
        """From each axis's first position and count."""
        return cls(*(tuple(zip(*spans, strict=True)) or ((), ())))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(zip(self.offsets, self.shape, strict=True))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + count) for first, count in self.spans)

    def along(self, axis: int, first: int, count: int) -> Box:
        """With another span of one axis."""
        return Box.of((first, count) if i == axis else span for i, span in enumerate(self.spans))

    def inside(self, outer: Box) -> Box:
        """In the positions of the tensor that `outer` is a view of."""
        return Box(tuple(a + b for a, b in zip(self.offsets, outer.offsets, strict=True)), self.shape)

    def holds(self, other: Box) -> bool:
        return all(a <= b and b + n <= a + m for a, m, b, n in zip(*self, *other, strict=True))

    def overlap(self, other: Box) -> Box | None:
        spans = []
        for a, m, b, n in zip(*self, *other, strict=True):
            first = max(a, b)
            if (count := min(a + m, b + n) - first) <= 0:
                return None
            spans.append((first, count))
        return Box.of(spans)


def grid(shape: Sizes, counts: Sequence[int]) -> list[Box]:
    """Each axis in its count of pieces, of which the early ones take the remainder."""

    def pieces(size: int, count: int) -> list[tuple[int, int]]:
        each, spare = divmod(size, count)
        return [(i * each + min(i, spare), each + (i < spare)) for i in range(count)]

    return [Box.of(spans) for spans in itertools.product(*map(pieces, shape, counts))]


def largest_piece(shape: Sizes, counts: Sequence[int]) -> Sizes:
    return tuple([-(-size // count) for size, count in zip(shape, counts, strict=True)])


def outermost_counts(shape: Sizes, axes: Collection[int], pieces: int) -> list[int]:
    """GWR's way to cut some axes into about this many pieces."""
    counts = []
    for axis, size in enumerate(shape):
        counts.append(max(1, min(size, pieces)) if axis in axes else 1)
        pieces = -(-pieces // counts[-1])
    return counts


def counts_within(shape: Sizes, axes: Collection[int], pieces: int) -> list[int]:
    """Like `outermost_counts`, but never more than this many pieces."""
    counts = []
    for axis, size in enumerate(shape):
        counts.append(max(1, min(size, pieces)) if axis in axes else 1)
        pieces //= counts[-1]
    return counts


def refinements(shape: Sizes, axes: Collection[int], weigh: Callable[[Sizes], int]) -> Iterator[tuple[Sizes, int]]:
    """Ever finer cuts from the whole on, each with the weight of its largest piece.

    Each step is the one that adds the least to the total weight, which for a matrix product keeps the tiles square.
    """
    counts, weight = (1,) * len(shape), weigh(shape)

    def finer(axis: int) -> tuple[Sizes, int]:
        shorter = -(-shape[axis] // counts[axis]) - 1
        count = min(shape[axis], max(-(-shape[axis] // shorter), counts[axis] * 9 // 8))
        other = *counts[:axis], count, *counts[axis + 1 :]
        return other, weigh(largest_piece(shape, other))

    def gain(option: tuple[Sizes, int]) -> float:
        return round(math.log(max(1, weight) / max(1, option[1]), math.prod(option[0]) / math.prod(counts)), 2)

    yield counts, weight
    while options := [finer(axis) for axis in axes if counts[axis] < shape[axis]]:
        counts, weight = max(options, key=gain)
        yield counts, weight


def boxes_read(axes: Sequence[Sequence[Reads]], output: Box, inputs: Sequence[Sizes]) -> list[Box]:
    """The box of each input that a box of an output reads, its halo included."""
    spans = [[(0, size) for size in shape] for shape in inputs]
    for (first, count), reads in zip(output.spans, axes, strict=True):
        for read in reads:
            low, high = reach(read, first, count)
            size = inputs[read.input][read.axis]
            low, high = min(max(low, 0), size), min(max(high, 0), size)
            spans[read.input][read.axis] = low, high - low
    return [Box.of(found) for found in spans]


def reach(read: Reads, first: int, count: int) -> tuple[int, int]:
    """The first position that these outputs read and the one past the last, counting padding."""
    assert isinstance(read.offset, int) and isinstance(read.size, int)
    low, high = sorted(math.floor(i * read.stride) + read.offset for i in (first, first + count - 1))
    return 0 if read.prefix else low, high + (read.size - 1) * read.dilation + 1 if count else low
