"""Contractions with weights, specialized for the processor: in stages, or on narrower numbers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.options import Sizes
from rillet.codegen.passes.rounding import converted, round_quickly
from rillet.graph import Array, CompileError, DType, Graph, Node, Rules, dims, has_one_reader, scope
from rillet.graph.facts import F32, I32, dtype_named
from rillet.ops import Einsum, Elementwise, MixedEinsum, Pad, ViewOp, Wire, constant, emit, pad
from rillet.ops import elementwise as mini
from rillet.ops.quantization import FEWEST_DOTTED, pair_sums
from rillet.ops.reductions import Contraction, working_dtype
from rillet.target.dots import LARGEST_PAIR, DotInstruction
from rillet.target.processors import Target

_DEEPEST_BYTES = 8 << 10  # of the weights for one result, in one stage
_MANY_ROWS = 16  # with fewer, the time goes into reading the weights
_FEWEST_HALVED = 256  # weights
_EXACT_IN_FLOATS = 1 << 24
_I8, _U8 = dtype_named("i8"), dtype_named("u8")


@dataclass(frozen=True)
class SumInFloats(MixedEinsum):
    """Of float32 operands that hold whole numbers, so small that every partial sum is exact."""

    def dtype_of(self, left: DType, right: DType) -> DType:
        return self.dtype


@dataclass(frozen=True)
class SumByWords(MixedEinsum):
    """Of bytes or int16, and int8 weights. One instruction takes a word's worth of the label `along`."""

    along: int
    dot: DotInstruction = field(repr=False)


def specialize_contractions(graph: Graph, target: Target, storage: str, sizes: Sizes = ()) -> Graph:
    """`storage` names the dtype in which to keep float32 weights."""
    rules, hint = Rules(), SizeHints(graph, sizes)

    @rules(Einsum, MixedEinsum)
    def specialize_contraction(node: Node[Contraction]) -> Wire | None:
        if isinstance(node.op, SumInFloats | SumByWords) or sum(w.value is not None for w in node.inputs) != 1:
            return None
        layer = _Layer(node, hint)
        if isinstance(node.op, MixedEinsum):
            return layer.on_bytes(target) or layer.in_stages()
        return layer.halved(storage, target) or layer.in_stages()

    rules(Elementwise)(_shorten_epilogue)
    return round_quickly(rules.apply(graph))


def _shorten_epilogue(node: Node[Elementwise]) -> Wire | None:
    """Offsets of integer sums merge, and sums made in floats stay there. Neither changes a bit."""
    sums, offset = _without_offset(node.inputs[0])
    if node.op.function is mini.SUB and offset is not None and node.inputs[1].value is not None:
        return sums - (node.inputs[1] + offset) if isinstance(sums.producer.op, SumByWords) else None
    op = sums.producer.op
    if node.op != Elementwise(mini.CAST, F32) or not isinstance(op, SumInFloats) or not has_one_reader(sums):
        return None
    if offset is not None and (offset.astype(F32) != offset).any():
        return None
    floats = sums.producer.rebuilt(sums.producer.inputs, replace(op, dtype=F32)).output
    return floats if offset is None else floats - offset.astype(F32)


def _without_offset(x: Wire) -> tuple[Wire, Array | None]:
    if x.dtype != I32 or x.producer.op != Elementwise(mini.SUB) or not has_one_reader(x):
        return x, None
    sums, offset = x.producer.inputs
    return (x, None) if offset.value is None else (sums, offset.value)


class _Layer:
    """A contraction of a variable `x` with constant `weights`."""

    def __init__(self, node: Node[Contraction], hint: SizeHints) -> None:
        op, self.dtype = node.op, node.output.dtype
        operands = sorted(zip(node.inputs, op.operands, strict=True), key=lambda pair: pair[0].value is not None)
        (self.x, labels), (weights, weight_labels) = operands
        assert weights.value is not None
        self.op, self.weights, self.inputs = op, weights.value, node.inputs
        self.labels = labels, weight_labels, op.result
        self.sizes = dict(zip(weight_labels, weights.value.shape, strict=True))
        self.depth = hint(dims.product(self.sizes[label] for label in op.summed))
        self.longest = max(op.summed, key=self.sizes.__getitem__, default=None)
        self.filters = hint(dims.product(size for label, size in self.sizes.items() if label not in labels))
        shape = zip(labels, self.x.shape, strict=True)
        self.rows = hint(dims.product(size for label, size in shape if label not in weight_labels))

    def in_stages(self) -> Wire | None:
        """A panel of weights must stay cached while all rows read it, so a very deep sum adds up shallower ones."""
        stages, label = -(-self.depth * self.weights.itemsize // _DEEPEST_BYTES), self.longest
        if stages < 2 or self.rows < _MANY_ROWS or label is None or working_dtype(self.dtype) != self.dtype:
            return None

        def stage(start: int, stop: int) -> Wire:
            operands = zip(self.inputs, self.op.operands, strict=True)
            return emit(self.op, *(wire.narrow(own.index(label), start, stop - start) for wire, own in operands))

        bounds = sorted({self.sizes[label] * i // stages for i in range(stages + 1)})
        return reduce(Wire.__add__, itertools.starmap(stage, itertools.pairwise(bounds))) if len(bounds) > 2 else None

    def halved(self, storage: str, target: Target) -> Wire | None:
        """With 16-bit weights: on request, or where reading them is the cost and they lose nothing as float16."""
        if self.dtype != F32 or self.weights.size < _FEWEST_HALVED:
            return None
        if storage == "f32" and (self.rows >= _MANY_ROWS or not target.converts_float16):
            return None
        with np.errstate(over="ignore"):
            halves = self.weights.astype(dtype_named("f16" if storage == "f32" else storage))
        if storage == "f32" and not np.array_equal(halves, self.weights):
            return None
        if (np.isinf(halves) != np.isinf(self.weights)).any():
            raise CompileError(
                f'the weights of "{scope.current_origin()}" are too large for {storage}. '
                f'Compile with weights="{"bf16" if storage == "f16" else "f32"}".'
            )
        return emit(MixedEinsum(*self.labels, F32), self.x, constant(halves))

    def on_bytes(self, target: Target) -> Wire | None:
        """Sums of 8-bit products, by dot instructions where those fit and otherwise in floats."""
        if self.dtype != I32 or self.x.dtype not in (_I8, _U8) or self.weights.dtype != _I8 or self.longest is None:
            return None
        label = self.longest
        is_exact = 255 * int(self._summed(np.abs(self.weights.astype(I32))).max(initial=0)) < _EXACT_IN_FLOATS
        if not target.dots or self.filters < 4 or (is_exact and self.sizes[label] < FEWEST_DOTTED):
            x = _before_views(self.x, lambda x: converted(x, F32))
            return emit(SumInFloats(*self.labels, I32), x, constant(self.weights, F32)) if is_exact else None

        axis = self.labels[1].index(label)
        dot = next(d for d in target.dots if not d.may_saturate or pair_sums(self.weights, axis).max() <= LARGEST_PAIR)
        wanted = dot.activations
        shift = 0 if np.can_cast(self.x.dtype, wanted) else 128 if wanted == _U8 else -128
        x = _before_views(self.x, lambda x: converted(x, wanted, shift))
        x = x.reshape(self.sizes.get(own, dim) for own, dim in zip(self.labels[0], x.shape, strict=True))  # not symbols
        missing = -self.sizes[label] % (I32.itemsize // wanted.itemsize)
        operands = zip((x, constant(self.weights)), self.labels, strict=False)
        padded = (pad(wire, own.index(label), 0, missing) for wire, own in operands)
        sums = emit(SumByWords(*self.labels, I32, label, dot), *padded)
        return sums - self._summed(self.weights.astype(I32)) * shift if shift else sums

    def _summed(self, weights: Array) -> Array:
        """The sum for each result, in a shape that broadcasts to the results."""
        _, own, result = self.labels
        sums: Array = np.einsum(weights, list(own), [label for label in result if label in own])
        return np.reshape(sums, [self.sizes.get(label, 1) for label in result])


def _before_views(x: Wire, convert: Callable[[Wire], Wire]) -> Wire:
    """Convert each element once, in the kernel that makes it, however many windows show it."""
    steps: list[Any] = []
    while isinstance(x.producer.op, ViewOp | Pad):
        steps.append(x.producer.op)
        (x,) = x.producer.inputs
    result = convert(x)
    for op in reversed(steps):
        if isinstance(op, Pad):
            filler = convert(constant(op.value, x.dtype)).value
            assert filler is not None
            result = pad(result, op.axis, op.before, op.after, op.mode, filler.item())
        else:
            result = emit(op, result)
    return result
