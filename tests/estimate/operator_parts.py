"""One of rillet's operators as parts that run in parallel, each on views of its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rillet.estimate.boxes import Box, boxes_read, grid, outermost_counts, reach
from rillet.graph import Cost, Fact, Op, Reads, Scope
from rillet.ops import Broadcast, Concat, Elementwise, Gather, Pad, Reduction, Reshape, Scatter, Slice, ViewOp, known


@dataclass(frozen=True)
class Part:
    """`op`, run on these views of the inputs, gives these views of the outputs."""

    op: Op
    inputs: tuple[Box, ...]
    outputs: tuple[Box, ...]
    cost: Cost | None


def partition(op: Op, inputs: Sequence[Fact], pieces: int) -> list[Part]:
    """About `pieces` parts, cut along the outermost axes first. The facts have no symbols."""
    with Scope():
        shapes, results = [known(fact.shape) for fact in inputs], [known(fact.shape) for fact in op.facts(inputs)]

        def part(op: Op, views: Sequence[Box], outputs: Sequence[Box]) -> Part:
            facts = [Fact(fact.dtype, view.shape) for fact, view in zip(inputs, views, strict=True)]
            return Part(op, tuple(views), tuple(outputs), op.cost(facts))

        if not isinstance(op, Elementwise | Reduction | ViewOp | Concat | Gather | Pad | Scatter):
            return [part(op, list(map(Box.whole, shapes)), list(map(Box.whole, results)))]
        (shape,), (axes,) = results, op.axes(inputs)
        free = [axis for axis, reads in enumerate(axes) if _can_cut(op, axis, reads)]
        axes = [reads if axis in free else () for axis, reads in enumerate(axes)]
        boxes = grid(shape, outermost_counts(shape, free, pieces))
        return [part(_narrowed(op, box, axes, shapes[0]), boxes_read(axes, box, shapes), [box]) for box in boxes]


def _can_cut(op: Op, axis: int, reads: Sequence[Reads]) -> bool:
    match op:
        case Pad(mode="edge" | "reflect" | "wrap") | Scatter() if axis == op.axis:
            return False  # the positions that it reads or writes are those of the whole axis
        case Reshape():
            return any(read.stride == read.size for read in reads)
    return bool(reads) or isinstance(op, Broadcast)


def _narrowed(op: Op, box: Box, axes: Sequence[Sequence[Reads]], source: Sequence[int]) -> Op:
    """The operator for one box of its output, if its attributes mention positions."""
    match op:
        case Reshape() | Broadcast():
            return replace(op, shape=box.shape)
        case Slice(axis, step=step):
            count = box.shape[axis]
            return replace(op, start=max(0, (1 - count) * step) if count else 0, count=count)
        case Pad(axis, mode="constant"):
            low, high = reach(axes[axis][0], *box.spans[axis])
            return replace(op, before=min(high, 0) - min(low, 0), after=max(0, high - max(low, source[axis])))
    return op
