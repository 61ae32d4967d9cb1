"""The compiler's buffers as a timetable's tensors: a shape and an address for each, and a box for each strided view."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from rillet.codegen.ir.buffers import Buffer, Weights
from rillet.estimate.boxes import Box, Sizes
from rillet.estimate.hardware import DataType, Memory
from rillet.estimate.simulator.timetable import Layout
from rillet.estimate.work import Lowered, Strided
from rillet.graph import DType, Error, is_float
from rillet.support.memory import ALIGNMENT

_FLOATS: dict[int, DataType] = {1: "fp8", 2: "fp16", 4: "fp32"}
_INTEGERS: dict[int, DataType] = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


def data_type(dtype: DType) -> DataType:
    """Where GWR has no name for it, one of the same width."""
    if dtype.name == "bfloat16":
        return "bf16"
    return (_FLOATS if is_float(dtype) else _INTEGERS).get(dtype.itemsize, "int64")


class Layouts:
    def __init__(self, lowered: Lowered, memories: Sequence[Memory]) -> None:
        uses: dict[Buffer, list[tuple[Strided, Sizes]]] = defaultdict(list)
        for work in lowered.works:
            for operand in work.reads + work.writes:
                uses[operand.buffer].append((operand, work.sizes if operand.shape is None else operand.shape))
        self._dtypes = {buffer: min((x.dtype for x, _ in found), key=_width) for buffer, found in uses.items()}
        shapes = {buffer: self._shape(found) for buffer, found in uses.items()}
        sizes: dict[Hashable, int] = defaultdict(int)
        for buffer, shape in shapes.items():
            home, size = lowered.slots.get(buffer, buffer), math.prod(shape) * _width(self._dtypes[buffer])
            sizes[home] = max(sizes[home], size, buffer.bytes if isinstance(buffer, Weights) else 0)
        addresses = _spread(sizes, memories)
        self.of = {
            buffer: Layout(
                addr=addresses[lowered.slots.get(buffer, buffer)], dtype=data_type(self._dtypes[buffer]), shape=shape
            )
            for buffer, shape in shapes.items()
        }

    def _runs(self, operand: Strided, box: Box) -> tuple[int, list[tuple[int, int]]]:
        """Its lowest position, and the stride and count of each axis that it moves along."""
        scale = operand.dtype.itemsize // _width(self._dtypes[operand.buffer])
        first, runs = operand.offset * scale, [(1, scale)]
        for stride, (start, count) in zip(operand.strides, box.spans, strict=True):
            first += scale * stride * (start if stride > 0 else start + count - 1)
            runs.append((abs(stride) * scale, count))
        return first, [(stride, count) for stride, count in runs if stride and count > 1]

    def _shape(self, uses: list[tuple[Strided, Sizes]]) -> Sizes:
        """An axis for each stride that it is used with, as far as those divide one another."""
        found = [self._runs(operand, Box.whole(shape)) for operand, shape in uses if all(shape)]
        size = max(
            (first + sum(stride * (count - 1) for stride, count in runs) + 1 for first, runs in found), default=0
        )
        shape, outer = [], None
        for stride in sorted({1, *(stride for _, runs in found for stride, _ in runs)}, reverse=True):
            if outer is None or outer % stride == 0:
                shape.append(-(-size // stride) if outer is None else outer // stride)
                outer = stride
        return tuple(shape)

    def box(self, operand: Strided, loops: Box) -> Box:
        """The smallest that holds what these trips of the loops touch."""
        shape, loops = self.of[operand.buffer].shape, loops if operand.shape is None else Box.whole(operand.shape)
        if not loops.size:
            return Box.whole([0] * len(shape))
        first, runs = self._runs(operand, loops)
        spans, period = [], math.prod(shape)
        for size in shape:
            step, low = period // size, first % period
            high = low + sum(stride * (count - 1) for stride, count in runs if stride % period)
            spans.append((low // step, high // step - low // step + 1) if high < period else (0, size))
            period = step
        return Box.of(spans)


def _width(dtype: DType) -> int:
    return min(dtype.itemsize, 8)


def _spread(sizes: dict[Hashable, int], memories: Sequence[Memory]) -> dict[Hashable, int]:
    """Each goes to the least used memory that has room, so that all of them serve."""
    used, addresses = dict.fromkeys(range(len(memories)), 0), {}
    for home, size in sizes.items():
        roomy = [i for i in used if used[i] + size <= memories[i].capacity_bytes]
        if not roomy:
            raise Error(
                f"the model cannot fit: its tensors take {sum(sizes.values()):,} bytes, the largest "
                f"{max(sizes.values()):,}, but the memories hold {[memory.capacity_bytes for memory in memories]}. "
                "Raise capacity_bytes, or use smaller sizes."
            )
        i = min(roomy, key=used.__getitem__)
        addresses[home], used[i] = memories[i].base_address + used[i], used[i] + size + -size % ALIGNMENT
    return addresses
