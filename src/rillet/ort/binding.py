"""`IOBinding`: feeds, and places for outputs, that last from run to run."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from rillet.graph import Array, Error
from rillet.ort.errors import Misuse
from rillet.ort.options import RunOptions
from rillet.ort.values import OrtValue, dtype_of, require_cpu


class Session(Protocol):
    def get_inputs(self) -> Sequence[Any]: ...

    def get_overridable_initializers(self) -> Sequence[Any]: ...

    def run(self, output_names: list[str], input_feed: dict[str, Any], run_options: RunOptions | None) -> list[Any]: ...


class IOBinding:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._names = {arg.name for arg in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._feeds: dict[str, Any] = {}
        self._places: dict[str, OrtValue | None] = {}
        """By output, in the order of binding. None where a run gives new memory."""
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._names:
            raise Misuse(f'the model has no input "{name}". Its inputs are {sorted(self._names)}.')
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue._value)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._places[name] = None
        elif element_type is None or shape is None:
            raise ValueError(f'the memory for "{name}" needs an element_type and a shape.')
        else:
            self._places[name] = OrtValue(_array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._places[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return [place or self._results.get(name) or OrtValue(None) for name, place in self._places.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() if value.is_tensor() else value._value for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """The CPU has nothing to wait for."""

    def _run(self, run_options: RunOptions | None) -> None:
        """Outputs are copied to their places at the end, so a place may be an input too."""
        if not self._places:
            raise Misuse("no output is bound. Call bind_output first.")
        try:
            results = dict(
                zip(self._places, self._session.run(list(self._places), self._feeds, run_options), strict=True)
            )
        except (Error, ValueError) as error:
            raise Misuse(str(error)) from None
        places = {name: place.numpy() for name, place in self._places.items() if place}
        for name, place in places.items():
            y = OrtValue(results[name]).numpy()
            if (y.dtype, y.shape) != (place.dtype, place.shape):
                raise Misuse(
                    f'"{name}" is {y.dtype} {list(y.shape)}, but is bound to {place.dtype} {list(place.shape)}.'
                )
        for name, place in places.items():
            place[...] = results.pop(name)
        self._results = {name: OrtValue(result) for name, result in results.items()}


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """The caller's memory, which the caller keeps alive."""
    dtype, count = dtype_of(element_type), math.prod(shape)
    if dtype.hasobject or dtype.kind in "US" or min(shape, default=0) < 0 or (count and not address):
        raise Misuse(f"cannot bind {dtype} {list(shape)} at the address {address}.")
    if not count:
        return np.empty(tuple(shape), dtype)
    memory = (ctypes.c_uint8 * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(tuple(shape))
