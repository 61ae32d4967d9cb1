"""The context of a graph under construction: the user's name for new nodes, and the conditions on its sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from typing import Any

from rillet.graph import dims, limits, periodic
from rillet.graph.dims import Atom, Dim, Expr
from rillet.graph.errors import ShapeError
from rillet.graph.inequalities import Conditions


class Spelling(Enum):
    """How new sizes are written."""

    LITERAL = auto()
    """Verbatim, and a file's float16 arithmetic is not widened. Older snapshots are of graphs that were read so."""
    VERBATIM = auto()
    """As the algebra gives them. A graph that is its own fingerprint, as a traced one is, must be built so."""
    PLAIN = auto()
    """As simply as the guards so far allow."""
    ABBREVIATED = auto()
    """Plainly, and a long formula as a symbol that is bound while running."""


@dataclass(frozen=True)
class Guard:
    """A condition on sizes that only a run can check: `left == right` if `exact`, else `left >= right`."""

    left: Dim
    right: Dim
    exact: bool
    origin: str
    reason: str

    @property
    def symbols(self) -> frozenset[str]:
        return dims.symbols_of(self.left, self.right)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        slack = dims.value_of(self.left - self.right, sizes)
        return slack == 0 if self.exact else slack >= 0

    def complaint(self, sizes: Mapping[str, int]) -> str:
        given = ", ".join(f"{name}={sizes[name]}" for name in sorted(self.symbols) if name in sizes)
        condition = f"{self.left} {'==' if self.exact else '>='} {self.right}"
        # A count of failed checks, which must be 0, would tell the user nothing.
        is_flag = self.exact and self.left == 0 and str(self.right).lstrip("#").isdigit()
        detail = f" (it needs {condition}, and {given})" if given and not is_flag else ""
        return f'"{self.origin}": {self.reason}{detail}.'


class Scope:
    """Collects guards and size-binding nodes while one graph is built: `with Scope() as scope:`."""

    def __init__(self, guards: Iterable[Guard] = (), *, nested: bool = False) -> None:
        self.parent = _scope.get() if nested else None
        self.depth: int = self.parent.depth + 1 if self.parent else 0
        self.guards = {(guard.left - guard.right, guard.exact): guard for guard in guards}
        self.binders: list[Any] = []
        """The nodes so far that give symbols their values. `Graph.close` takes them."""
        self._non_negative = {slack for slack, exact in self.guards if not exact}
        self._conditions: dict[str, Conditions] = {}
        """What is known of each symbol alone, once that has been asked."""
        self.preferences: dict[Atom, Guard] = {}
        """Guards that are worth adding if a tensor's size comes to hold the atom, since they get rid of it."""
        self.abbreviations: dict[Dim, Dim] = {}
        self.serials: Iterator[int] = self.parent.serials if self.parent else itertools.count()

    def __enter__(self) -> Scope:
        if self.depth and self.depth > limits.limits().nesting:
            raise limits.too_deep()
        self._exits = ExitStack()
        self._exits.enter_context(limits.budgeted())
        if not is_open():
            limits.budget().begin_graph()
        self._exits.callback(_scope.reset, _scope.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    def fresh_name(self) -> str:
        """A symbol name for a size that is bound while running. No file or user can spell it."""
        return f"#{next(self.serials)}"

    def avoid(self, names: Iterable[str]) -> None:
        """Keep fresh names apart from those of an older graph, whose bodies the new one takes over."""
        numbers = [int(name[1:]) for name in names if name[0] == "#" and name[1:].isdigit()]
        self.serials = itertools.count(max(next(self.serials), max(numbers, default=-1) + 1))

    def note_non_negative(self, dim: Dim) -> None:
        """Record what holds without a check, such as that a tensor's size is not negative."""
        if dims.lower_bound(dim) < 0:
            self._note(dim)

    def _note(self, dim: Dim) -> None:
        self._non_negative.add(dim)
        for name in dims.symbols_of(dim) & self._conditions.keys():
            self._conditions[name] = _narrowed(self._conditions[name], dim)

    def conditions_on(self, name: str) -> Conditions:
        if name not in self._conditions:
            known = [*self._non_negative, *(s * sign for s, exact in self.guards if exact for sign in (1, -1))]
            own = sorted((dim for dim in known if dims.symbols_of(dim) == {name}), key=str)
            self._conditions[name] = reduce(_narrowed, own, self.parent.conditions_on(name) if self.parent else _NONE)
        return self._conditions[name]

    def proves_non_negative(self, dim: Dim) -> bool:
        if dim in self._non_negative or any(
            dims.symbols_of(known) <= dims.symbols_of(dim) and dims.lower_bound(dim - known) >= 0
            for known in self._non_negative
        ):
            return True
        return self.parent is not None and self.parent.proves_non_negative(dim)

    def ramp(self, dim: Dim) -> Dim:
        """`max(dim, 0)` where the sign is not known. The scope of a loop may have a simpler name for it."""
        return self.parent.ramp(dim) if self.parent else dims.ramp(dim)

    def add_guard(self, guard: Guard) -> None:
        slack = guard.left - guard.right
        self.guards.setdefault((slack, guard.exact), guard)
        self._note(slack)
        if guard.exact:
            self._note(-slack)


def _narrowed(conditions: Conditions, dim: Dim) -> Conditions:
    is_news = periodic.is_condition(dim) and periodic.extent(dim, conditions)[0] < 0
    return conditions | {dim} if is_news else conditions


_NONE: Conditions = frozenset()
_spelling: ContextVar[Spelling] = ContextVar("spelling", default=Spelling.VERBATIM)
_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)
_origin: ContextVar[str] = ContextVar("origin", default="")


def current_scope() -> Scope:
    scope = _scope.get()
    assert scope is not None, "build graphs with symbolic sizes inside `with Scope():`"
    return scope


def is_open() -> bool:
    return _scope.get() is not None


def current_origin() -> str:
    return _origin.get()


class origin:
    """Nodes made inside stand for the node that the user's file calls `name`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._token = _origin.set(self._name)

    def __exit__(self, *exception: object) -> None:
        _origin.reset(self._token)


@contextmanager
def spelled(spelling: Spelling) -> Iterator[None]:
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)


def simplifies() -> bool:
    return _spelling.get() in (Spelling.PLAIN, Spelling.ABBREVIATED)


def widens() -> bool:
    return _spelling.get() is not Spelling.LITERAL


def abbreviates() -> bool:
    """Not inside a body, whose results cannot have sizes of its own."""
    return _spelling.get() is Spelling.ABBREVIATED and is_open() and not current_scope().depth


def may_assume(dim: Dim) -> bool:
    """Whether a guard on `dim` may be stricter than the model. Inputs that break it then get a graph of their own."""
    is_of_inputs = not any(name.startswith("#") for name in dims.symbols_of(dim))
    return simplifies() and is_open() and not current_scope().depth and is_of_inputs


def refuse(reason: str) -> ShapeError:
    name = current_origin()
    return ShapeError(f'"{name}": {reason}.' if name else f"{reason}.")


def proves(left: Dim, *, at_least: Dim) -> bool:
    """Whether `left >= at_least` follows from the algebra and from the guards so far."""
    slack, scope = left - at_least, _scope.get()
    if dims.lower_bound(slack) >= 0:
        return True
    if isinstance(slack, int) or scope is None:
        return False
    is_exact = simplifies() and len(slack.symbols) == 1
    if is_exact and periodic.extent(slack, scope.conditions_on(*slack.symbols))[0] >= 0:
        return True
    return scope.proves_non_negative(slack)


def plain(dim: Dim) -> Dim:
    """`dim`, as simply as the spelling and the guards so far allow."""
    if not (simplifies() and is_open()) or periodic.is_plain(dim):
        return dim
    assert isinstance(dim, Expr)
    if len(dim.symbols) == 1:
        return periodic.plain(dim, current_scope().conditions_on(*dim.symbols))

    def plain_atom(atom: Atom) -> Dim:
        match atom:
            case _ if len((alone := dims.from_atom(atom)).symbols) == 1:
                return plain(alone)
            case dims.Floor(dividend, divisor):
                return dims.floor_divide(plain(dividend), plain(divisor))
            case dims.Ramp(argument):
                return dims.ramp(plain(argument))
        return alone

    return dims.with_atoms(dim, plain_atom)


def as_size(dim: Dim) -> Dim:
    """`plain`, for a number that is about to be the size of a tensor or a place in one."""
    if is_open() and (scope := current_scope()).preferences:
        for atom in dims.atoms_in(plain(dim)):
            if (guard := scope.preferences.pop(atom, None)) and not proves(guard.left, at_least=guard.right):
                scope.add_guard(guard)
    return plain(dim)


def larger(a: Dim, b: Dim) -> Dim:
    """`dims.maximum`, simplified by the guards so far."""
    return plain(_larger(a, b))


def smaller(a: Dim, b: Dim) -> Dim:
    return plain(a + b - _larger(a, b))


def _larger(a: Dim, b: Dim) -> Dim:
    if proves(a, at_least=b):
        return a
    return b if proves(b, at_least=a) else b + (current_scope().ramp if is_open() else dims.ramp)(a - b)


def require(left: Dim, *, at_least: Dim, reason: str) -> None:
    """Insist that `left >= at_least`: now if the sizes are known, else when the graph runs."""
    if dims.upper_bound(left - at_least) < 0:
        raise refuse(f"{reason} ({left} is under {at_least})")
    if not proves(left, at_least=at_least):
        current_scope().add_guard(Guard(left, at_least, False, current_origin(), reason))


def require_equal(left: Dim, right: Dim, reason: str) -> Dim:
    """Insist that two sizes are equal, and return the simpler spelling."""
    if left == right:
        return left
    if dims.lower_bound(left - right) > 0 or dims.upper_bound(left - right) < 0:
        raise refuse(f"{reason} ({left} is not {right})")
    simpler, other = sorted((left, right), key=lambda dim: (not isinstance(dim, int), len(str(dim)), str(dim)))
    current_scope().add_guard(Guard(simpler, other, True, current_origin(), reason))
    return simpler
