"""The NumPy-like methods of a wire, written in terms of a few primitives.

The primitives are abstract here, since they add operators, of which `graph/` knows none. `ops/wire.py` supplies them.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable
from types import EllipsisType
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from rillet.graph import dims, scope
from rillet.graph.dims import Dim, Expr, Shape
from rillet.graph.facts import I64, Array, DType, Fact

Operand: TypeAlias = "TensorMethods | float | Expr | Array"
AxisOrAxes: TypeAlias = int | Iterable[int]
Combiner: TypeAlias = Literal["add", "mul", "max", "min"]
_Index: TypeAlias = Dim | slice | EllipsisType | None
_TensorT = TypeVar("_TensorT", bound="TensorMethods")

_PAST_ANY_END = 10**9  # exporters spell "to the end" as this or more
_ARRAYS = np.ndarray, np.generic
_REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__", np.subtract: "__rsub__", np.multiply: "__rmul__", np.divide: "__rtruediv__",
    np.less: "__gt__", np.less_equal: "__ge__", np.greater: "__lt__", np.greater_equal: "__le__",
}  # fmt: skip


class TensorMethods:
    __slots__ = ()

    fact: Fact
    through_numpy: ClassVar[Callable[..., Any]]
    """Calls one of NumPy's functions with wires among its arguments. `tracing/` knows what they mean, and sets it."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """`array * wire` arrives here too, and there the array takes the wire's dtype."""
        if method == "__call__" and not keywords and ufunc in _REFLECTED and isinstance(inputs[0], _ARRAYS):
            return getattr(self, _REFLECTED[ufunc])(inputs[0])
        return TensorMethods.through_numpy(getattr(ufunc, method), inputs, keywords)

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any) -> Any:
        return TensorMethods.through_numpy(function, arguments, keywords)

    @property
    @abstractmethod
    def value(self) -> Array | None:
        """The elements, if they are constant."""

    @property
    @abstractmethod
    def symbolic_value(self) -> Array | None:
        """The elements as an object array of dims, if they are few integers that follow from shapes alone."""

    @abstractmethod
    def reshape(self, shape: Iterable[Dim]) -> Self:
        """A -1 stands for the size that fits."""

    @abstractmethod
    def transpose(self, order: Iterable[int]) -> Self:
        """`order` lists the old axis for each new one."""

    @abstractmethod
    def broadcast_to(self, shape: Iterable[Dim]) -> Self:
        """With leading axes added, and axes of size 1 repeated."""

    @abstractmethod
    def narrow(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Self:
        """`count` positions from `start`. The caller knows that they are in range."""

    @abstractmethod
    def windows(self, axis: int, size: Dim, stride: int = 1, dilation: int = 1) -> Self:
        """Sliding windows along `axis`, with their taps as a new last axis."""

    @abstractmethod
    def take_along_axis(self, indices: Self, axis: int) -> Self:
        """`np.take_along_axis`."""

    @abstractmethod
    def reduce(self, combiner: Combiner, axes: AxisOrAxes | None = None, keepdims: bool = False) -> Self:
        """Combine the elements along `axes`; by default, along all."""

    @abstractmethod
    def astype(self, dtype: DTypeLike) -> Self:
        """Floats saturate on the way to integers."""

    @abstractmethod
    def _pointwise(self, function: Any, *operands: Operand) -> Self:
        """Apply a mini-op, or the built-in one of that name, to `operands`."""

    @property
    def dtype(self) -> DType:
        return self.fact.dtype

    @property
    def shape(self) -> Shape:
        return self.fact.shape

    @property
    def rank(self) -> int:
        return len(self.fact.shape)

    @property
    def size(self) -> Dim:
        return self.fact.size

    def axis(self, axis: int) -> int:
        """`axis`, counted from the front."""
        return _normalise_axis(axis, self.rank)

    def axes(self, axes: AxisOrAxes | None) -> tuple[int, ...]:
        """Sorted and counted from the front. None is all of them."""
        return tuple(range(self.rank)) if axes is None else _normalise_axes(axes, self.rank)

    def squeeze(self, axes: AxisOrAxes) -> Self:
        dropped = self.axes(axes)
        for axis in dropped:
            scope.require_equal(self.shape[axis], 1, f"cannot squeeze axis {axis} of {list(self.shape)}")
        return self.reshape(dim for axis, dim in enumerate(self.shape) if axis not in dropped)

    def unsqueeze(self, axes: AxisOrAxes) -> Self:
        """`axes` are positions in the result."""
        added = [axes] if isinstance(axes, int) else list(axes)
        shape = list(self.shape)
        for axis in _normalise_axes(added, self.rank + len(added)):
            shape.insert(axis, 1)
        return self.reshape(shape)

    def with_rank(self, rank: int) -> Self:
        """With leading axes of size 1, as broadcasting adds them."""
        return self if rank <= self.rank else self.reshape((1,) * (rank - self.rank) + self.shape)

    def moveaxis(self, source: int, destination: int) -> Self:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), source)
        return self.transpose(order)

    def slice(self, axis: int, start: Dim | None = None, stop: Dim | None = None, step: int = 1) -> Self:
        """Python's slice: negative bounds count from the end, and all are clamped."""
        if step == 0:
            raise scope.refuse("a slice cannot have a step of 0")
        length = self.shape[self.axis(axis)]
        low, high = (0, length) if step > 0 else (-1, length - 1)
        first = (low if step > 0 else high) if start is None else _clamp_bound(start, length, low, high)
        end = (high if step > 0 else low) if stop is None else _clamp_bound(stop, length, low, high)
        distance = scope.larger(end - first if step > 0 else first - end, 0)
        return self.narrow(axis, first, scope.plain(dims.ceil_divide(distance, abs(step))), step)

    def pick(self, axis: int, position: Dim) -> Self:
        """One position of an axis, which is dropped."""
        length = self.shape[self.axis(axis)]
        reason = f"index {position} is out of range for an axis of size {length}"
        position = _from_front(position, length)
        scope.require(position, at_least=0, reason=reason)
        scope.require(length, at_least=position + 1, reason=reason)
        return self.narrow(axis, position, 1).squeeze(axis)

    def __getitem__(self, key: _Index | tuple[_Index, ...]) -> Self:
        """NumPy's basic indexing."""
        items = key if isinstance(key, tuple) else (key,)
        x, axis = self, 0
        for item in items:
            if item is ...:
                axis += self.rank - sum(other is not None and other is not ... for other in items)
            elif item is None:
                x, axis = x.unsqueeze(axis), axis + 1
            elif isinstance(item, int | Expr):
                x = x.pick(axis, item)
            else:
                x, axis = x.slice(axis, item.start, item.stop, 1 if item.step is None else item.step), axis + 1
        return x

    def take(self, indices: Self, axis: int) -> Self:
        """`np.take`: the axes of `indices` stand in place of `axis`."""
        axis, position = self.axis(axis), indices.symbolic_value
        if indices.rank == 0:
            return (
                self.take(indices[None], axis).squeeze(axis) if position is None else self.pick(axis, position.item())
            )
        data = self.unsqueeze(range(axis + 1, axis + indices.rank))
        return data.take_along_axis(indices.reshape((1,) * axis + indices.shape + (1,) * (self.rank - axis - 1)), axis)

    def sum(self, axes: AxisOrAxes | None = None, keepdims: bool = False) -> Self:
        return self.reduce("add", axes, keepdims)

    def max(self, axes: AxisOrAxes | None = None, keepdims: bool = False) -> Self:
        return self.reduce("max", axes, keepdims)

    def min(self, axes: AxisOrAxes | None = None, keepdims: bool = False) -> Self:
        return self.reduce("min", axes, keepdims)

    def mean(self, axes: AxisOrAxes | None = None, keepdims: bool = False) -> Self:
        """The mean of integers is exact, then rounded towards zero."""
        chosen = self.axes(axes)
        count = dims.product(self.shape[axis] for axis in chosen)
        if self.dtype.kind in "iu":
            mean = _integer_mean(self, chosen, count)
        else:
            mean = self.sum(chosen, keepdims=True) / count
        return mean if keepdims else mean.squeeze(chosen)

    def equal(self, other: Operand) -> Self:
        return self._pointwise("equal", self, other)

    def __add__(self, other: Operand) -> Self:
        return self._pointwise("add", self, other)

    def __radd__(self, other: Operand) -> Self:
        return self._pointwise("add", other, self)

    def __sub__(self, other: Operand) -> Self:
        return self._pointwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Self:
        return self._pointwise("sub", other, self)

    def __mul__(self, other: Operand) -> Self:
        return self._pointwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Self:
        return self._pointwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Self:
        """Keeps the dtype: integers round towards zero."""
        return self._pointwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Self:
        return self._pointwise("div", other, self)

    def __mod__(self, other: Operand) -> Self:
        return self._pointwise("mod", self, other)

    def __pow__(self, other: Operand) -> Self:
        return self._pointwise("pow", self, other)

    def __rpow__(self, other: Operand) -> Self:
        return self._pointwise("pow", other, self)

    def __floordiv__(self, other: Operand) -> Any:
        return TensorMethods.through_numpy(np.floor_divide, (self, other), {})

    def __matmul__(self, other: Operand) -> Any:
        return TensorMethods.through_numpy(np.matmul, (self, other), {})

    def __neg__(self) -> Self:
        return self._pointwise("neg", self)

    def __abs__(self) -> Self:
        return self._pointwise("abs", self)

    def __lt__(self, other: Operand) -> Self:
        return self._pointwise("less", self, other)

    def __le__(self, other: Operand) -> Self:
        return self._pointwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> Self:
        return self._pointwise("less", other, self)

    def __ge__(self, other: Operand) -> Self:
        return self._pointwise("less_equal", other, self)

    def __and__(self, other: Operand) -> Self:
        return self._pointwise("and", self, other)

    def __or__(self, other: Operand) -> Self:
        return self._pointwise("or", self, other)

    def __xor__(self, other: Operand) -> Self:
        return self._pointwise("xor", self, other)

    def __invert__(self) -> Self:
        return self._pointwise("not", self)

    def __lshift__(self, other: Operand) -> Self:
        return self._pointwise("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Self:
        return self._pointwise("shift_right", self, other)


def _integer_mean(x: _TensorT, axes: tuple[int, ...], count: Dim) -> _TensorT:
    """Narrow integers are summed in int64. For 64-bit ones, quotients and remainders by `count` are summed apart."""
    if x.dtype.itemsize < I64.itemsize or (x.symbolic_value is not None and x.value is None):
        return (x.astype(I64).sum(axes, keepdims=True) / count).astype(x.dtype)
    quotients = x / count
    remainders = (x - quotients * count).sum(axes, keepdims=True)
    mean = quotients.sum(axes, keepdims=True) + remainders / count
    rest = remainders - remainders / count * count
    return mean - ((mean > 0) & (rest < 0)).astype(x.dtype) + ((mean < 0) & (rest > 0)).astype(x.dtype)


def _from_front(position: Dim, length: Dim) -> Dim:
    if scope.proves(position, at_least=0):
        return position
    return position + length * scope.smaller(scope.larger(-position, 0), 1)


def _clamp_bound(bound: Dim, length: Dim, low: Dim, high: Dim) -> Dim:
    if isinstance(bound, int) and abs(bound) >= _PAST_ANY_END and isinstance(length, Expr):
        if abs(bound) < 1 << 62:
            scope.require(abs(bound) - 1, at_least=length, reason="the axis is longer than the slice allows")
        return high if bound > 0 else low
    return scope.smaller(scope.larger(_from_front(bound, length), low), high)


def _normalise_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise scope.refuse(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def _normalise_axes(axes: AxisOrAxes, rank: int) -> tuple[int, ...]:
    listed = [_normalise_axis(axis, rank) for axis in ([axes] if isinstance(axes, int) else axes)]
    if len(set(listed)) < len(listed):
        raise scope.refuse(f"the axes {listed} name one twice")
    return tuple(sorted(listed))
