"""`rillet.op`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillet.graph import LoadError
from rillet.tracing.opaque import Hooks, OpaqueOperator
from rillet.tracing.operators import Operator, checked_name
from rillet.tracing.traced import TracedOperator


def op(
    name: str,
    *,
    facts: Callable[..., Any] | None = None,
    machine_ops: Callable[..., Any] | None = None,
    axes: Callable[..., Any] | None = None,
    initial_state: Callable[..., Any] | None = None,
    step: Callable[..., Any] | None = None,
    native: Callable[..., Any] | None = None,
    shape_rules: Callable[..., object] | None = None,
) -> Callable[[Callable[..., Any]], Operator]:
    """Makes an operator of a NumPy function: tensors first, then the node's attributes as keyword-only parameters.

    `name` is ONNX's `domain::Type`. The function is traced, and so compiled, unless `facts` is given. Then it is
    opaque, and runs in Python. `facts` and `machine_ops` take its arguments, with a `Fact` for each tensor. They give
    the outputs' facts, and a dict that counts adds, muls, compares and divides. `axes`, `initial_state` and `step`
    let an opaque operator stream, and `native` gives it a C function, as the methods of an `extend.Op` do.
    `shape_rules(solver, inputs, outputs)` says what follows for an input that a file leaves without a shape.
    """
    name, hooks = checked_name(name), Hooks(facts, machine_ops, axes, initial_state, step, native)
    if not all(given is None or callable(given) for given in (facts, machine_ops)):
        raise LoadError(f"facts= and machine_ops= of {name} must be functions of the inputs' facts: facts=lambda x: x.")
    for keyword, given in {**vars(hooks), "shape_rules": shape_rules}.items():
        if not (given is None or callable(given)):
            raise LoadError(f"{keyword}= of {name} must be a function, not {given!r}.")
    if (initial_state is None) != (step is None):
        raise LoadError(f"{name} needs both initial_state= and step=, or neither.")
    if facts is not None:
        return lambda function: OpaqueOperator(name, function, hooks, shape_rules)
    for keyword in (keyword for keyword, given in vars(hooks).items() if given):
        raise LoadError(
            f"{name} is traced, so its cost is known, and it streams and compiles as it is. "
            f"Leave out {keyword}=, or add facts= to make it opaque."
        )
    return lambda function: TracedOperator(name, function, shape_rules)
