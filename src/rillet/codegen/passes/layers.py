"""A contraction with weights as the specializing passes see it, and the forms that they give it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rillet.codegen.ir.hints import SizeHints
from rillet.graph import F32, Array, DType, Node, dims, readers_of
from rillet.ops import MixedEinsum
from rillet.ops.reductions import Contraction
from rillet.ops.spectra import is_spectrum
from rillet.target.dots import DotInstruction

_SAMPLED_WEIGHTS, _SHORT_MANTISSA = 512, 6


@dataclass(frozen=True)
class SumInFloats(MixedEinsum):
    """Of whole numbers, as float32 or as bytes, so small that every partial sum is exact."""

    def dtype_of(self, left: DType, right: DType) -> DType:
        return self.dtype


@dataclass(frozen=True)
class SumByWords(MixedEinsum):
    """Of narrow integers. One instruction takes a word's worth of the label `along`."""

    along: int
    dot: DotInstruction = field(repr=False)


@dataclass(frozen=True)
class ScaledSum(SumByWords):
    """Of (activations, weights, scales). The scales are floats with the activations' labels, and size 1 `along`."""

    def dtype_of(self, left: DType, right: DType) -> DType:
        return F32

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        x, weights, scales = inputs
        return super().eval([x * scales, weights.astype(F32)])


class Layer:
    """A contraction of a variable `x` with constant `weights`. Counts are at the likely sizes."""

    def __init__(self, node: Node[Contraction], hint: SizeHints) -> None:
        op, self.dtype = node.op, node.output.dtype
        operands = sorted(zip(node.inputs, op.operands, strict=True), key=lambda pair: pair[0].value is not None)
        (self.x, labels), (weights, weight_labels) = operands
        assert weights.value is not None
        self.op, self.inputs, self.output, self.hint = op, node.inputs, node.output, hint
        self.weights: Array = weights.value
        self.labels = labels, weight_labels, op.result
        self.sizes: dict[int, int] = dict(zip(weight_labels, weights.value.shape, strict=True))
        self.depth = hint(dims.product(self.sizes[label] for label in op.summed))
        self.longest = max(op.summed, key=self.sizes.__getitem__, default=None)
        self.filters = hint(dims.product(size for label, size in self.sizes.items() if label not in labels))
        shape = zip(labels, self.x.shape, strict=True)
        self.rows = hint(dims.product(size for label, size in shape if label not in weight_labels))

    @property
    def _may_be_exact(self) -> bool:
        """Whether the weights are short numbers, like a box filter's, whose sums a model may compare exactly."""
        sample = self.weights.flat[:: self.weights.size // _SAMPLED_WEIGHTS | 1]
        return bool((np.frexp(sample)[0] * 2**_SHORT_MANTISSA % 1 == 0).all())

    @property
    def tolerates_error(self) -> bool:
        """Whether its results may be off by a share of their neighbours' size, rather than their own."""
        is_delicate = self._may_be_exact or is_spectrum(self.output, readers_of)
        return not is_delicate and bool(np.isfinite(self.weights).all())

    def for_results(self, values: Array) -> Array:
        """From the weights' axes, summing those that are summed, to a shape that broadcasts to the results."""
        _, own, result = self.labels
        sums: Array = np.einsum(values, list(own), [label for label in result if label in own])
        return np.reshape(sums, [self.sizes.get(label, 1) for label in result])
