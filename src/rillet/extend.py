"""What an operator or a rewrite from outside the package is built with. See docs/reference/extending.md.

Nothing is registered: an `Op` brings its hooks as methods, and reaches a model through `apply`.
"""

from __future__ import annotations

from rillet.driver.recipes.traced import Rewritten
from rillet.estimate.partitions import Operation, Part
from rillet.graph import Cost, Dim, Graph, Node, Op, Reads, Validation
from rillet.graph.native import CFunction
from rillet.graph.patches import Journal, Rules, has_one_reader, readers_of
from rillet.graph.scope import refuse, require, require_equal
from rillet.model import Model
from rillet.ops import Elementwise, MiniOp, Wire, constant, emit, emit_all
from rillet.ops.bodies import closure
from rillet.ops.functions import concatenate, cos, erf, exp, log, matmul, maximum, minimum, sin, sqrt, tanh, where
from rillet.tracing.opaque import Context
from rillet.tracing.operators import Operator
from rillet.tracing.outside import apply
from rillet.transforms.gradients import pull_back
from rillet.transforms.integers.forms import Quantized

__all__ = [
    "CFunction", "Context", "Cost", "Dim", "Elementwise", "Graph", "Journal", "MiniOp", "Node", "Op", "Operation",
    "Operator", "Part", "Quantized", "Reads", "Rules", "Validation", "Wire", "apply", "closure", "concatenate",
    "constant", "cos", "emit", "emit_all", "erf", "exp", "has_one_reader", "log", "matmul", "maximum", "minimum",
    "pull_back", "readers_of", "refuse", "require", "require_equal", "rewrite", "sin", "sqrt", "tanh", "where",
]  # fmt: skip


def rewrite(model: Model, rules: Rules, journal: Journal | None = None) -> Model:
    """A model whose graph has been patched by `rules` until none applies. `journal` names each patch."""
    return Model(Rewritten(model.recipe, rules, journal))
