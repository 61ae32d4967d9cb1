"""Seeing a float wire as integers on a scale, through whatever can be done to the integers instead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rillet import ops
from rillet.graph import F32, F64, I32, Node
from rillet.ops import Wire, reshape_groups
from rillet.ops import elementwise as mini
from rillet.ops.quantization import BYTES, Dequantize
from rillet.transforms.declutter.patterns import scalar

_REACH = 24
_WHOLE = 1e-6  # a bias this near a whole number of steps was stored as one
_FARTHEST_ZERO = 1 << 30


@dataclass(frozen=True)
class Quantized:
    """`(steps - zero) * scale`. `steps` has the whole shape, and the others broadcast to it."""

    steps: Wire
    scale: Wire
    zero: Wire

    @classmethod
    def of(cls, wire: Wire, reach: int = _REACH) -> Quantized | None:
        node, op = wire.producer, wire.producer.op
        if isinstance(op, Dequantize):
            steps, scale, zero = node.inputs
            return cls(steps.broadcast_to(wire.shape), _shrunk(scale), _shrunk(zero))
        if not reach or wire.dtype not in (F32, I32):
            return None
        if isinstance(op, ops.Concat):
            return _joined(op, node.inputs, reach - 1)
        if isinstance(op, ops.ViewOp | ops.Pad | ops.Gather):
            source = cls.of(node.inputs[0], reach - 1)
            return source and source.moved(node)
        if isinstance(op, ops.Elementwise) and op.function.integer_form:
            return _by_own_form(node, op.function.integer_form, reach - 1)
        if isinstance(op, ops.Elementwise) and op.function in _FORMS:
            for x, *others in dict.fromkeys((node.inputs, node.inputs[::-1])):
                is_main = x.shape == wire.shape and all(y.value is not None or y.shape != x.shape for y in others)
                if is_main and (source := cls.of(x, reach - 1)):
                    return _FORMS[op.function](op, source, *others)
        return None

    @property
    def is_bytes(self) -> bool:
        return self.steps.dtype in BYTES

    @property
    def rises(self) -> bool:
        """Whether more steps are known to be a larger number."""
        return self.scale.value is not None and bool((self.scale.value > 0).all())

    def wire(self) -> Wire:
        return ops.emit(Dequantize(), self.steps, self.scale, self.zero)

    def is_even_along(self, axes: tuple[int, ...]) -> bool:
        return all(self.scale.shape[axis] == self.zero.shape[axis] == 1 for axis in axes)

    def has_grid(self, scale: Wire, zero: Wire) -> bool:
        return _same(self.scale, scale) and _same(self.zero, zero)

    def moved(self, node: Node[Any]) -> Quantized | None:
        """After a view, a Gather or a Pad."""
        op = node.op
        if not isinstance(op, ops.Pad):
            scale, zero = (_following(parameter, node) for parameter in (self.scale, self.zero))
            return Quantized(ops.emit(op, self.steps, *node.inputs[1:]), scale, zero)
        if not self.is_bytes or not self.is_even_along((op.axis,)) or (op.mode == "constant" and op.value != 0):
            return None
        if (zero_point := scalar(self.zero)) is not None:
            return replace(self, steps=ops.emit(replace(op, value=zero_point), self.steps))
        return replace(self, steps=ops.emit(op, self.steps - self.zero) + self.zero)  # what wraps round wraps back


def _by_own_form(node: Node[Any], form: Callable[..., Quantized | None], reach: int) -> Quantized | None:
    """For a mini-op from outside. Its first operand comes as integers, and the others as they are."""
    x, *others = node.inputs
    source = Quantized.of(x, reach) if x.shape == node.output.shape else None
    return source and form(source, *others)


def _following(parameter: Wire, node: Node[Any]) -> Wire:
    """What broadcasts to the node's output as `parameter` does to its input."""
    op, before, after = node.op, node.inputs[0].shape, node.output.shape
    if parameter.size == 1:
        return parameter.reshape([1] * len(after))
    match op:
        case ops.Broadcast():
            return parameter
        case ops.Slice(axis) | ops.Gather(axis) if parameter.shape[axis] == 1:
            return parameter
        case ops.Window(axis) if parameter.shape[axis] == 1:
            return parameter[..., None]
        case ops.Reshape():
            groups = [g for g in reshape_groups(before, after) if any(parameter.shape[axis] != 1 for axis in g[0])]
            old, new = ({axis for group in groups for axis in group[side]} for side in (0, 1))
            spread = parameter.broadcast_to(dim if axis in old else 1 for axis, dim in enumerate(before))
            return spread.reshape(dim if axis in new else 1 for axis, dim in enumerate(after))
    assert isinstance(op, ops.Transpose | ops.Slice | ops.Gather | ops.Window)
    return ops.emit(op, parameter, *node.inputs[1:])


def _joined(op: ops.Concat, wires: tuple[Wire, ...], reach: int) -> Quantized | None:
    parts: list[Quantized] = []
    for wire in wires:
        part = Quantized.of(wire, reach // 2)
        if not part or not part.is_even_along((op.axis,)) or part.steps.dtype != (parts or [part])[0].steps.dtype:
            return None
        parts.append(part)
    if not all(part.has_grid(parts[0].scale, parts[0].zero) for part in parts):
        return None
    return replace(parts[0], steps=ops.emit(op, *(part.steps for part in parts)))


def _same(a: Wire, b: Wire) -> bool:
    if a.value is not None and b.value is not None:
        return a.dtype == b.dtype and bool((a.value == b.value).all())
    return a is b or (a.size == 1 and _unshaped(a) is _unshaped(b))


def _unshaped(x: Wire) -> Wire:
    return _unshaped(x.producer.inputs[0]) if isinstance(x.producer.op, ops.Reshape) else x


def _shrunk(parameter: Wire) -> Wire:
    """Files often repeat one zero point for every channel."""
    value = parameter.value
    if value is None or value.size <= 1 or (value != value.flat[0]).any():
        return parameter
    return ops.constant(value.flat[0]).with_rank(value.ndim)


IntegerForm: TypeAlias = Callable[..., Quantized | None]
"""From the operator, its quantized operand and any other operand, which is constant or smaller, to the result."""
FormT = TypeVar("FormT", bound=IntegerForm)

_FORMS: dict[ops.MiniOp, IntegerForm] = {}


def integer_form(*functions: ops.MiniOp) -> Callable[[FormT], FormT]:
    """For the built-in mini-ops. Those with two operands must commute."""

    def register(form: FormT) -> FormT:
        _FORMS.update(dict.fromkeys(functions, form))
        return form

    return register


@integer_form(mini.MUL)
def scale_the_scale(op: ops.Elementwise, x: Quantized, factor: Wire) -> Quantized:
    return replace(x, scale=x.scale * factor)


@integer_form(mini.NEG)
def negate_the_scale(op: ops.Elementwise, x: Quantized) -> Quantized:
    return replace(x, scale=-x.scale)


@integer_form(mini.ADD)
def move_the_zero(op: ops.Elementwise, x: Quantized, bias: Wire) -> Quantized | None:
    """Only for sums, whose zero may lie between two steps."""
    scale, zero = x.scale.value, x.zero.value
    if x.is_bytes or bias.value is None or scale is None or zero is None or scale.dtype != F32:
        return None
    with np.errstate(all="ignore"):
        steps = bias.value.astype(F64) / scale
        whole = np.rint(steps)
        moved = zero - np.where(np.abs(steps - whole) <= _WHOLE * np.abs(whole), whole, steps)
    if not (np.abs(moved) < _FARTHEST_ZERO).all():
        return None
    return replace(x, zero=ops.constant(moved, F32 if (moved % 1).any() else I32))


@integer_form(mini.MAX, mini.MIN)
def clamp_the_steps(op: ops.Elementwise, x: Quantized, bound: Wire) -> Quantized | None:
    """Zero is the one number that every scale has a step for."""
    return replace(x, steps=ops.emit(op, x.steps, x.zero)) if x.is_bytes and x.rises and scalar(bound) == 0 else None


@integer_form(mini.CAST)
def count_in_integers(op: ops.Elementwise, x: Quantized) -> Quantized | None:
    is_whole = x.is_bytes and scalar(x.scale) == 1
    return replace(x, scale=x.scale.astype(I32)) if is_whole and op.to == I32 else None
