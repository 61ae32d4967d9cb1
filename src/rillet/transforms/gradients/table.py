"""The table of gradient rules, by operator class."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from rillet.graph import Error, Node
from rillet.graph.graph import hook
from rillet.ops import Wire
from rillet.transforms.gradients.recall import Recall


@dataclass(frozen=True)
class Flow:
    """What reaches a node on the way back."""

    grads: Sequence[Wire | None]
    """One for each output. At least one is there."""
    wanted: Sequence[bool]
    """For each input, whether its gradient leads anywhere."""
    sources: Set[Wire]
    """Where the walk ends. No `Bypass` may lead past one."""
    recall: Recall
    is_selected: bool
    """Whether a `where` chooses among the results, so that some may be undefined and yet do no harm."""

    @property
    def grad(self) -> Wire:
        (only,) = self.grads
        assert only is not None
        return only


@dataclass(frozen=True)
class Bypass:
    """In place of an input's gradient, that of a wire which the input is a view of."""

    wire: Wire
    grad: Wire


Gradients: TypeAlias = Sequence[Wire | Bypass | None]
"""One for each input. It may still have the axes that the input was broadcast along, or lack those it is even along."""
Rule: TypeAlias = Callable[[Node[Any], Flow], Gradients]
RuleT = TypeVar("RuleT", bound=Rule)

_RULES: dict[type, Rule] = {}


def gradient(op_type: type) -> Callable[[RuleT], RuleT]:
    def register(rule: RuleT) -> RuleT:
        _RULES[op_type] = rule
        return rule

    return register


def differentiate(node: Node[Any], flow: Flow) -> Gradients | None:
    """By the rule for the operator's class, or else by its own method `backward(node, grads)`. None with neither."""
    if rule := _RULES.get(type(node.op)):
        return rule(node, flow)
    if (backward := hook(node.op, "backward")) is None:
        return None
    grads: Gradients = backward(node, flow.grads)
    if len(grads) != len(node.inputs):
        reason = f"its backward gives {len(grads)} gradients for {len(node.inputs)} inputs"
        raise no_gradient(node, reason, "Return one for each input, or None")
    return grads


def no_gradient(node: Node[Any], cause: str, remedy: str = "Leave what it depends on out of wrt") -> Error:
    return Error(
        f'cannot differentiate "{node.origin}": {cause}. {remedy}, or cut the model there with inputs={{...}}.'
    )
