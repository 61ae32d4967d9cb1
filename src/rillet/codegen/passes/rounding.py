"""Rounding to bytes in few instructions. Between two layers, that costs as much as a small layer itself."""

from __future__ import annotations

from typing import Any

from rillet.graph import F32, I32, DType, Graph, Node, Rules
from rillet.ops import Elementwise, Wire
from rillet.ops import elementwise as mini
from rillet.ops.layers.pointwise import reinterpreted
from rillet.ops.quantization import NEAREST, within_steps

_SHIFT = 1.5 * 2**23
"""Adding this rounds a small float to a whole number, which is then also in the low 16 bits of the sum."""

_rewrite = Rules()


def converted(x: Wire, dtype: DType, shift: int = 0) -> Wire:
    """`x + shift`, for bytes `x` and a `dtype` that holds the result. Where they are just made, it skips them."""
    rounding = _rounding_before(x.producer)
    if not rounding:
        return (x.astype(I32) + shift if shift else x).astype(dtype)
    steps, zero = rounding.inputs
    shifted = within_steps(steps, zero, x.dtype) + _SHIFT
    if dtype == F32:
        return shifted - (_SHIFT - shift - zero)
    assert dtype.itemsize <= 2
    bits, offset = reinterpreted(shifted, I32), zero.astype(I32) + shift
    return (bits if offset.value is not None and not offset.value.any() else bits + offset).astype(dtype)


def rounded(x: Wire, dtype: DType) -> Wire:
    """The nearest whole numbers, for floats that `dtype`, of 16 bits or fewer, holds."""
    return reinterpreted(x + _SHIFT, I32).astype(dtype)


def round_quickly(graph: Graph) -> Graph:
    """For the bytes that `converted` has not skipped."""
    return _rewrite.apply(graph) if any(map(_rounding_before, graph.walk())) else graph


@_rewrite(Elementwise)
def round_by_adding(node: Node[Elementwise]) -> Wire | None:
    return converted(node.output, node.output.dtype) if _rounding_before(node) else None


def _rounding_before(cast: Node[Any]) -> Node[Elementwise] | None:
    if not isinstance(cast.op, Elementwise) or cast.op.function is not mini.CAST or cast.op.to not in NEAREST:
        return None
    node: Node[Any] = cast.inputs[0].producer
    return node if node.op == Elementwise(NEAREST[cast.op.to]) else None
