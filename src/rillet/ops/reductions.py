"""Operators that combine many elements into each result."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rillet.graph import Array, Axes, Cost, Dim, DType, Fact, Op, Reads, Validation, dims, scope
from rillet.graph.facts import BOOL, F32, F64, I64, is_float
from rillet.graph.methods import Combiner as Combiner
from rillet.ops.views import known, same_positions

COMBINERS: dict[Combiner, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def identity_of(combiner: Combiner, dtype: DType) -> float:
    """What combining no elements gives."""
    if combiner in ("add", "mul"):
        return int(combiner == "mul")
    if is_float(dtype):
        return -math.inf if combiner == "max" else math.inf
    if dtype == BOOL:
        return combiner == "min"
    return np.iinfo(dtype).min if combiner == "max" else np.iinfo(dtype).max


def working_dtype(dtype: DType) -> DType:
    """Floats narrower than 32 bits are only stored: arithmetic on them is in float32."""
    return F32 if is_float(dtype) and dtype.itemsize < 4 else dtype


@dataclass(frozen=True)
class Reduction(Op):
    families = ("reduction",)

    @property
    def validation(self) -> Validation:
        return Validation.ROUNDING


@dataclass(frozen=True)
class Reduce(Reduction):
    """The axes in `over`, which is sorted, shrink to size 1."""

    combiner: Combiner
    over: tuple[int, ...]

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        (x,) = inputs
        return [Fact(x.dtype, tuple(1 if axis in self.over else dim for axis, dim in enumerate(x.shape)))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        (x,) = inputs
        dtype = F64 if is_float(x.dtype) and self.combiner == "add" else working_dtype(x.dtype)  # long sums drift
        terms, start = np.asarray(x, working_dtype(x.dtype)), identity_of(self.combiner, dtype)
        result = COMBINERS[self.combiner].reduce(terms, self.over, dtype, keepdims=True, initial=start)
        return [np.asarray(result, x.dtype)]

    def eval_sizes(self, inputs: Sequence[Array]) -> Sequence[Array] | None:
        if self.combiner in ("add", "mul"):
            return [COMBINERS[self.combiner].reduce(inputs[0], self.over, keepdims=True)]
        if not inputs[0].size or len(self.over) > 1:
            return None
        extreme = np.frompyfunc(scope.larger if self.combiner == "max" else _smaller_size, 2, 1)
        return [extreme.reduce(inputs[0], self.over[0], keepdims=True)]

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        return [[() if axis in self.over else [Reads(0, axis)] for axis in range(inputs[0].rank)]]

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        each = {"add": Cost(adds=1), "mul": Cost(muls=1)}.get(self.combiner, Cost(compares=1))
        (result,), values = self.facts(inputs), dims.product(inputs[0].shape[axis] for axis in self.over)
        return each * (result.size * scope.larger(values - 1, 0)) + Cost.moving(*inputs, result)


def _smaller_size(a: Dim, b: Dim) -> Dim:
    """The largest int64 stands for no limit, as in the length of PyTorch's `enumerate`."""
    return b if a == np.iinfo(np.int64).max else a if b == np.iinfo(np.int64).max else scope.smaller(a, b)


@dataclass(frozen=True)
class Contraction(Reduction):
    """A sum of products of two tensors, whose axes are labelled by numbers.

    No operand repeats a label, nothing broadcasts, and a label missing from `result` is in both operands.
    """

    left: tuple[int, ...]
    right: tuple[int, ...]
    result: tuple[int, ...]

    @property
    def info(self) -> str:
        left, right, result = ("".join(chr(ord("a") + i) for i in ls) for ls in (self.left, self.right, self.result))
        return f"{left},{right}->{result}"

    @property
    def operands(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.left, self.right

    @property
    def summed(self) -> tuple[int, ...]:
        return tuple(label for label in self.left if label not in self.result)

    @abstractmethod
    def dtype_of(self, left: DType, right: DType) -> DType:
        """The dtype of the result, given those of the operands."""

    def label_sizes(self, inputs: Sequence[Fact]) -> dict[int, Dim]:
        sizes = dict(zip(self.left, inputs[0].shape, strict=True))
        for label, dim in zip(self.right, inputs[1].shape, strict=True):
            if sizes.setdefault(label, dim) != dim:
                sizes[label] = scope.require_equal(sizes[label], dim, f"cannot multiply [{inputs[0]}] by [{inputs[1]}]")
        return sizes

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        assert set(self.left) ^ set(self.right) <= set(self.result), self.info
        dtype, sizes = self.dtype_of(inputs[0].dtype, inputs[1].dtype), self.label_sizes(inputs)
        return [Fact(dtype, tuple(sizes[label] for label in self.result))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        dtype = self.dtype_of(inputs[0].dtype, inputs[1].dtype)
        a, b = (np.asarray(x, working_dtype(dtype)) for x in inputs)
        product = np.einsum(a, list(self.left), b, list(self.right), list(self.result), optimize=bool(a.size * b.size))
        return [np.asarray(product, dtype)]

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        operands = list(enumerate(self.operands))
        return [[[Reads(i, labels.index(label)) for i, labels in operands if label in labels] for label in self.result]]

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        (result,), sizes = self.facts(inputs), self.label_sizes(inputs)
        depth = dims.product(sizes[label] for label in self.summed)
        return Cost(adds=scope.larger(depth - 1, 0), muls=depth) * result.size + Cost.moving(*inputs, result)


@dataclass(frozen=True)
class Einsum(Contraction):
    """Operands and result have one dtype."""

    def dtype_of(self, left: DType, right: DType) -> DType:
        if left != right:
            raise scope.refuse(f"cannot multiply {left} by {right}")
        return left


@dataclass(frozen=True)
class MixedEinsum(Contraction):
    """The operands are stored narrower than `dtype`, in which they are multiplied and summed."""

    dtype: DType

    def dtype_of(self, left: DType, right: DType) -> DType:
        if not (np.can_cast(left, self.dtype) and np.can_cast(right, self.dtype)):
            raise scope.refuse(f"cannot multiply {left} by {right} in {self.dtype}")
        return self.dtype

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """NumPy is far faster in float64, which holds any sum of products of bytes."""
        if is_float(self.dtype) or any(x.itemsize > 1 for x in inputs):
            return super().eval(inputs)
        (sums,) = Einsum(*self.operands, self.result).eval([x.astype(F64) for x in inputs])
        return [sums.astype(I64).astype(self.dtype)]


@dataclass(frozen=True)
class Softmax(Reduction):
    axis: int

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        if not is_float(inputs[0].dtype):
            raise scope.refuse(f"softmax needs floats, not {inputs[0].dtype}")
        return inputs

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        x = np.asarray(inputs[0], working_dtype(inputs[0].dtype))
        weights = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        return [np.asarray(weights / weights.sum(self.axis, keepdims=True), inputs[0].dtype)]

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        return [same_positions(inputs[0].rank, self.axis)]

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        return Cost(adds=9, muls=9, compares=3) * inputs[0].size + Cost.moving(*inputs) * 2


@dataclass(frozen=True)
class Fourier(Reduction):
    """The unscaled discrete Fourier transform of `[..., n, parts]`, with `n` fixed, giving `[..., bins, 2]`.

    `parts` is 1 for real input, and 2 for real and imaginary. Only the first `bins` results are computed.
    """

    bins: int
    inverse: bool = False

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        (x,) = inputs
        match x.shape:
            case (*batch, int() as length, 1 | 2) if is_float(x.dtype) and 0 < self.bins <= length:
                return [Fact(x.dtype, (*batch, self.bins, 2))]
        raise scope.refuse(f"cannot take {self.bins} Fourier bins of [{x}]")

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        x = inputs[0].astype(np.float64)
        signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
        spectrum = (np.fft.ifft(signal, norm="forward") if self.inverse else np.fft.fft(signal))[..., : self.bins]
        return [np.stack([spectrum.real, spectrum.imag], -1).astype(inputs[0].dtype)]

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        return [[*same_positions(inputs[0].rank - 2), (), ()]]

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        (length,) = known(inputs[0].shape[-2:-1])
        butterflies = dims.product(inputs[0].shape[:-2]) * round(length * math.log2(length) / 2)
        return Cost(adds=6, muls=4) * butterflies + Cost.moving(*inputs, *self.facts(inputs))
