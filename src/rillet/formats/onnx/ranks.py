"""Tensors whose rank the data decide, as after `nonzero().squeeze()`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rillet.formats.common.operators.shapes import AxisInDoubt
from rillet.formats.onnx.registry import MaybeSqueezed, Value
from rillet.ops import Wire, branch, from_sizes

T = TypeVar("T")


def settled(values: Iterable[T]) -> list[T]:
    """For wherever a rank must be known."""
    values = list(values)
    for value in values:
        if isinstance(value, MaybeSqueezed):
            raise value.doubt
    return values


def either_rank(doubt: AxisInDoubt, rest: Callable[[Wire], Sequence[Value]]) -> list[Value]:
    """What `rest` makes of the squeezed tensor. A result may still have the doubtful axis, and lack it at size 1."""
    usual: list[Wire] = []
    axes: dict[int, int] = {}

    def tensors(x: Wire) -> list[Wire]:
        results = rest(x)
        if len(wires := [result for result in results if isinstance(result, Wire)]) < len(results):
            raise doubt
        return wires

    def with_axis() -> list[Wire]:
        usual[:] = tensors(doubt.kept)
        return usual

    def without_axis() -> list[Wire]:
        results = tensors(doubt.dropped())
        for i, (result, other) in enumerate(zip(results, usual, strict=False)):
            if result.rank == other.rank - 1 and other.shape.count(doubt.size) == 1:
                axes[i] = other.shape.index(doubt.size)
                results[i] = result.unsqueeze(axes[i])
            elif result.rank != other.rank:
                raise doubt
        return results

    results = branch(~from_sizes(doubt.size).equal(1), with_axis, without_axis)
    return [MaybeSqueezed(x, axes[i], doubt) if i in axes else x for i, x in enumerate(results)]
