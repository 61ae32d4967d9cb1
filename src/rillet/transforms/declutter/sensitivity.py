"""Where a rewrite may not change how a value is rounded.

Reassociating moves a result by an ulp or so. That is harmless until the result meets a step, as in `floor(x / 49)`, or
the edge of a function's domain, as in `log(cosine + 1 + 1e-8)` and `sqrt(1 - x / 3)`. There an ulp decides everything.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rillet.graph import Array, Node, readers_of, scope
from rillet.graph.facts import is_float
from rillet.ops import Einsum, Elementwise, Softmax, Wire
from rillet.ops import elementwise as mini
from rillet.ops.quantization import Quantize
from rillet.transforms.declutter.patterns import function_of, scalar

_MOST_WIRES = 256  # looked at for one question. Past this, the answer is the safe one
_SAMPLED_WEIGHTS = 512
_SHORT_MANTISSA = 6  # bits
_STEPS_AND_EDGES = mini.FLOOR, mini.CEIL, mini.ROUND, mini.FMOD, mini.LOG, mini.SQRT


def rounding_matters(wire: Wire) -> bool:
    """For rules: whether `wire` can reach a node that magnifies its last bit, before one that rounds it away."""
    reached, seen = [wire], {wire}
    for value in reached:
        for reader in readers_of(value):
            if reader is None:
                if scope.current_scope().parent:  # a body cannot see who reads its outputs
                    return True
            elif _magnifies(reader) and not _only_bends(reader):
                return True
            elif not _rounds_anyway(reader):
                reached += (output for output in reader.outputs if output not in seen and is_float(output.dtype))
                seen.update(reader.outputs)
        if len(reached) > _MOST_WIRES:
            return True
    return False


def scales_exactly(scale: Array) -> bool:
    """Whether every element is a power of two or its negative."""
    return bool((np.abs(np.frexp(scale)[0]) == 0.5).all())


def has_exact_weights(node: Node[Any]) -> bool:
    """Whether a contraction's weights are short numbers, like a box or a Sobel filter's, whose sums can be exact."""
    for weights in (wire.value for wire in node.inputs):
        if weights is not None and is_float(weights.dtype):
            sample = weights.flat[:: weights.size // _SAMPLED_WEIGHTS | 1].astype(np.float64)
            return bool((np.frexp(sample)[0] * 2**_SHORT_MANTISSA % 1 == 0).all())
    return False


def _magnifies(node: Node[Any]) -> bool:
    op = node.op
    if op.nested_graphs:
        return any(_magnifies(inner) for body in op.nested_graphs.values() for inner in body.nodes)
    if not any(is_float(wire.dtype) for wire in node.inputs):
        return False
    if not isinstance(op, Elementwise):
        return not op.families  # an operator from outside may do anything
    if op.function is mini.DIV:
        return node.inputs[1].value is None
    if op.function is mini.POW:
        exponent = scalar(node.inputs[1])
        return exponent is None or exponent < 0 or exponent % 1 != 0
    return op.function in _STEPS_AND_EDGES or op.function.formula is not None or not is_float(node.output.dtype)


def _only_bends(node: Node[Any]) -> bool:
    """Whether it is the test in `where(x < 0, x * slope, x)`, whose two sides meet at 0."""
    if node.op != Elementwise(mini.LESS) or scalar(node.inputs[1]) != 0:
        return False
    x = node.inputs[0]
    return all(
        reader is not None
        and reader.op == Elementwise(mini.WHERE)
        and reader.inputs[2] is x
        and function_of(reader.inputs[1]) is mini.MUL
        and x in reader.inputs[1].producer.inputs
        for reader in readers_of(node.output)
    )


def _rounds_anyway(node: Node[Any]) -> bool:
    """Whether no two engines agree on its last bit. Only a zero passes it exactly, and every rewrite keeps zeros."""
    if isinstance(node.op, Einsum):
        return any(wire.value is not None for wire in node.inputs) and not has_exact_weights(node)
    return isinstance(node.op, Softmax | Quantize)
