"""Scales and biases: merged with each other, and folded into the weights of a contraction.

Every rule here keeps an exact zero, and gives the same bits where a contraction's input is silent. So a scale never
passes a bias that follows anything else: `(x * a + c) * b` is 0 where `x * a * b + c * b` may be just under it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rillet.graph import Array, Node, has_one_reader
from rillet.ops import (
    Einsum,
    Elementwise,
    MiniOp,
    Pad,
    Reshape,
    Slice,
    Transpose,
    Window,
    Wire,
    constant,
    emit,
    pointwise,
)
from rillet.ops import elementwise as mini
from rillet.transforms.declutter.axes import reshaped_constant
from rillet.transforms.declutter.patterns import (
    REACH,
    function_of,
    is_wide_float,
    made_by,
    product_in_range,
    with_constant,
)
from rillet.transforms.declutter.sensitivity import has_exact_weights, rounding_matters, scales_exactly
from rillet.transforms.declutter.table import rewrite

_MOST_CANCELLATION = 256  # how much larger than a sum its terms may be: about eight bits lost


@dataclass(frozen=True)
class _Step:
    """`x * scale + bias` as one node spells it. What it does not do is None."""

    x: Wire
    scale: Array | None = None
    bias: Array | None = None

    @classmethod
    def of(cls, wire: Wire) -> _Step | None:
        if not is_wide_float(wire.dtype):
            return None
        if found := with_constant(wire, mini.MUL):
            return cls(found[0], scale=found[1])
        if found := with_constant(wire, mini.ADD):
            return cls(found[0], bias=found[1])
        if function_of(wire) is mini.NEG:
            return cls(wire.producer.inputs[0], scale=np.full((1,) * wire.rank, -1, wire.dtype))
        return None

    @classmethod
    def inside(cls, wire: Wire) -> _Step | None:
        """For a step that is about to be merged into its reader."""
        return cls.of(wire) if has_one_reader(wire) else None


@rewrite(Elementwise)
def subtract_by_adding(node: Node[Elementwise]) -> Wire | None:
    if node.op.function is not mini.SUB or not is_wide_float(node.output.dtype):
        return None
    x, bias = node.inputs
    return None if bias.value is None else x + -bias


@rewrite(Elementwise)
def merge_scales(node: Node[Elementwise]) -> Wire | None:
    """`x * a * b`."""
    outer = _Step.of(node.output)
    if not outer or outer.scale is None or not (inner := _Step.inside(outer.x)) or inner.scale is None:
        return None
    scale = _scaled(inner.scale, outer.scale)
    is_exact = scales_exactly(inner.scale) or scales_exactly(outer.scale)
    return inner.x * scale if scale is not None and (is_exact or not rounding_matters(node.output)) else None


@rewrite(Elementwise)
def merge_biases(node: Node[Elementwise]) -> Wire | None:
    """`sums + a + b`, as a layer's own bias and a batch norm's leave it."""
    outer = _Step.of(node.output)
    if not outer or outer.bias is None or not (inner := _Step.inside(outer.x)) or inner.bias is None:
        return None
    if not made_by(inner.x, Einsum) or not _stays_small(inner.bias, outer.bias):
        return None
    with np.errstate(all="ignore"):
        bias = np.asarray(inner.bias + outer.bias)
    # `sums + 1 + 1e-10` must keep its epsilon, and `sums + 2**23 - 2**23` must round.
    earlier, later, merged = (float(np.abs(value).max(initial=0)) for value in (inner.bias, outer.bias, bias))
    if not np.isfinite(merged) or earlier > _MOST_CANCELLATION * min(later, merged):
        return None
    return None if rounding_matters(node.output) else inner.x + bias


@rewrite(Elementwise)
def fold_scale_after_einsum(node: Node[Elementwise]) -> Wire | None:
    step = _Step.of(node.output)
    if not step or step.scale is None or step.x.shape != node.output.shape:
        return None
    folded = _scaled_at_source(step.x, step.scale, REACH)
    if folded is None or scales_exactly(step.scale):
        return folded
    source = step.x
    while found := with_constant(source, mini.ADD, mini.MAX, mini.MIN):
        source = found[0]
    return None if has_exact_weights(source.producer) or rounding_matters(node.output) else folded


def _scaled_at_source(x: Wire, scale: Array, reach: int) -> Wire | None:
    """`x * scale`, if `x` comes from constant weights by way of biases and clips."""
    if not reach or not has_one_reader(x):
        return None
    if einsum := made_by(x, Einsum):
        return _with_scaled_weights(einsum.op, einsum.inputs, scale, einsum.op.result)
    function, found = function_of(x), with_constant(x, mini.ADD, mini.MAX, mini.MIN)
    if not function or not found or found[0].shape != x.shape:
        return None
    source, operand = found
    scaled = _scaled(operand, scale) if operand.any() else operand
    if scaled is None or (function is not mini.ADD and not (scale > 0).all()):
        return None
    inner = _scaled_at_source(source, scale, reach - 1)
    return inner and pointwise(function, inner, scaled)


@rewrite(Einsum)
def fold_scale_before_einsum(node: Node[Einsum]) -> Wire | None:
    for side, x in enumerate(node.inputs):
        if node.inputs[1 - side].value is not None and (found := without_scale(x)):
            unscaled, function, scale = found
            if function is mini.DIV or (has_exact_weights(node) and not scales_exactly(scale)):
                return None
            inputs = (unscaled, node.inputs[1]) if side == 0 else (node.inputs[0], unscaled)
            return _with_scaled_weights(node.op, inputs, scale, node.op.operands[side])
    return None


def without_scale(x: Wire, reach: int = REACH) -> tuple[Wire, MiniOp, Array] | None:
    """`x` as a wire times or over a constant, if it is a view or a zero-padded copy of such."""
    if not reach or not has_one_reader(x):
        return None
    node = x.producer
    if not isinstance(node.op, Transpose | Reshape | Window | Slice | Pad):
        return _last_scale(x)
    if not (found := without_scale(node.inputs[0], reach - 1)):
        return None
    source, function, scale = found
    moved: Array | None = None
    match node.op:
        case Transpose(order):
            moved = scale.transpose(order)
        case Reshape(shape):
            moved = reshaped_constant(scale, source.shape, shape)
        case Window(axis) if scale.shape[axis] == 1:
            moved = scale[..., None]
        case Slice(axis) | Pad(axis, value=0) if scale.shape[axis] == 1:
            moved = scale
    return None if moved is None else (emit(node.op, source), function, moved)


def _last_scale(x: Wire) -> tuple[Wire, MiniOp, Array] | None:
    """Not one that ends an earlier layer or affine map: a stream's history, and so a snapshot, holds that whole."""
    if function_of(x) is mini.DIV and is_wide_float(x.dtype):
        source, function, scale = x.producer.inputs[0], mini.DIV, x.producer.inputs[1].value
    elif step := _Step.of(x):
        source, function, scale = step.x, mini.MUL, step.scale
    else:
        return None
    if scale is None or source.shape != x.shape or not np.isfinite(scale).all():
        return None
    unshifted = source
    while (inner := _Step.inside(unshifted)) and inner.bias is not None:
        unshifted = inner.x
    ends_earlier = (inner and unshifted is not source) or _scaled_at_source(source, scale, REACH)
    return None if ends_earlier else (source, function, scale)


def _with_scaled_weights(op: Einsum, inputs: tuple[Wire, ...], scale: Array, labels: tuple[int, ...]) -> Wire | None:
    """The contraction with a constant operand multiplied by `scale`, whose axes have these labels."""
    varying = [label for label, size in zip(labels, scale.shape, strict=True) if size != 1]
    for side, own in enumerate(op.operands):
        weights = inputs[side].value
        if weights is None or not set(varying) <= set(own):
            continue
        aligned = scale.squeeze().transpose([varying.index(label) for label in own if label in varying])
        aligned = np.expand_dims(aligned, [axis for axis, label in enumerate(own) if label not in varying])
        if (scaled := product_in_range(weights, aligned)) is not None:
            return emit(op, *(constant(scaled) if i == side else wire for i, wire in enumerate(inputs)))
    return None


def _scaled(value: Array, scale: Array) -> Array | None:
    return product_in_range(value, scale) if _stays_small(value, scale) else None


def _stays_small(a: Array, b: Array) -> bool:
    """A row and a column would merge into a whole matrix."""
    return np.broadcast(a, b).size <= max(a.size, b.size)
