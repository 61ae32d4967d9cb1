"""Between a caller's strings and dicts, and the tensors of numbers that generated code takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import repeat
from typing import Any, NoReturn

import numpy as np

from rillet.graph import F32, I64, Array, InputError, StreamError
from rillet.graph.edges import Edges
from rillet.runtime.program import Program

_MANY_ROWS = 16  # from which filling copies of one dict, a column at a time, is quicker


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
        for name in filter(feeds.__contains__, self.edges.string_inputs):
            x = np.asarray(feeds[name], object)
            words = x.ravel().tolist()
            if set(map(type, words)) != {str}:
                words = [_as_string(name, item) for item in words]
            codes = [known[w] if w in known else unknown.setdefault(w, len(known) + len(unknown)) for w in words]
            feeds[name] = np.array(codes, I64).reshape(x.shape)
        return feeds, np.array([*known, *unknown], object) if unknown and self.edges.keeps_unknown else self._words

    def as_arrays(self, results: dict[str, Any], words: Array) -> dict[str, Any]:
        """All but the dicts."""
        for name, axis in self.edges.squeezed.items():
            results[name] = results[name].squeeze(axis) if results[name].shape[axis] == 1 else results[name]
        for name in self.edges.string_outputs:
            results[name] = words[results[name], ...]
        return results

    def with_dicts(self, results: dict[str, Any]) -> dict[str, Any]:
        for name, (keys, columns) in self._columns.items():
            scores = results[name][:, columns]
            if len(scores) < _MANY_ROWS:
                results[name] = list(map(dict, map(zip, repeat(keys), scores.tolist())))
                continue
            results[name] = rows = list(map(dict.copy, repeat(dict.fromkeys(keys), len(scores))))
            for key, column in zip(keys, scores.T.tolist(), strict=True):
                for row, score in zip(rows, column, strict=True):
                    row[key] = score
        return results

    def as_strings(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """For another engine: the feeds with strings for their codes. One outside the vocabulary is made up."""
        spell = np.frompyfunc(lambda code: self._words[code] if code < len(self._words) else f"unknown {code}", 1, 1)
        return {
            name: np.asarray(spell(x), object) if name in self.edges.string_inputs else x for name, x in feeds.items()
        }

    def as_numbers(self, name: str, result: Any) -> Any:
        """Another engine's result, as generated code gives it."""
        if keys := self.edges.maps.get(name):
            return np.array([[row[key] for key in keys] for row in result], F32).reshape(-1, len(keys))
        if name in self.edges.string_outputs:
            return np.array([self._codes.get(word, -1) for word in result.flat], I64).reshape(result.shape)
        return result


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

    def pool(self, size: int) -> NoReturn:
        self.stream()


def _as_string(name: str, item: object) -> str:
    if not isinstance(item, str | bytes):
        raise InputError(f'"{name}" holds {item!r}, but the model expects strings. Convert it with astype(str).')
    return item.decode(errors="replace") if isinstance(item, bytes) else str(item)


def _in_order(keys: tuple[Any, ...]) -> tuple[list[Any], slice | list[int]]:
    """The keys sorted, as onnxruntime gives them, and their columns."""
    columns = sorted(range(len(keys)), key=keys.__getitem__)
    return sorted(keys), slice(None) if columns == sorted(columns) else columns
