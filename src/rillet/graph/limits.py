"""How much a model may ask for. Files are untrusted, and a few bytes can spell a terabyte or a billion nodes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from rillet.graph import dims
from rillet.graph.errors import Error, LoadError
from rillet.graph.facts import Array, Fact

T = TypeVar("T")

_MOST_AXES = 64  # NumPy's own limit
_MOST_ADDRESSED = 1 << 62
_FOLDS_OF_A_WEIGHT = 16


@dataclass(frozen=True)
class Limits:
    tensor_bytes: int = 1 << 36
    nodes: int = 500_000
    nesting: int = 48
    folded_elements: int = 1 << 25


def limits() -> Limits:
    return _parsed(os.environ.get("RILLET_LIMITS", ""))


@lru_cache(maxsize=1)
def _parsed(setting: str) -> Limits:
    names, changes = [field.name for field in dataclasses.fields(Limits)], {}
    for item in filter(str.strip, setting.split(",")):
        name, _, number = map(str.strip, item.partition("="))
        try:
            changes[name] = int(float(number))
        except (ValueError, OverflowError):
            changes[name] = -1
        if name not in names or changes[name] < 0:
            raise Error(f'RILLET_LIMITS holds {item!r}. Give numbers to any of {", ".join(names)}, as in "nodes=2e6".')
    return Limits(**changes)


def exceeded(limit: str, subject: str) -> LoadError:
    value = getattr(limits(), limit)
    return LoadError(
        f"{subject}, which is over the limit {limit}={value}. "
        f"If you trust the model, raise that in the environment: RILLET_LIMITS={limit}={4 * value}"
    )


class Budget:
    """What the making of one graph has used so far, its nested graphs and its rewrites included."""

    def __init__(self) -> None:
        self.limits = limits()
        self._nodes, self._foldable = self.limits.nodes, self.limits.folded_elements
        self._seen: set[int] = set()

    def begin_graph(self) -> None:
        """Reset the node count, since each sweep of rewrites rebuilds the nodes. Folded elements keep adding up."""
        self._nodes = self.limits.nodes

    def admit(self, origin: str, inputs: Sequence[Fact], outputs: Sequence[Fact], *, overlaps: bool) -> None:
        """Count a new node, and refuse an output that is too large. Overlapping windows and their views are free."""
        self._nodes -= len(outputs)
        if self._nodes < 0:
            raise exceeded("nodes", f'at "{origin}", the model is still making nodes')
        for fact in outputs:
            if inputs and fact.shape == inputs[0].shape and fact.dtype is inputs[0].dtype:
                continue  # as that input was admitted
            if fact.rank > _MOST_AXES:
                raise LoadError(f'"{origin}" has {fact.rank} axes, and no array can have over {_MOST_AXES}.')
            if (size := least_bytes(fact)) > self.limits.tensor_bytes:
                is_view = overlaps or any(size <= least_bytes(given) for given in inputs)
                if size >= _MOST_ADDRESSED or not is_view:
                    raise _too_large(f'"{origin}"', fact)

    def may_fold(self, inputs: Iterable[tuple[int, Array]], made: int) -> bool:
        """`inputs` are constants, by their nodes' serials. Those that folding did not make add to the allowance."""
        for serial, value in inputs:
            if serial not in self._seen:
                self._seen.add(serial)
                self._foldable += _FOLDS_OF_A_WEIGHT * value.size
        return made <= self._foldable

    def note_folded(self, serials: Iterable[int], made: int) -> None:
        self._seen.update(serials)
        self._foldable -= made


def check_stored(subject: str, fact: Fact) -> None:
    """For a tensor that a file stores compactly, such as a sparse one, before it is expanded."""
    if least_bytes(fact) > limits().tensor_bytes:
        raise _too_large(subject, fact)


def check_unrolled(subject: str, count: int) -> None:
    """For an operator that is unrolled into `count` parts, a number that the file chooses."""
    if count > limits().nodes:
        raise exceeded("nodes", f"{subject} needs nodes for each of {count:,} parts")


def check_table(subject: str, elements: int) -> None:
    """For a constant that an importer works out from a few numbers."""
    if elements > limits().folded_elements:
        raise exceeded("folded_elements", f"{subject} needs a table of {elements:,} elements")


def _too_large(subject: str, fact: Fact) -> LoadError:
    size, demand = least_bytes(fact), f"{subject} asks for a tensor [{fact}]"
    if size >= _MOST_ADDRESSED:
        return LoadError(f"{demand}, too large for any memory. Export the model again.")
    return exceeded("tensor_bytes", f"{demand} of {size:,} bytes")


def least_bytes(fact: Fact) -> int:
    """An empty tensor counts too, since its strides must still be numbers."""
    total = fact.dtype.itemsize
    for dim in fact.shape:
        if (size := dim if isinstance(dim, int) else dims.lower_bound(dim)) > 1:
            total *= int(size)
    return total


_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


def budget() -> Budget:
    return _budget.get() or Budget()


@contextmanager
def budgeted() -> Iterator[None]:
    """All that is made inside shares one budget."""
    token = _budget.set(budget())
    try:
        yield
    finally:
        _budget.reset(token)


def check_expansion(main: T, survey: Callable[[T], tuple[int, Iterable[T]]]) -> None:
    """Refuse a file's functions before any is inlined. `survey` gives one's own nodes, and those that it calls."""
    most, measured = limits(), dict[int, tuple[int, int, Any]]()

    def measure(function: T, depth: int) -> tuple[int, int, Any]:
        if id(function) not in measured and depth <= most.nesting:
            own, callees = survey(function)
            inner = [measure(callee, depth + 1) for callee in callees]
            levels = max((levels + 1 for _, levels, _ in inner), default=0)
            measured[id(function)] = own + sum(nodes for nodes, _, _ in inner), levels, function
        if depth > most.nesting or depth + measured[id(function)][1] > most.nesting:
            raise too_deep()
        return measured[id(function)]

    if (nodes := measure(main, 0)[0]) > most.nodes:
        raise exceeded("nodes", f"with its functions inlined, the model has {nodes:,} nodes")


@contextmanager
def within_room(error: type[Error]) -> Iterator[None]:
    """Report an exhausted stack or memory as `error`, since that can happen within the limits too."""
    try:
        yield
    except RecursionError as cause:
        raise error("the model's nesting is too deep for Python's stack. Try sys.setrecursionlimit.") from cause
    except MemoryError as cause:
        raise error("the model needs more memory than there is. Cut it, or give its inputs smaller shapes.") from cause


def too_deep() -> LoadError:
    return exceeded("nesting", f"the model's functions, loops and branches nest {limits().nesting + 1} deep or more")
