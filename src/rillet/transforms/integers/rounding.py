"""What a `Quantize` can take on of the work before it."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillet.graph import F32, F64, I32, I64, Array, Node, has_one_reader
from rillet.graph.graph import evaluate_node
from rillet.ops import Concat, Elementwise, Gather, Reshape, Softmax, Transpose, Wire, constant, emit, pointwise
from rillet.ops import elementwise as mini
from rillet.ops.layers.quantization import quantize
from rillet.ops.quantization import Dequantize, Quantize
from rillet.transforms.declutter.patterns import function_of, made_by, scalar, variables, with_constant
from rillet.transforms.integers.forms import Quantized
from rillet.transforms.integers.table import rewrite

_LONGEST_CHAIN = 256
_LOOK_UP_COST = 64  # in vector operations, since each lane is looked up by itself
_DIVISION_COST = 16
_SOFTMAX_UNIT = 1 << 30


@rewrite(Quantize)
def keep_steps(node: Node[Quantize]) -> Wire | None:
    """Views, pools and Relu between equal scales never leave the integers."""
    x, scale, zero = node.inputs
    found = Quantized.of(x)
    is_sound = found and found.rises and found.has_grid(scale, zero) and x.shape == node.output.shape
    return found.steps if found and is_sound and found.is_bytes else None


@rewrite(Quantize)
def quantize_before_moving(node: Node[Quantize]) -> Wire | None:
    x, scale, zero = node.inputs
    op = x.producer.op
    if not isinstance(op, Concat | Reshape | Transpose) or scale.size != 1 or zero.size != 1 or not has_one_reader(x):
        return None
    return emit(op, *(quantize(part, scale.reshape(()), zero.reshape(()), zero.dtype) for part in x.producer.inputs))


@rewrite(Quantize)
def requantize_sums(node: Node[Quantize]) -> Wire | None:
    """One multiplication takes a sum to its steps. A clip that saturation makes anyway is dropped."""
    x, scale, zero = node.inputs
    if scale.value is None or zero.value is None or not (scale.value > 0).all():
        return None
    limits, clips = np.iinfo(zero.dtype), []
    while (function := function_of(x)) and (clipped := with_constant(x, mini.MAX, mini.MIN)):
        if clipped[0].shape != x.shape:
            return None
        x, (bound,) = clipped[0], evaluate_node(node, [clipped[1], scale.value, zero.value], {})
        if (bound != (limits.min if function is mini.MAX else limits.max)).any():
            clips.append((function, bound.astype(F32) - zero.value))
    sums = Quantized.of(x)
    if not sums or sums.is_bytes or (scalar(scale) == 1 and made_by(x, Dequantize)):
        return None
    steps = Quantized(sums.steps, sums.scale / scale, sums.zero).wire()
    for function, bound in reversed(clips):
        steps = pointwise(function, steps, bound)
    return quantize(steps, 1, zero, zero.dtype)


@rewrite(Quantize)
def look_up_chain(node: Node[Quantize]) -> Wire | None:
    """A pointwise function of one byte is a table. Arithmetic is kept if it is faster and rounds alike everywhere."""
    chain = _chain_before(node)
    if not chain:
        return None
    functions = [step.op.function for step in chain if isinstance(step.op, Elementwise)]
    cost = sum(f.cost.operations + f.cost.divides * _DIVISION_COST for f in functions)
    if all(f.exact for f in functions) and isinstance(cost, int) and cost < _LOOK_UP_COST:
        return None
    source = chain[0].inputs[0]
    values: dict[Wire, Array] = {source: np.arange(256).astype(source.dtype)}
    for step in chain:
        operands = [values[wire] if wire.value is None else wire.value.reshape(1) for wire in step.inputs]
        (values[step.output],) = evaluate_node(step, operands, {})
    return constant(values[node.output]).take(source, 0)  # negative bytes count from the end, where they belong


def _chain_before(last: Node[Quantize]) -> list[Node[Any]] | None:
    """The nodes from one `Dequantize` to `last`, if they are pointwise and all else that they read is a number."""
    chain: list[Node[Any]] = [last]
    for step in chain:
        if len(chain) > _LONGEST_CHAIN or any(wire.value is not None and wire.size != 1 for wire in step.inputs):
            return None
        if isinstance(step.op, Elementwise) or step is last:
            chain += [wire.producer for wire in variables(step) if wire.producer not in chain]
    first, *others = (step for step in chain[1:] if not isinstance(step.op, Elementwise)) if chain[1:] else [last]
    if others or not isinstance(first.op, Dequantize) or variables(first) != [first.inputs[0]]:
        return None
    return sorted(chain, key=lambda step: step.depth) if first.inputs[0].dtype.itemsize == 1 else None


@rewrite(Quantize)
def count_softmax(node: Node[Quantize]) -> Wire | None:
    """Exponentials from a table of integers, whose sum is the same in any order."""
    softmax = made_by(node.inputs[0], Softmax)
    x = softmax and Quantized.of(softmax.inputs[0])
    if not softmax or not x or not x.is_bytes or not x.rises or not x.is_even_along((softmax.op.axis,)):
        return None
    if (scale := scalar(x.scale)) is None:
        return None
    table = np.rint(np.exp(-np.arange(256, dtype=F64) * scale) * _SOFTMAX_UNIT)
    steps = x.steps.astype(I32)
    weights = constant(table, I32).take(steps.max(softmax.op.axis, keepdims=True) - steps, 0)
    total = weights.astype(I64).sum(softmax.op.axis, keepdims=True).astype(F32)
    return emit(node.op, weights.astype(F32) * (1 / total), *node.inputs[1:])


@rewrite(Gather)
def gather_integers(node: Node[Gather]) -> Wire | None:
    """So that a table of embeddings stays in bytes."""
    found = Quantized.of(node.output)
    return found.wire() if found and found.is_bytes else None


@rewrite(Elementwise)
def take_integer_form(node: Node[Elementwise]) -> Wire | None:
    """A mini-op that brings its own form gets it even where nothing reads the integers."""
    found = Quantized.of(node.output) if node.op.function.integer_form else None
    return found.wire() if found else None
