"""A lowered program: kernel calls inside native loops and branches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rillet.codegen.ir.buffers import View
from rillet.codegen.ir.nests import Call
from rillet.graph import Dim, Guard, Node


@dataclass(frozen=True, eq=False)
class Bind:
    """Symbols get their values, from an int64 scalar or else from the last host operator."""

    symbols: tuple[str, ...]
    source: View | None
    guards: tuple[Guard, ...]
    """Those that can be checked from here on."""


@dataclass(frozen=True, eq=False)
class Assign:
    """Give a symbol its value for the next call."""

    symbol: str
    value: Dim


@dataclass(frozen=True, eq=False)
class NextSeed:
    """Write 64 new random bits."""

    target: View


@dataclass(frozen=True, eq=False)
class HostRun:
    """Evaluate a node in NumPy. Its results wait for a `HostFetch`, since their sizes may be news."""

    node: Node[Any]
    views: tuple[View, ...]


@dataclass(frozen=True, eq=False)
class HostFetch:
    views: tuple[View, ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    counter: str
    count: Dim
    body: list[Step]


@dataclass(frozen=True, eq=False)
class While:
    condition: View
    body: list[Step]


@dataclass(frozen=True, eq=False)
class Branch:
    condition: View
    then: list[Step]
    otherwise: list[Step]


Step: TypeAlias = Call | Bind | Assign | NextSeed | HostRun | HostFetch | Repeat | While | Branch


def views_of(step: Step) -> Sequence[View]:
    """What the step itself touches, leaving out the steps inside it."""
    match step:
        case Call(views=views, scalars=scalars):
            return (*views, scalars) if scalars else views
        case HostRun(views=views) | HostFetch(views):
            return views
        case Bind(source=View() as view) | NextSeed(view) | While(view) | Branch(view):
            return (view,)
    return ()


def steps_in(step: Step) -> list[Step]:
    match step:
        case Repeat(body=body) | While(body=body):
            return body
        case Branch(_, then, otherwise):
            return then + otherwise
    return []


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from walk(steps_in(step))
