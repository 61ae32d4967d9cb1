"""Between a caller's strings and dicts, and the tensors of numbers that generated code takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from rillet.graph import I64, Array, InputError, StreamError
from rillet.graph.edges import Edges
from rillet.runtime.program import Program


class Translator:
    def __init__(self, edges: Edges) -> None:
        self.edges = edges
        self._codes = {word: code for code, word in enumerate(edges.vocabulary)}
        self._words = np.array(edges.vocabulary, object)
        self._columns = {name: _in_order(keys) for name, keys in edges.maps.items()}

    def encoded(self, feeds: Mapping[str, Any]) -> tuple[Mapping[str, Any], Array]:
        """The feeds with codes for their strings, and the string of every code."""
        if not self.edges.string_inputs or not isinstance(feeds, Mapping):
            return feeds, self._words
        feeds, known, unknown = dict(feeds), self._codes, dict[str, int]()

        def new_code(name: str, item: object) -> int:
            if not isinstance(word := item.decode(errors="replace") if isinstance(item, bytes) else item, str):
                raise InputError(f'"{name}" holds {item!r}, but the model expects strings. Use astype(str).')
            return known[word] if word in known else unknown.setdefault(word, len(known) + len(unknown))

        for name in filter(feeds.__contains__, self.edges.string_inputs):
            x = np.asarray(feeds[name], object)
            codes = (known[item] if type(item) is str and item in known else new_code(name, item) for item in x.flat)
            feeds[name] = np.fromiter(codes, I64, x.size).reshape(x.shape)
        return feeds, np.append(self._words, np.array(list(unknown), object)) if unknown else self._words

    def as_arrays(self, results: dict[str, Any], words: Array) -> dict[str, Any]:
        """All but the dicts."""
        for name, axis in self.edges.squeezed.items():
            results[name] = results[name].squeeze(axis) if results[name].shape[axis] == 1 else results[name]
        for name in self.edges.string_outputs:
            results[name] = words[results[name], ...]
        return results

    def with_dicts(self, results: dict[str, Any]) -> dict[str, Any]:
        for name, (keys, columns) in self._columns.items():
            results[name] = [dict(zip(keys, row, strict=True)) for row in results[name][:, columns].tolist()]
        return results


class EdgedProgram(Program):
    """A program that takes or gives more than plain tensors."""

    def __init__(self, edges: Edges, *parts: Any) -> None:
        super().__init__(*parts)
        self._translator = Translator(edges)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        numbers, words = self._translator.encoded(feeds)
        return self._translator.with_dicts(self._translator.as_arrays(self.run_numbers(numbers), words))

    def stream(self, initial: Mapping[str, Any] | None = None) -> NoReturn:
        raise self._translator.edges.refusal(StreamError, "stream")


def _in_order(keys: tuple[Any, ...]) -> tuple[list[Any], slice | list[int]]:
    """The keys sorted, as onnxruntime gives them, and their columns."""
    columns = sorted(range(len(keys)), key=keys.__getitem__)
    return sorted(keys), slice(None) if columns == sorted(columns) else columns
