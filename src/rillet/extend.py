"""What an operator or a rewrite from outside the package is built with. See docs/reference/extending.md.

Nothing is registered: an `Op` brings its hooks as methods, and reaches a model through `apply`.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from rillet.driver.recipes.traced import Rewritten
from rillet.graph import Cost, Dim, Error, Graph, Node, Op, Reads, Validation
from rillet.graph.patches import Journal, Rules, has_one_reader, readers_of
from rillet.graph.scope import refuse, require, require_equal
from rillet.model import Model
from rillet.ops import Elementwise, MiniOp, Wire, constant, emit, emit_all, pointwise
from rillet.ops.bodies import closure
from rillet.ops.functions import concatenate, cos, erf, exp, log, matmul, maximum, minimum, sin, sqrt, tanh, where
from rillet.tracing.calling import on_wires
from rillet.tracing.conversions import cast, common_dtype, holds_tracer
from rillet.tracing.opaque import Context
from rillet.tracing.operators import Operator
from rillet.transforms.gradients import pull_back

__all__ = [
    "Context", "Cost", "Dim", "Elementwise", "Graph", "Journal", "MiniOp", "Node", "Op", "Operator", "Reads", "Rules",
    "Validation", "Wire", "apply", "closure", "concatenate", "constant", "cos", "emit", "emit_all", "erf", "exp",
    "has_one_reader", "log", "matmul", "maximum", "minimum", "pull_back", "readers_of", "refuse", "require",
    "require_equal", "rewrite", "sin", "sqrt", "tanh", "where",
]  # fmt: skip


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


def rewrite(model: Model, rules: Rules, journal: Journal | None = None) -> Model:
    """A model whose graph has been patched by `rules` until none applies. `journal` names each patch."""
    return Model(Rewritten(model.recipe, rules, journal))
