"""Walks over the values in an operator's fields: to compare them, and to find or fill in their symbols."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from fractions import Fraction
from types import MemberDescriptorType
from typing import Any

import numpy as np

from rillet.graph import dims
from rillet.graph.dims import Dim, Expr
from rillet.graph.facts import Fact

_MAY_HOLD_SYMBOLS = Expr, Fact, tuple


def exact_key(value: Any) -> Hashable:
    """A key that is stricter than `==`: it tells 1 from 1.0, 0.0 from -0.0, and sees fields with `compare=False`."""
    kind: Any = type(value)
    if value is None or kind in (bool, int, str, bytes, Fraction, range) or isinstance(value, Expr | np.dtype):
        return kind, value
    if kind in (float, complex) or isinstance(value, np.generic):
        return kind, np.asarray(value).dtype, np.asarray(value).tobytes()
    if isinstance(value, tuple) and not hasattr(value, "__dict__"):
        return kind, *map(exact_key, value)
    if kind is frozenset:
        return kind, frozenset(map(exact_key, value))
    is_record = dataclasses.is_dataclass(kind) and value.__dataclass_params__.frozen
    if is_record and kind.__eq__ is not object.__eq__:
        slots = (x for base in kind.__mro__ for x in vars(base).values() if isinstance(x, MemberDescriptorType))
        attributes = {x.__name__: getattr(value, x.__name__, None) for x in slots} | getattr(value, "__dict__", {})
        return kind, *((name, exact_key(x) if x is not value else None) for name, x in sorted(attributes.items()))
    return id(value)


def symbols_in(attribute: object) -> frozenset[str]:
    if isinstance(attribute, Fact):
        return dims.symbols_of(*attribute.shape)
    if isinstance(attribute, tuple):
        return frozenset().union(*[symbols_in(item) for item in attribute if isinstance(item, _MAY_HOLD_SYMBOLS)])
    return attribute.symbols if isinstance(attribute, Expr) else frozenset()


def substituted(attribute: Any, sizes: Mapping[str, Dim]) -> Any:
    return with_dims(attribute, lambda dim: dims.substitute(dim, sizes))


def with_dims(attribute: Any, change: Callable[[Dim], Dim]) -> Any:
    if isinstance(attribute, Fact):
        return Fact(attribute.dtype, with_dims(attribute.shape, change))
    if isinstance(attribute, tuple):
        return tuple(with_dims(item, change) for item in attribute)
    return change(attribute) if isinstance(attribute, Expr) else attribute
