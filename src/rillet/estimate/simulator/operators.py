"""The operators of a timetable: which views they accept, what they cost, and what each output axis reads."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from rillet.estimate.boxes import Box, Sizes, boxes_read, grid, outermost_counts, reach
from rillet.estimate.documents import Count, Positive, Section
from rillet.estimate.hardware import MachineOps
from rillet.graph import Reads


class Piece(NamedTuple):
    """Some of an operator's work, with its views counted from those of the whole."""

    inputs: list[Box]
    output: Box
    ops: MachineOps


class Operator(Section):
    """One whose outputs all have one shape, and can be cut. What it refuses is a `ValueError`."""

    @abstractmethod
    def result(self, inputs: Sequence[Sizes]) -> Sizes: ...

    @abstractmethod
    def axes(self, inputs: Sequence[Sizes]) -> list[list[Reads]]: ...

    @abstractmethod
    def machine_ops(self, inputs: Sequence[Sizes], output: Box) -> MachineOps: ...

    def check(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes]) -> None:
        shape = self.result(inputs)
        if not 1 <= len(outputs) <= 1 + isinstance(self, MaxPool):
            raise ValueError(f"it cannot have {len(outputs)} outputs")
        for output in outputs:
            if output != shape:
                raise ValueError(f"its output is {list(output)}, but its inputs give {list(shape)}")

    def piece(self, inputs: Sequence[Sizes], output: Box) -> Piece:
        return Piece(boxes_read(self.axes(inputs), output, inputs), output, self.machine_ops(inputs, output))

    def partition(self, inputs: Sequence[Sizes], pieces: int) -> list[Piece]:
        shape = self.result(inputs)
        return [self.piece(inputs, box) for box in grid(shape, outermost_counts(shape, range(len(shape)), pieces))]


class Add(Operator):
    def result(self, inputs: Sequence[Sizes]) -> Sizes:
        _require_inputs(inputs, 2)
        return _broadcast(inputs)

    def axes(self, inputs: Sequence[Sizes]) -> list[list[Reads]]:
        return _broadcast_axes(inputs, len(self.result(inputs)))

    def machine_ops(self, inputs: Sequence[Sizes], output: Box) -> MachineOps:
        return MachineOps(adds=output.size)


class Gemm(Operator):
    """A third input is a bias."""

    def result(self, inputs: Sequence[Sizes]) -> Sizes:
        _require_inputs(inputs, 2, 3)
        a, b, *bias = inputs
        if min(len(a), len(b)) < 2 or a[-1] != b[-2]:
            raise ValueError(f"it cannot multiply {list(a)} by {list(b)}")
        shape = (*_broadcast([a[:-2], b[:-2]]), a[-2], b[-1])
        if _broadcast([shape, *bias]) != shape:
            raise ValueError(f"its bias {list(bias[0])} is larger than its result {list(shape)}")
        return shape

    def axes(self, inputs: Sequence[Sizes]) -> list[list[Reads]]:
        *batches, rows, columns = _broadcast_axes(inputs, len(self.result(inputs)))
        return [*batches, [read for read in rows if read.input != 1], [read for read in columns if read.input != 0]]

    def machine_ops(self, inputs: Sequence[Sizes], output: Box) -> MachineOps:
        depth = inputs[0][-1]
        return MachineOps(adds=output.size * (max(depth - 1, 0) + len(inputs) - 2), muls=output.size * depth)


class MaxPool(Operator):
    """ONNX's, so a second output holds the indices."""

    kernel_shape: list[Positive]
    strides: list[Positive] | None = None
    dilations: list[Positive] | None = None
    pads: list[Count] | None = None
    auto_pad: Literal[
        "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "notset", "valid", "same_upper", "same_lower", None
    ] = None
    ceil_mode: bool | None = None
    storage_order: Literal[0, 1, None] = None

    def _windows(self, inputs: Sequence[Sizes]) -> list[tuple[int, Reads]]:
        """For each spatial axis, how many windows there are and what they read."""
        _require_inputs(inputs, 1)
        sizes, rank, mode = inputs[0][2:], len(self.kernel_shape), (self.auto_pad or "NOTSET").upper()
        strides, dilations, pads = self.strides or [1] * rank, self.dilations or [1] * rank, self.pads or [0] * 2 * rank
        if not rank or {len(sizes), len(strides), len(dilations), len(pads) / 2} != {rank}:
            raise ValueError(f"its kernel_shape, strides, dilations and pads do not suit an input of {list(inputs[0])}")
        if self.pads and mode != "NOTSET":
            raise ValueError("it cannot have both pads and auto_pad")
        windows = []
        for i, (size, taps, stride) in enumerate(zip(sizes, self.kernel_shape, strides, strict=True)):
            span, before = (taps - 1) * dilations[i] + 1, pads[i]
            slack = size + before + pads[rank + i] - span
            count = (slack + (stride - 1) * bool(self.ceil_mode)) // stride + 1
            if mode.startswith("SAME"):
                count = -(-size // stride)
                before = (max(0, (count - 1) * stride + span - size) + (mode == "SAME_LOWER")) // 2
            elif self.ceil_mode and (count - 1) * stride >= size + before:
                count -= 1
            if count < 1:
                raise ValueError(f"a window of {span} does not fit an axis of {size}")
            windows.append((count, Reads(0, 2 + i, taps, dilations[i], -before, Fraction(stride))))
        return windows

    def result(self, inputs: Sequence[Sizes]) -> Sizes:
        counts = [count for count, _ in self._windows(inputs)]
        return (*inputs[0][:2], *counts)

    def axes(self, inputs: Sequence[Sizes]) -> list[list[Reads]]:
        return [[Reads(0, 0)], [Reads(0, 1)], *([read] for _, read in self._windows(inputs))]

    def machine_ops(self, inputs: Sequence[Sizes], output: Box) -> MachineOps:
        """Padding is not compared, so a window costs one less than the elements that it holds."""
        elements = filled = 1
        for (first, count), (_, read), taps in zip(
            output.spans[2:], self._windows(inputs), self.kernel_shape, strict=True
        ):
            starts = np.arange(first, first + count) * int(read.stride) + reach(read, 0, 1)[0]
            ends = [np.clip(-((starts - edge) // read.dilation), 0, taps) for edge in (0, inputs[0][read.axis])]
            elements, filled = elements * int((ends[1] - ends[0]).sum()), filled * int((ends[1] > ends[0]).sum())
        return MachineOps(compares=math.prod(output.shape[:2]) * (elements - filled))


class Custom(Section):
    """Any tensors are valid, and it is never split."""

    name: str | None = None
    machine_ops: MachineOps = MachineOps()


def _require_inputs(inputs: Sequence[Sizes], *counts: int) -> None:
    if len(inputs) not in counts:
        raise ValueError(f"it takes {' or '.join(map(str, counts))} inputs, not {len(inputs)}")


def _broadcast(shapes: Sequence[Sizes]) -> Sizes:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"it cannot broadcast {' with '.join(str(list(shape)) for shape in shapes)}") from None


def _broadcast_axes(inputs: Sequence[Sizes], rank: int) -> list[list[Reads]]:
    return [
        [Reads(i, len(shape) - back) for i, shape in enumerate(inputs) if back <= len(shape) and shape[-back] != 1]
        for back in range(rank, 0, -1)
    ]
