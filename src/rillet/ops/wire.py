"""`Wire`: a tensor in a graph under construction, with NumPy's spelling. Constants fold as nodes are added."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rillet.graph import (
    Array,
    Dim,
    DType,
    Expr,
    Fact,
    Input,
    InputError,
    Node,
    Op,
    Shape,
    ShapeError,
    Validation,
    dims,
    limits,
    scope,
)
from rillet.graph.facts import BOOL, F32, I64
from rillet.graph.graph import evaluate_node
from rillet.graph.node import Outlet
from rillet.ops import elementwise as mini
from rillet.ops.assembly import Gather, Pad
from rillet.ops.elementwise import Elementwise, MiniOp
from rillet.ops.reductions import Combiner, Reduce
from rillet.ops.sources import Constant, Sizes
from rillet.ops.views import Broadcast, Reshape, Slice, Transpose, Window, known

Operand: TypeAlias = "Wire | float | Expr | Array"
AxisOrAxes: TypeAlias = int | Iterable[int]
_Index: TypeAlias = Dim | slice | EllipsisType | None

_MOST_SIZES = 64  # elements of a tensor of dims
_MOST_GROWTH = 1 << 20  # elements that folding may make beyond twice what it reads
_PAST_ANY_END = 10**9  # exporters spell "to the end" as this or more


class Wire(Outlet):
    """`==` is identity, so that wires can be keys. `equal` compares elements."""

    __slots__ = ()
    __array_ufunc__ = None  # makes `array * wire` call `__rmul__`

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

    @property
    def value(self) -> Array | None:
        """The elements, if they are constant."""
        op = self.producer.op
        return op.value if isinstance(op, Constant) else None

    @property
    def symbolic_value(self) -> Array | None:
        """The elements as an object array of dims, if they are few integers that follow from shapes alone."""
        op = self.producer.op
        if isinstance(op, Sizes):
            return np.array(op.values, object).reshape(op.shape)
        if isinstance(op, Constant) and op.value.dtype.kind in "iub" and op.value.size <= _MOST_SIZES:
            return (op.value.astype(I64) if op.value.dtype == BOOL else op.value).astype(object)
        return None

    def axis(self, axis: int) -> int:
        """`axis`, counted from the front."""
        return _normalise_axis(axis, self.rank)

    def axes(self, axes: AxisOrAxes | None) -> tuple[int, ...]:
        """Sorted and counted from the front. None is all of them."""
        return tuple(range(self.rank)) if axes is None else _normalise_axes(axes, self.rank)

    def reshape(self, shape: Iterable[Dim]) -> Wire:
        """A -1 stands for the size that fits."""
        target = list(shape)
        if target.count(-1) == 1:
            whole, parts = list(self.shape), []
            for dim in target:
                if dim in whole and dim != 0:
                    whole.remove(dim)
                elif dim != -1:
                    parts.append(dim)
            target[target.index(-1)] = dims.floor_divide(dims.product(whole), dims.product(parts))
        return self if tuple(target) == self.shape else emit(Reshape(tuple(target)), self)

    def squeeze(self, axes: AxisOrAxes) -> Wire:
        dropped = self.axes(axes)
        for axis in dropped:
            scope.require_equal(self.shape[axis], 1, f"cannot squeeze axis {axis} of {list(self.shape)}")
        return self.reshape(dim for axis, dim in enumerate(self.shape) if axis not in dropped)

    def unsqueeze(self, axes: AxisOrAxes) -> Wire:
        """`axes` are positions in the result."""
        added = [axes] if isinstance(axes, int) else list(axes)
        shape = list(self.shape)
        for axis in _normalise_axes(added, self.rank + len(added)):
            shape.insert(axis, 1)
        return self.reshape(shape)

    def with_rank(self, rank: int) -> Wire:
        """With leading axes of size 1, as broadcasting adds them."""
        return self.reshape((1,) * (rank - self.rank) + self.shape)

    def transpose(self, order: Iterable[int]) -> Wire:
        axes = tuple(self.axis(axis) for axis in order)
        return self if axes == tuple(range(self.rank)) else emit(Transpose(axes), self)

    def moveaxis(self, source: int, destination: int) -> Wire:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), source)
        return self.transpose(order)

    def broadcast_to(self, shape: Iterable[Dim]) -> Wire:
        target = tuple(shape)
        x = self.with_rank(len(target))
        return x if x.shape == target else emit(Broadcast(target), x)

    def narrow(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Wire:
        """`count` positions from `start`. The caller knows that they are in range."""
        axis = self.axis(axis)
        whole = (start, count, step) == (0, self.shape[axis], 1)
        return self if whole else emit(Slice(axis, start, count, 1 if count == 1 else step), self)

    def slice(self, axis: int, start: Dim | None = None, stop: Dim | None = None, step: int = 1) -> Wire:
        """Python's slice: negative bounds count from the end, and all are clamped."""
        if step == 0:
            raise scope.refuse("a slice cannot have a step of 0")
        length = self.shape[self.axis(axis)]
        low, high = (0, length) if step > 0 else (-1, length - 1)
        first = (low if step > 0 else high) if start is None else _clamp_bound(start, length, low, high)
        end = (high if step > 0 else low) if stop is None else _clamp_bound(stop, length, low, high)
        distance = scope.larger(end - first if step > 0 else first - end, 0)
        return self.narrow(axis, first, dims.ceil_divide(distance, abs(step)), step)

    def pick(self, axis: int, position: Dim) -> Wire:
        """One position of an axis, which is dropped."""
        length = self.shape[self.axis(axis)]
        reason = f"index {position} is out of range for an axis of size {length}"
        position = _from_front(position, length)
        scope.require(position, at_least=0, reason=reason)
        scope.require(length, at_least=position + 1, reason=reason)
        return self.narrow(axis, position, 1).squeeze(axis)

    def __getitem__(self, key: _Index | tuple[_Index, ...]) -> Wire:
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

    def windows(self, axis: int, size: Dim, stride: int = 1, dilation: int = 1) -> Wire:
        """Sliding windows along `axis`, with their taps as a new last axis."""
        return emit(Window(self.axis(axis), size, stride, dilation), self)

    def take_along_axis(self, indices: Wire, axis: int) -> Wire:
        return emit(Gather(self.axis(axis)), self, indices.astype(I64))

    def take(self, indices: Wire, axis: int) -> Wire:
        """`np.take`: the axes of `indices` stand in place of `axis`."""
        axis, position = self.axis(axis), indices.symbolic_value
        if indices.rank == 0:
            return (
                self.take(indices[None], axis).squeeze(axis) if position is None else self.pick(axis, position.item())
            )
        data = self.unsqueeze(range(axis + 1, axis + indices.rank))
        return data.take_along_axis(indices.reshape((1,) * axis + indices.shape + (1,) * (self.rank - axis - 1)), axis)

    def reduce(self, combiner: Combiner, axes: AxisOrAxes | None = None, keepdims: bool = False) -> Wire:
        chosen = self.axes(axes)
        over = tuple(axis for axis in chosen if self.shape[axis] != 1)
        reduced = emit(Reduce(combiner, over), self) if over else self
        return reduced if keepdims else reduced.squeeze(chosen)

    def sum(self, axes: AxisOrAxes | None = None, keepdims: bool = False) -> Wire:
        return self.reduce("add", axes, keepdims)

    def max(self, axes: AxisOrAxes | None = None, keepdims: bool = False) -> Wire:
        return self.reduce("max", axes, keepdims)

    def min(self, axes: AxisOrAxes | None = None, keepdims: bool = False) -> Wire:
        return self.reduce("min", axes, keepdims)

    def mean(self, axes: AxisOrAxes | None = None, keepdims: bool = False) -> Wire:
        """The mean of integers is exact, then rounded towards zero."""
        chosen = self.axes(axes)
        count = dims.product(self.shape[axis] for axis in chosen)
        if self.dtype.kind in "iu":
            mean = _integer_mean(self, chosen, count)
        else:
            mean = self.sum(chosen, keepdims=True) / count
        return mean if keepdims else mean.squeeze(chosen)

    def astype(self, dtype: DTypeLike) -> Wire:
        to = np.dtype(dtype)
        return self if to == self.dtype else emit(Elementwise(mini.CAST, to), self)

    def equal(self, other: Operand) -> Wire:
        return pointwise(mini.EQUAL, self, other)

    def __add__(self, other: Operand) -> Wire:
        return pointwise(mini.ADD, self, other)

    def __radd__(self, other: Operand) -> Wire:
        return pointwise(mini.ADD, other, self)

    def __sub__(self, other: Operand) -> Wire:
        return pointwise(mini.SUB, self, other)

    def __rsub__(self, other: Operand) -> Wire:
        return pointwise(mini.SUB, other, self)

    def __mul__(self, other: Operand) -> Wire:
        return pointwise(mini.MUL, self, other)

    def __rmul__(self, other: Operand) -> Wire:
        return pointwise(mini.MUL, other, self)

    def __truediv__(self, other: Operand) -> Wire:
        """Keeps the dtype: integers round towards zero."""
        return pointwise(mini.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> Wire:
        return pointwise(mini.DIV, other, self)

    def __mod__(self, other: Operand) -> Wire:
        return pointwise(mini.MOD, self, other)

    def __pow__(self, other: Operand) -> Wire:
        return pointwise(mini.POW, self, other)

    def __neg__(self) -> Wire:
        return pointwise(mini.NEG, self)

    def __abs__(self) -> Wire:
        return pointwise(mini.ABS, self)

    def __lt__(self, other: Operand) -> Wire:
        return pointwise(mini.LESS, self, other)

    def __le__(self, other: Operand) -> Wire:
        return pointwise(mini.LESS_EQUAL, self, other)

    def __gt__(self, other: Operand) -> Wire:
        return pointwise(mini.LESS, other, self)

    def __ge__(self, other: Operand) -> Wire:
        return pointwise(mini.LESS_EQUAL, other, self)

    def __and__(self, other: Operand) -> Wire:
        return pointwise(mini.AND, self, other)

    def __or__(self, other: Operand) -> Wire:
        return pointwise(mini.OR, self, other)

    def __xor__(self, other: Operand) -> Wire:
        return pointwise(mini.XOR, self, other)

    def __invert__(self) -> Wire:
        return pointwise(mini.NOT, self)

    def __lshift__(self, other: Operand) -> Wire:
        return pointwise(mini.SHIFT_LEFT, self, other)

    def __rshift__(self, other: Operand) -> Wire:
        return pointwise(mini.SHIFT_RIGHT, self, other)


def _integer_mean(x: Wire, axes: tuple[int, ...], count: Dim) -> Wire:
    """Nothing is wider than 64 bits, so there the quotients and the remainders by `count` are summed apart."""
    if x.dtype.itemsize < I64.itemsize or (x.symbolic_value is not None and x.value is None):
        return (x.astype(I64).sum(axes, keepdims=True) / count).astype(x.dtype)
    quotients = x / count
    remainders = (x - quotients * count).sum(axes, keepdims=True)
    mean = quotients.sum(axes, keepdims=True) + remainders / count
    rest = remainders - remainders / count * count
    return mean - ((mean > 0) & (rest < 0)).astype(x.dtype) + ((mean < 0) & (rest > 0)).astype(x.dtype)


def placeholder(name: str, fact: Fact) -> Wire:
    """A new graph input."""
    with scope.origin(name):
        return Node(Input(name, fact), (), Wire).output


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Wire:
    return Node(Constant(np.asarray(value, dtype)), (), Wire).output


def from_sizes(values: Dim | Sequence[Dim] | Array, dtype: DType = I64) -> Wire:
    """A tensor whose elements are dims."""
    array = np.asarray(values, object)
    if not dims.symbols_of(*array.flat):
        wrapped = np.array([value % (1 << 64) for value in array.flat], np.uint64).view(I64)
        return constant(wrapped.astype(dtype).reshape(array.shape))
    if not _holds_sizes(dtype):
        return from_sizes(array).astype(dtype)
    return Node(Sizes(tuple(array.flat), array.shape, dtype), (), Wire).output


def as_wire(operand: Operand, dtype: DType) -> Wire:
    """Numbers, dims and arrays take on `dtype`."""
    if isinstance(operand, Wire):
        return operand
    with np.errstate(over="ignore"):
        return from_sizes(operand, dtype) if isinstance(operand, Expr) else constant(operand, dtype)


def pointwise(function: MiniOp, *operands: Operand) -> Wire:
    """Apply a mini-op, with NumPy's broadcasting."""
    values = operands[function.signature == "select" :]
    dtype = next((x.dtype for x in values if isinstance(x, Wire)), F32)
    wires = [as_wire(operand, dtype) for operand in operands]
    rank = max(wire.rank for wire in wires)
    wires = [wire.with_rank(rank) for wire in wires]
    return emit(Elementwise(function), *(_stretchable(wire, wires) for wire in wires))


def _stretchable(x: Wire, operands: Sequence[Wire]) -> Wire:
    """Only a literal 1 broadcasts, so a size like `min(T, 1)` is padded to that. If it is 0, the others must be too."""
    for axis, size in enumerate(x.shape):
        if isinstance(size, Expr) and dims.upper_bound(size) <= 1:
            for longer in [other.shape[axis] for other in operands if dims.upper_bound(other.shape[axis]) > 1][:1]:
                scope.require(size, at_least=dims.minimum(longer, 1), reason="an empty axis cannot broadcast")
                x = emit(Pad(axis, 0, 1 - size), x)
    return x


def emit(op: Op, *inputs: Wire) -> Wire:
    """Add a node with one output."""
    (output,) = emit_all(op, *inputs)
    return output


def emit_all(op: Op, *inputs: Wire) -> Sequence[Wire]:
    node = Node(op, inputs, Wire)
    if op.binds:
        scope.current_scope().binders.append(node)
    return fold(node) or node.outputs


def fold(node: Node[Any]) -> Sequence[Wire] | None:
    """The node's outputs as constants, or as tensors of dims, if its inputs settle them."""
    op = node.op
    if isinstance(op, Input | Constant | Sizes) or not all(
        isinstance(wire.producer.op, Constant | Sizes) for wire in node.inputs
    ):
        return None
    if node.symbols or op.binds or not op.is_foldable or op.validation is Validation.RANDOM:
        return None
    made = sum(math.prod(known(wire.shape)) for wire in node.outputs)
    values = [value for wire in node.inputs if (value := wire.value) is not None]
    try:
        if len(values) == len(node.inputs):
            grows = made > _MOST_GROWTH + 2 * sum(value.size for value in values)
            if grows or op.nested_graphs:  # a loop may be long, or endless
                return None
            return _fold_values(node, values, made)
        return _fold_sizes(node) if made <= _MOST_SIZES else None
    except (InputError, IndexError) as error:
        raise ShapeError(str(error)) from None


def _fold_values(node: Node[Any], values: Sequence[Array], made: int) -> Sequence[Wire] | None:
    """Past the budget, a node is left to be computed when the model runs. Views and sizes cost nothing."""
    budget, serials = limits.budget(), (wire.producer.serial for wire in node.inputs)
    is_free = made <= _MOST_SIZES or isinstance(node.op, Transpose | Slice)
    if not budget.may_fold(zip(serials, values, strict=True), 0 if is_free else made):
        return None
    results = [constant(result) for result in evaluate_node(node, values, {})]
    budget.note_folded([wire.producer.serial for wire in results], 0 if is_free else made)
    return results


def _fold_sizes(node: Node[Any]) -> Sequence[Wire] | None:
    values = [value for wire in node.inputs if (value := wire.symbolic_value) is not None]
    if len(values) < len(node.inputs) or not all(_holds_sizes(wire.dtype) for wire in node.outputs):
        return None
    results = node.op.eval_sizes(values)
    return results and [from_sizes(x, wire.dtype) for x, wire in zip(results, node.outputs, strict=True)]


def _holds_sizes(dtype: DType) -> bool:
    """Narrower integers could overflow where dims do not."""
    return dtype == BOOL or (dtype.kind == "i" and dtype.itemsize >= 4)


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
