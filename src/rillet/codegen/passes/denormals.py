"""Whether a model may run with denormals flushed to zero.

Flushing keeps a decaying signal from making arithmetic a hundred times slower, and moves a value by about 1e-38.
That is harmless, unless the model divides by the value, takes its logarithm, tests it against zero, or itself states so
small a number.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rillet.graph import BOOL, Array, Graph, Node, is_float
from rillet.graph.graph import is_outside
from rillet.ops import Elementwise, MiniOp, Reduce, ViewOp, Wire, working_dtype
from rillet.ops import elementwise as mini
from rillet.ops.assembly import Assembly

_DEEPEST = 8
_TAME = mini.SQRT, mini.ABS, mini.NEG, mini.CAST, mini.MUL, mini.DIV, mini.MAX, mini.MIN, mini.ADD, mini.WHERE
"""Functions that make no denormal of ordinary numbers."""


def needs_denormals(graph: Graph) -> bool:
    """Of a prepared graph."""
    nodes = list(graph.walk())
    bends = {node.inputs[0].producer for node in nodes if _is_bend(node)}
    return any(_tells_denormals_from_zero(node) for node in nodes if node not in bends)


def _is_bend(node: Node[Any]) -> bool:
    """Whether it is `where(x < 0, f(x), x)`, whose sides meet at 0, as in a leaky ReLU."""
    test = node.inputs[0].producer if node.op == Elementwise(mini.WHERE) else None
    return test is not None and test.op == Elementwise(mini.LESS) and test.inputs[0] is node.inputs[2]


def _tells_denormals_from_zero(node: Node[Any]) -> bool:
    op = node.op
    if not any(is_float(wire.dtype) for wire in node.inputs):
        return False
    if not isinstance(op, Elementwise):
        return not op.families or is_outside(op) or "opaque" in op.families  # the user's code may do anything
    if any(wire.value is not None and _is_denormal(wire.value) for wire in node.inputs):
        return True
    if op.function in (mini.DIV, mini.FMOD):
        return not _is_guarded(node.inputs[1])
    if op.function.signature == "predicate" and any(x.value is not None and not x.value.all() for x in node.inputs):
        return not all(_is_guarded(x) or _is_shifted_by_largest(x) for x in node.inputs)
    return (op.function in (mini.LOG, mini.POW) or op.to == BOOL) and not _is_guarded(node.inputs[0])


def _is_denormal(value: Array) -> bool:
    """As a whole. A few denormals among a layer's biases are only dead channels."""
    if not is_float(value.dtype):
        return False
    largest = np.abs(value.astype(working_dtype(value.dtype))).max(initial=0)
    return bool(0 < largest < np.finfo(largest.dtype).tiny)


def _is_guarded(x: Wire, depth: int = _DEEPEST, power: int = 1) -> bool:
    """Whether `x ** power` is the same with and without flushing, as a rule because an epsilon was added to `x`."""
    node, op = x.producer, x.producer.op
    if not is_float(x.dtype):
        return True
    if x.value is not None:
        size = np.abs(x.value.astype(working_dtype(x.dtype)))
        return not ((size > 0) & (size < np.finfo(size.dtype).tiny)).any()
    if isinstance(op, Reduce) and op.combiner == "add" and _is_softmax_term(node.inputs[0]):
        return True
    if isinstance(op, Elementwise) and any(_is_epsilon(wire, op.function, power) for wire in node.inputs):
        return True
    passes_on = op.function in _TAME if isinstance(op, Elementwise) else isinstance(op, ViewOp | Reduce | Assembly)
    power *= 1 + (op == Elementwise(mini.MUL) and all(operand.value is None for operand in node.inputs))
    return passes_on and depth > 0 and all(_is_guarded(operand, depth - 1, power) for operand in set(node.inputs))


def _is_epsilon(wire: Wire, function: MiniOp, power: int) -> bool:
    """Whether it is a constant that hides a denormal from this function."""
    if wire.value is None or function not in (mini.ADD, mini.SUB, mini.MAX):
        return False
    value = wire.value.astype(working_dtype(wire.dtype))
    limits = np.finfo(value.dtype)
    size, least = (value, limits.tiny) if function is mini.MAX else (np.abs(value), limits.tiny / limits.eps)
    return bool((size >= least ** (1 / power)).all())


def _is_softmax_term(x: Wire) -> bool:
    """Whether it is `exp(x - max(x))`, whose sum is at least 1."""
    exponential = _behind_views(x).producer
    return exponential.op == Elementwise(mini.EXP) and _is_shifted_by_largest(exponential.inputs[0])


def _is_shifted_by_largest(x: Wire) -> bool:
    shifted = _behind_views(x).producer
    largest = _behind_views(shifted.inputs[1]).producer.op if shifted.op == Elementwise(mini.SUB) else None
    return isinstance(largest, Reduce) and largest.combiner == "max"


def _behind_views(x: Wire) -> Wire:
    while isinstance(x.producer.op, ViewOp):
        (x,) = x.producer.inputs
    return x
