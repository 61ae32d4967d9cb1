"""The way between Python and generated code: built-in functions, themselves generated.

ctypes would cost microseconds a call, and would drop an exception that a callback raises.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from rillet.graph import Array, DType
from rillet.runtime.linking import Library

ArraySpecs: TypeAlias = tuple[tuple[str, DType, tuple[int, ...]], ...]
"""The name, dtype and shape of each of some arrays."""

READABLE, WRITABLE = 0x1, 0x401
"""NumPy's flags for an array that is C-contiguous, and for one that is writeable too."""

_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@dataclass(frozen=True)
class Bridge:
    call: Callable[[Array | memoryview, list[Array], int], int]
    """`call(frame, arrays, written)` runs the frame's function without the GIL. It raises unless all are contiguous.

    Each of the last `written` arrays is first checked against all before it, and `OVERLAP` is the answer if it shares
    an address with one.
    """
    match: Callable[[object, ArraySpecs, int], list[Array] | None]
    """`match(arrays, specs, flags)` gives a dict's arrays in the specs's order, if they are just as it says."""
    allocate: Callable[[ArraySpecs, list[Array]], dict[str, Array]]
    """`allocate(specs, arrays)` gives a new array for each spec, and appends them to `arrays` too."""
    unstack: Callable[[Array, int, list[Array]], None]
    """`unstack(stack, size, arrays)` fills the arrays from `stack`, `size` bytes each. It checks nothing."""
    host: int
    """The address for `Frame.HOST`. It calls the Python object in `Frame.HOST_DATA`; `call` raises what that raises."""
    work: Callable[[int], None]
    """A pool's worker loop, also without the GIL."""
    poll: int
    """The address for `Frame.POLL`. It runs signal handlers and the run's watcher; `call` raises what they raise."""

    @classmethod
    def load(cls, library: Library) -> Bridge:
        names = "call", "match", "allocate", "unstack"
        definitions = [_MethodDef(name.encode(), library.address(name), _METH_FASTCALL, None) for name in names]
        make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("work"))
        # Workers may still be spinning in this code while the interpreter shuts down, so it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, definitions)))
        call, match, allocate, unstack = (make(ctypes.addressof(definition), None, None) for definition in definitions)
        return cls(call, match, allocate, unstack, library.address("host"), work, library.address("poll_signals"))
