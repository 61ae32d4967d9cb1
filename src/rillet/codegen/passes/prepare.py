"""Last rewrites before lowering: operators with no kernel are spelled out, and views make way for fusion."""

from __future__ import annotations

import itertools

from rillet import ops
from rillet.codegen.passes.blocks import sum_in_blocks
from rillet.codegen.passes.forests import descend_by_keys
from rillet.codegen.passes.fourier import fourier_by_contractions
from rillet.graph import F32, I64, Graph, Node, Op, Rules, Shape, dims, has_one_reader, is_float, readers_of, scope
from rillet.ops import Contraction, Wire, exp, full, reshape_groups, with_dim, working_dtype
from rillet.ops import elementwise as mini
from rillet.ops.blocks import BlockProduct
from rillet.ops.forests import Forest
from rillet.ops.layers.formulas import spelled_out
from rillet.ops.layers.indexing import arg_extreme
from rillet.ops.layers.running import scattered_in_float64, summed_in_float64
from rillet.ops.wire import new_node

rewrite = Rules()

_ROUND_TRIP = 6  # terms of a reduction that take as long as storing a result and loading it again


def prepare(graph: Graph) -> Graph:
    return rewrite.apply(graph)


@rewrite(ops.Elementwise)
def spell_out_formula(node: Node[ops.Elementwise]) -> Wire | None:
    return spelled_out(node) if node.op.function.formula else None


@rewrite(ops.Softmax)
def spell_out_softmax(node: Node[ops.Softmax]) -> Wire:
    (x,), axis = node.inputs, node.op.axis
    wide = x.astype(working_dtype(x.dtype))
    weights = exp(wide - wide.max(axis, keepdims=True))
    return (weights * (1 / weights.sum(axis, keepdims=True))).astype(x.dtype)


@rewrite(ops.Fourier)
def spell_out_fourier(node: Node[ops.Fourier]) -> Wire:
    (x,) = node.inputs
    return fourier_by_contractions(x.astype(working_dtype(x.dtype)), node.op.bins, node.op.inverse).astype(x.dtype)


@rewrite(ops.Argsort)
def find_extreme_without_sorting(node: Node[ops.Argsort]) -> Wire | None:
    """A reduction can take many rows at once. NaN wins every one, but sorts as the largest."""
    (x,), op = node.inputs, node.op
    is_extreme = op.count == 1 and (op.descending or not is_float(x.dtype))
    return arg_extreme(x, "max" if op.descending else "min", -1) if is_extreme else None


rewrite(BlockProduct)(sum_in_blocks)  # what `specialize_contractions` has not seen
rewrite(Forest)(descend_by_keys)
rewrite(ops.Scan)(summed_in_float64)
rewrite(ops.Scatter)(scattered_in_float64)


@rewrite(ops.Pad)
def pad_by_joining(node: Node[ops.Pad]) -> Wire:
    """The producer then writes into the padded buffer, and no kernel has to mind an edge."""
    (x,), op = node.inputs, node.op
    axis, length = op.axis, x.shape[op.axis]
    match op.mode:
        case "constant":
            ends = [full(with_dim(x.shape, axis, count), op.value, x.dtype) for count in (op.before, op.after)]
        case "edge":
            edges = (0, op.before), (length - 1, op.after)
            ends = [x.narrow(axis, at, 1).broadcast_to(with_dim(x.shape, axis, count)) for at, count in edges]
        case "reflect":
            ends = [x.narrow(axis, op.before, op.before, -1), x.narrow(axis, length - 2, op.after, -1)]
        case "wrap":
            ends = [x.narrow(axis, length - op.before, op.before), x.narrow(axis, 0, op.after)]
    pieces = [piece for piece in (ends[0], x, ends[1]) if piece is x or piece.shape[axis] != 0]
    return new_node(ops.Concat(axis), *pieces).output


@rewrite(ops.Concat)
def splice_in_place(node: Node[ops.Concat]) -> Wire | None:
    """Rows that replace others at a place which a loop's trip decides are a Scatter, which need not copy the rest."""
    axis, head, tail = node.op.axis, node.inputs[0].producer, node.inputs[-1].producer
    if len(node.inputs) < 3 or not isinstance(head.op, ops.Slice) or not scope.current_scope().depth:
        return None
    (x,), middle, start = head.inputs, node.inputs[1:-1], head.output.shape[axis]
    end = start + dims.total(piece.shape[axis] for piece in middle)
    is_around = (head.op, tail.op) == (ops.Slice(axis, 0, start), ops.Slice(axis, end, x.shape[axis] - end))
    if not is_around or tail.inputs != (x,) or not any(name.startswith("#") for name in dims.symbols_of(start)):
        return None
    positions = (ops.arange(end - start) + start).reshape(with_dim((1,) * x.rank, axis, end - start))
    scope.require(start, at_least=0, reason=f"the slice reaches outside an axis of size {x.shape[axis]}")
    return ops.put_along_axis(x, positions, ops.concatenate(middle, axis), axis)


@rewrite(ops.Einsum)
def sum_rows_as_they_are_gathered(node: Node[ops.Einsum]) -> Wire | None:
    """A weighted sum of looked-up rows reads each once. As a reduction it joins the gather, and spares their copy."""
    op = node.op
    for (rows, labels), (weights, own) in itertools.permutations(zip(node.inputs, op.operands, strict=True)):
        filters = [axis for axis, label in enumerate(own) if label not in labels]
        if op.summed and all(weights.shape[axis] == 1 for axis in filters) and _is_gathered_by_rows(rows):
            aligned = weights.transpose([*filters, *(own.index(label) for label in labels if label in own)])
            sizes = dict(zip(own, weights.shape, strict=True))
            products = rows * aligned.reshape(sizes.get(label, 1) for label in labels)
            sums, kept = products.sum(list(map(labels.index, op.summed))), [x for x in labels if x in op.result]
            return sums.transpose(kept.index(x) for x in op.result if x in kept).reshape(node.output.shape)
    return None


def _is_gathered_by_rows(x: Wire) -> bool:
    source = _source(x)
    if not isinstance(source.producer.op, ops.Gather) or x.dtype != F32:
        return False
    return source.producer.inputs[1].shape[-1] == 1 != source.shape[-1] and has_one_reader(x) and has_one_reader(source)


@rewrite(ops.Slice)
def guard_slice_sized_by_data(node: Node[ops.Slice]) -> Wire | None:
    """The guard that keeps it in range may also mention a size that is bound later, or never."""
    (x,), op = node.inputs, node.op
    length = x.shape[op.axis]
    if not any(name.startswith("#") for name in dims.symbols_of(op.start, op.count, length)):
        return None
    low, high = (op.start, op.start + (op.count - 1) * op.step)[:: 1 if op.step > 0 else -1]
    # An empty slice may start anywhere.
    margins = [dims.maximum(m, -op.count) for m in (low, length - 1 - high) if not scope.proves(m, at_least=0)]
    unproven = [margin for margin in (op.count, *margins) if not scope.proves(margin, at_least=0)]
    for margin in unproven:
        scope.require(margin, at_least=0, reason=f"the slice reaches outside an axis of size {length}")
    return ops.emit(op, x) if unproven else None  # a graph keeps new guards only if it changes


@rewrite(ops.Slice)
def compute_each_part_where_it_is_read(node: Node[ops.Slice]) -> Wire | None:
    """Pointwise work between two splits, as on a recurrent cell's gates, then joins the kernels that read its parts."""
    (x,), axis = node.inputs, node.op.axis
    if not isinstance(x.producer.op, ops.Elementwise) or not _is_from_slices(x) or not _is_split_for_pointwise(x, axis):
        return None
    parts = (wire if wire.shape[axis] == 1 else ops.emit(node.op, wire) for wire in x.producer.inputs)
    return ops.emit(x.producer.op, *parts)


def _is_from_slices(x: Wire, reach: int = 6) -> bool:
    """If so, it is in no contraction's epilogue."""
    if isinstance(x.producer.op, ops.Elementwise) and reach:
        return all(_is_from_slices(wire, reach - 1) for wire in x.producer.inputs)
    return isinstance(x.producer.op, ops.Slice | ops.Constant)


def _is_split_for_pointwise(x: Wire, axis: int) -> bool:
    """Whether only slices read it, which take no more than the whole, and only pointwise nodes read those."""
    taken: dims.Dim = 0
    for part in readers_of(x):
        if part is None or not isinstance(part.op, ops.Slice) or part.op.axis != axis:
            return False
        if not all(reader and isinstance(reader.op, ops.Elementwise) for reader in readers_of(part.output)):
            return False
        taken += part.op.count
    return x.shape[axis] != 1 and scope.proves(x.shape[axis] - taken, at_least=0)


@rewrite(ops.Sizes)
def one_size_at_a_time(node: Node[ops.Sizes]) -> Wire | None:
    """These nodes are made directly, since `emit` would fold them back together."""
    op = node.op
    if op.dtype != I64:
        return new_node(ops.Elementwise(mini.CAST, op.dtype), ops.emit(ops.Sizes(op.values, op.shape, I64))).output
    if len(op.values) == 1:
        return None
    return new_node(ops.Concat(0), *[ops.from_sizes([value]) for value in op.values]).output.reshape(op.shape)


def _source(wire: Wire) -> Wire:
    while isinstance(wire.producer.op, ops.Reshape | ops.Transpose):
        wire = wire.producer.inputs[0]
    return wire


def _hides_kernel(wire: Wire) -> bool:
    """Whether `wire` only re-indexes the result of a kernel that could do more."""
    source = _source(wire)
    return source is not wire and isinstance(
        source.producer.op, Contraction | ops.Elementwise | ops.Reduce | ops.Gather
    )


@rewrite(ops.Elementwise)
def compute_before_view(node: Node[ops.Elementwise]) -> Wire | None:
    """Work in the axes of the operand that is ready last, so as to join its kernel."""
    leader = max(node.inputs, key=lambda wire: _source(wire).producer.depth)
    if not _hides_kernel(leader) or leader.shape != node.output.shape:
        return None
    view = leader.producer
    operands = [_before(view, wire) for wire in node.inputs]
    found = [operand for operand in operands if operand is not None]
    return ops.emit(view.op, ops.emit(node.op, *found)) if len(found) == len(operands) else None


def _before(view: Node[Op], wire: Wire) -> Wire | None:
    """`wire` in the axes that `view` starts from, unless that could take a copy."""
    before, producer = view.inputs[0].shape, wire.producer
    if producer.op == view.op and producer.inputs[0].shape == before:
        return producer.inputs[0]
    if isinstance(view.op, ops.Transpose):
        return wire.transpose(view.op.inverse)
    shape = _shape_before(wire.shape, before, view.output.shape)
    if shape is None:
        return None
    only_splits = all(len(old) <= 1 for old, _ in reshape_groups(wire.shape, shape))
    return wire.reshape(shape) if only_splits or wire.value is not None else None


def _shape_before(shape: Shape, before: Shape, after: Shape) -> Shape | None:
    """A shape that broadcasts to `before` as `shape` does to `after`."""
    result = list[dims.Dim]([1] * len(before))
    for old, new in reshape_groups(before, after):
        if all(shape[axis] == after[axis] for axis in new):
            for axis in old:
                result[axis] = before[axis]
        elif any(shape[axis] != 1 for axis in new):
            return None
    return tuple(result)


@rewrite(ops.Reduce)
def reduce_before_window(node: Node[ops.Reduce]) -> Wire | None:
    """A large pool goes one axis at a time, so that windows which overlap share their partial results."""
    (x,), op, window = node.inputs, node.op, node.inputs[0].producer.op
    if not isinstance(window, ops.Window) or x.rank - 1 not in op.over or window.axis in op.over:
        return None
    (source,), others = x.producer.inputs, [axis for axis in op.over if axis != x.rank - 1]
    depth, taps = dims.product(x.shape[axis] for axis in others), x.shape[-1]
    if not isinstance(depth, int) or not isinstance(taps, int) or working_dtype(x.dtype) != x.dtype:
        return None
    length, count = source.shape[window.axis], x.shape[window.axis]
    step = length / max(count, 1) if isinstance(length, int) and isinstance(count, int) else window.stride
    if depth * taps <= (depth + _ROUND_TRIP) * step + taps:
        return None
    partial = source.reduce(op.combiner, others, keepdims=True)
    return ops.emit(window, partial).reduce(op.combiner, [x.rank - 1], keepdims=True)


@rewrite(ops.Reduce)
def reduce_before_view(node: Node[ops.Reduce]) -> Wire | None:
    (x,), view = node.inputs, node.inputs[0].producer
    if not _hides_kernel(x):
        return None
    (source,) = view.inputs
    if isinstance(view.op, ops.Transpose):
        over = [view.op.order[axis] for axis in node.op.over]
        return source.reduce(node.op.combiner, over, keepdims=True).transpose(view.op.order)
    shape = _shape_before(node.output.shape, source.shape, x.shape)
    if shape is None or not has_one_reader(x):
        return None
    over = [axis for axis, dim in enumerate(shape) if dim == 1]
    return source.reduce(node.op.combiner, over, keepdims=True).reshape(node.output.shape)
