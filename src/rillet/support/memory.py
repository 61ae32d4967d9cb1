"""Raw memory as NumPy arrays."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
"""Of the weights, the arena and the state, and of each buffer in them: the widest vector of any target."""
_LARGEST_NOTED = 31 << 20


def aligned_empty(size: int) -> NDArray[Any]:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


def aligned_array(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    return aligned_empty(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def expect_churn(size: int) -> None:
    """This many bytes of small arrays will be freed and allocated again and again.

    glibc would give them back to the system each time, and fault them in anew. It stops doing so for twice the size of
    the largest mapped block that has been freed, if that is under 32 MB.
    """
    np.empty(min(2 * size, _LARGEST_NOTED), np.uint8)


def return_freed_memory() -> None:
    """glibc keeps what is freed below a live block, which after a compile is much of a model's size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def strided(memory: NDArray[Any], offset: int, shape: Sequence[int], strides: Sequence[int]) -> NDArray[Any]:
    """A view into contiguous `memory`. The offset and the strides count elements."""
    if 0 in shape:
        return np.empty(shape, memory.dtype)
    size = memory.itemsize
    raw = memory.reshape(-1).view(np.uint8)
    return np.ndarray(tuple(shape), memory.dtype, raw, offset * size, tuple(stride * size for stride in strides))
