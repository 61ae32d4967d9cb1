"""What traced and opaque operators have in common."""

from __future__ import annotations

import functools
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rillet.graph import LoadError, scope
from rillet.ops import Wire
from rillet.tracing.calling import lifted_result, listed
from rillet.tracing.conversions import cast, common_dtype, holds_tracer, lift
from rillet.tracing.locations import blaming_user, untraceable, users_line
from rillet.tracing.tracer import Operand, Tracer, is_weak

F = TypeVar("F", bound=Callable[..., Any])

_NAME = re.compile(r"([\w.\-]+::)?[\w.\-]+")


@dataclass(frozen=True)
class Arguments:
    """The arguments of one call of an operator."""

    tensors: Sequence[Operand]
    """None for one that is left out."""
    attributes: Mapping[str, Any]

    @property
    def blanks(self) -> tuple[int, ...]:
        return tuple(i for i, x in enumerate(self.tensors) if x is None)

    def as_tensors(self) -> list[Tracer]:
        """The tensors that are given. A Python number gets the dtype that it would have among the others."""
        given = [x for x in self.tensors if x is not None]
        return [cast(x, common_dtype(*given)) if is_weak(x) else lift(x) for x in given]


class Operator(ABC):
    """What `rillet.op` makes. Call it on plain arrays or inside `rillet.trace`, or pass it to `rillet.load`."""

    def __init__(
        self, name: str, function: Callable[..., Any], shape_rules: Callable[..., object] | None = None
    ) -> None:
        if not callable(function) or isinstance(function, Operator):
            raise LoadError(f"rillet.op({name!r}) goes on a function, not on {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self.name, self.function, self.shape_rules = name, function, shape_rules
        self.backward_function: Callable[..., Any] | None = None
        self._signature = inspect.signature(function)

    def __repr__(self) -> str:
        return f"<rillet.op {self.name}>"

    def backward(self, function: F) -> F:
        """Decorates `function(grad, *inputs, **attributes)`, which gives a gradient, or None, for each input.

        `grad` is a tuple if the operator has several outputs.
        """
        self.backward_function = function
        return function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not holds_tracer([*args, *kwargs.values()]):
            return self._run(*args, **kwargs)
        with scope.origin(scope.current_origin() or f"{self.name} at {users_line()}"):
            return self._trace(self._bound(args, kwargs))

    def build(self, inputs: Sequence[Wire | None], attributes: Mapping[str, Any]) -> list[Wire]:
        """For a node in a model's file."""
        given = [wire and Tracer(wire) for wire in inputs]
        while given and given[-1] is None:
            given.pop()
        results = self._trace(self._bound(given, attributes))
        return [lifted_result(x, self.name).wire for x in (results if isinstance(results, tuple) else [results])]

    def takes(self, attribute: str) -> bool:
        parameters = self._signature.parameters
        return attribute in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def state_rules(
        self, solver: Any, inputs: Sequence[Any], outputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> None:
        """For a node in a model's file."""
        assert self.shape_rules
        own = self.attributes_for(self.shape_rules, Arguments((), attributes))
        with blaming_user():
            self.shape_rules(solver, inputs, outputs, **own)

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise LoadError(
                f'"{scope.current_origin()}" does not suit {self.name}{self._signature}: {error}. '
                "Positional parameters take the tensors, and those after * the attributes."
            ) from None
        names_tensor = holds_tracer(list(kwargs.values()))
        arguments = Arguments(bound.args, bound.kwargs) if names_tensor else Arguments(args, kwargs)
        if any(isinstance(x, str) or callable(x) for x in arguments.tensors):
            raise untraceable(f"{self.name} with a positional argument that is no tensor", "Pass it by keyword.")
        return arguments

    def attributes_for(self, function: Callable[..., Any], arguments: Arguments) -> dict[str, Any]:
        """The attributes that `function`, such as the backward, has parameters for, with the operator's defaults."""
        own, wanted = self._signature.parameters.values(), inspect.signature(function).parameters
        defaults = {p.name: p.default for p in own if p.kind is p.KEYWORD_ONLY}
        takes_all = any(p.kind is p.VAR_KEYWORD for p in wanted.values())
        return {name: x for name, x in {**defaults, **arguments.attributes}.items() if takes_all or name in wanted}

    def checked_gradients(self, found: Any, arguments: Arguments) -> list[Any]:
        """What the backward function gave, for just the inputs that are there."""
        grads = listed(found)
        if not len(arguments.tensors) <= len(grads) <= max(len(arguments.tensors), len(self._signature.parameters)):
            raise untraceable(
                f"the backward of {self.name}, with {len(grads)} gradient(s) for {len(arguments.tensors)} input(s)",
                "Return one for each, or None in its place.",
            )
        return [grad for grad, x in zip(grads, arguments.tensors, strict=False) if x is not None]

    @abstractmethod
    def _run(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function on plain arrays."""

    @abstractmethod
    def _trace(self, arguments: Arguments) -> Any:
        """Add the call to the graph being traced. Gives a tracer, or a tuple of them."""


def summed_to(grad: Any, shape: Sequence[Any], own: Sequence[Any]) -> Any:
    """Undo broadcasting: sum `grad`, whose shape is `own`, down to an input's `shape`."""
    extra = len(own) - len(shape)
    stretched = (axis for axis in range(len(own)) if axis < extra or (shape[axis - extra] == 1 and own[axis] != 1))
    return np.sum(grad, tuple(stretched), keepdims=True)[(0,) * extra + (...,)]


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise LoadError(f'an operator needs a name, as in @rillet.op("acme::Snake"), not {name!r}.')
    return name.removeprefix("ai.onnx::")


def by_name(operators: Collection[Operator]) -> dict[str, Operator]:
    if isinstance(operators, str) or not isinstance(operators, Collection):
        raise LoadError(f"ops= must be a list, as in ops=[snake], but is {operators!r}.")
    found: dict[str, Operator] = {}
    for operator in operators:
        if not isinstance(operator, Operator):
            raise LoadError(f'ops= holds {operator!r}, which is no operator. Put @rillet.op("domain::Type") on it.')
        if found.setdefault(operator.name, operator) is not operator:
            raise LoadError(f'two operators are named "{operator.name}". Rename one, or leave it out.')
    return found
