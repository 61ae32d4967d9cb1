"""What an operator does with the whole clip, in the words of a refusal."""

from __future__ import annotations

from typing import Any

from rillet.graph import Node
from rillet.graph.graph import is_outside
from rillet.ops import Argsort, Concat, Gather, Pad, Reduce, Reshape, Scatter, Slice, Softmax, Window
from rillet.ops.reductions import Contraction
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import Refusal

_REDUCTIONS = {
    "add": ("it sums or averages over the whole clip", "Use a cumulative or per-frame norm, or a sliding window."),
    "mul": ("it multiplies over the whole clip", "Use a running product, or a sliding window."),
    "max": ("it looks for the largest value in the whole clip", "Use a running maximum, or a sliding window."),
    "min": ("it looks for the smallest value in the whole clip", "Use a running minimum, or a sliding window."),
}


def across_time(pulser: Pulser, node: Node[Any]) -> Refusal:
    """For a node that does not treat each frame by itself, and that no rule can stream."""
    most = max(len(pulser.time_axes(wire)) for wire in node.inputs + node.outputs)
    if most > 2:
        return Refusal(f"the sizes of {most} of its axes depend on the clip's length", "Give all but two a fixed size.")
    match node.op:
        case Reduce(combiner=combiner):
            return Refusal(*_REDUCTIONS[combiner])
        case Softmax():
            return Refusal("its softmax runs over the whole clip", "Take it over features, or over a window of frames.")
        case Contraction():
            return Refusal("it sums products over the whole clip", "Use a cumulative sum, or a windowed mask.")
        case Argsort():
            return Refusal(
                "it sorts the frames of the whole clip", "Sort within each frame, or within a sliding window."
            )
        case Gather():
            return Refusal(
                "it picks frames by index, from anywhere in the clip as far as can be proved",
                "Pick them by slicing and padding.",
            )
        case Scatter():
            return Refusal(
                "it puts frames in place by index, anywhere in the clip as far as can be proved",
                "Place them by padding, slicing and adding.",
            )
        case Concat() | Pad() | Reshape() | Slice() | Window() if most == 2:
            return Refusal(
                "it shifts or regroups a tensor with two time axes, in a way that rillet cannot follow",
                "Rearrange the frames while they have one time axis.",
            )
        case Concat() | Pad() | Reshape() | Slice() | Window():
            return Refusal("it fits the clip into a fixed length", "Let the length follow the clip's.")
        case op if "opaque" in op.families:
            return Refusal(
                "it runs in Python, so rillet cannot tell which frames it reads",
                "Give it axes=, or leave out facts=, so that it is traced.",
            )
        case op if is_outside(op):
            return Refusal(f"{op.name} does not declare which frames it reads", "Give it an axes or expand method.")
        case op if op.nested_graphs:
            return Refusal("it loops or branches over a tensor with two time axes", "Move that work out of there.")
    return Refusal(f"rillet cannot tell which frames its {node.op.name} reads")
