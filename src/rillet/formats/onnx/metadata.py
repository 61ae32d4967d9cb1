"""What a saved model says of itself under the keys `rillet.*`. Other runtimes need none of it to run the file."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from rillet.graph import Dim, Guard, LoadError, Pulsing, State, encoding

T = TypeVar("T")

VERSION = 1
MAIN_GRAPH = ""
_PREFIX = "rillet."


@dataclass(frozen=True)
class SavedState:
    name: str
    initial: str | None = None
    """The initializer that stands for the state in the first call, if that is not zeros."""
    current: str | None = None
    """Then also the tensor that is `initial` in the first call, and the state's input afterwards."""
    axes: tuple[int, ...] | None = None
    """Those whose sizes the stream keeps for itself, as for a cache that grows."""

    @property
    def tensor(self) -> str:
        return self.current or State(self.name).input_name


@dataclass(frozen=True)
class Binding:
    """A symbol is the length of an axis of some tensor or, with no axis, that tensor's one element."""

    symbol: str
    axis: int | None = None
    signed: bool = False


@dataclass
class Metadata:
    states: list[SavedState] = field(default_factory=list)
    started: str | None = None
    """One more state, which is 0 in the first call only. It exists if any other has an `initial`."""
    pulsing: Pulsing | None = None
    dims: dict[str, Dim] = field(default_factory=dict)
    """What the names of the inputs' dims mean."""
    guards: dict[str, list[Guard]] = field(default_factory=dict)
    """Those of `MAIN_GRAPH`, and those of each body under the name of its first output."""
    bindings: dict[str, list[Binding]] = field(default_factory=dict)
    """By the output of an Identity node."""
    slices: list[str] = field(default_factory=list)
    """The outputs of the Slice nodes whose bounds never need clamping."""

    def encoded(self) -> dict[str, str]:
        entries = {
            "version": VERSION,
            "states": [_without_blanks(state) for state in self.states],
            "started": self.started,
            "pulsing": self.pulsing and encoding.encode_pulsing(self.pulsing),
            "dims": {name: encoding.encode_dim(dim) for name, dim in self.dims.items()},
            "guards": {name: list(map(encoding.encode_guard, guards)) for name, guards in self.guards.items()},
            "bindings": {name: list(map(_without_blanks, found)) for name, found in self.bindings.items()},
            "slices": self.slices,
        }
        return {_PREFIX + key: json.dumps(value) for key, value in entries.items() if value}

    @classmethod
    def decode(cls, properties: Mapping[str, str]) -> Metadata:
        """Empty for a model that rillet did not save."""

        def entry(key: str, decode: Callable[[object], T], absent: T) -> T:
            if _PREFIX + key not in properties:
                return absent
            try:
                return decode(json.loads(properties[_PREFIX + key]))
            except (ValueError, RecursionError) as error:
                raise damaged(f"{_PREFIX}{key} cannot be read ({error})") from None

        version = entry("version", _version, None)
        if version is None:
            return cls()
        if version > VERSION:
            raise LoadError(
                f"the model was saved in version {version} of rillet's format, and this rillet reads up to version "
                f"{VERSION}. Upgrade rillet."
            )
        return cls(
            entry("states", _list_of(_state), []),
            entry("started", _text, None),
            entry("pulsing", encoding.decode_pulsing, None),
            entry("dims", _table_of(encoding.decode_dim), {}),
            entry("guards", _table_of(_list_of(encoding.decode_guard)), {}),
            entry("bindings", _table_of(_list_of(_binding)), {}),
            entry("slices", _list_of(_text), []),
        )


def foreign(properties: Mapping[str, str]) -> dict[str, str]:
    """The entries that are not rillet's."""
    return {key: value for key, value in properties.items() if not key.startswith(_PREFIX)}


def damaged(cause: str) -> LoadError:
    return LoadError(
        f"the model's metadata do not describe it: {cause}. Save it again, or remove the keys {_PREFIX}* to load it "
        "as a plain model."
    )


def _without_blanks(record: SavedState | Binding) -> dict[str, Any]:
    return {key: value for key, value in asdict(record).items() if value is not None}


def _version(data: object) -> int:
    if type(data) is not int or data < 1:
        raise ValueError("it is not a version")
    return data


def _text(data: object) -> str:
    if not isinstance(data, str):
        raise ValueError("a name is not text")
    return data


def _state(data: object) -> SavedState:
    match data:
        case {"name": str(name), "initial": str(initial), "current": str(current)}:
            return SavedState(name, initial, current)
        case {"name": str(name), **rest} if not rest:
            return SavedState(name)
        case {"name": str(name), "axes": list(axes), **rest} if not rest and all(type(axis) is int for axis in axes):
            return SavedState(name, axes=tuple(axes))
    raise ValueError("an item is not a state")


def _binding(data: object) -> Binding:
    match data:
        case {"symbol": str(symbol), "signed": bool(signed), "axis": int(axis)} if axis >= 0:
            return Binding(symbol, axis, signed)
        case {"symbol": str(symbol), "signed": bool(signed), **rest} if not rest:
            return Binding(symbol, None, signed)
    raise ValueError("an item does not bind a symbol")


def _list_of(decode: Callable[[object], T]) -> Callable[[object], list[T]]:
    def decode_list(data: object) -> list[T]:
        if not isinstance(data, list):
            raise ValueError("a list is expected")
        return list(map(decode, data))

    return decode_list


def _table_of(decode: Callable[[object], T]) -> Callable[[object], dict[str, T]]:
    def decode_table(data: object) -> dict[str, T]:
        if not isinstance(data, dict):
            raise ValueError("an object is expected")
        return {name: decode(item) for name, item in data.items()}

    return decode_table
