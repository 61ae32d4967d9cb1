"""A mini-op's formula in place of its node, for code generation, gradients and saving alike."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rillet.graph import F64, I64, DType, Node, ShapeError, is_float, scope
from rillet.ops import Elementwise, MiniOp, Wire, working_dtype
from rillet.ops.wire import as_wire


def spelled_out(node: Node[Elementwise]) -> Wire:
    """With the node's own dtype and shape, whatever the formula gives."""
    function, result = node.op.function, node.output
    dtype = function.operates_in(node.inputs[-1].dtype)
    operands = [x.astype(dtype) if x.dtype == node.inputs[-1].dtype else x for x in node.inputs]
    if (wider := _promoted(function, dtype, len(operands))) is not None:
        with suppress(ShapeError):  # a formula may be for integers alone, as one with shifts is
            return _applied(function, [x.astype(wider) for x in operands], result)
    try:
        return _applied(function, [x.astype(working_dtype(x.dtype)) for x in operands], result)
    except ShapeError as error:
        cause = str(error).removeprefix(f'"{scope.current_origin()}": ').rstrip(".")
        raise scope.refuse(
            f"the formula of {node.op.name} fails on {dtype}: {cause}. Give it an operating_dtype, or fewer kinds"
        ) from None


def _applied(function: MiniOp, operands: Sequence[Wire], result: Wire) -> Wire:
    assert function.formula
    return as_wire(function.formula(*operands), result.dtype).astype(result.dtype).broadcast_to(result.shape)


def _promoted(function: MiniOp, dtype: DType, count: int) -> DType | None:
    """NumPy goes on from integers to floats, and from bools to numbers, where wires would keep their dtype."""
    if is_float(dtype):
        return None
    with np.errstate(all="ignore"):
        kind = np.asarray(function.numpy(*[np.ones(1, dtype)] * count)).dtype.kind
    return F64 if kind == "f" else I64 if dtype.kind == "b" and kind in "iu" else None
