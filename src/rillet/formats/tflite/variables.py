"""A model's variables. Resource variables have names that all subgraphs share; `is_variable` tensors are their own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.common.tf_dialect.building import Declaration
from rillet.formats.common.tf_dialect.values import Opaque, Variable
from rillet.formats.tflite.contents import Operation, Tensor
from rillet.graph import Array, scope
from rillet.ops import Wire


@dataclass(frozen=True)
class Handle(Opaque):
    name: str = ""


def handle_of(operation: Operation) -> Handle:
    """What a VAR_HANDLE gives."""
    parts = (operation.options.get(option) for option in ("container", "shared_name"))
    return Handle("a variable", "/".join(filter(None, parts)) or "variable")


def declarations(initial: Mapping[str | Tensor, Array]) -> dict[str | Tensor, Declaration]:
    """Each gets a name of its own, since tensors of different subgraphs may share one. Tensors are always state."""
    declared: dict[str | Tensor, Declaration] = {}
    for key, value in initial.items():
        name = key if isinstance(key, str) else key.name
        if any(name == other.name for other in declared.values()):
            name = f"{name}#{len(declared)}"
        declared[key] = Declaration(name, value, is_state=isinstance(key, Tensor))
    return declared


class Variables:
    """The variables during one translation: those with initial values, and those that it goes on to create."""

    def __init__(self, initialised: Mapping[str | Tensor, Variable]) -> None:
        self._initialised, self._scope = initialised, scope.current_scope()
        self.all = dict(initialised)
        self.states = {key: variable for key, variable in initialised.items() if variable.is_state}

    def read(self, handle: Handle) -> Wire:
        if handle.name not in self.all:
            raise malformed(f'it reads "{handle.name}" before anything has assigned it')
        return self.all[handle.name].value

    def assign(self, handle: Handle, value: Wire) -> None:
        """One with no initial value is assigned before each read, so it carries nothing from call to call."""
        if handle.name in self._initialised:
            self.all[handle.name].assign(value)
        elif scope.current_scope() is self._scope:
            self.all[handle.name] = Variable(handle.name, value, is_reference=False, is_state=False)
        else:
            raise unsupported(f'it assigns "{handle.name}", which has no initial value, in a loop or a branch')
