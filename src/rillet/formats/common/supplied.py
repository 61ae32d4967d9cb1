"""The operators that were given to `load` in `ops=`. Decoding puts each into the calls that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol, TypeAlias

from rillet.formats.common.refusals import unsupported
from rillet.ops import Wire

SUPPLIED = "rillet.Supplied"
"""The operator of a call to one of them, and also the attribute that holds the `UserOperator`."""


class UserOperator(Protocol):
    """It checks its inputs and attributes itself."""

    shape_rules: Callable[..., object] | None

    def takes(self, attribute: str) -> bool: ...

    def build(self, inputs: Sequence[Wire | None], attributes: Mapping[str, Any]) -> Sequence[Wire]: ...

    def state_rules(
        self, solver: Any, inputs: Sequence[Any], outputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> None: ...


Supplied: TypeAlias = Mapping[str, UserOperator]
NONE_SUPPLIED: Supplied = MappingProxyType({})


def supplied_for(operator: str, supplied: Supplied, *, is_built_in: bool) -> UserOperator | None:
    """For a format that has no domains. There, `acme::Snake` stands for a `Snake` that rillet does not know."""
    if operator in supplied:
        return supplied[operator]
    names = [] if is_built_in else [name for name in supplied if name.rpartition("::")[2] == operator]
    if names[1:]:
        raise unsupported(f"both {names[0]} and {names[1]} in ops= could stand for {operator}")
    return supplied[names[0]] if names else None


def lacks_rules(attributes: Mapping[str, Any]) -> bool:
    """Whether these are of a call to a user's operator that has no shape rules. The solver learns nothing across it."""
    return SUPPLIED in attributes and not attributes[SUPPLIED].shape_rules


def build_supplied(
    inputs: Sequence[object], attributes: Mapping[str, Any], is_implied: Callable[[str], bool] = lambda name: False
) -> Sequence[Wire]:
    """An attribute that `is_implied` by the inputs is passed only if the operator has a parameter for it."""
    (operator, own), wires = _unpacked(attributes), [x for x in inputs if isinstance(x, Wire | None)]
    if len(wires) < len(inputs) or any(map(callable, own.values())):
        raise unsupported("an operator from ops= takes only tensors, and no graphs as attributes")
    return operator.build(wires, {name: x for name, x in own.items() if operator.takes(name) or not is_implied(name)})


def state_supplied_rules(
    solver: object, inputs: Sequence[object], outputs: Sequence[object], attributes: Mapping[str, Any]
) -> None:
    operator, own = _unpacked(attributes)
    operator.state_rules(solver, inputs, outputs, own)


def _unpacked(attributes: Mapping[str, Any]) -> tuple[UserOperator, dict[str, Any]]:
    own = dict(attributes)
    return own.pop(SUPPLIED), own
