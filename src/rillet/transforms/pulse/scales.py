"""A convolution's history holds its input unscaled, whether or not the scale was folded into its weights.

Snapshots store histories, so they must not depend on that choice.
"""

from __future__ import annotations

from rillet.graph import Graph, Node, Rules
from rillet.graph.graph import ancestry
from rillet.ops import Einsum, Pad, ViewOp, Window, Wire, emit, pointwise
from rillet.transforms.declutter.affine import without_scale
from rillet.transforms.declutter.sensitivity import has_exact_weights

_rewrite = Rules()


def scales_after_windows(graph: Graph) -> Graph:
    """Decluttering the pulsed graph puts each scale back before its windows, and so just after their history."""
    return _rewrite.apply(graph)


@_rewrite(Einsum)
def scale_after_window(node: Node[Einsum]) -> Wire | None:
    for x in node.inputs if has_exact_weights(node) else ():
        views = ancestry([x], lambda step: isinstance(step.op, ViewOp | Pad))
        if any(isinstance(step.op, Window) for step in views) and (scaled := _scaled_last(x)) is not x:
            return emit(node.op, *(scaled if wire is x else wire for wire in node.inputs))
    return None


def _scaled_last(x: Wire) -> Wire:
    if not (found := without_scale(x)):
        return x
    unscaled, function, scale = found
    return pointwise(function, _scaled_last(unscaled), scale)
