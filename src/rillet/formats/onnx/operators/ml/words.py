"""Strings in attributes, which the graph knows by their codes. See `formats/onnx/edges.py`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

import numpy as np

from rillet.formats.common.refusals import unsupported
from rillet.graph import I64, Array


class Word(str):
    """A string with its position in the model's vocabulary."""

    code: int

    def __new__(cls, text: str, code: int = 0) -> Self:
        word = super().__new__(cls, text)
        word.code = code
        return word


def codes(strings: Iterable[str]) -> Array:
    return np.array(list(map(_code, strings)), I64)


def _code(string: str) -> int:
    if not isinstance(string, Word):
        raise unsupported("strings are supported only in the main graph")
    return string.code
