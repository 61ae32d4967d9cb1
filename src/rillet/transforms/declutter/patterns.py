"""Small questions that rules of every family ask about nodes and constants."""

from __future__ import annotations

from typing import Any, TypeVar, cast

import numpy as np

from rillet.graph import Array, DType, Node, Op
from rillet.graph.facts import F32, F64
from rillet.ops import Elementwise, MiniOp, Wire

OpT = TypeVar("OpT", bound=Op)

REACH = 12
"""How many nodes a rule may look back through. A bound keeps the pass linear."""


def made_by(wire: Wire, op_type: type[OpT]) -> Node[OpT] | None:
    return cast(Node[OpT], wire.producer) if isinstance(wire.producer.op, op_type) else None


def function_of(wire: Wire) -> MiniOp | None:
    op = wire.producer.op
    return op.function if isinstance(op, Elementwise) else None


def with_constant(wire: Wire, *functions: MiniOp) -> tuple[Wire, Array] | None:
    """(x, c) if `wire` is `f(x, c)` or `f(c, x)`, for one of these commutative functions."""
    if function_of(wire) not in functions:
        return None
    a, b = wire.producer.inputs
    return (a, b.value) if b.value is not None else (b, a.value) if a.value is not None else None


def variables(node: Node[Any]) -> list[Wire]:
    """The distinct inputs that are not constant."""
    return [wire for wire in dict.fromkeys(node.inputs) if wire.value is None]


def scalar(wire: Wire) -> float | None:
    value = wire.value
    return value.item() if value is not None and value.size == 1 else None


def is_wide_float(dtype: DType) -> bool:
    """Narrower floats round and overflow too soon for arithmetic to be rearranged."""
    return dtype in (F32, F64)


def product_in_range(a: Array, b: Array) -> Array | None:
    """`a * b`, unless it is not finite, or a factor's digits are lost to underflow."""
    with np.errstate(all="ignore"):
        product: Array = np.asarray(a * b)
    limits, size = np.finfo(product.dtype), np.abs(product)
    if not limits.tiny / limits.eps <= size.max(initial=0) <= limits.max:
        return None
    if (small := size < limits.tiny).any():  # unless a factor is as good as zero itself, as in a dead channel
        factors = (np.abs(np.broadcast_to(factor, size.shape)[small]) for factor in (a, b))
        return None if (np.minimum(*factors) >= limits.tiny / limits.eps).any() else product
    return product
