"""Weights that a file dequantizes block by block stay in 4 bits, if a matrix product reads them."""

from __future__ import annotations

from rillet.graph import F32, Node, dims, is_float
from rillet.ops import Einsum, Reshape, Slice, Wire
from rillet.ops import elementwise as mini
from rillet.ops.blocks import MIDDLE
from rillet.ops.layers.blocks import product_of_steps
from rillet.ops.quantization import Dequantize
from rillet.transforms.declutter.patterns import function_of, made_by
from rillet.transforms.declutter.table import rewrite

_SMALLEST_BLOCK = 8  # a smaller one, once padded and with its scale, is about as large as floats


@rewrite(Einsum)
def multiply_in_blocks(node: Node[Einsum]) -> Wire | None:
    op, dtype = node.op, node.output.dtype
    if len(op.summed) != 1 or not is_float(dtype) or dtype.itemsize > F32.itemsize or 0 in node.output.shape:
        return None
    for side, labels in enumerate(op.operands):
        x, rows = node.inputs[1 - side], op.operands[1 - side]
        if len(labels) != 2 or set(labels) & set(rows) != set(op.summed):
            continue
        depth_axis = labels.index(*op.summed)
        if source := _in_blocks(node.inputs[side], depth_axis):
            x = x.moveaxis(rows.index(*op.summed), -1).astype(F32)
            y = _product(x.reshape((*x.shape[:-1], node.inputs[side].shape[depth_axis])), source, depth_axis)
            made = [*(label for label in rows if label not in labels), labels[1 - depth_axis]]
            return y and y.transpose(map(made.index, op.result)).astype(dtype)
    return None


def _in_blocks(matrix: Wire, axis: int) -> Node[Dequantize] | None:
    """The node that makes the matrix, if it has `axis` cut into blocks that each have one scale."""
    while function_of(matrix) is mini.CAST and is_float(matrix.dtype) and matrix.dtype.itemsize > 1:
        (matrix,) = matrix.producer.inputs
    if (cut := made_by(matrix, Slice)) and (cut.op.axis, cut.op.start, cut.op.step) == (axis, 0, 1):
        (matrix,) = cut.inputs  # a last block that is not full
    merged = made_by(matrix, Reshape)
    node = made_by(merged.inputs[0], Dequantize) if merged else None
    if not node or node.output.rank != 3 or node.output.dtype != F32 or dims.symbols_of(*matrix.shape):
        return None
    steps, *parameters = node.inputs
    is_even = all(parameter.shape[axis + 1] == 1 for parameter in parameters)
    is_merged = steps.shape == node.output.shape and matrix.shape[1 - axis] == steps.shape[0 if axis else 2]
    return node if is_even and is_merged and steps.size != 0 else None


def _product(x: Wire, node: Node[Dequantize], axis: int) -> Wire | None:
    order = (0, 1, 2) if axis else (2, 0, 1)
    values = [wire.value.transpose(order) for wire in node.inputs if wire.value is not None]
    if len(values) < len(node.inputs):
        return None
    steps, scales, zeros = values
    if steps.shape[2] < _SMALLEST_BLOCK or scales.shape[1] != steps.shape[1]:
        return None
    shift = MIDDLE if steps.min() < 0 else 0
    if not -shift <= steps.min() <= steps.max() < 16 - shift:
        return None
    return product_of_steps(x, steps + shift, scales[..., 0], zeros[..., 0].astype(F32) + shift, rounds_input=False)
