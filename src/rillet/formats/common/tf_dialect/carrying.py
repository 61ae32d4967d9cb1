"""What loops and branches share: passing values that are not wires, and variables, through their functions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from typing import TypeAlias

from rillet.formats.common.refusals import unsupported
from rillet.formats.common.tf_dialect.values import TensorList, Value, Variable, current, describe, settled
from rillet.graph import BOOL, Dim, Scope, scope
from rillet.ops import Wire, from_sizes

Body: TypeAlias = Callable[[Sequence[Value]], Sequence[Value]]
"""Translates the body of a loop or a branch, or a loop's condition, for these arguments."""


class Arguments:
    """The inputs of a loop or a branch, then the contents of the state variables among them.

    So a function that assigns variables looks like one that gives their new values after its results.
    """

    def __init__(self, inputs: Sequence[Value], fixed: Collection[int]) -> None:
        given = [value if position in fixed else current(value) for position, value in enumerate(inputs)]
        self._variables = list(dict.fromkeys(x for x in given if isinstance(x, Variable) and x.is_state))
        self.values: list[Value] = list(map(settled, given))
        self.values += [variable.value for variable in self._variables]

    def finish(self, values: Sequence[Value]) -> list[Value]:
        """Store the last of `values` in the variables, and give the others."""
        count = len(values) - len(self._variables)
        for variable, value in zip(self._variables, values[count:], strict=True):
            assert isinstance(value, Wire)
            variable.value = value
        return list(values[:count])

    def call(self, function: Body, values: Sequence[Value]) -> list[Value]:
        results = function(self.finish(values))
        return [*map(current, results), *(variable.value for variable in self._variables)]

    def call_condition(self, function: Body, values: Sequence[Value]) -> list[Value]:
        """As `call`, for a function that must assign no variable."""
        results, count = self.call(function, values), len(self._variables)
        if count and results[-count:] != values[-count:]:
            raise unsupported("its condition assigns a variable")
        return results[: len(results) - count]


def truth(value: Value) -> Wire:
    """A scalar is true unless it is zero, and any other tensor unless it is empty."""
    if not isinstance(value, Wire):
        raise unsupported(f"its condition is {describe(value)}")
    return (from_sizes(value.size) if value.rank else value).astype(BOOL)


def allocated_like(value: Value, other: Value) -> Value:
    """A list with no rows yet gets zeros, in the shape of the items that another path writes."""
    if isinstance(value, TensorList) and isinstance(other, TensorList) and value.rows is None and other.rows:
        return value.holding(value.allocated(other.rows.shape[1:]))
    return value


def conformed(wires: Sequence[Wire], models: Sequence[Wire]) -> list[Wire]:
    """Each wire, with a size written as its model writes it wherever the guards so far make the two equal."""
    return [
        wire.reshape(
            b if a != b and b in _equals(a) else a for a, b in zip_longest(wire.shape, model.shape[: wire.rank])
        )
        for wire, model in zip(wires, models, strict=True)
    ]


def _equals(dim: Dim) -> set[Dim]:
    pairs: list[set[Dim]] = []
    around: Scope | None = scope.current_scope()
    while around:
        pairs += [{guard.left, guard.right} for guard in around.guards.values() if guard.exact]
        around = around.parent
    found = {dim}
    while news := set[Dim]().union(*(pair for pair in pairs if pair & found)) - found:
        found |= news
    return found
