"""The operators given to `load`, for whichever reader opens the file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from rillet.ops import Wire


class Supplied(Protocol):
    def build(self, inputs: Sequence[Wire | None], attributes: Mapping[str, Any]) -> Sequence[Wire]: ...


_operators: ContextVar[Mapping[str, Supplied]] = ContextVar("supplied operators")


@contextmanager
def supplying(operators: Mapping[str, Supplied]) -> Iterator[None]:
    """For while a file is opened. Its reader keeps those that it needs."""
    token = _operators.set(operators)
    try:
        yield
    finally:
        _operators.reset(token)


def find_supplied(domain: str, operator: str) -> Supplied | None:
    return _operators.get({}).get(f"{domain}::{operator}" if domain not in ("", "ai.onnx") else operator)
