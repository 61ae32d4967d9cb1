"""What the TensorFlow and TFLite readers do alike: naming inputs, and building a graph whose variables may be state."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from rillet.formats.common.operands import bound_inputs, explaining_failures
from rillet.formats.common.tf_dialect.values import Value, Variable, current, describe
from rillet.formats.common.widening import widen_halves
from rillet.graph import Array, DType, Fact, Graph, LoadError, PartialFact, Scope, State, scope, unnamed_size
from rillet.ops import Wire, constant, placeholder

Tensor = TypeVar("Tensor", bound=Hashable)


def names_by_tensor(named: Iterable[tuple[str, Tensor]]) -> dict[Tensor, str]:
    """For the names in inputs=. A tensor has several spellings, and may be given only once."""
    names: dict[Tensor, str] = {}
    for name, tensor in named:
        if (other := names.setdefault(tensor, name)) != name:
            raise LoadError(f'inputs= names one tensor twice, as "{other}" and "{name}". Keep one.')
    return names


def declared_input(name: str, dtype: DType, shape: Sequence[int] | None) -> PartialFact:
    """A negative size may vary."""
    if dtype.kind in "Oc":
        raise LoadError(f'the input "{name}" does not hold real numbers. Cut the model after it with inputs={{...}}.')
    if shape is None:
        return PartialFact(dtype, None)
    return PartialFact(dtype, tuple(unnamed_size(name, axis) if size < 0 else size for axis, size in enumerate(shape)))


@dataclass(frozen=True)
class Declaration:
    """A variable as the file declares it. The flags are those of `Variable`."""

    name: str
    initial: Array
    is_reference: bool = False
    is_state: bool = False
    is_weight: bool = False
    """Whether an input of the same name replaces it."""

    def instantiate(self, inputs: Mapping[str, Wire]) -> Variable:
        fed = inputs.get(self.name) if self.is_weight else None
        with scope.origin(self.name):
            value = fed or constant(self.initial)
        if self.is_state:
            if fed:
                raise LoadError(f'"{self.name}" is assigned while the model runs, so it is state and not a weight.')
            value = placeholder(State(self.name).input_name, value.fact)
        return Variable(self.name, value, self.is_reference, self.is_state)


def build_with_variables(
    facts: Mapping[str, Fact],
    values: Mapping[str, Array],
    declared: Sequence[Declaration],
    output_names: Sequence[str],
    translate: Callable[[Mapping[str, Wire], Sequence[Variable]], Sequence[Value]],
) -> Graph:
    """Variables start as constants. If translation assigns some, it is repeated with those as the graph's states."""
    while True:
        with Scope():
            inputs = {name: placeholder(name, fact) for name, fact in facts.items()}
            variables = [declaration.instantiate(inputs) for declaration in declared]
            before = [variable.value for variable in variables if variable.is_state]
            with explaining_failures(inputs):
                results = translate(bound_inputs(inputs, values), variables)
            outputs = {name: _tensor(name, current(x)) for name, x in zip(output_names, results, strict=True)}
            if all(x.is_state for x in variables if x.is_assigned):
                outputs |= {State(x.name).output_name: x.value for x in variables if x.is_state}
                graph = widen_halves(Graph.close([*inputs.values(), *before], outputs))
                return replace(graph, states=tuple(State(x.name, x.initial) for x in declared if x.is_state))
        declared = [
            replace(old, is_state=True) if x.is_assigned else old for old, x in zip(declared, variables, strict=True)
        ]


def _tensor(name: str, output: Value) -> Wire:
    if not isinstance(output, Wire):
        raise LoadError(f'the output "{name}" is {describe(output)}. Choose others with outputs=[...].')
    return output
