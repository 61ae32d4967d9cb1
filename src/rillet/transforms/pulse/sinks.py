"""Attention sinks: a few logits that join the softmax after the keys, and whose shares are dropped.

They would give the keys' axis a far end that every query sees. But they only add to the softmax's denominator.
"""

from __future__ import annotations

import math

from rillet.graph import Graph, Node, Rules, dims
from rillet.ops import Concat, Elementwise, Reduce, Slice, Softmax, Wire
from rillet.ops import elementwise as mini
from rillet.ops.functions import concatenate, exp, where
from rillet.transforms.declutter.patterns import made_by


def with_sinks_apart(graph: Graph, symbol: str) -> Graph:
    rewrite = Rules()

    @rewrite(Slice)
    def sinks_into_denominator(node: Node[Slice]) -> Wire | None:
        axis, softmax = node.op.axis, made_by(node.inputs[0], Softmax)
        if not softmax or softmax.op.axis != axis:
            return None
        joined = made_by(_unshifted(softmax.inputs[0], axis), Concat)
        if not joined or joined.op.axis != axis or sum(symbol in dims.symbols_of(n) for n in node.output.shape) < 2:
            return None
        for scores, start in zip(joined.inputs, joined.op.starts(joined.input_facts), strict=False):
            sinks = [x for x in joined.inputs if isinstance(x.shape[axis], int)]
            if node.op == Slice(axis, start, scores.shape[axis]) and 0 < len(sinks) == len(joined.inputs) - 1:
                return None if scores in sinks else _shares(scores, concatenate(sinks, axis), axis)
        return None

    return rewrite.apply(graph)


def _unshifted(x: Wire, axis: int) -> Wire:
    """A softmax subtracts the largest by itself."""
    if x.producer.op == Elementwise(mini.SUB):
        whole, largest = x.producer.inputs
        if largest.producer.op == Reduce("max", (axis,)) and largest.producer.inputs == (whole,):
            return whole
    return x


def _shares(scores: Wire, sinks: Wire, axis: int) -> Wire:
    largest = scores.max(axis, keepdims=True)
    weights = where(scores.equal(-math.inf), 0, exp(scores - largest))  # a query may see nothing but the sinks
    return weights / (weights.sum(axis, keepdims=True) + exp(sinks - largest).sum(axis, keepdims=True))
