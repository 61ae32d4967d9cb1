"""The `Op` protocol: what an operator means. What a stage does with it is registered in that stage."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from types import MemberDescriptorType
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import numpy as np

from rillet.graph import dims
from rillet.graph.dims import Dim, Expr
from rillet.graph.facts import Array, Fact

if TYPE_CHECKING:
    from rillet.graph.graph import Graph
    from rillet.graph.node import Node
    from rillet.graph.patches import Replacement


class Validation(Enum):
    """How closely two engines should agree on an operator."""

    EXACT = "exact"
    ROUNDING = "rounding"
    RANDOM = "random"


@dataclass(frozen=True)
class Reads:
    """Position `i` of an output axis reads `floor(i * stride) + offset + j * dilation`, for `j < size`, of an
    input's axis. With `prefix`, it reads all earlier positions too."""

    input: int
    axis: int
    size: Dim = 1
    dilation: int = 1
    offset: Dim = 0
    stride: Fraction = Fraction(1)
    prefix: bool = False

    @property
    def is_same_position(self) -> bool:
        return self == Reads(self.input, self.axis)


Axes: TypeAlias = Sequence[Sequence[Sequence[Reads]]]
"""By output, then by its axis. An input axis that is not mentioned is read whole."""


@dataclass(frozen=True)
class Cost:
    adds: Dim = 0
    muls: Dim = 0
    compares: Dim = 0
    divides: Dim = 0
    bytes: Dim = 0

    def _counts(self) -> tuple[Dim, ...]:
        return self.adds, self.muls, self.compares, self.divides, self.bytes

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(self._counts(), other._counts(), strict=True)))

    def __mul__(self, times: Dim) -> Cost:
        return Cost(*(count * times for count in self._counts()))

    @property
    def operations(self) -> Dim:
        return self.adds + self.muls + self.compares + self.divides

    @staticmethod
    def moving(*facts: Fact) -> Cost:
        return Cost(bytes=dims.total(fact.size * fact.dtype.itemsize for fact in facts))


@dataclass(frozen=True)
class Op(ABC):
    """An operator. Subclasses are frozen dataclasses, and equal operators on equal inputs merge."""

    families: ClassVar[tuple[str, ...]] = ()
    is_canonic: ClassVar[bool] = True
    is_foldable: ClassVar[bool] = True
    """Whether constant inputs should make it a constant."""
    overlaps: ClassVar[bool] = False
    """Whether its output only shows its input's elements several times over, and so is never stored."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def info(self) -> str:
        """The attributes, for dumps."""
        shown = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self) if field.repr)
        return " ".join(f"{name}={value}" for name, value in shown)

    @property
    def validation(self) -> Validation:
        return Validation.EXACT

    @property
    def nested_graphs(self) -> Mapping[str, Graph]:
        """The bodies, each under the name of the field that holds it."""
        return {}

    @property
    def binds(self) -> tuple[str, ...]:
        """The symbols that get their values when this operator runs."""
        return ()

    @abstractmethod
    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        """Validate the inputs' dtypes and shapes, and give the outputs'."""

    @abstractmethod
    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Plain NumPy. Symbols in attributes have been replaced by their values."""

    def eval_sizes(self, inputs: Sequence[Array]) -> Sequence[Array] | None:
        """`eval` on object arrays of dims, where the operator can do that."""
        return None

    def bound_sizes(self, outputs: Sequence[Array]) -> Sequence[int]:
        """The values of `binds`, given what `eval` returned."""
        return ()

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        """What each output axis reads. The default, everything, is always safe."""
        return [[()] * fact.rank for fact in self.facts(inputs)]

    def cost(self, inputs: Sequence[Fact]) -> Cost | None:
        """None when it is not known."""
        return None

    def declutter(self, node: Node[Self]) -> Replacement:
        """Wires that say the same with simpler operators, if there are any."""
        return None

    def expand(self, node: Node[Self]) -> Replacement:
        """The same, but asked only when the node is streamed, compiled or saved. Gradients see it whole."""
        return None

    def free_symbols(self) -> frozenset[str]:
        """The symbols that the attributes mention, and that something else must bind."""
        found = _symbols_in(tuple(getattr(self, field.name) for field in dataclasses.fields(self)))
        nested = (graph.free_symbols for graph in self.nested_graphs.values())
        return found.union(*nested).difference(self.binds)

    def with_sizes(self, sizes: Mapping[str, int]) -> Self:
        """This operator with the values of its free symbols filled in."""
        sizes = {name: sizes[name] for name in self.free_symbols() if name in sizes}
        if not sizes:
            return self
        changes = {field.name: _substituted(getattr(self, field.name), sizes) for field in dataclasses.fields(self)}
        changes |= {label: graph.with_sizes(sizes) for label, graph in self.nested_graphs.items()}
        return dataclasses.replace(self, **changes)


def is_outside(op: Op) -> bool:
    """Whether its class is the user's, whose equality and `eval` are not taken on trust."""
    return not type(op).__module__.startswith("rillet.")


def merge_key(op: Op) -> Hashable:
    """Equal only for operators that surely compute the same. It holds while `op` lives."""
    return _exactly(op) if is_outside(op) else op


def _exactly(value: Any) -> Hashable:
    """Stricter than `==`, which overlooks attributes that are not compared, the type of 1 and the sign of 0."""
    kind: Any = type(value)
    if value is None or kind in (bool, int, str, bytes, Fraction, range) or isinstance(value, Expr | np.dtype):
        return kind, value
    if kind in (float, complex) or isinstance(value, np.generic):
        return kind, np.asarray(value).dtype, np.asarray(value).tobytes()
    if isinstance(value, tuple) and not hasattr(value, "__dict__"):
        return kind, *map(_exactly, value)
    if kind is frozenset:
        return kind, frozenset(map(_exactly, value))
    is_record = dataclasses.is_dataclass(kind) and value.__dataclass_params__.frozen
    if is_record and kind.__eq__ is not object.__eq__:
        slots = (x for base in kind.__mro__ for x in vars(base).values() if isinstance(x, MemberDescriptorType))
        attributes = {x.__name__: getattr(value, x.__name__, None) for x in slots} | getattr(value, "__dict__", {})
        return kind, *((name, _exactly(x) if x is not value else None) for name, x in sorted(attributes.items()))
    return id(value)


def _symbols_in(attribute: object) -> frozenset[str]:
    if isinstance(attribute, Fact):
        return dims.symbols_of(*attribute.shape)
    if isinstance(attribute, tuple):
        return frozenset().union(*map(_symbols_in, attribute))
    return attribute.symbols if isinstance(attribute, Expr) else frozenset()


def _substituted(attribute: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(attribute, Fact):
        return Fact(attribute.dtype, _substituted(attribute.shape, sizes))
    if isinstance(attribute, tuple):
        return tuple(_substituted(item, sizes) for item in attribute)
    return dims.substitute(attribute, sizes) if isinstance(attribute, Expr) else attribute
