"""`rillet.op`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillet.graph import LoadError
from rillet.tracing.opaque import OpaqueOperator
from rillet.tracing.operators import Operator, checked_name
from rillet.tracing.traced import TracedOperator


def op(
    name: str,
    *,
    facts: Callable[..., Any] | None = None,
    machine_ops: Callable[..., Any] | None = None,
    shape_rules: Callable[..., object] | None = None,
) -> Callable[[Callable[..., Any]], Operator]:
    """Makes an operator of a NumPy function: tensors first, then the node's attributes as keyword-only parameters.

    `name` is ONNX's `domain::Type`. The function is traced, and so compiled, unless `facts` is given. Then it is
    opaque, and runs in Python. `facts` and `machine_ops` take its arguments, with a `Fact` for each tensor. They give
    the outputs' facts, and a dict that counts adds, muls, compares and divides.
    `shape_rules(solver, inputs, outputs)` says what follows for an input that a file leaves without a shape.
    """
    name = checked_name(name)
    if not all(given is None or callable(given) for given in (facts, machine_ops)):
        raise LoadError(f"facts= and machine_ops= of {name} must be functions of the inputs' facts: facts=lambda x: x.")
    if not (shape_rules is None or callable(shape_rules)):
        raise LoadError(f"shape_rules= of {name} must be a function of (solver, inputs, outputs).")
    if facts is not None:
        return lambda function: OpaqueOperator(name, function, facts, machine_ops, shape_rules)
    if machine_ops is not None:
        raise LoadError(
            f"{name} is traced, so its cost is known. Leave out machine_ops=, or add facts= to make it opaque."
        )
    return lambda function: TracedOperator(name, function, shape_rules)
