"""Runs generated code with every buffer against an unmapped page, so that stepping outside one is a crash."""

import ctypes
import math
import mmap
import sys

import numpy as np

from rillet.runtime.executable import Context
from rillet.target.abi import Frame, Status

_POISON = 0xFF  # NaN in every float type, and no valid bool
_LIBRARY = ctypes.CDLL("kernel32" if sys.platform == "win32" else None)
_PROT_NONE, _PROT_READ = 0, 1  # Windows' numbers are one more


def _protect(address, size, protection):
    region = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if sys.platform == "win32":
        assert _LIBRARY.VirtualProtect(*region, protection + 1, ctypes.byref(ctypes.c_ulong()))
    else:
        assert _LIBRARY.mprotect(*region, protection) == 0


def fenced(shape, dtype, *, at_end, content=None):
    """An array whose last (or first) byte borders a guard page. It is read-only with `content`, else poisoned."""
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    memory[:] = _POISON
    array = np.ndarray(shape, dtype, memory, page + (room - size) * at_end)
    for offset in (0, page + room):
        _protect(memory.ctypes.data + offset, page, _PROT_NONE)
    if content is not None and size:
        array[...] = content
        _protect(memory.ctypes.data + page, room, _PROT_READ)
    return array


def fenced_copy(x, *, at_end):
    return fenced(x.shape, x.dtype, at_end=at_end, content=x)


class _FencedContext(Context):
    def __init__(self, executable, at_end):
        super().__init__(executable)
        self._at_end, self._weights = at_end, fenced_copy(executable.weights, at_end=at_end)
        self.frame[Frame.WEIGHTS] = self._weights.ctypes.data

    def _recover(self, status):
        """The arena gets exactly the bytes that the code asks for."""
        if status != Status.NEEDS_MEMORY:
            return super()._recover(status)
        self._arena = fenced([int(self.frame[Frame.DETAIL])], np.uint8, at_end=self._at_end)
        self.frame[Frame.ARENA], self.frame[Frame.CAPACITY] = self._arena.ctypes.data, self._arena.size
        return None


def run_fenced(executable, feeds, *, at_end):
    """Like `Executable.run`, but it gives a list."""
    interface, context = executable.interface, _FencedContext(executable, at_end)
    sizing = executable.sizing(tuple(x.shape for x in feeds))
    outputs = [fenced(shape, dtype, at_end=at_end) for shape, dtype in sizing.outputs]
    inputs = [fenced_copy(x, at_end=at_end) for x in feeds]
    context.call(sizing, *inputs, *outputs)
    late, early = context.late_outputs(), iter(outputs)
    return [late[name] if name in late else next(early) for name in interface.outputs]
