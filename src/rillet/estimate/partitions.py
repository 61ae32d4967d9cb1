"""Any operator on views of its tensors: what a part of its result reads and costs, and its parallel parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from rillet.estimate.boxes import Box, Sizes, boxes_read, counts_within, grid, reach
from rillet.graph import Array, Cost, Error, Fact, Op, Reads, Scope, ShapeError, Validation, dims
from rillet.ops import Broadcast, Concat, Elementwise, Gather, Pad, Reduction, Reshape, Scatter, Slice, ViewOp, known
from rillet.ops.reductions import Combiner, Contraction, Reduce
from rillet.ops.wire import new_node, placeholder
from rillet.transforms.expansion import cost_of_node

if TYPE_CHECKING:
    from rillet.estimate.hardware import Element

_EXACT = Elementwise | Reduction | ViewOp | Concat | Gather | Pad | Scatter
"""Given just what a part reads, these give just that part."""


@dataclass(frozen=True)
class Part:
    """From these views of an operator's inputs come these views of its outputs."""

    inputs: tuple[Box, ...]
    outputs: tuple[Box, ...]
    cost: Cost | None
    combiner: Combiner | None
    """If set, it has only some of a reduction's terms. Parts with the same outputs are combined by this."""
    _operation: Operation = field(repr=False, compare=False)
    _op: Op = field(repr=False)
    _kept: tuple[Box, ...] = field(repr=False)
    """Of what `_op` gives. The rest is computed from too little of a halo."""

    @property
    def machine_ops(self) -> dict[str, int]:
        if self.cost is None:
            raise Error(f"the cost of {self._op.name} is not known. Give it a cost or an expand.")
        return machine_ops_of(self.cost)

    @property
    def flops(self) -> int:
        return sum(self.machine_ops.values())

    def ticks(self, element: Element) -> int:
        """How long one of `Platform.elements` computes, at its rates for the dtype of the first tensor."""
        first, *_ = *self._operation.inputs, *self._operation.outputs
        return element.ticks_for(self.machine_ops, first.dtype)

    def eval(self, inputs: Sequence[Array]) -> list[Array]:
        """Its views of the outputs, from the whole inputs, of which it reads only its views."""
        results = self._op.eval([np.asarray(x[view.slices]) for x, view in zip(inputs, self.inputs, strict=True)])
        return [np.asarray(y[kept.slices]) for y, kept in zip(results, self._kept, strict=True)]


class Operation:
    """An operator on tensors of fixed shapes. Tensors that it does not accept, or give, are a `ShapeError`."""

    def __init__(self, op: Op, inputs: Sequence[Fact], outputs: Sequence[Fact] | None = None) -> None:
        self.op, self.inputs = op, tuple(inputs)
        with Scope():
            self.outputs = tuple(op.facts(self.inputs))
        if outputs is not None and tuple(outputs) != self.outputs:
            raise ShapeError(f"{op.name} gives {_listed(self.outputs)}, not {_listed(outputs)}.")
        if symbols := dims.symbols_of(*(dim for fact in self.inputs + self.outputs for dim in fact.shape)):
            raise ShapeError(f"the views of {op.name} need fixed shapes. Give a value to {min(symbols)}.")
        self._shapes = [known(fact.shape) for fact in self.inputs]
        self.shape = known(self.outputs[0].shape)
        """Of its first output, in whose positions parts are given."""

    @property
    def cuttable(self) -> list[int]:
        """The axes of the first output along which it can be cut."""
        return list(self._cuttable)

    @cached_property
    def _cuttable(self) -> dict[int, Sequence[Reads]]:
        if self.op.validation is Validation.RANDOM or self.op.binds or not math.prod(self.shape):
            return {}
        with Scope():
            first, *others = self.op.axes(self.inputs)
        found = {}
        for axis, reads in enumerate(first):
            is_shared = all(
                fact.shape[axis : axis + 1] == (self.shape[axis],) and list(other[axis]) == list(reads)
                for fact, other in zip(self.outputs[1:], others, strict=True)
            )
            if is_shared and self.shape[axis] > 1 and self._can_cut(axis, reads):
                found[axis] = reads
        return found

    def part(self, view: tuple[Sequence[int], Sequence[int]] | None = None) -> Part:
        """What gives this view of the first output, as its offsets and its shape, or else all of it."""
        box = Box(tuple(view[0]), tuple(view[1])) if view else Box.whole(self.shape)
        is_ranked = len(box.offsets) == len(box.shape) == len(self.shape)
        if not is_ranked or min(box.shape, default=0) < 0 or not Box.whole(self.shape).holds(box):
            raise ShapeError(f"{list(box.shape)} at {list(box.offsets)} is outside a result of {list(self.shape)}.")
        cut = [axis for axis, size in enumerate(self.shape) if box.shape[axis] != size]
        if stuck := [axis for axis in cut if axis not in self._cuttable]:
            raise ShapeError(f"{self.op.name} cannot be cut along axis {stuck[0]}, by what its axes say.")
        return self._part(box, {axis: self._cuttable[axis] for axis in cut})

    def partition(self, pieces: int) -> list[Part]:
        """At most so many parts, cut along the outermost axes first. A sum with too few results is cut as well."""
        if not isinstance(pieces, int) or pieces < 1:
            raise Error(f"a partition has 1 piece or more, not {pieces!r}.")
        parts = list(map(self.part, grid(self.shape, counts_within(self.shape, self.cuttable, pieces))))
        return [term for part in parts for term in self._terms(part, pieces // len(parts))]

    def _can_cut(self, axis: int, reads: Sequence[Reads]) -> bool:
        if dims.symbols_of(*(dim for read in reads for dim in (read.size, read.offset))):
            return False
        match self.op:
            case Pad(mode="edge" | "reflect" | "wrap") | Scatter() if axis == self.op.axis:
                return False  # the positions that it reads or writes are those of the whole axis
            case Reshape():
                return any(read.stride == read.size for read in reads)
        if not reads or isinstance(self.op, _EXACT):
            return bool(reads) or isinstance(self.op, Broadcast)
        try:  # its attributes may fix the size of the axis
            for position in 0, self.shape[axis] // 2, self.shape[axis] - 1:
                self._part(Box.whole(self.shape).along(axis, position, 1), {axis: reads})
        except Error:
            return False
        return True

    def _part(self, view: Box, cut: dict[int, Sequence[Reads]]) -> Part:
        wholes = [Box.whole(known(fact.shape)) for fact in self.outputs]
        if isinstance(self.op, _EXACT) and len(wholes) == 1:
            inputs = boxes_read([cut.get(axis, ()) for axis in range(len(view.shape))], view, self._shapes)
            op = _narrowed(self.op, view, cut, self._shapes[0]) if cut else self.op
            return Part(tuple(inputs), (view,), self._cost(op, inputs), None, self, op, (Box.whole(view.shape),))
        inputs, outputs, kept = list(map(Box.whole, self._shapes)), wholes, wholes
        for axis, reads in cut.items():
            first, count = view.spans[axis]
            start = _start_of(reads, first, count)
            for read in reads:
                highs = (reach(other, first, count)[1] for other in _like(read, reads))
                end = min(max(math.ceil((first + count) * read.stride), *highs), self._shapes[read.input][read.axis])
                low = min(int(start * read.stride), end)
                inputs[read.input] = inputs[read.input].along(read.axis, low, end - low)
            outputs = [box.along(axis, first, count) for box in outputs]
            kept = [box.along(axis, first - start, count) for box in kept]
        with Scope():
            results, whole = self.op.facts(self._facts(inputs)), self._cost(self.op, list(map(Box.whole, self._shapes)))
        if not all(Box.whole(known(fact.shape)).holds(box) for fact, box in zip(results, kept, strict=True)):
            raise ShapeError(f"on the views that its axes give, {self.op.name} does not reach {list(view.offsets)}.")
        share = Fraction(view.size, math.prod(self.shape)) if cut else 1
        cost = whole and Cost(*(math.ceil(count * share) for count in known(tuple(vars(whole).values()))))
        return Part(tuple(inputs), tuple(outputs), cost, None, self, self.op, tuple(kept))

    def _terms(self, part: Part, pieces: int) -> list[Part]:
        """A part of a reduction, cut along its longest reduced axis."""
        combiner: Combiner = "add"
        match self.op:
            case Reduce(combiner, over):
                reduced = [[(0, axis)] for axis in over]
            case Contraction(left, right):
                reduced = [[(0, left.index(label)), (1, right.index(label))] for label in self.op.summed]
            case _:
                return [part]
        length, places = max(((self._shapes[0][found[0][1]], found) for found in reduced), default=(0, []))
        if min(length, pieces) < 2:
            return [part]
        parts = []
        for span in grid((length,), [min(length, pieces)]):
            inputs = list(part.inputs)
            for i, axis in places:
                inputs[i] = inputs[i].along(axis, *span.spans[0])
            parts.append(replace(part, inputs=tuple(inputs), cost=self._cost(self.op, inputs), combiner=combiner))
        return parts

    def _facts(self, views: Sequence[Box]) -> list[Fact]:
        return [Fact(fact.dtype, view.shape) for fact, view in zip(self.inputs, views, strict=True)]

    def _cost(self, op: Op, views: Sequence[Box]) -> Cost | None:
        with Scope():
            return cost_of_node(new_node(op, *(placeholder("", fact) for fact in self._facts(views))))


def machine_ops_of(cost: Cost) -> dict[str, int]:
    """GWR has no class for a division, so that is a multiplication."""
    adds, muls, compares = known((cost.adds, cost.muls + cost.divides, cost.compares))
    return {"adds": adds, "muls": muls, "compares": compares}


def _like(read: Reads, reads: Sequence[Reads]) -> list[Reads]:
    return [other for other in reads if (other.input, other.axis) == (read.input, read.axis)]


def _start_of(reads: Sequence[Reads], first: int, count: int) -> int:
    """The output at which a run on views must start: its place in each input is whole, and before all that is read."""
    period = math.lcm(*(Fraction(read.stride).denominator for read in reads))
    if any(read.stride <= 0 for read in reads):
        raise ShapeError("only an axis that reads forwards can be cut.")
    start = min(first, *(math.floor(reach(read, first, count)[0] / Fraction(read.stride)) for read in reads))
    return max(0, start // period * period)


def _narrowed(op: Op, box: Box, cut: dict[int, Sequence[Reads]], source: Sizes) -> Op:
    """The operator for one box of its output, if its attributes mention positions."""
    match op:
        case Reshape() | Broadcast():
            return replace(op, shape=box.shape)
        case Slice(axis, step=step) if axis in cut:
            count = box.shape[axis]
            return replace(op, start=max(0, (1 - count) * step) if count else 0, count=count)
        case Pad(axis, mode="constant") if axis in cut:
            low, high = reach(cut[axis][0], *box.spans[axis])
            return replace(op, before=min(high, 0) - min(low, 0), after=max(0, high - max(low, source[axis])))
    return op


def _listed(facts: Sequence[Fact]) -> str:
    return ", ".join(f"[{fact}]" for fact in facts)
