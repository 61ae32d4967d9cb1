"""What the readers of every format say when they refuse a node or a name."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from rillet.graph import LoadError, scope
from rillet.ops import Wire

T = TypeVar("T")


def unsupported(reason: str) -> LoadError:
    return LoadError(
        f'cannot import "{scope.current_origin()}": {reason}. Cut the model around it with inputs= or outputs=.'
    )


def malformed(reason: str) -> LoadError:
    return LoadError(f'"{scope.current_origin()}" is malformed: {reason}. Export the model again, or mend that node.')


def choose(attribute: str, value: str, options: Mapping[str, T]) -> T:
    if value not in options:
        raise unsupported(f'its {attribute} is "{value}", not one of {", ".join(options)}')
    return options[value]


def require_rank(x: Wire, rank: int, what: str) -> None:
    if x.rank != rank:
        raise scope.refuse(f"{what} must have {rank} axes, but has shape {list(x.shape)}")


def unknown_tensor(role: str, name: str, known: Iterable[str], usual: str) -> LoadError:
    """For a name in inputs= or outputs=. `usual` is a sentence that lists the model's own."""
    near = difflib.get_close_matches(name, known)
    hint = f" Did you mean {quoted(near, ' or ')}?" if near else ""
    return LoadError(f'the model has no tensor "{name}" to use as an {role}.{hint} {usual}')


def quoted(names: Sequence[str], separator: str = ", ") -> str:
    return separator.join(f'"{name}"' for name in names) or "none"


def with_places(places: Mapping[str, Collection[str]]) -> str:
    """Lists problems with the nodes that have them: `Foo (at "a" and 2 more), Bar (at "b")`."""
    return ", ".join(
        f'{problem} (at "{next(iter(names))}"' + (f" and {len(names) - 1} more)" if len(names) > 1 else ")")
        for problem, names in sorted(places.items())
    )
