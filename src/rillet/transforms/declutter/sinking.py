"""Views sink below pointwise work and reductions, where they meet other views and cancel."""

from __future__ import annotations

import numpy as np

from rillet.graph import Array, Node, has_one_reader
from rillet.ops import Broadcast, Elementwise, Reduce, Reshape, Transpose, Window, Wire, constant, emit
from rillet.ops.elementwise import DIV, MUL
from rillet.transforms.declutter.axes import Arrangement, reshaped_constant
from rillet.transforms.declutter.patterns import made_by, variables
from rillet.transforms.declutter.table import rewrite


@rewrite(Elementwise)
def sink_broadcasts(node: Node[Elementwise]) -> Wire | None:
    """Elementwise broadcasts by itself, so repeated operands shrink, constant ones too."""
    operands = [_unrepeated(wire) for wire in node.inputs]
    if tuple(operands) == node.inputs:
        return None
    return emit(node.op, *operands).broadcast_to(node.output.shape)


def _unrepeated(wire: Wire) -> Wire:
    if inner := made_by(wire, Broadcast):
        (x,) = inner.inputs
        only_stretches = all(old in (1, new) for old, new in zip(x.shape, wire.shape, strict=True))
        return x if only_stretches else wire
    if (value := wire.value) is None or value.size <= 1:
        return wire
    for axis in range(value.ndim):
        if value.shape[axis] > 1 and _repeats_along(value, axis):
            value = value[(slice(None),) * axis + (slice(1),)]
    return wire if value.shape == wire.shape else constant(value)


def _repeats_along(value: Array, axis: int) -> bool:
    bits = np.moveaxis(value.view(f"u{value.itemsize}"), axis, 0)  # tells -0 from 0, and finds NaN equal to NaN
    return bool((bits[0] == bits[-1]).all() and (bits == bits[0]).all())


@rewrite(Elementwise)
def sink_transposes(node: Node[Elementwise]) -> Wire | None:
    moving = variables(node)
    view = made_by(moving[0], Transpose) if moving else None
    if not view or not all(wire.producer.op == view.op and has_one_reader(wire) for wire in moving):
        return None
    operands = [wire.producer.inputs[0] if wire in moving else wire.transpose(view.op.inverse) for wire in node.inputs]
    return emit(node.op, *operands).transpose(view.op.order)


@rewrite(Elementwise)
def sink_reshapes(node: Node[Elementwise]) -> Wire | None:
    moving, shape = variables(node), node.output.shape
    if not moving or not all(made_by(w, Reshape) and w.shape == shape and has_one_reader(w) for w in moving):
        return None
    source, *others = {wire.producer.inputs[0].shape for wire in moving}
    if others:
        return None
    operands = []
    for wire in node.inputs:
        if wire.value is None:
            operands.append(wire.producer.inputs[0])
        elif (value := reshaped_constant(wire.value, shape, source)) is not None:
            operands.append(constant(value))
        else:
            return None
    return emit(node.op, *operands).reshape(shape)


@rewrite(Elementwise)
def scale_before_window(node: Node[Elementwise]) -> Wire | None:
    """Windows overlap, so scaling them would scale each element once for every tap."""
    match variables(node):
        case [x] if (window := made_by(x, Window)) and has_one_reader(x) and x.shape == node.output.shape:
            constants = [wire for wire in node.inputs if wire is not x]
            if node.op.function in (MUL, DIV) and all(c.shape[window.op.axis] == c.shape[-1] == 1 for c in constants):
                operands = (window.inputs[0] if wire is x else wire.squeeze(-1) for wire in node.inputs)
                return emit(window.op, emit(node.op, *operands))
    return None


@rewrite(Reduce)
def reduce_before_arranging(node: Node[Reduce]) -> Wire | None:
    seen = Arrangement.of(node.inputs[0])
    if not seen.views or not all(map(has_one_reader, seen.views)):
        return None
    over = [source for axis in node.op.over if (source := seen.axes[axis]) is not None]
    return seen.applied_to(seen.source.reduce(node.op.combiner, over, keepdims=True))
