"""A model's variables. Resource variables have names that all subgraphs share; `is_variable` tensors are their own."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.tensorflow.values import Opaque, Variable
from rillet.formats.tflite.contents import Operation, Tensor
from rillet.graph import Array, scope
from rillet.graph.streaming import State
from rillet.ops import Wire, constant, placeholder


@dataclass(frozen=True)
class Handle(Opaque):
    name: str = ""


def handle_of(operation: Operation) -> Handle:
    """What a VAR_HANDLE gives."""
    parts = (operation.options.get(option) for option in ("container", "shared_name"))
    return Handle("a variable", "/".join(filter(None, parts)) or "variable")


class Variables:
    """Those in `states` are inputs of the graph. The others are constants, which note whether they are assigned."""

    def __init__(self, initial: Mapping[str | Tensor, Array], states: Collection[str | Tensor] = ()) -> None:
        self._initial, self._scope = initial, scope.current_scope()
        self._names: dict[str | Tensor, str] = {}
        for key in initial:  # tensors of different subgraphs may have one name
            name = key if isinstance(key, str) else key.name
            self._names[key] = f"{name}#{len(self._names)}" if name in self._names.values() else name
        self.all = {key: self._variable(key, is_state=key in states) for key in initial}
        self.states = {key: variable for key, variable in self.all.items() if variable.is_state}

    def _variable(self, key: str | Tensor, *, is_state: bool) -> Variable:
        name = self._names[key]
        with scope.origin(name):
            value = constant(self._initial[key])
        value = placeholder(State(name).input_name, value.fact) if is_state else value
        return Variable(name, value, is_reference=False, is_state=is_state)

    @property
    def assigned(self) -> list[str | Tensor]:
        return [key for key in self._initial if self.all[key].is_assigned or self.all[key].is_state]

    def read(self, handle: Handle) -> Wire:
        if handle.name not in self.all:
            raise malformed(f'it reads "{handle.name}" before anything has assigned it')
        return self.all[handle.name].value

    def assign(self, handle: Handle, value: Wire) -> None:
        """One with no initial value is assigned before each read, so it carries nothing from call to call."""
        if handle.name in self._initial:
            self.all[handle.name].assign(value)
        elif scope.current_scope() is self._scope:
            self.all[handle.name] = Variable(handle.name, value, is_reference=False, is_state=False)
        else:
            raise unsupported(f'it assigns "{handle.name}", which has no initial value, in a loop or a branch')
