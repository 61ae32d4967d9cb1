"""Operators and mini-ops from outside the package, on tracers and on plain arrays."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from rillet.graph import Error, Op
from rillet.ops import MiniOp, emit_all, pointwise
from rillet.tracing.calling import on_wires
from rillet.tracing.conversions import cast, common_dtype, holds_tracer


def apply(operator: Op | MiniOp, *operands: Any) -> Any:
    """Use an operator inside `rillet.trace` or `rillet.op`, or on plain arrays. Several outputs are a tuple."""
    if isinstance(operator, MiniOp):
        if operator.formula is None:
            raise Error(f"the mini-op {operator.name} needs a formula= over wires, which is what gets compiled.")
        if holds_tracer(operands):
            operands = tuple(cast(x, common_dtype(*operands)) for x in operands)
        else:
            operands = tuple(np.asarray(x, np.result_type(*operands)) for x in operands)
        return on_wires(lambda *wires: [pointwise(operator, *wires)], *operands)[0]
    if not isinstance(operator, Op):
        raise Error(f"apply takes an instance of an Op, or a MiniOp, not {operator!r}.")
    # A class that is not a frozen dataclass itself lets its attributes be set again, after this use.
    op = operator if "__dataclass_fields__" in vars(type(operator)) else copy.copy(operator)
    outputs = on_wires(lambda *wires: emit_all(op, *wires), *operands)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
