"""Reading an operator's small inputs while importing: as constants where it must, else as sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from rillet.formats.common.reader import NeedsInputs
from rillet.formats.common.refusals import malformed
from rillet.formats.common.size_tracing import MOST_ELEMENTS, Unknown, trace_sizes
from rillet.graph import I64, Array, Dim, Graph, Input, LoadError, Node, Scope, ShapeError, Validation, dims, scope
from rillet.ops import Loop, Wire, constant, from_sizes, maximum, measure, minimum

T = TypeVar("T")

FARTHEST = 1 << 62  # past any axis, yet safe to negate and to add a size to

_memos: WeakKeyDictionary[Scope, dict[object, Any]] = WeakKeyDictionary()


class Unsettled(Exception):
    """A node cannot be imported until `wire` is a constant."""

    def __init__(self, what: str, wire: Wire, *, shapes_first: bool = False) -> None:
        super().__init__(f'"{scope.current_origin()}" needs to know {what} before it runs')
        self.sources = set(_sources(wire))
        # A loop whose sizes change may yet be unrolled, once the inputs' shapes are known.
        self.shapes_first = shapes_first or any(isinstance(n.op, Loop) and n.op.varying for n in _dependencies(wire))

    def demand(self, inputs: Mapping[str, Wire]) -> NeedsInputs | LoadError:
        """What to ask of the caller, given the graph's inputs."""
        small = {wire.producer: name for name, wire in inputs.items() if _may_be_small(wire)}
        has_symbols = any(dims.symbols_of(*wire.shape) for wire in inputs.values())
        if has_symbols and (self.shapes_first or not self.sources):
            return NeedsInputs(str(self))
        if self.sources and self.sources <= small.keys():
            if any(node.symbols for node in self.sources):  # their shapes will tell whether they are small
                return NeedsInputs(str(self))
            return NeedsInputs(str(self), frozenset(small[node] for node in self.sources))
        return LoadError(
            f"{self}, but that depends on the data. Make it a constant, or cut the model there with outputs=[...]."
        )


def _may_be_small(wire: Wire) -> bool:
    return wire.size <= MOST_ELEMENTS if isinstance(wire.size, int) else wire.rank == 1


def _enclosing_scopes() -> list[Scope]:
    scopes = [scope.current_scope()]
    while parent := scopes[-1].parent:
        scopes.append(parent)
    return scopes


def _dependencies(wire: Wire) -> Iterator[Node[Any]]:
    """The nodes that `wire` is computed by, and those that bind the sizes they mention."""
    binders = {name: node for each in _enclosing_scopes() for node in each.binders for name in node.op.binds}
    found, pending = set(), [wire.producer]
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            yield node
            pending += [operand.producer for operand in node.inputs]
            pending += [binders[name] for name in node.symbols if name in binders]


def _sources(wire: Wire) -> Iterator[Node[Any]]:
    """Where data enter `wire`: inputs of the graph or of a body, and randomness."""
    return (n for n in _dependencies(wire) if isinstance(n.op, Input) or n.op.validation is Validation.RANDOM)


def follows_small_inputs(wire: Wire) -> bool:
    """Whether the caller can make `wire` a constant, by giving the values of a few integer inputs."""
    verdicts = (
        isinstance(node.op, Input) and node.output.dtype.kind == "i" and not node.symbols and _may_be_small(node.output)
        for node in (() if scope.current_scope().parent else _sources(wire))
    )
    return next(verdicts, False) and all(verdicts)


def remembered(key: object, make: Callable[[], T]) -> T:
    """Make something once for a graph and the bodies in it, so that equal sizes get one symbol."""
    memos = [_memos.setdefault(each, {}) for each in _enclosing_scopes()]
    memo = next((memo for memo in memos if key in memo), memos[0])
    if key not in memo:
        memo[key] = make()
    result: T = memo[key]
    return result


def known(wire: Wire, what: str) -> Array:
    """The elements of a tensor that the graph's structure depends on."""
    if wire.value is not None:
        return wire.value
    doubt = Unsettled(what, wire)
    graph = Graph((), (wire,), binders=tuple(node for node in _dependencies(wire) if node.op.binds))
    if doubt.sources or graph.free_symbols:
        raise doubt
    return graph.evaluate([])[0]  # loops and very large tensors do not fold by themselves


def integers(operand: Wire | Sequence[int], what: str) -> list[int]:
    """Many operands were attributes in early opsets and are inputs now, so this takes either."""
    if not isinstance(operand, Wire):
        return list(operand)
    _require_integers(operand, what)
    traced = trace_sizes(operand)
    settled = [dim for dim in traced if isinstance(dim, int)]
    return settled if len(settled) == operand.size else [int(x) for x in known(operand, what).flat]


def integer(operand: Wire, what: str) -> int:
    return integers(scalar(operand), what)[0]


def scalar(operand: Wire) -> Wire:
    """Exporters often write a scalar as a vector of one element."""
    return operand.reshape(())


def fixed(shape: Iterable[Dim], what: str) -> list[int]:
    shape = list(shape)
    return integers(from_sizes(shape), what)


def sizes(operand: Wire | Sequence[int], what: str) -> list[Dim]:
    """The elements as dims. Those that only data decide become symbols, bound while running."""
    if not isinstance(operand, Wire):
        return list(operand)
    return [measured(item) if isinstance(item, Unknown) else item for item in partial_sizes(operand, what)]


def size(operand: Wire, what: str) -> Dim:
    return sizes(scalar(operand), what)[0]


def partial_sizes(operand: Wire, what: str) -> Sequence[Dim | Unknown]:
    _require_integers(operand, what)
    (count,) = fixed([operand.size], f"the length of {what}")
    traced = trace_sizes(operand.reshape(fixed(operand.shape, what)))
    if count > MOST_ELEMENTS:
        return integers(operand, what)
    return [item if isinstance(item, Unknown) else scope.as_size(item) for item in traced]


def measured(item: Unknown) -> Dim:
    return remembered(item, lambda: measure(minimum(maximum(item.scalar.astype(I64), -FARTHEST), FARTHEST)))


def _require_integers(operand: Wire, what: str) -> None:
    if operand.dtype.kind not in "iu":
        raise malformed(f"{what} must be integers, not {operand.dtype}")


def bound_inputs(inputs: Mapping[str, Wire], values: Mapping[str, Array]) -> dict[str, Wire]:
    """What the nodes read for each input: a constant if its value is given, and else the input itself."""
    bound = dict(inputs)
    for name, value in values.items():
        with scope.origin(name):
            bound[name] = constant(value.copy(), inputs[name].dtype)
    return bound


@contextmanager
def explaining_failures(inputs: Mapping[str, Wire]) -> Iterator[None]:
    """Turn a failed translation into a request to know more of `inputs`, or an error with a way out."""
    try:
        yield
    except Unsettled as doubt:
        raise doubt.demand(inputs) from None
    except ShapeError as error:
        raise ShapeError(f"{error} Check the inputs' shapes, or cut the model there with outputs=.") from None
