"""Values as JSON and raw bytes. Decoding makes only the dataclasses that its caller lists, and runs nothing else."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rillet.graph import Array, Expr, Fact, Guard, Name, PartialFact, Pulsing, Timeline, dtype_named
from rillet.graph.encoding import decode_dim, encode_dim

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_GRAPH_CLASSES = Fact, PartialFact, Guard, Pulsing, Timeline


class Unencodable(Exception):
    """The value holds something that is not plain data, such as a node or a function."""


class Records:
    """Whatever is not a scalar becomes `[tag, *parts]`. The bytes of arrays go in `blobs`, by position."""

    def __init__(self, classes: Iterable[type[Any]], blobs: Iterable[Array] = ()) -> None:
        self._classes = {kind.__name__: kind for kind in (*_GRAPH_CLASSES, *classes)}
        self.blobs = list(blobs)

    def encode(self, value: Any) -> Any:
        kind = type(value).__name__
        match value:
            case np.integer():
                return int(value)
            case Name():
                return ["name", value, value.spellings]
            case None | int() | float() | str():
                return value
            case Expr():
                return ["dim", encode_dim(value)]
            case np.dtype():
                return ["dtype", value.name]
            case bytes():
                return ["bytes", self._keep(np.frombuffer(value, np.uint8))]
            case np.ndarray() if value.dtype.isnative and not value.dtype.hasobject:
                return ["array", self._keep(value), value.dtype.name, value.shape]
            case Mapping():
                return ["dict", *([self.encode(key), self.encode(item)] for key, item in value.items())]
            case _ if _SEQUENCES.get(kind) is type(value):
                return [kind, *map(self.encode, value)]
            case _ if (known := self._classes.get(kind)) and known is type(value):
                return [
                    kind,
                    {f.name: self.encode(getattr(value, f.name)) for f in dataclasses.fields(known) if f.init},
                ]
        raise Unencodable(kind)

    def _keep(self, array: Array) -> int:
        self.blobs.append(array.ravel().view(np.uint8))
        return len(self.blobs) - 1

    def decode(self, data: Any) -> Any:
        match data:
            case None | int() | float() | str():
                return data
            case ["name", name, spellings]:
                return Name(name, spellings)
            case ["dim", terms]:
                return decode_dim(terms)
            case ["dtype", name]:
                return dtype_named(name)
            case ["bytes", blob]:
                return self.blobs[blob].tobytes()
            case ["array", blob, name, shape]:
                return self.blobs[blob].view(dtype_named(name)).reshape(shape)
            case ["dict", *pairs]:
                return {self.decode(key): self.decode(item) for key, item in pairs}
            case [kind, *items] if kind in _SEQUENCES:
                return _SEQUENCES[kind](map(self.decode, items))
            case [kind, dict(fields)] if kind in self._classes:
                return self._classes[kind](**{name: self.decode(item) for name, item in fields.items()})
        raise ValueError("this is not a record")
