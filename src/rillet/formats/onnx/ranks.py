"""Tensors whose rank the data decide, as after `nonzero().squeeze()`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rillet.formats.common.operators.shapes import RankInDoubt
from rillet.formats.onnx.registry import MaybeSqueezed, Value
from rillet.graph import LoadError, ShapeError
from rillet.ops import Wire, branch

T = TypeVar("T")


def settled(values: Iterable[T]) -> list[T]:
    """For wherever a rank must be known."""
    values = list(values)
    for value in values:
        if isinstance(value, MaybeSqueezed):
            raise value.doubt
    return values


def either_rank(doubt: RankInDoubt, rest: Callable[[Sequence[Value]], Sequence[Value]]) -> list[Value]:
    """What `rest` makes of the node's results. After a Squeeze, one may still have the axis, and lack it at size 1."""
    usual: list[Wire] = []
    axes: dict[int, int] = {}

    def tensors(way: Callable[[], Sequence[Value]]) -> list[Wire]:
        try:
            results = rest(way())
        except LoadError as error:  # a node that is meant for the other rank. It fails only the runs that come this way
            raise ShapeError(*error.args) from None
        if len(wires := [result for result in results if isinstance(result, Wire)]) < len(results):
            raise doubt
        return wires

    def first_way() -> list[Wire]:
        usual[:] = tensors(doubt.ways[0])
        return usual

    def second_way() -> list[Wire]:
        results = tensors(doubt.ways[1])
        for i, (result, other) in enumerate(zip(results, usual, strict=False)):
            if result.rank == other.rank - 1 and doubt.size is not None and other.shape.count(doubt.size) == 1:
                axes[i] = other.shape.index(doubt.size)
                results[i] = result.unsqueeze(axes[i])
            elif (result.rank, result.dtype) != (other.rank, other.dtype):
                raise doubt
        return results

    results = branch(doubt.condition, first_way, second_way)
    return [MaybeSqueezed(x, axes[i], doubt) if i in axes else x for i, x in enumerate(results)]
