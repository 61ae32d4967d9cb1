"""The operators that were given to `load` in `ops=`. They are in force while a file is parsed or built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, Protocol

from rillet.formats.common.refusals import unsupported
from rillet.ops import Wire

SUPPLIED = "rillet.Supplied"
"""The operator of a call to one of them, and also the attribute that holds its name in `ops=`."""


class UserOperator(Protocol):
    """It checks its inputs and attributes itself."""

    shape_rules: Callable[..., object] | None

    def takes(self, attribute: str) -> bool: ...

    def build(self, inputs: Sequence[Wire | None], attributes: Mapping[str, Any]) -> Sequence[Wire]: ...

    def state_rules(
        self, solver: Any, inputs: Sequence[Any], outputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> None: ...


_operators: ContextVar[Mapping[str, UserOperator]] = ContextVar("supplied operators", default=MappingProxyType({}))


def supplied() -> Mapping[str, UserOperator]:
    return _operators.get()


@contextmanager
def supplying(operators: Mapping[str, UserOperator]) -> Iterator[None]:
    token = _operators.set(operators)
    try:
        yield
    finally:
        _operators.reset(token)


def only_those_with_rules() -> AbstractContextManager[None]:
    """For the solver, which learns nothing across the others."""
    return supplying({name: operator for name, operator in supplied().items() if operator.shape_rules})


def supplied_for(operator: str, *, is_built_in: bool) -> str | None:
    """For a format that has no domains. There, `acme::Snake` stands for a `Snake` that rillet does not know."""
    if operator in supplied():
        return operator
    names = [] if is_built_in else [name for name in supplied() if name.rpartition("::")[2] == operator]
    if names[1:]:
        raise unsupported(f"both {names[0]} and {names[1]} in ops= could stand for {operator}")
    return names[0] if names else None


def build_supplied(
    inputs: Sequence[object], attributes: Mapping[str, Any], is_implied: Callable[[str], bool] = lambda name: False
) -> Sequence[Wire]:
    """An attribute that `is_implied` by the inputs is passed only if the operator has a parameter for it."""
    operator, wires = supplied()[attributes[SUPPLIED]], [x for x in inputs if isinstance(x, Wire | None)]
    own = {name: x for name, x in attributes.items() if name != SUPPLIED}
    if len(wires) < len(inputs) or any(map(callable, own.values())):
        raise unsupported("an operator from ops= takes only tensors, and no graphs as attributes")
    with supplying({}):  # it may load a model of its own
        return operator.build(
            wires, {name: x for name, x in own.items() if operator.takes(name) or not is_implied(name)}
        )


def state_supplied_rules(
    solver: object, inputs: Sequence[object], outputs: Sequence[object], attributes: Mapping[str, Any]
) -> None:
    if operator := supplied().get(attributes[SUPPLIED]):
        operator.state_rules(solver, inputs, outputs, {name: x for name, x in attributes.items() if name != SUPPLIED})
