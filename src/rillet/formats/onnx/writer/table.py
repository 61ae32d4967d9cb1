"""The table of writers: one function for each core operator.

A writer spells a node with wires. `standard` makes those that are ONNX nodes; any other is spelled in its turn, so a
writer may use all of `Wire`. Only what an output needs is ever spelled, which lets a Conv take in its windows.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rillet.formats.onnx.metadata import Binding
from rillet.graph import F32, F64, I32, I64, Array, Dim, DType, Error, Fact, Graph, Node, Op, is_float, scope
from rillet.ops import Wire, from_sizes
from rillet.ops.wire import new_node

OPSET = 18
IR_VERSION = 8
IR_VERSION_OF_OVERLOADS = 10
ML = "ai.onnx.ml"
ML_OPSET = 3

Writer: TypeAlias = Callable[[Node[Any]], Wire | Sequence[Wire]]
WriterT = TypeVar("WriterT", bound=Writer)

_WRITERS: dict[type[Op], Writer] = {}


def writer(*op_types: type[Op]) -> Callable[[WriterT], WriterT]:
    def register(function: WriterT) -> WriterT:
        _WRITERS.update(dict.fromkeys(op_types, function))
        return function

    return register


def spell(node: Node[Any]) -> Sequence[Wire]:
    if type(node.op) not in _WRITERS:
        raise unwritable(f"ONNX has no form for the operator {node.op.name}")
    wires = _WRITERS[type(node.op)](node)
    return [wires] if isinstance(wires, Wire) else wires


def unwritable(reason: str) -> Error:
    return Error(f'cannot save "{scope.current_origin()}": {reason}. Cut the model around it with inputs= or outputs=.')


@dataclass(frozen=True, eq=False)
class Body:
    """A graph as an attribute."""

    graph: Graph
    inputs: Sequence[Wire]
    outputs: Sequence[Wire]
    given: Mapping[Wire, Wire]
    """What stands for those inputs of `graph` that are not among `inputs`."""
    varying: Sequence[str] = ()
    """The symbols that the shapes of the inputs bind anew in each step."""
    checks: Sequence[Wire] = ()
    """Written though nothing reads them."""


@dataclass(frozen=True, eq=False)
class Standard(Op):
    """An ONNX node. An input that is left out is an entry of `blanks`."""

    operator: str
    results: tuple[Fact, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    blanks: tuple[int, ...] = ()
    captured: tuple[Wire, ...] = ()
    """What its bodies read of the graph around them."""
    bindings: tuple[Binding, ...] = ()
    is_unclamped: bool = False
    domain: str = ""
    version: int = 1
    """Of that domain."""
    function: tuple[str, str] | None = None
    """The domain and overload, if the operator is a local function."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return self.results

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        raise AssertionError("ONNX nodes are only written")

    def on(self, *inputs: Wire) -> Sequence[Wire]:
        return new_node(self, *inputs).outputs


def standard(operator: str, result: Fact, *inputs: Wire, **attributes: Any) -> Wire:
    return Standard(operator, (result,), attributes).on(*inputs)[0]


def vector(sizes: Iterable[Dim]) -> Wire:
    return from_sizes(list(sizes))


def kernel_dtype(dtype: DType, also: Collection[DType] = ()) -> DType:
    """Runtimes have kernels for few dtypes. This one holds every value of `dtype`, or for uint64 every bit."""
    if dtype in (F32, F64, I32, I64, *also):
        return dtype
    return F32 if is_float(dtype) else I32 if dtype.itemsize < 4 else I64


def with_kernels(x: Wire, also: Collection[DType] = ()) -> Wire:
    return x.astype(kernel_dtype(x.dtype, also))


def dtypes(*names: str) -> tuple[DType, ...]:
    return tuple(map(np.dtype, names))
