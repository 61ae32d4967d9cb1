"""Adding nodes to a graph under construction. Constants fold as they are added."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rillet.graph import Array, Dim, DType, Expr, Fact, Input, Node, Op, Validation, dims, limits, scope
from rillet.graph import Wire as Wire
from rillet.graph.errors import InputError, ShapeError
from rillet.graph.facts import BOOL, F32, I64
from rillet.graph.graph import evaluate_node, is_outside
from rillet.graph.methods import AxisOrAxes, TensorMethods
from rillet.graph.methods import Operand as Operand
from rillet.ops import elementwise as mini
from rillet.ops.assembly import Gather, Pad
from rillet.ops.elementwise import Elementwise, MiniOp, eval_flags
from rillet.ops.outside import with_sizes_from_data
from rillet.ops.reductions import Combiner, Reduce
from rillet.ops.sources import Constant, Measure, Sizes
from rillet.ops.views import Broadcast, Reshape, Slice, Transpose, Window, known

_MOST_SIZES = 64  # elements of a tensor of dims
_LONGEST_FORMULA = 24  # in factors, where longer ones are abbreviated
_MOST_GROWTH = 1 << 20  # elements that folding may make beyond twice what it reads
_SHORT_LENGTHS = range(16, 24)
_SETTLED = Constant, Sizes
_ON_FLAGS: dict[MiniOp | str, Callable[..., Wire]] = {
    "add": lambda a, b: a | b,
    "mul": lambda a, b: a & b,
    "abs": lambda a: a,
    "less": lambda a, b: ~a & b,
    "less_equal": lambda a, b: ~a | b,
}
"""What Python's operators mean on bools, as in NumPy."""


class _CoreWire(Wire):
    """Every wire is one of these. Each primitive method adds a core operator, unless it would change nothing.

    Results are typed `Any` because `emit` gives a `Wire`, where the base class promises `Self`.
    """

    __slots__ = ()

    @property
    def value(self) -> Array | None:
        op = self.producer.op
        return op.value if isinstance(op, Constant) else None

    @property
    def symbolic_value(self) -> Array | None:
        op = self.producer.op
        if isinstance(op, Sizes):
            return np.array(op.values, object).reshape(op.shape)
        if isinstance(op, Constant) and op.value.dtype.kind in "iub" and op.value.size <= _MOST_SIZES:
            return (op.value.astype(I64) if op.value.dtype == BOOL else op.value).astype(object)
        return None

    def reshape(self, shape: Iterable[Dim]) -> Any:
        target = list(shape)
        if scope.simplifies() and tuple(target) != self.shape:  # both are spelled alike, so that their axes match up
            target, x = list(map(scope.plain, target)), _respelled(self, scope.plain)
            if x is not self:
                with scope.spelled(scope.Spelling.VERBATIM):
                    return x.reshape(target)
        if target.count(-1) == 1:
            whole, parts = list(self.shape), []
            for dim in target:
                if dim in whole and dim != 0:
                    whole.remove(dim)
                elif dim != -1:
                    parts.append(dim)
            target[target.index(-1)] = _settled(dims.floor_divide(dims.product(whole), dims.product(parts)))
        return self if tuple(target) == self.shape else emit(Reshape(tuple(target)), self)

    def transpose(self, order: Iterable[int]) -> Any:
        axes = tuple(self.axis(axis) for axis in order)
        return self if axes == tuple(range(self.rank)) else emit(Transpose(axes), self)

    def broadcast_to(self, shape: Iterable[Dim]) -> Any:
        target = tuple(shape)
        x = self.with_rank(len(target))
        return x if x.shape == target else emit(Broadcast(target), x)

    def narrow(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Any:
        axis = self.axis(axis)
        whole = (start, count, step) == (0, self.shape[axis], 1)
        return self if whole else emit(Slice(axis, start, count, 1 if count == 1 else step), self)

    def windows(self, axis: int, size: Dim, stride: int = 1, dilation: int = 1) -> Any:
        return emit(Window(self.axis(axis), size, stride, dilation), self)

    def take_along_axis(self, indices: Wire, axis: int) -> Any:
        return emit(Gather(self.axis(axis)), self, indices.astype(I64))

    def reduce(self, combiner: Combiner, axes: AxisOrAxes | None = None, keepdims: bool = False) -> Any:
        chosen = self.axes(axes)
        over = tuple(axis for axis in chosen if self.shape[axis] != 1)
        reduced = emit(Reduce(combiner, over), self) if over else self
        return reduced if keepdims else reduced.squeeze(chosen)

    def astype(self, dtype: DTypeLike) -> Any:
        to = np.dtype(dtype)
        return self if to == self.dtype else emit(Elementwise(mini.CAST, to), self)

    def _pointwise(self, function: MiniOp | str, *operands: Operand) -> Any:
        if function in _ON_FLAGS and all(isinstance(x, Wire) and x.dtype == BOOL for x in operands):
            return _ON_FLAGS[function](*operands)
        return pointwise(mini.BUILT_IN[function] if isinstance(function, str) else function, *operands)


def _settled(quotient: Dim) -> Dim:
    """A ratio of two lengths that is 1 until a table runs out is taken to be 1. The reshape's guard checks it."""
    atom = dims.atom_of(quotient)
    if isinstance(atom, dims.Floor) and isinstance(atom.divisor, Expr) and scope.may_assume(quotient):
        name, *others = dims.symbols_of(quotient)
        if not others and all(dims.value_of(atom.dividend - atom.divisor, {name: n}) == 0 for n in _SHORT_LENGTHS):
            return 1
    return quotient


def new_node(op: Op, *inputs: Wire) -> Node[Any]:
    """A node that is not folded, whatever its inputs are."""
    return Node(op, inputs, _CoreWire)


def placeholder(name: str, fact: Fact) -> Wire:
    """A new graph input."""
    with scope.origin(name):
        return new_node(Input(name, fact)).output


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Wire:
    return new_node(Constant(np.asarray(value, dtype))).output


def from_sizes(values: Dim | Sequence[Dim] | Array, dtype: DType = I64) -> Wire:
    """A tensor whose elements are dims."""
    array = np.asarray(values, object)
    if not dims.symbols_of(*array.flat):
        wrapped = np.array([value % (1 << 64) for value in array.flat], np.uint64).view(I64)
        return constant(wrapped.astype(dtype).reshape(array.shape))
    if not _holds_sizes(dtype):
        return from_sizes(array).astype(dtype)
    return new_node(Sizes(tuple(array.flat), array.shape, dtype)).output


def as_wire(operand: Operand, dtype: DType) -> Wire:
    """Numbers, dims and arrays take on `dtype`."""
    if isinstance(operand, TensorMethods):
        return cast(Wire, operand)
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
    """Pad an axis of a size like `min(T, 1)` to a literal 1, since only that broadcasts."""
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
    if is_outside(op):
        op = with_sizes_from_data(op, [wire.fact for wire in inputs])
    node = new_node(op, *inputs)
    if op.binds:
        scope.current_scope().binders.append(node)
    outputs = fold(node) or node.outputs
    return [_respelled(x, _abbreviated) for x in outputs] if scope.abbreviates() and not op.binds else outputs


def _respelled(x: Wire, spell: Callable[[Dim], Dim]) -> Wire:
    """The same tensor, with other formulas for the same sizes."""
    for axis, dim in enumerate(x.shape):
        if (size := spell(dim)) != dim:
            x = new_node(Slice(axis, 0, size), x).output
    return x


def _abbreviated(dim: Dim) -> Dim:
    """A symbol that is bound to a long formula's value."""
    around = scope.current_scope()
    if isinstance(dim, int) or dim.length <= _LONGEST_FORMULA:
        return dim
    if dim not in around.abbreviations:
        name = around.fresh_name()
        around.binders.append(new_node(Measure(name), from_sizes(dim)))
        around.abbreviations[dim] = dims.symbol(name, signed=not scope.proves(dim, at_least=0))
    return around.abbreviations[dim]


def fold(node: Node[Any]) -> Sequence[Wire] | None:
    """The node's outputs as constants, or as tensors of dims, if its inputs settle them."""
    op = node.op
    for wire in node.inputs:
        if not isinstance(wire.producer.op, _SETTLED):
            return None
    if isinstance(op, (Input, *_SETTLED)):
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
    op = node.op
    if isinstance(op, Elementwise) and node.output.dtype == BOOL:
        results = None
        with suppress(dims.FormulaTooLong):  # they are then compared while running
            results = eval_flags(op, values)
    else:
        results = op.eval_sizes(values)
    if results is None:
        return None
    if scope.abbreviates():
        results = [np.asarray(np.frompyfunc(_abbreviated, 1, 1)(x), object) for x in results]
    return [from_sizes(x, wire.dtype) for x, wire in zip(results, node.outputs, strict=True)]


def _holds_sizes(dtype: DType) -> bool:
    """Narrower integers could overflow where dims do not."""
    return dtype == BOOL or (dtype.kind == "i" and dtype.itemsize >= 4)
