"""Works out what a graph implies of tensors whose facts are partial, forwards and backwards, to a fixed point.

An operator states rules on terms: a tensor's dtype, its rank, a dim, or its value. Equal terms share one cell, so
the order of the rules does not matter, and cycles need nothing special.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rillet.formats.common.operands import Unsettled
from rillet.graph import Dim, Error, PartialFact, Scope, ShapeError, scope, unnamed_size
from rillet.ops import Wire, constant, placeholder


class Term(NamedTuple):
    tensor: Facts
    part: str | int
    """A number is an axis. A negative one counts from the end, once the rank is known."""

    def __str__(self) -> str:
        return f'{f"axis {self.part}" if isinstance(self.part, int) else f"the {self.part}"} of "{self.tensor.name}"'


@dataclass(frozen=True)
class Facts:
    """Names the terms of one tensor. `within` tells apart the calls of one function."""

    name: str
    within: Hashable = None

    @property
    def dtype(self) -> Term:
        return Term(self, "dtype")

    @property
    def rank(self) -> Term:
        return Term(self, "rank")

    @property
    def value(self) -> Term:
        return Term(self, "value")

    def __getitem__(self, axis: int) -> Term:
        return Term(self, axis)


@dataclass(eq=False)
class _Cell:
    terms: list[Term]
    value: Any = None
    origin: str = ""
    """The last node whose rule passed the value on."""
    watchers: list[Callable[[], None]] = field(default_factory=list)


def _conflict(term: Term, other: object, own: _Cell, given: _Cell) -> ShapeError:
    wanted = f'{other}, which "{given.origin}" makes {given.value}' if isinstance(other, Term) else str(other)
    return ShapeError(
        f'"{scope.current_origin()}" needs {term} to equal {wanted}, but "{own.origin}" makes it {own.value}. '
        "Mend the model, or cut it between them with inputs= or outputs=."
    )


class Solver:
    """Rules are blamed on the node that `scope.origin` names when they are stated."""

    def __init__(self) -> None:
        self._cells: dict[Term, _Cell] = {}
        self._agenda: deque[Callable[[], None]] = deque()
        self._guesses: deque[Callable[[], None]] = deque()

    def _cell(self, term: Term) -> _Cell:
        if term not in self._cells:
            self._cells[term] = _Cell([term])
            if isinstance(term.part, int) and term.part < 0:
                self.dim(term.tensor, term.part, partial(self.equal, term))
        return self._cells[term]

    def known(self, term: Term | Any) -> Any:
        return self._cell(term).value if isinstance(term, Term) else term

    def equal(self, term: Term, *others: Term | Any) -> None:
        """Each of `others` is a term or a value."""
        for other in others:
            if term.part == "dtype" and not isinstance(other, Term | None):
                other = np.dtype(other)
            given = self._cell(other) if isinstance(other, Term) else _Cell([], other, scope.current_origin())
            own = self._cell(term)
            if own is given:
                continue
            if own.value is None or given.value is None:
                own.origin = given.origin = scope.current_origin()
                own.value = given.value = given.value if own.value is None else own.value
            elif term.part != "value" and own.value != given.value:
                raise _conflict(term, other, own, given)
            lesser, kept = sorted((given, own), key=lambda cell: len(cell.terms))
            kept.terms += lesser.terms
            kept.watchers += lesser.watchers
            self._cells.update(dict.fromkeys(lesser.terms, kept))
            if kept.value is not None:
                self._agenda += kept.watchers
                kept.watchers = []

    def given(self, terms: Sequence[Term | Any], then: Callable[..., object], *, missing: int = 0) -> None:
        """Call `then` once with the values of `terms`, when all are known but for `missing` of them."""
        origin, is_done = scope.current_origin(), False

        def attempt() -> None:
            nonlocal is_done
            values = list(map(self.known, terms))
            if not is_done and sum(value is None for value in values) <= missing:
                is_done = True
                with scope.origin(origin), suppress(LookupError, ValueError, TypeError):  # of a malformed node
                    then(*values)

        self._agenda.append(attempt)
        for term in terms:
            if self.known(term) is None:
                self._cell(term).watchers.append(attempt)

    def total(self, whole: Term, *parts: Term | int) -> None:
        """`whole` is the sum of `parts`."""

        def settle(value: int | None, *values: int | None) -> None:
            rest = sum(filter(None, values))
            if value is None or None not in values:
                self.equal(whole, rest)
            elif isinstance(unknown := parts[values.index(None)], Term):
                if value < rest:
                    raise scope.refuse(
                        f"{whole} is {value}, as {self._cell(whole).origin!r} needs, but must be {rest} or more"
                    )
                self.equal(unknown, value - rest)

        self.given([whole, *parts], settle, missing=1)

    def guess(self, term: Term, other: Term) -> None:
        """The two are equal, unless the rules tell both."""
        origin = scope.current_origin()

        def attempt() -> None:
            if None in (self.known(term), self.known(other)):
                with scope.origin(origin):
                    self.equal(term, other)

        self._guesses.append(attempt)

    def solve(self) -> None:
        while self._agenda or self._guesses:
            (self._agenda or self._guesses).popleft()()

    def state(self, tensor: Facts, fact: PartialFact) -> None:
        """Symbolic sizes say nothing here."""
        self.equal(tensor.dtype, fact.dtype)
        if fact.shape is not None:
            self.equal(tensor.rank, len(fact.shape))
            for axis, dim in enumerate(fact.shape):
                self.equal(tensor[axis], dim if isinstance(dim, int) else None)

    def fact(self, tensor: Facts) -> PartialFact:
        """Each size that is not known gets a symbol."""
        if (rank := self.known(tensor.rank)) is None:
            return PartialFact(self.known(tensor.dtype))
        sizes = (self.known(tensor[axis]) for axis in range(rank))
        shape: Iterable[Dim] = (unnamed_size(tensor.name, i) if size is None else size for i, size in enumerate(sizes))
        return PartialFact(self.known(tensor.dtype), tuple(shape))

    def declare(self, inputs: Mapping[str, PartialFact]) -> list[Facts]:
        for name, fact in inputs.items():
            with scope.origin(name):
                self.state(Facts(name), fact)
        return list(map(Facts, inputs))

    def completed(self, inputs: Mapping[str, PartialFact]) -> dict[str, PartialFact]:
        """The declared inputs, with what the rules imply of those that have no shape."""
        self.solve()
        return {name: self.fact(Facts(name)) if fact.shape is None else fact for name, fact in inputs.items()}

    # Rules that operators of any format have

    def follow(
        self,
        inputs: Sequence[Facts],
        outputs: Callable[[int], Facts],
        translate: Callable[[list[Wire]], Sequence[object]],
    ) -> None:
        """The default rule: once the inputs' ranks are known, the operator's translation tells its outputs."""

        def stand_in(tensor: Facts) -> Wire:
            fact, value = self.fact(tensor).completed(), self.known(tensor.value)
            assert fact
            return placeholder(tensor.name, fact) if value is None else constant(value)

        def attempt(*_: object) -> None:
            results: Sequence[object] = ()
            with Scope(), suppress(Error, Unsettled):  # the real translation says what is wrong
                results = translate(list(map(stand_in, inputs)))
            for slot, result in enumerate(results):
                if isinstance(result, Wire):
                    self.state(outputs(slot), PartialFact(result.dtype, result.shape))
                    self.equal(outputs(slot).value, result.value)

        self.given([term for tensor in inputs for term in (tensor.dtype, tensor.rank)], attempt)
        while self._agenda:  # so that a value is blamed on the nearest node that needs it
            self._agenda.popleft()()

    def same_channels(self, x: Facts, y: Facts, axis: int, rank: Term | int) -> None:
        """As a pool's input and output have."""
        self.equal(x.rank, y.rank, rank)
        self.same_dim(x, axis, y, axis)

    def multiplied(self, a: Facts, b: Facts, product: Facts, flip_a: bool, flip_b: bool) -> None:
        self.equal(a.rank, b.rank, product.rank, 2)
        self.equal(a[1 - flip_a], b[int(flip_b)])
        self.equal(product[0], a[int(flip_a)])
        self.equal(product[1], b[1 - flip_b])

    def dim(self, tensor: Facts, axis: int, then: Callable[[Term], object]) -> None:
        """For an axis that may be counted from the end."""
        self.given([tensor.rank], lambda rank: -rank <= axis < rank and then(tensor[axis % rank]))

    def same_dim(self, a: Facts, a_axis: int, b: Facts, b_axis: int) -> None:
        self.dim(a, a_axis, lambda first: self.dim(b, b_axis, lambda second: self.equal(first, second)))

    def same_shape(self, a: Facts, b: Facts) -> None:
        self.inserted(a, b, ())

    def inserted(self, small: Facts, large: Facts, axes: Sequence[int]) -> None:
        """`large` is `small` with more axes, at these positions."""

        def pair(rank: int) -> None:
            others = (axis for axis in range(rank) if axis not in axes and axis - rank not in axes)
            for position, axis in enumerate(others):
                self.equal(small[position], large[axis])

        self.total(large.rank, small.rank, len(axes))
        self.given([large.rank], pair)

    def permuted(self, x: Facts, y: Facts, order: Sequence[int]) -> None:
        self.equal(x.rank, y.rank, len(order))
        for position, axis in enumerate(order):
            self.same_dim(y, position, x, axis)

    def joined(self, parts: Sequence[Facts], whole: Facts, axis: int) -> None:
        def along(rank: int) -> None:
            for other in range(rank):
                if axis in (other, other - rank):
                    self.total(whole[other], *(part[other] for part in parts))
                else:
                    self.equal(whole[other], *(part[other] for part in parts))

        self.equal(whole.rank, *(part.rank for part in parts))
        self.given([whole.rank], along)

    def broadcast(self, a: Facts, b: Facts, result: Facts) -> None:
        """What one operand has too few axes to explain comes from the other."""

        def compare(x: Facts, rank: int, other_rank: int) -> None:
            if rank > other_rank:
                self.equal(x.rank, rank)
                for axis in range(rank - other_rank):
                    self.equal(x[axis], result[axis])

        def follow(x: Facts, other_rank: int) -> None:
            if not other_rank:
                self.same_shape(x, result)

        for x, other in ((a, b), (b, a)):
            self.given([other.rank], partial(follow, x))
            self.given([result.rank, other.rank], partial(compare, x))
