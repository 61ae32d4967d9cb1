"""`OrtValue` and devices. A value is a NumPy array, a list of them, or None for an empty optional."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rillet.formats.onnx.header import element_name
from rillet.graph import Array, DType
from rillet.ort.errors import Misuse

_STRING = 8
"""ONNX's code for that element type."""


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise Misuse(f'rillet has no memory on the device "{device_type}". Ask for "cpu".')


def dtype_of(element: Any) -> DType:
    """Of one of ONNX's codes, or of whatever NumPy takes for a dtype."""
    from rillet.formats.onnx.tensors import element_type  # for start-up time

    if isinstance(element, int):
        return np.dtype(object) if element == _STRING else element_type(element)
    dtype: DType = np.dtype(element)
    return dtype


def code_of(dtype: DType) -> int:
    from onnx import helper  # for start-up time

    try:
        return _STRING if dtype.kind in "OUS" else int(helper.np_dtype_to_tensor_dtype(dtype.newbyteorder("=")))
    except (KeyError, ValueError):
        raise Misuse(f"ONNX has no tensors of {dtype}.") from None


@dataclass(frozen=True)
class OrtDevice:
    _id: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        require_cpu(ort_device_name)
        return OrtDevice(device_id)

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return 0


class OrtValue:
    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """It shares the array's memory, if that is contiguous."""
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise TypeError(f"an OrtValue is made from a NumPy array, not from {type(numpy_obj).__name__}.")
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits, read as another type of the same width."""
        if (dtype := dtype_of(int(onnx_element_type))).itemsize != data.itemsize:
            raise Misuse(f"{data.dtype} cannot be read as {dtype}, which has another width.")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: object = None,
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(tuple(shape), dtype_of(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._value, np.ndarray):
            raise Misuse("this OrtValue holds no tensor. Use InferenceSession.run, which gives sequences as lists.")
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: Array | OrtValue) -> None:
        """As in onnxruntime, only the number of elements must agree."""
        own, new = self.numpy(), data.numpy() if isinstance(data, OrtValue) else data
        if not isinstance(new, np.ndarray):
            raise TypeError("data must be a numpy.ndarray or an OrtValue.")
        if (new.dtype, new.size) != (own.dtype, own.size):
            raise Misuse(f"cannot put {new.size} {new.dtype} in an OrtValue of {own.size} {own.dtype}.")
        own[...] = new.reshape(own.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        return code_of(self._value[0].dtype if self.is_tensor_sequence() and self._value else self.numpy().dtype)

    def data_type(self) -> str:
        tensor = f"tensor({element_name(self.element_type())})"
        return tensor if self.is_tensor() else f"seq({tensor})"

    def data_ptr(self) -> int:
        return int(self.numpy().ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(isinstance(item, np.ndarray) for item in self._value)

    def is_sparse_tensor(self) -> bool:
        return False


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)
