"""How a function here comes to stand for one of NumPy's."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rillet.tracing.locations import untraceable
from rillet.tracing.tracer import FUNCTIONS

F = TypeVar("F", bound=Callable[..., Any])


def implements(*functions: Callable[..., Any]) -> Callable[[F], F]:
    """The parameters are NumPy's, in name and order. An argument that has no parameter is refused, never ignored."""

    def register(implementation: F) -> F:
        FUNCTIONS.update({function: _checked(implementation, function.__name__) for function in functions})
        return implementation

    return register


def _checked(implementation: Callable[..., Any], name: str) -> Callable[..., Any]:
    signature = inspect.signature(implementation)

    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs = {key: value for key, value in kwargs.items() if key not in ("out", "device") or value is not None}
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            unknown = ", ".join(f"{key}=" for key in kwargs if key not in signature.parameters)
            listed = (p.name + "=" * (p.kind is p.KEYWORD_ONLY) for p in signature.parameters.values())
            raise untraceable(
                f"np.{name} with {unknown or 'these arguments'}", f"Write np.{name}({', '.join(listed)})."
            ) from None
        return implementation(*args, **kwargs)

    return call


def integers(values: Any) -> list[int]:
    """From several, or from one."""
    is_one = not isinstance(values, list | tuple | range) and not np.ndim(values)
    return list(map(operator.index, [values] if is_one else values))


def axes_of(axis: Any) -> list[int] | None:
    return None if axis is None else integers(axis)
