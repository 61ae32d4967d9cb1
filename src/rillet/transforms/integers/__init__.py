"""From `Quantize` and `Dequantize` around float layers to integer arithmetic in core operators."""

from __future__ import annotations

from rillet.graph import Graph, Node, Rules, Validation
from rillet.ops import Elementwise, Reshape, Transpose, Wire
from rillet.ops.layers.quantization import LEAST_RANGE, restored, rounded
from rillet.ops.quantization import Dequantize, Quantize
from rillet.transforms.declutter import declutter
from rillet.transforms.declutter.patterns import REACH
from rillet.transforms.integers import rounding, sums  # noqa: F401
from rillet.transforms.integers.table import rewrite

_spell_out = Rules()


def on_integers(graph: Graph) -> Graph:
    """From a decluttered graph to another."""
    return declutter(_spell_out.apply(rewrite.apply(graph)))


@_spell_out(Dequantize)
def spell_out_dequantize(node: Node[Dequantize]) -> Wire:
    return restored(*node.inputs)


@_spell_out(Quantize)
def spell_out_quantize(node: Node[Quantize]) -> Wire:
    """Division is slow, and decides only ties. Those mean nothing once a sum or an approximation has rounded."""
    x, scale, zero = node.inputs
    is_safe = scale.value is None or bool((abs(scale.value) > LEAST_RANGE).all())
    return rounded(x * (1 / scale) if is_safe and _has_been_rounded(x) else x / scale, zero)


def _has_been_rounded(x: Wire) -> bool:
    for _ in range(REACH):
        node = x.producer
        if node.op.validation is Validation.ROUNDING:
            return True
        if not isinstance(node.op, Elementwise | Reshape | Transpose) or node.output.dtype.itemsize == 1:
            return False
        x = max(node.inputs, key=lambda wire: wire.producer.depth)
    return False
