"""The user's operators stream as their `axes` declare: over windows, over the whole past, or through a state."""

from __future__ import annotations

from typing import Any

from rillet.graph import Node, Reads
from rillet.ops.outside import initial_state_of
from rillet.transforms.pulse.declared.steps import Steps
from rillet.transforms.pulse.declared.windows import Excerpts
from rillet.transforms.pulse.framewise import require_no_length
from rillet.transforms.pulse.hosts import calls_user
from rillet.transforms.pulse.pulser import Pulser
from rillet.transforms.pulse.tracks import Track


def as_declared(pulser: Pulser, node: Node[Any]) -> list[Track] | None:
    """None if it treats each frame by itself, or does not say what it reads."""
    op = node.op
    if op.nested_graphs or not calls_user(op):
        return None
    if not (timed := {(i, axis) for i, wire in enumerate(node.inputs) for axis in pulser.time_axes(wire)}):
        return None
    reads: list[list[Reads]] = []
    for wire, own in zip(node.outputs, op.axes(node.input_facts), strict=False):
        if len(axes := pulser.time_axes(wire)) != 1:
            return None
        reads.append([read for read in own[axes[0]] if (read.input, read.axis) in timed])
        if {(read.input, read.axis) for read in reads[-1]} != timed:
            return None
    every = [read for own in reads for read in own]
    if all(read.is_same_position for read in every):
        return None
    require_no_length(pulser, op)
    is_causal = all(read == Reads(read.input, read.axis, prefix=read.prefix) for read in every)
    if is_causal and (initial := initial_state_of(op, node.input_facts)) is not None:
        return Steps(pulser, node, initial).results
    excerpts = Excerpts(pulser, node)
    return [excerpts.track(wire, own) for wire, own in zip(node.outputs, reads, strict=True)]
