"""Feeds, checked and converted by onnxruntime's rules, which are not `Program.run`'s."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rillet.formats.onnx.header import Port
from rillet.graph import Array, DType
from rillet.ort.errors import InvalidArgument, Misuse, RunFailure
from rillet.ort.values import OrtValue, dtype_of


class FeedChecker:
    def __init__(self, inputs: Sequence[Port], defaults: Sequence[Port]) -> None:
        self._ports = {port.name: port for port in (*inputs, *defaults)}
        self._dtypes = {name: dtype_of(port.element) for name, port in self._ports.items() if port.element}
        self._optionals = [port.name for port in inputs if port.type.startswith("optional")]
        self._required = [port.name for port in inputs if port.name not in self._optionals]

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """A feed of None is no feed, and an optional that is not fed is empty."""
        if missing := [name for name in self._required if name not in feeds]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feeds)}).")
        checked: dict[str, Any] = dict.fromkeys(self._optionals)
        for name, feed in feeds.items():
            if (value := feed._value if isinstance(feed, OrtValue) else feed) is None:
                if name in self._required:
                    raise RunFailure(f'"{name}" is fed None, but is not optional.')
            elif name not in self._ports:
                raise InvalidArgument(f"Invalid input name: {name}. The inputs are {list(self._ports)}.")
            else:
                checked[name] = self._converted(self._ports[name], value)
        return checked

    def _converted(self, port: Port, value: Any) -> Any:
        if (dtype := self._dtypes.get(port.name)) is None:  # a map, or a tensor of no declared type
            return value
        if "seq(" in port.type:
            if not isinstance(value, list):
                raise InvalidArgument(f'"{port.name}" is a {port.type}. Feed it a list of arrays.')
            if not all(isinstance(item, np.ndarray) and _is_of(item, dtype) for item in value):
                raise Misuse(f'"{port.name}" is a {port.type}, so each item must be an array of {dtype}.')
            return value
        if isinstance(value, list):
            value = np.array(value, dtype)
        elif not isinstance(value, np.ndarray):
            raise Misuse(f'"{port.name}" must be a NumPy array or a list, not {type(value).__name__}.')
        if value.dtype is not dtype and not _is_of(value, dtype):
            raise InvalidArgument(f'Unexpected input data type. "{port.name}" holds {value.dtype}, not {port.type}.')
        _check_shape(port, value.shape)
        return value


def _is_of(x: Array, dtype: DType) -> bool:
    return x.dtype.kind in "OUS" if dtype.hasobject else x.dtype.newbyteorder("=") == dtype


def _check_shape(port: Port, shape: tuple[int, ...]) -> None:
    """An input that is declared a scalar takes any shape, and labels bind nothing."""
    if not port.shape:
        return
    if len(shape) != len(port.shape):
        raise InvalidArgument(f"Invalid rank for input: {port.name} Got: {list(shape)} Expected: {list(port.shape)}")
    for dim, size in zip(port.shape, shape, strict=True):
        if dim != size and type(dim) is int:
            raise InvalidArgument(
                f"Got invalid dimensions for input: {port.name} Got: {list(shape)} Expected: {list(port.shape)}"
            )
